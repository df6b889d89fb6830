import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from olmo_core.distributed.utils import broadcast_object

from open_rl.algorithms.policy_gradient import MEAN_GAP, mean_gap
from open_rl.algorithms.to_data import to_data
from open_rl.callbacks.base import RunCallback
from open_rl.errors import RunError
from open_rl.processes.ranks import from_first_rank
from open_rl.types import Sampling, Turn

log = logging.getLogger(__name__)

_PROBE_TOKENS = 16
_USUAL_GAP = {"float32": 0.005, "bfloat16": 0.2, "fp8": 0.5}


@dataclass
class GapGuardCallback(RunCallback):
    """Stops the run if the sampler's and the trainer's log-probs differ, which means that the weight sync is broken.

    Servers with our extension also compare checksums. For stock servers, this is the only check.
    """

    priority: ClassVar[int] = 45

    probe_every: int = 20
    """Steps between probes of the servers with our extension, whose checksums are checked at every sync."""

    _limit: float = math.inf
    _is_on_policy: bool = False
    _allowance: float = 0.0

    def pre_train(self) -> None:
        dtypes = {self.rl.settings["model_dtype"], *self.rl.engine.dtypes}
        usual = max(_USUAL_GAP.get(dtype, _USUAL_GAP["bfloat16"]) for dtype in dtypes)
        self._limit = broadcast_object(self.rl.settings["max_logprob_gap"] or usual)
        self._probe()

    def pre_step(self, batch: dict[str, Any]) -> None:
        self._is_on_policy = from_first_rank(
            lambda: all(group.policy_step == self.step - 1 for group in batch["groups"])
        )
        self._allowance = from_first_rank(lambda: max(_gap_of_truncation(group.sampling) for group in batch["groups"]))

    def pre_first_update(self) -> None:
        """Checks the batch's gap. By now the trainer's log-probs are known, and no weight has changed yet."""
        module = self.rl.train_module
        is_policy_trained = MEAN_GAP in module.update_metrics
        if not (is_policy_trained and self._is_on_policy):
            return
        if len(module.progress.updates) == 1:
            gap = module.update_metrics[MEAN_GAP]
        else:
            gap = from_first_rank(lambda: mean_gap(module.progress.data))
        if not self._check("the samples", gap, self._limit + self._allowance):
            module.discard_update()

    def post_step(self) -> None:
        self._probe()

    @property
    def _sampling(self) -> Sampling:
        return self.rl.data_loader.sampling

    def _probe(self) -> None:
        """Checks the gap on a short fresh sample, which tests the weights even when the batches are stale."""
        if self.rl.halt.agreed:
            return
        length = min(_PROBE_TOKENS, self._sampling.max_tokens)
        sampling = dataclasses.replace(
            self._sampling, max_tokens=length, top_p=1.0, top_k=0, likeliest=0, stop_ids=(), stop_strings=()
        )
        first = self.rl.data_loader.prompts[0]
        prompt, pictures = first.token_array, first.example.pictures
        module = self.rl.train_module
        with self.rl.stopwatch.measure("weight_sync"):
            samples = self.rl.engine.probe(prompt, sampling, self.step, self.probe_every, pictures)
            data = [
                to_data([Turn(prompt, sample)], pictures=pictures)[0].with_inputs(temperature=sampling.temperature)
                for sample in samples.values()
            ]
            # Only the first rank gets the log-probs, and the others then agree to its halt.
            for name, own in zip(samples, module.policy.forward(data), strict=False):
                self._check(f"a probe of {name}", float(abs(own - samples[name].logprob_array).mean()), self._limit)
        self.rl.halt.agree()

    def _check(self, subject: str, gap: float, limit: float) -> bool:
        """Returns whether the gap is within the limit, and halts the run if not."""
        if not gap <= limit:  # Written this way, NaN fails too.
            self.rl.halt.request(
                RunError(
                    f"The weight sync is broken: at step {self.step}, the sampler's and the trainer's log-probs of "
                    f"{subject} differ by {gap:.3g} on average, and the limit is {limit:.3g}. The engine holds other "
                    "weights or another model. If this gap is known to be rounding, raise max_logprob_gap."
                )
            )
        return gap <= limit


def _gap_of_truncation(sampling: Sampling) -> float:
    """Returns the largest gap that top-k and top-p explain.

    Without the mask's replay, vLLM's log-probs exceed the trainer's by minus the log of the mass that was kept.
    """
    if sampling.replays_mask:
        return 0.0
    return math.inf if sampling.top_k else -math.log(sampling.top_p)
