"""Refuses what a callback edits once that can no longer act, and names the hook in which it would have."""

from typing import Any

from open_rl.algorithms.batch import Batch
from open_rl.errors import RunError


class LateEdits:
    """Watches the current batch on the first rank. A late edit is also undone, so that no file shows it."""

    def __init__(self) -> None:
        self._batch: Batch | None = None

    def watch(self, batch: Batch) -> None:
        """Remembers the batch's groups and rewards, which are final from now on."""
        self._batch = batch
        self._groups = [(group, list(group.samples)) for group in batch["groups"]]
        self._scores = [(sample, sample.score) for _, samples in self._groups for sample in samples]
        scores = [score for _, score in self._scores]
        holders: list[Any] = [*scores, *batch["episodes"]]
        self._rewards = [(holder, holder.reward) for holder in holders]
        self._roles = [(score, dict(score.roles)) for score in scores]

    def check(self, callback: str, hook: str) -> None:
        """Undoes a late edit, and raises. Call this after each hook of a user's callback."""
        if self._batch is None:
            return
        has_new_rewards = self._restore_rewards()
        has_new_groups = self._restore_groups(self._batch)
        has_new_episodes = _restore_episodes(self._batch)
        if has_new_rewards:
            subject, fix = "a reward", "Advantages are computed from rewards right after post_score"
        elif has_new_groups:
            subject = "the lists of groups or samples"
            fix = "A sample is left out by setting its score.reward to None in post_score"
        elif has_new_episodes:
            subject, fix = "advantages, masks or episodes", "The gradient is computed right after pre_step"
        else:
            return
        raise RunError(
            f"The callback {callback} changes {subject} in {hook}, which is too late to act. {fix}, so make the change "
            "there."
        )

    def _restore_rewards(self) -> bool:
        has_changed = False
        for sample, score in self._scores:
            has_changed |= sample.score is not score
            sample.score = score
        for holder, reward in self._rewards:
            has_changed |= bool(holder.reward != reward)
            holder.reward = reward
        for score, roles in self._roles:
            if score.roles != roles:
                has_changed = True
                score.roles = dict(roles)
        return has_changed

    def _restore_groups(self, batch: Batch) -> bool:
        def identities(groups: list) -> list[list[int]]:
            return [[id(sample) for sample in samples] for samples in groups]

        now = identities([group.samples for group in batch["groups"]])
        if now == identities([samples for _, samples in self._groups]):
            return False
        batch["groups"] = [group for group, _ in self._groups]
        for group, samples in self._groups:
            group.samples = list(samples)
        return True


def _restore_episodes(batch: Batch) -> bool:
    if batch.frozen_episodes is None:
        return False
    has_changed = batch["episodes"] != batch.frozen_episodes
    if has_changed:
        batch["episodes"] = list(batch.frozen_episodes)
    for episode in batch.frozen_episodes:
        if episode.is_edited:
            episode.reset_to(episode.credit)
            has_changed = True
    return has_changed
