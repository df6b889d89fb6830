"""Scores samples as they arrive: with the row's verifiers, the user's functions, a reward model and a judge."""

import array
import functools
import logging
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

from open_rl.data.columns import Example
from open_rl.errors import RunError
from open_rl.rewards.model import check_reward_model, reward_model_class
from open_rl.rewards.outcome import ANSWERS_FAULT, Outcome
from open_rl.rewards.pool import Job, WorkerPool
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verifiers import JUDGE, think_answer_format
from open_rl.types import Score, Tokens, as_tokens

if TYPE_CHECKING:
    from open_rl.rewards.judge import Judge

log = logging.getLogger(__name__)


@dataclass
class Part:
    """One term of a sample's reward."""

    name: str
    weight: float
    pool: WorkerPool | None
    """None is the judge."""
    reward: int | tuple[str, str]
    batch_size: int | None = 1
    """None is the whole group."""


class Scorer:
    """Adds up the run's rewards for each sample."""

    def __init__(
        self, settings: RewardSettings, choice: VerifierChoice, example: Example | None, load_model: bool = True
    ) -> None:
        """`example` is a row to check the functions' parameters against."""
        self.settings = settings
        self._choice = choice
        self.judge: Judge | None = None
        self._reported: set[tuple[str, str | None]] = set()
        if settings.reward_model_path:
            check_reward_model(settings.reward_model_path)
        recipe = settings.reward_fn, sorted(choice.used), example
        self._pools = [WorkerPool(recipe, settings.reward_timeout, settings.reward_workers)]
        self._own_parts: list[Part] = []
        names = [name for name, _ in self._pools[0].functions]
        for number, (name, is_batched) in enumerate(self._pools[0].functions):
            weight = settings.reward_weights[number] if settings.reward_weights else 1.0
            label = name if names.count(name) == 1 and name not in choice.used else f"{name}_{number + 1}"
            self._own_parts.append(
                Part(label, weight, self._pools[0], number, settings.reward_batch_size if is_batched else 1)
            )
        try:
            if settings.reward_model_path and load_model:
                model = reward_model_class(settings.reward_model_path, settings.reward_model_device)
                self._pools.append(WorkerPool(([model], [], None), settings.reward_timeout, 1))
                self._own_parts.append(Part("reward_model", 1.0, self._pools[1], 0))
        except BaseException:
            self.close()
            raise
        if JUDGE in choice.used:
            from open_rl.rewards import judge

            self.judge = judge.Judge(settings)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()
        if self.judge:
            self.judge.close()

    def start_group(self, example: Example, size: int) -> "GroupScores":
        weight = self.settings.verification_reward
        checks = [
            Part(name, weight, None if name == JUDGE else self._pools[0], (name, truth))
            for name, truth in self._choice.checks(example)
        ]
        return GroupScores(self, example, checks + self._own_parts, size)

    def combine(self, parts: list[Part], outcomes: list[Outcome], text: str) -> Score:
        """A failure that is not the answer's leaves the sample unscored. A None leaves out one term, as in TRL."""
        score = Score()
        passed = []
        for part, outcome in zip(parts, outcomes, strict=True):
            if outcome.failure:
                self._report(part.name, outcome)
                score.failure = outcome.failure
                score.detail = f"{part.name}: {outcome.detail.splitlines()[-1]}"
                if outcome.failure != ANSWERS_FAULT:
                    return Score(failure=score.failure, detail=score.detail)
            score.metrics |= {f"{part.name}_{name}": value for name, value in outcome.extras.items()}
            if outcome.value is not None:
                score.reward = (score.reward or 0.0) + part.weight * outcome.value
                score.metrics[f"{part.name}_reward"] = part.weight * outcome.value
                if isinstance(part.reward, tuple):
                    passed.append(outcome.value == 1)
                    score.metrics[f"{part.name}_correct_rate"] = float(passed[-1])
        score.correct = all(passed) if passed else score.reward is not None and score.reward >= 1
        if self.settings.apply_r1_style_format_reward and (score.reward is not None or not parts):
            score.metrics["format_rate"] = has_form = think_answer_format(text)
            reward = score.reward or 0.0
            if self.settings.additive_format_reward:
                score.reward = reward + has_form * self.settings.r1_style_format_reward
            else:  # Bad form must never be a way out of a negative reward.
                score.reward = reward if has_form else min(reward, 0.0)
        return score

    def _report(self, name: str, outcome: Outcome) -> None:
        if (name, outcome.failure) not in self._reported:
            self._reported.add((name, outcome.failure))
            what = f"The reward {name} failed ({outcome.failure}), so the sample is unscored."
            if outcome.failure == ANSWERS_FAULT:
                what = f"An answer broke the verifier {name}, so it scores 0."
            log.warning("%s Later ones are only counted.\n%s", what, outcome.detail)

    def too_many_failures(self, scores: list[Score]) -> RunError | None:
        failed = [score for score in scores if score.failure not in (None, ANSWERS_FAULT)]
        if len(failed) <= self.settings.max_reward_failure_share * len(scores):
            return None
        causes = ", ".join(f"{count} {cause}" for cause, count in Counter(score.failure for score in failed).items())
        return RunError(
            f"Scoring failed for {len(failed)} of {len(scores)} samples ({causes}), more than max_reward_failure_share "
            f"{self.settings.max_reward_failure_share:g}. The first: {failed[0].detail}. "
            "`open-rl score` tries a reward alone."
        )


class GroupScores:
    """Each term is started as soon as its samples are there. `result` resolves when all are in."""

    def __init__(self, scorer: Scorer, example: Example, parts: list[Part], size: int) -> None:
        self.result: Future[list[Score]] = Future()
        self.result.set_running_or_notify_cancel()  # The workers set it, even if nothing waits for it any more.
        self._scorer = scorer
        self._example = example
        self._parts = parts
        self._size = size
        self._samples: dict[int, tuple[str, Sequence[int]]] = {}
        self._outcomes: dict[tuple[int, int], Outcome] = {}
        self._lock = threading.RLock()

    def add(self, index: int, text: str, tokens: Tokens) -> None:
        with self._lock:
            # As compact as NumPy's array, but a worker reads it without importing that.
            self._samples[index] = text, array.array("i", as_tokens(tokens).tobytes())
            for number, part in enumerate(self._parts):
                size = part.batch_size or self._size
                batch = range(self._size)[index - index % size :][:size]
                if all(member in self._samples for member in batch):
                    deliver = [functools.partial(self._deliver, member, number) for member in batch]
                    texts, ids = ([self._samples[member][field] for member in batch] for field in (0, 1))
                    if part.pool:
                        part.pool.submit(Job(part.reward, self._example, texts, ids, deliver))  # type: ignore[arg-type]
                    elif self._scorer.judge and isinstance(part.reward, tuple):
                        self._scorer.judge.submit(self._example, part.reward[1], text, deliver[0])
            self._finish_if_complete()

    def _deliver(self, index: int, number: int, outcome: Outcome) -> None:
        with self._lock:
            self._outcomes[index, number] = outcome
            self._finish_if_complete()

    def _finish_if_complete(self) -> None:
        if len(self._samples) == self._size and len(self._outcomes) == self._size * len(self._parts):
            by_sample = [
                [self._outcomes[index, number] for number in range(len(self._parts))] for index in range(self._size)
            ]
            scores = [
                self._scorer.combine(self._parts, outcomes, self._samples[index][0])
                for index, outcomes in enumerate(by_sample)
            ]
            self._samples.clear()  # The group may wait for several steps, and its samples hold all this too.
            self.result.set_result(scores)
