from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.callbacks.base import RunCallback
from open_rl.support.files import write_jsonl


@dataclass
class TracesCallback(RunCallback):
    """Writes every sample of a step. It runs before the checkpointer, so a saved step always has its trace."""

    priority: ClassVar[int] = 15

    def post_train_batch(self) -> None:
        if self.is_leader:
            with self.rl.stopwatch.measure("saving"):
                write_jsonl(self.rl.folder.traces / f"step{self.step}.jsonl", self._rows())

    def _rows(self) -> list[dict[str, Any]]:
        batch = self.rl.data_loader.batch
        return [
            {
                "group": number,
                "row": group.prompt.row,
                "prompt_tokens": group.prompt.tokens,
                "completion_tokens": sample.completion.tokens,
                "logprobs": sample.completion.logprobs,
                "completion": sample.text,
                "ground_truth": group.prompt.example.ground_truth,
                "reward": sample.score.reward,
                "advantage": advantage if isinstance(advantage, float) else advantage.advantages.double().mean().item(),
                "finish_reason": sample.completion.finish_reason,
                "policy_step": group.began_at(sample),
            }
            for number, (group, advantages) in enumerate(zip(batch["groups"], batch["advantages"], strict=True))
            for sample, advantage in zip(group.samples, advantages, strict=True)
        ]
