"""Finds the files that a user's Python file needs."""

import ast
import os
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from open_rl.errors import InputError

_PACKAGE = Path(__file__).resolve().parents[1]


def with_imported_files(path: Path, root: Path | None = None) -> list[Path]:
    """Returns a Python file and all that it imports from `root`, by default its own folder, directly or not."""
    files = [path]
    for file in files:  # The list grows as imports are found.
        files += [each for each in dict.fromkeys(_imported_files(file, root or path.parent)) if each not in files]
    return files


def imported_neighbours(path: Path) -> set[str]:
    """Returns the names of the modules and packages beside a Python file that it imports, directly or not."""
    return _top_names(with_imported_files(path)[1:], path.parent)


def neighbours_imported_late(path: Path, name: str) -> set[str]:
    """Returns those of `imported_neighbours` that may be imported only when the file's object of this name is used."""
    files = []
    for file in with_imported_files(path):
        module = _parse(file)
        for node in ast.walk(_needed_for(name, module) if file == path else module):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                for late in _imported_files(file, path.parent, node):
                    files += with_imported_files(late, path.parent)
    return _top_names(files, path.parent)


def _needed_for(name: str, module: ast.Module) -> ast.Module:
    """Leaves out the functions and classes that nothing on the way names. A decorator may register one."""
    names = {name}
    while True:
        needed = [
            statement
            for statement in module.body
            if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            or statement.name in names
            or statement.decorator_list
        ]
        part = ast.Module(needed, [])
        named = {node.id for node in ast.walk(part) if isinstance(node, ast.Name)}
        if named <= names:
            return part
        names |= named


def _top_names(files: list[Path], folder: Path) -> set[str]:
    return {file.relative_to(folder).parts[0].removesuffix(".py") for file in files if file.is_relative_to(folder)}


def normalised(files: list[Path]) -> list[str]:
    """Returns each file's code without its comments and its layout."""
    return [ast.unparse(_parse(file)) for file in dict.fromkeys(map(Path.resolve, files))]


def is_ours(path: Path) -> bool:
    """Whether a file is of this package, or one of the callbacks that ship with it."""
    return path.resolve().is_relative_to(_PACKAGE) or path.resolve().parent == _PACKAGE.with_name("callbacks")


def library_folders() -> tuple[str, ...]:
    """Returns the folders of the standard library and of installed packages."""
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_installed(path: Path) -> bool:
    return any(map(path.is_relative_to, library_folders()))


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.msg}. Mend it.") from None


def _imported_files(file: Path, root: Path, within: ast.AST | None = None) -> Iterator[Path]:
    """Yields the files under `root` that a file's `import` statements name, or only those `within` one node."""
    for node in ast.walk(within or _parse(file)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)  # The dots before a relative import.
        module = getattr(node, "module", None) or ""
        for alias in node.names:
            parts = [part for part in f"{module}.{alias.name}".split(".") if part]
            if not level and parts[0] == _PACKAGE.name:
                continue  # The user's file may lie in a checkout of ours, whose code is not theirs.
            place = Path(os.path.normpath(file.parent / ("../" * (level - 1)))) if level else root
            for part in parts:
                place /= part
                yield from filter(Path.is_file, (place.with_name(f"{part}.py"), place / "__init__.py"))
