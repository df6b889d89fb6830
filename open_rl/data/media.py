"""Notices what a row has beside its text and its pictures: videos, audio, and pictures that would not be read."""

import functools
import re
from typing import Any

from open_rl.data.cells import column_key, is_blank, structured
from open_rl.pictures.picture import SLOT, Picture

_KINDS = "(image|img|picture|photo|video|audio)s?"
_NAMES_MEDIA = re.compile(rf"{_KINDS}(_?\d+|_(path|url|file|bytes|base64|data)s?)?")
_MENTIONS_MEDIA = re.compile(rf"(?<![a-z]){_KINDS}(?![a-z])")
_MEDIA_FILE = re.compile(
    r"^data:(image|video|audio)/|\.(png|jpe?g|gif|webp|avif|heic|bmp|tiff?|svg|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)(\?|$)",
    re.IGNORECASE,
)
_TELLS_A_PICTURES_ORIGIN = re.compile(r"(original_|source_)?(image|img)s?_(path|url|file|filename|name|id|source)s?")
_CONTAINER_IMAGE = re.compile(r"\w[\w.-]*(:\d+)?(/[\w.-]+)*(:\w[\w.-]*|@sha256:\w+)")
_LONGEST_NAME = 255
_PICTURE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF")


def names_a_media_file(text: str) -> bool:
    return bool(_MEDIA_FILE.search(text.strip()))


def without_origins(row: dict[str, Any]) -> dict[str, Any]:
    """For a row whose pictures have been read. A column such as `image_url` then only says where they came from."""
    return {name: cell for name, cell in row.items() if not _TELLS_A_PICTURES_ORIGIN.fullmatch(column_key(name))}


def is_media_part(part: Any) -> bool:
    """For a part of a message's content, such as TRL's `{"type": "image"}` or OpenAI's `input_audio`."""
    if not isinstance(part, dict):
        return False
    return _mentions_media(str(part["type"])) if part.get("type") else has_media(part)


def prompt_has_media(prompt: Any) -> bool:
    for turn in prompt if isinstance(prompt, list) else [prompt]:
        if isinstance(turn, dict):
            parts = (part for value in turn.values() if isinstance(value, list) for part in value)
            if has_media(turn) or may_have_media(turn) or any(map(is_media_part, parts)):
                return True
    return False


def has_media(fields: dict[str, Any]) -> bool:
    """Whether a field is named for media, and holds a media file's bytes, path or address."""
    for name, value in fields.items():
        for item in _items(value) if _mentions_media(name) else ():
            if isinstance(item, bytes) or (isinstance(item, str) and names_a_media_file(item)):
                return True
            is_a_name = isinstance(item, str) and len(item) <= _LONGEST_NAME and "://" not in item
            if _NAMES_MEDIA.fullmatch(column_key(name)) and not is_a_name:
                return True
    return False


def may_have_media(fields: dict[str, Any]) -> bool:
    """Whether a field such as `image` holds a bare name. That may be a picture's, or a container's without its tag."""
    for name, value in fields.items():
        names_media = _mentions_media(name) and _NAMES_MEDIA.fullmatch(column_key(name))
        if names_media and not all(_CONTAINER_IMAGE.fullmatch(str(item)) for item in _items(value)):
            return True
    return False


def has_a_stored_picture(fields: dict[str, Any]) -> bool:
    """Whether a field of any name holds a picture's bytes, or `datasets`' `Image` feature.

    A file's name counts too, if the row's text has a place for a picture.
    """
    texts = [value for value in fields.values() if isinstance(value, str)]
    if any(SLOT in text for text in texts) and any(SLOT not in text and names_a_media_file(text) for text in texts):
        return True
    for value in fields.values():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict) and item.keys() == {"bytes", "path"}:
                if names_a_media_file(str(item["path"])):
                    return True
                item = item["bytes"]
            if isinstance(item, bytes) and item.startswith(_PICTURE_SIGNATURES):
                return True
    return False


@functools.lru_cache(maxsize=1024)
def _mentions_media(name: Any) -> bool:
    return bool(_MENTIONS_MEDIA.search(column_key(name)))


def _items(value: Any) -> list[Any]:
    """Returns all within lists and mappings that is not blank, and has not been read as a picture."""
    value = structured(value)
    if isinstance(value, dict | list):
        return [item for each in (value.values() if isinstance(value, dict) else value) for item in _items(each)]
    return [] if is_blank(value) or isinstance(value, Picture) else [value]
