"""The mixed, tokenised prompts of a run."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from open_rl.data.cache import cache_key, cached_table, in_batches
from open_rl.data.chat import PromptEncoder
from open_rl.data.columns import Example
from open_rl.data.examples import Examples, short_hash
from open_rl.data.settings import DataSettings
from open_rl.terminal.display import Task

_SCHEMA = pa.schema(
    {
        "tokens": pa.large_list(pa.int32()),
        "length": pa.int64(),
        "largest": pa.int64(),
        "digest": pa.uint64(),
        "opens_thinking": pa.bool_(),
    }
)


@dataclass
class Prompt:
    """One row of the data, tokenised."""

    row: int
    """Position in the mixed data, counting dropped rows too."""
    source: str
    tokens: list[int]
    example: Example


class PromptSet:
    """The prompts of one mix of sources, by index."""

    def __init__(self, parts: list[Examples], encoder: PromptEncoder, settings: DataSettings) -> None:
        self.parts = parts
        self.sources = [part.name for part in self.parts]
        self.sources = [
            name if self.sources.count(name) == 1 else f"{name}_{n + 1}" for n, name in enumerate(self.sources)
        ]
        self.longest = self.largest_token = 0
        self._tables: list[pa.Table] = []
        entries = [np.empty((0, 4), int)]
        digests = [np.empty(0, np.uint64)]
        contents = hashlib.sha256()
        offset = 0
        limit = settings.max_prompt_token_length
        for number, part in enumerate(self.parts):
            rows = np.unique(part.rows[part.kept])
            table = _tokenised(part, rows, encoder)
            place = np.searchsorted(rows, part.rows).clip(max=len(rows) - 1)
            lengths = table["length"].to_numpy()[place]
            fix = f"the shortest has {lengths[part.kept].min()} tokens; raise the limit"
            part.drop(lengths > limit, f"longer than max_prompt_token_length {limit}", fix)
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
            digests.append(table["digest"].to_numpy()[place[kept]])
            contents.update(digests[-1].tobytes() + part.column("digest")[kept].tobytes())
            offset += len(part.rows)
        self._entries = np.concatenate(entries)
        self.row_count = offset
        """Rows of the mixed data, counting dropped ones too."""
        self._digests = np.concatenate(digests)
        self.fingerprint = contents.hexdigest()[:16]

    @property
    def rows(self) -> np.ndarray:
        """Each prompt's `row`."""
        return self._entries[:, 1]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Prompt:
        part, position, row, place = self._entries[index].tolist()
        example = self.parts[part][row]
        example.opens_thinking = self._tables[part]["opens_thinking"][place].as_py()
        return Prompt(position, self.sources[part], self._tables[part]["tokens"][place].as_py(), example)

    def __iter__(self) -> Iterator[Prompt]:
        return (self[index] for index in range(len(self)))

    def count_also_in(self, other: "PromptSet") -> int:
        return int(np.isin(self._digests, other._digests).sum())


def _tokenised(part: Examples, rows: np.ndarray, encoder: PromptEncoder) -> pa.Table:
    header = len(encoder.system_prompt or "")

    def size_of(example: Example) -> int:
        return header + sum(len(turn["content"]) for turn in example.messages)

    def encode() -> Iterator[tuple]:
        with Task(f"Tokenising {part.name}", len(rows)) as task:
            for batch in in_batches((part[row] for row in rows), size_of):
                for tokens, opens_thinking in encoder.encode(batch):
                    digest = short_hash(np.array(tokens, "<i4").tobytes())
                    yield tokens, len(tokens), max(tokens, default=0), digest, opens_thinking
                task.advance(len(batch))

    return cached_table(cache_key(part.key, short_hash(rows.tobytes()), encoder.fingerprint), _SCHEMA, encode)
