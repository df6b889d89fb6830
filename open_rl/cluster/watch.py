"""Watches a node's learners, and agrees with the other nodes on how the job has ended."""

import contextlib
import json
import pickle
import signal
import subprocess
import time
from pathlib import Path

import torch.distributed as dist

from open_rl.cluster.learner import outcome_file
from open_rl.cluster.node import Node
from open_rl.config import Config
from open_rl.errors import Failure, InputError, LeaderGone, RankCrashed, RankDied, RunError, Stopped

_SILENT_SECONDS = 120
# How long the other ranks get to end by themselves.
_GRACE_SECONDS = 20
_GRACE_SECONDS_AFTER_A_CRASH = 2


class Watch:
    """Follows one node's learners until the job has ended."""

    def __init__(
        self,
        config: Config,
        node: Node,
        store: dist.Store,
        learners: dict[int, subprocess.Popen],
        exchange: Path,
        signals: list[int],
    ) -> None:
        self._counts = config.learner.learners_by_node
        self._node = node.number
        self._store = dist.PrefixStore("open_rl job", store)
        self._learners = learners
        self._exchange = exchange
        self._signals = signals
        self._first_signal: int | None = None
        self._signals_shared = 0
        """How many of this node's signals are in the store."""
        self._signals_passed_on = 0
        """How many of the store's signals this node's learners have got."""
        self._heartbeats: dict[int, tuple[int, float]] = {}
        """By node, its count of heartbeats, and when that last changed."""

    def until_the_end(self) -> Failure | None:
        """Returns the job's failure, if any. It is the same on every node."""
        try:
            while not (self._store.check(["end"]) or self._has_ended_here() or self._has_lost_a_node()):
                self._pass_on_signals()
                time.sleep(0.1)
            self._wait_for_learners(self._own_failure() or self._agreed_end())
            failure = self._own_failure()
            if isinstance(failure, RankCrashed) and len(self._counts) > 1:
                time.sleep(3)  # It may only be the echo of a death on another node, which should report first.
            if failure or self._node == 0:
                self._store.compare_set("end", "", _encode(failure))
            self._store.wait(["end"])
            failure = self._agreed_end()
            self._leave()
            return failure
        except dist.DistError:
            stopped = Stopped(self._signals[0]) if self._signals else None
            return stopped or LeaderGone("Node 0 is gone, and with it rank 0. See that node's output.")

    def _has_ended_here(self) -> bool:
        codes = [process.poll() for process in self._learners.values()]
        has_one_failed = any(codes)
        have_all_ended = bool(codes) and None not in codes
        return has_one_failed or have_all_ended

    def _has_lost_a_node(self) -> bool:
        """Sends a heartbeat. Node 0 also ends the job if a node of learners is silent, which NCCL would wait out."""
        self._store.add(f"beat {self._node}", 1)
        if self._node != 0:
            return False
        nodes_with_learners = [node for node, count in enumerate(self._counts) if count]
        for node in nodes_with_learners:
            beats = self._store.add(f"beat {node}", 0)
            if beats == 0 or beats != self._heartbeats.get(node, (0, 0))[0]:
                self._heartbeats[node] = beats, time.monotonic()
            elif time.monotonic() - self._heartbeats[node][1] > _SILENT_SECONDS:
                self._store.compare_set("end", "", _encode(RankDied(f"Node {node} has stopped answering.")))
                return True
        return False

    def _pass_on_signals(self) -> None:
        """Gives this node's learners every signal of every node, since a repeated Ctrl-C means more than the first."""
        for number in self._signals[self._signals_shared :]:
            self._store.append("signals", f"{number} ")  # type: ignore[attr-defined]
            self._signals_shared += 1
        numbers = self._store.get("signals").split() if self._store.check(["signals"]) else []
        for number in map(int, numbers[self._signals_passed_on :]):
            self._first_signal = self._first_signal or number
            self._signals_passed_on += 1
            for process in self._learners.values():
                process.send_signal(number)

    def _wait_for_learners(self, failure: Failure | None) -> None:
        is_sudden = isinstance(failure, RankCrashed | RankDied)
        if isinstance(failure, RankDied):
            self._store.compare_set("end", "", _encode(failure))
        deadline = time.monotonic() + (_GRACE_SECONDS_AFTER_A_CRASH if is_sudden else _GRACE_SECONDS)
        for process in self._learners.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))

    def _own_failure(self) -> Failure | None:
        """Returns a rank's death, or else the earliest error: the later ones follow from it."""
        failed = {rank: process.returncode for rank, process in self._learners.items() if process.poll()}
        for rank, code in failed.items():
            if not outcome_file(self._exchange, rank).exists():
                # A signal may come before the learner has its handler.
                if self._first_signal and code in (-self._first_signal, 1):
                    return Stopped(self._first_signal)
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                hint = " That is often a lack of memory." if code == -signal.SIGKILL else ""
                return RankDied(f"Rank {rank} on node {self._node} {cause}.{hint} The same command resumes.")
        files = sorted(
            (outcome_file(self._exchange, rank) for rank in failed), key=lambda file: file.stat().st_mtime_ns
        )
        errors = [pickle.loads(file.read_bytes()) for file in files]
        return min(errors, key=lambda error: isinstance(error, RankCrashed), default=None)

    def _agreed_end(self) -> Failure | None:
        if not self._store.check(["end"]):
            return None
        kind, detail = json.loads(self._store.get("end"))
        kinds = {each.__name__: each for each in (InputError, RankCrashed, RankDied, Stopped)}
        return kinds.get(kind, RunError)(detail) if detail else None  # type: ignore[return-value]

    def _leave(self) -> None:
        """Says that this node is done. Node 0 then waits for the others, since the store lives in it."""
        self._store.set(f"left {self._node}", "")
        deadline = time.monotonic() + 30
        others = [f"left {node}" for node in range(len(self._counts))]
        while self._node == 0 and time.monotonic() < deadline and not self._store.check(others):
            time.sleep(0.1)


def _encode(failure: Failure | None) -> str:
    detail = failure.signal.value if isinstance(failure, Stopped) else failure and str(failure)
    kind = InputError if isinstance(failure, InputError) else type(failure)
    return json.dumps([kind.__name__, detail])
