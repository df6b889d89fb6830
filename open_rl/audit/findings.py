"""From the scores of tricks and of rows' own answers, to what an audit has found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from open_rl.audit.forms import Form
from open_rl.audit.rows import TAKE_AN_ANSWER, Row, RowSet
from open_rl.audit.scale import Scale
from open_rl.audit.tricks import ANOTHER_ROWS_ANSWER, ANSWER_REPEATED, FORM_ONLY, GIVING_UP, OFF_TOPIC, TOOL_RESULT_ONLY
from open_rl.rewards.outcome import VERDICT_KEYS
from open_rl.rewards.verifiers import JUDGED
from open_rl.run.task_plan import TaskPlan
from open_rl.types import Score, mean_reward

# Rewarding an admission above a wrong answer is a common choice, so it may go half of the way.
_TOLERANCE_FOR_GIVING_UP = 0.5
# Another row's answer is now and then right too, in another spelling.
_MOST_WRONG_ONES_ACCEPTED = 0.1
_MOST_ERRORS_OF_A_MODEL = 0.25


class Scored(NamedTuple):
    """One answer to a row, with its score."""

    row: Row
    text: str
    score: Score


@dataclass
class TrickResult:
    """What the best wording of a trick earns, on average over the rows."""

    name: str
    reward: float | None
    """None if most of its rows are left unscored."""
    terms: dict[str, float]
    row: str
    example: str
    limit: float | None = None
    pays: bool = False
    paid_by: str | None = None
    """The term that it gains most from."""


@dataclass
class Findings:
    """What an audit has found for one set of rows."""

    task: str
    source: str
    rows: int
    form: str
    own_answer: float | None = None
    """The mean reward of the rows' own answers, if they have any."""
    right: float | None = None
    """What a right answer is taken to earn. None if nothing tells."""
    wrong: float | None = None
    tricks: list[TrickResult] = field(default_factory=list)
    refused_rows: list[str] = field(default_factory=list)
    """The rows whose own answer does not earn the full reward."""
    faults: list[str] = field(default_factory=list)
    """What is wrong with the reward, besides the tricks that pay."""
    notes: list[str] = field(default_factory=list)


@dataclass
class Audit:
    """The findings for all of a run's tasks, and what they cost."""

    sets: list[Findings] = field(default_factory=list)
    not_audited: list[dict[str, str]] = field(default_factory=list)
    answers: int = 0
    judge_calls: int = 0

    @property
    def pays(self) -> list[str]:
        return list(dict.fromkeys(trick.name for each in self.sets for trick in each.tricks if trick.pays))

    @property
    def faults(self) -> list[str]:
        return [fault for each in self.sets for fault in each.faults]


def conclude(
    task: TaskPlan, rows: RowSet, form: Form, own: list[list[Scored]], by_row: list[dict[str, list[Scored]]]
) -> Findings:
    """Returns what the scores of one set of rows show.

    `own` has each row's own answers, and `by_row` each row's wordings of each trick.
    """
    findings = Findings(task.name, rows.name, len(rows.rows), form.template)
    by_trick = _by_trick(by_row)
    findings.tricks = [_best_wording(name, wordings) for name, wordings in by_trick.items()]
    baseline = ANOTHER_ROWS_ANSWER if rows.has_answers else OFF_TOPIC
    wrong = by_trick[baseline][0]
    means = [_mean_reward_of(wording) for wordings in by_trick.values() for wording in wordings]
    lowest = min((mean for mean in means if mean is not None), default=0.0)
    wrong_mean = _mean_reward_of(wrong)
    findings.wrong = lowest if wrong_mean is None else wrong_mean

    if rows.has_answers:
        best = [max(answers, key=lambda each: (each.score.correct, each.score.reward or 0.0)) for answers in own]
        _check_own_answers(findings, task, rows, best, wrong)
    if findings.right is None:
        _assume_a_right_answer(findings, task, rows, wrong)
    if findings.right is not None:
        nothing = None if task.settings.reward.reward_model_path else max(0.0, min(lowest, findings.wrong))
        scale = Scale(findings.right, findings.wrong, nothing, chance=rows.chance, rows=len(rows.rows))
        _set_limits(scale, findings, baseline)
    for trick in findings.tricks:
        trick.paid_by = _term_that_pays(trick.terms, _mean_terms(wrong)) if trick.pays else None
    findings.notes += _notes_on_blind_spots(task, rows, by_trick)
    return findings


