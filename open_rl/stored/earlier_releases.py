"""What releases 0.1.0 and 0.2.0 did otherwise, for comparing a start with a run that one of them began."""

import re
from collections.abc import Iterable
from typing import Any

_FORMAT_1_RELEASES = ("0.1.0", "0.2.0")
_MADE_OTHERWISE_BY_FORMAT_1 = {
    "rewritten for the template",
    "rows share a text",
    "has functions",
    "has a total",
    "has a graded layout",
}
"""Remarks on data whose prompts were others in version 1, with no setting that gives those."""
_SHAREGPT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["']from["']""")


def may_have_had_these_rows(
    name: str,
    reader: str,
    before: dict[str, Any],
    now: dict[str, Any],
    rows: Iterable[dict[str, Any]],
    remarks: set[str],
) -> bool:
    """Whether `rows` may be the run's own, although they now give other prompts. Version 1 has no digest of them.

    They get the benefit of the doubt only if the settings `before` and `now` name the same data, and the run's release
    (`reader`) misread one of the rows. `name` is the data's setting, and `remarks` say how today's code has read them.
    """
    naming = (name, f"{name}_splits", "chat_template_name", "tokenizer_name_or_path", "system_prompt_override_file")
    if any(before.get(each, now[each]) != now[each] for each in naming):
        return False
    return bool(remarks & _MADE_OTHERWISE_BY_FORMAT_1) or (reader == "0.1.0" and any(map(_was_misread_by_0_1_0, rows)))


def _was_misread_by_0_1_0(row: dict[str, Any]) -> bool:
    cells = {re.sub(r"[\s-]+", "_", str(name).strip().lower()): cell for name, cell in row.items() if cell is not None}
    if cells.keys() & {"conversations", "tools", "chat_template_kwargs", "final_answer", "test_list", "entry_point"}:
        return True
    if str(cells.get("solution")).count("\\boxed") > 1:  # It took the last box alone.
        return True
    for cell in cells.values():
        if isinstance(cell, str) and (_SHAREGPT_AS_TEXT.match(cell) or "tool_calls" in cell):
            return True
        # It dropped all of a message but its role and content.
        for turn in cell if isinstance(cell, list) else ():
            if isinstance(turn, dict) and "role" in turn and len(turn) > 2:
                return True
    return False


def what_was_not_recorded(release: str) -> str | None:
    """Returns a notice of the changes that cannot be seen in a run of this release, if there are any."""
    if release not in _FORMAT_1_RELEASES:
        return None
    return (
        f"Release {release} recorded neither code nor teacher, and kept the settings in config.yaml alone. "
        "An edit of any of those since then cannot be seen."
    )


def corrections_since(reader: str, settings: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Returns what is done otherwise today with no setting for the old way: its name, the old way and the new."""
    corrections = []
    if reader == "0.1.0":
        corrections += [
            ("The end of a sample", "the model's stop ids alone", "also the end of the template's turn"),
            ("The text of a sample", "without any special token", "with tags such as <think>"),
        ]
    if reader not in _FORMAT_1_RELEASES:
        return corrections
    if settings.get("loss_denominator") == "sequence" and settings.get("callbacks"):
        corrections.append(("An episode that a callback masks wholly", "counted in the loss's mean", "left out of it"))
    if settings.get("llm_judge_model"):
        corrections.append(("An answer that the judge refuses or cannot grade", "unscored", "wrong"))
    if settings.get("teacher_name_or_path"):
        corrections.append(("A teacher's other token for the end of a turn", "taught as text", "taken as the end"))
    return corrections
