"""A user's own files travel in a job's spec, and are written at the same paths before the job reads its settings."""

import base64
import glob
import json
import lzma
import modulefinder
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from open_rl.cluster.beaker_job import is_within
from open_rl.config import SETTINGS, Config
from open_rl.data.templates import OPEN_INSTRUCT_FILE, TEMPLATES, names_one_of_theirs, open_instruct_file
from open_rl.errors import InputError
from open_rl.files import write_file
from open_rl.lookup import find_file

VARIABLE = "OPEN_RL_FILES"
_LONGEST_VALUE = 128_000  # Linux starts no process with a variable of more than 128 KiB.
_MOST_BYTES = 2**24
_WRITTEN = ("output_dir", "checkpoint_state_dir", "rollouts_save_path")
_DATA = ("dataset_mixer_list", "dataset_mixer_eval_list")
_REFERENCE = re.compile(r"(.+\.py):\w+")
_LOOKS_LIKE_A_PATH = re.compile(r"[/.~].*|.*\.(jsonl?|csv|tsv|parquet|arrow|txt|gz|zst|jinja2?|j2|py|ya?ml)")
_ELSEWHERE = "Put it on a --weka mount, or if the image has it, name it with --in_image."


def files_to_send(config: Config, config_files: list[str], visible: list[str]) -> dict[str, Path]:
    """Returns each file by its path in the job. `visible` are the paths that the job has anyway."""
    files: dict[str, Path] = {}
    named = [("The config", name) for name in config_files if Path(name).expanduser().is_file()]
    for setting_name, name in [*named, *_named_files(config)]:
        if is_within(name, visible):
            continue
        found = [Path(each) for each in sorted(glob.glob(os.path.expanduser(name)))]
        if os.path.exists(os.path.expanduser(name)):
            found = [Path(name).expanduser()]
        is_shipped = name.endswith(".py") and find_file(name, "callbacks", ".py")
        if not (found or is_shipped) and _LOOKS_LIKE_A_PATH.fullmatch(name):
            raise InputError(f"{setting_name} names {name}, which is not here and on no mount. {_ELSEWHERE}")
        for path in found:
            for file in _with_all_that_it_needs(path):
                files[f"~/{file.relative_to(Path.home())}" if name.startswith("~/") else str(file)] = file
    if names_one_of_theirs(config.data.chat_template_name or "") and (theirs := open_instruct_file()):
        files[str(OPEN_INSTRUCT_FILE)] = theirs
    return files


def _named_files(config: Config) -> Iterator[tuple[str, str]]:
    """Yields each setting's name with whatever in it may be a path."""
    for name, value in config.values().items():
        is_read = name in _DATA or (SETTINGS[name].metadata["is_path"] and name not in _WRITTEN)
        for text in _texts_in(value):
            is_an_amount = re.fullmatch(r"\d*\.?\d+\.?", text)
            if reference := _REFERENCE.fullmatch(text):
                yield name, reference[1]
            elif is_read and not is_an_amount and text not in TEMPLATES:
                yield name, text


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
    if path.suffix != ".py":
        return [path]
    finder = modulefinder.ModuleFinder([str(path.parent)])
    try:
        with warnings.catch_warnings(action="ignore"):
            finder.run_script(str(path))
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}. Mend it.") from None
    found = [vars(module)["__file__"] for module in finder.modules.values()]
    return [path.parent / os.path.relpath(file, path.parent) for file in found if file]


def pack(files: dict[str, Path]) -> str:
    sizes = {name: file.stat().st_size for name, file in files.items()}
    if sum(sizes.values()) <= _MOST_BYTES:
        listing = json.dumps({name: file.read_bytes().decode("latin-1") for name, file in files.items()})
        packed = base64.b64encode(lzma.compress(listing.encode())).decode()
        if len(packed) <= _LONGEST_VALUE:
            return packed
    largest = max(sizes, key=sizes.__getitem__)
    raise InputError(
        f"The job could not see {largest}, and its {sizes[largest]:,} bytes are too many to send. {_ELSEWHERE}"
    )


def unpack() -> None:
    """Does nothing outside a job."""
    if packed := os.environ.pop(VARIABLE, None):
        for name, content in json.loads(lzma.decompress(base64.b64decode(packed))).items():
            write_file(Path(name).expanduser(), content.encode("latin-1"))
