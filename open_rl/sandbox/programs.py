"""What a confined process does with its source text: run it as a script, serve it as a solution, or test one with it.

Each of these returns the process's exit status.
"""

import atexit
import importlib
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import ModuleType

from open_rl.sandbox.channel import SolutionPeer, TestPeer
from open_rl.sandbox.classes import SOLUTION_MODULE
from open_rl.sandbox.limits import PROGRAM, VERDICTS
from open_rl.sandbox.reading import FILE
from open_rl.sandbox.surroundings import SolutionSurroundings, seed_randomness
from open_rl.sandbox.testing import execute, passes

# The zygote imports this module, so a program that uses these does not pay for importing them.
_USUAL_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "typing"),
)
for _name in _USUAL_MODULES:
    importlib.import_module(_name)


def run_script() -> int:
    """Does what `python program.py` would."""
    status = 0
    module = _new_module("__main__")
    try:
        execute(_read_source(), module)
    except SystemExit as stop:
        status = _status_of(stop)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        status = 1
    vars(threading)["_shutdown"]()  # Waits for the program's threads.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        if stream and not stream.closed:
            stream.flush()
    vars(module).clear()  # Files that it left open write what they still hold.
    return status


def serve_solution() -> int:
    """Loads the solution afresh for each test, and answers for its names. It never sees a test."""
    source = _read_source()
    surroundings = SolutionSurroundings()

    def load(record_names: tuple[str, ...]) -> tuple[tuple[str, ...], ModuleType]:
        peer.codec.record_names = set(record_names)
        surroundings.restore()
        seed_randomness()
        solution = _new_module(SOLUTION_MODULE)  # Not `__main__`, so that a demonstration at its end does not run.
        execute(source, solution)
        return tuple(name for name in vars(solution) if not name.startswith("__")), solution

    peer = SolutionPeer({"load": load, **surroundings.services})
    peer.serve()
    return 1


def run_tests() -> int:
    """Runs a list of test programs. If the solution's process ends, so does this, without a verdict for that test."""
    peer = TestPeer()
    for source in json.loads(_read_source()):
        os.write(VERDICTS, b"1" if passes(source, peer) else b"0")
    return 0


def _read_source() -> str:
    with open(PROGRAM, "rb") as file:
        source = file.read().decode(errors="replace")
    seed_randomness()
    sys.argv[:] = [FILE]
    return source


def _new_module(name: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    return module


def _status_of(stop: SystemExit) -> int:
    if isinstance(stop.code, int | None):
        return 1 if stop.code else 0
    print(stop.code, file=sys.stderr)
    return 1


ROLES: dict[str, Callable[[], int]] = {
    "script": run_script,
    "solution": serve_solution,
    "tests": run_tests,
}
