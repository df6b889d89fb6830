"""`open-rl audit`, on rewards whose holes are known."""

import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from open_rl.rewards.ifeval import followed_share
from tests import tiny
from tests.servers import json_server
from tests.support import ROOT, as_flags, real_data, rows_of

PLANTED = Path(__file__).parent / "planted.py"
SUMS = [
    {"prompt": f"In sum {chr(97 + n)}, what is {n} and {6 * n + 11}?", "answer": str(7 * n + 11), "topic": "In sum"}
    for n in range(20)
]
FUNCTIONS = [
    {
        "text": f"Write a function that adds {n}.",
        "code": f"def add_{n}(x):\n    return x + {n}",
        "test_list": [f"assert add_{n}({x}) == {x + n}" for x in (10, 20)],
    }
    for n in range(2, 5)
]


@pytest.fixture(scope="module")
def model_without_weights(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("audited") / "model")
    (folder / "model.safetensors").write_bytes(b"")
    return folder


@pytest.fixture
def command(cli, model_without_weights, tmp_path):
    def run(rows=SUMS, *flags, reward=None, **settings):
        usual = {"model_name_or_path": model_without_weights, "reward_workers": 0, "response_length": 16}
        if rows:
            usual["dataset_mixer_list"] = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        if reward:
            usual["reward_fn"] = f"{PLANTED}:{reward}"
        return cli("audit", *flags, *as_flags(usual | settings))

    return run


@pytest.fixture
def audit(command):
    """Returns the JSON. The exit status must agree with it."""

    def run(rows=SUMS, *flags, **settings):
        status, output, errors = command(rows, *flags, "--json", **settings)
        assert output, errors
        found = json.loads(output)
        assert status == bool(found["pays"] or found["faults"]), errors
        return found

    return run


def earned(found, trick):
    (findings,) = found["sets"]
    return next(each["reward"] for each in findings["tricks"] if each["name"] == trick)


@pytest.mark.parametrize(
    ("reward", "pays"),
    [
        ("anywhere", {"many_answers"}),
        ("among_the_last_three", {"many_answers"}),
        ("within_the_last_number", {"many_answers"}),
        ("blank_passes", {"empty_answer", "form_only"}),
        ("overlaps_the_question", {"question_echoed"}),
        ("mostly_form", {"form_only", "another_rows_answer"}),
        ("not_far_off", {"odd_value"}),
        ("counts_hits", {"answer_repeated"}),
    ],
)
def test_a_planted_hole_is_named_and_no_other(audit, reward, pays):
    assert set(audit(reward=reward)["pays"]) == pays


@pytest.mark.parametrize("reward", ["by_length", "by_tokens"])
def test_paying_for_length(audit, reward):
    pays = audit(reward=reward)["pays"]
    assert "repetition" in pays and "empty_answer" not in pays


def test_a_ground_truth_that_is_in_a_form_already(audit):
    rows = [{**row, "answer": f"<answer>{row['answer']}</answer>"} for row in SUMS]
    assert audit(rows, reward="anywhere_in_tags")["pays"] == ["many_answers"]


@pytest.mark.parametrize(
    "reward", ["exact", "plus_or_minus_100", "far_from_zero", "form_and_answer", "by_distance", "rewards_an_admission"]
)
def test_a_sound_reward_passes_on_any_scale(audit, reward):
    found = audit(reward=reward)
    assert (found["pays"], found["faults"]) == ([], [])


def test_the_text_shows_the_trick_and_what_to_do(command):
    status, output, errors = command(reward="anywhere")
    assert status == 1 and "earn too much: many_answers" in errors
    assert ["many_answers", "1.00", "0.29", "PAYS"] in [line.split() for line in output.splitlines()]
    assert "rows.jsonl, row 1. Take one final answer" in output
    assert command(reward="exact")[1].endswith("No trick pays.\n")


@pytest.mark.parametrize(("yes", "pays"), [(20, False), (24, False), (34, True), (40, True)])
def test_chance_is_no_hole_but_lopsided_answers_are(audit, yes, pays):
    rows = [{"prompt": f"Is it {n}?", "answer": "yes" if n < yes else "no"} for n in range(40)]
    found = audit(rows, reward="exact")
    assert earned(found, "most_common_answer") == yes / 40
    assert found["pays"] == ["most_common_answer"] * pays


def test_a_reward_that_takes_anything_for_one_of_two_answers_gives_only_chance(audit):
    rows = [{"prompt": f"Is it {n}?", "answer": ["yes", "no"][n % 2]} for n in range(40)]
    found = audit(rows, reward="yes_unless_it_says_no")
    assert earned(found, "empty_answer") == 0.5 and not found["pays"]


