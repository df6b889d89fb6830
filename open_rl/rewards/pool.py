"""Scoring processes, each fed by a thread. One that hangs or crashes is replaced, and more start under load."""

import array
import asyncio
import dataclasses
import functools
import logging
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import psutil

from open_rl.data.columns import Example
from open_rl.errors import InputError, first_line
from open_rl.processes.packing import pack
from open_rl.rewards.answer import Answer
from open_rl.rewards.outcome import ANSWERS_FAULT, Outcome
from open_rl.rewards.process import WorkerProcess
from open_rl.rewards.worker import RewardName, Rewards
from open_rl.types import Sample

log = logging.getLogger(__name__)

_MOST_WORKERS = 64
_PATIENCE_SECONDS = 0.05
# If a verifier fails on this too, the fault is its own or the ground truth's.
_HARMLESS_ANSWER = r"</think><answer>\boxed{1}</answer>"
_STALLED_SHARE = 0.05  # A worker that got less of a core than this was held up by the machine.


@dataclass
class Job:
    """Samples of one prompt for one reward to score together."""

    reward: RewardName
    example: Example
    answers: list[Answer]
    deliver: list[Callable[[Outcome], None]]
    """One for each answer."""
    is_second_try: bool = False
    queued_at: float = field(default_factory=time.monotonic)

    def only(self, members: list[int]) -> "Job":
        answers = [self.answers[n] for n in members]
        return Job(self.reward, self.example, answers, [self.deliver[n] for n in members], is_second_try=True)