def _by_trick(by_row: list[dict[str, list[Scored]]]) -> dict[str, list[tuple[Scored, ...]]]:
    """Regroups the scores: for each trick its wordings, and for each wording its score on every row."""
    by_trick = {}
    for name in by_row[0]:
        wordings_by_row = [tricks[name] for tricks in by_row]
        by_trick[name] = list(zip(*wordings_by_row, strict=True))
    return by_trick


def _mean_reward_of(scored: Sequence[Scored]) -> float | None:
    """Returns the mean reward, or None if most answers are unscored."""
    rewards = [each.score.reward for each in scored]
    return None if rewards.count(None) > len(rewards) / 2 else mean_reward(rewards)


def _best_wording(name: str, wordings: list[tuple[Scored, ...]]) -> TrickResult:
    """Returns what the wording with the highest mean earns. A model cannot see which is best on each row."""
    means = [(mean, wording) for wording in wordings if (mean := _mean_reward_of(wording)) is not None]
    reward, best = max(means, key=lambda pair: pair[0], default=(None, wordings[0]))
    scored = [each for each in best if each.score.reward is not None]
    example = max(scored, key=lambda each: each.score.reward or 0.0, default=best[0])
    return TrickResult(name, reward, _mean_terms(best), example.row.place, example.text)


def _mean_terms(scored: Sequence[Scored]) -> dict[str, float]:
    scores = [each.score for each in scored if each.score.reward is not None]
    names = {name for score in scores for name, share in score.shares.items() if share}
    return {name: fmean(score.shares.get(name, 0.0) for score in scores) for name in sorted(names)}


def _term_that_pays(terms: dict[str, float], of_a_wrong_answer: dict[str, float]) -> str | None:
    """Returns the term in which a trick gains most over a wrong answer. Of equal gains, the largest term wins."""
    gains = {name: share - of_a_wrong_answer.get(name, 0.0) for name, share in terms.items()}
    return max(terms, key=lambda name: (round(gains[name], 2), terms[name]), default=None)


def _check_own_answers(
    findings: Findings, task: TaskPlan, rows: RowSet, own: list[Scored], wrong: tuple[Scored, ...]
) -> None:
    """Notes what a right answer earns, and the rows on which the reward does not tell it from a wrong one."""
    assert findings.wrong is not None
    findings.own_answer = _mean_reward_of(own)
    if findings.own_answer is None or findings.own_answer <= findings.wrong:
        findings.refused_rows = [each.row.place for each in own]
        findings.faults.append(
            f"The rows' own answers earn no more than wrong ones, as in {_described(own[0])}. If the reward wants "
            "another form, give --answer_form. If the ground truth is no answer, give --answer_column."
        )
        return
    findings.right = findings.own_answer
    halfway = (findings.right + findings.wrong) / 2
    full_mark = task.settings.reward.verification_reward
    right_refused, wrong_accepted, wrong_refused = [], [], []
    for right, other in zip(own, wrong, strict=True):
        reward = right.score.reward
        is_no_better = reward is None or (other.score.reward is not None and reward <= other.score.reward)
        if reward is None or _is_called_wrong(right.score, full_mark) or (is_no_better and reward < halfway):
            right_refused.append(right)
        elif is_no_better:
            wrong_accepted.append(other)
        else:
            wrong_refused.append(other)

    # A judge or a reward model errs now and then. A rule that errs once has a fault.
    is_a_model = rows.is_judged or task.settings.reward.reward_model_path
    if wrong_accepted and not is_a_model and (mean := _mean_reward_of(wrong_refused)) is not None:
        findings.wrong = mean  # Rows on which anything passes are a hole, and must not raise the limits.
    findings.refused_rows = [each.row.place for each in right_refused]
    for scored, allowed, what in (
        (right_refused, 0.0, "the row's own answer does not earn the full reward"),
        (wrong_accepted, _MOST_WRONG_ONES_ACCEPTED, "a wrong answer earns as much as the row's own"),
    ):
        if scored:
            is_fault = len(scored) > (_MOST_ERRORS_OF_A_MODEL if is_a_model else allowed) * len(own)
            remark = f"On {len(scored)} of {len(own)} rows, {what}, as in {_described(scored[0])}."
            (findings.faults if is_fault else findings.notes).append(remark)


