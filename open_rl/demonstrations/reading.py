"""Recognises the columns of a demonstration, or of a pair of answers."""

import os
from typing import Any

import numpy as np

from open_rl.algorithms.supervised_settings import SupervisedSettings
from open_rl.data.answers import read_answer
from open_rl.data.cells import as_text, structured
from open_rl.data.columns import PROMPT_COLUMNS
from open_rl.data.messages import Message, has_question, parse_prompt
from open_rl.data.passages import unseen_passage
from open_rl.data.row import Row, named
from open_rl.data.row_pictures import RowPictures
from open_rl.data.settings import DataSettings
from open_rl.data.template_variables import read_functions, read_template_variables
from open_rl.demonstrations.calls import as_schemas
from open_rl.demonstrations.forms import IS_TRAINED, Conversation, Reading, Sequence, Text
from open_rl.demonstrations.samples import is_a_stored_sample, read_stored_sample, too_low
from open_rl.demonstrations.turns import (
    THINKING_FIELDS,
    marked_after_the_greeting,
    marked_as_trained,
    questions_in,
    read_turns,
)
from open_rl.errors import InputError
from open_rl.pictures.picture import pictures_in
from open_rl.types import as_tokens

COMPLETION_COLUMNS = ("completion", "response", "output")
PROMPT_KEYS = (*PROMPT_COLUMNS, "conversation", "instruction")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
_REJECTED = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
_LAST_PROMPT_KEYS = ("input", "query")
"""These are a prompt only beside an answer, and where the row has no other."""
COLUMNS = (*PROMPT_KEYS, *_LAST_PROMPT_KEYS, *COMPLETION_COLUMNS, "text", *_CHOSEN, *_REJECTED, "input_ids")

NO_ANSWER = "with no answer to train on"
NO_PAIR = "without a chosen and a rejected answer"
NO_COMMON_START = "whose two texts have no prompt, and no common start"
_NO_PROMPT = "with no prompt"
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
_NOT_A_LABEL = -100


