"""Runs one test program against the solution in the other process."""

import importlib
import json
import linecache
import sys
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from open_rl.sandbox.channel import TestPeer
from open_rl.sandbox.classes import PYTEST_MODULE, SOLUTION_MODULE, TEST_MODULES
from open_rl.sandbox.handles import is_handle
from open_rl.sandbox.reading import FILE, TRUSTED_NAMES, TestProgram
from open_rl.sandbox.surroundings import TestSurroundings, seed_randomness


def passes(source: str, peer: TestPeer) -> bool:
    try:
        return _run(TestProgram(source), peer)
    except BaseException:  # pytest's `fail` and `skip` are no Exception.
        return False


def execute(source: str, module: ModuleType) -> None:
    """Runs the source in the module, as the file `FILE`, whose lines tracebacks and `inspect` can then show."""
    linecache.cache[FILE] = len(source), None, source.splitlines(keepends=True), FILE
    exec(compile(source, FILE, "exec", dont_inherit=True), vars(module))


def _run(program: TestProgram, peer: TestPeer) -> bool:
    seed_randomness()
    peer.begin(program)
    offered, solution = peer.ask("load", tuple(program.record_names))
    sys.modules[SOLUTION_MODULE] = _solution_module(solution, sorted(program.names_to_take & set(offered)))
    peer.before_request = TestSurroundings(program, peer.ask).pass_on_changes

    # As under pytest, a file's `if __name__ == "__main__"` is then left out.
    module = ModuleType(PYTEST_MODULE if program.needs_pytest else "__main__")
    sys.modules.update(dict.fromkeys(TEST_MODULES, module))
    vars(module).update(_given_names(program, offered, solution), __file__=FILE)
    _disable_runners_main()
    _let_json_write_handles()
    try:
        execute(program.source, module)
    except SystemExit as stop:
        if stop.code or "_is_the_solutions" in vars(stop):
            return False
    if not program.needs_pytest and not _has_made_tests(module, program):
        return program.checks_something

    # A test that the solution has wrapped or made would not be collected, and so could not fail.
    if any(is_handle(vars(module).get(name)) for name in program.defined_tests):
        return False
    from open_rl.sandbox.pytest_run import passes_under_pytest

    return passes_under_pytest(module, program, lambda: peer.errors)


def _has_made_tests(module: ModuleType, program: TestProgram) -> bool:
    """Returns whether it has tests that its text does not show, such as those that a loop has made."""
    if "pytest" not in sys.modules:
        return False
    for name, value in vars(module).items():
        if name not in program.defined_tests and not is_handle(value):
            is_a_case = isinstance(value, type) and issubclass(value, sys.modules["unittest"].TestCase)
            is_a_function = isinstance(value, FunctionType) and name.startswith("test")
            if (is_a_case or is_a_function) and value.__module__ == module.__name__:
                return True
    return False


def _given_names(program: TestProgram, offered: list[str], solution: Any) -> dict[str, Any]:
    """Returns the values of the names that the test uses without defining them: a library's, or the solution's."""
    taken = program.names_to_take
    if taken and taken <= TRUSTED_NAMES.keys() and taken.isdisjoint(offered):
        raise NameError(taken)  # Otherwise the standard library's `gcd` would pass for a solution that has none.
    names = {name: TRUSTED_NAMES[name] for name in program.free_names & TRUSTED_NAMES.keys()}
    names |= {name: importlib.import_module(module) for name, module in program.modules.items()}
    return names | {name: getattr(solution, name) for name in taken if name in offered}


def _solution_module(solution: Any, starred: list[str]) -> ModuleType:
    """Returns what `import solution` gives. Setting a name in it, as a patch does, sets the solution's own."""

    class Solution(ModuleType):
        __all__ = starred

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(solution, name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(solution, name, value)

        def __delattr__(self, name: str) -> None:
            delattr(solution, name)

    return Solution(SOLUTION_MODULE)


def _let_json_write_handles() -> None:
    """Lets `json` write a handle of the solution's own kind of list or dict, which its C code would refuse."""
    refuse = json.JSONEncoder.default

    def default(encoder: json.JSONEncoder, value: Any) -> Any:
        if is_handle(value) and isinstance(value, dict):
            return dict(value.items())
        if is_handle(value) and isinstance(value, list):
            return list(value)
        return refuse(encoder, value)

    json.JSONEncoder.default = default  # type: ignore[assignment, method-assign]


def _disable_runners_main() -> None:
    """Makes `pytest.main` and `unittest.main` do nothing: they would look on the disk, or pass on finding no test."""
    if pytest := sys.modules.get("pytest"):
        unittest = importlib.import_module("unittest")
        vars(pytest)["main"] = lambda *_, **__: 0
        vars(unittest)["main"] = lambda *_, **__: SimpleNamespace(result=unittest.TestResult())
