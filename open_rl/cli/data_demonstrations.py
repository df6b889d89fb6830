"""What `open-rl data` shows for SFT and DPO."""

import itertools
from collections.abc import Iterator
from typing import Any

from open_rl.config import Config
from open_rl.data.chat import read_system_prompt, with_system_prompt
from open_rl.demonstrations.forms import IS_TRAINED, Conversation, Demonstration, Sequence, StoredSample, Text
from open_rl.demonstrations.rows import DemonstrationRows, read_sources
from open_rl.environments.chat_format import ChatFormat
from open_rl.pictures.picture import Pictures
from open_rl.pictures.tokens import text_with_marks, with_placeholders
from open_rl.types import as_tokens


def rows_to_show(config: Config) -> Iterator[dict[str, Any]]:
    """Reads and checks all rows now, and returns them one by one. With a model, they are shown as tokens."""
    if config.model.model_name_or_path:
        return _as_tokens(config)
    config.supervised.refuse_unused(["max_seq_length", "truncate_long_rows"], "without model_name_or_path")
    parts, _ = read_sources(config.data, config.supervised)
    for part in parts:
        part.report()
    return _as_read(parts, config)


def _by_side(answers: list[dict[str, Any]]) -> dict[str, Any]:
    return answers[0] if len(answers) == 1 else dict(zip(("chosen", "rejected"), answers, strict=True))


def _as_read(parts: list[DemonstrationRows], config: Config) -> Iterator[dict[str, Any]]:
    system_prompt = read_system_prompt(config.data)
    for part in parts:
        for row in part.rows[part.kept]:
            yield _by_side([_described(answer, system_prompt) for answer in part.reading(row).answers])


def _described(answer: Demonstration, system_prompt: str | None) -> dict[str, Any]:
    match answer:
        case Conversation():
            messages = []
            for turn in with_system_prompt(answer.messages, system_prompt):
                fields = {name: value for name, value in turn.items() if name != IS_TRAINED}
                messages.append(fields | {"trained": answer.trains_every_token or IS_TRAINED in turn})
            return {"messages": messages, **answer.template_variables}
        case Text():
            return answer._asdict()
        case Sequence():
            return {"sequences": [_numbers(answer)]}
        case StoredSample():
            return {"sequences": [_numbers(sequence) for sequence in answer.sequences]}


def _numbers(sequence: Sequence) -> dict[str, Any]:
    return {"tokens": sequence.tokens.tolist(), "loss_mask": [0, *sequence.is_trained[1:].astype(int).tolist()]}


def _as_tokens(config: Config) -> Iterator[dict[str, Any]]:
    from open_rl.model.source import open_model
    from open_rl.run.demonstration_feed import plan_demonstrations

    _, feed = plan_demonstrations(config, open_model(config.model), for_training=True)
    chat = feed.demonstration_encoder.chat

    def shown(index: int) -> dict[str, Any]:
        pictures = feed.rows.pictures_of(index)
        answers = feed.rows[index]
        return _by_side([{"sequences": [_with_text(each, chat, pictures) for each in answer]} for answer in answers])

    return map(shown, range(len(feed.rows)))


def _with_text(sequence: Sequence, chat: ChatFormat, pictures: Pictures) -> dict[str, Any]:
    """`text` has the stretches in order, each under `context` or `trained`."""
    numbers = _numbers(sequence)
    pairs = zip(numbers["tokens"], numbers["loss_mask"], strict=True)
    stretches = []
    for is_trained, members in itertools.groupby(pairs, key=lambda pair: pair[1]):
        text = text_with_marks(as_tokens([token for token, _ in members]), pictures, chat.decode)
        stretches.append({"trained" if is_trained else "context": text})
    if processor := chat.encoder.pictures.processor:
        numbers["tokens"] = with_placeholders(sequence.tokens, processor.placeholder).tolist()
    return {"text": stretches, **numbers}
