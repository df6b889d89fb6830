"""The sentences that a run's page opens with. Each says only what the run's files show."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from open_rl.analysis.intervals import Difference, paired_difference
from open_rl.analysis.pairing import PairedPrompt, Pairing, correctness, reward
from open_rl.analysis.stored_samples import StoredSample
from open_rl.report.breakdown import Breakdown, break_down
from open_rl.report.evals import Evals
from open_rl.report.phrases import NUMBER, Phrase, changed_phrases
from open_rl.report.wording import (
    Figures,
    counted,
    direction_of,
    listed,
    number_figures,
    percent,
    points,
    share_figures,
)

_SMALLEST_PART = 0.0005
"""Less than this would be shown as 0.0 points."""
_MOST_NAMED = 4
_MOST_DISTINCT_SCORES = 3
"""A function that passes or fails an answer has few values, such as 0, 0.1 for the form, and 1."""


def of_evals(evals: Evals, noun: str, samples_each: int) -> list[str]:
    """Returns the sentences about the evals, the headline first.

    `noun` is what to call a prompt, and `samples_each` is the evals' `eval_pass_at_k`.
    """
    if not evals.pairing.prompts:
        return [f"No sample of the eval at step {evals.last.step:,} has a reward, so it says nothing of the model."]
    if not evals.are_two:
        return list(_of_one_eval(evals, noun, samples_each))

    other_sampling = _other_sampling(evals.pairing.prompts)
    if evals.judged:
        change = Pairing(evals.judged).difference(correctness)
        sentences = [
            _headline(evals, _judged_prompts(evals, noun), "share of right answers", change, share_figures(change)),
            other_sampling,
            _where_from(evals.judged, change, may_credit_brevity=not other_sampling),
            _reward_beside(evals.judged, change),
            _pass_at_k(evals.judged, samples_each),
            *_further_rewards(_role_rewards(evals.pairing)),
        ]
    else:
        (measure, change), *further = _role_rewards(evals.pairing) or [_mean_reward(evals.pairing)]
        sentences = [
            _headline(evals, counted(change.prompts, noun), measure, change, number_figures(change)),
            *_further_rewards(further),
            other_sampling,
            "No verifier or `correct` value calls these answers right or wrong, so read some to see what the reward "
            "pays for.",
            *_by_a_top_score(evals.pairing, samples_each, may_credit_brevity=not other_sampling),
        ]
    sentences += [_by_part(evals), _length(evals.pairing), *_phrases(evals.pairing.prompts)]
    return [sentence for sentence in sentences if sentence]


def _by_a_top_score(pairing: Pairing, k: int, may_credit_brevity: bool) -> list[str]:
    """Describes the change in correctness, for evals where `correct` coincides with one function's top score."""
    samples = [sample for own in pairing.by_eval for sample in own]
    for name in sorted(samples[0].terms):
        scores = [sample.terms.get(name, -math.inf) for sample in samples]
        top = max(scores)
        is_the_verdict = [score == top for score in scores] == [sample.correct for sample in samples]
        if is_the_verdict and 1 < len(set(scores)) <= _MOST_DISTINCT_SCORES:
            change = pairing.difference(correctness)
            return [
                f"If the top score of `{name}` means that an answer is right, the share of right answers "
                f"{_clause(change, share_figures(change))}.",
                _where_from(pairing.prompts, change, may_credit_brevity),
                _pass_at_k(pairing.prompts, k),
            ]
    return []


def _mean_reward(pairing: Pairing) -> tuple[str, Difference]:
    return "mean reward", pairing.difference(reward)


def _role_rewards(pairing: Pairing) -> list[tuple[str, Difference]]:
    """Returns the change in each role's reward. Where roles play against each other, their mean says little."""

    def earned(samples: list[StoredSample], role: str) -> list[float]:
        return [own for sample in samples if (own := sample.roles.get(role)) is not None]

    found = []
    for role in sorted({role for prompt in pairing.prompts for sample in prompt.b[0] for role in sample.roles}):
        means_before, means_after = [], []
        for prompt in pairing.prompts:
            before, after = earned(prompt.a[0], role), earned(prompt.b[0], role)
            if before and after:
                means_before.append(fmean(before))
                means_after.append(fmean(after))
        if means_before:
            found.append((f"mean reward of the role {role}", paired_difference(means_before, means_after)))
    return found


def _further_rewards(rewards: list[tuple[str, Difference]]) -> list[str]:
    return [f"The {measure} {_clause(change, number_figures(change))}." for measure, change in rewards]


def _judged_prompts(evals: Evals, noun: str) -> str:
    prompts = counted(len(evals.judged), noun)
    return prompts if len(evals.judged) == len(evals.pairing.prompts) else f"the {prompts} with a right answer to check"


