"""Rows in the forms that published data sets and other trainers have, each beside the plain row that it means."""

import json

import datasets
import pytest

from open_rl import InputError
from tests import talker
from tests.supervised.support import assistant, stretches, user


@pytest.fixture
def assert_read_as(show):
    def run(rows, plain, objective="sft", template=None):
        settings = {"max_position_embeddings": 4096}
        if template:
            settings["chat_template_name"] = talker.folder_of_templates() / f"{template}.jinja"
        *found, expected = show([*rows, plain], objective, **settings)[0]
        assert found == [expected] * len(rows)

    return run


def chat(*messages):
    return {"messages": list(messages)}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_thinking_that_has_only_its_closing_tag(assert_read_as, template):
    def row(opening):
        turn = assistant(f"{opening}Hm.\n</think>\n\nWrite `</think>`.")
        return chat(user("Q"), turn, user("R"), turn)

    assert_read_as([row("")], row("<think>\n"), template=template)


def test_an_answer_that_has_its_end_and_a_line_break_ends_once(assert_read_as):
    prompts = ["Q", "<|im_start|>u\nQ<|im_end|>\n<|im_start|>a\n"]
    rows = [{"prompt": prompt, "completion": "A<|im_end|>\n"} for prompt in prompts]
    assert_read_as(rows, chat(user("Q"), assistant("A")))


def test_each_trainers_way_to_leave_a_turn_out(assert_read_as):
    def row(**mark):
        return chat(user("Q"), assistant("A", **mark), user("R"), assistant("B", train=True, masked=False, loss=0.0))

    marks = [{"train": False}, {"loss": False}, {"loss_weight": 0.0}, {"Weight": 0}, {"masked": True}]
    assert_read_as([row(**mark) for mark in marks], row(weight=0))


def test_a_greeting_is_context(assert_read_as):
    rest = user("Q"), assistant("A")
    assert_read_as([chat(assistant("Hi"), *rest)], chat(assistant("Hi", weight=0), *rest))


def test_no_message_is_lost_for_its_role(assert_read_as):
    def row(first, later):
        said = [{"role": role, "content": "S"} for role in (first, later)]
        return chat(said[0], user("Q"), assistant("A"), said[1], assistant("B"))

    rows = [row("developer", "environment"), row("system", "ipython")]
    assert_read_as(rows, row("system", "tool"), template="qwen2_5")


def test_olmo_3s_own_form_of_calls_is_rendered_as_it_is(show):
    messages = [{"role": "system", "content": "S", "functions": "[]"}, user("Q"), assistant("", function_calls="f()")]
    messages += [{"role": "environment", "content": "R"}, assistant("A")]
    template = talker.folder_of_templates() / "olmo3_instruct.jinja"
    [row], _ = show([chat(*messages)], chat_template_name=template)
    expected = talker.make_tokenizer(template.read_text()).apply_chat_template(messages)["input_ids"]
    assert [each["tokens"] for each in row["sequences"]] == [expected]


PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "string"}}, "required": []}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": PARAMETERS}}]}


def call(number, **arguments):
    return {"id": f"id{number}", "type": "function", "function": {"name": "f", "arguments": arguments}}


def result(number):
    return {"role": "tool", "tool_call_id": f"id{number}", "content": f"Result {number}"}


def test_thinking_and_calls_as_parts_or_in_a_sharegpt_turn(assert_read_as):
    written = json.dumps(call(1, a="x")["function"])
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": written}]
    turns = [("human", "Q"), ("function_call", f"<think>\nHm.\n</think>\n\n{written}")]
    rows = [
        chat(user([{"type": "text", "value": "Q"}]), assistant(parts)),
        chat(user("Q"), assistant([{"type": "thinking", "text": "Hm."}], tool_calls=[call(1, a="x")])),
        {"conversations": [{"from": role, "value": text} for role, text in turns]},
    ]
    plain = chat(user("Q"), assistant("", reasoning_content="Hm.", tool_calls=[call(1, a="x")]))
    assert_read_as([row | TOOLS for row in rows], plain | TOOLS, template="qwen3")


