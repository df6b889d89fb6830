from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.callbacks.base import RunCallback
from open_rl.files import write_jsonl
from open_rl.rollout.batch import Batch


@dataclass
class TracesCallback(RunCallback):
    """Writes every sample of a step. It runs before the checkpointer, so a saved step always has its trace."""

    priority: ClassVar[int] = 15

    def post_train_batch(self) -> None:
        if self.is_leader:
            rows = trace_rows(self.rl.data_loader.batch, self.rl.train_module.trained_advantages)
            with self.rl.stopwatch.measure("saving"):
                write_jsonl(self.rl.folder.traces / f"step{self.step}.jsonl", rows)


def trace_rows(batch: Batch, trained: dict[int, float]) -> Iterator[dict[str, Any]]:
    """`trained` has the mean advantage with which each of the batch's episodes was trained."""
    by_episode = {episode: trained[index] for index, episode in enumerate(batch["episodes"]) if index in trained}
    for number, (group, entries) in enumerate(zip(batch["groups"], batch["advantages"], strict=True)):
        for sample, entry in zip(group.samples, entries, strict=True):
            yield {
                "group": number,
                "row": group.prompt.row,
                "prompt_tokens": sample.turns[0].prompt,
                "completion_tokens": sample.completion.token_array,
                # As float32 they would be written with fewer digits, which JSON's readers take for other numbers.
                "logprobs": sample.completion.logprob_array.astype(float),
                "completion": sample.text,
                "ground_truth": group.prompt.example.ground_truth,
                "reward": sample.score.reward,
                "advantage": entry if isinstance(entry, float) else by_episode.get(entry, entry.advantage),
                "finish_reason": sample.completion.finish_reason,
                "policy_step": group.began_at(sample),
            }
