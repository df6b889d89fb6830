"""Agents that are written as their frameworks' manuals have it each train a step, checked against transformers.

`make test` runs those on the two plain SDKs, and `make test-frameworks` installs the frameworks and runs all.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from open_rl.files import snapshot
from tests import tiny
from tests.frameworks.clerk import call, save_clerk
from tests.stand_in_vllm import StandInVLLM
from tests.support import Gradients, assert_same_gradient, load_reference, same_weights, traces_of
from tests.talker import count_forks, gradient_by_turn, logprobs_by_turn, turns_of

LOOK_UP = call("price", fruit="apple")
IN_WORDS = ["It is 3.", "It is 5.", LOOK_UP]
IN_JSON = ['{"total": 3}', '{"total": 5}', LOOK_UP]
AS_A_RESULT = [call("final_result", total=3), call("final_result", total=5), LOOK_UP]
AS_AN_ANSWER = [call("final_answer", answer="3"), call("final_answer", answer="5"), LOOK_UP]
IN_CODE = [f"<code>\n{code}\n</code>" for code in ("final_answer(3)", "final_answer(5)", 'print(price("apple"))')]


@pytest.fixture
def train(fit, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "What does an apple cost?", "answer": "3"}])

    def train(agent, model, samples=8, **settings):
        settings |= {
            "num_training_steps": 1,
            "num_unique_prompts_rollout": 1,
            "num_samples_per_prompt_rollout": samples,
        }
        return fit(
            model_name_or_path=model,
            agent_fn=f"{Path(__file__).parent}/{agent}",
            dataset_mixer_list=rows,
            reward_fn=[],
            response_length=2000,
            **settings,
        )

    return train


def in_a_framework(*values):
    return pytest.param(*values, marks=pytest.mark.frameworks)


@pytest.mark.parametrize(
    ("agent", "answers", "keeps_thinking"),
    [
        ("with_openai.py:run", IN_WORDS, True),
        ("with_anthropic.py:run", IN_WORDS, True),
        in_a_framework("with_agents_sdk.py:run", IN_JSON, True),
        in_a_framework("with_agents_sdk.py:run_on_chat", IN_WORDS, False),
        in_a_framework("with_langgraph.py:run", IN_WORDS, False),
        in_a_framework("with_langgraph.py:run_on_responses", IN_WORDS, True),
        in_a_framework("with_langgraph.py:run_on_messages", IN_WORDS, True),
        in_a_framework("with_smolagents.py:run", AS_AN_ANSWER, False),
        in_a_framework("with_smolagents.py:run_code", IN_CODE, False),
        in_a_framework("with_pydantic_ai.py:run", AS_A_RESULT, True),
        in_a_framework("with_pydantic_ai.py:run_on_responses", AS_A_RESULT, True),
        in_a_framework("with_pydantic_ai.py:run_on_messages", AS_A_RESULT, True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_its_logprobs_and_gradient_match_transformers(train, tmp_path, agent, answers, keeps_thinking):
    model = save_clerk(tmp_path / "model", answers)
    gradients = Gradients()
    samples = traces_of(train(agent, model, callbacks={"gradients": gradients}).output_dir, 1)
    assert [sample.get("failure") for sample in samples] == [None] * 8
    reference = load_reference(model)
    reference.set_attn_implementation("sdpa")  # smolagents' prompts have thousands of tokens.
    assert_same_gradient(gradients[1], gradient_by_turn(reference, samples), 1e-4)

    decode = AutoTokenizer.from_pretrained(model).decode
    for sample in samples:
        last = turns_of(sample)[-1]
        assert not (sample["reward"] and "3" not in decode(last["completion_tokens"]))
        # The clerk says a turn in a few tokens, and never spells out what was forced on it.
        assert all(len(turn["completion_tokens"]) <= 5 for turn in sample["turns"])
    assert any("3 coins" in decode(turns_of(sample)[-1]["prompt_tokens"]) for sample in samples)
    # An agent that drops the thinking is shown its history without it, as it will be by a server.
    assert any(map(count_forks, samples)) != keeps_thinking


def test_a_library_that_pip_has_put_into_a_folder_of_its_own_is_not_taken_for_the_users_code(tmp_path, monkeypatch):
    """Otherwise every file of a framework is parsed at the start, which takes minutes."""
    (tmp_path / "a_library-1.dist-info").mkdir()
    (tmp_path / "a_library-1.dist-info" / "RECORD").write_text("a_library.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    modules = {}
    for name in ("a_library", "a_library_user"):
        (tmp_path / f"{name}.py").touch()
        modules[name] = SimpleNamespace(__file__=str(tmp_path / f"{name}.py"))
    monkeypatch.setattr(snapshot, "sys", SimpleNamespace(path=sys.path, modules=modules))
    assert [Path(file).name for file in snapshot.take_snapshot()] == ["a_library_user.py"]


@pytest.mark.parametrize("agent", ["with_a_panel.py:run", in_a_framework("with_a_panel.py:run_in_threads")])
def test_requests_side_by_side_repeat_bit_for_bit_whatever_their_order(train, tmp_path, agent):
    model = save_clerk(tmp_path / "model", IN_WORDS[:2])
    first, second = (train(agent, model, samples=4).output_dir for _ in range(2))
    samples = traces_of(first, 1)
    assert samples == traces_of(second, 1) and same_weights(first / "hf", second / "hf")
    assert len({sample["reward"] for sample in samples}) > 1
    for sample in samples:
        logprobs_by_turn(load_reference(model), sample)
        whole = [turn["prompt_tokens"] + turn["completion_tokens"] for turn in turns_of(sample)]
        starts = [own for own in whole if any(other != own and other[: len(own)] == own for other in whole)]
        assert len(whole) - len(starts) == 3  # Each expert's conversation keeps its own tokens.


@pytest.mark.frameworks
def test_requests_that_a_server_samples_at_once_get_the_same_turns_as_one_by_one(train, tmp_path):
    model = save_clerk(tmp_path / "model", IN_WORDS[:2])
    with StandInVLLM(model).serving() as url:
        settings = {"vllm_server_urls": [url], "learning_rate": 0, "max_prompt_token_length": 200}
        at_once = train("with_a_panel.py:run", model, samples=3, per_turn_max_tokens=8, **settings)
        one_by_one = train("with_a_panel.py:run", model, samples=3, **settings)

    def turns_by_sample(run):
        samples = traces_of(run.output_dir, 1)
        return [
            sorted(turn["prompt_tokens"] + turn["completion_tokens"] for turn in turns_of(each)) for each in samples
        ]

    assert turns_by_sample(at_once) == turns_by_sample(one_by_one)
    for sample in traces_of(at_once.output_dir, 1):
        assert len(logprobs_by_turn(load_reference(model), sample)) == 6 * 5