def _headline(evals: Evals, prompts: str, measure: str, change: Difference, figures: Figures) -> str:
    before = f"{figures.before} at step {evals.first.step:,}"
    after = f"{figures.after} at step {evals.last.step:,}"
    detail = _change_with_interval(figures)
    if change.is_clear:
        return f"On {prompts}, the {measure} {direction_of(change)} from {before} to {after} {detail}."
    return f"On {prompts}, the {measure} did not clearly change: it was {before} and {after} {detail}."


def _change_with_interval(figures: Figures) -> str:
    return f"({figures.change}; 95% interval {figures.interval})"


def _clause(change: Difference, figures: Figures) -> str:
    if change.is_clear:
        return f"{direction_of(change)} from {figures.before} to {figures.after} {_change_with_interval(figures)}"
    return f"did not clearly change, from {figures.before} to {figures.after} {_change_with_interval(figures)}"


def _other_sampling(prompts: list[PairedPrompt]) -> str:
    changes = {}
    for prompt in prompts:
        before = prompt.a[0][0].sampling or {}
        after = prompt.first.sampling or {}
        for name in sorted(before.keys() & after.keys()):
            if before[name] != after[name]:
                changes[name] = f"`{name}` went from {before[name]} to {after[name]}"
    if not changes:
        return ""
    how = listed(list(changes.values())).replace("max_tokens", "response_length")
    return f"The two evals were sampled differently ({how}), so this is not the model's doing alone."


def _where_from(prompts: list[PairedPrompt], change: Difference, may_credit_brevity: bool) -> str:
    """Says which kinds of wrong answer a change comes from. A change that may be chance gets no sentence."""
    if not change.is_clear:
        return ""
    parts = break_down(prompts)
    is_gain = change.difference > 0
    whole = "gain" if is_gain else "loss"
    if max(abs(parts.cut_off), abs(parts.malformed)) < _SMALLEST_PART:
        knows_form = all(sample.has_verdict is not None for sample in prompts[0].a[0])  # Older evals do not say.
        kinds = "cut off or malformed" if knows_form else "cut off"
        return f"On balance, none of the {whole} comes from answers that {_were_or_are(kinds, is_gain)}."

    account = _account(parts, change.difference)
    shares = {kind: round(part / change.difference, 6) for kind, part in parts._asdict().items()}
    main_kinds = [kind for kind, share in shares.items() if share > 0.5]  # Two, if a third works against them.
    if main_kinds == ["cut_off"]:
        is_briefer = Pairing(prompts).difference(lambda sample: sample.length).high < 0
        if not is_gain:
            cause = "answers being cut off"
        elif is_briefer and may_credit_brevity:
            cause = "answering more briefly"
        else:
            cause = "answers ending in time"
        return f"Most of the {whole} comes from {cause}: of its {account}."
    if main_kinds == ["malformed"]:
        return f"Most of the {whole} comes from the form of the answers: of its {account}."
    return f"Of the {whole}'s {account}."


def _were_or_are(kind: str, is_gain: bool) -> str:
    return f"were {kind} before" if is_gain else f"are {kind} now"


def _account(parts: Breakdown, change: float) -> str:
    """Lists the kinds that add to the change, and then those that work against it."""
    is_gain = change > 0
    kinds = {
        "cut off at the length limit": parts.cut_off,
        "malformed": parts.malformed,
        "wrong in other ways": parts.other,
    }
    adding: list[str] = []
    against = []
    for kind, part in kinds.items():
        if abs(part) < _SMALLEST_PART:
            continue
        if (part > 0) != is_gain:
            against.append(f"{points(part)} for answers that {_were_or_are(kind, not is_gain)}")
        else:
            verb = "from" if adding else "are from"
            adding.append(f"{points(part)} {verb} answers that {_were_or_are(kind, is_gain)}")
    account = f"{points(change)} points, {', and '.join(adding)}"
    return f"{account}, less {listed(against)}" if against else account


def _reward_beside(prompts: list[PairedPrompt], in_correctness: Difference) -> str:
    """Says how the reward changed, if that is more than the change in correctness tells."""
    samples = [sample for prompt in prompts for sample in prompt.a[0] + prompt.b[0]]
    if len({(sample.correct, sample.reward) for sample in samples}) == len({sample.correct for sample in samples}):
        return ""  # The reward says no more than correctness does.
    change = Pairing(prompts).difference(reward)
    sentence = f"The mean reward {_clause(change, number_figures(change))}."
    if change.low > 0 and in_correctness.low <= 0:
        sentence += " It rose without a clear gain in right answers, so read some to see what it pays for."
    return sentence


def _at_least_once(prompts: list[PairedPrompt], k: int) -> Difference:
    """Returns the change in pass@k. As in the metrics, a prompt with fewer scored samples counts with those."""

    def estimate(samples: list[StoredSample]) -> float:
        tries = min(k, len(samples))
        wrong = sum(not sample.correct for sample in samples)
        return 1 - math.comb(wrong, tries) / math.comb(len(samples), tries)

    return paired_difference([estimate(each.a[0]) for each in prompts], [estimate(each.b[0]) for each in prompts])


