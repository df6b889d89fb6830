"""Finds what a setting names: a user's Python object, or a recipe or callback that ships with the package."""

import contextlib
import hashlib
import importlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from open_rl.errors import InputError, suggest
from open_rl.files.code import imported_neighbours, is_installed, is_ours, neighbours_imported_late
from open_rl.files.snapshot import read_source

_PACKAGE = Path(__file__).parents[1]
_UNNAMED = "<given from Python"
_USER_MODULE = "open_rl_user_"

_imported: dict[Path, dict[str, tuple[Path, int]]] = {}
"""By folder, the modules that loading the users' files has imported from it, with their files and times."""
_added_to_path: list[str] = []


class SearchPath(NamedTuple):
    """Where a process looks for modules. A worker takes it over, and can then put its own files' folders first."""

    folders: list[str]
    added: list[str]
    """Those that are there only for the neighbours of a file."""

    @classmethod
    def of_this_process(cls) -> "SearchPath":
        return cls(list(sys.path), list(_added_to_path))

    def adopt(self) -> None:
        sys.path[:] = self.folders
        _added_to_path[:] = self.added


def shipped(folder: str) -> Path:
    """Returns the repository's `configs` or `callbacks` folder; an installed package has a copy inside it."""
    installed = _PACKAGE / "shipped" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def child_environment() -> dict[str, str]:
    """Returns the environment variables with which a child process finds this package, even if not installed."""
    folders = filter(None, [os.environ.get("PYTHONPATH"), str(_PACKAGE.parent)])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}


def find_file(name: str, folder: str, suffix: str) -> Path | None:
    """Returns the file at `name`, or else the shipped one that `x`, `x.suffix` or `folder/x.suffix` names."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    candidate = shipped(folder) / (path.name.removesuffix(suffix) + suffix)
    return candidate if str(path.parent) in (".", folder) and candidate.is_file() else None


def load_object(reference: str, setting_name: str) -> Any:
    """Returns the object that `file.py:name` or `module:name` refers to."""
    refuse_placeholder(reference, setting_name)
    location, _, name = reference.rpartition(":")
    if not location or not name.isidentifier():
        raise InputError(f"{setting_name} must look like file.py:name or module:name, but got {reference!r}.")
    path = find_object_file(location, setting_name)
    try:
        module = _import_file(path) if path else importlib.import_module(location)
    except Exception as error:
        raise InputError(f"{setting_name}: importing {location} failed: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise InputError(f"{setting_name}: {location} defines no {name}.{suggest(name, dir(module))}")
    return getattr(module, name)


def find_object_file(location: str, setting_name: str) -> Path | None:
    """Returns the file that a reference's location names, or None if it names a module."""
    if not location.endswith(".py"):
        return None
    if path := find_file(location, "callbacks", ".py"):
        return path
    raise InputError(f"{setting_name}: there is no file {location}. Paths start from the working folder.")


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    _offer_neighbours(path.parent)
    for neighbour in _unless_broken(imported_neighbours, path):
        _prefer_neighbour(neighbour, path)
    source = read_source(path)
    # The content is in the name, so a file edited between two runs of a notebook is read anew.
    name = f"{_USER_MODULE}{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        known = set(sys.modules)
        sys.modules[name] = module
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            _note_imports(path.parent, sys.modules.keys() - known)
    return sys.modules[name]


def _offer_neighbours(folder: Path) -> None:
    """Lets a file import its neighbours, like a script. In a notebook, it must not get an earlier run's instead."""
    for earlier, modules in _imported.items():
        neighbours = [entry for name, entry in modules.items() if not name.startswith(_USER_MODULE)]
        is_edited = any(not file.exists() or file.stat().st_mtime_ns != time for file, time in neighbours)
        namesakes = (folder / file.relative_to(earlier) for file, _ in neighbours)
        if is_edited or (earlier != folder and any(path.exists() for path in namesakes)):
            for name in modules:
                sys.modules.pop(name, None)
            modules.clear()

    if str(folder) in _added_to_path or str(folder) not in sys.path:
        _added_to_path[:] = dict.fromkeys([str(folder), *_added_to_path])
        sys.path[:] = [entry for entry in sys.path if entry not in _added_to_path] + _added_to_path