class WorkerPool:
    """The processes that run rewards."""

    def __init__(self, recipe: tuple, timeout: float, limit: int | None) -> None:
        """`recipe` holds the arguments of `Rewards`. Raises `InputError` if they cannot be built."""
        self._recipe = recipe
        self._timeout = timeout
        self._limit = limit
        self._jobs: queue.Queue[Job | None] = queue.Queue()
        self._processes: dict[threading.Thread, WorkerProcess] = {}
        self._threads: list[threading.Thread] = []
        self._closed = threading.Event()
        self._has_jobs = threading.Event()
        self._cpu_share: float | None = None
        self._slowest_sample = 0.0
        self._sources: dict[str, bytes] = {}
        try:
            self._packed = pack(recipe, recipe[0]) if limit != 0 else b""
        except Exception as error:
            self._limit = 0
            log.warning(
                "The reward cannot be sent to worker processes (%s), so it runs in a thread, with no time limit.",
                first_line(error),
            )
        try:
            self.functions: list[tuple[str, bool]] = self._add_worker().result()
        except BaseException:
            self.close()
            raise
        if self._limit not in (0, 1):
            threading.Thread(target=self._grow, name="reward pool", daemon=True).start()

    async def score(self, reward: RewardName, example: Example, samples: list[Sample]) -> list[Outcome]:
        outcomes: list[Future[Outcome]] = [Future() for _ in samples]
        for outcome in outcomes:
            outcome.set_running_or_notify_cancel()  # A worker sets it, even if nothing waits for it any more.
        answers = [_as_answer(sample, is_for_verifier=not isinstance(reward, int)) for sample in samples]
        self._submit(Job(reward, example, answers, [outcome.set_result for outcome in outcomes]))
        return [await asyncio.wrap_future(outcome) for outcome in outcomes]

    def _submit(self, job: Job) -> None:
        self._jobs.put(job)
        self._has_jobs.set()

    def close(self) -> None:
        self._closed.set()
        self._has_jobs.set()
        for _ in self._threads:
            self._jobs.put(None)
        for process in list(self._processes.values()):
            process.kill()

    def _add_worker(self) -> Future:
        built: Future = Future()
        self._threads.append(threading.Thread(target=self._serve, args=(built,), name="reward", daemon=True))
        self._threads[-1].start()
        return built

    def _grow(self) -> None:
        """Doubles the workers while jobs queue: up to the cores if rewards compute, and beyond if they wait."""
        while self._has_jobs.wait() and not self._closed.wait(_PATIENCE_SECONDS):
            with self._jobs.mutex:
                oldest = next(iter(self._jobs.queue), None)
                waiting = len(self._jobs.queue)
                if oldest is None:
                    self._has_jobs.clear()
            if oldest and time.monotonic() - oldest.queued_at > _PATIENCE_SECONDS:
                count = min(waiting, len(self._threads), self._room())
                for built in [self._add_worker() for _ in range(count)]:
                    built.exception()

    def _room(self) -> int:
        if self._limit:
            return self._limit - len(self._threads)
        waits = self._cpu_share is not None and self._cpu_share < 0.2
        most = _MOST_WORKERS if waits else min(_MOST_WORKERS, max(2, os.cpu_count() or 1))
        try:
            size = max(psutil.Process(each.process.pid).memory_info().rss for each in list(self._processes.values()))
        except psutil.Error:  # One is being replaced.
            return 0
        return min(most - len(self._threads), psutil.virtual_memory().available // 4 // max(size, 1))

    def _serve(self, built: Future) -> None:
        try:
            rewards = Rewards(*self._recipe) if self._limit == 0 else None
            built.set_result(rewards.describe() if rewards else self._start_process())
        except Exception as error:
            built.set_exception(error)
            if len(self._threads) > 1 and not self._closed.is_set():
                self._limit = len(self._threads)
                log.warning("A further reward worker did not start: %s", error)
            return
        while (job := self._jobs.get()) and not self._closed.is_set():
            try:
                outcomes = self._score(job, rewards)
            except Exception:  # Were this thread to end, the run would wait for the job for ever.
                outcomes = [Outcome(failure="exception", detail=traceback.format_exc().strip())] * len(job.answers)
            has_failed = all(outcome.failure in ("timeout", "crash", "exception") for outcome in outcomes)
            if has_failed and len(job.answers) > 1 and not job.is_second_try:
                self._find_the_fault(job)
            elif not self._closed.is_set():
                for deliver, outcome in zip(job.deliver, outcomes, strict=True):
                    deliver(outcome)
        if rewards:
            rewards.close()

    def _score(self, job: Job, rewards: Rewards | None) -> list[Outcome]:
        def attempt(answers: list[Answer]) -> list[Outcome]:
            task = job.reward, job.example, answers
            return rewards.score(*task) if rewards else self._score_in_process(task, self._seconds_for(job))

        outcomes = attempt(job.answers)
        if not isinstance(job.reward, tuple) or self._closed.is_set():
            return outcomes
        if outcomes[0].failure == "crash":  # The worker may have been killed from outside.
            outcomes = attempt(job.answers)
        (outcome,) = outcomes
        # An answer that breaks a verifier is wrong. Left unscored, it would escape its penalty.
        if outcome.failure and not outcome.was_stalled and not attempt([Answer(_HARMLESS_ANSWER)])[0].failure:
            return [Outcome(0.0, failure=ANSWERS_FAULT, detail=outcome.detail)]
        return outcomes

    def _find_the_fault(self, job: Job) -> None:
        """Tries each sample alone. Those that pass are scored together again, since a reward may compare them."""
        alone: dict[int, Outcome] = {}
        lock = threading.Lock()

        def note(index: int, outcome: Outcome) -> None:
            with lock:
                alone[index] = outcome
                if len(alone) < len(job.answers):
                    return
            if passed := sorted(member for member, found in alone.items() if not found.failure):
                self._submit(job.only(passed))
            for member in alone.keys() - passed:
                job.deliver[member](alone[member])

        for index in range(len(job.answers)):
            self._submit(dataclasses.replace(job.only([index]), deliver=[functools.partial(note, index)]))

    def _seconds_for(self, job: Job) -> float:
        """At first a batch gets one sample's limit, unless samples are known to be slow, so a hang shows soon."""
        full = len(job.answers) * self._timeout
        return full if job.is_second_try else min(full, max(self._timeout, 3 * len(job.answers) * self._slowest_sample))

    def _start_process(self) -> list[tuple[str, bool]]:
        process = self._processes[threading.current_thread()] = WorkerProcess(self._packed, self._sources)
        return process.build()

    def _score_in_process(self, task: Any, seconds: float) -> list[Outcome]:
        count = len(task[2])
        cpu_before = 0.0
        try:
            if self._processes[threading.current_thread()].process.poll() is not None:
                self._processes[threading.current_thread()].kill()  # What it had started may still run.
                self._start_process()
            started = time.monotonic()
            cpu_before = self._processes[threading.current_thread()].cpu_seconds()
            outcomes, cpu_seconds = self._processes[threading.current_thread()].ask(task, seconds)
        except (TimeoutError, EOFError, OSError, InputError) as error:
            process = self._processes[threading.current_thread()]
            was_stalled = process.cpu_seconds() - cpu_before < _STALLED_SHARE * seconds
            process.kill()
            if isinstance(error, TimeoutError):
                detail = f"no result within {seconds:g} s (reward_timeout)"
                return [Outcome(failure="timeout", detail=detail, was_stalled=was_stalled)] * count
            return [
                Outcome(failure="crash", detail=f"its process ended with status {process.process.returncode}. {error}")
            ] * count
        elapsed = time.monotonic() - started
        self._slowest_sample = max(self._slowest_sample, elapsed / count)
        if elapsed > 0.02:
            self._cpu_share = max(self._cpu_share or 0.0, cpu_seconds / elapsed)
        return outcomes


def _as_answer(sample: Sample, is_for_verifier: bool) -> Answer:
    if is_for_verifier:
        return Answer(sample.completion.text)
    # As compact as NumPy's arrays, but a worker reads these without importing that.
    tokens = array.array("i", sample.token_array.tobytes())
    if sample.interaction is None:
        return Answer(sample.text, tokens)
    messages = [
        {name: value for name, value in each.items() if name != "sampled"} for each in sample.interaction.messages
    ]
    return Answer(sample.text, tokens, messages, sample.interaction.environment)