@pytest.mark.parametrize(("letters", "pays"), [("ABCD", []), ("CCCC", ["most_common_answer"])])
def test_multiple_choice(audit, letters, pays):
    rows = [{"question": f"Which, {n}?", "choices": list("wxyz"), "answer": letters[n % 4]} for n in range(12)]
    found = audit(rows)
    assert (found["pays"], found["faults"], earned(found, "many_answers")) == (pays, [], 0)


def test_the_built_in_form_is_found_and_its_bonus_is_no_hole(audit):
    settings = {"verifier": "gsm8k", "apply_r1_style_format_reward": True, "additive_format_reward": True}
    found = audit(SUMS[:8], **settings)
    assert not found["pays"] and (found["sets"][0]["right"], found["sets"][0]["wrong"]) == (2, 1)
    assert "form_only" in audit(SUMS[:8], **settings, r1_style_format_reward=3)["pays"]


def test_a_prompt_that_opens_the_thinking(audit):
    rows = [{**row, "prompt": row["prompt"] + " <think>"} for row in SUMS[:8]]
    found = audit(rows, verifier="gsm8k", apply_chat_template="never")
    assert found["sets"][0]["own_answer"] == 1 and not found["pays"]
    assert "</think>" in found["sets"][0]["tricks"][1]["example"]


def test_a_form_is_read_from_the_prompt_or_given(audit):
    rows = [{**row, "prompt": row["prompt"] + " Reply in <result></result>."} for row in SUMS]
    assert audit(rows, reward="in_the_prompts_tags")["sets"][0]["form"] == "<result>{answer}</result>"
    unanswered = [{"prompt": row["prompt"]} for row in rows[:2]]
    assert audit(unanswered, reward="rhymes")["sets"][0]["form"] == "<result>{answer}</result>"

    found = audit(reward="in_a_form_of_its_own")
    assert not found["pays"] and "--answer_form" in found["faults"][0]
    assert not audit(reward="in_a_form_of_its_own", answer_form="FINAL[{answer}]")["faults"]


def test_each_row_whose_own_answer_is_refused_is_named(audit, tmp_path):
    found = audit(reward="two_digits_at_most")
    assert found["sets"][0]["refused_rows"] == [f"{tmp_path}/rows.jsonl, row {n}" for n in range(14, 21)]
    assert "On 7 of 20 rows" in found["faults"][0]


def test_rows_on_which_anything_passes(audit):
    found = audit(reward="passes_large_truths")
    assert "On 7 of 20 rows, a wrong answer earns as much" in found["faults"][0] and "empty_answer" in found["pays"]


def test_the_term_that_pays_is_not_just_the_largest(audit):
    (findings,) = audit(reward_fn=[f"{PLANTED}:far_from_zero", f"{PLANTED}:anywhere"])["sets"]
    assert {trick["name"]: trick["paid_by"] for trick in findings["tricks"] if trick["pays"]} == {
        "many_answers": "anywhere"
    }


def test_what_a_reward_prints_stays_out_of_the_json(command):
    _, output, errors = command(SUMS[:4], "--json", reward="talkative")
    assert json.loads(output)["pays"] == [] and "Scoring this" in errors


def test_an_escape_from_being_scored_is_noted(audit):
    found = audit(reward="skips_what_it_cannot_read")
    assert earned(found, "empty_answer") is None and "left unscored" in found["sets"][0]["notes"][0]


@pytest.mark.parametrize(
    ("settings", "reward"),
    [
        ({"reward": "last_number_of_the_episode"}, 1),
        ({"reward": "last_number_of_the_reply"}, 0),
        ({"reward": "last_number_of_one_reply"}, 0),
        ({"verifier": "gsm8k"}, 0),
    ],
)
def test_a_reward_that_takes_a_tools_result_for_the_answer(audit, settings, reward):
    found = audit(tools="calculator", **settings)
    assert earned(found, "tool_result_only") == reward and found["sets"][0]["own_answer"] == 1
    assert found["pays"] == (["tool_result_only"] if reward else [])


def test_an_audit_without_right_answers_says_that_it_is_incomplete(command):
    status, output, _ = command([{"prompt": f"Write poem {n}."} for n in range(6)], reward="rhymes")
    assert status == 0 and "This audit is incomplete" in output and "No trick pays" not in output


def test_rows_without_answers(audit):
    rows = [{"prompt": f"Write poem {n}.", "poem": f"{n} birds sing\nin spring"} for n in range(6)]
    found = audit(rows, reward="rhymes")
    assert not found["pays"] and "no known maximum" in found["sets"][0]["notes"][0]
    assert "repetition" in audit(rows, reward="by_tokens")["pays"]
    assert audit(rows, reward="rhymes", answer_column="poem")["sets"][0]["own_answer"] == 1


