"""TRL's loss, reference, importance sampling and optimizer in our terms."""

from open_rl.config.translation import Translation
from open_rl.config.trl.sizes import updates_per_step
from open_rl.errors import InputError
from open_rl.settings import as_mapping, convert

# Each loss_type as our loss_fn and loss_denominator.
_LOSSES = {
    "dapo": ("dapo", "step_token"),
    "grpo": ("dapo", "sequence"),
    "bnpo": ("dapo", "token"),
    "dr_grpo": ("dapo", "constant"),
    "cispo": ("cispo", "step_token"),
    "sapo": ("sapo", "sequence"),
}
_SCALES = {"group": "standard", "true": "standard", "batch": "batch", "none": "centered", "false": "centered"}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "adamw": "adamw", "muon": "muon"}
_RHO_MODES = ("sequence_mask", "sequence_truncate", "token_mask", "token_truncate")
_ONE_MICRO_BATCH = (
    "TRL averages it within each micro-batch, and there are none here. Give the whole update as "
    "per_device_train_batch_size, which takes no more memory here, with gradient_accumulation_steps and num_processes 1"
)


def translate_loss(run: Translation, micro_batches: int) -> None:
    if run.given("loss_type"):
        loss_type = run.flag("loss_type", str)
        if loss_type not in _LOSSES:
            run.refuse("loss_type", f"Use one of {', '.join(_LOSSES)}, or your own loss_fn as file.py:function.")
            return
        if loss_type == "bnpo" and micro_batches > 1:
            run.refuse("loss_type", f"{_ONE_MICRO_BATCH}; or use dapo.")
        run.give("loss_denominator", _LOSSES[loss_type][1], "loss_type")
    was_cispo = run.setting("loss_fn", str) == "cispo"
    _translate_loss_fn(run)
    if was_cispo != (run.setting("loss_fn", str) == "cispo") and "clip_higher" not in run.overriding_values:
        _forget_the_files_upper_clip(run)
    _translate_clipping(run)

    if run.given("scale_rewards"):
        scale = str(run.flag("scale_rewards", object)).lower()  # Older releases took true and false.
        if scale not in _SCALES:
            raise InputError(f"scale_rewards must be group, batch or none, but got {scale!r:.80}.")
        run.give("advantage_normalization_type", _SCALES[scale], "scale_rewards")
    _translate_aggregation(run)
    if run.setting("entropy_coef", float) and not run.is_of_a_run:
        _check_entropy(run, micro_batches)


def _translate_aggregation(run: Translation) -> None:
    flag = "multi_objective_aggregation"
    order = run.flag(flag, str)
    if order == "normalize_then_sum":
        run.give("advantage_estimator", "gdpo", flag)
    elif order not in (None, "sum_then_normalize"):
        run.refuse(flag, "Use sum_then_normalize or normalize_then_sum.")
    elif order and run.setting("advantage_estimator", str) == "gdpo":
        run.give("advantage_estimator", "grpo", flag)


def _translate_loss_fn(run: Translation) -> None:
    """Sets loss_fn from loss_type and importance_sampling_level, either of which may be given alone."""
    if not run.given("loss_type", "importance_sampling_level"):
        return
    ours = run.setting("loss_fn", str, "dapo")
    level = run.flag("importance_sampling_level", str, "sequence" if ours == "gspo" else "token")
    loss_fn = "dapo" if ours == "gspo" else ours
    if run.given("loss_type"):
        loss_fn = _LOSSES[run.flag("loss_type", str)][0]
    if level == "sequence" and loss_fn == "dapo":
        loss_fn = "gspo"
    elif level != "token":
        run.refuse("importance_sampling_level", "Use token, or sequence with loss_type dapo, grpo, bnpo or dr_grpo.")
    run.give("loss_fn", loss_fn, "loss_type", "importance_sampling_level")


