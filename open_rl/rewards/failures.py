"""What a failure of a reward or of an episode means for a sample's score, and when there have been too many."""

import logging
from collections import Counter
from dataclasses import replace

from open_rl.errors import RunError
from open_rl.processes.suspects import Suspect
from open_rl.rewards.outcome import ANSWERS_FAULT, Outcome
from open_rl.rewards.settings import RewardSettings
from open_rl.secrecy import scrubbed
from open_rl.types import OUT_OF_BUDGET, Sample, Score

log = logging.getLogger(__name__)


class Failures:
    """Finds the failure that decides a sample's score, and warns of the first of each kind."""

    def __init__(self, settings: RewardSettings, has_judge: bool) -> None:
        self._max_share = settings.max_reward_failure_share
        self._has_judge = has_judge
        self._reported: set[tuple[str, str | None, bool]] = set()

    def among(self, names: list[str], outcomes: list[Outcome], sample: Sample) -> Score | None:
        """Returns a score that holds only the sample's failure, if it has one. `names` are those of the terms."""
        failed = [(name, outcome) for name, outcome in zip(names, outcomes, strict=True) if outcome.failure]
        if (episode := sample.interaction) and episode.failure:
            suspect = Suspect.MODEL if episode.is_models_failure else Suspect.MACHINERY
            outcome = Outcome(failure=f"episode_{episode.failure}", detail=episode.detail, suspect=suspect)
            failed.append(("the episode", outcome))
        if not failed:
            return None
        for name, outcome in failed:
            self._report(name, outcome)
        name, outcome = min(failed, key=lambda each: _precedence(each[1]))
        lines = outcome.detail.splitlines() or [""]
        detail = f"{name}: {lines[-1]}"
        if len(lines) > 1:  # A traceback follows its own last line.
            detail += f"\n{outcome.detail}"
        blame = "model" if outcome.is_models_failure else "machinery"
        return Score(failure=outcome.failure, detail=scrubbed(detail), blame=blame)

    def too_many(self, scores: list[Score]) -> RunError | None:
        """Returns the error that ends the run, if more than `max_reward_failure_share` of the scores have failed.

        The model's failures count too, since a function that is simply broken looks just like those.
        """
        # Nothing is broken if an agent runs out of tokens, or if a verifier has just scored a harmless answer.
        harmless = [None, f"episode_{OUT_OF_BUDGET}"]
        if not self._has_judge:
            harmless.append(ANSWERS_FAULT)
        failed = [score for score in scores if score.failure not in harmless]
        if len(failed) <= self._max_share * len(scores):
            return None
        causes = ", ".join(f"{count} {cause}" for cause, count in Counter(score.failure for score in failed).items())
        first, _, traceback = failed[0].detail.partition("\n")
        advice = "`open-rl score` tries a reward alone, and `open-rl eval` an environment."
        if any(score.blame == "model" for score in failed):
            advice += " If the model is to unlearn these failures, raise max_reward_failure_share."
        return RunError(
            f"Scoring failed for {len(failed)} of {len(scores)} samples ({causes}), more than max_reward_failure_share "
            f"{self._max_share:g}. The first: {first}. {advice}\n{traceback}".strip()
        )

    def _report(self, name: str, outcome: Outcome) -> None:
        kind = name, outcome.failure, outcome.is_models_failure
        if kind in self._reported:
            return
        self._reported.add(kind)
        if outcome.failure == ANSWERS_FAULT:
            what = f"An answer broke the verifier {name}, so it scores 0."
        elif outcome.is_models_failure:
            what = f"A sample made {name} fail ({outcome.failure}), so it is wrong, and gets failure_reward."
        else:
            what = f"A sample is unscored, since {name} failed ({outcome.failure}) through no fault of the model."
        log.warning("%s Later ones are only counted.\n%s", what, outcome.detail)


def has_failed(sample: Sample) -> bool:
    """Whether its episode has not come to its end."""
    return bool(sample.interaction and sample.interaction.failure)


def as_wrong(own: Outcome, of_the_group: list[Outcome], weight: float, sample: Sample) -> Outcome:
    """Gives a term that a failure has left without a value the worst one of the group, and at best 0."""
    if own.value is not None or not (own.failure or has_failed(sample)):
        return own
    values = [outcome.value for outcome in of_the_group if outcome.value is not None]
    return Outcome(min([0.0, *values], key=lambda value: weight * value))


def with_failure(score: Score, failure: Score) -> Score:
    return replace(
        score,
        reward=score.reward or 0.0,
        correct=False,
        failure=failure.failure,
        detail=failure.detail,
        blame=failure.blame,
    )


def _precedence(outcome: Outcome) -> int:
    """Ranks a failure, the lowest first. An outage must not hide a failure that decides the reward by itself."""
    if outcome.failure == ANSWERS_FAULT:
        return 2
    return 0 if outcome.is_models_failure else 1
