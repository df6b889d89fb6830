"""Knows a user's code by its content: its file, with what that imports.

Comments and layout do not count. Neither do installed libraries, or files that the code opens as it runs.
"""

import importlib.util
import re
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from open_rl.files import short_digest
from open_rl.files.code import is_installed, is_ours, normalised, with_imported_files
from open_rl.files.lookup import find_file, reference_to
from open_rl.run.object_fingerprint import PLAIN, describe_object
from open_rl.stored.record import UNSET, Content

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):(\w+)")


def code_content(value: Any, arguments: Any = None) -> Content:
    """Fingerprints the code that a setting names: one thing, or a list or mapping of them, with its `arguments`.

    The fingerprint is FILES, or FILES/OBJECTS where objects are given. An object may differ from its file, and a
    config.yaml can name only the file.
    """
    if not value:
        return UNSET
    if not isinstance(value, Mapping):
        value = dict(enumerate(value if isinstance(value, list) else [value]))
    names = []
    of_files = list(_code_among(arguments))
    of_objects = []
    for key, thing in value.items():
        names.append(thing if isinstance(thing, str) else reference_to(thing))
        of_files += [str(key), *_of_reference(names[-1])]
        if not isinstance(thing, str):
            of_objects += describe_object(thing)
    digests = [short_digest("\0".join(parts)) for parts in (of_files, of_objects) if parts]
    return Content("/".join(digests), ", ".join(names))


def _code_among(arguments: Any) -> Iterator[str]:
    """Describes the objects among arguments, and scripts such as an MCP server's. The rest is compared as settings."""
    if isinstance(arguments, Mapping | list | tuple):
        for item in arguments.values() if isinstance(arguments, Mapping) else arguments:
            yield from _code_among(item)
    elif isinstance(arguments, str):
        for word in re.findall(r"""[^\s"']{1,255}\.py\b""", arguments):
            if Path(word).is_file():
                yield from normalised(with_imported_files(Path(word)))
    elif not isinstance(arguments, PLAIN):
        yield from describe_object(arguments)


def _of_reference(name: str) -> Iterator[str]:
    """Yields the texts by which `file.py:name` or `module:name` is known."""
    if not (match := _REFERENCE.fullmatch(name)):
        yield name  # Something built in, or an object that no file names.
        return
    location, own_name = match.groups()
    path = find_file(location, "callbacks", ".py") if location.endswith(".py") else _module_file(location)
    if path is None or is_ours(path):
        yield f"{Path(location).name}:{own_name}"
        return
    yield own_name
    if is_installed(path) and not location.endswith(".py"):
        yield from normalised([path])
    else:
        # Imports are followed from the folder that holds the file, or the module's top package.
        depth = 0
        if not location.endswith(".py"):
            depth = location.count(".") + (1 if path.name == "__init__.py" else 0)
        yield from normalised(with_imported_files(path, path.resolve().parents[depth]))


def _module_file(module: str) -> Path | None:
    """Finds a module without importing its packages, which may take long or start a GPU."""
    first, *rest = module.split(".")
    try:
        spec = importlib.util.find_spec(first)
    except (ImportError, ValueError):
        return None
    for part in rest:
        spec = spec and PathFinder.find_spec(f"{spec.name}.{part}", list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
