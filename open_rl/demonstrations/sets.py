"""The mixed, tokenised demonstrations of a run. They stay on disk, and only a few numbers a row are in memory."""

import hashlib
import itertools
import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from open_rl.algorithms.supervised_settings import SupervisedSettings
from open_rl.data.cache import cache_key
from open_rl.data.examples import short_hash
from open_rl.demonstrations.encoding import DemonstrationEncoder
from open_rl.demonstrations.forms import Sequence
from open_rl.demonstrations.pieces import cached_in_pieces
from open_rl.demonstrations.rows import DemonstrationRows
from open_rl.errors import InputError, naming
from open_rl.pictures.picture import NO_PICTURES, Pictures
from open_rl.terminal.display import Activity
from open_rl.types import shared_length

log = logging.getLogger(__name__)

Answers = list[list[Sequence]]
"""The sequences of a row's one answer, or of its chosen and its rejected one."""

_SCHEMA = pa.schema(
    {
        "tokens": pa.large_binary(),  # Of all its sequences, as int32.
        "is_trained": pa.large_binary(),
        "lengths": pa.list_(pa.list_(pa.int32())),  # By answer and sequence.
        "longest": pa.int64(),
        "shortest_cut": pa.int64(),  # The fewest tokens that leave each answer a target.
        "packed": pa.int64(),  # Its tokens, counting a shared prefix once.
        "largest": pa.int64(),  # Its largest token id.
        "digest": pa.uint64(),
    }
)


class DemonstrationSet:
    """The rows of some sources, by index."""

    def __init__(
        self, parts: list[DemonstrationRows], encoder: DemonstrationEncoder, settings: SupervisedSettings, context: int
    ) -> None:
        """`context` is the most tokens that the model reads."""
        self.parts = parts
        self.longest = self.largest_token = 0
        self._limit = settings.max_seq_length or context
        self._tables: list[pa.Table] = []
        entries = [np.empty((0, 3), np.int64)]
        sizes = [np.empty(0, np.int64)]
        contents = hashlib.sha256()
        for number, part in enumerate(parts):
            if encoder.chat.encoder.pictures.processor:
                part.refuse_unread_pictures()
            table, places = _tokenised(part, encoder)
            longest = table["longest"].to_numpy()[places]
            self._fit_to_the_limit(part, settings, longest, table["shortest_cut"].to_numpy()[places])
            part.report()
            kept = places[part.kept]
            self._tables.append(table)
            entries.append(np.stack([np.full(len(kept), number), kept, part.rows[part.kept]], axis=1))
            lengths = np.minimum(longest[part.kept], self._limit)
            answers = len(table["lengths"][0])
            sizes.append(np.minimum(table["packed"].to_numpy()[kept], answers * self._limit))
            self.longest = max(self.longest, int(lengths.max()))
            self.largest_token = max(self.largest_token, int(table["largest"].to_numpy()[kept].max()))
            contents.update(table["digest"].to_numpy()[kept].tobytes() + lengths.tobytes())
        self._entries = np.concatenate(entries)
        """For each row: its part's number, its place in the part's table, and its row in the source."""
        self.sizes = np.concatenate(sizes)
        """About how many tokens each row takes in a training row."""
        self.fingerprint = contents.hexdigest()[:16]

    def _fit_to_the_limit(
        self, part: DemonstrationRows, settings: SupervisedSettings, longest: np.ndarray, shortest_cut: np.ndarray
    ) -> None:
        limit = f"max_seq_length {self._limit}" if settings.max_seq_length else f"the model's {self._limit} tokens"
        fix = f"the shortest has {longest[part.kept].min()} tokens"
        if not settings.truncate_long_rows:
            part.drop(longest > self._limit, f"longer than {limit}", f"{fix}; see truncate_long_rows")
            return
        part.keeps_every_row = False  # Cutting changes an eval anyway.
        part.drop(shortest_cut > self._limit, f"whose prompt alone fills {limit}", fix)
        if cut := int((longest[part.kept] > self._limit).sum()):
            log.warning("Cut %d of %d rows of %s at %s, so they lose their end.", cut, len(part.rows), part.name, limit)

    def __len__(self) -> int:
        return len(self._entries)

    def pictures_of(self, index: int) -> Pictures:
        number, _, row = self._entries[index].tolist()
        part = self.parts[number]
        return part.reading(row).pictures if part.has_pictures else NO_PICTURES

    def __getitem__(self, index: int) -> Answers:
        number, place, _ = self._entries[index].tolist()
        table = self._tables[number]
        tokens = np.frombuffer(table["tokens"][place].as_py(), np.int32)
        is_trained = np.frombuffer(table["is_trained"][place].as_py(), bool)
        answers: Answers = []
        start = 0
        for lengths in table["lengths"][place].as_py():
            answers.append([])
            for length in lengths:
                sequence = Sequence(tokens[start:], is_trained[start:]).cut_at(min(length, self._limit))
                if len(sequence.target_places):
                    answers[-1].append(sequence)
                start += length
        return answers


def _tokenised(part: DemonstrationRows, encoder: DemonstrationEncoder) -> tuple[pa.Table, np.ndarray]:
    """Returns a table of the part's usable rows, and the place in it of each of `part.rows`."""
    rows = part.usable_rows

    def encode(piece: np.ndarray) -> Iterator[tuple]:
        with Activity(f"Tokenising {part.name}", len(rows)) as activity:
            activity.advance(int(np.searchsorted(rows, piece[0])))
            for row in piece:
                with naming(f"{part.name}, row {row + 1}"):
                    yield _entry([encoder.encode(answer) for answer in part.reading(row).answers])
                activity.advance()

    table = cached_in_pieces(cache_key(part.key, encoder.fingerprint), _SCHEMA, rows, encode)
    return table, part.places_among_usable


def _entry(answers: Answers) -> tuple:
    """Returns one row of a table of `_SCHEMA`."""
    sequences = [sequence for answer in answers for sequence in answer]
    if not all(len(sequence.target_places) for sequence in sequences):
        raise InputError("The tokenizer leaves nothing of it to train on. Mend or remove that row.")
    tokens = np.concatenate([sequence.tokens for sequence in sequences])
    is_trained = np.concatenate([sequence.is_trained for sequence in sequences]).tobytes()
    lengths = [[len(sequence.tokens) for sequence in answer] for answer in answers]
    shortest_cut = max(min(int(sequence.target_places[0]) + 1 for sequence in answer) for answer in answers)
    shared = sum(shared_length(one.tokens, two.tokens) for one, two in itertools.pairwise(sequences))
    digest = short_hash(tokens.tobytes() + is_trained + repr(lengths).encode())
    longest = max(map(max, lengths))
    return tokens.tobytes(), is_trained, lengths, longest, shortest_cut, len(tokens) - shared, int(tokens.max()), digest
