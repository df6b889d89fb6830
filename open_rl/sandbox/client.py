"""The local sandbox, as the rest of the package uses it. Model output is run through this, or not at all."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from open_rl.errors import InputError
from open_rl.sandbox.limits import READY, Ending, Limits
from open_rl.sandbox.packages import USUAL_PACKAGES, Package, find_package
from open_rl.sandbox.scratch import remove_folder

_STARTING_SECONDS = 600
_TIME_FACTOR_FOR_TESTS = 10  # Times the solution's limit, for the tests' own work, such as making inputs.
_SIGNS_OF_PYTEST = ("pytest", "unittest", "def test")
# A confined program has no way to send itself one of these.
_SIGNALS_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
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
    """How long the solution took. Of tests that ran together, each has their mean."""


class _Launch(NamedTuple):
    """One process that is to be confined."""

    role: str
    limits: Limits
    descriptors: list[int]


class Sandbox:
    """Runs scripts and tests in confined processes. Several threads may use one.

    Building it raises `InputError` where this machine cannot confine a program.

    Programs may import the usual packages, and `packages` too. A program is forked from a zygote that has imported
    those that it names, so that it waits for no import and one that names none starts as fast as it can.
    """

    def __init__(self, packages: Sequence[str] = ()) -> None:
        self._lock = threading.Lock()
        self._zygotes: dict[tuple[Package, ...], _Zygote] = {}
        self._is_closed = False
        self._packages = [find_package(name) for name in dict.fromkeys([*USUAL_PACKAGES, *packages])]
        self._try_out(
            "",
            "This machine cannot confine the model's code, so it is not run here ({}). The sandbox needs Linux 5.13 or "
            "later with Landlock on, and libseccomp. Or use a server: code_api_url, or for the python tool "
            "api_endpoint.",
        )
        if packages:
            modules = ", ".join(module for name in packages for module in find_package(name).modules)
            self._try_out(f"import {modules}", "A package cannot be used in the sandbox ({}). Mend it or leave it out.")

    def close(self) -> None:
        """Returns once no process and no folder of it is left."""
        with self._lock:
            self._is_closed = True
            while self._zygotes:
                _, zygote = self._zygotes.popitem()
                zygote.close()

    def run_script(self, source: str, limits: Limits, stdin: str = "") -> Output:
        with (
            _as_sandbox_error(),
            _in_memory(stdin) as given,
            _in_memory() as out,
            _in_memory() as errors,
            _in_memory(source) as program,
        ):
            launch = _Launch("script", limits, [given, out, errors, program])
            with self._launch(self._packages_for(source), [launch]) as report:
                (ending,) = _endings(report)
            return Output(ending, _content(out), _content(errors))

    def run_tests(self, solution: str, tests: list[str], limits: Limits) -> list[Verdict]:
        """Runs the solution in one process and the test programs in another. Each test has the whole of the limits.

        Starting processes is most of the cost, so one pair takes as many tests as fit within the limits of one.
        """
        verdicts: list[Verdict] = []
        with _as_sandbox_error():
            all_tests = "\n".join(tests)
            # A test may use `np` without importing it.
            packages = self._packages_for(f"{solution}\n{all_tests.replace('np.', 'numpy.')}")
            if "pytest" in solution or any(sign in all_tests for sign in _SIGNS_OF_PYTEST):
                packages += (find_package("pytest"),)
            while len(verdicts) < len(tests):
                # A test that was cut short after others has not had its due. One that was the first has failed.
                finished = self._run_together(solution, tests[len(verdicts) :], limits, packages)
                verdicts += finished or [Verdict(False, limits.seconds)]
        return verdicts

    def _run_together(
        self, solution: str, tests: list[str], limits: Limits, packages: tuple[Package, ...]
    ) -> list[Verdict]:
        """Returns the verdicts of the tests that came to an end."""
        test_limits = limits._replace(seconds=_TIME_FACTOR_FOR_TESTS * (limits.seconds + 1))
        with contextlib.ExitStack() as stack:
            null_streams = [stack.enter_context(open(os.devnull, "r+b")).fileno()] * 3
            program = stack.enter_context(_in_memory(solution))
            test_programs = stack.enter_context(_in_memory(json.dumps(tests)))
            verdicts = stack.enter_context(_in_memory())
            one_end, other_end = socket.socketpair()
            with one_end, other_end:
                # A descriptor's place in its list is its number in the process, as `limits.py` names them.
                pair = [
                    _Launch("solution", limits, [*null_streams, program, one_end.fileno()]),
                    _Launch("tests", test_limits, [*null_streams, test_programs, other_end.fileno(), verdicts]),
                ]
                report = stack.enter_context(self._launch(packages, pair))
            solution_ending, _ = _endings(report)
            marks = _content(verdicts)
        if solution_ending.exceeded and len(marks) == len(tests):  # It got to the end before its watcher next looked.
            marks = marks[:-1]
        return [Verdict(mark == "1", solution_ending.seconds / len(marks)) for mark in marks]

    def _try_out(self, source: str, complaint: str) -> None:
        try:
            ending, _, errors = self.run_script(source, Limits(seconds=10))
            if not ending.is_clean:
                raise SandboxError(errors.strip().rpartition("\n")[2] or "a harmless program fails")
        except SandboxError as error:
            self.close()
            raise InputError(complaint.format(error)) from None

    def _packages_for(self, source: str) -> tuple[Package, ...]:
        named = tuple(package for package in self._packages if package.is_named_in(source))
        # A zygote for each combination would take too much memory.
        return named if len(named) <= 1 else tuple(self._packages)

    def _launch(self, packages: tuple[Package, ...], launches: list[_Launch]) -> socket.socket:
        """Starts the processes, and returns the socket that will get their endings. Closing it kills them."""
        with self._lock:
            if self._is_closed:
                raise SandboxError("it has been closed")
            if packages in self._zygotes and self._zygotes[packages].has_ended():
                self._zygotes.pop(packages).close()
            if packages not in self._zygotes:
                self._zygotes[packages] = _Zygote(packages)
            return self._zygotes[packages].launch(launches)


class _Zygote:
    """The client's end of the process of `zygote.py`."""

    def __init__(self, packages: tuple[Package, ...]) -> None:
        if sys.platform != "linux":
            raise SandboxError(f"it runs {sys.platform}")
        self._folder: str | None = None
        specs = [find_spec(name) for name in ("py_landlock", "pyseccomp")]
        origins = [Path(spec.origin) for spec in specs if spec and spec.origin]
        bindings = [str(path.parent.parent if path.name == "__init__.py" else path.parent) for path in origins]
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [str(theirs.fileno()), tempfile.gettempdir(), str(Path(__file__).parent.parent), *bindings]
        # Some builds of Python find their own library only through this.
        libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        with theirs:
            # A session of its own lets it outlive a killed client for as long as it needs to clean up.
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-X", "utf8", "-c", _START, *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=_ENVIRONMENT | libraries,
                cwd="/",
                start_new_session=True,
            )
        self._control.settimeout(_STARTING_SECONDS)
        try:
            modules = [module for package in packages for module in package.modules]
            paths = {path for package in packages for path in package.paths} | set(_time_zones())
            self._control.send(json.dumps([modules, sorted(paths)]).encode())
            answer = self._control.recv(4096)
        except OSError as error:
            answer = str(error).encode()
            self._process.kill()
        if not answer.startswith(READY):
            self.close()
            raise SandboxError(answer.decode(errors="replace") or "its process ended")
        self._folder = os.fsdecode(answer.removeprefix(READY))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def launch(self, launches: list[_Launch]) -> socket.socket:
        request = [[launch.role, launch.limits, len(launch.descriptors)] for launch in launches]
        descriptors = [descriptor for launch in launches for descriptor in launch.descriptors]
        report, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            try:
                socket.send_fds(self._control, [json.dumps(request).encode()], [theirs.fileno(), *descriptors])
            except OSError:
                report.close()
                raise
        return report

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        self._control.close()
        if self._folder and os.path.exists(self._folder):  # It removes that itself, unless it was killed.
            remove_folder(self._folder)


