from collections import Counter
from dataclasses import dataclass
from typing import cast

from open_rl.algorithms.supervised import SupervisedObjective, Totals
from open_rl.callbacks.eval import EvalCallback
from open_rl.demonstrations.batches import Batches
from open_rl.processes.halt import Interrupted
from open_rl.processes.ranks import from_first_rank
from open_rl.terminal.display import Activity
from open_rl.training.demonstration_loader import DemonstrationLoader


@dataclass
class HeldOutCallback(EvalCallback):
    """The eval of SFT and DPO. It measures the objective on held-out rows, and samples those that can be scored."""

    def _evaluate(self) -> None:
        loader = cast(DemonstrationLoader, self.trainer.data_loader)
        if self._evaluated_step == self.step or not (loader.held_out or loader.sampler):
            return
        with self.rl.stopwatch.measure("eval"):
            try:
                by_source = {name: self._measure(batches) for name, batches in loader.held_out.items()}
            except Interrupted:
                return
        self.record(from_first_rank(lambda: _metrics(by_source)))
        if loader.sampler is None:
            self._evaluated_step = self.step
            return
        with self.rl.stopwatch.measure("weight_sync"):
            loader.sampler.engine.load_weights(self.rl.train_module.policy.weights, self.step)
        super()._evaluate()

    def _measure(self, batches: Batches) -> list[Totals]:
        """Returns each batch's totals, on the first rank."""
        module = self.rl.train_module
        objective = cast(SupervisedObjective, module.objective)
        totals = []
        with Activity("Evaluating", batches.per_pass) as activity:
            for number in range(batches.per_pass):
                if self.rl.halt.agree():
                    raise Interrupted
                data = batches.data(number) if self.is_leader else []
                logprobs = module.policy.forward(data)
                if data:
                    totals.append(objective.measure(data, logprobs))
                activity.advance()
        return totals


def _metrics(by_source: dict[str, list[Totals]]) -> dict[str, float]:
    """Returns the means over all sources under `eval/`, and each source's under `eval/SOURCE/`."""
    metrics = _means([totals for own in by_source.values() for totals in own], "eval/")
    for name, own in by_source.items():
        metrics |= _means(own, f"eval/{name}/")
    return metrics


def _means(batches: list[Totals], prefix: str) -> dict[str, float]:
    sums: Counter[str] = Counter()
    for totals in batches:
        sums.update(totals.sums)
    divisor = sum(totals.divisor for totals in batches)
    return {prefix + name: value / divisor for name, value in sums.items()}
