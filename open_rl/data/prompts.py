"""The mixed, tokenised prompts of a run."""

import dataclasses
import functools
import hashlib
import logging
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from open_rl.data.cache import cache_key, cached_table, in_batches
from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import Example
from open_rl.data.examples import Examples, short_hash
from open_rl.data.settings import DEFAULT_TASK
from open_rl.data.unshown import shown_whole
from open_rl.errors import naming
from open_rl.terminal.display import Activity

log = logging.getLogger(__name__)

_PICTURE_SIZE = 4096  # In characters that give about as many tokens.
_ROW, _ROW_IN_SOURCE = 1, 2  # Columns of `PromptSet._entries`.
_SCHEMA = pa.schema(
    {
        "tokens": pa.large_list(pa.int32()),
        "length": pa.int64(),
        "largest": pa.int64(),
        "digest": pa.uint64(),
        "given_digest": pa.uint64(),  # Of the tokens, without the row's own tools where the run's take their place.
        "opens_thinking": pa.bool_(),
        "is_templated": pa.bool_(),
        "rewritten": pa.large_binary(),  # The example, where it had to be rewritten for the template.
    }
)


@dataclass
class Prompt:
    """One row of the data, tokenised."""

    row: int
    """Position in the mixed data of all tasks, counting dropped rows too."""
    source: str
    tokens: list[int]
    example: Example
    task: str = DEFAULT_TASK
    placeholder: int | None = None
    """The id that the model's processor has for each of a picture's tokens."""

    @functools.cached_property
    def token_array(self) -> np.ndarray:
        """One array, which all of its samples share."""
        return np.asarray(self.tokens, np.int32)


class PromptSet:
    """The prompts of one task's sources, by index."""

    def __init__(
        self,
        parts: list[Examples],
        encoder: PromptEncoder,
        room: int | None = None,
        shows_own_tools: bool = True,
        task: str = DEFAULT_TASK,
        first_row: int = 0,
    ) -> None:
        """`room` is the most tokens that the model's context leaves for a prompt."""
        self.task = task
        self.parts = parts
        self._placeholder = encoder.pictures.processor.placeholder if encoder.pictures.processor else None
        names = [part.name for part in parts]
        self.sources = [name if names.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(names, 1)]
        self.longest = self.largest_token = 0
        self.templated = 0
        """How many of the prompts had been through the chat template already."""
        self._tables: list[pa.Table] = []
        entries = [np.empty((0, 4), int)]
        all_lengths = [np.empty(0, int)]
        contents = hashlib.sha256()
        offset = first_row
        for number, part in enumerate(self.parts):
            if encoder.pictures.processor:
                part.refuse_unread_pictures()
            table, place = tokenised(part, encoder, shows_own_tools)
            lengths = table["length"].to_numpy()[place]
            _drop_long_ones(part, lengths, encoder.settings.max_prompt_token_length, room)
            part.drop(
                (lengths == 0) & part.column("has_prompt"),
                "that the chat template leaves empty",
                "set chat_template_name",
            )
            part.report()
            kept = np.flatnonzero(part.kept)
            self.longest = max(self.longest, int(lengths[kept].max()))
            self.largest_token = max(self.largest_token, int(table["largest"].to_numpy()[place[kept]].max()))
            self._tables.append(table)
            entries.append(np.stack([np.full(len(kept), number), offset + kept, part.rows[kept], place[kept]], axis=1))
            contents.update(table["digest"].to_numpy()[place[kept]].tobytes() + part.column("digest")[kept].tobytes())
            all_lengths.append(lengths[kept])
            self.templated += int(table["is_templated"].to_numpy()[place[kept]].sum())
            if encoder.wants_parts:
                part.remarks.add("rewritten for the template")
            if rewritten := int(table["rewritten"].is_valid().to_numpy()[place[kept]].sum()):
                part.remarks.add("rewritten for the template")
                log.info(
                    "The tools, calls or results of %d rows of %s are rewritten, so that the chat template shows them.",
                    rewritten,
                    part.name,
                )
            offset += len(part.rows)
        self._entries = np.concatenate(entries)
        """For each prompt: its part's number, its `row`, its row in the source, and its place in the part's table."""
        self.row_range = range(first_row, offset)
        """Its rows of the mixed data, counting dropped ones too."""
        self.lengths = np.concatenate(all_lengths)
        """How many tokens each prompt has."""
        self.fingerprint = contents.hexdigest()[:16]

    @property
    def rows(self) -> np.ndarray:
        """Each prompt's `row`."""
        return self._entries[:, _ROW]

    def row_in_its_source(self, prompt: Prompt) -> int:
        return int(self._entries[np.searchsorted(self.rows, prompt.row), _ROW_IN_SOURCE])

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Prompt:
        part, position, row, place = self._entries[index].tolist()
        rewritten = self._tables[part]["rewritten"][place].as_py()
        example = pickle.loads(rewritten) if rewritten else self.parts[part][row]
        example.opens_thinking = self._tables[part]["opens_thinking"][place].as_py()
        tokens = self._tables[part]["tokens"][place].as_py()
        return Prompt(position, self.sources[part], tokens, example, self.task, self._placeholder)

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))


