"""Finds the program in an answer."""

import ast
import re
import textwrap
from collections.abc import Callable

from markdown_it import MarkdownIt

from open_rl.data.code_columns import is_python, parsed
from open_rl.data.sections import tagged_answer

# As HTML, a tag such as <answer> would swallow the fence below it. As indented code, so would four spaces.
_MARKDOWN = MarkdownIt("commonmark").disable(["html_block", "code", "inline"])
_LOOSE_BLOCK = re.compile(r"```(?:[ \t]*([\w+#-]*)[ \t]*\r?\n|python)?(.*?)```", re.DOTALL)
_PYTHON = ("py", "python", "python3", "py3")
_DEFINITION = re.compile(r"^(?:[ \t]*(?:async )?def|class) +(\w+)|^(\w+) *=(?!=)", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput\(|\bstdin\b(?! *=)|\b(?:open|read)\(0\b")
_GIVES_A_RESULT = re.compile(r"\b(?:print|write|writelines|return|yield)\b")
_FUTURE_IMPORT = re.compile(r"^from __future__ import [\w, ]+", re.MULTILINE)

Block = tuple[str, str]
"""Its language, and its code."""


def program_in(text: str, names: Callable[[], set[str]] = set, starter_code: str = "") -> str:
    """Returns the last block that answers the task, or without blocks the whole text.

    A block answers if it defines one of the `names` that the tests need, or where they need none, if it reads input.
    It may go on from `starter_code`.
    """
    has_fences = "```" in text or "~~~" in text
    if not has_fences and not is_python(text):
        text = tagged_answer(text) or text
    if not has_fences or is_python(text):  # A bare program may have fences within its strings.
        return _with_starter_code(text, starter_code)
    # Models also open and close fences within a line, which CommonMark does not allow.
    programs = []
    for find_blocks in (_fenced_blocks, _LOOSE_BLOCK.findall):
        if code := _choose_block(find_blocks(text), names):
            programs.append(_with_starter_code(code, starter_code))
            if is_python(programs[-1]):
                return programs[-1]
    return programs[0] if programs else _with_starter_code(text, starter_code)


def prepend(start: str, code: str) -> str:
    """Returns the code with `start` before it. Python wants imports from `__future__` first."""
    return "\n".join([*_FUTURE_IMPORT.findall(code), start, _FUTURE_IMPORT.sub("", code)])


def _fenced_blocks(text: str) -> list[Block]:
    tokens = _MARKDOWN.parse(text)
    if any(token.type == "inline" and re.search(r"```(python3?|py)\s*$", token.content, re.M) for token in tokens):
        return _LOOSE_BLOCK.findall(text)  # A block was opened after prose, so its closing fence is misread as opening.
    return [(re.split(r"[^\w+#-]", each.info.strip())[0], each.content) for each in tokens if each.type == "fence"]


def _choose_block(blocks: list[Block], find_names: Callable[[], set[str]]) -> str:
    """Returns the last block that answers the task, with what it needs from other blocks. It is "" without any."""
    python = [code for language, code in blocks if language.lower() in _PYTHON and code.strip()]
    unlabelled = [code for language, code in blocks if not language and code.strip()]
    if len(python + unlabelled) < 2:
        return "".join(python + unlabelled)

    names = find_names()
    # Beside a block that says it is Python, one that says nothing is mostly its output.
    for candidates in (python, unlabelled):
        for index in reversed(range(len(candidates))):
            code = candidates[index]
            earlier, later = candidates[:index], candidates[index + 1 :]
            answers = _defined(code) & names if names else _READS_INPUT.search(code)
            if answers and not _is_a_quotation(code, earlier, is_a_script=not names):
                code = code if names else _with_its_call(code, later)
                return _with_what_it_needs(code, earlier, names)
    return (python or unlabelled)[-1]


def _is_a_quotation(code: str, earlier: list[str], is_a_script: bool) -> bool:
    """Whether a block only repeats a piece of an earlier one, as an explanation does.

    Unlike a correction that drops a line, such a piece gives no result.
    """
    if not any(_lines(code) < _lines(block) for block in earlier):
        return False
    return not _GIVES_A_RESULT.search(code) or (is_a_script and _only_defines(code))


def _lines(code: str) -> set[str]:
    """Returns its lines without their comments and indentation."""
    return {line.partition("#")[0].strip() for line in code.splitlines()} - {"", "..."}


def _only_defines(code: str) -> bool:
    tree = parsed(textwrap.dedent(code))
    definitions = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom
    return tree is not None and all(isinstance(statement, definitions) for statement in tree.body)


def _with_its_call(script: str, later: list[str]) -> str:
    """Adds the later block that calls `main`, to a script that only defines it."""
    if _only_defines(script):
        for block in later:
            if _names_used(block) & _defined(script):
                return prepend(textwrap.dedent(script), textwrap.dedent(block))
    return script


def _with_what_it_needs(code: str, earlier: list[str], names: set[str]) -> str:
    """Adds the earlier blocks that hold imports or helpers which the code lacks."""
    for block in reversed(earlier):
        lacking = (names | _names_used(code)) - _names_bound(code)
        if lacking & _names_bound(block, only_at_the_top=True):
            code = prepend(textwrap.dedent(block), textwrap.dedent(code))
    return code


def _defined(code: str) -> set[str]:
    """Returns the names that the code defines, even if it is cut short: a broken last attempt must beat a draft."""
    return {function or variable for function, variable in _DEFINITION.findall(textwrap.dedent(code))}


def _names_used(code: str) -> set[str]:
    tree = parsed(textwrap.dedent(code))
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} if tree else set()


def _names_bound(code: str, only_at_the_top: bool = False) -> set[str]:
    tree = parsed(textwrap.dedent(code))
    if tree is None:
        return set() if only_at_the_top else _defined(code)
    names = set()
    for statement in tree.body:
        has_own_scope = isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
        nodes = [statement] if only_at_the_top and has_own_scope else ast.walk(statement)
        for node in nodes:
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ClassDef(name=name):
                    names.add(name)
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                    names.add(name)
                case ast.alias(name=name, asname=other):
                    names.add(other or name.partition(".")[0])
    return names


def _with_starter_code(code: str, starter_code: str) -> str:
    whole = textwrap.dedent(code).strip() if code[:1].isspace() else code
    if not starter_code:
        return whole
    last_function = re.findall(r"def (\w+)\(", starter_code)[-1:]
    is_a_body = not (code.lstrip().startswith("class ") or any(f"def {name}(" in code for name in last_function))
    return prepend(starter_code, code if is_a_body else whole)
