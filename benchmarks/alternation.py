"""Has two measuring processes take their steps in turn, so that a shared machine's drift hits both alike."""

import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

from benchmarks import workloads

_WAITING = "waiting for the next turn"


def wait_for_turn():
    """A measuring process calls this after each step."""
    print(f"\n{_WAITING}", flush=True)
    input()


class _Side:
    """A process that runs only during `take_turn`, and at its end prints a line of JSON."""

    def __init__(self, process, errors):
        self._process = process
        self._errors = errors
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


@contextmanager
def _started(command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, env=workloads.environment(), stderr=errors, **pipes) as process,
    ):
        try:
            yield _Side(process, errors)
        finally:
            process.kill()


def alternate(commands):
    """Returns each command's result. The order of the turns is reversed in each round, which cancels a steady drift."""
    with ExitStack() as stack:
        sides = [stack.enter_context(_started(command)) for command in commands]
        order = list(sides)
        while order := [side for side in reversed(order) if side.result is None]:
            for side in order:
                side.take_turn()
        return [side.result for side in sides]
