from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from transformers import PreTrainedTokenizerBase

from open_rl.algorithms.batch import Batch
from open_rl.algorithms.episode import Credit
from open_rl.callbacks.base import RunCallback
from open_rl.environments.trace import episode_fields
from open_rl.errors import InputError
from open_rl.files import write_jsonl
from open_rl.pictures.tokens import text_with_marks
from open_rl.processes.writer import BackgroundWrite
from open_rl.stored.folder import check_writable
from open_rl.tasks.sample_fields import picture_fields, verdict_fields, with_processors_tokens
from open_rl.types import Group, Sample

# From here on, writing a trace takes longer than starting a process for it.
_LARGE_BATCH_TOKENS = 500_000


@dataclass
class TracesCallback(RunCallback):
    """Writes every sample of a step. It runs before the checkpointer, so a saved step always has its trace."""

    priority: ClassVar[int] = 15

    folder: str | None = None
    """Another folder for the traces. The run's traces/ is then a link to it."""

    _trace: "Trace | None" = None

    def post_attach(self) -> None:
        if not (self.folder and self.is_leader):
            return
        link = self.rl.folder.traces
        target = Path(self.folder).expanduser().resolve()
        is_linked = link.resolve() == target
        if not is_linked and (link.is_symlink() or link.exists()):
            raise InputError(f"This run keeps its traces in {link.resolve()}. Remove rollouts_save_path, or mend it.")
        check_writable(target, "rollouts_save_path")
        target.mkdir(parents=True, exist_ok=True)  # Such folders get cleared out, also between two starts.
        if is_linked:
            return
        if any(target.iterdir()):
            raise InputError(f"{target} holds another run's traces. Choose another run_name or rollouts_save_path.")
        link.symlink_to(target)

    def pre_step(self, batch: dict[str, Any]) -> None:
        if self.is_leader:
            self._trace = Trace(
                self.rl.folder.traces / f"step{self.step}.jsonl", self.rl.data_loader.batch, self.rl.source.tokenizer
            )
            if batch["metrics"]["batch/sampled_tokens"] >= _LARGE_BATCH_TOKENS:
                self._trace.write_ahead()

    def post_train_batch(self) -> None:
        if self._trace:
            with self.rl.stopwatch.measure("saving"):
                self._trace.finish()
            self._trace = None

    def close(self) -> None:
        if self._trace:
            self._trace.abandon()


class _Line(NamedTuple):
    """A sample, with all that may still change about it until the step has been trained."""

    number: int
    group: Group
    sample: Sample
    credit: Credit


class Trace:
    """One step's file. It can be written while the step trains, and is written again if anything changes meanwhile."""

    def __init__(self, path: Path, batch: Batch, tokenizer: PreTrainedTokenizerBase) -> None:
        self._path = path
        decoded: dict[bytes, str] = {}  # A group's episodes may each have a prompt of their own.
        self._prompts = []
        for group in batch["groups"]:
            for sample in group.samples:
                prompt = sample.turns[0].prompt
                if (raw := prompt.tobytes()) not in decoded:
                    decoded[raw] = text_with_marks(prompt, sample.pictures, lambda ids: str(tokenizer.decode(ids)))
                self._prompts.append(decoded[raw])
        self._batch = batch
        self._ahead: BackgroundWrite | None = None
        self._expected: list[_Line] = []

    def write_ahead(self) -> None:
        self._expected = self._lines()
        self._ahead = BackgroundWrite(self._path.with_name(".ahead.jsonl"), _rows(self._expected, self._prompts))

    def finish(self) -> None:
        """Puts the file in place. Call this once the batch is frozen."""
        lines = self._lines()
        is_as_expected = all(now.credit.equals(then.credit) for now, then in zip(lines, self._expected, strict=False))
        if self._ahead and is_as_expected and self._ahead.finish():
            self._ahead.path.replace(self._path)
        else:
            self.abandon()
            write_jsonl(self._path, _rows(lines, self._prompts))

    def abandon(self) -> None:
        if self._ahead:
            self._ahead.abandon()

    def _lines(self) -> list[_Line]:
        lines = []
        for number, (group, episodes) in enumerate(zip(self._batch["groups"], self._batch.by_group, strict=True)):
            for episode in episodes:
                lines.append(_Line(number, group, episode.sample, episode.credit))
        return lines


def _rows(lines: list[_Line], prompts: list[str]) -> Iterator[dict[str, Any]]:
    for (number, group, sample, credit), prompt in zip(lines, prompts, strict=True):
        sample = with_processors_tokens(sample, group.prompt)
        advantages, mask = credit
        trained_tokens = credit.trained_tokens(sample.length)
        yield {
            "group": number,
            "task": group.prompt.task,
            "row": group.prompt.row,
            "prompt_tokens": sample.turns[0].prompt,
            "completion_tokens": sample.token_array,
            "logprobs": sample.logprob_array,
            "prompt": prompt,
            **picture_fields(group.prompt),
            "completion": sample.text,
            "ground_truth": group.prompt.example.given_truth,
            "reward": sample.score.reward,
            "rewards": sample.score.shares,
            **({"extras": sample.score.extras} if sample.score.extras else {}),
            **verdict_fields(sample, group.prompt.example.opens_thinking),
            "advantage": float(advantages.mean(dtype=float)),
            **({"advantages": advantages} if advantages.ndim else {}),
            "trained_tokens": trained_tokens,
            **({"loss_mask": mask} if 0 < trained_tokens < sample.length else {}),
            "temperature": group.sampling.temperature,
            "finish_reason": sample.finish_reason,
            "policy_step": group.began_at(sample),
            **episode_fields(sample),
        }
