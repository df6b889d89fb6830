"""Keeps the user's files as a run first read them, so that an edit cannot change a run that is under way.

Workers that are forked after the import have the modules already. This is for what they import later, such as inside
a function, and for workers that must load the code for themselves.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from open_rl.errors import InputError
from open_rl.files.code import library_folders, with_imported_files

_snapshot: dict[str, bytes] = {}
"""What this process imports in place of the files, by their real paths."""


def take_snapshot() -> dict[str, bytes]:
    """Reads the user's files that this process has imported, and those that their `import` statements name."""
    libraries = library_folders()
    not_the_users = tuple(f"{folder}{os.sep}" for folder in (*libraries, Path(__file__).parents[1]))
    not_the_users += _installed_elsewhere(libraries)
    files: set[Path] = set()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(not_the_users):
            continue
        path = Path(file)
        if path not in files and path.is_file():
            files.add(path)
            depth = name.count(".")  # Of the file below the folder that it was imported from.
            if path.name == "__init__.py":
                depth += 1
            with contextlib.suppress(InputError, IndexError):  # A broken file may be one that is never imported.
                files.update(with_imported_files(path, root=path.parents[depth]))
    return {os.path.realpath(path): path.read_bytes() for path in files}


def _installed_elsewhere(usual_folders: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the path prefixes of packages that pip has installed outside the usual folders, as with --target."""
    starts = set()
    for folder in set(sys.path) - set(usual_folders):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            for line in record.read_text(errors="replace").splitlines():
                top, slash, _ = line.partition(",")[0].partition("/")
                if top:
                    starts.add(os.path.join(os.path.abspath(folder), top) + (os.sep if slash else ""))
    return tuple(starts)


def import_from_snapshot(files: dict[str, bytes]) -> None:
    """From now on, this process and its forks import these versions."""
    _snapshot.update(files)
    if _snapshot and _SnapshotFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _SnapshotFinder)


def read_source(path: Path | str) -> bytes:
    """Returns a file's content, from the snapshot if it is in it."""
    held = _snapshot.get(os.path.realpath(path))
    return Path(path).read_bytes() if held is None else held


class _SnapshotFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.origin is None or os.path.realpath(spec.origin) not in _snapshot:
            return None
        spec.loader = _SnapshotLoader(name, spec.origin)
        return spec


class _SnapshotLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Ignores cached bytecode, which may be of the edited file."""
        return compile(read_source(self.path), self.path, "exec", dont_inherit=True)
