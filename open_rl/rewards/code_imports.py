"""Gives a program the imports that judges and data sets take for granted, alike for every form of test.

It gets only those that it uses. With all of them, an empty program would have a `gcd` and an `add` to pass tests with.
"""

import ast
import builtins
import functools
import importlib
import symtable
import warnings
from typing import Any

from open_rl.data.code_columns import parsed
from open_rl.rewards.code_extraction import prepend

# LiveCodeBench and open-instruct import every name of these modules. Where two have the same name, the later wins.
_ALL_NAMES_FROM = (
    *("typing", "string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json"),
)
_MODULES = (*_ALL_NAMES_FROM, "fractions", "time")
_FROM_PACKAGES = {
    "np": "import numpy as np",
    **{name: f"from sortedcontainers import {name}" for name in ("SortedDict", "SortedList", "SortedSet")},
}
# A server's Python may be too old to limit digits.
_LIFT_LIMITS = (
    "__import__('sys').setrecursionlimit(50000); getattr(__import__('sys'), 'set_int_max_str_digits', int)(0)"
)


def with_usual_imports(program: str) -> str:
    program = _as_a_module(program)
    try:
        with warnings.catch_warnings(action="ignore"):
            table = symtable.symtable(program, "program.py", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return program
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    lines = []
    for name in sorted(_globals_read(table)):
        if name in _MODULES and (name not in _module_by_name() or _is_used_as_module(name, program)):
            lines.append(f"import {name}")
        elif name in _module_by_name():  # Also if it is assigned, as in `stdin = stdin.read()`.
            lines.append(f"from {_module_by_name()[name]} import {name}")
        elif name in _FROM_PACKAGES and name not in own:
            lines.append(_FROM_PACKAGES[name])
    return prepend("\n".join([*lines, _LIFT_LIMITS]), program)


def _as_a_module(program: str) -> str:
    """Wraps a script in a function if it has a top-level `return` or `nonlocal`, as APPS and LiveCodeBench allow."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(program, "program.py", "exec", dont_inherit=True)
    except SyntaxError as error:
        is_a_body = error.msg == "'return' outside function" or error.msg.startswith("no binding for nonlocal")
        if is_a_body and (tree := parsed(program)):
            imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
            module: Any = ast.parse("def _script(): pass\n_script()")
            module.body[0].body = [node for node in tree.body if node not in imports]
            return "\n".join(map(ast.unparse, [*imports, module]))
    except (ValueError, RecursionError, MemoryError):
        pass
    return program


def _globals_read(table: symtable.SymbolTable) -> set[str]:
    names = set()
    tables = [table]
    for each in tables:  # The list grows as inner scopes are found.
        tables += each.get_children()
        names |= {symbol.get_name() for symbol in each.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return names


def _is_used_as_module(name: str, program: str) -> bool:
    """Whether a name means the module, as in `bisect.insort(...)`, and not its member, as in `datetime.now()`."""
    module = importlib.import_module(name)
    with warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(ast.parse(program))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == name]
    return any(hasattr(module, node.attr) for node in attributes)


@functools.cache
def _module_by_name() -> dict[str, str]:
    """Returns the module of each name. The built-ins stay as they are, such as `pow` and `open`."""
    homes: dict[str, str] = {}
    for module in map(importlib.import_module, _ALL_NAMES_FROM):
        public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        homes |= {name: module.__name__ for name in public if not hasattr(builtins, name)}
    return homes
