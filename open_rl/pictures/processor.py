"""Each family's own processor: which tokens a picture gets, and the pixels that its tower reads.

The tokens depend only on a picture's size, so prompts are made without opening any. Nothing is loaded until a picture
is met, and a run without pictures needs neither Pillow nor the processor's files.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from open_rl.errors import InputError, first_line, suggest
from open_rl.files import read_json
from open_rl.pictures.picture import NEEDS_THE_EXTRA, Picture, Pictures, split_at_marks
from open_rl.pictures.tokens import picture_ids

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

Pixels = dict[str, "Tensor"]
"""The arguments of the model's `get_image_features`."""

CONFIG_FILES = ("processor_config.json", "preprocessor_config.json")
"""Where transformers looks for the image processor's settings. The first has them under `image_processor`."""


class PictureProcessor:
    """What the families have in common."""

    sees_both_ways: ClassVar[bool] = False
    """Whether a picture's tokens also attend to its later ones."""
    has_grid_positions: ClassVar[bool] = False
    """Whether RoPE gives a picture's tokens their row and column (M-RoPE)."""
    _OPTIONS: ClassVar[tuple[str, ...]]

    def __init__(
        self, folder: Path, config: "PreTrainedConfig", tokenizer: "PreTrainedTokenizerBase", options: dict[str, Any]
    ) -> None:
        """`config` is that of the whole model, and `options` is `mm_processor_kwargs`."""
        self.folder = folder
        self.config = config
        self.options = options
        self.placeholder: int = config.image_token_id
        self._tokenizer = tokenizer
        for name, value in options.items():
            if name not in self._OPTIONS:
                raise InputError(
                    f"mm_processor_kwargs has {name}.{suggest(name, self._OPTIONS)} For {config.model_type} models it "
                    f"takes {', '.join(self._OPTIONS)}."
                )
            _check_option(name, value)

    @property
    def in_templates(self) -> str:
        """What a chat template writes for a picture."""
        raise NotImplementedError

    def text_of(self, picture: Picture) -> str:
        """Returns the text, with its placeholders, that the processor writes in place of `in_templates`."""
        raise NotImplementedError

    def run_lengths(self, picture: Picture) -> list[int]:
        """Returns how many placeholders each of its tiles gets."""
        raise NotImplementedError

    def grid_of(self, picture: Picture) -> tuple[int, int]:
        """Returns the rows and columns of its tokens, if the family `has_grid_positions`."""
        raise NotImplementedError

    @property
    def has_files(self) -> bool:
        return any((self.folder / name).is_file() for name in CONFIG_FILES)

    @property
    def fingerprint(self) -> str:
        """Changes whenever the same picture could give other tokens."""
        files = [read_json(self.folder / name) for name in CONFIG_FILES if (self.folder / name).is_file()]
        return repr((type(self).__name__, self.placeholder, files, self.options))

    def pixels_of(self, picture: Picture) -> Pixels:
        try:
            inputs = self._image_processor([picture.open()], return_tensors="pt")
        except (TypeError, ValueError, AttributeError, KeyError) as error:
            raise self._refusal(picture, error) from error
        return {name: inputs[name] for name in inputs if name.startswith(("pixel_", "image_grid"))}

    def tokenize(self, text: str, pictures: Pictures, encode: Callable[[str], list[int]]) -> list[int]:
        """Returns the processor's tokens for a text with marks, with each picture's own ids for its placeholders."""
        pieces = split_at_marks(text, pictures)
        tokens = np.array(encode("".join(each if isinstance(each, str) else self.text_of(each) for each in pieces)))
        ids = []
        for piece in pieces:
            if isinstance(piece, str):  # The model may have sampled the placeholder, which is then a token like any.
                ids += [self.placeholder] * piece.count(self._token(self.placeholder))
            else:
                ids += picture_ids(piece.key, self.run_lengths(piece))
        places = np.flatnonzero(tokens == self.placeholder)
        if len(places) != len(ids):
            raise InputError(
                f"The tokenizer does not give the token {self.placeholder}, which the model's config has for pictures. "
                "Use the model's own tokenizer."
            )
        tokens[places] = ids
        return tokens.tolist()

    def _token(self, number: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(number))

    def _refusal(self, picture: Picture, error: Exception) -> InputError:
        width, height = picture.size
        fix = "Mend it, or mm_processor_kwargs." if self.options else "Crop or pad it."
        name = picture.path or picture.mark
        return InputError(f"The processor refuses {name}, of {width} x {height} pixels: {first_line(error)}. {fix}")

    @functools.cached_property
    def _image_processor(self) -> Any:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        # With torchvision, which only some machines have, the pixels would come out a little different.
        return self._load(AutoImageProcessor, backend="pil", **self.options)

    @functools.cached_property
    def _whole_processor(self) -> Any:
        from transformers import AutoProcessor

        processor = self._load(AutoProcessor)
        if not hasattr(processor, "replace_image_token"):
            raise InputError(NEEDS_THE_EXTRA)
        return processor

    def _load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self.folder, trust_remote_code=False, **options)
        except ImportError:
            raise InputError(NEEDS_THE_EXTRA) from None
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot load the processor in {self.folder} ({first_line(error)}). Check mm_processor_kwargs, and "
                f"that the folder has the original model's {' or '.join(CONFIG_FILES)}."
            ) from error


