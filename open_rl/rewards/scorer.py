"""Scores a group's completions with the row's verifiers and the user's reward functions."""

import logging
import math
from concurrent.futures import Future
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool

from open_rl.data.columns import Example
from open_rl.data.prompts import PromptSet
from open_rl.errors import InputError, RunError
from open_rl.rewards.functions import RewardFunction
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verifiers import VERIFIERS, verifier_name

log = logging.getLogger(__name__)


@dataclass
class Score:
    reward: float | None = None
    """None for an unscored sample, which is left out of the baseline and the loss."""
    correct: bool = False
    """Whether every verifier passed; without verifiers, whether the reward is at least 1."""
    metrics: dict[str, float] = field(default_factory=dict)


class Scorer:
    def __init__(self, settings: RewardSettings) -> None:
        self.settings = settings
        self.default_verifier = verifier_name(settings.verifier) if settings.verifier else None
        self.functions = [RewardFunction(function) for function in settings.reward_fn]
        self._worker = ThreadPool(1)  # Its thread is a daemon, so a stuck reward cannot hold up an exit.

    def check(self, prompts: PromptSet) -> None:
        """Refuses rows that could not be scored."""
        for prompt in prompts:
            try:
                for name, truth in self._checks(prompt.example):
                    VERIFIERS[name]("", truth)
            except ValueError as error:
                raise InputError(f"{prompt.source}: {error}") from None

    def submit(self, example: Example, texts: list[str], tokens: list[list[int]]) -> Future[list[Score]]:
        future: Future[list[Score]] = Future()
        self._worker.apply_async(self._score, (example, texts, tokens), {}, future.set_result, future.set_exception)
        return future

    def close(self) -> None:
        self._worker.terminate()

    def _checks(self, example: Example) -> list[tuple[str, str]]:
        if not self.settings.uses_verifiers:
            return []
        names, truths = example.verifier or self.default_verifier, example.ground_truth
        if names is None:
            raise InputError(
                f"a row names no verifier. Set verifier to one of {', '.join(VERIFIERS)}, or set reward_fn."
            )
        names, truths = ([item] if isinstance(item, str) else item or [] for item in (names, truths))
        if len(names) != len(truths):
            raise InputError(f"a row has {len(truths)} ground truths for {len(names)} verifiers. Give one for each.")
        return [(verifier_name(name), truth) for name, truth in zip(names, truths, strict=True)]

    def _score(self, example: Example, texts: list[str], tokens: list[list[int]]) -> list[Score]:
        scores, checks = [Score() for _ in texts], self._checks(example)
        for score, text in zip(scores, texts, strict=True):
            results = [(name, VERIFIERS[name](text, truth)) for name, truth in checks]
            for name, result in results:
                _add(score, name, result * self.settings.verification_reward)
                score.metrics[f"{name}_correct_rate"] = float(result == 1)
            score.correct = all(result == 1 for _, result in results)
        for function in self.functions:
            try:
                for score, reward in zip(scores, function(example, texts, tokens), strict=True):
                    if reward is not None:
                        _add(score, function.name, float(reward))
            except Exception as error:
                log.debug("The reward function's traceback:", exc_info=True)
                raise RunError(f"reward_fn {function.name} failed: {type(error).__name__}: {error}") from error
        if not checks:
            for score in scores:
                score.correct = score.reward is not None and score.reward >= 1
        return scores


def _add(score: Score, name: str, reward: float) -> None:
    if not math.isfinite(reward):
        raise ValueError(f"it returned {reward}; return None to leave a sample unscored")
    score.reward = (score.reward or 0.0) + reward
    score.metrics[f"{name}_reward"] = reward
