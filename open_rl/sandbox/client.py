"""The local sandbox, as the rest of the package uses it. Model output is run through this, or not at all."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from open_rl.errors import InputError
from open_rl.sandbox.limits import READY, Ending, Limits
from open_rl.sandbox.scratch import remove_folder

_STARTING_SECONDS = 120
_TEST_PATIENCE = 10  # Times the solution's limit. A test mostly waits for the solution, which has its own.
# It stands in for our package's `__init__`, whose imports would make every fork slower.
_START = """
import signal, socket, sys, types
control, temporary, package, *bindings = sys.argv[1:]
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
sys.modules["open_rl"] = types.ModuleType("open_rl")
sys.modules["open_rl"].__path__ = [package]
from open_rl.sandbox.zygote import main
main(socket.socket(fileno=int(control)), temporary, bindings)
"""
_ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"}


class SandboxError(Exception):
    """The sandbox has failed, not the program in it. So nothing is known of the program."""


class Output(NamedTuple):
    """What a script did."""

    ending: Ending
    stdout: str
    stderr: str


class Verdict(NamedTuple):
    """What one test has found."""

    has_passed: bool
    seconds: float
    """That the solution took. Of tests that ran together, each has their mean."""


class Sandbox:
    """Several threads may use one. Raises `InputError` where this machine cannot confine a program."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._folder: str | None = None
        try:
            self._start()
            if not self.run_script("", Limits(seconds=10)).ending.is_clean:
                raise SandboxError("an empty program fails")
        except SandboxError as error:
            self.close()
            raise InputError(
                f"This machine cannot confine the model's code, so it is not run here ({error}). The sandbox needs "
                "Linux 5.13 or later with Landlock on, and libseccomp. Or use a server: code_api_url, or for the "
                "python tool api_endpoint."
            ) from None

    def close(self) -> None:
        """Returns once no process and no folder of it is left."""
        if zygote := vars(self).pop("_zygote", None):
            with contextlib.suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
            zygote.wait()
            self._control.close()
            self._remove_folder()

    def run_script(self, source: str, limits: Limits, stdin: str = "", is_for_contest: bool = False) -> Output:
        """`is_for_contest` imports the common modules for it, and lets it recurse deeply."""
        with _in_memory(stdin) as given, _in_memory() as out, _in_memory() as errors, _in_memory(source) as program:
            role = "contest script" if is_for_contest else "script"
            with self._launch(role, limits, [given, out, errors, program]) as report:
                return Output(_ending(report), _content(out), _content(errors))

    def run_tests(self, solution: str, tests: list[str], limits: Limits) -> list[Verdict]:
        """Runs the solution in one process and the test programs in another. Each test has the whole of the limits.

        Starting processes is most of the cost, so one pair takes as many tests as fit within the limits of one.
        """
        verdicts: list[Verdict] = []
        while len(verdicts) < len(tests):
            # A test that was cut short after others has not had its due. One that was the first has failed.
            verdicts += self._run_together(solution, tests[len(verdicts) :], limits) or [Verdict(False, limits.seconds)]
        return verdicts

    def _run_together(self, solution: str, tests: list[str], limits: Limits) -> list[Verdict]:
        """Returns the verdicts of the tests that came to an end."""
        test_limits = limits._replace(seconds=_TEST_PATIENCE * (limits.seconds + 1))
        with contextlib.ExitStack() as stack:
            nothing = [stack.enter_context(open(os.devnull, "r+b")).fileno()] * 3
            program, test_programs, verdicts = (
                stack.enter_context(_in_memory(text)) for text in (solution, json.dumps(tests), "")
            )
            one_end, other_end = socket.socketpair()
            with one_end, other_end:
                descriptors = [*nothing, program, one_end.fileno()]
                of_solution = stack.enter_context(self._launch("solution", limits, descriptors))
                descriptors = [*nothing, test_programs, other_end.fileno(), verdicts]
                of_tests = stack.enter_context(self._launch("tests", test_limits, descriptors))
            _ending(of_tests)
            seconds = _ending(of_solution).seconds
            marks = _content(verdicts)
        return [Verdict(mark == "1", seconds / len(marks)) for mark in marks]

    def _start(self) -> None:
        if sys.platform != "linux":
            raise SandboxError(f"it runs {sys.platform}")
        specs = [find_spec(name) for name in ("py_landlock", "pyseccomp")]
        origins = [Path(spec.origin) for spec in specs if spec and spec.origin]
        bindings = [str(path.parent.parent if path.name == "__init__.py" else path.parent) for path in origins]
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [str(theirs.fileno()), tempfile.gettempdir(), str(Path(__file__).parent.parent), *bindings]
        # Some builds of Python find their own library only through this.
        libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        with theirs:
            # A session of its own lets it outlive a killed client for as long as it needs to clean up.
            self._zygote = subprocess.Popen(
                [sys.executable, "-S", "-P", "-B", "-X", "utf8", "-c", _START, *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=_ENVIRONMENT | libraries,
                cwd="/",
                start_new_session=True,
            )
        self._control.settimeout(_STARTING_SECONDS)
        try:
            answer = self._control.recv(4096)
        except OSError as error:
            answer = str(error).encode()
        if not answer.startswith(READY):
            raise SandboxError(answer.decode(errors="replace") or "its process ended")
        self._folder = os.fsdecode(answer.removeprefix(READY))

    def _remove_folder(self) -> None:
        """A zygote removes its own, unless it was killed."""
        if self._folder and os.path.exists(self._folder):
            remove_folder(self._folder)

    def _launch(self, role: str, limits: Limits, descriptors: list[int]) -> socket.socket:
        """Returns where the process's ending will be reported. Closing that kills it."""
        report, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with self._lock, theirs:
            try:
                if not hasattr(self, "_zygote"):
                    raise SandboxError("it has been closed")
                if self._zygote.poll() is not None:
                    self._remove_folder()
                    self._start()
                socket.send_fds(self._control, [json.dumps([role, *limits]).encode()], [theirs.fileno(), *descriptors])
            except (OSError, SandboxError) as error:
                report.close()
                raise SandboxError(str(error)) from None
        return report


def _ending(report: socket.socket) -> Ending:
    try:
        message = json.loads(report.recv(4096) or '"its process ended"')
    except OSError as error:
        message = str(error)
    if isinstance(message, str):
        raise SandboxError(message)
    return Ending(*message)


@contextlib.contextmanager
def _in_memory(text: str = "") -> Iterator[int]:
    """Yields the descriptor of a file without a name, which no other program can reach."""
    with open(os.memfd_create("sandbox"), "w+b") as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield file.fileno()


def _content(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
