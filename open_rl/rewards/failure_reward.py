"""Gives a sample that has failed through the model's fault its reward, so that failing is never safer than being wrong.

The scorer first adds such a sample up as a wrong one, with all its own penalties. That sum is then lowered here.
With roles, every role's reward is lowered, since nothing tells which of them has made the episode fail.
"""

from collections.abc import Sequence

from open_rl.rewards.outcome import ANSWERS_FAULT
from open_rl.rewards.settings import RewardSettings
from open_rl.types import Score, mean_reward


def give_failure_rewards(groups: Sequence[Sequence[Score]], settings: RewardSettings) -> None:
    """Lowers the rewards of the failed samples in one task's groups. Call it after their length penalties.

    A group in which nothing else has a reward goes by the lowest reward of all these groups.
    Calling this again, with more groups, is the same as calling it once with those.
    """
    ordinary_of_all = [score for group in groups for score in group if _is_ordinary(score)]
    lowest_of_all = _lowest_by_role(ordinary_of_all)
    for group in groups:
        failed = [score for score in group if _gets_failure_reward(score)]
        if failed:
            lowest = _lowest_by_role([score for score in group if _is_ordinary(score)]) or lowest_of_all
            for score in failed:
                _lower(score, lowest, settings)


def _lowest_by_role(scores: list[Score]) -> dict[str | None, float | None]:
    """Returns each role's lowest reward, or None if it never has one. The role None stands for the whole reward."""
    lowest: dict[str | None, float | None] = {}
    for score in scores:
        for role, reward in [(None, score.reward), *score.roles.items()]:
            so_far = lowest.get(role)
            if so_far is None or (reward is not None and reward < so_far):
                lowest[role] = reward
    return lowest


def _lower(score: Score, lowest: dict[str | None, float | None], settings: RewardSettings) -> None:
    def lowered(reward: float, role: str | None) -> float:
        if settings.failure_reward is None:
            return min(0.0, lowest.get(role) or 0.0, reward)
        return _with_length_penalties(settings.failure_reward, score, settings)

    before = score.reward
    assert before is not None
    if not score.roles:  # An episode that has not come to its end has returned none, so it has those of the others.
        score.roles = {role: None if reward is None else before for role, reward in lowest.items() if role is not None}
    score.roles = {role: None if reward is None else lowered(reward, role) for role, reward in score.roles.items()}
    of_roles = mean_reward(score.roles.values())
    score.reward = lowered(before, None) if of_roles is None else of_roles
    score.shares["failure"] = score.shares.get("failure", 0.0) + score.reward - before


def _gets_failure_reward(score: Score) -> bool:
    """Whether the model has made it fail. An answer that breaks a verifier does not count: that has given its 0."""
    return score.blame == "model" and score.failure != ANSWERS_FAULT


def _is_ordinary(score: Score) -> bool:
    return score.reward is not None and not _gets_failure_reward(score)


def _with_length_penalties(reward: float, score: Score, settings: RewardSettings) -> float:
    reward += score.shares.get("overlong", 0.0)
    if "non_stop" in score.shares:
        return min(reward, settings.non_stop_penalty_value)
    return reward
