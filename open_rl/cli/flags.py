"""Settings as command-line flags: `--a 1`, `--a=1`, a bare boolean, `--no_a`, and lists separated by spaces."""

import math
import os
import textwrap
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field
from pathlib import Path
from typing import Any, TypeVar

from open_rl.config import PARTS, SETTINGS, Config, load_config
from open_rl.config.file import parse_value
from open_rl.config.foreign import refuse_foreign
from open_rl.config.names import canonical_name
from open_rl.config.presets import is_a_peers_flag
from open_rl.config.tasks import WEIGHT
from open_rl.errors import InputError, suggest
from open_rl.files import check_path
from open_rl.settings import Settings, declared, default_of, without_none

S = TypeVar("S", bound=Settings)


def split_flags(arguments: list[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Returns the words before the first flag, and each flag's name with the words that follow it."""
    positional: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    for argument in arguments:
        if argument.startswith("--") and not _is_for_vllm(argument, flags):
            name, equals, value = argument[2:].partition("=")
            flags.append((name, [value] if equals else []))
        elif flags:
            flags[-1][1].append(argument)
        else:
            positional.append(argument)
    # TRL names the config file with a flag.
    others = []
    for name, words in flags:
        if name == "config" and words:
            positional += words
        else:
            others.append((name, words))
    return positional, others


def _is_for_vllm(argument: str, flags: list[tuple[str, list[str]]]) -> bool:
    """Whether what looks like a flag is the value of `--vllm_extra_args`, as "--max-num-seqs 256" is."""
    needs_value = bool(flags) and flags[-1][0].replace("-", "_") == "vllm_extra_args" and not flags[-1][1]
    return needs_value and argument[2:].partition("=")[0] not in SETTINGS


def parse_settings(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the positional arguments, and the settings that the flags give.

    A flag that is given twice keeps its last value, so that a script's caller can override the script.
    """
    positional, flags = split_flags(arguments)
    as_in_hydra = [word.partition("=")[0] for word in positional if "=" in word and not os.path.exists(word)]
    names = [*as_in_hydra, *(name for name, _ in flags)]
    # Whether a peer's flags are read depends on `like`, which may be in the config file.
    is_decided_later = positional or "like" in names
    refuse_foreign(name for name in names if not (is_decided_later and is_a_peers_flag(name)))
    return positional, dict(_parse_flag(name, words) for name, words in flags)


def take_path(arguments: list[str], flag: str) -> tuple[list[str], Path | None]:
    """Returns the arguments without a command's own `--flag PATH`, and that path."""
    rest, flags = split_flags(arguments)
    path = None
    for name, words in flags:
        if name != flag:
            rest += [f"--{name}={words[0]}", *words[1:]] if words else [f"--{name}"]
        elif len(words) != 1:
            raise InputError(f"--{flag} takes one path.")
        else:
            check_path(words[0], f"--{flag}")
            path = Path(words[0]).expanduser()
    return rest, path


def take_options(arguments: list[str], part: type[S]) -> tuple[list[str], S]:
    """Returns the arguments without a command's own options, and those options as a `part`."""
    fields = {field.name: field for field in declared(part)}
    rest: list[str] = []
    own: list[str] = []
    values_left = 0.0
    for word in arguments:
        name, equals, _ = word[2:].partition("=")
        if not word.startswith("--"):
            (own if values_left else rest).append(word)
            values_left = max(0, values_left - 1)
        elif field := fields.get(name.replace("-", "_")):
            own.append(word)
            if typing.get_origin(field.type) is list:
                values_left = math.inf
            else:
                values_left = 0 if equals or field.type is bool else 1
        else:
            rest.append(word)
            values_left = 0
    return rest, parse_options(own, part)


def refuse_unknown_options(leftover: list[str], part: type[Settings]) -> None:
    """Refuses any flag that `take_options` has left, and suggests one of the part's."""
    parse_options([word for word in leftover if word.startswith("--")], part)


def config_from(arguments: list[str], environment: Mapping[str, str] | None = None) -> Config:
    positional, settings = parse_settings(arguments)
    if len(positional) > 1:
        raise InputError(f"Unexpected argument {positional[1]}. Give one config file, then settings as --name VALUE.")
    return load_config(positional[0] if positional else None, settings, environment)


def parse_options(arguments: list[str], part: type[S]) -> S:
    """Returns a command's own options as a `part`. Lists that are given twice add up."""
    fields = {field.name: field for field in declared(part)}
    positional, flags = split_flags(arguments)
    if positional:
        raise InputError(f"Unexpected argument {positional[0]}. Give options as --name VALUE.")

    def known(flag: str) -> str:
        if flag.replace("-", "_") not in fields:
            raise InputError(f"Unknown option --{flag}.{suggest(flag, fields)} See --help.")
        return flag.replace("-", "_")

    values: dict[str, Any] = {}
    for name, value in (_parse_flag(flag, words, fields, known) for flag, words in flags):
        values[name] = values.get(name, []) + value if isinstance(value, list) else value
    return part(**values)


def _parse_flag(
    flag: str, words: list[str], fields: dict[str, Field] = SETTINGS, resolve: Callable[[str], str] = canonical_name
) -> tuple[str, Any]:
    """Returns the name of the setting that a flag gives, and its value. `resolve` refuses an unknown name."""
    *path, last = flag.split(".")
    if len(path) == 2 and path[0] == "tasks":
        name, value = (last, " ".join(words)) if last == WEIGHT else _parse_flag(last, words)
        return ".".join([*path, name]), value
    if flag.partition(".")[0] in ("callbacks", "tasks"):
        values = [parse_value(word) for word in words] or [True]
        return flag, values[0] if len(values) == 1 else values
    negated = flag.replace("-", "_").removeprefix("no_")
    if fields is SETTINGS and negated not in SETTINGS and is_a_peers_flag(flag):
        words = [word for word in words if not word.isspace()]
        if not words:
            return flag, True
        return flag, words[0] if len(words) == 1 else words
    if negated != flag.replace("-", "_") and negated in fields:
        if words or without_none(fields[negated].type) is not bool:
            raise InputError(f"--{flag} takes no value, and turns a true/false setting off. Use --{negated} VALUE.")
        return negated, False
    name = resolve(flag)
    kind = without_none(fields[name].type)
    if typing.get_origin(kind) is list:
        return name, words
    if kind is not str:
        words = [word for word in words if not word.isspace()]  # A space after a script's backslash leaves one.
    if kind is bool and not words:
        return name, True
    if not words:
        raise InputError(f"--{flag} needs a value.")
    if len(words) > 1:
        raise InputError(
            f"--{flag} takes one value, but got {' '.join(words)}. Quote a value with spaces; a config file goes first."
        )
    return name, words[0]


def describe_settings(parts: Iterable[type] = tuple(PARTS.values()), left_out: Collection[str] = ()) -> str:
    lines = []
    for part in parts:
        lines.append(f"{part.__doc__}:")
        for field in declared(part):
            if field.name in left_out:
                continue
            lines += describe_setting(field)
        lines.append("")
    return "\n".join(lines)


def describe_setting(field: Field) -> list[str]:
    choices = f" One of {', '.join(field.metadata['choices'])}." if field.metadata["choices"] else ""
    default = "" if default_of(field) in (None, "", [], {}) else f" [{default_of(field)}]"
    meaning = textwrap.wrap(field.metadata["help"] + choices, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return [f"  --{field.name}{default}", *meaning]
