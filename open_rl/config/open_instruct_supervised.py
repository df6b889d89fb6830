"""What `like open-instruct` makes of the flags of its SFT and DPO scripts, as of its commit e6c3044."""

from typing import Any

from open_rl.config import open_instruct
from open_rl.config.translation import Fixed, Peer, Translation
from open_rl.config.trl import sizes
from open_rl.settings import as_mapping

_PRESET: dict[str, Any] = {
    "learning_rate": 2e-5,
    "lr_scheduler_type": "linear",
    "lr_scheduler_style": "verl",  # Its warm-up starts at 0, and is rounded down.
    "min_lr_rate": 0.0,
    "max_grad_norm": None,
    "decay_bias_and_norm": False,
    "truncate_long_rows": True,
    "lora_r": 64,
    "lora_alpha": 16.0,
    "wandb_project": "open_instruct_internal",
}
_RENAMED: dict[str, tuple[str, Any]] = {
    "use_lora": ("use_peft", bool),
    "lora_rank": ("lora_r", int),
    "wandb_project_name": ("wandb_project", str),
    "mixer_list": ("dataset_mixer_list", list[Any]),
    "mixer_list_splits": ("dataset_mixer_list_splits", list[str]),
}
_TRANSLATED = """
per_device_train_batch_size gradient_accumulation_steps num_processes max_train_steps num_epochs checkpointing_steps
clip_grad_norm dataset_name dataset_config_name dataset_mixer zero_stage
"""
# None of these can change what is learned. Their `packing` only leaves the padding out of a batch.
_WITHOUT_EFFECT = """
do_not_randomize_output_dir low_cpu_mem_usage dataset_target_columns target_columns dataset_mix_dir cache_mode
local_cache_dir skip_cache config_hash preprocessing_num_workers overwrite_cache timeout save_to_hub use_liger_kernel
clean_checkpoints_at_end try_launch_beaker_eval_jobs hf_metadata_dataset sync_each_batch packing concatenated_forward
dpo_use_paged_optimizer profiling offload_optimizer offload_param zero_hpz_partition_size loss_implementation
use_slow_tokenizer use_flash_attn load_balancing_weight gamma_beta_ratio config_name rope_scaling_beta_fast
rope_scaling_beta_slow rope_scaling_old_context_len
"""
_OWN_READING = "`open-rl data` shows how rows are read."
_FIXED = {
    **{flag: open_instruct.FIXED[flag] for flag in ("get_tokenizer_fn", "cache_dataset_only")},
    "use_qlora": Fixed(False, "Weights are never quantised."),
    "use_8bit_optimizer": Fixed(False, "The optimizer is torch's AdamW."),
    "optimizer_type": Fixed("adamw", "Use optim muon, which is torch's Muon and has Nesterov's momentum."),
    "optimizer_kwargs": Fixed("{}", "Use adam_beta1, adam_beta2 and adam_epsilon."),
    "additional_model_arguments": Fixed("{}", "Edit a copy of the model's config.json."),
    "rope_scaling_factor": Fixed("None", "Edit a copy of the model's config.json."),
    "final_lr_ratio": Fixed(0.0, "A linear schedule ends at 0. A cosine one ends at min_lr_rate."),
    "load_balancing_loss": Fixed(False, "There is no loss that balances experts."),
    "label_smoothing": Fixed(0.0, "Labels are not smoothed."),
    "max_train_samples": Fixed("None", "Give each source an amount in dataset_mixer_list."),
    "context_parallel_degree": Fixed(1, "Use sequence_parallel_size."),
    "cache_logprobs_only": Fixed(False, "Every run caches the reference's log-probs as it starts."),
    "reduce_loss": Fixed("mean", "The loss is the mean over a step's tokens."),
}
_SFT_STEPS = Fixed(["sft_tulu_tokenize_and_truncate_v1", "sft_tulu_filter_v1"], _OWN_READING)
_DPO_STEPS = Fixed(["preference_tulu_tokenize_and_truncate_v1", "preference_tulu_filter_v1"], _OWN_READING)
_FIXED_IN_SFT = _FIXED | dict.fromkeys(["dataset_transform_fn", "transform_fn"], _SFT_STEPS)
_FIXED_IN_DPO = _FIXED | dict.fromkeys(["dataset_transform_fn", "transform_fn"], _DPO_STEPS)