def _prefer_neighbour(name: str, path: Path) -> None:
    """Has `import name` give the neighbour of this file, and not a namesake among the user's other files."""
    found = PathFinder.find_spec(name)
    if _is_a_namesake(found.origin if found else None, name, path.parent):
        sys.path.insert(0, str(path.parent))
    held = getattr(sys.modules.get(name), "__file__", None)
    if held and _is_a_namesake(held, name, path.parent):
        its_folder = Path(held).parents[1 if Path(held).name == "__init__.py" else 0]
        if str(its_folder) in _added_to_path:
            for module in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[module]
        elif _source_of(name, its_folder) != _source_of(name, path.parent):
            raise InputError(f"it imports its neighbour {name}, but {held} is imported by that name. Rename one.")


def _is_a_namesake(file: str | None, name: str, folder: Path) -> bool:
    """Whether `file` is another module of the user's than the one of this name in `folder`. A library never is."""
    if not file or is_installed(Path(file)) or is_ours(Path(file)):
        return False
    own = _files_of(name, folder)
    return bool(own) and Path(file).resolve() not in map(Path.resolve, own)


def _files_of(name: str, folder: Path) -> list[Path]:
    """Returns the files of the module or the package of this name in the folder."""
    return [file for file in (folder / f"{name}.py", *sorted((folder / name).rglob("*.py"))) if file.is_file()]


def _source_of(name: str, folder: Path) -> list[bytes]:
    return [read_source(file) for file in _files_of(name, folder)]


def _unless_broken(find: Callable[..., set[str]], *arguments: Any) -> list[str]:
    with contextlib.suppress(InputError):  # A broken file says so when it is imported, which may be never.
        return sorted(find(*arguments))
    return []


def refuse_clashing_neighbours(code: Iterable[Any]) -> None:
    """Refuses two of the user's files that have different neighbours of one name, if one imports it in a function.

    `code` is what settings give for one process. Each file is sure to get its own neighbour only while it loads.
    """
    objects = set()
    for reference in code:
        location, _, object_name = reference.rpartition(":") if isinstance(reference, str) else ("", "", "")
        if location.endswith(".py") and (file := find_file(location, "callbacks", ".py")):
            objects.add((file.resolve(), object_name))
    for (path, object_name), (other, _) in itertools.permutations(sorted(objects), 2):
        if path.parent == other.parent:
            continue
        for name in _unless_broken(neighbours_imported_late, path, object_name):
            theirs = _source_of(name, other.parent)
            if theirs and theirs != _source_of(name, path.parent):
                raise InputError(
                    f"{path} imports its neighbour {name} inside a function. It runs in one process with {other}, "
                    f"which has another {name} beside it, and might get that one. "
                    "Move the import to the top of the file, or rename one of the two."
                )


def _note_imports(folder: Path, names: set[str]) -> None:
    """Notes which of the newly imported modules come from `folder`, so that a later run can import them anew."""
    for name in names:
        file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
        top = name.partition(".")[0]
        is_a_neighbour = top != _PACKAGE.name and (file == folder / f"{top}.py" or file.is_relative_to(folder / top))
        if is_a_neighbour or (name.startswith(_USER_MODULE) and file.parent == folder):
            _imported.setdefault(folder, {})[name] = file, file.stat().st_mtime_ns


def reference_to(thing: Any) -> str:
    """Returns how a config file names `thing`: a reference that `load_object` reads, or else a placeholder."""
    module = inspect.getmodule(thing)
    name = getattr(thing, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return f"{_UNNAMED}: {name or type(thing).__name__}>"
    return f"{module.__file__ if module.__name__.startswith(_USER_MODULE) else module.__name__}:{name}"


def is_placeholder(value: str) -> bool:
    return _UNNAMED in value


def refuse_placeholder(value: str, setting_name: str) -> None:
    if is_placeholder(value):
        raise InputError(f"{setting_name} was {value}, which a file cannot hold. Pass it to fit() again.")
