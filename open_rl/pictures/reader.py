"""Reads pictures in the forms that data sets, tools and clients give them. No URL is ever fetched."""

import base64
import binascii
import dataclasses
import io
import re
import sys
from pathlib import Path
from typing import Any, TypeGuard

from open_rl.pictures.picture import MOST_BYTES, SLOT, BadPicture, Picture, check_size, key_of

_PART_TYPES = ("image", "image_url", "input_image")
# In the order in which they are looked for. `datasets` has both bytes and the path that those came from.
_HOLDERS = ("image", "image_url", "source", "bytes", "base64", "data", "url", "path")
_KEYS_OF_A_PICTURE = {"type", *_HOLDERS, "detail", "mimeType"}
_DATA_URL = re.compile(r"data:[\w/+.-]*(;[\w=-]+)*;base64,")
_BARE_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]{64,}")
_SIGNATURES_IN_BASE64 = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")


def is_picture_part(part: Any) -> bool:
    """Whether a part of a message's content is a picture, in TRL's, OpenAI's, Anthropic's, MCP's or Qwen's form."""
    if not isinstance(part, dict):
        return False
    kind = part.get("type")
    return kind in _PART_TYPES or (kind is None and part.get("image") is not None)


def is_an_image(value: Any) -> bool:
    """Whether it is one of Pillow's. Whoever has made one has imported Pillow."""
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def are_parts(value: Any) -> TypeGuard[list[Any]]:
    """Whether it is a message's content as a list of texts and pictures. Any other list is only data."""

    def is_a_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return is_an_image(item)
        if item.get("type") == "text":
            return item.keys() == {"type", "text"}
        return item.get("type") in _PART_TYPES and source_of(item) is not None and item.keys() <= _KEYS_OF_A_PICTURE

    if not (isinstance(value, list) and value):
        return False
    if any(map(is_an_image, value)):  # Only beside an image do bare strings count as parts.
        return all(isinstance(item, str) or is_a_part(item) for item in value)
    return all(map(is_a_part, value))


def is_encoded(text: str) -> bool:
    """Whether the text is a picture's file in base64, bare or as a data: URL, and so no path."""
    return bool(_DATA_URL.match(text) or (text.startswith(_SIGNATURES_IN_BASE64) and _BARE_BASE64.fullmatch(text)))


def source_of(value: Any) -> Any:
    """Returns what a part or a cell holds its picture as, or None for a part that only marks a place."""
    while isinstance(value, dict):
        name = next((name for name in _HOLDERS if value.get(name) is not None), None)
        if name in ("base64", "data") and isinstance(value[name], str) and not _DATA_URL.match(value[name]):
            return f"data:;base64,{value[name]}"
        value = value[name] if name else None
    return value


class PictureReader:
    """Collects in `found` the pictures that it reads. Its methods raise `BadPicture`."""

    def __init__(self, found: dict[str, Picture] | None = None, folder: Path | None = Path()) -> None:
        """Paths start from `folder`. With None, no file is read."""
        self.found = {} if found is None else found
        self._folder = folder

    def text_of(self, parts: list[Any], between_texts: str = "") -> str:
        """Returns a message's parts as one text, with a mark for each picture."""
        text = ""
        follows_text = False
        for part in parts:
            is_text = not (is_picture_part(part) or is_an_image(part))
            if is_text:
                if follows_text:
                    text += between_texts
                text += str(part["text"] if isinstance(part, dict) else part)
            else:
                text += self.read(part).mark
            follows_text = is_text
        return text

    def read(self, value: Any) -> Picture:
        source = source_of(value)
        if isinstance(source, Picture):
            picture = source
        elif isinstance(source, bytes | bytearray):
            picture = self._of_bytes(bytes(source))
        elif isinstance(source, str) and is_encoded(source):
            picture = self._of_bytes(_decoded(source))
        elif isinstance(source, str | Path):
            picture = self._of_file(self._path_of(str(source)))
        elif is_an_image(source) or hasattr(source, "__array_interface__"):
            picture = self._of_image(source)
        elif source is None:
            raise BadPicture(f"is missing: there is only a place for it, as {SLOT} is. Give the picture itself")
        else:
            raise BadPicture(f"is {source!r:.60}. Give a path, a file's bytes, a data: URL, or one of Pillow's images")
        return self.found.setdefault(picture.key, picture)

    def _path_of(self, name: str) -> Path:
        if "://" in name.removeprefix("file://"):
            raise BadPicture(f"is at {name:.100}, and no URL is fetched. Download it first, and give the file")
        if self._folder is None:
            raise BadPicture("must come as a data: URL, with the file in base64")
        return (self._folder / Path(name.removeprefix("file://").strip()).expanduser()).absolute()

    def _of_bytes(self, content: bytes) -> Picture:
        return self.found.get(key_of(content)) or Picture.of(content)

    def _of_file(self, path: Path) -> Picture:
        try:
            if not path.is_file():
                start = "the working folder" if self._folder == Path() else "the data file's folder"
                raise BadPicture(f"{path!s:.300} does not exist. Check its path, which starts from {start}")
            with path.open("rb") as file:
                content = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise BadPicture(f"{path!s:.300} cannot be read: {error.strerror}. Check its path") from None
        try:
            return self._of_bytes(content)
        except BadPicture as error:
            raise BadPicture(f"{path} {error}") from None

    def _of_image(self, image: Any) -> Picture:
        """Reads one of Pillow's images, or an array.

        A conversation is handed over whole for each turn. So the key comes from the pixels, and the PNG is made once.
        """
        from PIL import Image, ImageOps

        try:
            image = ImageOps.exif_transpose(image if is_an_image(image) else Image.fromarray(image))
            check_size(*image.size)
            if image.mode not in ("RGB", "RGBA", "L", "I;16") or "transparency" in image.info:
                image = image.convert("RGBA")
            key = key_of(f"{image.mode} {image.size}".encode() + image.tobytes())
            if key in self.found:
                return self.found[key]
            file = io.BytesIO()
            image.save(file, "PNG", compress_level=1)
        except BadPicture:
            raise
        except (OSError, TypeError, ValueError, SystemError) as error:
            raise BadPicture(f"cannot be read ({error}). An array must be height x width x 3, of uint8") from None
        return dataclasses.replace(Picture.of(file.getvalue()), key=key)


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(text.rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise BadPicture("is not valid base64. Encode the file again") from None
