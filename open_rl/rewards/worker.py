"""A scoring process. It builds its rewards once, and scores in its main thread until it is killed."""

import contextlib
import os
import pickle
import resource
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import psutil

from open_rl.data.columns import Example
from open_rl.errors import InputError
from open_rl.processes.signals import handling_stop_signals
from open_rl.rewards.answer import Answer
from open_rl.rewards.code import CodeTask, CodeVerifier
from open_rl.rewards.functions import RewardFunction
from open_rl.rewards.outcome import Outcome
from open_rl.rewards.sections import with_its_opening
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.sources import freeze_sources
from open_rl.rewards.verifiers import verify, warm_up
from open_rl.terminal.output import outlasting_the_terminal

_VERIFIER_BYTES = 2**30  # What a verifier may take for one answer.

RewardName = int | tuple[str, Any] | CodeTask
"""A function's number, a verifier's name with its ground truth, or a program's tests."""


class Rewards:
    """The functions and verifiers that one worker has built."""

    def __init__(
        self,
        functions: list[Any],
        verifiers: list[str],
        example: Example | None,
        keywords: dict[str, Any] | None = None,
        has_environments: bool = False,
        code_settings: RewardSettings | None = None,
    ) -> None:
        with _ending_forks():
            self.functions = [RewardFunction(function, keywords or {}) for function in functions]
        for name in keywords or {}:
            if not any(function.takes(name) for function in self.functions):
                raise InputError(f"reward_kwargs has {name}, which no reward_fn takes. Mend or remove it.")
        for function in self.functions:
            if example and (
                missing := [
                    each for each in function.lacks(example) if not (has_environments and each == "environments")
                ]
            ):
                raise InputError(
                    f"reward_fn {function.name} needs {missing[0]}, which the data's first row does not have. "
                    f"Its columns: {', '.join(example.columns) or 'none'}. Rename the parameter, or give it a default."
                )
        for name in verifiers:
            warm_up(name)
        self._code = CodeVerifier(code_settings) if code_settings else None

    def close(self) -> None:
        if self._code:
            self._code.close()

    def describe(self) -> list[tuple[str, bool]]:
        return [(function.name, function.is_batched) for function in self.functions]

    def score(self, reward: RewardName, example: Example, answers: list[Answer]) -> list[Outcome]:
        try:
            with _ending_forks():
                if isinstance(reward, int):
                    return self.functions[reward](example, answers)
                if isinstance(reward, CodeTask):
                    assert self._code is not None
                    return [self._code.score(reward, example, each.text) for each in answers]
                name, truth = reward
                return [
                    Outcome.of(verify(name, with_its_opening(each.text, example.opens_thinking), truth))
                    for each in answers
                ]
        except BaseException:
            return [Outcome(failure="exception", detail=traceback.format_exc(limit=-4).strip())] * len(answers)


@contextlib.contextmanager
def _ending_forks() -> Iterator[None]:
    """A child that the user's code forks may return from it too. It must not go on to answer in our place."""
    own = os.getpid()
    try:
        yield
    finally:
        if os.getpid() != own:
            os._exit(int(sys.exception() is not None))


@contextlib.contextmanager
def _bounding_memory() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_AS)
    limits = [psutil.Process().memory_info().vms + _VERIFIER_BYTES, *(each for each in before if each >= 0)]
    resource.setrlimit(resource.RLIMIT_AS, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def main(connection: Connection) -> None:
    # Held open by a child of the reward's, the connection would hide a crash of ours.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    sys.path[:], packed, known_sources = connection.recv()
    take_new_sources = freeze_sources(known_sources)
    try:
        rewards = Rewards(*pickle.loads(packed))
    except Exception as error:
        failure = error if type(error) is InputError else InputError(f"Building the reward failed: {error!r}")
        connection.send((failure, {}))
        return
    connection.send((rewards.describe(), take_new_sources()))
    while True:
        task = connection.recv()
        started = time.process_time()
        is_verifier = isinstance(task[0], tuple)
        with _bounding_memory() if is_verifier else contextlib.nullcontext():
            outcomes = rewards.score(*task)
        sys.stdout.flush()
        connection.send(((outcomes, time.process_time() - started), take_new_sources()))


if __name__ == "__main__":
    try:
        # A signal to the whole job is the trainer's to act on.
        with handling_stop_signals(lambda *_: None), outlasting_the_terminal():
            main(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(0)
