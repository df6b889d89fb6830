"""A scoring process. It builds its rewards once, and scores in its main thread until it is killed."""

import ctypes
import pickle
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from open_rl.data.columns import Example
from open_rl.errors import InputError
from open_rl.rewards.functions import RewardFunction
from open_rl.rewards.outcome import Outcome
from open_rl.rewards.verifiers import VERIFIERS, warm_up

_PR_SET_PDEATHSIG = 1


class Rewards:
    def __init__(self, functions: list[Any], verifiers: list[str], example: Example | None) -> None:
        self.functions = [RewardFunction(function) for function in functions]
        for function in self.functions:
            if example and (missing := function.lacks(example)):
                raise InputError(
                    f"reward_fn {function.name} needs {missing[0]}, which the data's first row does not have. "
                    f"Its columns: {', '.join(example.columns) or 'none'}. Rename the parameter, or give it a default."
                )
        for name in verifiers:
            warm_up(name)

    def describe(self) -> list[tuple[str, bool]]:
        return [(function.name, function.is_batched) for function in self.functions]

    def score(
        self, reward: int | tuple[str, str], example: Example, texts: list[str], tokens: list[list[int]]
    ) -> list[Outcome]:
        """`reward` is a function's number, or a verifier's name with its ground truth."""
        try:
            if isinstance(reward, int):
                return [Outcome.of(result) for result in self.functions[reward](example, texts, tokens)]
            return [Outcome.of(VERIFIERS[reward[0]](text, reward[1])) for text in texts]
        except BaseException:
            return [Outcome(failure="exception", detail=traceback.format_exc(limit=-4).strip())] * len(texts)


def main(connection: Connection) -> None:
    if sys.platform == "linux":  # A reward that is stuck would never see its connection close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # A signal to the whole job is the trainer's to act on.
    sys.path[:], packed = connection.recv()
    try:
        rewards = Rewards(*pickle.loads(packed))
    except Exception as error:
        connection.send(error if type(error) is InputError else InputError(f"Building the reward failed: {error!r}"))
        return
    connection.send(rewards.describe())
    while True:
        task, started = connection.recv(), time.process_time()
        outcomes = rewards.score(*task)
        sys.stdout.flush()
        connection.send((outcomes, time.process_time() - started))


if __name__ == "__main__":
    try:
        main(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit(0)
