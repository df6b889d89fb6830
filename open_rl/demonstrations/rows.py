"""The rows that a mixer takes from one source of demonstrations, understood but not yet tokenised."""

import itertools
import json
import pickle
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from open_rl.algorithms.supervised_settings import SupervisedSettings
from open_rl.data import guesses
from open_rl.data.cache import cache_key, cached_table, code_digest
from open_rl.data.examples import Examples, digest_of, short_hash
from open_rl.data.files import MAX_ROW_SIZE, check_depth, too_large
from open_rl.data.holdout import hold_out
from open_rl.data.media import has_a_stored_picture, has_media, may_have_media, prompt_has_media, without_origins
from open_rl.data.mixer import Ingredient, mixers_of
from open_rl.data.row import named
from open_rl.data.row_pictures import FILES, are_files_unchanged, files_cell
from open_rl.data.sameness import RowUse
from open_rl.data.settings import DataSettings
from open_rl.data.sources import Source, header_names, open_source
from open_rl.data.unread_pictures import NAMED_FILES, named_files_cell
from open_rl.demonstrations.calls import fits_plain_tags
from open_rl.demonstrations.forms import IS_TRAINED, Conversation, Reading
from open_rl.demonstrations.named_column import NamedColumn
from open_rl.demonstrations.reading import COLUMNS, NO_COMMON_START, RowReader
from open_rl.environments.schemas import required_of
from open_rl.errors import InputError
from open_rl.terminal.display import Activity

CODE_DIGEST = code_digest(
    "data/*.py",
    "pictures/*.py",
    "demonstrations/*.py",
    "environments/transcript.py",
    "environments/chat_format.py",
    "environments/template_form.py",
    "environments/parsers.py",
    "environments/schemas.py",
)
"""A digest of all the code that makes tokens of these rows. A change to that code makes the cached tables anew."""

HAS_TOOLS = "has tools or calls"
NEEDS_NAMED_ARGUMENTS = "has a tool or a call that plain tags cannot express"
_SCHEMA = pa.schema(
    {
        "example": pa.large_binary(),
        "problem": pa.string(),
        "traits": pa.string(),
        "prompt_digest": pa.uint64(),
        "text_digest": pa.uint64(),
        FILES: pa.large_string(),
        NAMED_FILES: pa.large_string(),
    }
)
_RAW_SCHEMA = pa.schema({"row": pa.large_binary()})
_MOST_WITHOUT_A_COMMON_START = 0.1
_SFT_READS = "sft reads messages, prompt and completion, or text; name others with sft_messages_key and completion_key"
_DPO_READS = "dpo reads chosen and rejected, with or without a prompt"


