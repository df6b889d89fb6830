"""Finds the tests whose answers a prompt gives away.

A prompt shows a test if it has the test's input, and right after that its answer. Prompts spell these in many ways:
`f([1, 2]) == 3`, `[1,2] --> 3`, `Input: v = [1,2] Output: 3`. So both sides are first reduced to plain words.
"""

import ast
import json
import re
from collections.abc import Iterator

from open_rl.data.code_columns import parsed
from open_rl.rewards.code_tests import Call, InputOutput, Test

_WORD = re.compile(r"""-?\d+(?:\.\d+)?|\w+|[^\w\s"'`,\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}]""")
_NUMBERED_LABEL = re.compile(r"((?:sample|example) (?:in|out)put) *#?\d+|((?:in|out)put) *#?\d+(?= *:)")
_ARGUMENT_NAME = re.compile(r"\b(?!output|result|answer)[a-z_]\w*(?:\[\])* *=(?![=>])")
_SPELLINGS = {"[": "(", "{": "(", "]": ")", "}": ")", "null": "none"}
# What stands between an example's input and its answer. It has no other number, and is no bound such as `1 <= n <= 9`.
_LEADS_TO_ANSWER = re.compile(r"(?=.*(output|return|result|answer|should|expect|[=>#→➞⇒⟶])| \))[^\d<≤]*")
_LONGEST_GAP = 80


def shown_tests(tests: list[Test], prompt: str) -> list[bool]:
    words = _words(_NUMBERED_LABEL.sub(r"\1\2", prompt.lower()))
    return [_is_shown(test, words) for test in tests]


def _is_shown(test: Test, prompt: str) -> bool:
    if isinstance(test, InputOutput):
        return _has_example(prompt, test.input, test.output)
    if isinstance(test, Call):
        given = json.dumps(test.arguments, ensure_ascii=False)[1:-1]
        answers = (json.dumps(each, ensure_ascii=False) for each in test.accepted)
        return any(_has_example(prompt, given, answer, test.name) for answer in answers)
    if _contains(prompt, test):
        return True
    # A program passes or fails as a whole, so one hidden check in it is enough.
    tree = parsed(test)
    checks = list(_checks(tree)) if tree else []
    return bool(checks) and all(_shows_check(prompt, check) for check in checks)


def _checks(tree: ast.Module) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        match node:
            case ast.Assert(test=condition):
                yield condition
            case ast.Call(func=ast.Attribute(attr="assertEqual"), args=[found, wanted, *_]):
                yield ast.Compare(found, [ast.Eq()], [wanted])
            case ast.Call(func=ast.Attribute(attr=name)) if name.startswith(("assert", "raises")):
                yield node


def _shows_check(prompt: str, check: ast.expr) -> bool:
    has_values = any(isinstance(node, ast.Constant) for node in ast.walk(check))
    if has_values and _contains(prompt, f"assert {ast.unparse(check)}"):
        return True
    match check:
        case ast.Compare(left=ast.Call() as call, ops=[ast.Eq() | ast.Is()], comparators=[wanted]):
            answer = _as_shown(wanted)
        case ast.Call(func=ast.Name(id="_is_close" | "is_same_list" | "is_same_tree"), args=[ast.Call() as call, want]):
            answer = _as_shown(want)
        case ast.UnaryOp(op=ast.Not(), operand=ast.Call() as call):
            answer = "False"
        case ast.Call() as call:
            answer = "True"
        case _:
            return False
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return has_values and _has_example(prompt, ", ".join(map(_as_shown, arguments)), answer, ast.unparse(call.func))


def _as_shown(value: ast.expr) -> str:
    """Returns a value as a prompt would write it: `list_node([1, 2])` as `[1, 2]`."""
    return ast.unparse(value.args[0] if isinstance(value, ast.Call) and len(value.args) == 1 else value)


def _contains(prompt: str, text: str) -> bool:
    return len(text) <= 2 * len(prompt) and _words(text) in prompt


def _has_example(prompt: str, given: str, answer: str, function: str | None = None) -> bool:
    """Whether the prompt has this input, closely followed by this answer."""
    if len(given) + len(answer) > 2 * len(prompt):  # Most hidden tests are long, and this saves reading them.
        return False
    given, answer = _words(given), _words(answer)
    if not given.strip():
        given = _words(function or "input")
    for start in _occurrences(given, prompt):
        if function is None and prompt[:start][-1:].isdigit():  # It is only the end of a script's input.
            continue
        end = start + len(given) - 1
        following = prompt[end : end + _LONGEST_GAP + len(answer)]
        if any(_LEADS_TO_ANSWER.fullmatch(following[:place]) for place in _occurrences(answer, following)):
            return True
    return False


def _occurrences(part: str, text: str) -> Iterator[int]:
    place = text.find(part)
    while place >= 0:
        yield place
        place = text.find(part, place + 1)


def _words(text: str) -> str:
    """Returns the words and marks with one space around each, without quotes, commas and the names of arguments."""
    words = [""]
    for word in _WORD.findall(_ARGUMENT_NAME.sub(" ", text.lower())):
        is_decimal = "." in word and len(word) > 1
        words.append(word.rstrip("0").rstrip(".") if is_decimal else _SPELLINGS.get(word, word))
    return " ".join([*words, ""])
