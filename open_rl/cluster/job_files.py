"""A user's own files travel in a job's spec, and are written at the same paths before the job reads its settings."""

import base64
import glob
import io
import os
import re
import shlex
import tarfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from open_rl.cluster.job import is_within
from open_rl.config import SETTINGS, Config
from open_rl.config.variables import with_those_of_tasks
from open_rl.data.templates import OPEN_INSTRUCT_FILE, TEMPLATES, find_template, names_one_of_theirs, open_instruct_file
from open_rl.errors import InputError
from open_rl.files import write_file
from open_rl.files.code import with_imported_files
from open_rl.files.lookup import find_file
from open_rl.secrecy import REFERENCE
from open_rl.stored.effects import own_name

VARIABLE = "OPEN_RL_FILES"
_LONGEST_VALUE = 128_000  # Linux starts no process with a variable of more than 128 KiB.
_MOST_BYTES = 2**24
_WRITTEN = ("output_dir", "checkpoint_state_dir", "rollouts_save_path")
_DATA = ("dataset_mixer_list", "dataset_mixer_eval_list")
_NAME_IN_FILE = re.compile(r"(.+\.py):\w+")
_NAME_IN_MODULE = re.compile(r"([\w.]+):\w+")
_LOOKS_LIKE_A_PATH = re.compile(r"[/.~].*|.*\.(jsonl?|csv|tsv|parquet|arrow|txt|gz|zst|jinja2?|j2|py|ya?ml)")
_ELSEWHERE = "Put it on a --weka mount, or if the image has it, name it with --in_image."


def files_to_send(config: Config, config_files: list[str], visible: list[str]) -> dict[str, Path]:
    """Returns each file by its path in the job. `visible` are the paths that the job has anyway."""
    refuse_missing_files(config, visible, _ELSEWHERE)
    files: dict[str, Path] = {}
    named = [("The config", name) for name in config_files if Path(name).expanduser().is_file()]
    for _, name in [*named, *_named_files(config), *_scripts_of_commands(config)]:
        if is_within(name, visible) or REFERENCE.search(name):
            continue
        for path in _matches(name):
            for file in _with_all_that_it_needs(path):
                files[f"~/{file.relative_to(Path.home())}" if name.startswith("~/") else str(file)] = file
    template = config.data.chat_template_name or ""
    if names_one_of_theirs(template) and not is_within(OPEN_INSTRUCT_FILE, visible):
        find_template(template)  # Refuses a name that the job would not find.
        files[str(OPEN_INSTRUCT_FILE)] = open_instruct_file() or OPEN_INSTRUCT_FILE
    return files


def refuse_missing_files(config: Config, visible: list[str], fix: str) -> None:
    for setting_name, name in _named_files(config):
        if is_within(name, visible) or REFERENCE.search(name) or not _LOOKS_LIKE_A_PATH.fullmatch(name):
            continue
        is_shipped = name.endswith(".py") and find_file(name, "callbacks", ".py")
        if not (_matches(name) or is_shipped):
            where = "is not here and on no mount" if visible else "is not here"
            raise InputError(f"{setting_name} names {name}, which {where}. {fix}")


def _matches(name: str) -> list[Path]:
    path = os.path.expanduser(name)
    return [Path(path)] if os.path.exists(path) else [Path(each) for each in sorted(glob.glob(path))]


def _named_files(config: Config) -> Iterator[tuple[str, str]]:
    """Yields each setting's name with whatever in it may be a path."""
    values = config.values()
    for name, value in with_those_of_tasks(values):
        if values["tasks"] and all(name in own for own in values["tasks"].values()):
            continue  # No task reads the flat one.
        setting = own_name(name)
        is_path = setting in SETTINGS and SETTINGS[setting].metadata["is_path"]
        is_read = setting in _DATA or (is_path and setting not in _WRITTEN)
        for text in _texts_in(value):
            is_an_amount = re.fullmatch(r"\d*\.?\d+\.?", text)
            if reference := _NAME_IN_FILE.fullmatch(text):
                yield name, reference[1]
            elif module := _NAME_IN_MODULE.fullmatch(text):
                file = module[1].replace(".", "/") + ".py"
                if os.path.isfile(file):
                    yield name, file
            elif is_read and not is_an_amount and text not in TEMPLATES:
                yield name, text


def _scripts_of_commands(config: Config) -> Iterator[tuple[str, str]]:
    """Yields the files in the working folder that a callback's `command` names, as OnExport's does."""
    for name, fields in config.values()["callbacks"].items():
        command = fields.get("command") if isinstance(fields, dict) else None
        if not isinstance(command, str):
            continue
        for word in shlex.split(command):
            if not os.path.isabs(word) and os.path.isfile(word):
                yield f"callbacks.{name}.command", word


def without_unseen_callbacks(config: Config, visible: list[str]) -> Config:
    """Returns a config that can be checked here: one without the callbacks whose files only the job has."""

    def is_unseen(override: Any) -> bool:
        files = [found[1] for found in map(_NAME_IN_FILE.fullmatch, _texts_in(override)) if found]
        return any(is_within(file, visible) and not os.path.exists(file) for file in files)

    return config.with_values(
        callbacks={name: each for name, each in config.run.callbacks.items() if not is_unseen(each)}
    )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _with_all_that_it_needs(path: Path) -> Iterable[Path]:
    """Returns a folder's files, or a Python file with the neighbours that it imports."""
    if path.is_dir():
        return sorted(file for file in path.rglob("*") if file.is_file())
    return with_imported_files(path) if path.suffix == ".py" else [path]


def pack(files: dict[str, Path]) -> str:
    """Returns the files as the value of `VARIABLE`: a compressed archive in base 64."""
    sizes = {name: file.stat().st_size for name, file in files.items()}
    if sum(sizes.values()) <= _MOST_BYTES:
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:xz") as archive:
            for name, file in files.items():
                member = tarfile.TarInfo(name)  # `archive.add` would make an absolute name relative.
                member.size = sizes[name]
                member.mode = file.stat().st_mode & 0o777
                archive.addfile(member, io.BytesIO(file.read_bytes()))
        packed = base64.b64encode(buffer.getvalue()).decode()
        if len(packed) <= _LONGEST_VALUE:
            return packed
    largest = max(sizes, key=sizes.__getitem__)
    raise InputError(
        f"The job could not see {largest}, and its {sizes[largest]:,} bytes are too many to send. {_ELSEWHERE}"
    )


def unpack() -> None:
    """Writes the files that `pack` has put into this job's environment, if there are any."""
    if not (packed := os.environ.pop(VARIABLE, None)):
        return
    with tarfile.open(fileobj=io.BytesIO(base64.b64decode(packed))) as archive:
        for member in archive:
            content = archive.extractfile(member)
            assert content is not None
            file = Path(member.name).expanduser()
            own = file.with_name(f".{file.name}.{uuid.uuid4().hex}")  # Several processes may be at this at once.
            write_file(own, content.read())
            own.chmod(member.mode)
            own.replace(file)
