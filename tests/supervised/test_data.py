"""The forms of data that SFT and DPO read, as `open-rl data` shows them."""

import csv
import json
import re
import tracemalloc

import datasets
import pyarrow as pa
import pytest

from tests import talker
from tests.supervised.support import ROWS, assistant, stretches, user
from tests.support import Hook, as_flags, printed_rows, rows_of, traces_of

Q = "<|im_start|>u\nQ<|im_end|>\n<|im_start|>a\n"
QA = f"{Q}⟦A<|im_end|>⟧"
SYSTEM = "<|im_start|>s\nS<|im_end|>\n"
AGAIN = "\n<|im_start|>u\nR<|im_end|>\n<|im_start|>a\n⟦B<|im_end|>⟧"
TWO_TURNS = [user("Q"), assistant("A"), user("R"), assistant("B")]
FORMS = {
    "messages": ({"messages": TWO_TURNS}, QA + AGAIN),
    "messages as JSON text": ({"Messages": json.dumps(TWO_TURNS)}, QA + AGAIN),
    "messages beside their prompt": ({"prompt": "Q", "messages": TWO_TURNS, "response": "B"}, QA + AGAIN),
    "a question at the end": ({"messages": TWO_TURNS[:3]}, QA),
    "a turn of weight 0": (
        {"messages": [user("Q"), assistant("A", weight=0), *TWO_TURNS[2:]]},
        f"{Q}A<|im_end|>{AGAIN}",
    ),
    "ShareGPT": (
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "system": "S"},
        SYSTEM + QA,
    ),
    "prompt and completion": ({"prompt": "Q", "completion": "A"}, QA),
    "the same as messages": ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, f"{Q}A<|im_end|>{AGAIN}"),
    "a completion with its end": ({"prompt": "Q", "completion": "A<|im_end|>"}, QA),
    "a prompt that is templated": ({"prompt": Q, "completion": "A"}, QA),
    "Alpaca": ({"instruction": "Q", "input": "I", "output": "A", "text": "?"}, QA.replace("Q", "Q\n\nI")),
    "text": ({"text": "Some words"}, "S⟦ome words<|im_end|>⟧"),
}


def test_each_form_of_a_demonstration(show):
    shown, _ = show([row for row, _ in FORMS.values()])
    assert dict(zip(FORMS, map(stretches, shown), strict=True)) == {name: [text] for name, (_, text) in FORMS.items()}


def test_settings_choose_the_columns_and_what_is_trained(show):
    def text(row, **settings):
        return stretches(show([row], **settings)[0][0])

    assert text({"problem": "Q", "meta": {"worked": "A"}}, completion_key="meta.worked") == [QA]
    assert text({"prompt": "Q", "chosen": [user("Q"), assistant("A")]}, completion_key="chosen") == [QA]
    assert text({"body": "Words"}, sft_messages_key="body") == ["W⟦ords<|im_end|>⟧"]
    assert text({"prompt": "Q", "completion": " A"}, apply_chat_template="messages") == ["Q⟦ A<|im_end|>⟧"]
    assert text({"prompt": "Q", "completion": " A"}, chat_template_name="plain") == ["Q⟦ A<|im_end|>⟧"]
    assert text({"messages": TWO_TURNS[:2]}, assistant_only_loss=False) == [f"{Q[:12]}⟦{Q[12:]}A<|im_end|>\n⟧"]


def test_tokenised_rows(show):
    rows = [{"input_ids": [9, 8, 7], "labels": [-100, -100, 7]}, {"input_ids": [9, 8, 7], "completion_mask": [0, 1, 0]}]
    assert [row["sequences"][0]["loss_mask"] for row in show(rows)[0]] == [[0, 0, 1], [0, 1, 0]]


def schema(name, *required):
    properties = {each: {"type": "string", "description": "Any."} for each in required}
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": "Does it.", "parameters": parameters}


def test_calls_in_every_spelling_give_the_same_tokens_also_from_parquet(show, tmp_path):
    tools = [schema("add", "a", "b"), schema("say", "text")]
    calls = [{"name": "add", "arguments": {"a": "1", "b": "2"}}, {"name": "say", "arguments": {"text": "3"}}]

    def row(write_call, result_role="tool"):
        turns = [turn for call in calls for turn in (write_call(call), {"role": result_role, "content": "3"})]
        return {
            "messages": [user("Q"), *turns, assistant("A")],
            "tools": [{"type": "function", "function": each} for each in tools],
        }

    def as_text(call):
        return {**call, "arguments": json.dumps(call["arguments"])}

    usual = row(lambda call: assistant("", tool_calls=[{"type": "function", "function": call}]))
    openai = row(lambda call: assistant(None, tool_calls=[{"id": "x", "type": "function", "function": as_text(call)}]))
    older = row(lambda call: {"role": "assistant", "function_call": as_text(call)}, "function")
    turns = [
        ("human", "Q"),
        *(each for call in calls for each in (("function_call", json.dumps(call)), ("observation", "3"))),
        ("gpt", "A"),
    ]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps(tools)}
    datasets.Dataset.from_list([usual]).to_parquet(tmp_path / "rows.parquet")

    template = {"chat_template_name": talker.folder_of_templates() / "qwen2_5.jinja", "max_position_embeddings": 2048}
    shown = show([usual, openai, older, sharegpt], **template)[0] + show(tmp_path / "rows.parquet", **template)[0]
    expected = talker.make_tokenizer(talker.published_template("qwen2_5")).apply_chat_template(
        usual["messages"], usual["tools"]
    )
    assert [row["sequences"][0]["tokens"] for row in shown] == [expected["input_ids"][:-1]] * 5