def _pass_at_k(prompts: list[PairedPrompt], k: int) -> str:
    if k == 1:
        return ""
    single = share_figures(Pairing(prompts).difference(correctness))
    change = _at_least_once(prompts, k)
    return (
        f"While pass@1 went from {single.before} to {single.after}, pass@{k}, the share of prompts with a right "
        f"answer in {k} tries, {_clause(change, share_figures(change))}."
    )


def _by_part(evals: Evals) -> str:
    kind, parts = evals.parts
    if not parts:
        return ""
    by_finding = defaultdict(list)
    for name, is_judged, change in parts:
        by_finding[f"{'correctness' if is_judged else 'the reward'} {direction_of(change)}"].append(name)
    findings = []
    for finding, names in by_finding.items():
        findings.append(f"{finding} for {listed(names) if len(names) <= _MOST_NAMED else counted(len(names), kind)}")
    return f"By {kind}, {'; '.join(findings)}."


def _length(pairing: Pairing) -> str:
    length = pairing.difference(lambda sample: sample.length)
    if length.is_clear:
        became = "shorter" if length.high < 0 else "longer"
        sentence = f"Answers became {became}, from {length.a:,.1f} to {length.b:,.1f} tokens on average"
    else:
        sentence = f"Answers' mean length did not clearly change, from {length.a:,.1f} to {length.b:,.1f} tokens"
    cut_off = pairing.difference(lambda sample: sample.is_cut_off)
    if cut_off.a or cut_off.b:
        sentence += f"; {percent(cut_off.a)} were cut off before, and {percent(cut_off.b)} are now"
    return f"{sentence}."


def _phrases(prompts: list[PairedPrompt]) -> list[str]:
    before = [sample.completion for prompt in prompts for sample in prompt.a[0]]
    after = [sample.completion for prompt in prompts for sample in prompt.b[0]]
    risen, fallen = changed_phrases(before, after, len(prompts))
    if not risen and not fallen:
        return ["No phrase was found to have become clearly more or less common."]
    by_word = {"more": risen, "less": fallen}
    sentences = [f"Phrases that became {word} common: {_quoted(own)}." for word, own in by_word.items() if own]
    # The first sentence that has an N explains it.
    if any(NUMBER in phrase.text for phrase in risen):
        sentences[0] += " N is any number."
    elif any(NUMBER in phrase.text for phrase in fallen):
        sentences[-1] += " N is any number."
    return sentences


def _quoted(phrases: list[Phrase]) -> str:
    quoted: list[str] = []
    for phrase in phrases:
        shares = f"{percent(phrase.before)} to {percent(phrase.after)}"
        quoted.append(f"\u201c{phrase.text.replace(NUMBER, 'N')}\u201d ({shares}{'' if quoted else ' of answers'})")
    return listed(quoted)


def _of_one_eval(evals: Evals, noun: str, k: int) -> Iterator[str]:
    step = f"At step {evals.last.step:,}"
    if evals.judged:
        share = Pairing(evals.judged).difference(correctness).b
        yield f"{step}, {percent(share)} of the answers to {_judged_prompts(evals, noun)} are right."
        if k > 1:
            share = _at_least_once(evals.judged, k).b
            yield f"That is pass@1. In {k} tries, {percent(share)} of the prompts get a right answer (pass@{k})."
    else:
        for measure, mean in _role_rewards(evals.pairing) or [_mean_reward(evals.pairing)]:
            yield f"{step}, the {measure} on {counted(mean.prompts, noun)} is {mean.b:,.6g}."
    if evals.first != evals.last:
        yield f"The first eval, at step {evals.first.step:,}, scored none of these prompts, so no change can be told."
    elif evals.last.step == 0:
        yield "That is the starting model. There is no later eval to compare it with."
    else:
        yield "There is no earlier eval to compare it with. `eval_on_step_0` evaluates the starting model."
    samples = [sample for prompt in evals.pairing.prompts for sample in prompt.b[0]]
    length = fmean(sample.length for sample in samples)
    cut_off = fmean(sample.is_cut_off for sample in samples)
    yield f"Its answers have {length:,.1f} tokens on average, and {percent(cut_off)} are cut off."


def left_out(evals: Evals) -> Iterator[str]:
    """Yields what makes the sentences' numbers differ from those of the curves."""
    pairing = evals.pairing
    if pairing.unshared:
        yield f"Left out: {counted(pairing.unshared, 'prompt')} that only one of the two evals has."
    samples = evals.before + evals.after if evals.are_two else evals.after
    if unscored := sum(sample.reward is None for sample in samples):
        yield f"Left out: {counted(unscored, 'unscored sample')}."
    if any(len({(each.task, each.dataset, each.row) for each in prompt.b[0]}) > 1 for prompt in pairing.prompts):
        yield "Rows that repeat a prompt count as one prompt here, and apart in the curves."
