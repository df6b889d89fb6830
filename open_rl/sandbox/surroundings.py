"""Gives the solution what a test changes around it, as if they shared a process.

That is patches of library functions (`builtins.input`, `time.time`), `sys.stdin`, the environment, the working folder
and the seed of `random`. The other way go warnings and log records.
"""

import ast
import contextlib
import importlib
import os
import pkgutil
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

from open_rl.sandbox.classes import SOLUTION_MODULE, TEST_MODULES
from open_rl.sandbox.reading import TestProgram

_MISSING = object()
_NOT_PASSED_ON = ("sys.stdout", "sys.stderr", "os.environ")  # Each of these has a way of its own.
_seed = random.seed


def seed_randomness() -> None:
    """Seeds `random` and `numpy.random`. Together with PYTHONHASHSEED, this makes a verdict repeat."""
    _seed(0)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(0)


class TestSurroundings:
    """The test's side. It watches only what the test's text names, so an ordinary test pays nothing."""

    def __init__(self, program: TestProgram, ask: Callable[..., Any]) -> None:
        self._source = program.source
        self._ask = ask
        self._is_passing_on = False
        self._places = _patched_places(program)
        self._originals = {name: getattr(*place, _MISSING) for name, place in self._places.items()}
        self._passed_on = dict(self._originals)
        self._watches_process = any(word in self._source for word in ("environ", "setenv", "chdir"))
        self._process = _state_of_process() if self._watches_process else None
        vars(random)["seed"] = self._seed_both
        if "warn" in self._source.lower():
            ask("pass on warnings", _warn)
        if "caplog" in self._source or "Logs" in self._source:
            ask("pass on logs", _log)

    def pass_on_changes(self) -> None:
        if self._is_passing_on:
            return
        self._is_passing_on = True
        try:
            for name, place in self._places.items():
                value = getattr(*place, _MISSING)
                if value is not self._passed_on[name]:
                    self._passed_on[name] = value
                    if value is self._originals[name]:
                        self._ask("unpatch", name)
                    else:
                        self._ask("patch", name, value)
            if self._watches_process and (state := _state_of_process()) != self._process:
                self._process = state
                self._ask("move", *state)
        finally:
            self._is_passing_on = False

    def _seed_both(self, *arguments: Any, **keywords: Any) -> None:
        _seed(*arguments, **keywords)
        self._ask("seed", random.getstate())


class SolutionSurroundings:
    """The solution's side."""

    def __init__(self) -> None:
        self._originals: dict[str, Any] = {}
        self.services: dict[str, Callable[..., Any]] = {
            "patch": self._patch,
            "unpatch": self._unpatch,
            "move": _move,
            "seed": random.setstate,
            "pass on warnings": self._pass_on_warnings,
            "pass on logs": self._pass_on_logs,
        }

    def restore(self) -> None:
        for name in list(self._originals):
            self._unpatch(name)

    def _patch(self, name: str, value: Any) -> None:
        owner, attribute = _place_of(name)
        self._originals.setdefault(name, getattr(owner, attribute))
        setattr(owner, attribute, value)

    def _unpatch(self, name: str) -> None:
        setattr(*_place_of(name), self._originals.pop(name))

    def _pass_on_warnings(self, warn: Callable[..., None]) -> None:
        warnings.simplefilter("always")
        self._patch("warnings.showwarning", lambda message, category, *_: warn(str(message), category))

    def _pass_on_logs(self, log: Callable[..., None]) -> None:
        """Sends every log record to the test, whose own loggers' levels then decide."""
        self._patch("logging.Logger.isEnabledFor", lambda *_: True)
        self._patch("logging.Logger.handle", lambda _, record: log(record.name, record.levelno, record.getMessage()))


def _patched_places(program: TestProgram) -> dict[str, tuple[Any, str]]:
    """Finds `patch("time.time")`, `patch.object(time, "time")`, `setattr(time, "time", f)` and `sys.stdin = f`."""
    if not any(word in program.source for word in ("patch", "setattr", "sys.", "builtins")):
        return {}
    names = []
    for node in program.nodes:
        match node:
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if "patch" in ast.unparse(node.func):
                names.append(name)
            case ast.Call(args=[ast.Name() | ast.Attribute() as owner, ast.Constant(value=str(name)), *_]):
                names.append(f"{ast.unparse(owner)}.{name}")
            case ast.Attribute(ctx=ast.Store()):
                names.append(ast.unparse(node))
    places = {}
    for name in names:
        package = name.partition(".")[0]
        is_library = package in sys.stdlib_module_names or package in sys.modules
        if is_library and package not in (SOLUTION_MODULE, *TEST_MODULES) and name not in _NOT_PASSED_ON:
            with contextlib.suppress(ImportError, AttributeError, ValueError):  # It only looked like a patch.
                places[name] = _place_of(name)
    return places


def _place_of(name: str) -> tuple[Any, str]:
    owner, _, attribute = name.rpartition(".")
    return pkgutil.resolve_name(owner), attribute


def _state_of_process() -> tuple[str, tuple]:
    # pytest's variable names the test's parameters, which are often the expected values.
    return os.getcwd(), tuple(item for item in os.environ.items() if not item[0].startswith("PYTEST_"))


def _move(folder: str, variables: tuple) -> None:
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)


def _warn(text: str, category: type[Warning]) -> None:
    warnings.warn(str(text), category, stacklevel=1)


def _log(name: str, level: int, text: str) -> None:
    importlib.import_module("logging").getLogger(name).log(level, "%s", text)
