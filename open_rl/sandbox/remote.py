"""Servers that run code in place of the local sandbox: open-instruct's two, or SandboxFusion."""

import base64
import math
import re
import secrets
import signal
from typing import Any

import urllib3

from open_rl.sandbox.client import Output, SandboxError, Verdict
from open_rl.sandbox.limits import Ending, Limits
from open_rl.sandbox.remote_filter import is_refused, without_idle_words
from open_rl.sandbox.remote_tests import as_one_program

_BUSY = (429, 500, 502, 503, 504)
_POOL_CRASHED = "Worker pool crashed"
_POOL_TIMED_OUT = re.compile(r"Execution timed out after \d+ seconds \(outer\)")
# /execute runs a script under another name than `__main__`, and an exit would end the server itself.
_AS_A_SCRIPT = """try: exec(compile({!r}, 'program.py', 'exec'), {{'__name__': '__main__'}})
except SystemExit as stop:
    if stop.code: raise RuntimeError(f'the script exited with {{stop.code}}') from None"""

# SandboxFusion's limit is on the clock, and includes Python's start. So the program keeps its own, of CPU time.
_WITHIN_CPU_TIME = """__import__('signal').setitimer(__import__('signal').ITIMER_PROF, {})
exec(compile({!r}, 'program.py', 'exec'))"""
_SECONDS_TO_START = 5
_PIPE_BYTES = 2**16
_INTO_FILES = """for _number, _name in ((1, 'stdout.txt'), (2, 'stderr.txt')):
    with open(_name, 'wb') as _file: __import__('os').dup2(_file.fileno(), _number)
"""


