"""Refuses rows that could mean two things, and rows that cannot be read whole. `columns.py` notes each row's traits."""

from collections import Counter

from open_rl.data.settings import DataSettings
from open_rl.errors import InputError

PICTURES = "pictures"
MEDIA = "media"
MEDIA_OR_CONTAINER = "media or a container"
TOTAL = "a table's total"
FUNCTIONS = "functions"
IGNORED_COLUMNS = "ignored template columns"
TWO_PROMPTS = "two prompts"
PASSAGE = "a passage beside the question"
LAST_ASSISTANT_TURN = "last assistant turn"
GRADED_LAYOUT = "a rubric, or NeMo Gym's columns"
VERL_GSM8K = "verl's gsm8k"

_REFUSALS = {
    TWO_PROMPTS: (
        "have both messages and prompt, and the two ask different things. Set prefer_prompt_column to true for prompt, "
        "as in TRL and verl, or to false for messages."
    ),
    PASSAGE: (
        "have a context, a passage or an article beside their question. Set show_passage to true for the model to "
        "read it, or to false if it is only for a reward, a tool or a teacher."
    ),
    LAST_ASSISTANT_TURN: (
        "have a prompt that ends with the assistant's turn, which may be an answer that the model must not see, or the "
        "start of its own. Set last_assistant_turn to drop or to continue, or to keep for a new turn after it."
    ),
}


def refuse_guesses(traits: Counter[str], name: str) -> None:
    """`traits` counts the rows of the source `name`. They have these traits only while no setting decides."""
    for trait, text in _REFUSALS.items():
        if traits[trait]:
            raise InputError(f"{traits[trait]} rows of {name} {text}")


def refuse_media(traits: Counter[str], name: str, settings: DataSettings, are_played: bool) -> None:
    """For an environment or an agent, a bare name under `image` is taken to be its container's."""
    count = traits[MEDIA] + (0 if are_played else traits[MEDIA_OR_CONTAINER])
    if count and not settings.ignore_images:
        raise InputError(
            f"{count} rows of {name} have an image, a video or audio, which the model would not get. Pictures are "
            "read from the columns image and images, as files or bytes, and from a message's parts. Put them there, "
            "or leave those rows out. If their text is enough, set ignore_images."
        )
