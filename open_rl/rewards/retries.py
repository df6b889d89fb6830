"""Has workers score samples, and tries again after a failure to find out whose fault it is."""

import array
import asyncio
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from open_rl.data.columns import Example
from open_rl.pictures.picture import with_parts
from open_rl.processes.retrying import PAUSES, outlasting_an_outage, try_until_sure
from open_rl.processes.suspects import Suspect
from open_rl.rewards.answer import Answer
from open_rl.rewards.loaded import RewardName
from open_rl.rewards.outcome import ANSWERS_FAULT, Outcome
from open_rl.rewards.workers import RewardWorkers
from open_rl.types import Sample

# If a verifier fails on this too, the fault is its own or the ground truth's.
_HARMLESS_ANSWER = Answer(r"</think><answer>\boxed{1}</answer>")


class _Call(NamedTuple):
    """The outcomes of one call of a reward."""

    outcomes: list[Outcome]

    @property
    def suspect(self) -> Suspect | None:
        """None unless the call has failed as a whole."""
        return self.outcomes[0].suspect if all(outcome.failure for outcome in self.outcomes) else None

    @property
    def retry_after(self) -> float:
        return self.outcomes[0].retry_after


class RetriedFunction:
    """A user's function or a reward model, as a `Reward`. Each failure is either the model's or the machinery's."""

    def __init__(self, workers: RewardWorkers, number: int) -> None:
        self._workers = workers
        self._number = number
        self._last_good: tuple[Example, list[Answer]] | None = None
        """A call that has worked. If it fails now, the fault is not the model's."""

    async def __call__(self, example: Example, samples: list[Sample]) -> list[Outcome]:
        answers = [_as_answer(sample) for sample in samples]
        if len(answers) == 1:
            return await self._score_until_sure(example, answers)

        call = await outlasting_an_outage(lambda: self._call(example, answers, is_second_try=False), PAUSES)
        if call.suspect is Suspect.MODEL and call.outcomes[0].failure == "exception":
            call = await self._call(example, answers)  # It may need its whole group, and have failed by chance.
        if call.suspect is None:
            return call.outcomes

        # Each is tried alone. Those that pass are scored together again, since a reward may compare them.
        alone = await asyncio.gather(*(self._score_until_sure(example, [answer]) for answer in answers))
        outcomes = [outcome for (outcome,) in alone]
        passed = [index for index, outcome in enumerate(outcomes) if not outcome.failure]
        if passed:
            together = await self._score_until_sure(example, [answers[index] for index in passed])
            for index, outcome in zip(passed, together, strict=True):
                outcomes[index] = outcome
        return outcomes

    async def _score_until_sure(self, example: Example, answers: list[Answer]) -> list[Outcome]:
        """Returns the answers' outcomes. In one that has failed, the suspect is the model or the machinery."""

        async def attempt() -> _Call:
            call = await self._call(example, answers)
            if call.suspect is Suspect.MODEL and call.outcomes[0].failure != "timeout":
                return await self._call(example, answers)  # A function may raise by chance, but hardly twice.
            return call

        call, culprit = await try_until_sure(attempt, self._scores_a_good_answer, PAUSES)
        if culprit is None:
            return call.outcomes
        return [dataclasses.replace(outcome, suspect=culprit) for outcome in call.outcomes]

    async def _scores_a_good_answer(self) -> bool | None:
        if self._last_good is None:
            return None
        return (await self._call(*self._last_good)).suspect is None

    async def _call(self, example: Example, answers: list[Answer], is_second_try: bool = True) -> _Call:
        call = _Call(await self._workers.score(self._number, example, answers, is_second_try))
        if call.suspect is None:
            self._last_good = example, answers
        return call


class RetriedVerifier:
    """A verifier, as a `Reward`. An answer that breaks it scores 0, and any other failure is the machinery's."""

    def __init__(self, workers: RewardWorkers, verifier: RewardName, pauses: Sequence[float] = PAUSES) -> None:
        self._workers = workers
        self._verifier = verifier
        self._pauses = pauses

    async def __call__(self, example: Example, samples: list[Sample]) -> list[Outcome]:
        return [await self._verify(example, Answer(sample.last_reply)) for sample in samples]

    async def _verify(self, example: Example, answer: Answer) -> Outcome:
        async def scores_a_harmless_answer() -> bool:
            return (await self._call(example, _HARMLESS_ANSWER)).suspect is None

        call, culprit = await try_until_sure(
            lambda: self._call(example, answer), scores_a_harmless_answer, self._pauses
        )
        (outcome,) = call.outcomes
        if culprit is None or outcome.failure == ANSWERS_FAULT:
            return outcome
        # Where the failure itself has pointed at the model, there has been no control yet.
        if culprit is Suspect.MODEL and (call.suspect is not Suspect.MODEL or await scores_a_harmless_answer()):
            return Outcome(0.0, failure=ANSWERS_FAULT, detail=outcome.detail)
        return dataclasses.replace(outcome, suspect=Suspect.MACHINERY)

    async def _call(self, example: Example, answer: Answer) -> _Call:
        return _Call(await self._workers.score(self._verifier, example, [answer], is_second_try=True))


def _as_answer(sample: Sample) -> Answer:
    # As compact as NumPy's arrays, but a worker reads these without importing that.
    tokens = array.array("i", sample.token_array.tobytes())
    if sample.interaction is None:
        return Answer(sample.text, tokens)
    messages = []
    for message in sample.interaction.messages:
        public = {name: value for name, value in message.items() if name not in ("sampled", "pieces")}
        messages.append(with_parts(public, sample.pictures))
    environment = sample.interaction.environment
    return Answer(
        sample.text, tokens, messages, environment, has_pictures=bool(sample.pictures), last_turn=sample.last_reply
    )