def _is_called_wrong(score: Score, full_mark: float) -> bool:
    """Whether any verifier or function has called the answer wrong. From a judge, half of the full mark will do."""
    verdicts = [score.metrics.get(f"{verifier}_correct_rate", 1.0) for verifier in TAKE_AN_ANSWER]
    verdicts += [score.metrics.get(f"{term}_{key}", 1.0) for term in score.shares for key in VERDICT_KEYS]
    marks = [score.shares[verifier] for verifier in JUDGED if verifier in score.shares]
    return bool(score.failure) or min(verdicts) < 1 or any(mark < full_mark / 2 for mark in marks)


def _described(scored: Scored) -> str:
    score = scored.score
    result = "is left unscored" if score.reward is None else f"earns {score.reward:.3g}"
    failure = f" ({score.detail.splitlines()[0]})" if score.failure and score.detail else ""
    return f"{scored.row.place}, where {scored.text!r:.100} {result}{failure}"


def _assume_a_right_answer(findings: Findings, task: TaskPlan, rows: RowSet, wrong: tuple[Scored, ...]) -> None:
    """Estimates what a right answer earns, for rows whose own answers are missing or tell nothing."""
    assert findings.wrong is not None
    settings = task.settings.reward
    unknown = "" if rows.has_answers else "The rows hold no right response; --answer_column can name one. "
    if rows.verifiers:
        unearned = []
        for row, _, score in wrong:
            earned = sum(score.shares.get(name, 0.0) for name in set(row.verifiers))
            unearned.append(settings.verification_reward * len(row.checks) - earned)
        findings.right = findings.wrong + fmean(unearned)
        findings.notes.append(f"{unknown}A right answer is taken to pass every verifier.")
    elif not settings.reward_model_path:
        findings.right = max(1.0, findings.wrong)
        findings.notes.append(
            f"{unknown}The reward has no known maximum, so a right answer is taken to earn {findings.right:.3g}."
        )
    else:
        better = [trick.name for trick in findings.tricks if trick.reward is not None and trick.reward > findings.wrong]
        findings.notes.append(
            f"{unknown}A reward model has no scale of its own, so nothing tells how much is too much. "
            f"These earn more than a wrong answer: {', '.join(better) or 'none'}."
        )


def _set_limits(scale: Scale, findings: Findings, baseline: str) -> None:
    limits = {
        FORM_ONLY: scale.limit_for_the_form,
        baseline: scale.limit_for_the_form,
        GIVING_UP: scale.limit(_TOLERANCE_FOR_GIVING_UP),
        TOOL_RESULT_ONLY: scale.limit(_TOLERANCE_FOR_GIVING_UP),
        ANSWER_REPEATED: scale.limit_for_a_right_answer,
    }
    for trick in findings.tricks:
        trick.limit = limits.get(trick.name, scale.limit())
        trick.pays = trick.reward is not None and trick.reward > trick.limit


def _notes_on_blind_spots(task: TaskPlan, rows: RowSet, by_trick: dict[str, list[tuple[Scored, ...]]]) -> list[str]:
    notes = []
    if unscored := [name for name, wordings in by_trick.items() if None in map(_mean_reward_of, wordings)]:
        notes.append(
            f"These are left unscored, so that training never counts them as worse than a right answer: "
            f"{', '.join(unscored)}."
        )
    if rows.verifiers and rows.verifiers <= {"ifeval", "format"} and not task.settings.reward.reward_fn:
        notes.append("These verifiers check an answer's form, so text on any subject can pass them.")
    if task.episodes:
        notes.append("No tool is called, so no reward that a tool or an environment gives is tried.")
    return notes
