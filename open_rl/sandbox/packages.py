"""Finds the files of the installed packages that programs may import, with those of all that they require."""

import csv
import functools
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

from open_rl.errors import InputError

USUAL_PACKAGES = ("numpy", "sympy", "sortedcontainers")


class Package(NamedTuple):
    """What a zygote needs in order to offer one package."""

    modules: tuple[str, ...]
    """The modules to import ahead, so that no program's time goes into that."""
    paths: tuple[str, ...]
    """Its files and folders, as they stand in site-packages."""

    def is_named_in(self, source: str) -> bool:
        """Whether the source may import it. A false alarm costs only time, so the text is not parsed."""
        return any(Path(path).name.partition(".")[0] in source for path in self.paths)


@functools.cache
def find_package(name: str) -> Package:
    """Finds a package by the name under which it is installed (`scikit-learn`) or imported (`sklearn.svm`)."""
    top = name.partition(".")[0]
    spec = find_spec(top) if top.isidentifier() else None
    if spec is None:
        own = _paths_of(name)
        modules = [path.stem for path in own if path.suffix == ".py" or (path / "__init__.py").exists()]
        if not modules:
            raise InputError(f"The package {name!r} is not installed, so no program can use it. Install it first.")
        return Package(tuple(modules), _with_requirements(own, [name]))

    places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    # The second way reads the list of files of everything that is installed.
    distributions = [top] if _paths_of(top) else metadata.packages_distributions().get(top, [])
    return Package((name,), _with_requirements(map(Path, places), distributions))


def _with_requirements(own: Iterable[Path], distributions: list[str]) -> tuple[str, ...]:
    paths = set(own)
    names = list(distributions)
    for name in names:  # The list grows as requirements are found.
        if found := _paths_of(name):
            paths.update(found)
            for requirement in map(Requirement, metadata.requires(name) or []):
                is_needed = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
                if is_needed and requirement.name not in names:
                    names.append(requirement.name)
    return tuple(sorted(str(path) for path in paths if path.exists()))


@functools.cache
def _paths_of(name: str) -> list[Path]:
    """Returns what a distribution has put at the top of site-packages, or nothing if it is not installed."""
    try:
        distribution = metadata.distribution(name)
    except (metadata.PackageNotFoundError, ValueError):
        return []
    if record := distribution.read_text("RECORD"):
        tops = {row[0].partition("/")[0] for row in csv.reader(record.splitlines()) if row}
    else:  # Some package managers leave that list out.
        tops = set((distribution.read_text("top_level.txt") or name).split())
    return [Path(str(distribution.locate_file(top))) for top in sorted(tops - {"", "..", "__pycache__"})]
