import time
from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.callbacks.tracker import Tracker
from open_rl.environments.trace import episode_fields
from open_rl.files import write_jsonl
from open_rl.report import write_report
from open_rl.report.content import few_of_each
from open_rl.types import Sample


@dataclass
class ReportCallback(Tracker):
    """Keeps a few groups of samples, also without `save_traces`, and refreshes report.html."""

    label: ClassVar[str] = "Writing report.html"
    priority: ClassVar[int] = -15

    samples_every: int = 50
    """Samples are also kept at steps 1, 2, 4 and so on, and at the last."""
    refresh_seconds: float = 60.0

    _next_refresh: float = 0.0

    def post_step(self) -> None:
        if self.is_leader and (self.step.bit_count() == 1 or self.is_due(self.samples_every) or self.is_last_step):
            # Groups whose rewards differ show best what the reward favours.
            groups = sorted(self.rl.data_loader.batch["groups"], key=lambda group: group.has_equal_rewards)
            episodes = self.rl.data_loader.batch.every_episode()
            trained = {id(episode.sample) for episode in episodes if episode.trained_tokens}
            rows = [
                {
                    "group": number,
                    "task": group.prompt.task,
                    "prompt": "\n\n".join(turn["content"] for turn in group.prompt.example.messages),
                    "ground_truth": group.prompt.example.ground_truth,
                    "completion": sample.text,
                    "reward": sample.score.reward,
                    "finish_reason": sample.finish_reason,
                    **_conversation(sample, id(sample) in trained),
                }
                for number, group in enumerate(few_of_each(groups, lambda group: group.prompt.task))
                for sample in group.samples
            ]
            with self.failing_softly():
                write_jsonl(self.rl.folder.samples / f"step{self.step}.jsonl", rows)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if time.monotonic() >= self._next_refresh:
            self._refresh()

    def close(self) -> None:
        self._refresh()

    def _refresh(self) -> None:
        started = time.monotonic()
        if self.is_leader and self.rl.folder.metrics.exists():
            with self.failing_softly():
                write_report([self.rl.folder.path])
        # However long the run gets, this stays under 1% of its time.
        self._next_refresh = started + max(self.refresh_seconds, 100 * (time.monotonic() - started))


def _conversation(sample: Sample, is_trained: bool) -> dict[str, Any]:
    if sample.interaction is None:
        return {}
    fields = {name: value for name, value in episode_fields(sample).items() if name != "turns"}
    return {**fields, "trained_tokens": sample.length * is_trained}
