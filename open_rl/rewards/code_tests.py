"""Reads a row's tests for the verifiers `code` and `code_stdio`, in each form that published data has them."""

import ast
import base64
import builtins
import io
import json
import pickle
import re
import zlib
from typing import Any, NamedTuple

from open_rl.data.cells import structured
from open_rl.data.close_values import IS_CLOSE
from open_rl.data.code_columns import parsed

CODE = "code"
STDIO = "code_stdio"
_LARGEST_UNPACKED = 2**28
_KINDS_OF_CALL = ("functional", "function_call")


class InputOutput(NamedTuple):
    """A test of a program that reads its input and prints its answer."""

    input: str
    output: str


class Call(NamedTuple):
    """A test of a function, or of a method of the class `Solution`."""

    name: str
    arguments: list[Any]
    accepted: list[Any]
    """Any of these results is right."""
    has_number_keys: bool = False
    """Whether the first argument is a dict whose keys JSON has made into text. APPS's judge takes them so."""

    @property
    def source(self) -> str:
        """The same as a test program. JSON can spell infinity, and Python's literals cannot."""
        return (
            f"import json, solution\n{IS_CLOSE}\n"
            f"is_method = hasattr(getattr(solution, 'Solution', None), {self.name!r})\n"
            f"function = getattr(solution.Solution() if is_method else solution, {self.name!r})\n"
            f"arguments = json.loads({json.dumps(self.arguments)!r})\n"
            f"if {self.has_number_keys}: arguments[0] = {{int(key): value for key, value in arguments[0].items()}}\n"
            "result = function(*arguments)\n"
            f"assert any(_is_close(result, each) for each in json.loads({json.dumps(self.accepted)!r}))\n"
        )


Test = str | InputOutput | Call
"""Text is a test program."""


def read_tests(truth: Any, metadata: Any = None) -> list[Test]:
    """Returns the tests in a ground truth, or raises ValueError. In `metadata`, LiveCodeBench names the function."""
    content = _unpacked(truth)
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], str):
        inner = _unpacked(content[0])
        if isinstance(inner, list | dict):  # It was a list of ground truths, beside one verifier.
            content = inner
    if isinstance(content, dict) and "parts" in content:
        content = [test for part in content["parts"] for test in _as_list(_unpacked(part))]
    if isinstance(content, dict):  # verl and rllm keep test programs under these names.
        content = content.get("assert_case") or content.get("functional") or content
    if isinstance(content, dict) and "inputs" in content:
        tests = _from_columns(content)
    else:
        tests = [_read_test(test, metadata) for test in _as_list(content)]
    if not tests:
        raise ValueError("it has no tests. Give a list of test programs, or of {input, output}")
    return tests


def names_tested(tests: list[Test]) -> set[str]:
    """Returns the names that the tests expect a solution to define."""
    names = set()
    for test in tests:
        if isinstance(test, Call):
            names.add(test.name)
        elif isinstance(test, str) and (tree := parsed(test)):
            names |= _names_from_outside(tree)
    return names


def _names_from_outside(tree: ast.Module) -> set[str]:
    read, bound, imported = set(), set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                read.add(name)
            case ast.Name(id=name) | ast.arg(arg=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                bound.add(name)
            case ast.AsyncFunctionDef(name=name):
                bound.add(name)
            case ast.alias(name=name, asname=other):
                bound.add(other or name.partition(".")[0])
            case ast.ImportFrom(module="solution", names=aliases):
                imported |= {alias.name for alias in aliases} - {"*"}
            case ast.Attribute(value=ast.Name(id="solution"), attr=name):
                imported.add(name)
    free = read - bound - {"__name__"}
    names = (free - vars(builtins).keys()) | imported
    return names or free  # A task may ask for a function with a built-in's name, such as `sum`.


def _as_list(content: Any) -> list[Any]:
    if content is None:
        return []
    return content if isinstance(content, list) else [content]


def _read_test(test: Any, metadata: Any) -> Test:
    if isinstance(test, str):
        return test
    if not isinstance(test, dict) or test.get("input") is None or test.get("output") is None:
        raise ValueError(f"a test must be a program or {{input, output}}, but one is {test!r:.80}")
    name = test.get("fn_name") or _function_name(test.get("metadata"))
    if name or (test.get("testtype") or test.get("type")) in _KINDS_OF_CALL:
        name = name or _function_name(metadata)
        return _call(name, test["input"], test["output"], may_be_wrapped=_is_wrapped(test["output"]))
    return InputOutput(_as_lines(test["input"]), _as_lines(test["output"]))


def _function_name(metadata: Any) -> Any:
    metadata = structured(metadata)
    return metadata.get("func_name") if isinstance(metadata, dict) else None


def _as_lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _from_columns(columns: dict[str, Any]) -> list[Test]:
    """Reads verl's form, which is that of APPS. With `fn_name` an input holds the arguments of a function."""
    inputs = columns["inputs"]
    outputs = columns.get("outputs")
    if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
        raise ValueError("its inputs and outputs must be lists of the same length")
    pairs = zip(inputs, outputs, strict=True)
    if name := columns.get("fn_name"):
        may_be_wrapped = all(map(_is_wrapped, outputs))
        return [_call(name, given, wanted, may_be_wrapped) for given, wanted in pairs]
    return [_read_test({"input": "" if given is None else given, "output": wanted}, None) for given, wanted in pairs]


def _is_wrapped(wanted: Any) -> bool:
    """Whether an expected value is in a list of its own, as APPS often has them."""
    return isinstance(wanted, list) and len(wanted) == 1


def _call(name: Any, given: Any, wanted: Any, may_be_wrapped: bool) -> Call:
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"its tests call a function, but fn_name or metadata.func_name is {name!r:.80}. Name it")
    first = given[0] if isinstance(given, list) and given else None
    has_number_keys = isinstance(first, dict) and all(re.fullmatch(r"0|-?[1-9][0-9]*", str(key)) for key in first)
    if isinstance(given, str):  # Then each line is an argument, and the output is JSON too.
        try:
            given = [json.loads(line) for line in given.split("\n") if line.strip()]
            wanted = json.loads(wanted) if isinstance(wanted, str) else wanted
        except json.JSONDecodeError as error:
            raise ValueError(f"its test has {error.doc!r:.60}, where it needs a value in JSON. Mend it") from None
    if not isinstance(given, list):
        raise ValueError(f"a test's input must list the function's arguments, but is {given!r:.80}")
    return Call(name, given, [wanted, wanted[0]] if may_be_wrapped else [wanted], has_number_keys)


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
