"""Takes the marks of pictures through a chat template and a tokenizer."""

from collections.abc import Callable
from dataclasses import dataclass

from open_rl.data.messages import Message
from open_rl.errors import InputError
from open_rl.pictures.picture import SLOT, Pictures, pictures_in, with_parts, without_marks
from open_rl.pictures.processor import PictureProcessor

# A template writes this for each picture. Its own token would not do, since a message's text may hold that too.
_WRITTEN = "\ufdd1picture\ufdd1"
# Templates rewrite the assistant's turns, and some refuse pictures in the system's. There a mark goes through as text.
_ROLES_WITH_PARTS = ("user", "tool")

BLIND_MODEL = (
    "The model is given a picture, and it reads only text. Use SmolVLM, Gemma 3 or Qwen3.5. "
    "If the text is enough, set ignore_images."
)


@dataclass(frozen=True)
class PicturePrompts:
    processor: PictureProcessor | None
    """None for a model that reads only text."""
    are_ignored: bool

    def check(self, messages: list[Message], pictures: Pictures) -> None:
        """Refuses a row whose pictures cannot be made into tokens."""
        text = self.admitted("".join(turn["content"] for turn in messages), pictures)
        if self.processor is None:
            return
        for picture in pictures_in(text, pictures):
            self.processor.run_lengths(picture)
        if self.processor.in_templates != SLOT and self.processor.in_templates in text:
            raise InputError(
                f"The text has {self.processor.in_templates} in the place of a picture. Write {SLOT} there, and give "
                "the prompt as messages."
            )

    def admitted(self, text: str, pictures: Pictures) -> str:
        """Returns the text as the model is to get it."""
        if self.are_ignored:
            return without_marks(text, pictures)
        if self.processor is None and pictures_in(text, pictures):
            raise InputError(BLIND_MODEL)
        return text

    def tokenize(self, text: str, pictures: Pictures, encode: Callable[[str], list[int]]) -> list[int]:
        text = self.admitted(text, pictures)
        if self.processor and pictures_in(text, pictures):
            return self.processor.tokenize(text, pictures, encode)
        return encode(text)

    def render(
        self, turns: list[Message], pictures: Pictures, template: str, apply: Callable[[list[Message], str], str]
    ) -> str:
        """Returns the prompt, with marks. A template that knows pictures gets them as parts, as from a processor."""
        if not (pictures and self.processor and self.processor.in_templates in template):
            return apply(turns, template)
        shown = []
        given = []
        for turn in turns:
            own = pictures_in(turn["content"], pictures) if turn["role"] in _ROLES_WITH_PARTS else []
            shown += own
            given.append(with_parts(turn, pictures) if own else turn)
        first, *others = apply(given, template.replace(self.processor.in_templates, _WRITTEN)).split(_WRITTEN)
        if len(others) != len(shown):
            raise InputError(
                f"The chat template shows {len(others)} of a conversation's {len(shown)} pictures. "
                "Put them into the user's messages, or set chat_template_name."
            )
        return first + "".join(picture.mark + text for picture, text in zip(shown, others, strict=True))