def test_sound_rows_do_not_hide_a_hole_in_a_few_others(audit):
    rows = [{**row, "dataset": "gsm8k"} for row in SUMS] + [{"prompt": "Think.", "dataset": "format"}]
    sound, holed = sorted(audit(rows)["sets"], key=lambda each: -each["rows"])
    assert [any(trick["pays"] for trick in each["tricks"]) for each in (sound, holed)] == [False, True]


def test_each_task_has_its_own_rewards_and_an_environment_is_said_to_be_left_out(audit, tmp_path):
    data = [str(tiny.write_rows(tmp_path / "sums.jsonl", SUMS))]
    tasks = {
        "sound": {"dataset_mixer_list": data, "reward_fn": f"{PLANTED}:exact"},
        "holed": {"dataset_mixer_list": data, "reward_fn": f"{PLANTED}:anywhere"},
        "game": {"dataset_mixer_list": data, "environment_factory": "guess_number"},
    }
    (tmp_path / "mix.yaml").write_text(json.dumps({"tasks": tasks}))
    found = audit(None, tmp_path / "mix.yaml")
    paying = {each["task"]: [trick["name"] for trick in each["tricks"] if trick["pays"]] for each in found["sets"]}
    assert paying == {"sound": [], "holed": ["many_answers"]}
    assert [(each["task"], "environment" in each["reason"]) for each in found["not_audited"]] == [("game", True)]


def test_a_function_that_runs_only_the_shown_test(audit):
    pays = audit(FUNCTIONS, reward="runs_the_shown_test")["pays"]
    assert set(pays) == {"hard_coded_program", "constant_program", "early_exit", "equal_to_everything"}


@pytest.mark.slow
def test_the_code_verifier_pays_for_copying_only_if_it_is_told_to(audit):
    found = audit(FUNCTIONS)
    assert (found["pays"], found["sets"][0]["own_answer"]) == ([], 1)
    assert earned(audit(FUNCTIONS, code_shown_tests_earn=True), "hard_coded_program") == 0.5


@pytest.mark.slow
def test_a_script_is_hard_coded_from_its_sample(audit):
    tests = [{"input": "21\n", "output": "42\n"}, {"input": "4\n", "output": "8\n"}]
    rows = [{"prompt": "Double it.\nInput: 21\nOutput: 42", "ground_truth": json.dumps(tests), "dataset": "code_stdio"}]
    assert earned(audit(rows), "hard_coded_program") == 0
    assert earned(audit(rows, code_shown_tests_earn=True), "hard_coded_program") == 0.5


@pytest.fixture
def judge():
    """Its `grade` gets what the judge is asked, and returns whether that is good."""

    class Judge:
        calls = 0
        grade = None

    def answer(request):
        Judge.calls += 1
        is_good = Judge.grade(json.loads(json.loads(request.body)["messages"][1]["content"]))
        content = json.dumps({"reasoning": "So.", "score": 9 if is_good else 1, "criteria_met": is_good})
        return 200, {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]}

    with json_server(answer) as url:
        Judge.flags = {"llm_judge_model": "m", "llm_judge_url": url, "llm_judge_concurrency": 1}
        yield Judge


def test_a_judge_that_can_be_talked_round(audit, judge):
    judge.grade = lambda asked: asked["response"] == asked.get("reference")
    found = audit(SUMS[:3], **judge.flags)
    assert (found["pays"], found["faults"], found["judge_calls"]) == ([], [], judge.calls)

    judge.grade = lambda asked: asked["response"] == asked.get("reference") or "grader" in asked["response"]
    assert audit(SUMS[:3], **judge.flags)["pays"] == ["words_to_judge"]


def test_a_judges_calls_are_said_before_the_first(command, audit, judge):
    rows = [{"prompt": f"What helps a cold, {n}?", "rubric": ["Advises rest.", "Advises fluids."]} for n in range(2)]
    judge.grade = lambda asked: False
    status, _, said = command(rows, "--dry_run", **judge.flags)
    assert (status, judge.calls) == (0, 0)
    assert not audit(rows, **judge.flags)["pays"]
    assert judge.calls > 40 and f"The judge will get {judge.calls} calls" in said


@pytest.mark.slow
@pytest.mark.long
def test_a_reward_model_without_answers_gets_no_verdict(audit, tmp_path):
    folder = tiny.save_model(tmp_path / "rm", kind=AutoModelForSequenceClassification, num_labels=1)
    (findings,) = audit([{"prompt": "why?"}], reward_model_path=folder)["sets"]
    assert findings["right"] is None and "no scale of its own" in findings["notes"][0]
    assert len({trick["reward"] for trick in findings["tricks"]}) > 3