def _translate_both(run: Translation, fixed: dict[str, Fixed]) -> None:
    run.give_renamed(_RENAMED)
    if run.given("zero_stage"):
        run.flags["deepspeed_stage"] = run.flags.pop("zero_stage")
    renamed = dict(run.origins)
    open_instruct.translate_shared(run, fixed)
    run.origins |= renamed
    if run.setting("use_peft", bool) and not (run.given("lora_dropout") or run.is_of_a_run):
        run.notes.append("lora_dropout (their scripts have 0.1, and there is no dropout here)")

    rows, flags = sizes.rows_of_a_step(run)
    run.give("train_batch_size", rows, *flags)
    if run.given("max_train_steps"):  # As in their scripts, it wins over the epochs.
        run.values.pop("num_train_epochs", None)
        run.give("num_training_steps", run.flag("max_train_steps", int), "max_train_steps")
    elif run.given("num_epochs"):
        run.give("num_train_epochs", run.flag("num_epochs", float), "num_epochs")
    if str(run.flags.get("checkpointing_steps")).isdecimal():
        run.give("checkpoint_state_freq", run.flag("checkpointing_steps", int), "checkpointing_steps")
    if run.given("clip_grad_norm"):
        run.values["max_grad_norm"] = run.flag("clip_grad_norm", float)
    if run.setting("max_grad_norm", float, 1.0) <= 0:
        run.values["max_grad_norm"] = None
    if run.setting("lr_scheduler_type", str) == "constant":  # In transformers, that one has no warm-up.
        run.values["warmup_ratio"] = 0.0
    _translate_data(run)


def _translate_data(run: Translation) -> None:
    if run.given("dataset_mixer"):
        amounts = as_mapping("dataset_mixer", run.flag("dataset_mixer", object))
        run.give("dataset_mixer_list", [each for pair in amounts.items() for each in pair], "dataset_mixer")
    elif run.given("dataset_name"):
        name = ":".join(filter(None, [run.flag("dataset_name", str), run.flag("dataset_config_name", str)]))
        run.give("dataset_mixer_list", [name], "dataset_name")


def _translate_dpo(run: Translation) -> None:
    _translate_both(run, _FIXED_IN_DPO)
    run.give("dpo_beta", run.flag("beta", float, 5.0), "beta")
    loss = run.flag("loss_type", str, "dpo_norm")
    if loss in ("dpo", "dpo_norm"):
        run.give("dpo_loss_type", loss, "loss_type")
    else:
        run.refuse("loss_type", "Use dpo or dpo_norm.")


# In these scripts max_seq_length is our setting of that name.
_FLAGS = {*open_instruct.SHARED_FLAGS, *_RENAMED, *_TRANSLATED.split(), *_WITHOUT_EFFECT.split()} - {"max_seq_length"}
_GIVES_WAY = {"num_train_epochs": ["num_training_steps"], "train_batch_size": ["train_batch_tokens"]}
SFT_PEER = Peer(
    {**_PRESET, "num_train_epochs": 2.0, "warmup_ratio": 0.03},
    frozenset({*_FLAGS, *_FIXED_IN_SFT}),
    lambda run: _translate_both(run, _FIXED_IN_SFT),
    _GIVES_WAY,
)
DPO_PEER = Peer(
    {**_PRESET, "num_train_epochs": 1.0, "warmup_ratio": 0.1},
    frozenset({*_FLAGS, *_FIXED_IN_DPO, "beta", "loss_type"}),
    _translate_dpo,
    _GIVES_WAY,
)