def test_plain_tags_have_their_results_inline_and_untrained(show):
    """It is the form that RL chooses for such a tool under a template without calls."""
    calls = [{"name": "calc", "arguments": {"sum": text}} for text in ("1+1", "2+2")]
    results = [{"role": "tool", "content": text} for text in "24"]
    inline = "So <calc>1+1</calc><output>\n2\n</output>\n<calc>2+2</calc><output>\n4\n</output>\nA"
    rows = [[assistant("So ", tool_calls=calls), *results, assistant("A")], [assistant(inline)]]
    rows = [{"messages": [user("Q"), *turns, *TWO_TURNS[2:]], "tools": [schema("calc", "sum")]} for turns in rows]
    shown, said = show(rows, pass_tools_to_chat_template=False)
    expected = "⟦So <calc>1+1</calc>⟧<output>\n2\n</output>\n⟦<calc>2+2</calc>⟧<output>\n4\n</output>\n⟦A<|im_end|>⟧"
    assert list(map(stretches, shown)) == [[Q + expected + AGAIN]] * 2 and "tool_parser_type legacy" in said


@pytest.mark.parametrize("kind", talker.KINDS)
@pytest.mark.slow_after_first_case
def test_a_runs_own_episodes_are_trained_on_token_for_token(fit, show, talker_model, eval_data, kind):
    settings = talker.COMMON | talker.KINDS[kind] | {"per_turn_max_tokens": 12, "dataset_mixer_eval_list": eval_data}
    folder = fit(model_name_or_path=talker_model, eval_pass_at_k=4, **settings).output_dir
    for source, samples in [("traces", traces_of(folder, 1)), ("evals", rows_of(folder / "evals" / "step1.jsonl"))]:
        ended = [sample for sample in samples if sample["finish_reason"] == "stop"]
        lowest = sorted(sample["reward"] for sample in ended)[len(ended) // 2]
        kept = [sample for sample in ended if sample["reward"] >= lowest]
        shown, said = show(folder / source, min_reward=lowest)
        assert f"Dropped {len(samples) - len(kept)} of {len(samples)}" in said
        for row, sample in zip(shown, kept, strict=True):
            contexts = [
                each["tokens"][: place + 1]
                for each in row["sequences"]
                for place, mask in enumerate(each["loss_mask"])
                if mask
            ]
            turns = [(turn["prompt_tokens"], turn["completion_tokens"]) for turn in talker.turns_of(sample)]
            assert contexts == [prompt + own[: count + 1] for prompt, own in turns for count in range(len(own))]


def test_samples_must_be_correct_by_default_and_are_rendered_anew_for_another_template(
    show, cli, file_of, talker_model
):
    tokenizer = talker.make_tokenizer()

    def sample(text, **fields):
        tokens = {"prompt_tokens": tokenizer.encode(Q), "completion_tokens": tokenizer.encode(f"{text}<|im_end|>")}
        return {**tokens, "completion": text, "reward": 1.0, "finish_reason": "stop", **fields}

    evals = [sample(text, messages=[user("Q")], correct=text == "A") for text in "AB"]
    traces = [sample("A", prompt=Q), sample("B", prompt=Q, reward=0.5), sample("C", prompt=Q, finish_reason="length")]
    shown, said = show(evals + traces)
    assert list(map(stretches, shown)) == [[QA]] * 2
    assert "1 that are not correct, 1 with a reward below min_reward 1, 1 that were cut off" in said
    [row], _ = show(evals, chat_template_name="chatml")
    assert stretches(row) == ["<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n⟦A<|im_end|>⟧"]
    flags = as_flags({"objective": "sft", "model_name_or_path": talker_model, "chat_template_name": "chatml"})
    assert "row 1: It was sampled with another tokenizer, chat template" in cli("data", file_of(traces), *flags)[2]


PAIR = [QA], [QA.replace("A", "B")]
PAIRS = {
    "text": ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR),
    "messages": ({"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]}, PAIR),
    "UltraFeedback": (
        {"prompt": "Q", "chosen": TWO_TURNS[:2], "rejected": [user("Q"), assistant("B")], "messages": TWO_TURNS[:2]},
        PAIR,
    ),
    "LLaMA-Factory": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
        PAIR,
    ),
    "Orca": (
        {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"},
        tuple([SYSTEM + each] for [each] in PAIR),
    ),
    "no prompt": (
        {"chosen": TWO_TURNS, "rejected": [*TWO_TURNS[:3], assistant("C")]},
        ([f"{Q}A<|im_end|>{AGAIN}"], [f"{Q}A<|im_end|>{AGAIN.replace('B', 'C')}"]),
    ),
    "text without a prompt": (
        {"chosen": "It is blue", "rejected": "It is black"},
        (["It is⟦ blue<|im_end|>⟧"], ["It is⟦ black<|im_end|>⟧"]),
    ),
}


def test_each_form_of_a_pair(show):
    shown, _ = show([row for row, _ in PAIRS.values()], "dpo")
    found = [(stretches(row["chosen"]), stretches(row["rejected"])) for row in shown]
    assert dict(zip(PAIRS, found, strict=True)) == {name: sides for name, (_, sides) in PAIRS.items()}


def test_no_row_is_dropped_or_cut_in_silence(show):
    rows = [{"prompt": "Q", "completion": "A" * count} for count in (1, 9)] + [{"prompt": "Q" * 20, "completion": "A"}]
    rows += [{"prompt": "Q", "completion": " "}, {"messages": [user("Q")]}, {"messages": [assistant("A")]}]
    shown, said = show(rows, max_seq_length=12)
    assert list(map(stretches, shown)) == [[QA]]
    assert "Dropped 5 of 6" in said and "2 with no answer to train on, 1 with no prompt, 2 longer than max_seq" in said
    shown, said = show(rows, max_seq_length=12, truncate_long_rows=True)
    assert list(map(stretches, shown)) == [[QA], [f"{Q}⟦AAA⟧"]]
    assert "Cut 1 of 6" in said and "1 whose prompt alone fills" in said
    _, said = show(
        [PAIRS["text"][0], {"prompt": "Q", "chosen": "A", "rejected": "A"}, {"prompt": "Q", "chosen": "A"}], "dpo"
    )
    assert "1 whose two answers are the same, 1 without a chosen and a rejected answer" in said


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("sft", {"question": "Q", "answer": "A"}, "its columns are question, answer; .* completion_key"),
        ("dpo", {"messages": TWO_TURNS}, "dpo reads chosen and rejected"),
        (
            "sft",
            {"messages": [user("Q"), {"role": "critic", "content": "A"}]},
            "line 1 has a message of the role 'critic'",
        ),
        ("sft", {"messages": [user("Q"), assistant("A", weight=0.5)]}, "weight 0.5"),
        ("sft", {"messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]}, "as an object"),
        ("sft", {"messages": [user([{"type": "image"}]), assistant("A")]}, "1 places for pictures"),
        ("sft", {"question": "Q", "context": "C", "response": "A"}, "Set show_passage"),
        ("sft", {"input_ids": [9, 8, 7], "labels": [8, 7, -100]}, "Do not shift"),
        ("sft", {"prompt": "Q", "completion": "A", "label": False}, "marks an answer as bad"),
        ("sft", {"input_ids": [9, 8, 700]}, "has token 700"),
        ("dpo", {"chosen": TWO_TURNS[:2], "rejected": TWO_TURNS[2:]}, "answer different prompts"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(cli, file_of, talker_model, objective, row, message):
    status, _, errors = cli("data", file_of([row]), "--objective", objective, "--model_name_or_path", talker_model)
    assert status and re.search(message, errors), errors


def test_without_a_model_a_tables_rows_are_shown_as_messages(cli, tmp_path):
    with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Instruction", "Chosen", "Rejected"], ["Q", "A", "B"]])
    [row] = printed_rows(cli("data", tmp_path / "pairs.csv", "--objective", "dpo"))
    assert row["rejected"]["messages"] == [user("Q") | {"trained": False}, assistant("B", trained=True)]


@pytest.mark.slow
@pytest.mark.long
def test_the_tokens_stay_on_disk(train, file_of):
    """Arrow's buffers are counted too, apart from those that map a file."""
    rows = [{"input_ids": [number % 250, number // 250, *range(10, 260)] * 4} for number in range(2000)]
    source = file_of(rows)
    train("sft", ROWS["sft"])
    held = []
    hook = Hook("pre_train", lambda _: held.append(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()))
    settings = {"dataset_mixer_list": [source], "num_training_steps": 1, "train_batch_size": 1}
    train("sft", **settings)
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        train("sft", callbacks={"memory": hook}, **settings)
    finally:
        tracemalloc.stop()
    assert held[0] - before < 0.25 * 4 * sum(len(row["input_ids"]) for row in rows)
