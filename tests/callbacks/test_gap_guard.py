"""The gap guard, against a server that samples with transformers."""

import pytest

from open_rl import RunError
from tests.stand_in_vllm import StandInVLLM
from tests.support import Hook, metrics_of, same_weights, steps_in


@pytest.fixture
def server(tiny_model):
    server = StandInVLLM(tiny_model())
    with server.serving() as server.url:
        yield server


def test_a_server_that_takes_the_weights_passes(fit, server):
    rows = metrics_of(fit(vllm_server_urls=server.url).output_dir)
    assert len(rows) == 3 and all(row["sampler/logprob_diff_max"] < 1e-4 for row in rows)


def test_the_probe_catches_a_server_that_keeps_its_old_weights(fit, server, tmp_path):
    server.reloads_left = 2
    with pytest.raises(RunError, match=r"at step 2, .* of a probe of http"):
        fit(vllm_server_urls=server.url, output_dir=tmp_path / "run")
    assert steps_in(tmp_path / "run" / "checkpoints") == ["step2"]


@pytest.mark.parametrize("updates", [{}, {"num_mini_batches": 3, "num_epochs": 2}], ids=str)
def test_a_batch_with_wrong_logprobs_is_not_trained_on(fit, server, cli, tmp_path, updates):
    hooks = {"spoil": Hook("post_step", lambda _: setattr(server, "sample_error", 0.1), at=1)}
    with pytest.raises(RunError, match=r"at step 2, .* of the samples differ by 0\.1 "):
        fit(vllm_server_urls=server.url, output_dir=tmp_path / "run", save_freq=1, callbacks=hooks, **updates)
    assert cli("export", tmp_path / "run", tmp_path / "saved")[0] == 0
    assert same_weights(tmp_path / "saved", tmp_path / "run" / "hf_steps" / "step1")


def test_max_logprob_gap_sets_the_limit(fit, server):
    server.sample_error = 0.1
    result = fit(vllm_server_urls=server.url, max_logprob_gap=0.11)
    assert result.metrics["sampler/logprob_diff_mean"] == pytest.approx(0.1, abs=1e-4)
