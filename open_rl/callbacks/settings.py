import re
from collections.abc import Iterator
from dataclasses import dataclass

from open_rl.errors import InputError
from open_rl.settings import Settings, Unused, setting


@dataclass
class EvalSettings(Settings):
    """Eval"""

    local_eval_every: int = setting(100, "Steps between evals; 0 or less for none. The final weights always get one.")
    eval_on_step_0: bool = setting(False, "Also evaluate the starting model.")
    eval_pass_at_k: int = setting(
        1, "Samples of each eval prompt, and the largest k of pass@k.", minimum=1, maximum=1_000_000
    )
    eval_temperature: float | None = setting(
        None, "The temperature of evals; 0 is greedy. Unset, it is temperature.", minimum=0
    )
    eval_top_p: float | None = setting(None, "The top-p of evals. Unset, it is vllm_top_p.", above=0, maximum=1)
    eval_response_length: int | None = setting(
        None, "The most tokens of an eval's answer. Unset, it is response_length.", minimum=1
    )

    def unused(self) -> Iterator[Unused]:
        if self.eval_temperature == 0:
            yield from self.without_effect(
                ["eval_pass_at_k", "eval_top_p"], "while eval_temperature is 0, which is greedy"
            )

    def unused_without_data(self) -> Iterator[Unused]:
        if names := [name for name in self.changed() if name != "local_eval_every" or self.local_eval_every > 0]:
            yield from self.without_effect(names, "without dataset_mixer_eval_list or holdout_share")


@dataclass(frozen=True)
class CheckpointSettings(Settings):
    """Checkpoints"""

    checkpoint_state_freq: int = setting(200, "Steps between checkpoints; 0 or less turns saving off.")
    checkpoint_state_dir: str | None = setting(
        None, "Where checkpoints go. Unset, it is OUTPUT_DIR/checkpoints.", is_path=True
    )
    remote_checkpoint_dir: str | None = setting(
        None,
        "An s3:// or gs:// folder of this run's own. It gets a copy of each checkpoint, and the run resumes from it.",
    )
    keep_last_n_checkpoints: int = setting(3, "How many of the newest checkpoints to keep; -1 keeps all.", minimum=-1)
    resume_from_checkpoint: str | None = setting(
        None,
        "A checkpoint, or a folder of them, to continue from when this run has none of its own yet. "
        "The data and the seed may differ from that run's.",
        is_path=True,
    )

    def check(self) -> None:
        if self.keep_last_n_checkpoints == 0:
            raise InputError(
                "keep_last_n_checkpoints must be at least 1, or -1 for all. To save none, set checkpoint_state_freq 0."
            )
        if self.remote_checkpoint_dir and not re.fullmatch(
            r"(s3|gs)://[\w.-]+(/[^/?#;]+)+/?", self.remote_checkpoint_dir
        ):
            raise InputError(
                "remote_checkpoint_dir must be a folder in a bucket, as s3://BUCKET/FOLDER or gs://BUCKET/FOLDER. "
                "For a folder on a disk, use checkpoint_state_dir."
            )
        if self.checkpoint_state_freq <= 0 and self.remote_checkpoint_dir:
            raise InputError(
                "remote_checkpoint_dir needs checkpoints. Remove it, or set checkpoint_state_freq above 0."
            )
        if self.checkpoint_state_freq <= 0 and self.checkpoint_state_dir:
            raise InputError(
                f"checkpoint_state_dir is given, but checkpoint_state_freq {self.checkpoint_state_freq} turns saving "
                "off. Remove the folder, or set a frequency above 0."
            )


@dataclass
class ExportSettings(Settings):
    """Export"""

    save_freq: int = setting(200, "Steps between Hugging Face folders in hf_steps/; 0 or less for none.")
    push_to_hub: bool = setting(False, "Upload the final model to hf_repo_id.")
    hf_repo_id: str | None = setting(None, "The hub repository, as OWNER/NAME. It is created if need be.")
    hf_repo_revision: str | None = setting(None, "The branch to upload to. Unset, it is main.")
    hub_private_repo: bool = setting(
        True, "Upload only to a private repository. With false, a new repository is public."
    )
    hf_repo_overwrite: bool = setting(False, "Let the upload replace a model that is not this run's.")

    def check(self) -> None:
        if self.push_to_hub and not self.hf_repo_id:
            raise InputError("push_to_hub needs a repository. Set hf_repo_id to OWNER/NAME.")

    def unused(self) -> Iterator[Unused]:
        if not self.push_to_hub:
            yield from self.without_effect(
                ["hf_repo_id", "hf_repo_revision", "hub_private_repo", "hf_repo_overwrite"], "while push_to_hub is off"
            )


@dataclass(frozen=True)
class TrackingSettings(Settings):
    """Tracking"""

    with_tracking: bool = setting(False, "Log to Weights & Biases.")
    wandb_project: str | None = setting(None, "The W&B project. Unset, it is $WANDB_PROJECT, or else open_rl.")
    wandb_entity: str | None = setting(None, "The W&B user or team. Unset, it is your default one.")
    wandb_group_name: str | None = setting(None, "The W&B group. Unset, it is exp_name.")
    with_tensorboard: bool = setting(False, "Log to TensorBoard, in OUTPUT_DIR/tensorboard.")
    send_slack_alerts: bool = setting(False, "Tell $SLACK_WEBHOOK_URL when the run ends or fails.")
    try_auto_save_to_beaker: bool = setting(True, "In a Beaker job, copy the final model to the job's result.")

    def unused(self) -> Iterator[Unused]:
        if not self.with_tracking:
            yield from self.without_effect(
                ["wandb_project", "wandb_entity", "wandb_group_name"], "while with_tracking is off"
            )
