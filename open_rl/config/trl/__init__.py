"""What `like trl` makes of TRL's flags: our settings, a refusal, or a mention among those that are left out."""

from open_rl.config.translation import Translation
from open_rl.config.trl import common, inputs, learning, sizes
from open_rl.config.trl.flags import FIXED, FLAGS, RENAMED

__all__ = ["FLAGS", "translate"]


def translate(run: Translation) -> None:
    """Turns TRL's flags into settings. The order matters: the schedule needs the batch, and rho needs the engine."""
    samples_before = sizes.samples_of_our_settings(run)
    has_dropout = bool(run.setting("use_peft", bool)) and not run.flag("disable_dropout", bool, False)
    common.take_plain_flags(run, FIXED, RENAMED, has_dropout)

    inputs.translate_model(run)
    inputs.translate_data(run)
    inputs.translate_rewards(run)
    inputs.translate_engine(run)
    micro_batches = sizes.translate_batch(run, samples_before)
    sizes.translate_length(run)
    sizes.translate_intervals(run)
    run.preset["eval_pass_at_k"] = run.setting("num_samples_per_prompt_rollout", int, 8)
    learning.translate_loss(run, micro_batches)
    learning.translate_reference(run)
    learning.translate_rho(run)
    learning.translate_optimizer(run)
    common.translate_reporting(run)
