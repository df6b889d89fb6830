"""Describes an episode for a line of the traces or the evals."""

import itertools
from typing import Any

import numpy as np

from open_rl.types import Sample, Turn, shared_length


def episode_fields(sample: Sample) -> dict[str, Any]:
    """Returns what only some lines have: those of an episode, and those of a sample that has failed."""
    interaction = sample.interaction
    score = sample.score
    failure = {"failure": f"{score.failure}: {score.detail}", "blame": score.blame} if score.failure else {}
    if interaction is None:
        return failure
    turns = TracedTurns(sample.turns, interaction.turn_rewards, interaction.turn_roles if score.roles else [])
    if interaction.failure:
        failure["failure"] = f"{interaction.failure}: {interaction.detail}"
    fields: dict[str, Any] = {"turns": turns, "opening": interaction.opening, "conversation": interaction.messages}
    fields |= {"episode_failed": bool(interaction.failure), "hit_max_steps": bool(interaction.counts["max_steps"])}
    if score.roles:
        fields["roles"] = score.roles
        # In a message, `role` already says whether it is the user's or the assistant's.
        messages = zip(interaction.messages, interaction.roles_of_messages(), strict=True)
        fields["conversation"] = [{**message, "seat": role} for message, role in messages]
    return fields | failure


class TracedTurns:
    """A line's `turns`, held as a few arrays. Like an array, it becomes lists only where the line is written.

    That may be in another process, and sending three arrays for each turn would hold up the training.
    """

    ndim = 1

    def __init__(self, turns: list[Turn], rewards: list[float], roles: list[str]) -> None:
        turns = turns[: len(rewards)]  # An episode that failed before its first turn has an empty one.
        self._rewards = rewards
        self._roles = roles
        self._kept = [0, *(_count_kept(previous, turn) for previous, turn in itertools.pairwise(turns))]
        by_field = {
            "new_tokens": [turn.prompt[kept:] for turn, kept in zip(turns, self._kept, strict=False)],
            "completion_tokens": [turn.completion.token_array for turn in turns],
            "logprobs": [turn.completion.logprob_array for turn in turns],
        }
        self._joined = {name: np.concatenate(arrays) for name, arrays in by_field.items() if arrays}
        self._lengths = {name: [len(array) for array in arrays] for name, arrays in by_field.items()}

    def tolist(self) -> list[dict[str, Any]]:
        values = {name: iter(array.tolist()) for name, array in self._joined.items()}
        turns = []
        for number, reward in enumerate(self._rewards):
            turn: dict[str, Any] = {"kept_tokens": self._kept[number]}
            for name, lengths in self._lengths.items():
                turn[name] = list(itertools.islice(values[name], lengths[number]))
            if self._roles:
                turn["role"] = self._roles[number]
            turns.append({**turn, "reward": reward})
        return turns


def _count_kept(previous: Turn, turn: Turn) -> int:
    """Returns how many tokens of the previous turn's prompt and completion this one's prompt begins with."""
    if turn.extends(previous):
        return len(previous.prompt) + previous.completion.length
    return shared_length(np.concatenate([previous.prompt, previous.completion.token_array]), turn.prompt)
