"""What a job is under any scheduler. Each backend adds its own options, and how the job is submitted."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from open_rl.config import Config
from open_rl.engines.vllm.placement import engine_places
from open_rl.errors import InputError
from open_rl.secrecy import REFERENCE, secrets_in
from open_rl.settings import Settings, setting

_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|WEBHOOK_URL)$", re.IGNORECASE)


@dataclass
class Job(Settings):
    """Any backend"""

    backend: str = setting("beaker", "The cluster's scheduler.", choices=("beaker", "slurm"))
    dry_run: bool = setting(False, "Print the job's spec or script instead of submitting it. Needs no account.")
    name: str | None = setting(None, "The job's name; Beaker adds a suffix. Unset, it is the run's.")
    num_nodes: int | None = setting(None, "How many nodes. Unset, as many as the training settings need.", minimum=1)
    gpus: int = setting(8, "GPUs on each node.", minimum=0)
    preemptible: bool = setting(True, "Let the job be stopped and started again. The run then resumes by itself.")
    env: list[str] = setting([], "Environment variables, as NAME=VALUE.")
    secret: list[str] = setting(
        [], "Secret variables: on Beaker NAME=SECRET_NAME, from the workspace, and on Slurm NAME=FILE."
    )

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables of `--env`."""
        return by_name(self.env)

    @property
    def secret_variables(self) -> set[str]:
        return set(by_name(self.secret))

    @property
    def known_variables(self) -> dict[str, str]:
        """The environment variables that the job is known to have, without its secrets."""
        return self.variables

    def is_only_in_the_job(self, file: str) -> bool:
        """Whether the job will have this file, which this machine lacks."""
        return False

    def how_to_give_a_secret(self, name: str) -> str:
        raise NotImplementedError

    def prepare(self, config: Config, config_files: list[str]) -> list[str]:
        """Checks the run that the job is to train. Returns the flags to add to `open-rl train`."""
        raise NotImplementedError

    def describe(self, command: list[str]) -> str:
        """Returns what would be submitted."""
        raise NotImplementedError

    def submit(self, command: list[str]) -> str:
        """Returns where to find the job."""
        raise NotImplementedError

    def check(self) -> None:
        check_entries("env", self.env)
        check_entries("secret", self.secret)
        for name, value in self.variables.items():
            if _SECRET_NAME.search(name) or secrets_in({name: value}):
                raise InputError(
                    f"Others can read a job's spec, so {name} cannot be in --env. "
                    f"Use {self.how_to_give_a_secret(name)}."
                )

    def refuse_secrets(self, subject: str, secrets: list[str]) -> None:
        if secrets:
            raise InputError(
                f"{subject} holds a secret, and others can read a job's spec. Write ${{env:NAME}} in its place, and "
                f"give the job that variable with {self.how_to_give_a_secret('NAME')}."
            )

    def fit_to_run(self, config: Config) -> None:
        """Takes the run's name and nodes, and refuses what would fail only after the queue."""
        config.check_training()
        learner = config.learner
        self.name = self.name or config.run.name
        nodes = self.num_nodes = self.num_nodes or len(learner.learners_by_node)
        if (learner.num_nodes or nodes) != nodes or len(learner.learners_by_node) > nodes:
            raise InputError(
                f"The settings call for {len(learner.learners_by_node)} nodes, but --num_nodes is {nodes}."
            )
        if self.gpus:
            engine_places(config.engine, config.with_values(num_nodes=nodes).learner.learners_by_node, self.gpus)

    def check_saving(self, config: Config) -> None:
        has_checkpointer = True
        if config.run.callbacks:
            from open_rl.config.callbacks import build_callbacks

            has_checkpointer = "checkpointer" in build_callbacks(config)
        if self.preemptible and (config.checkpoint.checkpoint_state_freq <= 0 or not has_checkpointer):
            raise InputError(
                "A preemptible job needs checkpoints. Set checkpoint_state_freq above 0, or use --no_preemptible."
            )


def written_folders(config: Config) -> dict[str, str]:
    """Returns the folders that the run writes, by setting. Those that start with a `${env:NAME}` are left out."""
    folders = {
        "output_dir": str(config.run.folder),
        "checkpoint_state_dir": config.checkpoint.checkpoint_state_dir,
        "rollouts_save_path": config.run.rollouts_save_path,
    }
    return {name: folder for name, folder in folders.items() if folder and not REFERENCE.match(folder)}


def check_entries(flag: str, entries: list[str]) -> None:
    if not all(re.match(r"[A-Za-z_]\w*=", entry, re.ASCII) for entry in entries):
        raise InputError(f"Each entry of --{flag} must look like NAME=VALUE.")


def by_name(entries: list[str]) -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in entries)


def is_within(folder: object, parents: Iterable[str]) -> bool:
    return any(PurePosixPath(os.path.normpath(str(folder))).is_relative_to(parent) for parent in parents)
