import time
from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.algorithms.batch import Batch
from open_rl.algorithms.episode import Episode
from open_rl.callbacks.tracker import Tracker
from open_rl.environments.trace import episode_fields
from open_rl.errors import Stopped
from open_rl.files import write_jsonl
from open_rl.report import write_report
from open_rl.report.pictures import keep_small_copies
from open_rl.report.samples import few_of_each
from open_rl.report.state import State
from open_rl.tasks.sample_fields import picture_fields, verdict_fields
from open_rl.types import Group, pictures_of


@dataclass
class ReportCallback(Tracker):
    """Keeps a few groups of samples, also without `save_traces`, and refreshes report.html."""

    label: ClassVar[str] = "Writing report.html"
    priority: ClassVar[int] = -15

    samples_every: int = 50
    """Samples are also kept at steps 1, 2, 4 and so on, and at the last."""
    refresh_seconds: float = 60.0

    _next_refresh: float = 0.0
    _state_after_error: State | None = None

    def post_attach(self) -> None:
        self._state_after_error = None

    def post_step(self) -> None:
        is_power_of_two = self.step.bit_count() == 1
        if self.is_leader and (is_power_of_two or self.is_due(self.samples_every) or self.is_last_step):
            with self.failing_softly():
                self._keep_samples()

    def _keep_samples(self) -> None:
        batch = self.rl.data_loader.batch
        if not isinstance(batch, Batch):  # Nothing was sampled.
            return
        # Groups whose rewards differ show best what the reward favours.
        groups = sorted(zip(batch["groups"], batch.by_group, strict=True), key=lambda pair: pair[0].has_equal_rewards)
        kept = few_of_each(
            groups,
            task_of=lambda pair: pair[0].prompt.task,
            has_failure=lambda pair: any(sample.score.failure for sample in pair[0].samples),
        )
        lines = []
        for number, (group, episodes) in enumerate(kept):
            lines += [_line(number, group, episode) for episode in episodes]
        keep_small_copies(self.rl.folder, pictures_of(each for group, _ in kept for each in group.samples).values())
        write_jsonl(self.rl.folder.samples / f"step{self.step}.jsonl", lines)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if time.monotonic() >= self._next_refresh:
            self._refresh("running")

    def on_error(self, exc: BaseException) -> None:
        self._state_after_error = _state_after(exc)

    def close(self) -> None:
        halt = self.rl.halt
        ending: State = _state_after(halt.cause) if halt.agreed and halt.cause else "finished"
        self._refresh(self._state_after_error or ending)

    def _refresh(self, state: State) -> None:
        started = time.monotonic()
        folder = self.rl.folder
        if self.is_leader and folder.metrics.exists():
            with self.failing_softly():
                write_report([folder.path], folder.report, state)
        # However long the run gets, this stays under 1% of its time.
        self._next_refresh = started + max(self.refresh_seconds, 100 * (time.monotonic() - started))


def _state_after(cause: BaseException) -> State:
    return "stopped" if isinstance(cause, Stopped | KeyboardInterrupt) else "failed"


def _line(number: int, group: Group, episode: Episode) -> dict[str, Any]:
    """Returns a sample's line. Its fields are named as in the traces and the evals, but it has no tokens."""
    example = group.prompt.example
    sample = episode.sample
    return {
        "group": number,
        "task": group.prompt.task,
        "prompt": "\n\n".join(turn["content"] for turn in example.messages),
        "messages": example.messages,
        **picture_fields(group.prompt),
        "ground_truth": example.ground_truth,
        "completion": sample.text,
        "length": sample.length,
        "reward": sample.score.reward,
        "rewards": sample.score.shares,
        **verdict_fields(sample, example.opens_thinking),
        "advantage": float(episode.credit.advantages.mean(dtype=float)),
        "trained_tokens": episode.trained_tokens,
        "filtered": group.is_filtered,
        "finish_reason": sample.finish_reason,
        **{name: value for name, value in episode_fields(sample).items() if name != "turns"},
    }