class RowReader:
    """Reads one row. A cell that holds text stays text, and one that holds messages becomes a list of them."""

    def __init__(
        self,
        row: dict[str, Any],
        place: str,
        data: DataSettings,
        settings: SupervisedSettings,
        text_is_a_question: bool = False,
    ) -> None:
        """`text_is_a_question` is for a row with text under `sft_messages_key`, and no answer beside it."""
        self._text_is_a_question = text_is_a_question
        self._row_pictures = RowPictures(row, place, data.ignore_images)
        row = self.row = self._row_pictures.row
        request = row.get("input")
        if isinstance(request, dict) and "messages" in request:  # OpenAI's pairs have their messages and tools there.
            row = request | row
        self._cells = Row(row, place)
        self._place = place
        self._data = data
        self._settings = settings
        self._variables = {}
        if data.template_columns != "ignore":
            self._variables = read_template_variables(self._cells, read_functions(self._cells), place)
        if "tools" in self._variables:
            self._variables["tools"] = as_schemas(self._variables["tools"])

    def read(self) -> Reading:
        reading = self._pair() if self._settings.has_pairs else self._demonstration()
        if self._row_pictures.pictures and not all(isinstance(answer, Conversation) for answer in reading.answers):
            raise InputError(
                f"{self._place} has a picture beside plain text or tokens, in which it has no place. "
                "Give the row as messages, or as a prompt and its completion."
            )
        return reading

    def _of_conversation(self, conversation: Conversation) -> Reading:
        conversation.messages = self._row_pictures.placed(conversation.messages)
        conversation.pictures = self._row_pictures.pictures
        trained = [turn for turn in conversation.messages if turn.get(IS_TRAINED)]
        if any(pictures_in(turn["content"], conversation.pictures) for turn in trained):
            raise InputError(f"{self._place} has a picture in an answer, and a model writes only text. Remove it.")
        problem = ""
        if not any(turn["content"].strip() or _has_more_than_text(turn) for turn in trained):
            problem = NO_ANSWER
        elif not has_question(conversation.prompt):
            problem = _NO_PROMPT
        return Reading((conversation,), questions_in(conversation.messages), problem)

    def _demonstration(self) -> Reading:
        cells = self._cells
        if is_a_stored_sample(cells):
            return read_stored_sample(cells, self._settings.min_reward, self._row_pictures.pictures)
        if any(str(cells.get(key)).lower() == "false" for key in ("label", "kto_tag")):
            raise InputError(
                f"{self._place} is labelled false, which in data for KTO marks an answer as bad, and sft would learn "
                "it. Remove such rows, or if the label means something else, its column."
            )
        reading = self._of_tokens() if cells.first("input_ids").key else self._of_text_or_messages()
        if self._settings.min_reward is not None and not reading.problem:
            return reading._replace(problem=too_low(cells.get("reward"), self._settings.min_reward))
        return reading

    def _of_text_or_messages(self) -> Reading:
        completion_keys = named(self._settings.completion_key) or COMPLETION_COLUMNS
        completion = self._cell(*completion_keys)
        key, prompt = self._prompt(is_answered=False)
        is_whole = isinstance(prompt, list) and any(turn["role"] == "assistant" for turn in prompt)
        # Beside whole conversations, such a column usually repeats their last turn.
        repeats_last_turn = is_whole and key != "prompt" and prompt[-1]["role"] == "assistant"
        repeats_last_turn = repeats_last_turn and not self._settings.completion_key
        if completion is not None and not repeats_last_turn:
            return self._answered(self._prompt(is_answered=True)[1], completion)
        has_a_blank_answer = any(key in self._cells for key in completion_keys) and not repeats_last_turn
        if is_whole and not has_a_blank_answer and not self._is_a_question(prompt):
            conversation = Conversation(marked_after_the_greeting(prompt), self._variables)
            conversation.trains_every_token = not self._settings.assistant_only_loss
            return self._of_conversation(conversation)
        if isinstance(prompt, str) and self._data.sft_messages_key and not has_a_blank_answer:
            if self._text_is_a_question or self._cells.first(*named(self._data.ground_truths_key)).key:
                return Reading((), questions_in(self._as_messages(prompt)), NO_ANSWER)
            return Reading((Text("", prompt),), prompt)
        text = self._cells.first("text").value
        if isinstance(text, str) and not has_a_blank_answer:
            return Reading((Text("", text),), text)
        return Reading((), questions_in(self._as_messages(prompt)), NO_ANSWER)

    def _is_a_question(self, messages: list[Message]) -> bool:
        """Whether these are an RL row's prompt, whose assistant turns are only worked examples."""
        return messages[-1]["role"] == "user" and read_answer(self._cells, None, None, self._data).text is not None

    def _pair(self) -> Reading:
        chosen, rejected = self._cell(*_CHOSEN), self._cell(*_REJECTED)
        _, prompt = self._prompt(is_answered=True)
        if chosen is None or rejected is None:
            return Reading((), questions_in(self._as_messages(prompt)), NO_PAIR)
        if type(chosen) is not type(rejected):
            raise InputError(f"{self._place}: chosen and rejected must both be text, or both be messages.")
        if chosen == rejected:
            return Reading((), questions_in(self._as_messages(prompt)), "whose two answers are the same")

        has_a_prompt_column = any(key in self._cells for key in named(self._data.sft_messages_key) or PROMPT_KEYS)
        if isinstance(chosen, str) and prompt is None and not has_a_prompt_column:
            shared = _shared_words(chosen, rejected)
            texts = tuple(Text(shared, each.removeprefix(shared)) for each in (chosen, rejected))
            return Reading(texts, shared, "" if shared else NO_COMMON_START)
        if isinstance(chosen, list) and chosen[0]["role"] != "assistant":
            prompt, chosen, rejected = self._split_off_prompt(chosen, rejected)
        elif isinstance(prompt, list):
            prompt = _without_its_answer(prompt, chosen)
        first, second = self._answered(prompt, chosen), self._answered(prompt, rejected)
        return Reading(first.answers + second.answers, first.asked, first.problem or second.problem)

    def _split_off_prompt(self, chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], ...]:
        """Returns the prompt that two conversations share, and each one's rest. They must part at an answer."""
        shared = 0
        while shared < min(len(chosen), len(rejected)) and chosen[shared] == rejected[shared]:
            shared += 1
        if any(turn["role"] != "assistant" for turn in chosen[shared : shared + 1] + rejected[shared : shared + 1]):
            raise InputError(
                f"{self._place}: chosen and rejected first differ in a message that is not the assistant's, so they "
                "answer different prompts. Mend or remove that row."
            )
        return self._with_system(chosen[:shared]), chosen[shared:], rejected[shared:]

    def _answered(self, prompt: str | list[Message] | None, answer: str | list[Message]) -> Reading:
        """Reads a prompt with its answer. Only the answer is trained on, whatever turns the prompt has."""
        before = self._as_messages(prompt)
        if isinstance(answer, str):
            turns = [{"role": "assistant", "content": answer}]
        else:
            turns = answer
            if turns and turns[0]["role"] != "assistant":  # It is the whole conversation.
                before = []
        is_chat = not (isinstance(prompt, str) and isinstance(answer, str) and len(before) == 1)
        return self._of_conversation(Conversation([*before, *marked_as_trained(turns)], self._variables, is_chat))

    def _prompt(self, is_answered: bool) -> tuple[str | None, Any]:
        """Returns the prompt's column and the prompt. Beside an answer's column, `prompt` wins over `messages`."""
        prefers_prompt = is_answered if self._data.prefer_prompt_column is None else self._data.prefer_prompt_column
        keys = named(self._data.sft_messages_key) or (("prompt", *PROMPT_KEYS) if prefers_prompt else PROMPT_KEYS)
        key = self._cells.first(*keys).key
        if key is None and is_answered and not self._data.sft_messages_key:
            last = self._cells.first(*_LAST_PROMPT_KEYS)
            key = last.key if isinstance(last.value, str) else None
        prompt = self._cell(key) if key else None
        if key == "instruction" and isinstance(prompt, str):
            more = as_text(self._cells.first("input", "context").value)  # As in Alpaca, and in Dolly.
            prompt = f"{prompt}\n\n{more}" if more else prompt
        if isinstance(prompt, str) and (passage := unseen_passage(self._cells, key, prompt)):
            if self._data.show_passage is None:
                raise InputError(f"{self._place} has a passage beside its question. Set show_passage to true or false.")
            prompt = f"{passage}\n\n{prompt}" if self._data.show_passage else prompt
        if isinstance(prompt, str) and is_answered and (history := self._history()):
            prompt = [*history, {"role": "user", "content": prompt}]
        return key, self._with_system(prompt) if isinstance(prompt, list) else prompt

    def _history(self) -> list[Message]:
        """Returns the turns before a prompt. Alpaca's form has them as pairs of a question and its answer."""
        history = structured(self._cells.get("history"))
        turns = []
        for entry in history if isinstance(history, list) else []:
            if isinstance(entry, list) and len(entry) == 2:
                turns += [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
            else:
                turns.append(entry)
        return read_turns(turns, self._place, self._variables.get("tools", []))

    def _as_messages(self, prompt: str | list[Message] | None) -> list[Message]:
        if isinstance(prompt, str):
            return self._with_system([{"role": "user", "content": prompt}])
        return prompt or []

    def _with_system(self, messages: list[Message]) -> list[Message]:
        system = self._cells.first("system", "system_prompt").value
        if not isinstance(system, str) or any(turn["role"] == "system" for turn in messages):
            return messages
        return [{"role": "system", "content": system}, *messages]

    def _cell(self, *keys: str) -> Any:
        cell = parse_prompt(self._cells.first(*keys).value, self._place)
        if isinstance(cell, list | dict):
            return read_turns(cell, self._place, self._variables.get("tools", []))
        return cell if isinstance(cell, str) else as_text(cell)

    def _of_tokens(self) -> Reading:
        """Reads a row that is tokenised already, as TRL and open-instruct write them."""
        tokens = self._numbers("input_ids")
        is_trained = np.ones(len(tokens), bool)
        if self._cells.first("labels").key:
            labels = self._numbers("labels", len(tokens))
            is_trained = labels != _NOT_A_LABEL
            if (labels != tokens)[is_trained].any():
                raise InputError(
                    f"{self._place}: each label must be its own token or {_NOT_A_LABEL}. Do not shift them."
                )
        for mask in _MASKS:
            if self._cells.first(mask).key:
                is_trained &= self._numbers(mask, len(tokens)) != 0
        if self._cells.first("attention_mask").key:
            is_no_padding = self._numbers("attention_mask", len(tokens)) != 0
            tokens, is_trained = tokens[is_no_padding], is_trained[is_no_padding]
        if (tokens < 0).any():
            raise InputError(f"{self._place}: input_ids must not be negative.")
        sequence = Sequence(as_tokens(tokens), is_trained)
        places = sequence.target_places
        asked = tokens[: places[0]] if len(places) and places[0] > 1 else tokens
        return Reading((sequence,), asked.tolist(), "" if len(places) else NO_ANSWER)

    def _numbers(self, key: str, length: int | None = None) -> np.ndarray:
        cell = structured(self._cells.get(key))
        is_a_list = (
            isinstance(cell, list) and cell and all(isinstance(each, int) and abs(each) < 2**31 for each in cell)
        )
        if not is_a_list or length not in (None, len(cell)):
            raise InputError(f"{self._place}: {key} must be a list of whole numbers, with one for each token.")
        return np.array(cell, np.int64)


def _without_its_answer(messages: list[Message], chosen: str | list[Message]) -> list[Message]:
    """Returns the messages without the chosen answer, if they end with it."""
    if isinstance(chosen, list):
        return messages[: -len(chosen)] if messages[-len(chosen) :] == chosen else messages
    last = messages[-1]
    return messages[:-1] if last["role"] == "assistant" and last["content"].strip() == chosen.strip() else messages


def _has_more_than_text(turn: Message) -> bool:
    return any(turn.get(name) for name in ("tool_calls", "function_calls", *THINKING_FIELDS))


def _shared_words(first: str, second: str) -> str:
    """Returns the start that two texts share, without a word in which they part or the space before it."""
    shared = os.path.commonprefix([first, second])  # noqa: RUF071  These are no paths.
    ends_a_word = all(text[len(shared) : len(shared) + 1].isspace() or text == shared for text in (first, second))
    if ends_a_word or shared[-1:].isspace() or len(shared.split()) < 2:
        return shared.rstrip()
    return shared.rsplit(maxsplit=1)[0]
