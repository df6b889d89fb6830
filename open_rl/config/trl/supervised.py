"""What `like trl` makes of the flags of TRL 1.20's `SFTTrainer` and `DPOTrainer`."""

from typing import Any

from open_rl.config.translation import Fixed, Peer, Translation
from open_rl.config.trl import common, inputs, learning, sizes
from open_rl.config.trl.flags import FIXED, FIXED_WITH_LORA, RENAMED, WITHOUT_EFFECT

_PRESET: dict[str, Any] = {
    "apply_chat_template": "messages",
    "max_seq_length": 1024,
    "truncate_long_rows": True,
    "num_train_epochs": 3.0,
    "router_aux_loss_coef": None,
    "lr_scheduler_type": "linear",
    "lr_scheduler_style": "transformers",
    "warmup_ratio": 0.0,
    "min_lr_rate": 0.0,
    "decay_bias_and_norm": False,
    "lora_r": 16,
    "lora_alpha": 32.0,
    "lora_target_modules": ["q_proj", "v_proj"],
}
_RENAMED_AS_IN_GRPO = """
model eval_on_start activation_checkpointing save_total_limit hub_model_id hub_revision test_split_size
"""
_RENAMED = {
    **{flag: RENAMED[flag] for flag in _RENAMED_AS_IN_GRPO.split()},
    "chat_template_path": ("chat_template_name", str),
}
_TRANSLATED = """
dataset_name dataset_config dataset_train_split dataset_test_split datasets train_dataset eval_dataset dtype torch_dtype
bf16 model_init_kwargs per_device_train_batch_size gradient_accumulation_steps num_processes accelerate_config max_steps
num_train_epochs loss_type max_length lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio max_grad_norm
optim lora_dropout eval_strategy eval_steps save_strategy save_steps report_to hub_token
"""
_WITHOUT_EFFECT = """
dataset_num_proc shuffle_dataset padding_free eval_packing activation_offloading pad_token eos_token
precompute_ref_log_probs precompute_ref_batch_size remove_unused_columns f_alpha_divergence_coef discopop_tau
ref_model_mixup_alpha ref_model_sync_steps
"""
_CUTTING = "Only max_length cuts a row, at its end. Remove it."
_FIXED_AS_IN_GRPO = """
fp16 load_in_8bit load_in_4bit neftune_noise_alpha optim_args optim_target_modules auto_find_batch_size
load_best_model_at_end env
"""
_FIXED = {
    **{flag: FIXED[flag] for flag in _FIXED_AS_IN_GRPO.split()},
    "truncation_mode": Fixed("keep_start", _CUTTING),
    "max_prompt_length": Fixed(None, _CUTTING),
    "max_completion_length": Fixed(None, _CUTTING),
    "label_smoothing_factor": Fixed(0.0, "Labels are not smoothed. Remove it."),
}
_FIXED_IN_SFT = {
    "completion_only_loss": Fixed(True, "To train on the prompt too, give both as one text."),
    "dataset_kwargs": Fixed(None, "Rows with input_ids are taken as they are anyway. Remove it."),
    "formatting_func": Fixed(None, "Apply it with the data set's map(), into the column text."),
}
_PLAIN_DPO = "The losses are sigmoid and sigmoid_norm, each alone and as published. Remove it."
_FIXED_IN_DPO = {
    "label_smoothing": Fixed(0.0, _PLAIN_DPO),
    "loss_weights": Fixed(None, _PLAIN_DPO),
    "ld_alpha": Fixed(None, _PLAIN_DPO),
    "f_divergence_type": Fixed("reverse_kl", _PLAIN_DPO),
    "use_weighting": Fixed(False, _PLAIN_DPO),
    "sync_ref_model": Fixed(False, "The reference's log-probs are computed once, so it cannot move. Remove it."),
}
_DPO_LOSSES = {"sigmoid": "dpo", "sigmoid_norm": "dpo_norm"}


def _translate_both(run: Translation, fixed: dict[str, Fixed], has_dropout: bool) -> None:
    common.take_plain_flags(run, _FIXED | fixed, _RENAMED, has_dropout)
    inputs.translate_model(run)
    inputs.translate_data(run)
    if "max_length" in run.flags:
        length = run.flag("max_length", int)
        if length is None:
            run.values["max_seq_length"] = None
        else:
            run.give("max_seq_length", length, "max_length")
    sizes.translate_length(run)
    sizes.translate_intervals(run)
    learning.translate_optimizer(run)
    common.translate_reporting(run)


def _translate_sft(run: Translation) -> None:
    _translate_both(run, _FIXED_IN_SFT, has_dropout=True)
    if run.flag("loss_type", str, "nll") not in ("nll", "chunked_nll"):
        run.refuse("loss_type", "The loss is nll. Remove it.")
    if run.flag("dataset_text_field", str, "text") != "text":
        run.give("sft_messages_key", run.flag("dataset_text_field", str), "dataset_text_field")

    rows, flags = sizes.rows_of_a_step(run)
    if not run.flag("packing", bool, False):
        run.give("train_batch_size", rows, *flags)
        return
    # TRL's batch then counts sequences that are filled up to max_length.
    if run.flag("packing_strategy", str, "bfd") != "bfd":
        run.refuse("packing_strategy", "No row is split over two sequences. Use bfd.")
    if length := run.setting("max_seq_length", int):
        run.give("train_batch_tokens", rows * length, "packing")
    else:
        run.refuse("packing", "It needs max_length.")


def _translate_dpo(run: Translation) -> None:
    _translate_both(run, _FIXED_IN_DPO, has_dropout=not run.flag("disable_dropout", bool, True))
    rows, flags = sizes.rows_of_a_step(run)
    run.give("train_batch_size", rows, *flags)
    run.give("dpo_beta", run.flag("beta", float, 0.1), "beta")
    if run.given("ref_model"):
        run.give("ref_model_name_or_path", run.flag("ref_model", str), "ref_model")
    if losses := run.flag("loss_type", list[str], []):
        if len(losses) == 1 and losses[0] in _DPO_LOSSES:
            run.give("dpo_loss_type", _DPO_LOSSES[losses[0]], "loss_type")
        else:
            run.refuse("loss_type", "Use sigmoid or sigmoid_norm, alone.")


_FLAGS = {*_RENAMED, *_TRANSLATED.split(), *WITHOUT_EFFECT, *_WITHOUT_EFFECT.split(), *_FIXED, *FIXED_WITH_LORA}
_GIVES_WAY = {"num_train_epochs": ["num_training_steps"], "train_batch_size": ["train_batch_tokens"]}
SFT_PEER = Peer(
    {**_PRESET, "learning_rate": 2e-5, "assistant_only_loss": False},
    frozenset({*_FLAGS, *_FIXED_IN_SFT, "dataset_text_field", "packing", "packing_strategy"}),
    _translate_sft,
    _GIVES_WAY,
)
DPO_PEER = Peer(
    {**_PRESET, "learning_rate": 1e-6},
    frozenset({*_FLAGS, *_FIXED_IN_DPO, "beta", "ref_model", "disable_dropout"}),
    _translate_dpo,
    _GIVES_WAY,
)
