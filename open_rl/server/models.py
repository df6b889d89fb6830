"""What the server holds on every rank: frozen base models, clients' adapters in training, and snapshots of those.

The methods are collective, as the Learner's are. Their keyword-only arguments count on the first rank alone.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from olmo_core.distributed.utils import get_world_size
from torch import Tensor

from open_rl.devices.out_of_memory import needing_memory
from open_rl.engines.embedded.decoder import Decoder
from open_rl.engines.embedded.engine import decode_on_all_ranks
from open_rl.engines.embedded.samples import DecodeRequest
from open_rl.engines.vllm.engine import VLLMEngine
from open_rl.errors import InputError, RunError
from open_rl.learner.learner import Learner, StepResult
from open_rl.learner.optimizer import DIVERGED_WEIGHT, AdamParams
from open_rl.model.interface import TreeModel
from open_rl.model.lora import Adapter, AdapterSpec
from open_rl.model.source import ModelSource
from open_rl.server.losses import NamedLoss
from open_rl.server.messages import Limits
from open_rl.types import Datum, Sampling

_HOST = torch.device("cpu")
_needing_memory = needing_memory("training", "Send shorter data, or start the server with gradient_checkpointing.")


@dataclass
class Base:
    """A frozen model that clients can name."""

    names: list[str]
    source: ModelSource
    model: TreeModel
    decoder: Decoder
    limits: Limits


class Frozen(NamedTuple):
    """The weights that a sampler samples from: the index of a base model, and the name of a snapshot on top of it."""

    base: int
    snapshot: str | None = None


class Models:
    """One rank's base models, learners and snapshots. Adapters are trained on the first base."""

    def __init__(
        self, bases: list[Base], row_tokens: int, dp_group: dist.ProcessGroup | None, engine: VLLMEngine | None
    ) -> None:
        self.bases = bases
        self.engine = engine
        self.learners: dict[str, Learner] = {}
        self.snapshots: dict[str, Adapter] = {}
        """Frozen copies of adapters, in the host's memory."""
        self._row_tokens = row_tokens
        self._dp_group = dp_group

    def create(self, name: str, spec: AdapterSpec, seed: int) -> None:
        self.learners[name] = self._learner(0, Adapter.new(spec, self.bases[0].model, seed))

    @torch.no_grad()
    def restore(self, name: str, saved: Adapter, adam_state: dict[str, Tensor] | None) -> None:
        learner = self._learner(0, saved.copy_to(self.bases[0].model.device, is_trained=True))
        if adam_state is not None:
            for key, value in flat_adam_state(learner).items():
                value.copy_(adam_state[key])
        self.learners[name] = learner

    def freeze(self, name: str, source: str | Adapter) -> None:
        """Takes a snapshot of a model in training, or of a saved adapter."""
        adapter = self.learners[source].adapter if isinstance(source, str) else source
        assert adapter is not None
        # On vLLM, logits that are not finite would end the engine for every client.
        if not torch.nn.utils.get_total_norm(adapter.parameters.values(), math.inf) < DIVERGED_WEIGHT:
            raise InputError("The model has diverged, and cannot be sampled. Load a checkpoint, and lower the rate.")
        self.snapshots[name] = adapter.copy_to(_HOST)

    def drop(self, names: list[str]) -> None:
        for name in names:
            self.learners.pop(name, None)
            self.snapshots.pop(name, None)

    @_needing_memory
    def forward(self, name: str, *, data: Sequence[Datum] = ()) -> list[np.ndarray]:
        return self.learners[name].forward(data)

    @_needing_memory
    def forward_backward(
        self, name: str, loss: NamedLoss, *, data: Sequence[Datum] = ()
    ) -> tuple[list[np.ndarray], float]:
        """Returns the log-probs and the loss. A call that fails leaves the gradient as it found it."""
        learner = self.learners[name]
        earlier = [(parameter, parameter.grad) for parameter in learner.parameters.values()]
        learner.zero_grads()
        try:
            output = learner.forward_backward(data, loss)
            if not (math.isfinite(output.loss) and math.isfinite(learner.gradient_norm())):
                raise InputError(
                    "The loss or its gradient is not finite, so nothing was added to the model's gradient. Check the "
                    "size of the inputs, and that the model has not diverged."
                )
        except BaseException:
            for parameter, gradient in earlier:
                parameter.grad = gradient
            raise
        for parameter, gradient in earlier:
            if gradient is not None and parameter.grad is not None:
                parameter.grad += gradient
        return output.reported, output.loss

    def optim_step(self, name: str, adam: AdamParams) -> StepResult:
        return self.learners[name].optim_step(adam)

    @_needing_memory
    def logprobs(self, frozen: Frozen, *, data: Sequence[Datum] = ()) -> list[np.ndarray]:
        return self._learner(frozen.base, self._on_device(frozen)).forward(data)

    def sample(
        self, frozen: Frozen, sampling: Sampling, *, groups: Sequence[list[DecodeRequest]] = ()
    ) -> RunError | None:
        """Sets the requests' results with the embedded engine. Each group shares a prompt, and so a rank."""
        ranks = get_world_size()
        by_rank: list[list[DecodeRequest]] = [[] for _ in range(ranks)]
        for number, group in enumerate(groups):
            by_rank[number % ranks] += group
        decoder = self.bases[frozen.base].decoder
        decoder.adapter = self._on_device(frozen)
        try:
            return decode_on_all_ranks(decoder, by_rank, sampling)
        finally:
            decoder.adapter = None

    def send_base_to_engines(self) -> None:
        """Gives the base model to vLLM's servers that lack it, at the start or after a restart."""
        if self.engine:
            self.engine.load_weights(self._learner(0, None).weights, version=0)

    def _on_device(self, frozen: Frozen) -> Adapter | None:
        if frozen.snapshot is None:
            return None
        if frozen.snapshot not in self.snapshots:
            raise InputError("The sampler has been freed, because its session has ended.")
        return self.snapshots[frozen.snapshot].copy_to(self.bases[frozen.base].model.device)

    def _learner(self, base: int, adapter: Adapter | None) -> Learner:
        return Learner(self.bases[base].model, self._row_tokens, self._dp_group, adapter)


def flat_adam_state(learner: Learner) -> dict[str, Tensor]:
    """Returns the optimizer's live tensors, each under one name."""
    by_parameter = learner.optimizer.state_dict()["state"]
    return {f"{name}.{kind}": value for name, state in by_parameter.items() for kind, value in state.items()}
