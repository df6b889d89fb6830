"""Warns of rows that may not mean here what their author meant. `columns.py` notes each row's traits."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from open_rl.data.settings import DataSettings

log = logging.getLogger(__name__)


class Difference(NamedTuple):
    """A way in which a peer reads a row otherwise, while our setting for it is unset."""

    setting: str
    text: str


DIFFERENCES = {
    "retyped truth": Difference(
        "raw_reward_arguments",
        "have a ground truth that reward functions get retyped, such as 7 as text or JSON as a list. TRL and verl pass "
        "it as it is: set raw_reward_arguments true",
    ),
    "both prompts": Difference(
        "prefer_prompt_column",
        "have both messages and prompt, and messages is taken. TRL and verl take prompt: set prefer_prompt_column true",
    ),
    "text prompt": Difference(
        "apply_chat_template",
        "have a prompt that is text, which goes through the chat template. TRL takes it as it is: set "
        "apply_chat_template messages",
    ),
    "last assistant turn": Difference(
        "last_assistant_turn",
        "end with an assistant turn, which is dropped. To go on from it, as TRL's apply_chat_template does, set "
        "last_assistant_turn continue",
    ),
    "verl's gsm8k": Difference(
        "gsm8k_needs_marker",
        "are openai/gsm8k, where the last number counts. verl wants it after ####: set gsm8k_needs_marker true",
    ),
}


def warn_of_differences(traits: Counter[str], rows: int, open_settings: Collection[str]) -> None:
    """Gives one warning for them all. `open_settings` are those that matter to this command and are unset."""
    lines = [
        f"  {traits[trait]} of {rows} rows {difference.text}."
        for trait, difference in DIFFERENCES.items()
        if traits[trait] and difference.setting in open_settings
    ]
    if lines:
        ending = (
            "`like: trl` or `like: verl` sets all of these. To keep our reading without this warning, give it by name."
        )
        log.warning("%s", "\n".join(["Another trainer would read this data differently:", *lines, ending]))


def warn_of_templates(traits: Counter[str], rows: int, settings: DataSettings, reads: Callable[[str], bool]) -> None:
    """For prompts that go through a chat template. `reads` says whether that template uses a name."""
    twice = traits["templated messages"] + traits["templated text"] * (settings.apply_chat_template != "messages")
    if twice:
        log.warning(
            "%d of %d prompts already hold a chat template's markers, and are templated again. Set "
            "apply_chat_template never, which unlike chat_template_name plain leaves the export its template.",
            twice,
            rows,
        )
    for trait, count in sorted(traits.items()):
        kind, _, name = trait.partition(": ")
        if kind == "template" and not reads(name):
            log.warning(
                "%d of %d prompts have %s, which the chat template does not use, so the model never sees that. "
                "Set chat_template_name to a template that does.",
                count,
                rows,
                name,
            )