class MixedPrompts(Sequence[Prompt]):
    """The prompts of all tasks, one task after another."""

    def __init__(self, sets: Iterable[PromptSet]) -> None:
        self.sets = [each for each in sets if len(each)]

    def __len__(self) -> int:
        return sum(map(len, self.sets))

    def __getitem__(self, index: int) -> Prompt:  # type: ignore[override]
        index = range(len(self))[index]  # This resolves a negative index, and refuses one out of range.
        for prompts in self.sets:
            if index < len(prompts):
                break
            index -= len(prompts)
        return prompts[index]

    @property
    def row_count(self) -> int:
        return self.sets[-1].row_range.stop if self.sets else 0

    @property
    def parts(self) -> list[Examples]:
        return [part for prompts in self.sets for part in prompts.parts]

    @property
    def sources(self) -> list[str]:
        return [source for prompts in self.sets for source in prompts.sources]

    @property
    def longest(self) -> int:
        return max((prompts.longest for prompts in self.sets), default=0)

    @property
    def fingerprint(self) -> str:
        if [prompts.task for prompts in self.sets] == [DEFAULT_TASK]:  # As a run of flat settings has stored it.
            return self.sets[0].fingerprint
        text = "".join(f"{prompts.task} {prompts.fingerprint} " for prompts in self.sets)
        return hashlib.sha256(text.encode()).hexdigest()[:16]


def _drop_long_ones(part: Examples, lengths: np.ndarray, limit: int | None, room: int | None) -> None:
    """Drops prompts beyond `limit`, or else beyond `room`. The plan refuses any that stay and do not fit the model."""
    if part.keeps_every_row:
        return
    shortest = f"the shortest has {lengths[part.kept].min()} tokens"
    if limit:
        part.drop(lengths > limit, f"longer than max_prompt_token_length {limit}", f"{shortest}; raise the limit")
    elif room and (lengths[part.kept] <= room).any():
        part.drop(lengths > room, f"longer than the {room} tokens that the model's context leaves them", shortest)


def tokenised(part: Examples, encoder: PromptEncoder, shows_own_tools: bool) -> tuple[pa.Table, np.ndarray]:
    """Returns a table of the part's usable rows, and the place in it of each of `part.rows`."""
    rows = part.usable_rows
    header = len(encoder.system_prompt or "")

    def size_of(example: Example) -> int:
        return header + sum(len(turn["content"]) for turn in example.messages) + _PICTURE_SIZE * len(example.pictures)

    def entry(example: Example, tokens: list[int], opens_thinking: bool) -> tuple:
        given = tokens
        if not shows_own_tools and "tools" in example.template_variables:
            variables = {name: value for name, value in example.template_variables.items() if name != "tools"}
            given = encoder.encode([dataclasses.replace(example, template_variables=variables)])[0].tokens
        digests = [short_hash(np.array(each, "<i4").tobytes()) for each in (tokens, given)]
        rewritten = pickle.dumps(example) if example.own_messages else None
        largest = max(tokens, default=0)
        return tokens, len(tokens), largest, *digests, opens_thinking, encoder.is_templated(example), rewritten

    def checked(row: int) -> Example:
        example = part[row]
        if example.pictures:
            with naming(part.place_of(row)):
                encoder.pictures.check(example.messages, example.pictures)
        return example

    def encode() -> Iterator[tuple]:
        with Activity(f"Tokenising {part.name}", len(rows)) as activity:
            for batch in in_batches(map(checked, rows), size_of):
                shown = [shown_whole(example, encoder, shows_own_tools) for example in batch]
                for example, encoded in zip(shown, encoder.encode(shown), strict=True):
                    yield entry(example, *encoded)
                activity.advance(len(batch))

    key = cache_key(part.key, short_hash(rows.tobytes()), encoder.fingerprint, shows_own_tools)
    return cached_table(key, _SCHEMA, encode), part.places_among_usable
