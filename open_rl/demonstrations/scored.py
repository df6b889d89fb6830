"""Finds the eval's rows that a reward can score, and makes prompts of them."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from open_rl.data.cells import column_key
from open_rl.data.columns import PROMPT_COLUMNS, read_example
from open_rl.data.examples import Examples
from open_rl.data.mixer import Ingredient
from open_rl.data.row import Row, named
from open_rl.data.row_pictures import PICTURE_COLUMNS, with_absolute_paths
from open_rl.data.settings import DataSettings
from open_rl.data.sources import GivenRows
from open_rl.demonstrations.forms import Conversation, Reading, without_training_marks
from open_rl.demonstrations.reading import PROMPT_KEYS
from open_rl.demonstrations.rows import DemonstrationRows
from open_rl.pictures.picture import pictures_in
from open_rl.rewards.settings import RewardSettings

_ROWS_TO_LOOK_AT = 100


def prompts_to_sample(part: DemonstrationRows, rewards: RewardSettings, scores_any_row: bool) -> Examples | None:
    """Returns the source as prompts, or None if its first rows have no verifier, nor the run another reward."""
    data = part.data
    rows = part.rows[part.kept]
    numbers = np.unique(rows)
    raw: Iterable[tuple[int, dict[str, Any]]] = zip(numbers.tolist(), part.raw_rows(numbers), strict=True)
    if not data.ignore_images:  # The prompts are rows of no file.
        raw = ((number, with_absolute_paths(row, part.place_of(number))) for number, row in raw)
    asked = ((number, _as_a_prompt(row, part.reading(number), data)) for number, row in raw)
    first = list(itertools.islice(asked, _ROWS_TO_LOOK_AT))

    def can_be_scored(place: str, row: dict[str, Any] | None) -> bool:
        if row is None:
            return False
        if scores_any_row:
            return True
        example = read_example(row, place, data)
        has_verifier = example.verifier or example.usual_verifier or rewards.names_a_verifier
        has_truth = example.ground_truth is not None or rewards.llm_judge_model
        return bool(rewards.uses_verifiers and has_verifier and has_truth)

    if not any(can_be_scored(part.place_of(number), row) for number, row in first):
        return None
    by_number = dict(itertools.chain(first, asked))
    prompts = [by_number[number] or {} for number in np.sort(rows).tolist()]
    source = GivenRows(part.name, lambda: prompts)
    ingredient = Ingredient(source, amount=1.0, split=None, usual_split="test", setting_name="dataset_mixer_eval_list")
    return Examples(ingredient, data, is_eval=True)


def _as_a_prompt(row: dict[str, Any], reading: Reading, data: DataSettings) -> dict[str, Any] | None:
    """Returns the row without the turns after its last question, or None if it is of a form that has no question."""
    if not reading.answers:
        return row
    conversation = reading.answers[0]
    if not isinstance(conversation, Conversation):
        return None
    read_by_rl = Row(row, "").first(*named(data.sft_messages_key) or PROMPT_COLUMNS).value
    if not conversation.is_chat and read_by_rl == conversation.messages[0]["content"]:
        return row
    questions = [place for place, turn in enumerate(conversation.messages) if turn["role"] == "user"]
    turns = conversation.messages[: questions[-1] + 1] if questions else conversation.prompt
    messages = without_training_marks(turns)
    key = next(iter(named(data.sft_messages_key)), "messages")
    others = {name: value for name, value in row.items() if column_key(name) not in (*PROMPT_KEYS, key)}
    if conversation.pictures:
        others = {name: value for name, value in others.items() if column_key(name) not in PICTURE_COLUMNS}
        text = "".join(turn["content"] for turn in messages)
        others["images"] = pictures_in(text, conversation.pictures)
    return {key: messages, **others}
