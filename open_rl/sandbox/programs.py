"""What a confined process does with its source text: run it as a script, serve it as a solution, or test one with it.

Each of these returns the process's exit status.
"""

import ast
import atexit
import builtins
import importlib
import json
import linecache
import os
import random
import site
import sys
import threading
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from open_rl.sandbox.collection import calls_of_tests, names_read
from open_rl.sandbox.limits import CHANNEL, PROGRAM, VERDICTS
from open_rl.sandbox.values import Peer

# What open-instruct's judge imports for programs that read their input, in its order, with the built-ins winning again.
_CONTEST_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "builtins", "typing"),
)
_FILE = "program.py"
_RECURSION_LIMIT = 50_000


def _public_names(modules: tuple[str, ...]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for module in map(importlib.import_module, modules):
        public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        names |= {name: getattr(module, name) for name in public}
    return names


site.setquit()
_CONTEST_NAMES = _public_names(_CONTEST_MODULES) | {name: sys.modules[name] for name in _CONTEST_MODULES}
_TRUSTED_NAMES = _public_names(("math", "collections", "itertools", "typing", "builtins"))


def run_script(names: dict[str, Any] | None = None) -> int:
    """Does what `python program.py` would."""
    status = 0
    module = _new_module("__main__", names or {})
    try:
        _execute(_read_source(), module)
    except SystemExit as stop:
        status = _status_of(stop)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != _FILE:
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


def run_contest_script() -> int:
    sys.setrecursionlimit(_RECURSION_LIMIT)
    sys.set_int_max_str_digits(0)
    return run_script(_CONTEST_NAMES)


def serve_solution() -> int:
    """Loads the solution afresh for each test, and answers for its names. It never sees a test."""
    source = _read_source()
    peer = Peer(CHANNEL, is_test=False)

    def load() -> list[Any]:
        peer.forget_all_but(load)
        random.seed(0)
        solution = _new_module("solution", {})  # Not `__main__`, so that a demonstration at its end does not run.
        _execute(source, solution)
        return [[name for name in vars(solution) if not name.startswith("__")], solution]

    peer.offer(load)
    peer.wait([])
    return 1


def run_tests() -> int:
    """Runs a list of test programs. If the solution's process ends, so does this, without a verdict for that test."""
    peer = Peer(CHANNEL, is_test=True)
    load = peer.wait([])
    for source in json.loads(_read_source()):
        random.seed(0)
        try:
            _run_test(source, *load())
            has_passed = True
        except SystemExit as stop:  # The test's own: the solution's cannot cross over.
            has_passed = not stop.code
        except Exception:
            has_passed = False
        os.write(VERDICTS, b"1" if has_passed else b"0")
    return 0


def _run_test(source: str, offered: list[str], handle: Any) -> None:
    """A name that the test does not define itself is the solution's."""
    tree = ast.parse(source)

    def from_solution(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        return [each for each in taken if each in offered] if name == "__all__" else getattr(handle, name)

    free = names_read(tree) - _bound_names(tree)
    modules = _used_as_modules(tree) & free
    taken = _names_to_take(tree, free - modules)
    if taken and taken <= _TRUSTED_NAMES.keys() and taken.isdisjoint(offered):
        raise NameError(taken)  # Otherwise the standard library's `gcd` would pass for a solution that has none.
    names = {name: _TRUSTED_NAMES[name] for name in free & _TRUSTED_NAMES.keys()}
    names |= {name: importlib.import_module(name) for name in modules}
    names |= {name: getattr(handle, name) for name in taken if name in offered}
    _new_module("solution", {"__getattr__": from_solution})
    test = _new_module("__main__", names)
    _execute(source + calls_of_tests(tree), test)
    unittest = sys.modules.get("unittest")
    if unittest and unittest.defaultTestLoader.loadTestsFromModule(test).countTestCases():
        unittest.main()


def _names_to_take(tree: ast.Module, free: set[str]) -> set[str]:
    """A solution must not replace the test's `abs` or `isclose`. Only if nothing else is tested is such a name its."""
    if (own := free - _TRUSTED_NAMES.keys()) or any(map(_imports_the_solution, ast.walk(tree))):
        return own
    from_modules = free - vars(builtins).keys()
    # In `isclose(dist(a, b), 3)` it is the call that ends first.
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and names_read(node.func) & from_modules]
    if calls:
        return names_read(min(calls, key=lambda call: (call.end_lineno, call.end_col_offset)).func) & from_modules
    return from_modules or free


def _imports_the_solution(node: ast.AST) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == "solution" and node.names[0].name != "*"
    return isinstance(node, ast.Import) and any(alias.name == "solution" for alias in node.names)


def _bound_names(tree: ast.Module) -> set[str]:
    names: set[Any] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            names.add(node.name)
    return names | {"__name__"}


def _used_as_modules(tree: ast.Module) -> set[str]:
    """A test may count on the solution's `import math`. It gets the real module."""
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {owner.id for owner in owners if isinstance(owner, ast.Name)} & sys.stdlib_module_names


def _read_source() -> str:
    with open(PROGRAM, "rb") as file:
        source = file.read().decode(errors="replace")
    random.seed(0)  # With PYTHONHASHSEED, this makes a verdict repeat.
    sys.argv[:] = [_FILE]
    return source


def _new_module(name: str, names: dict[str, Any]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(names)
    return module


def _execute(source: str, module: ModuleType) -> None:
    linecache.cache[_FILE] = len(source), None, source.splitlines(keepends=True), _FILE
    exec(compile(source, _FILE, "exec", dont_inherit=True), vars(module))


def _status_of(stop: SystemExit) -> int:
    if isinstance(stop.code, int | None):
        return int(bool(stop.code))
    print(stop.code, file=sys.stderr)
    return 1


ROLES: dict[str, Callable[[], int]] = {
    "script": run_script,
    "contest script": run_contest_script,
    "solution": serve_solution,
    "tests": run_tests,
}
