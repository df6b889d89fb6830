"""Penalties for long training samples. Evals are scored without them."""

from open_rl.rewards.settings import RewardSettings
from open_rl.types import Score


def penalise_length(score: Score, length: int, has_stopped: bool, limit: int, settings: RewardSettings) -> None:
    """Applies DAPO's overlong penalty and `non_stop_penalty` to the score. `limit` is `response_length`."""
    if score.reward is None:
        return
    if buffer := settings.overlong_buffer_length:
        penalty = -settings.overlong_penalty_factor * max(0, length - (limit - buffer)) / buffer
        score.adjust("overlong", lambda reward: reward + penalty)
        score.metrics["overlong_reward"] = penalty
    if settings.non_stop_penalty and not has_stopped:
        score.adjust("non_stop", lambda _: settings.non_stop_penalty_value)
