"""Reads stored samples: a run's evals and traces, and files from `open-rl eval --samples`."""

import dataclasses
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from open_rl.data.settings import DEFAULT_TASK
from open_rl.errors import InputError
from open_rl.files import short_digest
from open_rl.stored import migrations
from open_rl.stored.folder import RunFolder, numbered

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class StoredSample:
    """One line of such a file, without its tokens. What a line does not say is None, or empty."""

    prompt: str = ""
    """In an eval, the text of the row's messages. In a trace, it has been through the chat template."""
    completion: str = ""
    ground_truth: Any = None
    reward: float | None = None
    """None for an unscored sample, which says nothing about the model."""
    correct: bool | None = None
    terms: dict[str, float] = field(default_factory=dict)
    """Each term's share of the reward."""
    roles: dict[str, float | None] = field(default_factory=dict)
    """Each role's reward, where an episode gives them apart."""
    length: int = 0
    """In sampled tokens."""
    is_cut_off: bool = False
    is_malformed: bool = False
    failure: str | None = None
    blame: str | None = None
    has_verdict: bool | None = None
    """Whether a verifier or a function's `correct` has judged it. If not, `correct` only means a reward of 1."""
    task: str = DEFAULT_TASK
    dataset: str = ""
    data_source: str = ""
    row: int | None = None
    sampling: dict[str, Any] | None = None
    is_episode: bool = False
    messages_digest: str = ""
    """A digest of the row's messages, by which the same prompt is found in another eval."""
    columns_digest: str | None = None
    """A digest of an episode's whole row, since its environment sees every column."""
    tokens_digest: str | None = None
    """A digest of the prompt's tokens."""

    @classmethod
    def of(cls, line: dict[str, Any]) -> "StoredSample":
        messages = line.get("messages") or []
        reward = line.get("reward")
        tokens = line.get("prompt_tokens")
        prompt = "\n\n".join(str(turn.get("content") or "") for turn in messages) or str(line.get("prompt") or "")
        turns = [[turn.get("role"), turn.get("content")] for turn in messages]
        return cls(
            prompt=prompt,
            completion=str(line.get("completion") or ""),
            ground_truth=line.get("ground_truth"),
            reward=float(reward) if reward is not None and math.isfinite(reward) else None,
            correct=None if line.get("correct") is None else bool(line["correct"]),
            terms={name: float(share) for name, share in (line.get("rewards") or {}).items()},
            roles=dict(line.get("roles") or {}),
            length=len(line.get("completion_tokens") or ()) or int(line.get("length", 0)),
            is_cut_off=line.get("finish_reason") == "length",
            is_malformed=bool(line.get("malformed")),
            failure=str(line["failure"]) if line.get("failure") else None,
            blame=line.get("blame"),
            has_verdict=line.get("has_verdict"),
            task=str(line.get("task", DEFAULT_TASK)),
            dataset=str(line.get("dataset", "")),
            data_source=str(line.get("data_source", "")),
            row=None if line.get("row") is None else int(line["row"]),
            sampling=dict(line["sampling"]) if line.get("sampling") else None,
            is_episode="conversation" in line,
            messages_digest=short_digest(json.dumps(turns or prompt)),
            columns_digest=line.get("columns_digest"),
            tokens_digest=short_digest(msgspec.json.encode(tokens)) if tokens else None,
        )


def eval_files(run: Path) -> dict[int, Path]:
    """Returns a run's evals, by rising step."""
    return numbered(RunFolder(run).evals)


def read_eval(path: Path, with_completions: bool = True) -> list[StoredSample]:
    """Returns an eval's samples. Without their completions, a file of any size takes little memory."""
    usual_sampling = migrations.sampling_of_eval(path)
    prompts: dict[str, str] = {}
    samples = []
    for number, line, sample in read_samples(path):
        if sample.correct is None or "reward" not in line or not ("messages" in line or sample.prompt):
            raise InputError(
                f"{path}, line {number} is no sample of an eval, which has messages, reward and correct. "
                "Give a file from `open-rl eval --samples`, or from a run's evals folder."
            )
        samples.append(
            dataclasses.replace(
                sample,
                prompt=prompts.setdefault(sample.prompt, sample.prompt),  # A prompt's samples share one copy.
                completion=sample.completion if with_completions else "",
                sampling=sample.sampling or usual_sampling,
            )
        )
    return samples


def read_samples(path: Path) -> Iterator[tuple[int, dict[str, Any], StoredSample]]:
    """Yields each line's number, its fields and its sample, one line at a time.

    A last line that was cut short, as by a copy that is still under way, is left out with a warning.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    with file:
        for number, text in enumerate(file, 1):
            if text.isspace():
                continue
            try:
                line = _decoded(text)
                sample = StoredSample.of(line)
            except (ValueError, TypeError, AttributeError, RecursionError):
                if text.endswith(b"\n") or number == 1:
                    raise InputError(
                        f"{path}, line {number} is damaged, or is no sample in JSON. Mend or remove that line."
                    ) from None
                log.warning("%s ends within line %d, which is left out.", path, number)
                return
            yield number, line, sample


def _decoded(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return json.loads(text)  # It is slower, but takes NaN and half of a Unicode character.
