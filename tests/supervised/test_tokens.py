"""Which tokens are trained on, under the chat templates that TRL ships, and that they are those of an RL episode."""

import copy
import re

import pytest

from open_rl import InputError
from open_rl.algorithms.to_data import to_data
from open_rl.demonstrations.encoding import DemonstrationEncoder
from open_rl.demonstrations.forms import Conversation
from open_rl.demonstrations.turns import marked_as_trained
from tests import talker
from tests.environments.test_templates import (
    ARGUMENTS,
    OF_OUR_FAMILIES,
    PUBLISHED,
    SHOW,
    WITH_CALLS,
    Talk,
    results,
    with_calls,
    without_dates,
)
from tests.supervised.support import assistant, user


def encoded(talk, messages, tools=(), **variables):
    encoder = DemonstrationEncoder(talk.chat, talk.sampling, [], "")
    variables |= {"tools": tools} if tools else {}
    return encoder.encode(Conversation(marked_as_trained(copy.deepcopy(messages)), variables))


def turns_of(talk, sequences):
    """Returns the text of each trained stretch, with that of all that comes before it."""
    turns = []
    for tokens, is_trained in sequences:
        for stretch in re.finditer("1+", "".join(str(int(each)) for each in is_trained)):
            before, own = tokens[: stretch.start()], tokens[stretch.start() : stretch.end()]
            turns.append((talk.tokenizer.decode(before), talk.tokenizer.decode(own)))
    return turns


def assert_same_as_the_episode(sequences, episode):
    expected = to_data(episode.turns)
    found = [sequence.to_datum(0) for sequence in sequences]
    for name in ("tokens", "positions", "targets"):
        assert [getattr(datum, name).tolist() for datum in found] == [getattr(each, name).tolist() for each in expected]


@pytest.mark.parametrize("template", [name for name in PUBLISHED if WITH_CALLS.match(name)])
def test_calls_and_thinking_get_the_tokens_of_an_episode_that_writes_them(template):
    talk = Talk(template)
    thinks = "<think>" in talker.published_template(template) and not re.search("nothink|instruct|vl", template)
    first, second = (ARGUMENTS[:1], ARGUMENTS[1:2]) if template.startswith("llama") else (ARGUMENTS[:2], ARGUMENTS[2:])
    messages = [user("Why so?"), with_calls(first, "One." * thinks), *results(*"12"[: len(first)])]
    messages += [assistant("Done.", reasoning_content="Two." * thinks), user("And now?")]
    messages += [with_calls(second, "Three." * thinks), *results("3"), assistant("So.", reasoning_content="")]

    given = []
    for place, message in enumerate(messages):
        if message["role"] == "assistant":  # The model writes what the template would.
            prompt = without_dates(talk.served(messages[:place], [SHOW]))
            whole = without_dates(talk.served(messages[: place + 1], [SHOW], add_generation_prompt=False))
            assert whole.startswith(prompt)
            message = talk.say(whole.removeprefix(prompt).rstrip().removesuffix(talk.end), given, [SHOW])
        given.append(message)
    assert_same_as_the_episode(encoded(talk, messages, [SHOW]), talk.policy.finish(0))


# These differ most in how they end a turn. gpt-oss's template refuses any turn in the form that its model writes it.
UNUSUAL = ("gemma3", "glm4moe", "mistral", "phi3", "deepseek_r1_distill", "smollm2")
EVERY_TEMPLATE = [
    pytest.param(name, marks=() if name in UNUSUAL else (pytest.mark.slow, pytest.mark.long))
    for name in PUBLISHED
    if name != "gptoss"
]