def test_calls_keep_their_own_arguments_and_results(assert_read_as, show):
    def row(*order):
        calls = assistant("", tool_calls=[call(1, a="x"), call(2, b="y")])
        return chat(user("Q"), calls, *map(result, order), assistant("A")) | TOOLS

    through_arrow = datasets.Dataset.from_list([row(1, 2)])[0]
    assert_read_as([row(2, 1), through_arrow], row(1, 2), template="qwen2_5")
    # Plain tags would pass y as a.
    assert '{"b": "y"}' in stretches(show([row(1, 2)])[0][0])[0]
    meant = chat(user("Q"), assistant("", tool_calls=[call(1, a="x", b=None)])) | TOOLS
    assert '"b": null' in stretches(show([meant])[0][0])[0]


def test_no_part_of_a_prompt_is_lost_for_its_column(assert_read_as):
    plain = chat(user("Q\n\nC"), assistant("A"))
    assert_read_as([{"instruction": "Q", "context": "C", "response": "A"}, {"input": "Q\n\nC", "output": "A"}], plain)
    plain = chat(user("Q"), assistant("A", weight=0), user("R"), assistant("B"))
    assert_read_as([{"instruction": "R", "input": "", "output": "B", "history": [["Q", "A"]]}], plain)


def test_further_forms_of_a_pair(assert_read_as):
    chosen, rejected = assistant("The cat"), assistant("The dog")
    texts = {"chosen": "The cat", "rejected": "The dog"}
    rows = [
        {"input": "Q", **texts},
        chat(user("Q"), chosen) | texts,
        {"input": chat(user("Q")), "preferred_output": [chosen], "non_preferred_output": [rejected]},
        {"chosen_messages": [user("Q"), chosen], "rejected_messages": [user("Q"), rejected]},
    ]
    assert_read_as(rows, {"prompt": "Q", **texts}, "dpo")


def test_pairs_whose_prompt_is_in_an_unknown_column_are_refused(cli, file_of):
    rows = [{"post": "Q", "chosen": chosen, "rejected": "The dog"} for chosen in ("The cat", "A cat")]
    status, _, errors = cli("data", file_of(rows), "--objective", "dpo")
    assert status and "Name its column with sft_messages_key" in errors


def test_a_table_too_is_refused_for_an_answer_that_is_labelled_bad(cli, tmp_path):
    (tmp_path / "kto.csv").write_text("prompt,completion,label\nQ,A,True\nQ,B,FALSE\n")
    status, _, errors = cli("data", tmp_path / "kto.csv", "--objective", "sft")
    assert status and "line 3 is labelled false" in errors


def test_tokenised_rows_lose_their_padding_and_heed_every_mask(assert_read_as):
    rows = [
        {"input_ids": [0, 9, 8, 7, 0], "attention_mask": [0, 1, 1, 1, 0], "labels": [0, 9, -100, 7, 0]},
        {"input_ids": [9, 8, 7], "loss_mask": [0, 0, 1]},
        {"input_ids": [9, 8, 7], "labels": [9, 8, 7], "completion_mask": [0, 0, 1]},
    ]
    assert_read_as(rows, {"input_ids": [9, 8, 7], "labels": [-100, -100, 7]})


def test_a_pair_whose_prompt_is_blank_is_dropped_and_counted(show):
    shown, said = show([{"prompt": prompt, "chosen": "The cat", "rejected": "The dog"} for prompt in ("Q", "")], "dpo")
    assert len(shown) == 1 and "1 with no prompt" in said


@pytest.mark.parametrize(("mark", "settings"), [({"weight": 0}, {}), ({}, {"assistant_only_loss": False})])
def test_every_call_has_the_form_that_the_system_turn_teaches(show, mark, settings):
    turns = [assistant("", tool_calls=[call(1, a="x")], **mark), result(1), assistant("", tool_calls=[call(2, a="y")])]
    [row], _ = show([chat(user("Q"), *turns) | TOOLS], **settings)
    assert stretches(row)[0].count("<tool_call>") == 3


def test_thinking_that_a_whole_rendering_would_lose_is_refused(train):
    rows = [chat(user("Q"), assistant("A", reasoning_content="Hm."))]
    with pytest.raises(InputError, match="reasoning_content, which the chat template drops"):
        train("sft", rows, assistant_only_loss=False)
