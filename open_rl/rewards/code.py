"""The verifiers `code` and `code_stdio`: the share of a row's tests that the answer's program passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from open_rl.data.cells import column_key
from open_rl.data.columns import Example
from open_rl.data.sections import with_its_opening, without_thinking
from open_rl.rewards.code_extraction import program_in
from open_rl.rewards.code_imports import with_usual_imports
from open_rl.rewards.code_output import prints_the_same
from open_rl.rewards.code_proof import find_fault
from open_rl.rewards.code_shown import shown_tests
from open_rl.rewards.code_tests import Call, InputOutput, Test, names_tested, read_tests
from open_rl.rewards.outcome import Outcome
from open_rl.rewards.settings import RewardSettings
from open_rl.sandbox.client import Sandbox, SandboxError, Verdict
from open_rl.sandbox.limits import Limits

SHOWS_EVERY_TEST = "shows_every_test"
# A proof asks whether the tests are right. With this many times the limit, it hardly depends on the machine's speed.
_TIME_FACTOR_IN_A_PROOF = 5
_ASSERTS_IN_A_TEST = 10
_LARGEST_TIME_FACTOR = 10


@dataclass
class CodeTask:
    """What a worker is asked to check an answer against."""

    truth: Any
    is_proof: bool = False
    """Asks about the tests themselves. The outcome is 1, or 0 with the fault as its detail."""


class CodeVerifier:
    """Runs an answer's program in the sandbox or on a server, and scores it. It lives in a reward's worker."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._limits = Limits(settings.code_max_execution_time, settings.code_max_memory_mib)
        self._runner: Any
        if url := settings.code_api_url:
            from open_rl.sandbox.remote import CodeServer

            at_once = settings.code_api_concurrency
            self._runner = CodeServer(url, settings.code_api_timeout, settings.code_api_retries, at_once)
        else:
            self._runner = Sandbox(settings.code_packages)
        self._server_judges = bool(url) and not self._runner.is_sandbox_fusion

    def close(self) -> None:
        self._runner.close()

    def score(self, task: CodeTask, example: Example, text: str) -> Outcome:
        try:
            return self._prove(task, example) if task.is_proof else self._score(task, example, text)
        except SandboxError as error:
            return Outcome(failure="sandbox", detail=f"the sandbox failed: {error}")

    def _score(self, task: CodeTask, example: Example, text: str) -> Outcome:
        tests = read_tests(task.truth, metadata_of(example))
        answer = without_thinking(with_its_opening(text, example.opens_thinking))
        program = program_in(answer, lambda: names_tested(tests), example.starter_code)
        threshold = self._settings.code_pass_rate_reward_threshold
        extras = {"refused_by_server": float(self._runner.refuses(program))} if self._server_judges else {}

        limits = self._limits_for(tests)
        verdicts = []
        failed = 0
        for verdict in self._run(program, tests, limits):
            verdicts.append(verdict)
            if not verdict.has_passed:
                failed += 1
            if (len(tests) - failed) / len(tests) < threshold:
                return Outcome(0.0, extras)  # The other tests cannot change that.
        if 0 < failed < len(tests):
            verdicts = self._without_free_passes(verdicts, tests, example)

        passed = [verdict for verdict in verdicts if verdict.has_passed]
        share = len(passed) / len(verdicts)
        if share < threshold:
            return Outcome(0.0, extras)
        if not self._settings.code_apply_perf_penalty:
            return Outcome(share, extras)
        spare = [max(0.0, 1 - max(0.0, verdict.seconds) / limits.seconds) for verdict in passed]
        return Outcome(sum(spare) / len(verdicts), {**extras, "correct": float(share == 1)})

    def _limits_for(self, tests: list[Test], time_factor: float = 1) -> Limits:
        """Returns the limits for each test. A long one gets more time: in LeetCodeDataset, it has a hundred cases."""
        asserts = max((test.count("assert") for test in tests if isinstance(test, str)), default=0)
        length_factor = min(max(1, asserts / _ASSERTS_IN_A_TEST), _LARGEST_TIME_FACTOR)
        return self._limits._replace(seconds=time_factor * length_factor * self._limits.seconds)

    def _without_free_passes(self, verdicts: list[Verdict], tests: list[Test], example: Example) -> list[Verdict]:
        """Leaves out the free tests that were passed. A failed one stays, so that only a right program gets 1."""
        pairs = zip(verdicts, self._free_tests(tests, example), strict=True)
        return [verdict for verdict, is_free in pairs if not (is_free and verdict.has_passed)]

    def _free_tests(self, tests: list[Test], example: Example) -> list[bool]:
        """Returns which tests can be passed without solving anything: by copying the prompt, or by printing nothing."""
        shown = [False] * len(tests)
        if not self._settings.code_shown_tests_earn:
            shown = shown_tests(tests, "\n".join(turn["content"] for turn in example.messages))
        silent = [isinstance(test, InputOutput) and not test.output.strip() for test in tests]
        return [is_shown or is_silent for is_shown, is_silent in zip(shown, silent, strict=True)]

    def _prove(self, task: CodeTask, example: Example) -> Outcome:
        try:
            tests = read_tests(task.truth, metadata_of(example))
        except ValueError as error:
            return Outcome(0.0, detail=str(error))
        limits = self._limits_for(tests, _TIME_FACTOR_IN_A_PROOF)

        def passes(program: str, tests: list[Test]) -> Iterator[bool]:
            return (verdict.has_passed for verdict in self._run(program, tests, limits))

        if fault := find_fault(example, tests, passes, is_on_a_server=bool(self._settings.code_api_url)):
            return Outcome(0.0, detail=fault)
        return Outcome(1.0, {SHOWS_EVERY_TEST: float(all(self._free_tests(tests, example)))})

    def _run(self, program: str, tests: list[Test], limits: Limits) -> Iterator[Verdict]:
        """Yields the tests' verdicts in their order. Those with input are run only as they are asked for."""
        program = with_usual_imports(program)
        sources = [
            test.source if isinstance(test, Call) else test for test in tests if not isinstance(test, InputOutput)
        ]
        with_input = [test for test in tests if isinstance(test, InputOutput)]
        # There are two kinds of test, each with its own stream of verdicts.
        program_verdicts = iter(self._runner.run_tests(program, sources, limits) if sources else ())
        input_verdicts: Iterator[Verdict] = (self._run_with_input(program, test, limits) for test in with_input)
        if self._server_judges and with_input:
            input_verdicts = iter(self._runner.judge_output(program, [test._asdict() for test in with_input], limits))
        for test in tests:
            yield next(input_verdicts if isinstance(test, InputOutput) else program_verdicts)

    def _run_with_input(self, program: str, test: InputOutput, limits: Limits) -> Verdict:
        ending, printed, _ = self._runner.run_script(program, limits, test.input)
        return Verdict(ending.is_clean and prints_the_same(printed, test.output), ending.seconds)


def metadata_of(example: Example) -> Any:
    return next((cell for name, cell in example.columns.items() if column_key(name) == "metadata"), None)