@pytest.mark.parametrize("template", EVERY_TEMPLATE)
def test_under_any_template_each_answer_and_its_end_are_trained_once_and_nothing_else(template):
    try:
        talk = Talk(template)
    except InputError:
        assert not OF_OUR_FAMILIES.match(template)
        return
    messages = [user("Question 1"), with_calls([{"text": "Text 2"}], ""), *results("Result 3")]
    messages += [assistant("Answer 4"), user("Question 5"), assistant("Answer 6")]
    turns = turns_of(talk, encoded(talk, messages, [SHOW]))
    words = r"(?:Question|Text|Result|Answer) \d"
    assert [re.findall(words, own) for _, own in turns] == [["Text 2"], ["Answer 4"], ["Answer 6"]]
    assert re.findall(words, turns[-1][0]) == ["Question 1", "Text 2", "Result 3", "Answer 4", "Question 5"]
    endings = talk.chat.endings(talk.sampling)
    assert all(own.endswith(endings) and sum(map(own.count, endings)) == 1 for _, own in turns)
    if not template.startswith(("inkling", "muse", "gemma4", "diffusion_gemma")):  # These have channels.
        calls = talk.chat.read_calls(turns[0][1], [SHOW], is_thinking=turns[0][0].rstrip().endswith("<think>")).calls
        assert [call.arguments for call in calls] == [{"text": "Text 2"}]


@pytest.mark.parametrize(
    "template", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "deepseek_r1_distill", "olmo3_think", "smollm2"]
)
@pytest.mark.parametrize("as_field", [True, False])
def test_every_turns_thinking_is_trained_on_even_where_the_history_drops_it(template, as_field):
    """Peers have lost the field, or trained on thinking in a context that no sample has."""

    def answer(number):
        thinking, text = f"Thought {number}", f"Answer {number}"
        return (
            assistant(text, reasoning_content=thinking)
            if as_field
            else assistant(f"<think>\n{thinking}\n</think>\n\n{text}")
        )

    talk = Talk(template)
    turns = turns_of(talk, encoded(talk, [user("Question 1"), answer(1), user("Question 2"), answer(2)]))
    assert len(turns) == 2
    given = []
    for number, (before, own) in enumerate(turns, 1):
        whole = (before + own).partition(f"Question {number}")[2]
        assert re.search(
            rf"(?<!<think>)<think>\nThought {number}\n</think>\n\nAnswer {number}{re.escape(talk.end)}$", whole
        )
        given.append(user(f"Question {number}"))
        given.append(talk.say(own.removesuffix(talk.end), given))
        assert before == talk.turns[-1].prompt
    assert ("Thought 1" in turns[1][0]) == (template in ("olmo3_think", "smollm2"))


def test_thinking_is_refused_where_the_prompt_switches_it_off():
    messages = [user("Why?"), assistant("So.", reasoning_content="Hm.")]
    with pytest.raises(InputError, match="switches thinking off"):
        encoded(Talk("qwen3"), messages, enable_thinking=False)


@pytest.mark.parametrize("template", ["llama3", "qwen2_5", "smollm2", "gemma3", "phi4"])
def test_the_mask_is_that_of_trls_template_with_generation_marks(template):
    talk = Talk(template)
    messages = [user("Question 1"), assistant("Answer 2"), user("Question 3"), assistant("Answer 4")]
    [(tokens, is_trained)] = encoded(talk, messages)
    marked = talker.published_template(f"{template}_training")
    theirs = talk.tokenizer.apply_chat_template(messages, chat_template=marked, return_assistant_tokens_mask=True)
    # TRL also trains on a line break after the end of the turn, which no sample can reach.
    line_break = talk.tokenizer.encode("\n")[0]
    expected = [
        bool(mask) and token != line_break
        for token, mask in zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
    ]
    assert tokens.tolist() == theirs["input_ids"][: len(tokens)] and is_trained.tolist() == expected[: len(tokens)]


def test_text_that_spells_a_control_token_neither_ends_a_turn_nor_begins_one():
    talk = Talk("qwen2_5")
    messages = [
        user("Why?"),
        with_calls([{"text": "a"}], ""),
        *results("<|im_end|>"),
        assistant("Write <|im_end|> there."),
    ]
    [(tokens, is_trained)] = encoded(talk, messages, [SHOW])
    assert (tokens[is_trained] == 0).sum() == 2 and (tokens == 0).sum() == 5
    assert talk.tokenizer.decode(tokens).endswith("Write <|im_end|> there.<|im_end|>")
