"""Has two measuring processes take their steps in turn, so that a shared machine's drift hits both alike."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from benchmarks import workloads

_WAITING = "waiting for the next turn"


def wait_for_turn():
    """A measuring process calls this after each step."""
    print(f"\n{_WAITING}", flush=True)
    input()


class _Side:
    """A process that runs only during `take_turn`, and at its end prints a line of JSON."""

    def __init__(self, command, stack):
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = stack.enter_context(subprocess.Popen(command, env=workloads.environment(), text=True, **pipes))
        stack.callback(self._process.kill)
        self.result = None
        self._run_until_it_waits()

    def take_turn(self):
        print(file=self._process.stdin, flush=True)
        self._run_until_it_waits()

    def _run_until_it_waits(self):
        for line in self._process.stdout:
            if line.strip() == _WAITING:
                return
        if self._process.wait():
            self._errors.seek(0)
            sys.exit(self._errors.read())
        self.result = json.loads(line)


def alternate(commands):
    """Returns each command's result. The order of the turns is reversed in each round, which cancels a steady drift."""
    with ExitStack() as stack:
        sides = [_Side(command, stack) for command in commands]
        order = list(sides)
        while order := [side for side in reversed(order) if side.result is None]:
            for side in order:
                side.take_turn()
        return [side.result for side in sides]
