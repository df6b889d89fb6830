"""Engines that the run starts itself, and what happens when they or it die."""

import signal

import numpy as np
import psutil
import pytest

from open_rl import RunError
from open_rl.engines.vllm import sync
from open_rl.engines.vllm.wire import ServerLost
from open_rl.types import Sampling
from tests.support import Hook, are_gone, metrics_of, start, steps_in, traces_of, wait_until

pytestmark = pytest.mark.vllm


def processes_of(trainer, number):
    """The first is the HTTP server, and the engine's core is below that."""
    server = psutil.Process(trainer.engine.pool.servers[number].host.child.process.pid)
    return [server, *server.children(recursive=True)]


def test_no_step_is_lost_to_a_killed_a_stopped_or_a_stuck_engine(fit, model, tmp_path):
    seen = []

    def harm(trainer):
        step, pool = trainer.global_step, trainer.engine.pool
        if step == 1:  # While it samples ahead. The other engine takes over.
            seen.extend(processes_of(trainer, 0) + processes_of(trainer, 1))
            assert {
                connection.laddr.ip
                for process in seen
                for connection in process.net_connections()
                if connection.status == "LISTEN"
            } == {"127.0.0.1"}
            processes_of(trainer, 0)[0].kill()
        if step == 3:  # The last live one, so the run waits for a restart.
            assert [server.name for server in pool.having("live")] == ["engine 1"]
            for process in processes_of(trainer, 1):
                process.send_signal(signal.SIGSTOP)
        if step == 5:
            wait_until(lambda: len(pool.having("live", "needs weights")) == 2)
        if step == 6:  # It still answers /health.
            seen.extend(processes_of(trainer, 0) + processes_of(trainer, 1))
            for process in processes_of(trainer, 0)[1:]:
                process.send_signal(signal.SIGSTOP)
            # Waiting on it here keeps the next sync from being the first to notice.
            with pytest.raises(ServerLost, match="computed nothing"):
                pool.run(pool.sample_on(pool.servers[0], np.array([3]), Sampling(2), 0)).result(120)
        if step == 9:
            processes_of(trainer, 1)[0].kill()

    settings = {
        "vllm_num_engines": 2,
        "kv_cache_gib": 0.05,
        "vllm_timeout": 8,
        "vllm_max_restarts": 1,
        "async_steps": 1,
        "max_off_policy_steps": 1,  # In order, which fixes how many steps are ready when the last engine goes.
    }
    hooks = {"harm": Hook("pre_load_batch", harm)}
    with pytest.raises(RunError, match=r"(?s)No engine is left.*engine1\.log.*ended with status -9"):
        fit(**settings, model_name_or_path=model(), num_training_steps=20, output_dir=tmp_path / "run", callbacks=hooks)
    rows = metrics_of(tmp_path / "run")
    assert [row["step"] for row in rows] in ([*range(1, 10)], [*range(1, 11)])
    assert all(len(traces_of(tmp_path / "run", row["step"])) == 12 for row in rows)
    assert steps_in(tmp_path / "run" / "checkpoints") == [f"step{rows[-1]['step']}"]
    wait_until(lambda: are_gone(seen), seconds=20)


def test_an_engine_that_hangs_in_a_transfer_takes_no_other_with_it(fit, model, monkeypatch):
    send, trainers, states = sync.WeightSender._send_bucket, [], []

    def hang_the_first(sender, bucket, links):
        if trainers and trainers[0].global_step == 2 and trainers[0].engine.pool.servers[0].state == "live":
            assert [len(link.servers) for link in links] == [2]
            for process in processes_of(trainers[0], 0):
                process.send_signal(signal.SIGSTOP)
        send(sender, bucket, links)

    def watch(trainer):
        trainers.append(trainer)
        states.append([server.state == "live" for server in trainer.engine.pool.servers])

    monkeypatch.setattr(sync.WeightSender, "_send_bucket", hang_the_first)
    settings = {"vllm_num_engines": 2, "kv_cache_gib": 0.05, "vllm_timeout": 8, "vllm_max_restarts": 0}
    result = fit(**settings, model_name_or_path=model(), callbacks={"watch": Hook("pre_step", watch)})
    assert result.metrics["step"] == 3 and states == [[True, True], [True, True], [False, True]]


def test_kill_9_leaves_no_process_behind(base_settings, model, tmp_path):
    settings = {
        **base_settings,
        "model_name_or_path": model(),
        "output_dir": tmp_path / "run",
        "num_training_steps": 9999,
    }
    trainer = start({**settings, "vllm_num_engines": 1, "kv_cache_gib": 0.05})
    try:
        wait_until((tmp_path / "run" / "traces" / "step2.jsonl").exists, trainer, seconds=600)
        children = psutil.Process(trainer.pid).children(recursive=True)
    finally:
        trainer.kill()
    assert len(children) >= 3
    wait_until(lambda: are_gone(children), seconds=20)


def test_an_engine_that_is_not_up_in_time_stops_the_run(fit, model):
    with pytest.raises(RunError, match="not up within vllm_startup_timeout"):
        fit(model_name_or_path=model(), vllm_num_engines=1, kv_cache_gib=0.05, vllm_startup_timeout=0.1)
