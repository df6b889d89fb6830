"""Has all of a run's workers read the same version of the user's code, though its files are edited meanwhile."""

import os
import sysconfig
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]


def freeze_sources(known: dict[str, bytes]) -> Callable[[], dict[str, bytes]]:
    """Has this worker import the `known` versions.

    Returns a function that gives the other files that were read since its last call.
    """
    get_code = SourceFileLoader.get_code
    get_data = SourceFileLoader.get_data
    new: dict[str, bytes] = {}

    def get_first_data(loader: SourceFileLoader, path: str) -> bytes:
        if not path.endswith(".py") or _is_installed(path):
            return get_data(loader, path)
        path = os.path.realpath(path)
        if path not in known:
            known[path] = new[path] = get_data(loader, path)
        return known[path]

    def get_first_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        """Cached bytecode may be of the edited file."""
        if _is_installed(loader.path):
            return get_code(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)

    def take_new() -> dict[str, bytes]:
        taken = dict(new)
        new.clear()
        return taken

    SourceFileLoader.get_data = get_first_data  # type: ignore[method-assign, assignment]
    SourceFileLoader.get_code = get_first_code  # type: ignore[method-assign, assignment]
    return take_new


def _is_installed(path: str) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in _INSTALLED)
