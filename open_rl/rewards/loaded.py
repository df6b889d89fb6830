"""Rewards as a worker holds and runs them."""

import contextlib
import resource
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from open_rl.data.columns import Example
from open_rl.data.sections import with_its_opening
from open_rl.errors import InputError
from open_rl.files.lookup import refuse_clashing_neighbours
from open_rl.processes.suspects import cause_of, retry_after, suspect_of
from open_rl.processes.worker import ending_forks, short_traceback
from open_rl.rewards.answer import Answer
from open_rl.rewards.code import CodeTask, CodeVerifier
from open_rl.rewards.functions import RewardFunction
from open_rl.rewards.outcome import Outcome
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verifiers import verify, warm_up

_VERIFIER_BYTES = 2**30  # What a verifier may take for one answer.


class Verification(NamedTuple):
    """A built-in verifier, with what it checks an answer against."""

    verifier: str
    truth: Any


RewardName = int | Verification | CodeTask
"""Which reward is to score. An `int` is a function's place in the recipe."""


class FunctionInfo(NamedTuple):
    """What the scorer needs to know of a reward function."""

    name: str
    is_batched: bool
    parameters: tuple[str, ...]


@dataclass
class RewardRecipe:
    """The rewards that one pool of workers loads."""

    functions: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)
    """`reward_kwargs`."""
    example: Example | None = None
    """A row to check the functions' parameters against."""
    has_environments: bool = False
    verifiers: list[str] = field(default_factory=list)
    code: RewardSettings | None = None
    """The settings of the verifiers that run code, if this pool is theirs."""

    def load(self) -> "LoadedRewards":
        refuse_clashing_neighbours(self.functions)
        with ending_forks():
            functions = [RewardFunction(function, self.keywords) for function in self.functions]
        for name in self.keywords:
            if not any(function.takes(name) for function in functions):
                raise InputError(f"reward_kwargs has {name}, which no reward_fn takes. Mend or remove it.")
        if self.example:
            for function in functions:
                self._check_parameters(function, self.example)
        for name in self.verifiers:
            warm_up(name)
        return LoadedRewards(functions, CodeVerifier(self.code) if self.code else None)

    def _check_parameters(self, function: RewardFunction, example: Example) -> None:
        for name in function.lacks(example):
            if not (name == "environments" and self.has_environments):
                raise InputError(
                    f"reward_fn {function.name} needs {name}, which the data's first row does not have. "
                    f"Its columns: {', '.join(example.columns) or 'none'}. Rename the parameter, or give it a default."
                )


class LoadedRewards:
    """The functions and verifiers of one recipe, ready to score."""

    def __init__(self, functions: list[RewardFunction], code: CodeVerifier | None) -> None:
        self._functions = functions
        self._code = code

    def describe(self) -> list[FunctionInfo]:
        return [FunctionInfo(each.name, each.is_batched, tuple(each.parameters)) for each in self._functions]

    def close(self) -> None:
        if self._code:
            self._code.close()

    def score(self, reward: RewardName, example: Example, answers: list[Answer]) -> list[Outcome]:
        try:
            with ending_forks():
                if isinstance(reward, int):
                    return self._functions[reward](example, answers)
                if isinstance(reward, CodeTask):
                    assert self._code is not None
                    return [self._code.score(reward, example, answer.text) for answer in answers]
                texts = [with_its_opening(answer.text, example.opens_thinking) for answer in answers]
                return [Outcome.of(verify(reward.verifier, text, reward.truth, example.question)) for text in texts]
        except BaseException as error:
            suspect = suspect_of(error)
            detail = short_traceback()
            failed = Outcome(failure=cause_of(suspect), detail=detail, suspect=suspect, retry_after=retry_after(error))
            return [failed] * len(answers)

    def score_in_own_process(
        self, reward: RewardName, example: Example, answers: list[Answer]
    ) -> tuple[list[Outcome], float]:
        """Scores with a bound on a verifier's memory, and also returns the processor time used.

        Both concern the whole process, so a thread of the trainer calls `score` instead.
        """
        started = time.process_time()
        with _bounding_memory() if isinstance(reward, Verification) else contextlib.nullcontext():
            outcomes = self.score(reward, example, answers)
        return outcomes, time.process_time() - started


@contextlib.contextmanager
def _bounding_memory() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    limits = [psutil.Process().memory_info().vms + _VERIFIER_BYTES, *(each for each in before if each >= 0)]
    resource.setrlimit(resource.RLIMIT_AS, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
