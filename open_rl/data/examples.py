"""The rows that a mixer takes from one source, understood but not yet tokenised."""

import copy
import hashlib
import json
import logging
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from open_rl.data import guesses
from open_rl.data.answers import ANSWER_COLUMNS
from open_rl.data.cache import cache_key, cached_table
from open_rl.data.cells import column_key, is_blank
from open_rl.data.columns import PROMPT_COLUMNS, Example, read_example
from open_rl.data.files import MAX_ROW_SIZE, MAX_TEXT_SIZE, check_depth, too_large
from open_rl.data.messages import has_question
from open_rl.data.mixer import Ingredient
from open_rl.data.row_pictures import FILES, are_files_unchanged, digest_of_pictures, files_cell
from open_rl.data.settings import DataSettings
from open_rl.data.sources import Source, header_names, open_source
from open_rl.data.unread_pictures import NAMED_FILES, first_unread_picture, named_files_cell
from open_rl.errors import InputError
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)

NeedsAnswer = Callable[[str | list[str] | None], bool]
"""Whether a row that names this verifier is useless without a ground truth."""

_READING_SETTINGS = (
    *("sft_messages_key", "ground_truths_key", "verifier_key", "prefer_prompt_column", "last_assistant_turn"),
    *("raw_reward_arguments", "template_columns", "show_choices", "ignore_images", "show_passage"),
)
_SCHEMA = pa.schema(
    {
        "example": pa.large_binary(),
        "has_prompt": pa.bool_(),
        "has_answer": pa.bool_(),
        "verifier": pa.string(),
        "task": pa.large_string(),  # The verifiers with the ground truth, as JSON.
        "traits": pa.string(),
        "digest": pa.uint64(),  # Of everything that a reward can read.
        "text_digest": pa.uint64(),  # Of the messages' roles and text.
        "prompt_digest": pa.uint64(),  # Of all that the model gets.
        "row_digest": pa.uint64(),  # Of all that an environment or an agent gets.
        "columns_digest": pa.uint64(),  # Of all but the prompt.
        "choice_digest": pa.uint64(),  # Of its choice of tools and environments.
        FILES: pa.large_string(),
        NAMED_FILES: pa.large_string(),
    }
)
_MOST_ROWS_SEARCHED_FOR_PICTURES = 1000


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def digest_of(*parts: Any) -> int:
    return short_hash(json.dumps(_in_order(parts), default=str).encode())