def _time_zones() -> Sequence[str]:
    """Returns the package on which `zoneinfo` falls back where the system has no zones."""
    spec = find_spec("tzdata")
    return (spec and spec.submodule_search_locations) or []


def _endings(report: socket.socket) -> list[Ending]:
    """Waits for the zygote's report, which is the processes' endings or the text of an error."""
    received = report.recv(4096)
    if not received:
        raise SandboxError("its process ended")
    message = json.loads(received)
    if isinstance(message, str):
        raise SandboxError(message)
    endings = [Ending(*each) for each in message]
    for ending in endings:
        if -ending.status in _SIGNALS_FROM_OUTSIDE and not ending.exceeded:
            raise SandboxError(f"a program was killed from outside, by {signal.Signals(-ending.status).name}")
    return endings


@contextlib.contextmanager
def _as_sandbox_error() -> Iterator[None]:
    """Turns an OSError into a `SandboxError`: running out of descriptors, for one, is not the program's fault."""
    try:
        yield
    except OSError as error:
        raise SandboxError(str(error)) from None


@contextlib.contextmanager
def _in_memory(text: str = "") -> Iterator[int]:
    """Yields the descriptor of a file without a name, which no other program can reach."""
    with open(os.memfd_create("sandbox"), "w+b") as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        yield file.fileno()


def _content(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