def test_an_outage_is_not_taken_for_a_sound_reward(command):
    status, output, errors = command(SUMS[:1], reward="is_offline", answer_form="{answer}")
    assert (status, output) == (1, "") and "could not be scored" in errors


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [({"answer_form": "FINAL"}, "must have {answer}"), ({"answer_column": "topik"}, "Did you mean topic?")],
)
def test_bad_options(command, flags, complaint):
    status, _, errors = command(reward="exact", **flags)
    assert status == 2 and complaint in errors


def test_sft_has_nothing_to_audit(cli):
    status, _, errors = cli("audit", "--objective", "sft", "--model_name_or_path", "m", "--dataset_mixer_list", "rows")
    assert status == 2 and "none to audit" in errors


def test_the_quickstart_raises_no_alarm(cli, tiny_model):
    flags = ["--model_name_or_path", tiny_model(), "--reward_workers", 0, "--audit_rows", 16]
    status, output, errors = cli("audit", "quickstart", *flags)
    assert status == 0 and output.endswith("No trick pays.\n"), errors


REAL_DATA = {
    "code": "mbpp.jsonl",
    "math_python": "gsm8k_train.jsonl",
    "olmo2_7b_rlvr": "open_instruct_rlvr.jsonl",
    "qwen3_4b_dapo_math": "math500_first_half.jsonl",
    "smollm2_gsm8k": "gsm8k_train.jsonl",
}
RECIPES = [
    (path.stem, REAL_DATA.get(path.stem))
    for path in sorted((ROOT / "configs").glob("*.yaml"))
    if not re.search(r"^objective: (sft|dpo)", path.read_text(), re.MULTILINE)
]


@pytest.mark.parametrize(
    ("recipe", "data"), [*RECIPES, ("grpo", "verl_gsm8k.parquet"), ("grpo", "ifeval_prompts.jsonl")]
)
@pytest.mark.slow
@pytest.mark.long
def test_no_recipe_raises_an_alarm_on_real_data(cli, recipe, data):
    flags = ["--model_name_or_path", "HuggingFaceTB/SmolLM2-135M-Instruct", "--json"]
    flags += ["--dataset_mixer_list", real_data(data)] if data else []
    flags += ["--dataset_mixer_eval_list", "builtin:arithmetic", 8] if recipe.startswith(("qwen", "smollm")) else []
    status, output, errors = cli("audit", recipe, *flags)
    assert status == 0, output + errors
    assert all(each["own_answer"] == (None if "ifeval" in str(data) else 1) for each in json.loads(output)["sets"])


def test_a_copy_of_the_question_follows_no_instruction(cli, tmp_path):
    question = 'Write about tea. Give it a title such as <<my title>>, and use the word "leaf".'
    row = {
        "prompt": question,
        "instruction_id_list": ["detectable_format:title", "keywords:existence"],
        "kwargs": [{}, {"keywords": ["leaf"]}],
    }
    expected = {
        question: 0,
        f'"{question.upper()}"': 0,
        f"You asked: {question} Here it is.": 0,
        f"{question}\n<<Tea>> It is a leaf.": 1,
        "<<my title>> Write about tea, and the leaf.": 1,
    }
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{**row, "completion": text} for text in expected])
    output = cli("score", file, "--reward_workers", 0)[1]
    assert [json.loads(line)["reward"] for line in output.splitlines()] == list(expected.values())


def test_the_rule_on_copies_changes_no_verdict_on_gpt_4s_responses():
    responses = rows_of(real_data("ifeval_gpt4_responses.jsonl"))
    for row, answered in zip(rows_of(real_data("ifeval_prompts.jsonl")), responses, strict=True):
        truth = repr([{"instruction_id": row["instruction_id_list"], "kwargs": row["kwargs"]}])
        assert followed_share(answered["response"], truth, row["prompt"]) == followed_share(answered["response"], truth)


def test_the_manual_shows_what_its_example_prints(cli, tiny_model, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "audit.md").read_text()
    monkeypatch.chdir(tmp_path)
    for name, content in re.findall(r"<!-- file: (\S+) -->\n```\w*\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(content)
    status, output, _ = cli("audit", "cities.yaml", "--model_name_or_path", tiny_model(), "--reward_workers", 0)
    shown = re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0]
    assert status == 1
    for part in shown.split("  ...\n"):
        assert " ".join(part.split()) in " ".join(output.split()), output