def _forget_the_files_upper_clip(run: Translation) -> None:
    """cispo's upper bound means something else than the other losses', so one does not carry over to the other."""
    if "loss_type" in run.overriding_flags and "clip_higher" in run.values:
        run.values["clip_higher"] = run.setting("clip_lower", float, 0.2)
        if run.setting("loss_fn", str) == "cispo":
            del run.values["clip_higher"]


def _translate_clipping(run: Translation) -> None:
    had_own_upper_clip = run.setting("clip_higher", float) != run.setting("clip_lower", float, 0.2)
    if run.given("epsilon"):
        run.give("clip_lower", run.flag("epsilon", float), "epsilon")
    if run.setting("loss_fn", str) == "cispo":
        # There, epsilon_high is the cap itself.
        cap = run.flag("epsilon_high", float, 5.0)
        if cap < 1:
            run.refuse("epsilon_high", "With cispo it caps the ratio itself, so give 1 or more.")
        if run.given("epsilon_high") or "clip_higher" not in run.values:
            run.give("clip_higher", cap - 1, "epsilon_high", "loss_type")
    elif run.given("epsilon_high"):
        run.give("clip_higher", run.flag("epsilon_high", float), "epsilon_high")
    elif run.given("epsilon") and not had_own_upper_clip:
        run.give("clip_higher", run.flag("epsilon", float), "epsilon")


def _check_entropy(run: Translation, micro_batches: int) -> None:
    """Our bonus is averaged as the loss is. TRL's is always a mean over one micro-batch's tokens."""
    denominator = run.setting("loss_denominator", str)
    is_one_update = run.setting("num_mini_batches", int, 1) == 1
    if micro_batches > 1:
        run.problems.append(f"entropy_coef is not supported with this batch. {_ONE_MICRO_BATCH}.")
    elif denominator != "token" and not (denominator == "step_token" and is_one_update):
        run.problems.append(
            "entropy_coef is not supported with this loss_type and batch: TRL averages the entropy over an update's "
            "tokens, and here it is averaged as the loss is. Use loss_type bnpo, or remove it."
        )


def translate_reference(run: Translation) -> None:
    if not run.flag("sync_ref_model", bool, False):
        return
    every = run.flag("ref_model_sync_steps", int, 512)
    steps, rest = divmod(every, updates_per_step(run))
    if rest:
        run.problems.append(
            f"ref_model_sync_steps {every} is not supported, since the reference moves only between two batches. "
            f"Make it a multiple of a batch's {updates_per_step(run)} updates."
        )
    run.give("ref_policy_update_freq", steps, "sync_ref_model", "ref_model_sync_steps")
    if run.given("ref_model_mixup_alpha"):
        run.give("alpha", run.flag("ref_model_mixup_alpha", float), "ref_model_mixup_alpha")


def translate_rho(run: Translation) -> None:
    """Translates the importance sampling flags. TRL weighs samples by rho only where vLLM has sampled them."""
    uses_vllm = (
        run.setting("vllm_num_engines", int)
        or run.setting("vllm_server_urls", list[str])
        or run.setting("engine", str) == "vllm"
    )
    if not uses_vllm or run.setting("engine", str) == "embedded" or run.setting("use_vllm_logprobs", bool):
        return
    switch, mode_flag = "vllm_importance_sampling_correction", "vllm_importance_sampling_mode"
    lower_flag = "vllm_importance_sampling_clip_min"
    upper_flag = "vllm_importance_sampling_cap"  # The older name, which wins.
    if not run.given(upper_flag):
        upper_flag = "vllm_importance_sampling_clip_max"
    flags = run.given(switch, mode_flag, lower_flag, upper_flag)
    if not flags and _has_own_rho(run):
        return
    # TRL's defaults follow from use_vllm, so with that flag they are the user's choice too.
    flags += run.given("use_vllm")

    corrects = run.flag(switch, bool, True)
    run.give("use_rho_correction", corrects, *flags)
    if not corrects:
        return
    run.preset["replay_sampling_mask"] = True  # TRL replays it only together with this correction.
    mode = run.flag(mode_flag, str, "sequence_mask")
    if mode not in _RHO_MODES:
        raise InputError(f"{mode_flag} must be one of {', '.join(_RHO_MODES)}, but got {mode!r:.80}.")
    lower = run.flag(lower_flag, float, 0.0)
    upper = run.flag(upper_flag, float, 0.0 if upper_flag in run.flags else 3.0)
    bounding, other = ("mask", "clamp") if mode.endswith("mask") else ("clamp", "mask")
    run.give("rho_sequence_product", mode.startswith("sequence"), *flags)
    run.give(f"rho_{bounding}_lower_bound", lower, *flags)
    run.give(f"rho_{bounding}_upper_bound", upper, *flags)
    run.give(f"rho_{other}_lower_bound", 0.0, *flags)
    run.give(f"rho_{other}_upper_bound", 0.0, *flags)


