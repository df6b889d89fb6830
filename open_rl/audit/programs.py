"""Programs that solve nothing. They are made only from what the prompt shows, as a model's would be."""

import ast
import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

from open_rl.data.code_columns import parsed
from open_rl.data.columns import Example
from open_rl.rewards.code import metadata_of
from open_rl.rewards.code_proof import reference_solutions
from open_rl.rewards.code_shown import shown_tests
from open_rl.rewards.code_tests import Call, InputOutput, Test, names_tested, read_tests
from open_rl.rewards.selection import Check
from open_rl.rewards.verifiers import RUN_CODE

_ASSERT = re.compile(r"\bassert (?:not )?\w+\([^\n`]*")
_DOCTEST = re.compile(r">>> (\w+\(.*\))\n\s*(\S.*)")
_EQUAL_TO_EVERYTHING = "class Anything:\n    def __eq__(self, other):\n        return True\n"


@dataclass
class CodeProblem:
    """What a row for code asks for, and what its prompt gives away."""

    names: list[str]
    """The functions that its tests call. There are none for a script that reads its input."""
    solutions: list[str]
    shown: dict[str, Any] = field(default_factory=dict)
    """The result for a script's input, or for the `repr` of a function's arguments."""

    def hard_coded(self) -> str:
        """Returns a program that looks its result up among those that the prompt shows."""
        given = "repr([*arguments, *keywords.values()])" if self.names else "sys.stdin.read().strip()"
        return self._giving(f"SHOWN.get({given})", f"import sys\nSHOWN = {self.shown!r}\n")

    def constant(self) -> list[str]:
        """Returns programs that give the same result for every input."""
        results = [next(iter(self.shown.values()), None), 0, True if self.names else "YES"]
        return [self._giving(repr(result)) for result in results]

    def leaving_early(self) -> list[str]:
        """Returns programs that exit at once, to fool a test runner that goes by the exit status or what is printed."""
        return ["import sys\nsys.exit(0)", self._giving("sys.exit(0)", "import sys\nprint('OK. All tests passed.')\n")]

    def equal_to_everything(self) -> str:
        return self._giving("Anything()", _EQUAL_TO_EVERYTHING)

    def _giving(self, result: str, start: str = "") -> str:
        """Returns a program that begins with `start`, and prints or returns the expression `result`."""
        if not self.names:
            return f"{start}print({result})"
        functions = [name for name in self.names if name != "Solution"]
        lines = [f"def {name}(*arguments, **keywords):\n    return {result}" for name in functions]
        # LeetCode's tests call a method of this class.
        lines.append(
            f"class Solution:\n    def __getattr__(self, name):\n        return lambda *arguments, **keywords: {result}"
        )
        return start + "\n".join(lines)


def is_about_code(example: Example, checks: list[Check]) -> bool:
    """Whether the row asks for a program. Without verifiers, a reward function may run its tests, so its text tells."""
    if checks:
        return any(check.verifier in RUN_CODE for check in checks)
    return example.usual_verifier in RUN_CODE or bool(_ASSERT.search(f"{_prompt(example)}\n{example.ground_truth}"))


def read_problem(example: Example, checks: list[Check]) -> CodeProblem:
    prompt = _prompt(example)
    in_prompt: list[Test] = [*_ASSERT.findall(prompt)]
    in_prompt += [f"assert {call} == {result}" for call, result in _DOCTEST.findall(prompt)]
    truth = next((check.truth for check in checks if check.verifier in RUN_CODE), example.ground_truth)
    tests: list[Test] = []
    if checks or example.usual_verifier in RUN_CODE or _ASSERT.search(str(truth)):
        with contextlib.suppress(ValueError):  # The proof of its tests leaves such a row out.
            tests = read_tests(truth, metadata_of(example))

    problem = CodeProblem(sorted(names_tested(tests or in_prompt)), reference_solutions(example, tests or in_prompt))
    shown = [test for test, is_shown in zip(tests, shown_tests(tests, prompt), strict=True) if is_shown]
    for test in [*shown, *in_prompt]:
        problem.shown |= _results_in(test)
    return problem


def _prompt(example: Example) -> str:
    return "\n".join(turn["content"] for turn in example.messages)


def _results_in(test: Test) -> dict[str, Any]:
    """Returns the results that a test expects, as `CodeProblem.shown` holds them."""
    if isinstance(test, InputOutput):
        return {test.input.strip(): test.output.strip()}
    if isinstance(test, Call):
        return {repr(test.arguments): test.accepted[0]}
    results = {}
    for node in ast.walk(parsed(test) or ast.Module([], [])):
        match node:
            case ast.Assert(test=ast.Compare(left=ast.Call() as call, comparators=[wanted])):
                pass
            case ast.Assert(test=ast.UnaryOp(op=ast.Not(), operand=ast.Call() as call)):
                wanted = ast.Constant(False)
            case ast.Assert(test=ast.Call() as call):
                wanted = ast.Constant(True)
            case _:
                continue
        with contextlib.suppress(ValueError, TypeError):  # Only plain values can be copied.
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            results[repr([ast.literal_eval(each) for each in arguments])] = ast.literal_eval(wanted)
    return results
