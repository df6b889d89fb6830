"""Finds a row's ground truth, and the verifier that it names."""

import re
from typing import Any, NamedTuple

from open_rl.data import nemo_gym
from open_rl.data.boxed import boxed_answer, last_boxed
from open_rl.data.cells import as_text, structured, with_plain_floats
from open_rl.data.code_columns import humaneval_test, mbpp_tests
from open_rl.data.row import Row, named
from open_rl.data.settings import DataSettings
from open_rl.errors import InputError

ANSWER_COLUMNS = ("ground_truth", "reward_model", "answer", "final_answer", "expected_answer", "solution")
RUBRIC_COLUMNS = ("rubrics", "rubric", "rubric_items", "criteria", "reward_model.rubrics")
VERIFIER_COLUMNS = ("verifier", "dataset", "data_source")
_HUMANEVAL_COLUMNS = ("prompt", "test", "entry_point")
_GSM8K_ENDING = re.compile(r"####[ \t]*([^\sa-zA-Z#][^\n#]{0,40})\s*\Z")
_WRITTEN_TEXTS = re.compile(r"""\[["'][^{]""")


class RowAnswer(NamedTuple):
    """A row's ground truth: for verifiers, as the data has it, and what such rows are usually checked with."""

    text: Any
    raw: Any
    usual_verifier: str | None


def is_humaneval(cells: Row) -> bool:
    return all(isinstance(cells.get(key), str) for key in _HUMANEVAL_COLUMNS)


def read_verifier(cells: Row, place: str, settings: DataSettings) -> str | list[str] | None:
    verifier = as_text(cells.first(*named(settings.verifier_key) or VERIFIER_COLUMNS).value)
    if isinstance(verifier, dict) and nemo_gym.REQUEST in cells and not settings.verifier_key:
        return None  # These are the settings of the row's own server.
    if isinstance(verifier, str) and verifier.startswith("["):
        verifier = structured(verifier)
    if not all(isinstance(name, str) for name in (verifier if isinstance(verifier, list) else [verifier or ""])):
        raise InputError(f"{place} must name its verifier with text, but has {verifier!r:.80}.")
    return verifier


def read_answer(cells: Row, usual: str | None, verifier: Any, settings: DataSettings) -> RowAnswer:
    """Finds a row's ground truth. Its `raw` is the cell itself, but for text that the answer may be cut out of."""
    keys = list(ANSWER_COLUMNS)
    if any(key in cells for key in ("ground_truth", "reward_model", "answer", "expected_answer")):
        keys.remove("solution")  # Where an answer column is blank, a worked solution beside it is no stand-in.
    keys = [*named(settings.ground_truths_key)] or keys
    key, answer = cells.first(*keys)
    raw = answer
    if key == "reward_model":
        answer = structured(answer)
        raw = answer = answer.get("ground_truth") if isinstance(answer, dict) else answer
    elif isinstance(answer, str) and (isinstance(verifier, list) or _WRITTEN_TEXTS.match(answer)):
        answer = structured(answer)
    elif key in ("answer", "solution") and isinstance(answer, str):
        if key == "solution" and (boxed := boxed_answer(answer)) is not None:
            answer = boxed
            usual = "math"
        elif final := _GSM8K_ENDING.search(answer):
            answer = final[1]
            usual = "gsm8k"
        elif key == "solution" and (usual == "math" or "final_answer" in cells):
            answer = None if len(answer.split()) > 8 else answer  # A worked solution with no box.
    elif answer is None and "instruction_id_list" in cells:
        kinds = structured(cells.get("instruction_id_list"))
        answer = repr([{"instruction_id": kinds, "kwargs": structured(cells.get("kwargs"))}]) if kinds else None
        usual = "ifeval"
    elif answer is None and nemo_gym.REQUEST in cells and cells.get(nemo_gym.TESTS):
        answer = cells.get(nemo_gym.TESTS)
        usual = "code_stdio"
    elif answer is None and "test_list" in cells:
        answer = mbpp_tests(*map(cells.get, ("test_list", "test_imports", "test_setup_code")))
        usual = "code"
    elif answer is None and is_humaneval(cells):
        answer = [humaneval_test(*map(cells.get, _HUMANEVAL_COLUMNS))]
        usual = "code"
    if key == "final_answer" and isinstance(solution := cells.get("solution"), str):
        if last_boxed(solution) is not None:
            usual = "math"
        elif _GSM8K_ENDING.search(solution):
            usual = "gsm8k"
    if key is None and answer is None:  # A verifier has no use for an empty answer, but a function may.
        empty = next((cell for cell in map(cells.get, keys) if isinstance(cell, str | list)), None)
        return RowAnswer(None, empty, usual)
    is_passed_on = key in ("ground_truth", "reward_model") or (
        settings.raw_reward_arguments is not False and not isinstance(raw, str | None)
    )
    return RowAnswer(answer, raw if is_passed_on else as_text(answer), usual)


def read_rubric(cells: Row) -> Any:
    """Returns the row's criteria as it has them, or None. `rewards/rubric.py` understands them."""
    rubric = structured(cells.first(*RUBRIC_COLUMNS).value)
    return with_plain_floats(rubric) if isinstance(rubric, list | dict | str) else None