class DemonstrationRows(Examples):
    """One source's rows, and which of them are kept. They are chosen, counted and held out as prompts are."""

    _UNIT = "demonstration"

    def __init__(
        self,
        ingredient: Ingredient,
        data: DataSettings,
        settings: SupervisedSettings,
        taken: Counter[str] | None,
        is_eval: bool = False,
        text_is_a_question: bool = False,
    ) -> None:
        self.data = data
        self._supervised = settings
        self._text_is_a_question = text_is_a_question
        super().__init__(ingredient, data, taken, is_eval)

    def _read(self, ingredient: Ingredient, settings: DataSettings) -> tuple[Source, str, pa.Table]:
        own = self._supervised
        source = open_source(ingredient, settings, {*COLUMNS, *filter(None, [own.completion_key])})
        of_data = settings.sft_messages_key, settings.ground_truths_key, settings.prefer_prompt_column
        of_objective = own.objective, own.completion_key, own.assistant_only_loss, own.min_reward
        of_columns = settings.template_columns, settings.ignore_images, settings.show_passage
        is_question = self._text_is_a_question
        key = cache_key(CODE_DIGEST, source.version, source.folders, of_data, of_columns, of_objective, is_question)
        table = cached_table(key, _SCHEMA, lambda: _read_rows(source, settings, own, is_question), are_files_unchanged)
        return source, key, table

    def reading(self, row: int) -> Reading:
        return pickle.loads(self._stored[int(row)].as_py())

    def raw_rows(self, numbers: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yields the rows of these distinct, rising numbers as the source has them. Only a first start parses that."""

        def read() -> Iterator[tuple]:
            wanted = set(numbers.tolist())
            for number, (_, row) in enumerate(itertools.islice(self.source.rows(), max(wanted, default=0) + 1)):
                if number in wanted:
                    yield (pickle.dumps(row),)

        table = cached_table(cache_key(self.key, "raw", short_hash(numbers.tobytes())), _RAW_SCHEMA, read)
        return (pickle.loads(cell.as_py()) for cell in table["row"])

    @property
    def has_answers(self) -> bool:
        """False for a source of prompts alone, which an eval can only sample."""
        return bool(pc.equal(self.table["problem"], "").to_numpy()[self.rows].any())

    def drop_unusable(self) -> None:
        guesses.refuse_media(self.count_traits(), self.name, self._settings, are_played=False)
        problems = self.table["problem"]
        # Two answers often begin alike by chance, and that would be taken for their prompt.
        share = pc.equal(problems, NO_COMMON_START).to_numpy().mean()
        if share > _MOST_WITHOUT_A_COMMON_START:
            raise InputError(
                f"In {share:.0%} of the rows of {self.name}, chosen and rejected have no common start, so they seem "
                "to lack their prompt. Name its column with sft_messages_key, or remove those rows."
            )
        for problem in filter(None, pc.unique(problems).to_pylist()):
            columns = ", ".join(map(str, next(self.raw_rows(np.array([0])))))
            fix = f"its columns are {columns:.200}; {_DPO_READS if self._supervised.has_pairs else _SFT_READS}"
            if self.data.sft_messages_key:
                fix += f"; sft_messages_key {self.data.sft_messages_key} is read in place of the usual columns"
            self.drop(pc.equal(problems, problem).to_numpy()[self.rows], problem, fix)


class _ByWhatIsAsked(RowUse):
    """Takes two demonstrations for the same row if they ask the same, whatever their answers are."""

    def digests(self, part: Examples, with_columns: bool) -> np.ndarray:
        return part.column("prompt_digest")


def read_sources(data: DataSettings, settings: SupervisedSettings) -> tuple[list[DemonstrationRows], ...]:
    """Returns the training sources, and the eval's with those of `holdout_share`."""
    mix, eval_mix = mixers_of(data)
    taken: Counter[str] | None = Counter() if data.hold_out_eval else None
    column = NamedColumn(mix, eval_mix, data, settings)
    eval_parts = []
    for each in eval_mix:
        own = column.settings_for(each)
        eval_parts.append(
            DemonstrationRows(each, own, settings, taken, is_eval=True, text_is_a_question=column.holds_questions)
        )
    parts = [DemonstrationRows(each, column.settings_for(each), settings, taken) for each in mix]
    for part in parts:
        part.drop_unusable()
    for part in eval_parts:
        if part.has_answers:
            part.drop_unusable()
    held = hold_out([*parts], [*eval_parts], data, _ByWhatIsAsked(None)) if parts else []
    for held_part in held:
        held_part.keeps_every_row = False  # It is no benchmark, so its long rows go as the training's do.
    return parts, eval_parts + [part for part in held if isinstance(part, DemonstrationRows)]


def _read_rows(
    source: Source, data: DataSettings, settings: SupervisedSettings, text_is_a_question: bool
) -> Iterator[tuple]:
    text_columns = {*header_names(data), *COLUMNS, *named(settings.completion_key)}
    with Activity(f"Reading {source.name}", None) as activity:
        for number, (place, row) in enumerate(source.rows(), 1):
            check_depth(row, place)
            try:
                json.dumps(row, default=str, ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise InputError(f"{place} holds half of a Unicode character. Mend that row.") from None
            reader = RowReader(row, place, data, settings, text_is_a_question)
            reading = reader.read()
            if len(stored := pickle.dumps(reading)) > MAX_ROW_SIZE:
                raise too_large(place)
            asked = digest_of(reading.asked)
            traits = json.dumps(_traits(reader.row, reading))
            named_files = None if reading.pictures else named_files_cell(row, text_columns)
            yield stored, reading.problem, traits, asked, asked, files_cell(reading.pictures), named_files
            if number % 1000 == 0:
                activity.advance(1000)


def _traits(row: dict, reading: Reading) -> list[str]:
    """Returns what about the row is counted and checked at the start."""
    schemas = []
    calls = []
    renders_a_call = False
    for answer in reading.answers:
        if isinstance(answer, Conversation):
            schemas += answer.template_variables.get("tools", [])
            for turn in answer.messages:
                own = [call["function"] for call in turn.get("tool_calls") or []]
                calls += own
                is_played = IS_TRAINED in turn and not answer.trains_every_token
                renders_a_call = renders_a_call or (bool(own) and not is_played)
    # Only a turn that is played gets plain tags. Any other call would have a second form beside them.
    fits_tags = bool(schemas) and not renders_a_call and all(len(required_of(schema)) <= 1 for schema in schemas)
    fits_tags = fits_tags and all(fits_plain_tags(call, schemas) for call in calls)
    row = without_origins(row) if reading.pictures else row
    is_media = has_media(row) or may_have_media(row) or any(map(prompt_has_media, row.values()))
    has_a_stray_picture = not reading.pictures and has_a_stored_picture(row)
    traits = {
        guesses.PICTURES: reading.pictures,
        guesses.MEDIA: is_media or has_a_stray_picture,
        HAS_TOOLS: schemas or calls,
        NEEDS_NAMED_ARGUMENTS: (schemas or calls) and not fits_tags,
    }
    return [name for name, holds in traits.items() if holds]
