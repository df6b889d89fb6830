import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

from open_rl.callbacks.base import RunCallback
from open_rl.callbacks.settings import EvalSettings
from open_rl.files import write_jsonl
from open_rl.processes.halt import Interrupted
from open_rl.processes.ranks import from_first_rank
from open_rl.report.pictures import keep_small_copies
from open_rl.tasks.evaluation import eval_metrics, eval_rows, evaluate
from open_rl.types import Sampling, pictures_of


@dataclass
class EvalCallback(EvalSettings, RunCallback):
    """Samples the eval sets from the weights of the current step."""

    priority: ClassVar[int] = 40

    _evaluated_step: int = -1

    def sampling(self, training: Sampling) -> Sampling:
        """Returns the training's way of sampling, with the eval's own settings on top."""
        own = {"max_tokens": self.eval_response_length, "temperature": self.eval_temperature, "top_p": self.eval_top_p}
        changes: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
        return dataclasses.replace(training, **changes, replays_mask=False, likeliest=0, reports_routing=False)

    def state_dict(self) -> dict[str, Any]:
        return {"evaluated_step": self._evaluated_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._evaluated_step = state_dict["evaluated_step"]

    def pre_train(self) -> None:
        # After a resume, this makes up for an eval that the stop cut short.
        if self.rl.position.updates:
            return  # The weights are past this step's.
        if (self.step == 0 and self.eval_on_step_0) or self.is_due(self.local_eval_every) or self.is_last_step:
            self._evaluate()

    def post_step(self) -> None:
        if self.is_due(self.local_eval_every) or self.is_last_step:
            self._evaluate()

    def post_train(self) -> None:
        """Evaluates the final weights of a run that a callback has ended early."""
        if not self.rl.halt.agreed:
            self._evaluate()
            self.trainer._log_metrics()

    def _evaluate(self) -> None:
        if self._evaluated_step == self.step or not len(self.rl.eval_prompts):
            return
        loader = self.rl.data_loader
        tasks = loader.tasks
        with self.rl.stopwatch.measure("eval"):
            try:
                groups = evaluate(loader.sampler, tasks, self.eval_pass_at_k, self.sampling, self.step)
            except Interrupted:
                return
            metrics = from_first_rank(lambda: eval_metrics(groups, len(self.rl.eval_prompts)))
            if self.is_leader:
                write_jsonl(self.rl.folder.evals / f"step{self.step}.jsonl", eval_rows(groups))
                samples = (sample for group in groups for sample in group.samples)
                keep_small_copies(self.rl.folder, pictures_of(samples).values())
        self.record(metrics)
        self._evaluated_step = self.step