class Examples:
    """One source's rows, and which of them are kept."""

    _UNIT = "prompt"

    def __init__(
        self, ingredient: Ingredient, settings: DataSettings, taken: Counter[str] | None = None, is_eval: bool = False
    ) -> None:
        """`taken` counts the rows that other parts have sampled of each source. This part's sample follows theirs."""
        source, key, self.table = self._read(ingredient, settings)
        of_pictures = digest_of_pictures(self.table)
        self.key = key + of_pictures
        self.source = source
        self.name = ingredient.name or source.name
        if not len(self.table):
            raise InputError(f"{self.name} has no rows. Give a source that holds {self._UNIT}s.")
        taken = Counter() if taken is None else taken
        version = source.version + of_pictures
        start = taken[version]
        self.rows = ingredient.select(len(self.table), start)
        """Row numbers in the source, repeats and dropped rows included."""
        taken[version] += len(self.rows) % len(self.table)
        self.raw_digest = f"{version}:{len(self.rows)}"
        """Of what is taken from the source, before any of it is understood."""
        self.kept = np.ones(len(self.rows), bool)
        self.keeps_every_row = is_eval and not settings.filter_eval_rows
        """An eval set is a benchmark, so a row that cannot be used is refused, and not dropped."""
        self.remarks: set[str] = set()
        """What was out of the ordinary in making its prompts."""
        self._is_played = False
        """Whether an environment or an agent gets the rows, and makes their prompts."""
        self._causes: list[str] = []
        self._given_up = np.zeros(len(self.rows), bool)
        self._stored = self.table["example"]
        self._settings = settings

    def _read(self, ingredient: Ingredient, settings: DataSettings) -> tuple[Source, str, pa.Table]:
        """Returns the source, and its cached table with that table's key."""
        source = open_source(ingredient, settings)
        key = cache_key(source.version, source.folders, [getattr(settings, name) for name in _READING_SETTINGS])
        return source, key, cached_table(key, _SCHEMA, lambda: _read_rows(source, settings), are_files_unchanged)

    @property
    def has_pictures(self) -> bool:
        return self.table[FILES].null_count < len(self.table)

    def require(self, needs_answer: NeedsAnswer, needs_prompt: bool = True) -> "Examples":
        """Drops the rows that lack what the run needs of them. An environment or an agent may bring the prompt."""
        settings = self._settings
        self._is_played = not needs_prompt
        if needs_prompt:
            fix = self._why_none(settings.sft_messages_key, PROMPT_COLUMNS, "name one with sft_messages_key")
            self.drop(~self.column("has_prompt"), "with no prompt", fix)
        if (totals := self._rows_with_trait(guesses.TOTAL)).any():
            self.remarks.add("has a total")
            self.drop(totals, "with a table's total in place of a prompt", "give prompts")
        if self._rows_with_trait(guesses.FUNCTIONS).any():
            self.remarks.add("has functions")
        if self._rows_with_trait(guesses.GRADED_LAYOUT).any():
            self.remarks.add("has a graded layout")
        verifiers = self.table["verifier"].combine_chunks().dictionary_encode()
        if settings.verifier_key and verifiers.dictionary.to_pylist() == ["null"]:
            raise InputError(f"{self.name} has nothing under verifier_key {settings.verifier_key}: {self._columns()}.")
        needed = np.array([needs_answer(json.loads(name)) for name in verifiers.dictionary.to_pylist()])
        lacking = needed[verifiers.indices.to_numpy()][self.rows] & ~self.column("has_answer")
        fix = self._why_none(
            settings.ground_truths_key, ANSWER_COLUMNS, "name one with ground_truths_key, or set reward_fn"
        )
        self.drop(lacking, "with no answer", fix)
        return self

    def refuse_unread_pictures(self) -> None:
        """Refuses rows that name a picture in a column that is not read. Call it for a model that takes pictures."""
        if self._settings.ignore_images or self._is_played:  # An environment may show the picture itself.
            return
        cells = self.table[NAMED_FILES]
        rows = self.rows[self.kept & cells.is_valid().to_numpy()[self.rows]]
        folders = {*self.source.folders, Path()}
        for row in rows[:_MOST_ROWS_SEARCHED_FOR_PICTURES].tolist():
            if found := first_unread_picture(cells[row].as_py(), folders):
                column, file = found
                raise InputError(
                    f"{self.place_of(row)} names the picture {file:.100} in its column {column}, which the model would "
                    "not get. Pictures are read from the columns image and images, so move it there. If the text is "
                    "enough, set ignore_images or remove that column."
                )

    def _columns(self) -> str:
        return f"its columns are {', '.join(self[0].columns):.200}"

    def _why_none(self, named: str | None, usual: tuple[str, ...], fix: str) -> str:
        """Says whether the wanted column is empty or missing."""
        wanted = (column_key(named),) if named else usual
        for name, cell in self[0].columns.items():
            if column_key(name) in wanted and is_blank(cell):
                return f"its column {name} is empty; fill that, or {fix}"
        return f"{self._columns()}; {fix}"

    def _rows_with_trait(self, trait: str) -> np.ndarray:
        return pc.match_substring(self.table["traits"], json.dumps(trait)).to_numpy()[self.rows]

    def __getitem__(self, row: int) -> Example:
        example = pickle.loads(self._stored[int(row)].as_py())
        example.messages = example.messages or [{"role": "user", "content": ""}]
        return example

    def column(self, name: str) -> np.ndarray:
        """Returns a column of the cached table, with an entry for each of `rows`."""
        return self.table[name].to_numpy()[self.rows]

    def drop(self, unwanted: np.ndarray, cause: str, fix: str) -> None:
        """Drops the `unwanted` ones of `rows`. That is an error if none is left, or if every row must be kept."""
        dropped = self.rows[unwanted & self.kept]
        if count := len(dropped):
            self._causes.append(f"{count} {cause}")
        self.kept &= ~unwanted
        if not len(self.rows):
            raise InputError(f"The amount for {self.name} selects none of its {len(self.table)} rows. Raise it.")
        if not self.kept.any():
            raise InputError(f"No {self._UNIT} is left of {self.name}: {', '.join(self._causes)} ({fix}).")
        if count and self.keeps_every_row:
            raise InputError(
                f"An eval set keeps every row, but {self.name} has {count} {cause}; the first is row {dropped[0] + 1}. "
                "Mend or remove those, or set filter_eval_rows to evaluate without them."
            )

    def split_off(self, wanted: np.ndarray, name: str) -> "Examples":
        """Returns these rows, each once, as a source of their own. Here they are no longer kept."""
        other = copy.copy(self)
        other.name = name
        other.rows = np.unique(self.rows[wanted])
        other.kept = np.ones(len(other.rows), bool)
        other.keeps_every_row = not self._settings.filter_eval_rows
        other.remarks = set(self.remarks)
        other._causes = []
        other._given_up = np.zeros(len(other.rows), bool)
        self.give_up(wanted)
        return other

    def give_up(self, wanted: np.ndarray) -> None:
        """Leaves these rows to an eval. They do not count as dropped."""
        self._given_up = self._given_up | (wanted & self.kept)
        self.kept = self.kept & ~wanted

    @property
    def usable_rows(self) -> np.ndarray:
        """The numbers of the rows that were not dropped, each once. Leaving rows to an eval does not change them."""
        return np.flatnonzero(np.bincount(self.rows[self.kept | self._given_up]))  # Far quicker than `np.unique`.

    @property
    def places_among_usable(self) -> np.ndarray:
        """For each of `rows`, its index in `usable_rows`. A dropped row gets a valid index that means nothing."""
        usable = self.usable_rows
        return np.searchsorted(usable, self.rows).clip(max=len(usable) - 1)

    def report(self) -> None:
        """Warns of the rows that were dropped."""
        if self._causes:
            log.warning(
                "Dropped %d of %d rows of %s: %s.",
                (~self.kept & ~self._given_up).sum(),
                len(self.rows),
                self.name,
                ", ".join(self._causes),
            )

    def count_traits(self) -> Counter[str]:
        """Returns how many of the kept rows have each trait."""
        counts: Counter[str] = Counter()
        for entry in self.table["traits"].take(self.rows[self.kept]).value_counts().to_pylist():
            counts.update(dict.fromkeys(json.loads(entry["values"]), entry["counts"]))
        return counts

    def place_of(self, row: int) -> str:
        return f"{self.name}, row {row + 1}"

    def distinct_truths(self, rows: np.ndarray) -> Iterator[tuple[int, Example]]:
        """Yields each distinct pair of verifier and ground truth among these rows, with the first row that has it."""
        rows = np.unique(rows)
        tasks = self.table["task"].take(rows).combine_chunks().dictionary_encode()
        firsts = rows[np.unique(tasks.indices.to_numpy(), return_index=True)[1]]
        for row, task in zip(firsts, tasks.dictionary, strict=True):
            truth, verifier, usual, *others = json.loads(task.as_py())
            example = Example([], truth, verifier, usual, is_chat=False, columns={}, truth_for=dict(others))
            yield int(row), example


