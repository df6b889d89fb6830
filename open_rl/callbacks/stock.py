"""OLMo-core's own callbacks: those that cannot work here are refused, and its W&B callback is mended."""

import functools
import os

from olmo_core.train import callbacks as stock

from open_rl.errors import InputError

UNSUPPORTED: dict[type[stock.Callback], str] = {
    stock.BatchSizeSchedulerCallback: "Resume with another num_unique_prompts_rollout instead.",
    stock.SequenceLengthSchedulerCallback: "Use length_schedule.py:LengthSchedule instead.",
    stock.EvaluatorCallback: "Set dataset_mixer_eval_list instead.",
    stock.HFConverterCallback: "Set save_freq instead.",
    stock.GAPMonitorCallback: "Read trainer.train_module.model in a callback of your own instead.",
}
"""The callbacks that need OLMo-core's own train module or data loader, each with what to do instead."""


def adapt(callback: stock.Callback) -> stock.Callback:
    for kind, fix in UNSUPPORTED.items():
        if isinstance(callback, kind):
            raise InputError(f"{kind.__name__} works only in OLMo-core's pretraining. {fix}")
    if isinstance(callback, stock.WandBCallback) and type(callback).finalize is stock.WandBCallback.finalize:
        vars(callback)["finalize"] = functools.partial(_finish_wandb, callback)
        if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
            callback.cancel_tags = None  # It would ask the service for the tags of a run that is not there.
    return callback


def _finish_wandb(callback: stock.WandBCallback, exit_code: int = 0) -> None:
    """Replaces OLMo-core's `finalize`, which passes `quiet`. W&B no longer takes that."""
    callback.wandb.finish(exit_code=exit_code)
