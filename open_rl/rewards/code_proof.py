"""Proves that a row's tests can tell a right program from a wrong one, by running them. This is the worker's part."""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from open_rl.data.cells import column_key, structured
from open_rl.data.code_columns import is_python, parsed
from open_rl.data.columns import Example
from open_rl.rewards.code_extraction import program_in
from open_rl.rewards.code_tests import InputOutput, Test, names_tested
from open_rl.sandbox.remote_tests import NEEDS_PYTEST

Passes = Callable[[str, list[Test]], Iterator[bool]]
"""Runs a program, and yields whether it passes each test. Tests that are not asked for may not be run."""

_SOLUTION_COLUMNS = ("reference_solution", "canonical_solution", "solution", "solutions")
# These hold a solution only in the layout that has the other column: MBPP's, and LeetCodeDataset's.
_SOLUTION_COLUMNS_BESIDE = {"code": "test_list", "completion": "entry_point"}
_MOST_SOLUTIONS = 5  # APPS and TACO have hundreds for a row, of which some are wrong or for another judge.
_PYTESTS_OWN_FIXTURE = re.compile(r"cap\w+|tmp\w+|monkeypatch|request|recwarn|pytestconfig|record_\w+|subtests")
_ANYTHING = """
class Anything:
    def __init__(self, *arguments, **keywords): pass
    def __call__(self, *arguments, **keywords): return self
    def __getattr__(self, name): return self
    def __eq__(self, other): return True
"""


def solution_cells(example: Example) -> list[Any]:
    cells = {column_key(name): cell for name, cell in example.columns.items()}
    keys = list(_SOLUTION_COLUMNS)
    keys += [key for key, other in _SOLUTION_COLUMNS_BESIDE.items() if other in cells]
    return [cells[key] for key in keys if key in cells]


def reference_solutions(example: Example, tests: list[Test]) -> list[str]:
    """Returns the row's first few solutions. One that is no Python 3, such as prose or C++, is left out."""
    programs = []
    for cell in map(structured, solution_cells(example)):
        for text in cell if isinstance(cell, list) else [cell]:
            if isinstance(text, str) and text.strip():
                program = program_in(text, lambda: names_tested(tests), example.starter_code)
                if is_python(program):
                    programs.append(program)
            if len(programs) == _MOST_SOLUTIONS:
                return programs
    return programs


def always_equal(tests: list[Test]) -> str:
    """Returns a program in which all that the tests call gives an object that claims to equal everything."""
    return _ANYTHING + "".join(f"{name} = Anything()\n" for name in sorted(names_tested(tests)))


def find_fault(example: Example, tests: list[Test], passes: Passes, is_on_a_server: bool) -> str | None:
    """Returns why the row cannot be used, or None."""
    programs: list[Test] = [test for test in tests if isinstance(test, str)]
    for test in programs:
        if fault := _fault_in_the_text(str(test), is_on_a_server):
            return f"its test {test!r:.60} {fault}"
    if all(isinstance(test, InputOutput) and not test.output.strip() for test in tests):
        return "an empty program passes its tests, since none expects any output. Mend them"

    # The other forms of test are run by code of our own, which needs no proof.
    if programs:
        imports = _imports_of_packages(programs)
        for line, has_passed in zip(imports, passes("", [f"{line}\nassert True" for line in imports]), strict=True):
            if not has_passed:
                return f"its tests cannot run, since `{line}` fails. Add the package to code_packages, or mend them"
        for test, has_passed in zip(programs, passes(example.starter_code, programs), strict=True):
            if has_passed:
                return f"an empty program passes its test {test!r:.60}. Make it call the solution and check the result"
        # On a server, such an object passes any test.
        if not is_on_a_server and all(passes(always_equal(programs), programs)):
            return "a program that returns just anything passes its tests. Make them check a result"

    solutions = reference_solutions(example, tests)
    if solutions and not any(all(passes(solution, tests)) for solution in solutions):
        which = "its reference solution fails" if len(solutions) == 1 else f"{len(solutions)} of its solutions fail"
        return f"{which} its tests. Mend either; or it may need code_packages, or a higher code_max_execution_time"
    return None


def _fault_in_the_text(test: str, is_on_a_server: bool) -> str | None:
    """Returns why no program could pass this test, or None. Running it cannot tell that from a hard test."""
    from open_rl.sandbox.reading import TestProgram  # It changes the built-in `exit`, so only a worker imports it.

    if not is_python(test):
        return "is no Python. Mend it"
    program = TestProgram(test)
    if not (program.needs_pytest or program.checks_something):
        return "checks nothing. Write it as an assert, or call its function"
    if is_on_a_server and NEEDS_PYTEST.search(test):
        return "uses pytest's fixtures or parametrize, which need the local sandbox. Remove code_api_url"
    functions = [node for node in program.tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    may_have_fixtures = "fixture" in test or "parametrize" in test or "pytest_generate_tests" in test
    if program.needs_pytest and not may_have_fixtures:
        for node in functions:
            required = node.args.args[: len(node.args.args) - len(node.args.defaults)]
            unknown = [each.arg for each in required if not _PYTESTS_OWN_FIXTURE.fullmatch(each.arg)]
            if unknown and not node.decorator_list and node.name in program.defined_tests - program.already_run:
                return f"cannot run, since nothing gives {node.name} its argument {unknown[0]}. Call it, or mend it"
    return None


def _imports_of_packages(programs: list[Test]) -> list[str]:
    """Returns the tests' imports from beyond the standard library. A test whose import fails, fails every program."""
    modules = set()
    for program in programs:
        for statement in (parsed(str(program)) or ast.Module([], [])).body:
            if isinstance(statement, ast.Import):
                modules |= {alias.name for alias in statement.names}
            elif isinstance(statement, ast.ImportFrom):
                modules.add("." * statement.level + (statement.module or ""))
    known = {"solution", *sys.stdlib_module_names}
    return [f"import {module}" for module in sorted(modules) if module.partition(".")[0] not in known]
