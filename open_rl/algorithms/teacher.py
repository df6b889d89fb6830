"""On-policy distillation: a teacher grades each token that the student has sampled."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from open_rl.algorithms.batch import Batch, Readings
from open_rl.algorithms.episode import Episode
from open_rl.algorithms.estimator import Estimator, read_episodes
from open_rl.algorithms.objective import TEACHER_IDS, TEACHER_LOGPROBS
from open_rl.algorithms.relatives import NEVER, RelativeLearner
from open_rl.data.chat import PromptEncoder
from open_rl.data.settings import DataSettings
from open_rl.learner.learner import Learner
from open_rl.learner.micro_batch import MicroBatch, Read
from open_rl.model.interface import TreeModel
from open_rl.model.source import ModelSource
from open_rl.types import Datum


@dataclass(frozen=True)
class TurnEnds:
    """The tokens with which the two models end a turn."""

    of_student: tuple[int, ...]
    """The student's stop ids that the teacher has in its vocabulary."""
    of_either: tuple[int, ...]
    """Those, and the teacher's own ends."""
    teachers_own: int
    """What the teacher expects to read after an earlier turn."""
    students_own: int
    """What the student's template ends a turn with, if that stops it."""

    @classmethod
    def of(cls, stop_ids: tuple[int, ...], student: PromptEncoder, teacher: ModelSource) -> "TurnEnds | None":
        """Returns None where both have one and the same, or where the student has none."""
        vocabulary = teacher.tokenizer.get_vocab()
        has_template = bool(teacher.tokenizer.chat_template)
        marker = (PromptEncoder(teacher.tokenizer, DataSettings()) if has_template else student).end_of_turn
        # The most fitting comes first.
        candidates = [vocabulary.get(marker or ""), teacher.tokenizer.eos_token_id, *teacher.stop_ids, *stop_ids]
        ends = [token for token in candidates if token is not None and 0 <= token < teacher.config.vocab_size]
        of_student = tuple(token for token in stop_ids if token in ends)
        if not of_student or len(set(ends)) == 1:
            return None
        students_marker = vocabulary.get(student.end_of_turn or "", -1)
        students_own = students_marker if students_marker in of_student else of_student[0]
        return cls(of_student, tuple(sorted(set(ends))), ends[0], students_own)


class TeacherLearner(RelativeLearner):
    """Gives the teacher's log-probs as if it ended its turns with the student's tokens.

    A base model stops with <|endoftext|>, where its tuned relative says <|im_end|>. Token by token, that teacher would
    teach it never to stop. So the teacher says how likely it is that the turn ends, and leaves the choice of the token
    to the student. For a stop token s, that is

        teacher(any end) * student(s) / student(any of its ends)
    """

    def __init__(
        self, model: TreeModel, row_tokens: int, dp_group: dist.ProcessGroup | None, student: Learner, ends: TurnEnds
    ) -> None:
        super().__init__(model, row_tokens, dp_group)
        self._student = student
        self._ends = ends

    def forward(self, data: Sequence[Datum], read: Read = MicroBatch.logprobs) -> list[np.ndarray]:
        if read is not MicroBatch.logprobs:
            return super().forward([self._with_teachers_ends(datum) for datum in data], read)
        ends = self._ends
        asked = [self._asking_for(ends.of_either, self._with_teachers_ends(datum)) for datum in data]
        results = []
        for datum, values in zip(data, super().forward(asked), strict=False):  # Only the first rank has results.
            logprobs, of_any_end = _split(datum, values, len(ends.of_either))
            # The teacher's own ends would not stop the student, which must not learn to write them.
            logprobs[np.isin(datum.targets, ends.of_either)] = NEVER
            logprobs[self._stops(datum)] = of_any_end
            results.append(logprobs)

        if len(ends.of_student) > 1:
            asked = [self._asking_for(ends.of_student, datum) for datum in data]
            for datum, logprobs, values in zip(data, results, self._student.forward(asked), strict=False):
                students, of_any_end = _split(datum, values, len(ends.of_student))
                stops = self._stops(datum)
                logprobs[stops] += students[stops] - of_any_end
        return results

    def _stops(self, datum: Datum) -> np.ndarray:
        """Returns the indices of the targets that ended a turn."""
        return np.flatnonzero(np.isin(datum.targets, self._ends.of_student))

    def _with_teachers_ends(self, datum: Datum) -> Datum:
        """Ends earlier turns with the teacher's own token. It would take the student's for the end of the document."""
        places = datum.positions[self._stops(datum)] + 1
        tokens = datum.tokens.copy()
        tokens[places[places < len(tokens)]] = self._ends.teachers_own
        return dataclasses.replace(datum, tokens=tokens)

    def _asking_for(self, ends: tuple[int, ...], datum: Datum) -> Datum:
        """Returns the datum with further targets after its own: each of `ends`, at each place where a turn ended."""
        stops = self._stops(datum)
        copied = np.concatenate([np.arange(len(datum.targets)), np.repeat(stops, len(ends))])
        targets = np.concatenate([datum.targets, np.tile(ends, len(stops))])
        inputs = {name: values[copied] if values.ndim else values for name, values in datum.inputs.items()}
        return dataclasses.replace(datum, positions=datum.positions[copied], targets=targets, inputs=inputs)


