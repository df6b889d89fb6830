"""Finds what a setting names: a user's Python object, or a recipe or callback that ships with the package."""

import hashlib
import importlib
import inspect
import os
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from open_rl.errors import InputError, suggest

_PACKAGE = Path(__file__).parent
_UNNAMED = "<given from Python"


def shipped(folder: str) -> Path:
    """Returns the repository's `configs` or `callbacks` folder; an installed package has a copy inside it."""
    installed = _PACKAGE / "shipped" / folder
    return installed if installed.is_dir() else _PACKAGE.parent / folder


def child_environment() -> dict[str, str]:
    """Returns ours, such that a child process finds this package, also from a checkout that is not installed."""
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
    """Returns None for a location that is a module's name."""
    if not location.endswith(".py"):
        return None
    if path := find_file(location, "callbacks", ".py"):
        return path
    raise InputError(f"{setting_name}: there is no file {location}. Paths start from the working folder.")


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    source = SourceFileLoader(path.stem, str(path)).get_data(str(path))  # A reward's worker gets its first version.
    # The content is in the name, so a file edited between two runs of a notebook is read anew.
    name = f"open_rl_user_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # Like a script, it may import its neighbours.
        sys.modules[name] = module
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def reference_to(thing: Any) -> str:
    """Returns how a config file names `thing`: a reference that `load_object` reads, or else a placeholder."""
    module = inspect.getmodule(thing)
    name = getattr(thing, "__qualname__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not thing:
        return f"{_UNNAMED}: {name or type(thing).__name__}>"
    return f"{module.__file__ if module.__name__.startswith('open_rl_user_') else module.__name__}:{name}"


def refuse_placeholder(value: str, setting_name: str) -> None:
    if value.startswith(_UNNAMED):
        raise InputError(f"{setting_name} was {value}, which a file cannot hold. Pass it to fit() again.")
