"""What a run's page opens with: a few sentences, a table of the eval's parts, and prompts before and after."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from open_rl.analysis.stored_samples import eval_files
from open_rl.errors import InputError
from open_rl.report import sentences
from open_rl.report.charts import has_verdicts, largest_k
from open_rl.report.curves import UNSOLVED, Metrics, numbers_of
from open_rl.report.evals import EvalFile, Evals, shown_prompts
from open_rl.report.wording import direction_of, listed, number_figures, percent, share_figures, two_numbers
from open_rl.stored.effects import DATA, EVAL_DATA
from open_rl.stored.folder import RunFolder
from open_rl.stored.record import UNSET, RunRecord

_SCORING_SETTINGS = re.compile(r"reward|verif|judge|penalty|environment|agent|tools|^code_")
_EMPTY_SUMMARY: dict[str, Any] = {"sentences": [], "notes": [], "parts": [], "prompts": []}


def summary_of(
    folder: RunFolder, metrics: Metrics, settings: dict[str, Any], record: RunRecord | None, most_characters: int
) -> dict[str, Any]:
    files = eval_files(folder.path)
    about_loss = list(_loss_sentences(metrics))
    if not files:
        opening = about_loss or list(_why_no_samples(metrics, settings))
        return _EMPTY_SUMMARY | {"sentences": [*opening, *_training_sentences(metrics)]}
    first, last = min(files), max(files)
    at_both = {name: series for name, series in metrics.items() if first in series and last in series}
    try:
        summary = _compare_evals(
            EvalFile.of(first, files[first]),
            EvalFile.of(last, files[last]),
            logs_verdicts=has_verdicts(list(metrics), "eval/"),
            noun="held-out prompt" if _is_held_out(settings, record) else "eval prompt",
            samples_each=largest_k(at_both, "eval/"),
            most_characters=most_characters,
        )
    except (InputError, OSError) as error:  # The curves are still worth having.
        return _EMPTY_SUMMARY | {"sentences": [f"The evals cannot be compared. {error}"]}

    headline, *rest = summary["sentences"]
    changes = [change.name for change in record.changes if first <= change.step < last] if record else []
    if names := [f"`{name}`" for name in dict.fromkeys(changes) if _SCORING_SETTINGS.search(name)]:
        rest.insert(0, f"{listed(names)} changed between the two evals, so they may not be scored alike.")
    return summary | {"sentences": [headline, *rest, *about_loss]}


@functools.lru_cache(maxsize=1)  # A live run writes its page many times between two evals.
def _compare_evals(
    first: EvalFile, last: EvalFile, logs_verdicts: bool, noun: str, samples_each: int, most_characters: int
) -> dict[str, Any]:
    evals = Evals(first, last, logs_verdicts)
    kind, parts = evals.parts
    rows = []
    for name, is_judged, change in parts:
        figures = share_figures(change) if is_judged else number_figures(change)
        row = {"name": name, "prompts": change.prompts, "measure": "correct" if is_judged else "reward"}
        rows.append(row | figures._asdict() | {"direction": direction_of(change)})
    return {
        "sentences": sentences.of_evals(evals, noun, samples_each),
        "notes": list(sentences.left_out(evals)),
        "steps": [first.step, last.step] if evals.are_two else [last.step],
        "kind_of_part": kind,
        "parts": rows,
        "outcomes": Counter(map(evals.outcome_of, evals.pairing.prompts)),
        "prompts": shown_prompts(evals, most_characters),
    }


def _is_held_out(settings: dict[str, Any], record: RunRecord | None) -> bool:
    """Whether all eval rows were kept out of training. That takes `hold_out_eval`, and two different sets of data."""
    if record is None or not settings.get("hold_out_eval"):
        return False
    contents = record.identity.contents
    if contents.get(EVAL_DATA, UNSET).fingerprint == contents.get(DATA, UNSET).fingerprint:
        return False
    for name, value in settings.items():
        task, _, own_name = name.rpartition(".")
        if own_name == "hold_out_eval" and not value:
            return False
        if task and own_name == EVAL_DATA and value == settings.get(f"{task}.{DATA}"):
            return False
    return True


def _loss_sentences(metrics: Metrics) -> Iterator[str]:
    """Yields the sentences about the eval of SFT or DPO. It keeps only its means, so there is no interval."""
    losses = numbers_of(metrics.get("eval/loss", {}))
    if not losses:
        return
    first, last, lowest = min(losses), max(losses), min(losses, key=losses.__getitem__)
    if first == last:
        yield f"At step {last:,}, the eval's loss is {losses[last]:,.6g}. There is no other eval to compare it with."
        return
    yield f"From step {first:,} to step {last:,}, the eval's loss went {two_numbers(losses[first], losses[last])}."
    if lowest not in (first, last) and losses[lowest] < losses[last]:
        yield f"It was lowest at step {lowest:,}, with {losses[lowest]:,.6g}."
    ranked = numbers_of(metrics.get("eval/accuracy", {}))
    if first in ranked and last in ranked:
        yield f"The share of pairs ranked rightly went from {percent(ranked[first])} to {percent(ranked[last])}."


def _why_no_samples(metrics: Metrics, settings: dict[str, Any]) -> Iterator[str]:
    if any(name.startswith("eval/") for name in metrics):
        yield "This folder has no samples in evals/, so only the curves show how the evals went."
    elif any(value for name, value in settings.items() if name.endswith((EVAL_DATA, "holdout_share"))):
        yield "No eval has been run so far, so nothing here says whether the model is better on new prompts."
    else:
        yield (
            "This run has no eval, so nothing here says whether the model is better on new prompts. "
            f"`{EVAL_DATA}` or `holdout_share` gives it one."
        )


def _training_sentences(metrics: Metrics) -> Iterator[str]:
    """Compares the first quarter of the steps with the last. Their prompts differ, so there is no interval."""
    steps = [step for step in metrics.get("step", ()) if step > 0]
    if len(steps) < 2:
        return
    count = max(1, len(steps) // 4)

    def ends(name: str) -> tuple[float, float] | None:
        values = numbers_of(metrics.get(name, {}))
        early = [values[step] for step in steps[:count] if step in values]
        late = [values[step] for step in steps[-count:] if step in values]
        return (fmean(early), fmean(late)) if early and late else None

    changes = []
    if has_verdicts(list(metrics), "") and (unsolved := ends(UNSOLVED)):
        changes.append(f"the share of right answers went from {percent(1 - unsolved[0])} to {percent(1 - unsolved[1])}")
    if rewards := ends("scores"):
        changes.append(f"the mean reward went {two_numbers(*rewards)}")
    elif "sampler/entropy" not in metrics and (losses := ends("loss/total_avg")):
        changes.append(f"the loss went {two_numbers(*losses)}")
    if lengths := ends("val/sequence_lengths"):
        changes.append(f"an answer's mean length went from {lengths[0]:,.1f} to {lengths[1]:,.1f} tokens")
    if changes:
        span = "the first step to the last" if count == 1 else f"the first {count:,} steps to the last {count:,}"
        yield f"In training, from {span}, {listed(changes)}."
