"""Describes a sample for a line of the traces or the evals: how it was judged, and its pictures."""

import dataclasses
from typing import Any

from open_rl.data.prompts import Prompt
from open_rl.data.sections import with_its_opening, without_thinking
from open_rl.pictures.tokens import with_placeholders
from open_rl.rewards.missing_answer import LACKS_AN_ANSWER
from open_rl.types import Sample, Score, Turn

# The endings of the metrics that a verifier's verdict, or a function's own, is logged under.
_VERDICTS = ("_correct_rate", "_correct", "_acc")


def verdict_fields(sample: Sample, opens_thinking: bool) -> dict[str, Any]:
    return {
        "correct": sample.score.correct,
        "has_verdict": has_verdict(sample.score),
        "malformed": is_malformed(sample, opens_thinking),
    }


def picture_fields(prompt: Prompt) -> dict[str, Any]:
    """Names the row's pictures as a data file would. One that came during an episode has only its mark."""
    paths = [picture.path for picture in prompt.example.shown_pictures]
    return {"images": paths} if paths else {}


def with_processors_tokens(sample: Sample, prompt: Prompt) -> Sample:
    """Returns the sample with the ids that transformers would be given."""
    if not sample.pictures:
        return sample
    turns = [Turn(with_placeholders(turn.prompt, prompt.placeholder), turn.completion) for turn in sample.turns]
    return dataclasses.replace(sample, turns=turns)


def has_verdict(score: Score) -> bool:
    return any(name.endswith(_VERDICTS) for name in score.metrics)


def is_malformed(sample: Sample, opens_thinking: bool) -> bool:
    """Whether a sample that ended by itself lacks the form that was asked for, whatever its content is worth."""
    if sample.finish_reason == "length":
        return False
    metrics = sample.score.metrics
    if metrics.get("format_rate") == 0 or any(value for name, value in metrics.items() if name.endswith("_malformed")):
        return True
    if sample.interaction and sample.interaction.counts["failures_malformed"]:
        return True
    if sample.score.correct or sample.score.reward is None:
        return False

    # Each verifier that the sample has failed can tell a missing answer from a wrong one.
    checks = [lacks for name, lacks in LACKS_AN_ANSWER.items() if metrics.get(f"{name}_correct_rate") == 0]
    if sample.interaction:  # Its environment may need no closing words.
        return any(lacks(without_thinking(sample.last_reply)) for lacks in checks)
    answer = without_thinking(with_its_opening(sample.text, opens_thinking))
    return not answer.strip() or any(lacks(answer) for lacks in checks)
