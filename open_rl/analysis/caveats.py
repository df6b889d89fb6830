"""Finds all that differs between two sides beside their models, so that it is never compared in silence."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from open_rl.analysis.pairing import PairedPrompt, Pairing
from open_rl.analysis.sides import NamedEval, Side
from open_rl.analysis.stored_samples import StoredSample
from open_rl.stored import effects
from open_rl.stored.folder import RunFolder


def caveats(a: Side, b: Side, pairing: Pairing) -> list[str]:
    evals = [*a, *b]
    found = [
        *_about_prompts(evals, pairing),
        *_about_sampling(evals, pairing),
        *_about_scoring(evals, pairing),
        *_about_runs(a, b),
    ]
    return list(dict.fromkeys(found))


def _about_prompts(evals: list[NamedEval], pairing: Pairing) -> Iterator[str]:
    compared = len(pairing.prompts)
    if pairing.unshared:
        yield (
            f"The evals are of different prompts. Only the {compared:,} that all of them have are compared, "
            f"and {pairing.unshared:,} are left out."
        )
    if repeated := sum(map(_is_in_several_rows, pairing.prompts)):
        yield f"Several rows repeat {repeated:,} of the prompts. Each prompt counts once, with all of its samples."
    if count := _count_differing(pairing, lambda sample: sample.columns_digest):
        yield f"The rows of {count:,} episodes have the same prompt, but differ in other columns."
    if count := _count_differing(pairing, lambda sample: sample.tokens_digest):
        yield (
            f"The models were given other tokens for {count:,} of the prompts. The chat template, the system prompt, "
            "the tools, an episode's opening or the tokenizer differ."
        )


def _is_in_several_rows(prompt: PairedPrompt) -> bool:
    for samples in prompt.by_eval:
        rows = {(sample.task, sample.row) for sample in samples}
        if len(rows) > 1:
            return True
    return False


def _about_sampling(evals: list[NamedEval], pairing: Pairing) -> Iterator[str]:
    for each in evals:
        if any(sample.sampling is None for sample in each.samples):
            yield f"{each.name} does not say how it was sampled. Check that its temperature and length are the same."
    names = dict.fromkeys(name for each in evals for sample in each.samples for name in sample.sampling or ())
    for name in names:
        setting = functools.partial(_sampling_setting, name)
        if _count_differing(pairing, setting):
            shown_name = "response_length" if name == "max_tokens" else name
            yield f"The sampling differs: {shown_name} is {_each_evals_values(evals, pairing, setting)}."
    if _count_differing(pairing, lambda sample: sample.is_episode):
        yield "Some prompts were played as episodes in one eval, and answered in one turn in another."


def _about_scoring(evals: list[NamedEval], pairing: Pairing) -> Iterator[str]:
    for each in evals:
        if count := sum(sample.reward is None for sample in each.samples):
            yield f"In {each.name}, {count:,} of {len(each.samples):,} samples are unscored, and are left out."
    if pairing.unscored:
        yield f"Some eval has no scored sample of {pairing.unscored:,} of the prompts, which are left out."
    if count := _count_differing(pairing, lambda sample: json.dumps(sample.ground_truth, sort_keys=True)):
        yield f"The ground truth differs for {count:,} of the prompts."

    # A function may leave its term out for some samples, so only whole evals are held against each other.
    terms = [{name for sample in samples for name in sample.terms} for samples in pairing.by_eval]
    if len({frozenset(own) for own in terms if own}) > 1:
        listed = (f"{' + '.join(sorted(own))} in {each.name}" for each, own in zip(evals, terms, strict=True) if own)
        yield f"The rewards have other terms: {', '.join(listed)}."
    if any(sample.has_verdict is False and not sample.failure for samples in pairing.by_eval for sample in samples):
        yield (
            "Some samples were judged by no verifier, and by no reward function that returns `correct`. "
            "For those, correct is inferred from a reward of at least 1. Return `correct` to decide it."
        )


def _about_runs(a: Side, b: Side) -> Iterator[str]:
    if {each.path.resolve() for each in a} & {each.path.resolve() for each in b}:
        yield "The same eval is on both sides."
    if len(a) == len(b) == 1 and a[0].is_another_seed_of(b[0]):
        yield "These runs differ only in their seed, so this shows how much seeds differ."
    for side in (a, b):
        seeds = Counter(each.settings[effects.SEED] for each in side if effects.SEED in each.settings)
        if max(seeds.values(), default=0) > 1:
            yield "Evals on one side have the same seed. They are not independent, so the interval is too narrow."
        if len({each.step for each in side if each.run}) > 1:
            yield f"The seeds of one side are at different steps: {', '.join(each.name for each in side)}."
        for each in side:
            record = RunFolder(each.run).read_record() if each.run and not each.is_step_given else None
            if record and record.finished_at is None:
                yield f"{each.run} has not finished. Its latest eval, of step {each.step}, is compared."


def _count_differing(pairing: Pairing, read: Callable[[StoredSample], Any]) -> int:
    """Returns for how many prompts two evals disagree on a value. None stands for one that is unknown."""
    count = 0
    for prompt in pairing.prompts:
        by_eval = [frozenset(map(read, samples)) - {None} for samples in prompt.by_eval]
        distinct = {values for values in by_eval if values}
        if len(distinct) > 1:
            count += 1
    return count


def _each_evals_values(evals: list[NamedEval], pairing: Pairing, read: Callable[[StoredSample], str | None]) -> str:
    parts = []
    for each, samples in zip(evals, pairing.by_eval, strict=True):
        if values := sorted(filter(None, set(map(read, samples)))):
            parts.append(f"{' or '.join(values)} in {each.name}")
    return ", and ".join(parts)


def _sampling_setting(name: str, sample: StoredSample) -> str | None:
    """Returns a setting with which a sample was drawn, as text. None if its line does not say."""
    value = (sample.sampling or {}).get(name)
    if value is None:
        return None
    return f"{value:.12g}" if isinstance(value, int | float) else json.dumps(value)
