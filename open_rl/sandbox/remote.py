"""Servers that run code in place of the local sandbox: open-instruct's, or SandboxFusion."""

import ast
import secrets
from typing import Any

import urllib3

from open_rl.sandbox.client import Output, SandboxError, Verdict
from open_rl.sandbox.collection import calls_of_tests
from open_rl.sandbox.limits import Ending, Limits

_BUSY = (429, 500, 502, 503, 504)


class CodeServer:
    """Its route says which kind it is. Every failure of it is a `SandboxError`."""

    def __init__(self, url: str, timeout: float, retries: int) -> None:
        """`timeout` is what a request may take beyond its programs' own limits."""
        self._url = url.rstrip("/")
        self._timeout = timeout
        retry = urllib3.Retry(retries, backoff_factor=0.5, status_forcelist=_BUSY, allowed_methods=["POST"], redirect=0)
        self._http = urllib3.PoolManager(maxsize=64, retries=retry)
        self.is_sandbox_fusion = self._url.endswith("/run_code")

    def close(self) -> None:
        self._http.clear()

    def run_script(self, source: str, limits: Limits, stdin: str = "", is_for_contest: bool = False) -> Output:
        if not self.is_sandbox_fusion:
            reply = self._post(self._url, {"code": source, "timeout": limits.seconds}, limits.seconds)
            error = str(reply.get("error") or "")
            return Output(Ending(int(bool(error)), 0.0), str(reply.get("output") or ""), error)
        request = {"code": source, "language": "python", "stdin": stdin}
        request_limits = {"run_timeout": limits.seconds, "memory_limit_MB": limits.memory_mib}
        reply = self._post(self._url, request | request_limits, limits.seconds)
        run = reply.get("run_result")
        if reply.get("status") not in ("Success", "Failed") or not isinstance(run, dict):
            raise SandboxError(f"SandboxFusion says {reply.get('status')}: {reply.get('message')!s:.200}")
        exceeded = "time" if run.get("status") == "TimeLimitExceeded" else None
        ending = Ending(int(run.get("return_code") != 0), float(run.get("execution_time") or 0), exceeded)
        return Output(ending, str(run.get("stdout") or ""), str(run.get("stderr") or ""))

    def run_tests(self, solution: str, tests: list[str], limits: Limits) -> list[Verdict]:
        return [self._run_test(solution, test, limits) for test in tests]

    def _run_test(self, solution: str, test: str, limits: Limits) -> Verdict:
        """For SandboxFusion, where both run in one process. The mark shows that the test has reached its end."""
        test += calls_of_tests(ast.parse(test))
        if "TestCase" in test:
            test += "\nassert __import__('unittest').main(exit=False).result.wasSuccessful()"
        mark = secrets.token_hex(8)
        output = self.run_script(
            f"__name__ = 'solution'\n{solution}\n\n__name__ = '__main__'\n{test}\n\nprint({mark!r})", limits
        )
        return Verdict(output.ending.is_clean and mark in output.stdout, output.ending.seconds)

    def judge(self, solution: str, tests: list[Any], limits: Limits, reads_input: bool) -> list[Verdict]:
        """For open-instruct's server, which makes the verdicts itself."""
        url = self._url.removesuffix("_stdio") + "_stdio" * reads_input
        request = {"program": solution, "tests": tests, "max_execution_time": limits.seconds}
        reply = self._post(url, request, limits.seconds * len(tests))
        results = reply.get("results")
        runtimes = reply.get("runtimes") or [0.0] * len(tests)
        if not isinstance(results, list) or not len(results) == len(runtimes) == len(tests):
            raise SandboxError(f"the server's reply has no result for each test: {reply!s:.200}")
        return [Verdict(result == 1, float(seconds)) for result, seconds in zip(results, runtimes, strict=True)]

    def _post(self, url: str, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        try:
            response = self._http.request("POST", url, json=request, timeout=self._timeout + seconds)
            reply = response.json() if response.status == 200 else None
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise SandboxError(f"the code server failed ({getattr(error, 'reason', error)})") from None
        if not isinstance(reply, dict):
            raise SandboxError(f"the code server answered with status {response.status}: {response.data[:200]!r}")
        return reply
