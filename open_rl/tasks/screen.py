"""Keeps rows whose tests are bad out of training and evals, and stops a run that has many.

Whether a row is left out depends on its content alone, never on when it was proved or on what was cached.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Sequence

import numpy as np

from open_rl.data.prompts import Prompt, PromptSet
from open_rl.errors import InputError, RunError
from open_rl.rewards.code_prover import Proof, Prover

log = logging.getLogger(__name__)

_SAMPLE = 32
"""Rows that are proved at the start. Fewer than these say little about the share of bad ones."""
_SEARCHED_FOR_THE_SAMPLE = 2048
_USUAL_SHARE = 0.5
_RECENT = 16
_SHOWN = "its prompt shows every test, so copying would pass. Add hidden tests, or set {}"


class Screen:
    """Decides which of a task's training rows, or of its eval's, have tests that are good enough to be sampled."""

    def __init__(self, prover: Prover, prompts: PromptSet, is_for_training: bool) -> None:
        self._prover = prover
        self._prompts = prompts
        self._is_for_training = is_for_training
        self._keeps_shown_rows = prover.settings.code_keep_shown_rows and not is_for_training
        self._why_not_shown = _SHOWN.format("code_shown_tests_earn" if is_for_training else "code_keep_shown_rows")
        self._has_told_of_shown_rows = False
        self._proved: set[int] = set()
        self._faults: dict[int, str] = {}
        """By row, with its place."""
        self._recent_failures: deque[bool] = deque(maxlen=_RECENT)
        self._fewest_rows_to_judge = _SAMPLE
        """The share of bad rows is taken of at least this many, so that a few early ones do not stop the run."""

    async def try_a_sample(self) -> None:
        """Raises `InputError` if too many rows of a fixed sample are bad."""
        order = np.random.default_rng(0).permutation(len(self._prompts))[:_SEARCHED_FOR_THE_SAMPLE]
        prompts = (self._prompts[index] for index in order.tolist())
        sample = list(itertools.islice((each for each in prompts if self._prover.truths_of(each.example)), _SAMPLE))
        is_every_row = len(sample) == len(self._prompts)
        if len(self._prompts) <= _SEARCHED_FOR_THE_SAMPLE:
            self._fewest_rows_to_judge = len(sample)
        proofs = await self._prove(sorted(sample, key=lambda prompt: prompt.row))
        if proofs and all(proof.failure for proof in proofs):
            raise RunError(f"No row's tests could be run: {proofs[0].failure}.")
        if complaint := self._too_many_bad_rows():
            raise InputError(complaint)
        if is_every_row and proofs and not any(self._is_usable(proof) or proof.failure for proof in proofs):
            reason = proofs[0].fault or self._why_not_shown
            raise InputError(f"Every row is left out, such as {self._place(sample[0])}: {reason}.")

    async def usable(self, prompts: Sequence[Prompt]) -> list[bool]:
        """Returns which of these may be sampled. Raises `RunError` if too many were bad, or could not be proved."""
        proofs = await self._prove(prompts)
        if complaint := self._too_many_bad_rows():
            raise RunError(complaint)
        failures = [proof.failure for proof in proofs if proof.failure]
        if failures and sum(self._recent_failures) > self._prover.settings.max_reward_failure_share * _RECENT:
            raise RunError(
                f"The tests of {sum(self._recent_failures)} of the last {len(self._recent_failures)} rows could not be "
                f"run, which is more than max_reward_failure_share: {failures[0]}."
            )
        if not self._is_for_training:
            self._tell_of_shown_rows(prompts, proofs)
        return [self._is_usable(proof) for proof in proofs]

    async def prepare(self, prompts: Sequence[Prompt]) -> None:
        """Proves rows ahead of their turn, so that `usable` need not wait. Nothing is counted yet."""
        await asyncio.gather(*(self._prover.prove(prompt.example) for prompt in prompts))

    def _is_usable(self, proof: Proof) -> bool:
        return not (proof.fault or proof.failure or (proof.shows_every_test and not self._keeps_shown_rows))

    async def _prove(self, prompts: Sequence[Prompt]) -> list[Proof]:
        proofs = await asyncio.gather(*(self._prover.prove(prompt.example) for prompt in prompts))
        for prompt, proof in zip(prompts, proofs, strict=True):
            if not self._prover.truths_of(prompt.example):
                continue
            self._recent_failures.append(bool(proof.failure))
            if proof.failure:
                self._say_once("failure", prompt, f"its tests could not be run this time: {proof.failure}")
                continue
            self._proved.add(prompt.row)
            if proof.fault:
                self._faults[prompt.row] = f"{self._place(prompt)}: {proof.fault}"
                self._say_once("fault", prompt, proof.fault)
            elif proof.shows_every_test and self._is_for_training:
                self._say_once("shown", prompt, self._why_not_shown)
        return proofs

    def _tell_of_shown_rows(self, prompts: Sequence[Prompt], proofs: list[Proof]) -> None:
        """Warns once of how many of an eval's rows show all their tests. An eval asks about all its rows at once."""
        shown = [prompt for prompt, proof in zip(prompts, proofs, strict=True) if proof.shows_every_test]
        if shown and not (self._keeps_shown_rows or self._has_told_of_shown_rows):
            self._has_told_of_shown_rows = True
            first = f"{self._place(shown[0])}: {self._why_not_shown}"
            log.warning("The eval leaves out %d of %d rows, such as %s.", len(shown), len(prompts), first)

    def _say_once(self, kind: str, prompt: Prompt, reason: str) -> None:
        level = logging.DEBUG if kind in self._prover.said else logging.WARNING
        self._prover.said.add(kind)
        log.log(level, "Leaving out %s: %s. Further such rows are only counted.", self._place(prompt), reason)

    def _place(self, prompt: Prompt) -> str:
        return f"{prompt.source}, row {self._prompts.row_in_its_source(prompt) + 1}"

    def _too_many_bad_rows(self) -> str | None:
        most = self._prover.settings.code_max_bad_row_share
        most = _USUAL_SHARE if most is None else most
        if len(self._faults) <= most * max(len(self._proved), self._fewest_rows_to_judge):
            return None
        return (
            f"{len(self._faults)} of the {len(self._proved)} rows that were proved are bad, which is more than "
            f"code_max_bad_row_share {most:g}. The first is {next(iter(self._faults.values()))}."
        )