def _check_option(name: str, value: Any) -> None:
    if name.startswith("do_"):
        form = "true or false"
        is_right = isinstance(value, bool)
    elif name == "size":
        form = 'like {"longest_edge": 1024}'
        is_right = isinstance(value, dict) and all(type(side) is int and side > 0 for side in value.values())
    else:
        form = "a whole number, and positive"
        smallest = 0 if name == "resample" else 1  # Pillow numbers its filters from 0.
        is_right = type(value) is int and value >= smallest
    if not is_right:
        raise InputError(f"In mm_processor_kwargs, {name} must be {form}, but is {value!r:.60}.")


class Idefics3(PictureProcessor):
    """SmolVLM's processor. It cuts a picture into square tiles, and adds one tile of the whole."""

    _OPTIONS = ("do_image_splitting", "size", "do_resize", "resample")

    @property
    def in_templates(self) -> str:
        return self._token(self.placeholder)

    def text_of(self, picture: Picture) -> str:
        rows, columns = self._tiles_of(picture)
        return self._whole_processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)

    def run_lengths(self, picture: Picture) -> list[int]:
        rows, columns = self._tiles_of(picture)
        return [self._whole_processor.image_seq_len] * (rows * columns + 1)

    def _tiles_of(self, picture: Picture) -> tuple[int, int]:
        """Returns the rows and columns, or zeros. The processor's own count of them is wrong for some settings."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        own = self._image_processor
        if not own.do_image_splitting:
            return 0, 0
        width, height = picture.size
        if own.do_resize and own.size.longest_edge:
            without_pixels = np.broadcast_to(0, (height, width))
            height, width = get_resize_output_image_size(without_pixels, own.size.longest_edge)
        elif own.do_resize:
            height, width = own.size.height, own.size.width

        # The longer side is stretched to whole tiles, and the shorter one follows.
        tile = own.max_image_size["longest_edge"]
        aspect = width / height
        if width >= height:
            columns = math.ceil(width / tile)
            rows = math.ceil(int(columns * tile / aspect) / tile)
        else:
            rows = math.ceil(height / tile)
            columns = math.ceil(int(rows * tile * aspect) / tile)
        return (rows, columns) if max(rows, columns) > 1 else (0, 0)


class Gemma3(PictureProcessor):
    """Gemma 3's processor. It scales every picture to one square."""

    sees_both_ways = True
    _OPTIONS = ("resample",)

    @property
    def in_templates(self) -> str:
        return self._token(self.config.boi_token_index)

    def text_of(self, picture: Picture) -> str:
        return self._whole_processor.replace_image_token({"num_crops": [0]}, 0)

    def run_lengths(self, picture: Picture) -> list[int]:
        return [self._whole_processor.image_seq_length]


class Qwen3_5(PictureProcessor):
    """Qwen3.5's processor, which keeps a picture's shape.

    transformers' whole processor needs torchvision for videos, so the text is made here.
    """

    has_grid_positions = True
    _OPTIONS = ("min_pixels", "max_pixels", "size", "resample")

    @property
    def in_templates(self) -> str:
        return self._framed(1)

    def text_of(self, picture: Picture) -> str:
        return self._framed(*self.run_lengths(picture))

    def run_lengths(self, picture: Picture) -> list[int]:
        return [math.prod(self.grid_of(picture))]

    def grid_of(self, picture: Picture) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        own = self._image_processor
        side = own.patch_size * own.merge_size
        width, height = picture.size
        try:
            height, width = smart_resize(height, width, side, own.size.shortest_edge, own.size.longest_edge)
        except (TypeError, ValueError) as error:
            raise self._refusal(picture, error) from error
        return height // side, width // side

    def _framed(self, count: int) -> str:
        start, end = self._token(self.config.vision_start_token_id), self._token(self.config.vision_end_token_id)
        return start + self._token(self.placeholder) * count + end


PROCESSORS: dict[str, type[PictureProcessor]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5,
}
"""By the `model_type` of the whole model."""
