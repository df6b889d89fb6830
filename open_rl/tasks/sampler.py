"""How the learners wait for the producer."""

from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from open_rl.engines.interface import Engine
from open_rl.errors import InputError, RunError
from open_rl.processes.halt import Halt, Interrupted
from open_rl.processes.ranks import from_first_rank
from open_rl.tasks.producer import Producer
from open_rl.terminal.display import Activity

T = TypeVar("T")
# The ranks meet this often while they wait, so that no collective times out and a signal to any of them is heard.
_HEARTBEAT_SECONDS = 0.5


@dataclass
class Sampler:
    """Runs jobs on the producer while all ranks wait. Every rank has one, and only the first has the producer."""

    engine: Engine
    halt: Halt
    producer: Producer | None

    def run(self, job: Callable[[Producer], Coroutine[Any, Any, list[T]]], description: str, samples: int) -> list[T]:
        """Runs the job on the producer. Returns its result on the first rank, and an empty list on the others.

        Every rank must call this. Raises `Interrupted` if the run is halting, as it is once the job has failed.
        """
        if self.producer is None:
            self._attend(None)
            return []
        with Activity(description, samples) as self.producer.progress:
            future = self.producer.run(job(self.producer))
            try:
                self._attend(future)
            finally:
                future.cancel()
        return future.result()

    def _attend(self, job: Future | None) -> None:
        """Waits with the other ranks until the job is done, and meanwhile runs the embedded engine's rounds."""
        try:
            while True:
                state = from_first_rank(lambda: self._wait(job))
                if self.halt.agree():
                    raise Interrupted
                if state == "done":
                    return
                if state == "needs learners":
                    self.engine.run_on_learners()
        finally:
            self.engine.end_episodes()

    def _wait(self, job: Future | None) -> Literal["running", "needs learners", "done"]:
        assert self.producer is not None and job is not None
        if self.halt.cause is None and self.producer.wait(job, _HEARTBEAT_SECONDS):
            return "needs learners"
        if not job.done():
            return "running"
        try:
            job.result()
        except (InputError, RunError) as error:
            self.halt.request(error)
        return "done"
