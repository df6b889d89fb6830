"""Guards the CUDA graphs: each kind's first steps are compared with plain ones, which take over after a fault."""

import logging
from collections import Counter

import numpy as np
import torch

from open_rl.engines.embedded.samples import RunningSample
from open_rl.engines.embedded.steps import Drawn, PlainStep, ReplayedStep, graph_rows
from open_rl.errors import first_line

log = logging.getLogger(__name__)

_CHECKED_STEPS = 4
# The share of the probability that may lie on other tokens, as a mean over the samples.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05}


class CheckedStep:
    """Takes each step of decoding, as a CUDA graph where that has proved right. One lasts for the whole run."""

    def __init__(self, uses_graphs: bool, compiles: bool) -> None:
        self._uses_graphs = uses_graphs
        self._compiles = compiles
        self._checks: Counter[tuple[int, ...]] = Counter()
        """How many steps of each kind of graph have been checked."""
        self._replayed: ReplayedStep | None = None

    def end_round(self) -> None:
        """Frees the graphs, which hold the round's cache."""
        self._replayed = None

    def __call__(self, plain: PlainStep, running: list[RunningSample], uniforms: np.ndarray) -> Drawn:
        if not self._uses_graphs:
            return plain(running, uniforms)
        self._replayed = self._replayed or ReplayedStep(plain, self._compiles)
        sampling = plain.sampling
        # These choose a graph's kernels.
        drawing = (sampling.temperature == 0, sampling.top_p < 1, sampling.top_k > 0, sampling.has_mask)
        kind = (graph_rows(len(running)), sampling.likeliest, *drawing)
        if self._checks[kind] == _CHECKED_STEPS:
            return self._replayed(running, uniforms)
        self._checks[kind] += 1
        with plain.cache.recurrent.rehearsing():
            expected = plain(running, uniforms).logits.float().softmax(-1)
        try:
            # The graph goes second, so that the cache holds what it wrote, as in a step that is not checked.
            with plain.cache.recurrent.rehearsing():
                drawn = self._replayed(running, uniforms)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"failed ({type(error).__name__}: {first_line(error)})"
        else:
            moved = (drawn.logits[: len(running)].float().softmax(-1) - expected).abs().sum(-1).mean().item() / 2
            if moved <= _TOLERANCES[plain.model.compute_dtype] or not expected.isfinite().all():
                return self._replayed(running, uniforms)
            fault = f"disagrees with the plain step on {moved:.1%} of the probability"
        log.warning(
            "The CUDA graph for decoding %s. Sampling goes on without it, which is right but slower. "
            "Set cuda_graphs to false to skip the attempt.",
            fault,
        )
        self._uses_graphs = False
        self.end_round()
        return plain(running, uniforms)
