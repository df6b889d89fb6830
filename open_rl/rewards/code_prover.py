"""Has the code workers prove rows' tests, and remembers the results by content.

Only a row that has passed is remembered on disk. So whatever mends a bad row, it is not left out by an old result. A
failure of the sandbox is no result, and is never remembered.
"""

import asyncio
import contextlib
import functools
import hashlib
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from open_rl.data.columns import Example
from open_rl.files import cache_folder
from open_rl.rewards.answer import Answer
from open_rl.rewards.code import SHOWS_EVERY_TEST, CodeTask, metadata_of
from open_rl.rewards.code_proof import solution_cells
from open_rl.rewards.selection import VerifierChoice
from open_rl.rewards.settings import RewardSettings
from open_rl.rewards.verifiers import RUN_CODE
from open_rl.rewards.workers import RewardWorkers

_PAUSES = (0.0, 0.5, 2.0)


class Proof(NamedTuple):
    """What is known of a row's tests."""

    fault: str | None = None
    """Why the row is bad."""
    shows_every_test: bool = False
    """Then copying from the prompt passes them all, so nothing tells solving from copying."""
    failure: str | None = None
    """Why nothing is known."""


_SOUND = Proof()
"""The proof of a row with which nothing is wrong."""


class Prover:
    """Proves each row's tests once. Several event loops may use one prover, one after the other."""

    def __init__(self, settings: RewardSettings, choice: VerifierChoice, workers: RewardWorkers) -> None:
        self.settings = settings
        self.said: set[str] = set()
        """The kinds of left-out row that have been warned of."""
        self._choice = choice
        self._workers = workers
        self._known: dict[str, Proof] = {}
        self._under_way: dict[str, asyncio.Task[Proof]] = {}
        self._common_key = [_code_and_packages(), settings.code_settings()]

    def truths_of(self, example: Example) -> list[Any]:
        """Returns the row's tests. There are none if no verifier runs code for it."""
        return [check.truth for check in self._choice.checks(example) if check.verifier in RUN_CODE]

    async def prove(self, example: Example) -> Proof:
        for truth in self.truths_of(example):
            proof = await self._prove_once(truth, example)
            if proof != _SOUND:
                return proof
        return _SOUND

    async def _prove_once(self, truth: Any, example: Example) -> Proof:
        row = [truth, example.messages, example.starter_code, metadata_of(example), solution_cells(example)]
        key = hashlib.sha256(json.dumps([self._common_key, row], default=str).encode()).hexdigest()
        if key in self._known:
            return self._known[key]
        if key not in self._under_way:
            self._under_way[key] = asyncio.create_task(self._look_up_or_run(key, truth, example))
            self._under_way[key].add_done_callback(lambda _: self._under_way.pop(key))
        return await asyncio.shield(self._under_way[key])

    async def _look_up_or_run(self, key: str, truth: Any, example: Example) -> Proof:
        marker_file = cache_folder() / "proofs" / key[:2] / key[2:]
        with contextlib.suppress(OSError):
            if marker_file.is_file():
                return _SOUND
        proof = await self._run(truth, example)
        if not proof.failure:
            self._known[key] = proof
        if proof == _SOUND:
            with contextlib.suppress(OSError):  # Then it is proved again at the next start.
                marker_file.parent.mkdir(parents=True, exist_ok=True)
                marker_file.touch()
        return proof

    async def _run(self, truth: Any, example: Example) -> Proof:
        task = CodeTask(truth, is_proof=True)
        pauses = _PAUSES[:1] if self.settings.code_api_url else _PAUSES  # A server has its code_api_retries.
        for pause in pauses:
            await asyncio.sleep(pause)
            (outcome,) = await self._workers.score(task, example, [Answer("")], is_second_try=True)
            if not outcome.failure:
                fault = None if outcome.value else outcome.detail
                return Proof(fault, shows_every_test=bool(outcome.extras.get(SHOWS_EVERY_TEST)))
        return Proof(failure=outcome.detail.strip().rpartition("\n")[2] or outcome.failure)


@functools.cache
def _code_and_packages() -> str:
    """Returns a digest of all else that a proof depends on: our own code, Python, and what is installed."""
    package = Path(__file__).parent.parent
    files = [*package.glob("rewards/code*.py"), *package.glob("sandbox/*.py"), package / "data" / "close_values.py"]
    installed = sorted(path.name for folder in sys.path for path in Path(folder).glob("*.dist-info"))
    contents = [path.read_text(encoding="utf-8") for path in sorted(files)]
    return hashlib.sha256(json.dumps([sys.version, installed, contents]).encode()).hexdigest()