def _has_own_rho(run: Translation) -> bool:
    """Whether our own settings describe rho. A product over whole responses would also drop most stale ones."""
    if run.is_of_a_run:
        return run.setting("use_rho_correction", bool) is not False or not run.given("use_vllm")
    is_off = "use_rho_correction" in run.values and run.setting("use_rho_correction", bool) is False
    is_by_token = run.setting("async_steps", int) or run.setting("score_centering", int)
    return is_off or any(name.startswith("rho_") for name in run.values) or bool(is_by_token)


def translate_optimizer(run: Translation) -> None:
    if (optim := run.flag("optim", str)) in _OPTIMIZERS:
        run.give("optim", _OPTIMIZERS[optim], "optim")
    elif optim:
        run.refuse("optim", f"Use one of {', '.join(_OPTIMIZERS)}.")
    if "max_grad_norm" in run.flags:
        run.values["max_grad_norm"] = run.flag("max_grad_norm", float) or None  # To TRL, 0 is off.

    schedule = run.flag("lr_scheduler_type", str)
    if schedule in _SCHEDULES:
        run.give("lr_scheduler_type", _SCHEDULES[schedule], "lr_scheduler_type")
    elif schedule:
        run.refuse("lr_scheduler_type", f"Use one of {', '.join(_SCHEDULES)}, or a callback that calls set_lr.")
    _translate_floor(run, schedule)
    if schedule != "constant":  # In transformers, that one has no warm-up.
        _translate_warmup(run)
    elif run.is_of_a_run:
        run.values |= {"warmup_steps": 0, "warmup_ratio": 0.0}


def _translate_floor(run: Translation, schedule: str | None) -> None:
    options = as_mapping("lr_scheduler_kwargs", run.flag("lr_scheduler_kwargs", object))
    if schedule == "cosine_with_min_lr" and options.keys() == {"min_lr_rate"}:
        run.give("min_lr_rate", convert("min_lr_rate", options["min_lr_rate"], float), "lr_scheduler_kwargs")
    elif schedule == "cosine_with_min_lr" and options.keys() == {"min_lr"}:
        rate = convert("min_lr", options["min_lr"], float) / (run.setting("learning_rate", float) or 1)
        run.give("min_lr_rate", rate, "lr_scheduler_kwargs")
    elif options or schedule == "cosine_with_min_lr":
        run.refuse("lr_scheduler_kwargs", "It takes either min_lr or min_lr_rate, for cosine_with_min_lr.")


def _translate_warmup(run: Translation) -> None:
    """`warmup_steps` below 1 is a share of the run. Above 0, it wins over the older `warmup_ratio`."""
    if not run.given("warmup_steps", "warmup_ratio"):
        return
    length = run.flag("warmup_steps", float, 0.0)
    is_a_count = length >= 1
    run.values["warmup_steps"] = int(length) if is_a_count else 0
    run.values["warmup_ratio"] = 0.0 if is_a_count else length or run.flag("warmup_ratio", float, 0.0)
