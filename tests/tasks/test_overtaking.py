"""`max_off_policy_steps` as a run meets it. The order of the queue itself is in `test_queue.py`."""

import json
import threading

import pytest

from open_rl import InputError, Stopped
from tests import tiny
from tests.stand_in_vllm import StandInVLLM
from tests.support import Hook, arguments_for_vllm, killed, metrics_of, traces_of


class SlowOnOnePrompt(StandInVLLM):
    def __init__(self, folder):
        super().__init__(folder)
        self.slow = self.stream = None
        self.may_answer = threading.Event()

    def holding_until(self, step):
        """Callbacks that hold back the third prompt, which in order is step 2's, until this step is done."""

        def choose(trainer):
            self.stream = trainer.data_loader.queue.by_task["default"].stream
            _, self.slow = self.stream[2]

        return {"hold": Hook("pre_train", choose), "free": Hook("post_step", lambda _: self.may_answer.set(), step)}

    def _answer(self, request):
        body = json.loads(request.body or "{}")
        if self.slow and body.get("token_ids") == list(self.slow.tokens) and body["priority"] >= 0:
            self.may_answer.wait(10)  # Runs out only if the run waits for a group that it could overtake.
        return super()._answer(request)

    def _generate(self, body):
        """Without versions, a sample's age counts from when it was asked for."""
        return super()._generate(body) | {"weight_versions": None}


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [False, True])
def test_finished_groups_overtake_a_slow_one_and_each_prompt_is_trained_once(fit, tiny_model, tmp_path, resumes):
    server = SlowOnOnePrompt(tiny_model())
    # More rows than are trained on, so that the next epoch cannot make up for a lost prompt.
    data = tiny.write_rows(tmp_path / "train.jsonl", tiny.questions(range(20)))
    folder = tmp_path / "run"
    with server.serving() as url:
        settings = {"vllm_server_urls": [url], "async_steps": 1, "max_off_policy_steps": 3, "output_dir": folder}
        settings |= {"num_training_steps": 5, "num_unique_prompts_rollout": 2, "response_length": 4}
        settings |= {"dataset_mixer_list": [data], "checkpoint_state_freq": 2}
        if resumes:
            with pytest.raises(Stopped):
                fit(**settings, callbacks=server.holding_until(3) | killed("pre_step", 3))
        fit(**settings, callbacks=server.holding_until(3))
    rows = [{sample["row"] for sample in traces_of(folder, step)} for step in range(1, 6)]
    assert server.slow.row not in rows[0] | rows[1] | rows[2]
    assert sorted(row for taken in rows for row in taken) == sorted(server.stream[n][1].row for n in range(10))
    if not resumes:
        assert server.slow.row in rows[3]
        assert max(row["num_steps_off_policy"] for row in metrics_of(folder)) == 3


@pytest.mark.parametrize(("most_stale", "adapters"), [(1, 3), (None, 6), (6, 8)])
def test_an_engine_has_room_for_the_adapter_of_each_running_sample(fit, monkeypatch, most_stale, adapters):
    arguments = arguments_for_vllm(fit, monkeypatch, async_steps=1, use_peft=True, max_off_policy_steps=most_stale)
    assert f"--max-loras={adapters}" in arguments


@pytest.mark.parametrize(
    ("most_stale", "inflight", "warns"), [(3, False, True), (3, True, False), (None, False, False)]
)
def test_a_run_warns_if_its_syncs_wait_for_the_long_answers(fit, monkeypatch, caplog, most_stale, inflight, warns):
    arguments_for_vllm(fit, monkeypatch, async_steps=1, max_off_policy_steps=most_stale, inflight_updates=inflight)
    assert ("Turn inflight_updates on" in caplog.text) == warns


@pytest.mark.parametrize(("async_steps", "message"), [(0, "no effect without async_steps"), (4, "cannot be below")])
def test_a_bound_that_cannot_apply_is_refused(fit, async_steps, message):
    with pytest.raises(InputError, match=message):
        fit(vllm_server_urls=["http://127.0.0.1:9"], async_steps=async_steps, max_off_policy_steps=3)
