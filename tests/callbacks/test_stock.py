"""OLMo-core's own callbacks in our runs."""

import inspect

import pytest
from olmo_core.train import callbacks as stock

from open_rl import InputError
from open_rl.callbacks.stock import UNSUPPORTED
from tests.support import ROOT, same_weights, steps_in


def test_those_that_watch_a_run_work_and_leave_it_as_it_is(fit, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    callbacks = {
        "stock wandb": stock.WandBCallback(project="test"),
        "console": stock.ConsoleLoggerCallback(),
        "garbage": stock.GarbageCollectorCallback(),
        "speed": stock.SpeedMonitorCallback(),
        "stability": stock.StabilityMonitorCallback(),
        "saver": stock.MetricSaverCallback(),
        "config": stock.ConfigSaverCallback(),
        "configure": type("Configure", (stock.Callback,), {"pre_train": configure})(),
        "profiler": stock.ProfilerCallback(skip_first=0, wait=0, warmup=1, active=1, with_stack=False),
        "merge": stock.ModelMergeCallback(merge_step=3, merge_last_n_steps=2, enabled=True),
    }
    result = fit(callbacks=callbacks)
    folder = result.output_dir
    assert same_weights(result.model_dir, fit().model_dir) and result.metrics["throughput/total tokens"] > 0
    assert any(folder.glob("wandb/wandb/offline-run-*/*.wandb")) and any(folder.glob("profiler/*"))
    assert (folder / "checkpoints" / "metrics.json").exists()
    assert (folder / "checkpoints" / "step3" / "config.json").exists()
    assert steps_in(folder / "checkpoints") == ["step3", "step3-merged"]


def configure(callback):
    callback.trainer.callbacks["config"].config = dict(callback.trainer.settings)


@pytest.mark.parametrize(
    "checkpointer",
    [stock.CheckpointerCallback(save_interval=2, save_async=False), stock.ListCheckpointerCallback(save_steps=[2])],
)
def test_its_checkpointers_save_what_a_run_resumes_from(fit, checkpointer):
    folder = fit(callbacks={"checkpointer": checkpointer}).output_dir
    resumed = fit(resume_from_checkpoint=folder / "checkpoints" / "step2")
    assert same_weights(resumed.model_dir, folder / "hf")


def test_those_that_need_pretraining_are_refused(fit):
    with pytest.raises(InputError, match=r"callbacks.size: BatchSizeSchedulerCallback .* num_unique_prompts_rollout"):
        fit(callbacks={"size": stock.BatchSizeSchedulerCallback()})


def test_the_docs_name_every_one():
    page = (ROOT / "docs" / "reference" / "callbacks.md").read_text()
    refused = next(line for line in page.splitlines() if line.startswith("| Refused at start"))
    for name, kind in inspect.getmembers(stock, inspect.isclass):
        if name.endswith("Callback") and kind is not stock.Callback:
            assert f"`{name}`" in page and (f"`{name}`" in refused) == (kind in UNSUPPORTED), name