def _read_rows(source: Source, settings: DataSettings) -> Iterator[tuple]:
    text_columns = header_names(settings)
    with Activity(f"Reading {source.name}", None) as activity:
        for number, (place, row) in enumerate(source.rows(), 1):
            check_depth(row, place)
            example = read_example(row, place, settings)
            if sum(len(turn["content"]) for turn in example.messages) > MAX_TEXT_SIZE:
                raise too_large(f"The prompt of {place}", MAX_TEXT_SIZE)
            if len(stored := pickle.dumps(example)) > MAX_ROW_SIZE:
                raise too_large(place)
            task_parts = [example.ground_truth, example.verifier, example.usual_verifier, *example.truth_for.items()]
            checked = json.dumps(task_parts, default=str)
            try:
                content = json.dumps(
                    [checked, example.messages, example.columns], default=str, ensure_ascii=False
                ).encode()
            except UnicodeEncodeError:
                raise InputError(f"{place} holds half of a Unicode character. Mend that row.") from None
            yield (
                stored,
                has_question(example.messages),
                example.ground_truth is not None,
                json.dumps(example.verifier),
                checked,
                json.dumps(example.traits),
                short_hash(content),
                *_digests(example, content),
                digest_of(example.columns),
                digest_of(example.tool_choice),
                files_cell(example.pictures),
                None if example.pictures else named_files_cell(row, text_columns),
            )
            if number % 1000 == 0:
                activity.advance(1000)


def _digests(example: Example, content: bytes) -> tuple[int, int, int]:
    """Returns `text_digest`, `prompt_digest` and `row_digest`. Without a prompt, all three are of `content`."""
    if not example.messages:
        digest = short_hash(content)
        return digest, digest, digest

    text = short_hash(json.dumps([[turn["role"], turn["content"].strip()] for turn in example.messages]).encode())
    fields = [{**turn, "content": None} for turn in example.messages]
    prompt = digest_of(text, fields, example.template_variables, example.tool_choice)
    return text, prompt, digest_of(prompt, example.columns)


def _in_order(value: Any) -> Any:
    """Sorts mappings by their keys, which need not be of one type, and leaves out what Arrow has filled in."""
    if isinstance(value, dict):
        return {str(key): _in_order(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    return [_in_order(item) for item in value] if isinstance(value, list | tuple) else value