def _split(datum: Datum, logprobs: np.ndarray, ends: int) -> tuple[np.ndarray, np.ndarray]:
    """Takes the results of `_asking_for`. Returns the datum's own, and for each of its stops that of any end."""
    own, further = np.split(logprobs, [len(datum.targets)])
    return own, np.logaddexp.reduce(further.reshape(-1, ends), axis=1)


@dataclass
class Teacher(Estimator):
    """Adds to each token's advantage how much likelier the teacher finds it than the sampler did."""

    learner: Learner
    sequences_of: Callable[[Episode], list[Datum]]
    """Returns an episode as the teacher reads it."""
    weight: float

    def read(self, episodes: list[Episode]) -> Readings:
        return {"teacher": read_episodes(self.learner, episodes, sequences_of=self.sequences_of)}

    def add_advantages(self, batch: Batch) -> None:
        logprobs = batch.readings.get("teacher")  # A resumed step may have begun before the run had a teacher.
        if not logprobs:
            return
        total = 0.0
        for episode, own in zip(batch["episodes"], logprobs, strict=True):
            gaps = torch.from_numpy(own) - episode.sampler_logprobs
            episode.add_advantages((self.weight * gaps).numpy())
            total += gaps.sum(dtype=torch.float64).item()
        # The student sampled the tokens, so the mean gap is minus its KL to the teacher.
        batch["metrics"]["objective/teacher_kl"] = -total / sum(map(len, logprobs))


@dataclass
class TopTokensTeacher(Estimator):
    """Gives each episode the teacher's likeliest tokens at every position, which the objective turns into a loss.

    As an advantage they would teach nothing, since they do not depend on the token that was sampled.
    """

    learner: Learner
    sequences_of: Callable[[Episode], list[Datum]]
    count: int
    students_vocabulary: int
    ends: TurnEnds | None

    def read(self, episodes: list[Episode]) -> Readings:
        among = min(self.students_vocabulary, self.learner.model.vocab_size)
        count = min(self.count, among)
        found = read_episodes(self.learner, episodes, lambda batch: batch.likeliest(count, among), self.sequences_of)
        # For each position, `likeliest` gives the ids and then their log-probs.
        ids = [both[:, :count].astype(np.int32) for both in found]
        if self.ends:  # The student is to stop where the teacher would, but with its own token.
            for own in ids:
                own[np.isin(own, self.ends.of_either)] = self.ends.students_own
        return {TEACHER_IDS: ids, TEACHER_LOGPROBS: [both[:, count:].copy() for both in found]}

    def add_advantages(self, batch: Batch) -> None:
        for name in (TEACHER_IDS, TEACHER_LOGPROBS):
            # A resumed step may have begun before the run had this teacher.
            for episode, values in zip(batch["episodes"], batch.readings.get(name, []), strict=False):
                episode.inputs[name] = values
