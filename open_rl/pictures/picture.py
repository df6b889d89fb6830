"""One picture, and its marks in text. Pillow is imported only once a picture is opened."""

import base64
import dataclasses
import hashlib
import io
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from open_rl.errors import InputError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

SLOT = "<image>"
"""Where a row's text wants its next picture, as in verl and LLaVA."""
MARK = re.compile(r"<image ([0-9a-f]{16})>")
MOST_PIXELS = 80_000_000
MOST_BYTES = 64 * 2**20
NEEDS_THE_EXTRA = "Pictures need Pillow and a recent transformers. Run `pip install 'open-rl[images]'`."
# Pillow knows more, but runs other programs for some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ORIENTATION = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


class BadPicture(ValueError):
    """A picture that cannot be used. The message completes a sentence that begins "The picture"."""


@dataclass(frozen=True)
class Picture:
    """A file that is known to be sound. One from the data stays on disk, and one from an episode is held as bytes."""

    key: str
    size: tuple[int, int]
    """Its width and height, once it is upright."""
    path: str | None = field(default=None, compare=False)
    content: bytes | None = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, content: bytes) -> "Picture":
        """Decodes the file once, to find any damage. Raises `BadPicture`."""
        return cls(key_of(content), _checked_size(content), content=content)

    def __str__(self) -> str:
        return self.mark

    @property
    def mark(self) -> str:
        return f"<image {self.key}>"

    def without_content(self) -> "Picture":
        return dataclasses.replace(self, content=None)

    def read(self) -> bytes:
        """Returns its file's bytes."""
        if self.content is not None:
            return self.content
        try:
            content = Path(str(self.path)).read_bytes()
        except OSError as error:
            raise InputError(f"The picture {self.path} can no longer be read: {error.strerror}. Restore it.") from None
        if key_of(content) != self.key:
            raise InputError(f"The picture {self.path} has changed since the run began. Restore it.")
        return content

    def open(self) -> "Image":
        """Returns it as the model sees it: upright, in RGB, and on white where it is transparent."""
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(_open_file(self.read()))
        if image.mode.startswith("I;16"):  # Converting would turn all but the darkest greys white.
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")

    def as_jpeg(self, longest_side: int, quality: int) -> bytes:
        image = self.open()
        image.thumbnail((longest_side, longest_side))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return file.getvalue()


Pictures = Mapping[str, Picture]
"""By key."""
NO_PICTURES: Pictures = {}


def key_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def jpeg_url(content: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"


def check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise BadPicture(f"has {width} x {height} pixels, and the limit is {MOST_PIXELS:,}. Scale it down")


def _open_file(content: bytes) -> "Image":
    try:
        from PIL import Image
    except ImportError:
        raise InputError(NEEDS_THE_EXTRA) from None
    Image.init()
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            return Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
        except Image.DecompressionBombError:
            raise BadPicture(f"has far more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down") from None
        except Image.UnidentifiedImageError:
            raise BadPicture(f"is damaged, or none of {', '.join(_FORMATS)}. Save it again, as a PNG") from None


def _checked_size(content: bytes) -> tuple[int, int]:
    """Decodes the file, and returns its upright width and height. Raises `BadPicture`."""
    if len(content) > MOST_BYTES:
        raise BadPicture(f"is larger than {MOST_BYTES // 2**20} MiB, which is the limit. Scale it down")
    try:
        image = _open_file(content)
        check_size(*image.size)
        width, height = image.size
        image.draft(None, (1, 1))  # A JPEG is then read to its end at a fraction of the cost.
        image.load()
        if image.format == "TIFF":
            width, height = image.size  # Loading turns a TIFF upright, and takes the tag away.
        is_turned = image.getexif().get(_ORIENTATION) in _QUARTER_TURNS
    except (BadPicture, InputError):
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        raise BadPicture(f"is damaged ({first_line(error)}). Save it again") from None
    return (height, width) if is_turned else (width, height)


def split_at_marks(text: str, pictures: Pictures) -> list[str | Picture]:
    """Returns the text's pieces in order. A mark of any other picture than these is just text."""
    pieces: list[str | Picture] = []
    start = 0
    for found in MARK.finditer(text) if pictures else ():
        if found[1] in pictures:
            pieces += [text[start : found.start()], pictures[found[1]]]
            start = found.end()
    return [piece for piece in [*pieces, text[start:]] if piece != ""]


def pictures_in(text: str, pictures: Pictures) -> list[Picture]:
    return [piece for piece in split_at_marks(text, pictures) if isinstance(piece, Picture)]


def without_marks(text: str, pictures: Pictures, instead: str = "") -> str:
    return "".join(piece if isinstance(piece, str) else instead for piece in split_at_marks(text, pictures))


def with_parts(message: dict[str, Any], pictures: Pictures) -> dict[str, Any]:
    """Returns the message in TRL's form: if it has a picture, its content is a list of parts."""
    if not pictures_in(message["content"], pictures):
        return message
    parts = [
        {"type": "text", "text": piece} if isinstance(piece, str) else {"type": "image", "image": piece}
        for piece in split_at_marks(message["content"], pictures)
    ]
    return {**message, "content": parts}


def opened(value: Any, images: "dict[str, Image] | None" = None) -> Any:
    """Returns the value with each `Picture` in it as one of Pillow's images, for users' code."""
    images = {} if images is None else images
    if isinstance(value, Picture):
        if value.key not in images:
            images[value.key] = value.open()
        return images[value.key]
    if type(value) is dict:
        return {name: opened(item, images) for name, item in value.items()}
    return [opened(item, images) for item in value] if type(value) is list else value
