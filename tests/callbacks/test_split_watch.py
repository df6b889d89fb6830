"""A running job says when its measured times call for another split of learners and engines."""

from types import SimpleNamespace

import pytest
import torch

from open_rl.callbacks import split_watch
from open_rl.callbacks.health import HealthCallback
from open_rl.config import load_config
from open_rl.engines.vllm.engine import VLLMEngine
from open_rl.stored.folder import RunFolder


@pytest.mark.parametrize(
    ("training", "idle", "layout", "advice"),
    [
        # Of 41 s, 1 is the sync. Two learners would train for 20 s, and six engines sample for 40 x 4 / 6.
        (10, 0, {}, "--num_learners_per_node 2 --vllm_num_engines 6 it could take about 27.7 s"),
        (40, 30, {}, "--num_learners_per_node 6 --vllm_num_engines 2 it could take about 27.7 s"),
        (36, 2, {}, None),
        (5, 35, {}, None),  # Both wait, as for tools.
        (10, 0, {"num_learners_per_node": 1, "vllm_num_engines": 1}, None),
        (10, 0, {"num_learners_per_node": [8, 8], "num_nodes": 3, "vllm_num_engines": 8}, "8 --vllm_num_engines 16"),
        (10, 0, {"async_steps": 0}, None),
    ],
)
def test_the_advice_follows_both_sides_work(monkeypatch, caplog, training, idle, layout, advice, tmp_path):
    settings = load_config(None, {"num_learners_per_node": 4, "vllm_num_engines": 4, "async_steps": 4, **layout})
    server, clock = SimpleNamespace(idle_seconds=0.0), SimpleNamespace(now=0.0)
    run = SimpleNamespace(settings=settings.values(), engine=VLLMEngine(None, SimpleNamespace(servers=[server])))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(split_watch, "time", SimpleNamespace(monotonic=lambda: clock.now))
    run.folder = RunFolder(tmp_path)
    monkeypatch.setattr(HealthCallback, "rl", run)
    monkeypatch.setattr(HealthCallback, "trainer", SimpleNamespace(max_steps=100, global_step=0))
    monkeypatch.setattr(HealthCallback, "_signs", lambda self: {})
    monkeypatch.setattr(HealthCallback, "_start_watching_for_gaming", lambda self: None)
    health = HealthCallback()
    health.pre_train()
    for step in range(1, 61):
        compiling = 300 * (step == 1)
        clock.now += 41 + compiling
        server.idle_seconds += idle + compiling
        times = {"time/total": 41 + compiling, "time/training": training + compiling, "time/weight_sync": 1}
        health.log_metrics(step, {"sampler/entropy": 1, **times})
    assert len(caplog.records) == bool(advice) and (advice or "") in caplog.text
