"""Reads YAML within limits, so that a small file with anchors cannot take all memory."""

from pathlib import Path
from typing import Any

import yaml

from open_rl.errors import InputError

MOST_BYTES = 2**20
MOST_VALUES = 20_000
MOST_LEVELS = 32


def check_limits(content: bytes | str, subject: object) -> None:
    """Refuses YAML that is too large once its anchors are written out. Reading its events does not write them out."""

    def refuse(limit: str) -> InputError:
        return InputError(
            f"{subject} has more than {limit}, the limit for a config. Shorten it; data belongs in files."
        )

    if len(content) > MOST_BYTES:
        raise refuse("1 MiB")
    values = size = 0
    # Each open collection with its anchor and the two counts before it, and what each anchor adds to the counts.
    open_collections: list[tuple[str | None, int, int]] = []
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values, size))
            anchors[event.anchor] = MOST_VALUES, 0  # Within itself, an alias of it has no end.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before = open_collections.pop()
            anchors[anchor] = values - values_before, size - size_before
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = 1, len(event.value)
            more_values, more_size = anchors.get(event.anchor, (0, 0))
            values += more_values
            size += more_size
        if len(open_collections) > MOST_LEVELS:
            raise refuse(f"{MOST_LEVELS} levels of nesting")
        if values > MOST_VALUES or size > MOST_BYTES:
            raise refuse(f"{MOST_VALUES:,} values or 1 MiB with its anchors written out")


def read_stored_settings(path: Path) -> Any:
    """Returns what a run's config.yaml holds. Raises `yaml.YAMLError` if it is damaged."""
    content = read_start(path)
    check_limits(content, path)
    return yaml.safe_load(content)


def read_start(path: Path) -> bytes:
    """Returns as much of the file as `check_limits` needs to refuse it."""
    with path.open("rb") as file:
        return file.read(MOST_BYTES + 1)
