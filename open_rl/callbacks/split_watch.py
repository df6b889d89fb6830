"""Finds from a run's measured times whether another split of its GPUs would be faster."""

import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from open_rl.engines.vllm.splits import Split, splits

_FIRST_STEPS = 10  # These compile, and fill the queue.
_MEASURED_STEPS = 20
_WORTH_SAYING = 0.85  # A split is advised only if a step would take at most this share of its present time.


class SplitWatch:
    """Predicts a step's time under other splits of the GPUs between learners and engines.

    It assumes that each side's time falls in proportion to its GPUs. An engine with any request counts as busy.
    """

    def __init__(self, settings: Mapping[str, Any], gpus: int) -> None:
        """`gpus` are those of one node."""
        learners = list(settings["num_learners_per_node"] or [1])
        nodes = max(settings["num_nodes"] or 1, len(learners))
        gpus_per_engine = settings["vllm_tensor_parallel_size"]
        gpus_per_replica = settings["tensor_parallel_degree"] * settings["sequence_parallel_size"]
        self._own = Split(tuple(learners), settings["vllm_num_engines"], gpus_per_engine)
        # A job on a part of its nodes may have no right to the rest.
        used = self._own.learners + self._own.engines * gpus_per_engine
        self._others = list(splits(nodes, min(gpus, used), gpus_per_engine, gpus_per_replica))
        self._steps_to_skip = _FIRST_STEPS
        self._rows: list[Mapping[str, float]] = []
        self._idle_before = self._began = 0.0

    def advice_after(self, metrics: Mapping[str, float], idle_seconds: float) -> str | None:
        """Records a step, and may return advice. `idle_seconds` is an engine's total time without requests so far."""
        if self._steps_to_skip:
            self._steps_to_skip -= 1
            self._begin_window(idle_seconds)
            return None
        self._rows.append(metrics)
        if len(self._rows) < _MEASURED_STEPS:
            return None
        idle_share = (idle_seconds - self._idle_before) / (time.monotonic() - self._began)
        advice = self._advice(idle_share)
        self._begin_window(idle_seconds)
        return advice

    def _begin_window(self, idle_seconds: float) -> None:
        self._rows = []
        self._idle_before = idle_seconds
        self._began = time.monotonic()

    def _advice(self, idle_share: float) -> str | None:
        def mean(part: str) -> float:
            return fmean(row.get(f"time/{part}", 0.0) for row in self._rows)

        total, training = mean("total"), mean("training")
        unchanged = mean("weight_sync") + mean("eval") + mean("saving")
        sampling = max(0.0, (1 - idle_share) * total - unchanged)

        def seconds(split: Split) -> float:
            own = self._own
            return unchanged + max(training * own.learners / split.learners, sampling * own.engines / split.engines)

        best = min(self._others, key=seconds, default=self._own)
        if seconds(best) > _WORTH_SAYING * seconds(self._own):
            return None
        return (
            f"Of a step's {total:.3g} s, the learners work for {training:.3g} and the engines for {sampling:.3g}. "
            f"With {best.flags} it could take about {total - seconds(self._own) + seconds(best):.3g} s. "
            "`open-rl check --gpus N` shows whether that fits, and the run resumes under any split."
        )
