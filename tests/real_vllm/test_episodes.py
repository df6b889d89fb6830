"""Episodes of several turns on a real vLLM."""

import os
import time

import pytest

from open_rl.engines.settings import EngineSettings
from open_rl.engines.vllm.process import EngineProcess, serve_arguments
from tests import talker
from tests.real_vllm.conftest import is_up
from tests.support import Gradients, assert_same_gradient, load_reference, traces_of, wait_until
from tests.tasks.mixed import gradient_of_the_mix, three_kinds

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def served_talker(tmp_path_factory):
    folder = talker.save_talker(tmp_path_factory.mktemp("talker"), hidden_size=128, head_dim=32)
    arguments = serve_arguments(EngineSettings(vllm_num_engines=1, kv_cache_gib=0.05), folder, "float32", 600, True)
    process = EngineProcess(arguments, tmp_path_factory.mktemp("logs") / "vllm.log", [min(os.sched_getaffinity(0))])
    url = process.start()
    try:
        wait_until(lambda: time.sleep(0.2) or process.has_ended or is_up(url), seconds=600)
        yield {"model_name_or_path": folder, "vllm_server_urls": [url]}
    finally:
        process.stop()


@pytest.mark.parametrize(("kind", "ahead"), [("tools", 0), ("inline", 0), ("rewritten", 0), ("rewritten", 1)])
def test_every_turns_logprobs_and_the_gradient_match_transformers(fit, served_talker, kind, ahead):
    gradients = Gradients()
    settings = {**served_talker, **talker.COMMON, **talker.KINDS[kind], "num_training_steps": 2, "async_steps": ahead}
    if ahead:  # In order, so that the step has the same groups, of different lengths, whatever the timing.
        settings["max_off_policy_steps"] = ahead
    result = fit(**settings, learning_rate=0 if ahead else 1e-3, save_freq=1, callbacks={"gradients": gradients})
    samples = traces_of(result.output_dir, 2)
    model = load_reference(result.output_dir / "hf_steps" / "step1")
    assert_same_gradient(gradients[2], talker.gradient_by_turn(model, samples))
    assert any(map(talker.count_forks, samples)) == (kind == "rewritten")


def test_a_step_of_three_kinds_of_task_has_the_gradient_of_transformers(fit, served_talker):
    gradients = Gradients()
    model = served_talker["model_name_or_path"]
    result = fit(**three_kinds(model) | served_talker, callbacks={"gradients": gradients})
    assert_same_gradient(gradients[1], gradient_of_the_mix(load_reference(model), result.output_dir))
