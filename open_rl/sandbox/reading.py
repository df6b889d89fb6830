"""What a test program's text says: which names are the solution's, and whether pytest has to run it."""

import ast
import builtins
import functools
import importlib
import site
import sys
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, TypeGuard

FILE = "program.py"
_PACKAGES = {"np": "numpy", "numpy": "numpy", "sympy": "sympy", "pytest": "pytest"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_RUNNERS_MAIN = ("unittest.main", "pytest.main")


def public_names(modules: tuple[str, ...]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for module in map(importlib.import_module, modules):
        public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        names |= {name: getattr(module, name) for name in public}
    return names


site.setquit()  # A bare interpreter lacks `exit` and `quit`.
TRUSTED_NAMES = public_names(("math", "collections", "itertools", "typing", "builtins"))
"""A solution must not replace the test's `abs` or `isclose`."""


class TestProgram:
    """One test's source text."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.tree = ast.parse(source)
        self.nodes = list(ast.walk(self.tree))
        self._read = {node.id for node in self.nodes if type(node) is ast.Name and type(node.ctx) is ast.Load}
        self._bound = _bound_names(self.nodes)
        self.free_names = self._read - self._bound
        """The names that it reads and does not define."""

    # Its names

    @functools.cached_property
    def modules(self) -> dict[str, str]:
        """The modules that it uses without importing them, by name. It may count on the solution's `import math`."""
        owners = (node.value for node in self.nodes if isinstance(node, ast.Attribute))
        names = {owner.id for owner in owners if isinstance(owner, ast.Name)} & self.free_names
        return {name: _PACKAGES.get(name, name) for name in names & {*sys.stdlib_module_names, *_PACKAGES}}

    @functools.cached_property
    def names_to_take(self) -> set[str]:
        """The names that it takes from the solution.

        A trusted name is among them only if the test, or one of its checks, has no other to try.
        """
        free = self.free_names - self.modules.keys()
        own = free - TRUSTED_NAMES.keys()
        imported = self._imported_from_solution()
        if not own and not imported:
            return _name_under_test(self.tree, free) or free
        trusted = (free - own) | self.modules.keys()
        if trusted <= vars(builtins).keys():
            return own
        # In `assert gcd(4, 6) == 2` beside a test of `lcm`, the standard library's would pass for the solution's.
        for part in self.nodes:
            if _is_a_check(part) and names_read(part) - _bound_names(ast.walk(part)) <= trusted:
                own |= _name_under_test(part, free)
        return own

    @functools.cached_property
    def record_names(self) -> set[str]:
        """Its classes whose instances may be copied. See `classes.is_record`."""
        names = set()
        for node in self.tree.body:
            if isinstance(node, ast.ClassDef) and {ast.unparse(base) for base in node.bases} <= {"object"}:
                methods = [each.name for each in node.body if isinstance(each, _FUNCTIONS)]
                if all(name.startswith("__") and name != "__hash__" for name in methods):
                    names.add(node.name)
        return names

    def _imported_from_solution(self) -> bool:
        for node in self.nodes:
            if isinstance(node, ast.ImportFrom) and node.module == "solution" and node.names[0].name != "*":
                return True
            if isinstance(node, ast.Import) and any(alias.name == "solution" for alias in node.names):
                return True
        return False

    # How it is run

    @functools.cached_property
    def defined_tests(self) -> set[str]:
        """Its functions and classes that pytest would collect."""
        names = set()
        for node in _outside_of_definitions(self.tree):
            if isinstance(node, _FUNCTIONS) and node.name.startswith("test"):
                names.add(node.name)
            elif isinstance(node, ast.ClassDef):
                has_tests = any(isinstance(each, _FUNCTIONS) and each.name.startswith("test") for each in node.body)
                is_named_so = node.name.startswith("Test")
                inherits_tests = is_named_so and node.bases and "def test" in self.source
                is_a_case = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
                if is_a_case or inherits_tests or (has_tests and (is_named_so or node.bases)):
                    names.add(node.name)
        return names

    @functools.cached_property
    def needs_pytest(self) -> bool:
        """Whether it defines tests that it does not call itself."""
        return bool(self.defined_tests - self._called_in(self.tree.body))

    @functools.cached_property
    def already_run(self) -> set[str]:
        """The tests that it calls itself while pytest imports it, or that other tests call as helpers."""
        return self.defined_tests & self._called_in([node for node in self.tree.body if not _is_main_guard(node)])

    @functools.cached_property
    def checks_something(self) -> bool:
        """Whether running it as a program does more than define things."""
        for node in _outside_of_definitions(self.tree):
            match node:
                case ast.Assert() | ast.Raise() | ast.With():
                    return True
                case ast.Expr(value=ast.Call(func=called)) if ast.unparse(called) not in _RUNNERS_MAIN:
                    return True
                case ast.Call(func=ast.Name(id=name)) if name in self._bound:
                    return True
        return False

    def _called_in(self, statements: list[ast.stmt]) -> set[str]:
        """Returns the tests that those statements run themselves, or that pytest could not run."""
        if not self.defined_tests:
            return set()
        called = set()
        for statement in statements:
            # A call within `try` or a loop is not counted, since a home-made runner may only print its failures.
            for each in statement.body if _is_main_guard(statement) else [statement]:
                match each:
                    case ast.Expr(value=ast.Call(func=ast.Name(id=name))):
                        called.add(name)
        calls = [node.func for node in ast.walk(ast.Module(statements, [])) if isinstance(node, ast.Call)]
        called_anywhere = {function.id for function in calls if isinstance(function, ast.Name)}
        for node in _outside_of_definitions(self.tree):
            if isinstance(node, ast.ClassDef):
                needs_arguments = any(isinstance(each, _FUNCTIONS) and each.name == "__init__" for each in node.body)
            elif isinstance(node, _FUNCTIONS):
                needs_arguments = bool(node.args.args) and not node.decorator_list
            else:
                continue
            if needs_arguments and node.name in called_anywhere:
                called.add(node.name)
        return called

    # What the solution's `with` may do

    def may_be_swallowed(self, error: BaseException, traceback: TracebackType | None) -> bool:
        """Returns whether the error is one that the test has provoked, with no check of its block left undone."""
        if isinstance(error, AssertionError) or not isinstance(error, Exception):
            return False
        while traceback:
            if traceback.tb_frame.f_code.co_filename == FILE and traceback.tb_lineno not in self._provoking_lines:
                return False
            traceback = traceback.tb_next
        return True

    @functools.cached_property
    def _provoking_lines(self) -> set[int]:
        """The lines of `raise` statements, and those of `with` blocks that come after their last check."""
        provoking: set[int] = set()
        checked: set[int] = set()
        for node in self.nodes:
            if isinstance(node, ast.With | ast.AsyncWith):
                checks = [each for each in node.body if "assert" in ast.unparse(each)]
                end_of_checks = (checks[-1].end_lineno or 0) if checks else 0
                for line in range(node.lineno, (node.end_lineno or 0) + 1):
                    if line > end_of_checks:
                        provoking.add(line)
                    else:
                        checked.add(line)
        raising = {node.lineno for node in self.nodes if isinstance(node, ast.Raise)}
        return (provoking - checked) | raising


def _name_under_test(tree: ast.AST, free: set[str]) -> set[str]:
    """Returns the library's name that is tried. In `isclose(dist(a, b), 3)` it is the call that ends first."""
    from_modules = free - vars(builtins).keys()
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and names_read(node.func) & from_modules]
    if calls:
        return names_read(min(calls, key=lambda call: (call.end_lineno, call.end_col_offset)).func) & from_modules
    return from_modules & names_read(tree)


def _is_main_guard(node: ast.AST) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and "__name__" in names_read(node.test)


def _is_a_check(node: ast.AST) -> bool:
    """Returns whether it is a comparison, an assert, or a test function that gets nothing from elsewhere."""
    if isinstance(node, _FUNCTIONS):
        has_imports = any(isinstance(each, ast.Import | ast.ImportFrom) for each in ast.walk(node))
        return node.name.startswith("test") and not node.args.args and not has_imports
    return isinstance(node, ast.Assert | ast.Compare)


def _outside_of_definitions(tree: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes that run when the module does, and its functions and classes without their insides."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            waiting += ast.iter_child_nodes(node)


def _bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[Any] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.ExceptHandler)):
            names.add(node.name)
    return names | {"__name__", "__file__"}


def names_read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