class CodeServer:
    """The client of a code server, whose kind its URL's route tells. Every failure of it is a `SandboxError`."""

    def __init__(self, url: str, timeout: float, retries: int, requests_at_once: int = 1) -> None:
        """`timeout` is what a request may take beyond its programs' own limits."""
        self._url = url.rstrip("/")
        self._timeout = timeout
        self._retries = retries
        self._requests_at_once = requests_at_once
        retry = urllib3.Retry(retries, backoff_factor=0.5, status_forcelist=_BUSY, allowed_methods=["POST"], redirect=0)
        self._http = urllib3.PoolManager(maxsize=64, retries=retry)
        self.is_sandbox_fusion = self._url.endswith("/run_code")

    def close(self) -> None:
        self._http.clear()

    def run_script(self, source: str, limits: Limits, stdin: str = "") -> Output:
        if not self.is_sandbox_fusion:
            return self._execute(source, limits)
        program = _WITHIN_CPU_TIME.format(limits.seconds, source)
        output = self._run_code(program, limits, stdin, files=[])
        # It reads a pipe only once the program has ended, so a program that fills one hangs, or is cut short.
        if max(len(text.encode(errors="replace")) for text in (output.stdout, output.stderr)) >= _PIPE_BYTES:
            return self._run_code(_INTO_FILES + program, limits, stdin, files=["stdout.txt", "stderr.txt"])
        return output

    def run_tests(self, solution: str, tests: list[str], limits: Limits) -> list[Verdict]:
        programs = [as_one_program(test) for test in tests]
        if self.is_sandbox_fusion:
            return [self._run_test(solution, program, limits) for program in programs]
        return self._judge("", solution, programs, limits)

    # open-instruct's /test_program, which makes the verdicts itself

    def judge_output(self, solution: str, tests: list[dict[str, str]], limits: Limits) -> list[Verdict]:
        return self._judge("_stdio", solution, tests, limits)

    def refuses(self, solution: str) -> bool:
        """Whether it fails all of this program's tests without running it."""
        return is_refused(without_idle_words(solution))

    def _judge(self, route: str, solution: str, tests: list[Any], limits: Limits) -> list[Verdict]:
        request = {"program": without_idle_words(solution), "tests": tests, "max_execution_time": limits.seconds}
        # It serves one request at a time, so all our others may be ahead of this one.
        seconds = self._requests_at_once * limits.seconds * len(tests)
        reply = self._post(self._url.removesuffix("_stdio") + route, request, seconds)
        results = reply.get("results")
        runtimes = reply.get("runtimes") or [0.0] * len(tests)
        if not isinstance(results, list) or not len(results) == len(runtimes) == len(tests):
            raise SandboxError(f"the server's reply has no result for each test: {reply!s:.200}")
        return [Verdict(result == 1, float(seconds)) for result, seconds in zip(results, runtimes, strict=True)]

    # open-instruct's /execute

    def _execute(self, source: str, limits: Limits) -> Output:
        """Runs a script, and tries again if the server's pool fails: another script may have broken or filled it."""
        if re.search(r"__main__|[eE]xit|quit", source):
            source = _AS_A_SCRIPT.format(source)
        for _ in range(self._retries + 1):
            output = self._execute_once(source, limits)
            if not _is_trouble_in_the_pool(output):
                return output
        if not self._execute_once("pass", limits).ending.is_clean:
            raise SandboxError(f"the code server says: {output.stderr:.200}")
        if output.stderr.startswith(_POOL_CRASHED):
            return Output(Ending(-signal.SIGABRT, 0.0), "", "")
        return Output(Ending(1, limits.seconds, "time"), "", "")

    def _execute_once(self, source: str, limits: Limits) -> Output:
        seconds = math.ceil(limits.seconds)  # It takes only whole ones.
        reply = self._post(self._url, {"code": source, "timeout": seconds}, seconds)
        error = str(reply.get("error") or "")  # After a success, this is what the script wrote to stderr.
        has_failed = not reply.get("success", not error)
        exceeded = "time" if has_failed and error.startswith("execution timed out") else None
        return Output(Ending(int(has_failed), 0.0, exceeded), str(reply.get("output") or ""), error)

    # SandboxFusion

    def _run_code(self, source: str, limits: Limits, stdin: str, files: list[str]) -> Output:
        """Runs a script. Its output is read from `files`, if any are named."""
        seconds = _SECONDS_TO_START + 3 * limits.seconds
        request = {"code": source, "language": "python", "stdin": stdin, "fetch_files": files}
        reply = self._post(self._url, request | {"run_timeout": seconds, "memory_limit_MB": limits.memory_mib}, seconds)
        run = reply.get("run_result")
        if reply.get("status") not in ("Success", "Failed") or not isinstance(run, dict):
            raise SandboxError(f"SandboxFusion says {reply.get('status')}: {reply.get('message')!s:.200}")
        is_out_of_cpu_time = run.get("return_code") in (-signal.SIGPROF, 128 + signal.SIGPROF)  # The second is bash's.
        exceeded = "time" if is_out_of_cpu_time or run.get("status") == "TimeLimitExceeded" else None
        ending = Ending(int(run.get("return_code") != 0), float(run.get("execution_time") or 0), exceeded)
        if not files:
            return Output(ending, str(run.get("stdout") or ""), str(run.get("stderr") or ""))
        fetched = reply.get("files") or {}
        stdout, stderr = [base64.b64decode(fetched.get(name, "")).decode(errors="replace") for name in files]
        return Output(ending, stdout, stderr)

    def _run_test(self, solution: str, test: str, limits: Limits) -> Verdict:
        """Runs the solution and a test in one process. A random mark shows that the test has reached its end."""
        mark = secrets.token_hex(8)
        source = f"__name__ = 'solution'\nexec({solution!r})\nexec({test!r})\nprint({mark!r})"
        output = self.run_script(source, limits)
        return Verdict(output.ending.is_clean and mark in output.stdout, output.ending.seconds)

    def _post(self, url: str, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        try:
            response = self._http.request("POST", url, json=request, timeout=self._timeout + seconds)
            reply = response.json() if response.status == 200 else None
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise SandboxError(f"the code server failed ({getattr(error, 'reason', error)})") from None
        if not isinstance(reply, dict):
            raise SandboxError(f"the code server answered with status {response.status}: {response.data[:200]!r}")
        return reply


def _is_trouble_in_the_pool(output: Output) -> bool:
    """Whether the pool has crashed or run out of its outer time limit, which counts the wait for a worker too."""
    is_said_so = output.stderr.startswith(_POOL_CRASHED) or _POOL_TIMED_OUT.fullmatch(output.stderr)
    return bool(is_said_so) and not output.ending.is_clean
