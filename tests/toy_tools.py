"""Tools, environments and agents for tests. Runs name them by path, so this imports little."""

import asyncio
import os
import random
import re
import subprocess
import threading
import time
from pathlib import Path


def multiply(a: int, b: int) -> int:
    """
    Multiplies two integers.

    Args:
        a: The first integer.
        b: The second integer.

    Returns:
        The product of the two integers.
    """
    return a * b


async def echo(text: str, times: int = 1) -> str:
    """Repeats text.

    Args:
        text: What to repeat.
        times: How often.
    """
    await asyncio.sleep(0)
    return text * times


def dawdle(text: str) -> str:
    """Answers after a delay that differs from run to run, with a number that does not.

    Args:
        text: Anything.
    """
    time.sleep(random.SystemRandom().random() * 0.03)
    return f"{text} is {random.randrange(100)}"


def misbehave(how: str) -> str:
    """Fails.

    Args:
        how: In which way.
    """
    if how == "exit":
        os._exit(3)
    if how == "sleep":
        time.sleep(1000)
    if how == "spin":
        re.match(r"(a+)+$", "a" * 60 + "b")  # It holds the interpreter's lock.
    if how.startswith("wait for "):
        while not Path(how.removeprefix("wait for ")).exists():
            time.sleep(0.01)
        return "waited"
    raise KeyError(how)


def paying(amount: float) -> tuple:
    """Gives a reward, as verl's tools do.

    Args:
        amount: The reward.
    """
    return "paid", amount, {}


class Increment:
    """As TRL's documentation writes an environment."""

    def reset(self, **kwargs) -> str | None:
        self.counter = 0
        self.lock = threading.Lock()
        return f" Reach {kwargs['target']}."

    def increment(self, step: int) -> int:
        """
        Increment the internal counter.

        Args:
            step: Value to add to the counter.

        Returns:
            The updated counter value.
        """
        self.counter += step
        return self.counter


class ScoredIncrement(Increment):
    async def get_reward(self):
        return self.counter / 10


def counter_reward(environments, completions, **kwargs):
    assert all(messages[0]["role"] == "assistant" for messages in completions)
    return [environment.counter for environment in environments]


class Riddle:
    """A text environment with a random start, of one to three turns."""

    def reset(self, **row):
        self.turns = random.randint(1, 3)
        return f" Riddle {random.randrange(1000)}."

    async def step(self, text):
        await asyncio.sleep(random.SystemRandom().random() * 0.01)
        self.turns -= 1
        return f"{self.turns} left", len(text) % 5 / 4, self.turns == 0


class Seeded:
    def reset(self, seed=None, **row):
        return str(seed if "own_way" not in row else random.SystemRandom().random())

    def step(self, text):
        return "", 0, True


class Logged:
    """Notes in the row's folder when it is opened and closed, and does what the model's text says."""

    folder = None

    def reset(self, folder):
        self.folder = Path(folder)
        self.name = f"{os.getpid()} {subprocess.Popen(['sleep', '1000']).pid}"
        (self.folder / f"opened {self.name}").touch()
        return "", {}

    def step(self, text):
        if text == "exit":
            (self.folder / f"died {self.name}").touch()
        if text not in ("go on", "end"):
            misbehave(text if text in ("exit", "raise") else "sleep")
        return "and?", 0.25, False, text == "end", {}

    def close(self):
        if self.folder:
            (self.folder / f"closed {self.name}").touch()


ONE = {"riddle": Riddle}
SEVERAL = {"riddle": Riddle, "count": ScoredIncrement}
