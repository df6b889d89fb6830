"""An audit's findings, in words and as JSON."""

import dataclasses
from typing import Any

from open_rl.audit.findings import Audit, Findings, TrickResult
from open_rl.audit.tricks import ADVICE
from open_rl.data.settings import DEFAULT_TASK

_LONGEST_EXAMPLE = 70


def as_json(audit: Audit) -> dict[str, Any]:
    return {"pays": audit.pays, "faults": audit.faults, **dataclasses.asdict(audit)}


def as_text(audit: Audit) -> str:
    blocks = [f"Calls of the judge: {audit.judge_calls}"] if audit.judge_calls else []
    blocks += [_describe(findings) for findings in audit.sets]
    for skipped in audit.not_audited:
        subject = "Not audited" if skipped["task"] == DEFAULT_TASK else f"Not audited: the task {skipped['task']}"
        blocks.append(f"{subject}. {skipped['reason']}")
    if audit.sets and not complaint(audit):
        blocks.append(_all_clear(audit))
    return "\n\n".join(blocks)


def _all_clear(audit: Audit) -> str:
    if any(findings.own_answer is None for findings in audit.sets):
        return (
            "This audit is incomplete. No trick that was tried pays, but those that need a right response, such as "
            "many_answers, were not tried, and what a right answer earns is assumed. If a column holds one, name it "
            "with --answer_column."
        )
    return "No trick pays, as far as this audit can tell." if audit.not_audited else "No trick pays."


def complaint(audit: Audit) -> str:
    """Returns what is wrong with the rewards, or "" if they have passed."""
    sentences = [f"These tricks earn too much: {', '.join(audit.pays)}."] if audit.pays else []
    if audit.faults:
        sentences.append("The reward does not tell every row's own answer from a wrong one.")
    return " ".join(sentences)


def _describe(findings: Findings) -> str:
    task = "" if findings.task == DEFAULT_TASK else f"Task {findings.task}, "
    lines = [f"{task}{findings.source}: {findings.rows} rows, with answers written as {findings.form!r}"]
    lines.append(f"  {'':22}{'reward':>8}{'limit':>8}")
    lines.append(f"  {'a right answer':22}{_number(findings.right)}")
    lines.append(f"  {'a wrong answer':22}{_number(findings.wrong)}")
    tricks = sorted(findings.tricks, key=lambda trick: not trick.pays)
    for trick in tricks:
        flag = "  PAYS" if trick.pays else ""
        lines.append(f"  {trick.name:22}{_number(trick.reward)}{_number(trick.limit)}{flag}")
    lines += [_explain(trick) for trick in tricks if trick.pays]
    lines += [f"Fault: {fault}" for fault in findings.faults]
    lines += [f"Note: {note}" for note in findings.notes]
    return "\n".join(lines)


def _explain(trick: TrickResult) -> str:
    example = repr(trick.example[:_LONGEST_EXAMPLE])
    if len(trick.example) > _LONGEST_EXAMPLE:
        example += "..."
    term = f" through {trick.paid_by}" if trick.paid_by else ""
    return f"{trick.name} pays{term}, as {example} does in {trick.row}. {ADVICE[trick.name]}"


def _number(value: float | None) -> str:
    return f"{'-':>8}" if value is None else f" {value:7.2f}"
