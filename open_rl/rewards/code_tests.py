"""Reads a row's tests for the verifiers `code` and `code_stdio`, in each form that published data has them."""

import ast
import base64
import io
import json
import pickle
import zlib
from typing import Any, NamedTuple

from open_rl.sandbox.collection import calls_of_tests

CODE = "code"
STDIO = "code_stdio"
_LARGEST_UNPACKED = 2**28


class InputOutput(NamedTuple):
    """A test of a program that reads its input and prints its answer."""

    input: str
    output: str


class CallTest(str):
    """A test program made from a row with `fn_name`. Solutions to those count on the usual imports."""


Test = str | InputOutput
"""Text is a test program."""


def read_tests(truth: Any) -> list[Test]:
    """Raises ValueError for what holds none."""
    content = _unpacked(truth)
    if isinstance(content, list) and len(content) == 1 and isinstance(inner := _unpacked(content[0]), list | dict):
        content = inner if isinstance(content[0], str) else content  # A list of ground truths, beside one verifier.
    if isinstance(content, dict) and "inputs" in content:
        content = _from_columns(content)
    tests = [_read_test(test) for test in (content if isinstance(content, list) else [content])]
    if not tests:
        raise ValueError("it has no tests. Give a list of test programs, or of {input, output}")
    return tests


def check_tests(truth: Any) -> None:
    """A test that cannot even be parsed would fail every answer, without a word."""
    for test in read_tests(truth):
        if isinstance(test, str):
            try:
                tree = ast.parse(test)
            except (SyntaxError, RecursionError, MemoryError) as error:
                raise ValueError(f"its test {test!r:.60} is no Python ({error}). Mend it") from None
            if all(map(_does_nothing, tree.body)) and not calls_of_tests(tree):
                raise ValueError(f"its test {test!r:.60} checks nothing. Write it as an assert, or call its function")


def _does_nothing(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr):
        return not isinstance(statement.value, ast.Call)
    return isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.Import | ast.ImportFrom)


def _read_test(test: Any) -> Test:
    if isinstance(test, str):
        return test
    if isinstance(test, dict) and test.get("input") is not None and test.get("output") is not None:
        return InputOutput(_as_lines(test["input"]), _as_lines(test["output"]))
    raise ValueError(f"a test must be a program or {{input, output}}, but one is {test!r:.80}")


def _as_lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _from_columns(columns: dict[str, Any]) -> list[Any]:
    """verl's form, which is that of APPS. With `fn_name` an input holds the arguments of a function."""
    inputs = columns["inputs"]
    outputs = columns.get("outputs")
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise ValueError("its inputs and outputs must be lists of the same length")
    if not (name := columns.get("fn_name")):
        return [{"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]
    if not str(name).isidentifier():
        raise ValueError(f"its fn_name, {name!r:.80}, is no name")
    return [_call_test(name, given, wanted) for given, wanted in zip(inputs, outputs, strict=True)]


def _call_test(name: str, given: Any, wanted: Any) -> str:
    if isinstance(given, str):  # Then each line is an argument, and the output is JSON too.
        given = [json.loads(line) for line in given.splitlines()]
        wanted = json.loads(wanted) if isinstance(wanted, str) else wanted
    # APPS often wraps the one expected value in a list. JSON makes lists of the solution's tuples.
    accepted = [wanted, *(wanted if isinstance(wanted, list) and len(wanted) == 1 else [])]
    return CallTest(
        "import json, solution\n"
        f"function = getattr(solution, {name!r}, None) or solution.Solution().{name}\n"
        f"result = function(*json.loads({json.dumps(given)!r}))\n"
        f"assert json.loads(json.dumps(result)) in json.loads({json.dumps(accepted)!r})\n"
    )


def _unpacked(value: Any) -> Any:
    """Reads JSON, and open-instruct's compressed pickle of it. Any other text is a test program."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.lstrip().startswith(("[", "{")) else _from_pickle(value)
    except (json.JSONDecodeError, RecursionError):
        return value


class _PlainUnpickler(pickle.Unpickler):
    """Without classes and functions, a pickle can run nothing."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only plain data is loaded")


def _from_pickle(text: str) -> Any:
    unpacker = zlib.decompressobj()
    try:
        packed = unpacker.decompress(base64.b64decode(text, validate=True), _LARGEST_UNPACKED)
    except (ValueError, zlib.error):
        return text
    try:
        if not unpacker.eof:
            raise pickle.UnpicklingError(f"it is cut short, or over {_LARGEST_UNPACKED // 2**20} MiB")
        content = _PlainUnpickler(io.BytesIO(packed)).load()
        return json.loads(content) if isinstance(content, str) else content
    except Exception as error:  # A bad pickle can raise nearly anything.
        raise ValueError(f"its compressed tests cannot be read: {error}. Store them as JSON") from None
