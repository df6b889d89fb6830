"""The groups of samples that the page holds: a few of each of some steps."""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from open_rl.analysis.stored_samples import read_samples
from open_rl.report.curves import is_number
from open_rl.stored.folder import RunFolder, numbered

T = TypeVar("T")
Line = dict[str, Any]
"""A line of the run's samples, traces or evals."""

_MOST_STEPS = 16
_MOST_GROUPS = 3
_LONGEST_TEXT = 4000


def training_groups(folder: RunFolder, settings: dict[str, Any], most_characters: int) -> list[dict[str, Any]]:
    """Returns groups of steps from all over the run. The first and the last step are always among them."""
    files = numbered(folder.samples) or numbered(folder.traces)
    groups: list[dict[str, Any]] = []
    characters = 0
    for place, step in enumerate(_coarse_to_fine(list(files))[:_MOST_STEPS]):
        if place >= 2 and characters > most_characters:
            break
        by_group = defaultdict(list)
        for _, line, _ in read_samples(files[step]):
            by_group[line.get("group")].append(line)
        chosen = few_of_each(
            list(by_group.values()),
            task_of=lambda lines: lines[0].get("task"),
            has_failure=lambda lines: any("failure" in line for line in lines),
        )
        limit = characters + most_characters / 2
        for lines in chosen:
            groups.append(group_of(lines, step, settings))
            characters += size_of(groups[-1])
            if characters > limit:
                break
    return sorted(groups, key=lambda group: -group["step"])


def _coarse_to_fine(steps: list[int]) -> list[int]:
    """Orders the steps so that any first few are spread evenly: both ends, the middle, the quarters, and so on."""
    if not steps:
        return []
    shares = [0.0, 1.0]
    for parts in (2, 4, 8, 16, 32):
        shares += [odd / parts for odd in range(1, parts, 2)]
    ordered = [steps[round(share * (len(steps) - 1))] for share in shares]
    return list(dict.fromkeys(ordered))


def few_of_each(groups: list[T], task_of: Callable[[T], object], has_failure: Callable[[T], bool]) -> list[T]:
    """Returns the first few groups of each task, and one with a failure if none of those has any."""
    by_task = defaultdict(list)
    for group in groups:
        by_task[task_of(group)].append(group)
    most = _MOST_GROUPS if len(by_task) == 1 else 2
    chosen = []
    for own in by_task.values():
        chosen += own[:most]
        if not any(map(has_failure, own[:most])):
            chosen += [group for group in own[most:] if has_failure(group)][:1]
    return chosen


def size_of(group: dict[str, Any]) -> int:
    return len(json.dumps(group))


def group_of(lines: list[Line], step: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns one prompt with its samples, the best first."""
    first = lines[0]
    messages = first.get("messages") or [{"role": "prompt", "content": first.get("prompt") or ""}]
    truth = first.get("ground_truth")
    samples = [_sample(line, _why_untrained(line, lines, settings)) for line in lines]
    samples.sort(key=lambda sample: math.inf if sample["reward"] is None else -sample["reward"])
    return {
        "step": step,
        "task": str(first.get("task", "default")),
        "prompt": [{"role": str(turn.get("role")), "text": _shortened(turn.get("content"))} for turn in messages],
        "truth": _shortened(truth),
        "samples": samples,
    }


def _sample(line: Line, why_untrained: str) -> dict[str, Any]:
    sample = {
        "reward": _number(line.get("reward")),
        "correct": line.get("correct"),
        "terms": {name: _number(value) for name, value in (line.get("rewards") or {}).items()},
        "roles": {name: _number(value) for name, value in (line.get("roles") or {}).items()},
        "advantage": _number(line.get("advantage")) if line.get("trained_tokens") else None,
        "tokens": len(line["completion_tokens"]) if "completion_tokens" in line else line.get("length"),
        "cut": line.get("finish_reason") == "length",
        "malformed": bool(line.get("malformed")),
        "failure": _shortened(line.get("failure")),
        "blame": line.get("blame"),
        "untrained": why_untrained,
    }
    if "conversation" in line:
        return sample | {"conversation": _conversation(line), "ending": _ending(line)}
    return sample | {"text": _shortened(line.get("completion"))}


def _why_untrained(line: Line, group: list[Line], settings: dict[str, Any]) -> str:
    if line.get("trained_tokens") != 0:
        return ""
    if line.get("reward") is None:
        return "it has no reward"
    has_equal_rewards = len({other["reward"] for other in group if other.get("reward") is not None}) == 1
    if line.get("filtered", has_equal_rewards):
        return "its group's rewards are all equal"
    if line.get("finish_reason") == "length" and settings.get("mask_truncated_completions"):
        return "mask_truncated_completions leaves it out"
    return "all its tokens are masked"


def _conversation(line: Line) -> list[dict[str, Any]]:
    """Returns an episode's messages, each with whether the model wrote it, and whether it was trained on."""
    opening = [{"role": "opening", "content": line["opening"]}] if line.get("opening") else []
    untrained_seats = [role for role, reward in (line.get("roles") or {}).items() if reward is None]
    messages = []
    for message in [*opening, *line["conversation"]]:
        role = message["role"]
        if message.get("name"):
            role += f": {message['name']}"
        if "seat" in message:
            role += f" ({message['seat']})"
        is_sampled = "sampled" in message
        is_trained = is_sampled and bool(line.get("trained_tokens")) and message.get("seat") not in untrained_seats
        text = _shortened(message.get("sampled", message.get("content")))
        messages.append({"role": role, "text": text, "sampled": is_sampled, "trained": is_trained})
    return messages


def _ending(line: Line) -> str:
    if line.get("episode_failed"):
        return "The episode ended with a failure."
    is_cut_off = line.get("finish_reason") == "length"
    if line.get("hit_max_steps"):
        return f"The episode ended at max_steps{', with its last turn cut off' if is_cut_off else ''}."
    if is_cut_off:
        return "The episode ended with its last turn cut off, or with no tokens left."
    return "The episode came to its own end." if "hit_max_steps" in line else ""  # Older lines do not say.


def _number(value: Any) -> float | None:
    return value if is_number(value) else None


def _shortened(value: Any) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if len(text) <= _LONGEST_TEXT:
        return text
    half = _LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
