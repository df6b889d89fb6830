"""Rows in the forms that published data sets and other trainers have, each beside the plain row that it means."""

import json

import datasets
import pytest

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
