"""The trainer's end of the processes that run users' code: rewards, tools, environments and agents.

A pool from a library would not do. loky's has no time limit for a task, and breaks as a whole in a crash. pebble's
cannot grow, and leaves a task's children running. Neither lends a process for the length of an episode.
"""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Iterable
from typing import Any

from open_rl.errors import InputError, RunError
from open_rl.files.lookup import SearchPath, child_environment
from open_rl.processes.channel import AsyncChannel, Channel, hang_up
from open_rl.processes.clock import Clock
from open_rl.processes.messages import Assignment, Ended, HostOptions, Loaded, Recipe, Reply, Request
from open_rl.processes.packing import pack
from open_rl.processes.suspects import Suspect, cause_of

_LOADING_SECONDS = 1800  # Loading may download a model.
_HOSTS_SECONDS = 5  # For the hosts to end, after the workers have had their time.
_DIED_LOADING = "A worker died or hung while importing your code. Try importing it yourself."


class CannotBeSent(Exception):
    """The user's code was given as an object that cannot be pickled."""


class WorkerFailed(Exception):
    """A request has no result."""

    def __init__(
        self, cause: str, detail: str, suspect: Suspect, status: int | None = None, retry_after: float = 0.0
    ) -> None:
        super().__init__(detail)
        self.cause = cause
        """exception, service, timeout or crash."""
        self.suspect = suspect
        self.status = status
        """What the process ended with, in a crash."""
        self.retry_after = retry_after


class WorkerProcess:
    """The connection to one worker. Requests of several loans may be under way on it."""

    def __init__(self, channel: AsyncChannel, pid: int) -> None:
        self.pid = pid
        self.is_spoiled = False
        """Whether something has gone wrong in it, so that it is not lent again."""
        self._channel = channel
        self._replies: dict[int, asyncio.Future[Reply | None]] = {}
        self._listener: asyncio.Task | None = None
        self.has_ended = False
        self.status: int | None = None

    @property
    def is_usable(self) -> bool:
        if self.is_spoiled or self.has_ended:
            return False
        try:
            self._channel.socket.recv(1, socket.MSG_PEEK)  # Nothing but its end makes an idle worker readable.
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def submit(self, request: Request) -> asyncio.Future[Reply | None]:
        """Returns the future of the reply, which is None if the worker ends first."""
        reply: asyncio.Future[Reply | None] = asyncio.get_running_loop().create_future()
        if self.has_ended:
            reply.set_result(None)
            return reply
        self._replies[request.loan] = reply
        self._channel.send(request)
        if self._listener is None or self._listener.done():
            self._listener = asyncio.create_task(self._listen())
        return reply

    def end_loan(self, loan: int) -> None:
        """Has a shared worker cancel what it is doing for this loan, and close the loan's code."""
        self._replies.pop(loan, None)
        if not self.has_ended:
            self._channel.send(Request(loan, None))

    def hang_up(self) -> None:
        """Ends the connection, upon which the worker closes its code and exits. Any thread may call this."""
        self.has_ended = True
        hang_up(self._channel.socket)
        if self._listener is None or self._listener.done():
            self._channel.close()

    async def _listen(self) -> None:
        try:
            while isinstance(message := await self._channel.receive(), Reply):
                if reply := self._replies.pop(message.loan, None):
                    reply.set_result(message)
            if isinstance(message, Ended):
                self.status = message.status
        except Exception:  # The end of the connection, perhaps in the middle of a message.
            pass
        self.has_ended = True
        self._channel.close()
        while self._replies:
            _, unanswered = self._replies.popitem()
            unanswered.set_result(None)


class LentWorker:
    """A worker for the length of one call or episode. It takes one request at a time."""

    def __init__(self, process: WorkerProcess, loan: int) -> None:
        self._process = process
        self._loan = loan

    @property
    def pid(self) -> int:
        return self._process.pid

    def clock(self, seconds: float) -> Clock:
        """Returns a limit on this worker's time, for a caller that has its own rule of when time counts."""
        return Clock(self._process.pid, seconds)

    def retire(self) -> None:
        """Has the worker end once it is given back."""
        self._process.is_spoiled = True

    async def ask(self, method: str, *arguments: Any, seconds: float | None) -> Any:
        """Calls a method of the pool's code. Raises `WorkerFailed` if that raises, dies or uses up `seconds`."""
        try:
            return await self._ask(Request(self._loan, method, arguments), seconds)
        except BaseException:
            self._process.is_spoiled = True  # It may still be at work, or have left children behind.
            raise

    async def _ask(self, request: Request, seconds: float | None) -> Any:
        pending = self._process.submit(request)
        if seconds is not None:
            await self._wait_within(pending, seconds)
        reply = await asyncio.shield(pending)
        if reply is None:
            status = self._process.status
            # The system kills a process for its own use of memory, but also for that of others.
            suspect = Suspect.EITHER if status in (None, -signal.SIGKILL) else Suspect.PROBABLY_MODEL
            raise WorkerFailed("crash", "its process died", suspect, status)
        if isinstance(reply.error, Exception):
            raise reply.error
        if reply.error:
            raise WorkerFailed(cause_of(reply.suspect), reply.error, reply.suspect, retry_after=reply.retry_after)
        return reply.value

    async def _wait_within(self, pending: asyncio.Future, seconds: float) -> None:
        clock = self.clock(seconds)
        while True:
            await asyncio.wait([pending], timeout=clock.interval)
            if pending.done():
                return
            clock.tick()
            if clock.has_run_out:
                raise WorkerFailed("timeout", f"no result within {seconds:g} s", clock.suspect)


class WorkerPool:
    """Lends out workers that have loaded one recipe. One that has served well is lent again, and any other is ended.

    It has no thread and no limit of its own. Its coroutines may run on any loop, though only on one at a time.
    """

    def __init__(self, recipe: Recipe, users_objects: Iterable[Any], options: HostOptions) -> None:
        """Returns once the code is loaded. Raises `InputError` if that fails, and `CannotBeSent`.

        `users_objects` are the functions and classes in the recipe.
        """
        try:
            packed_recipe = pack(recipe, users_objects)
        except Exception as error:
            raise CannotBeSent(str(error)) from error
        self._options = options
        self._files: dict[str, bytes] = {}
        self._workers: set[WorkerProcess] = set()
        self._idle: list[WorkerProcess] = []
        self._loading: set[socket.socket] = set()
        self._loans = itertools.count()
        self._is_closed = False
        self._first_host, control = _start_host(options)
        self._controls = [control]
        """The connections to the hosts. The last one forks the workers."""
        try:
            Channel(control).send((SearchPath.of_this_process(), type(recipe).__module__, packed_recipe, options))
            self.description = self._describe()
            """What the code's `describe` has returned."""
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | TimeoutError | RunError):
                raise InputError(_DIED_LOADING) from None
            raise

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._workers]

    @contextlib.asynccontextmanager
    async def lend(self) -> AsyncIterator[LentWorker]:
        """Lends an idle worker, or a new one. Raises `WorkerFailed` if that does not start, `RunError` if none can."""
        process = self._take_idle() or await self.start_worker()
        try:
            yield LentWorker(process, next(self._loans))
        except BaseException:
            process.is_spoiled = True
            raise
        finally:
            if process.is_spoiled:
                self.end_worker(process)
            else:
                self._idle.append(process)

    async def add_worker(self) -> None:
        """Starts a worker ahead of need, for code that is slow to load. Raises as `lend` does."""
        self._idle.append(await self.start_worker())

    async def start_worker(self, is_shared: bool = False) -> WorkerProcess:
        """Returns a new worker, which the caller must end. Only a pool that always forks has shared ones."""
        channel = AsyncChannel(self._fork())
        self._loading.add(channel.socket)
        try:
            channel.send(Assignment(self._files, is_shared=is_shared))
            async with asyncio.timeout(_LOADING_SECONDS):
                pid = await channel.receive()
                problem = _problem_with(await channel.receive())
        except (EOFError, TimeoutError):
            problem = _DIED_LOADING
        except BaseException:
            channel.close()
            raise
        finally:
            self._loading.discard(channel.socket)
        if problem:
            channel.close()
            raise WorkerFailed("crash", problem, Suspect.MACHINERY)
        return self._adopt(channel, pid)

    def end_worker(self, process: WorkerProcess) -> None:
        self._workers.discard(process)
        process.hang_up()

    def end_idle_workers(self) -> None:
        while self._idle:
            self.end_worker(self._idle.pop())

    def close(self) -> None:
        """Returns once every worker has closed its code, or has had its time for that."""
        self._is_closed = True
        for process in list(self._workers):
            process.hang_up()
        for connection in (*self._loading, *self._controls):
            hang_up(connection)
        try:
            self._first_host.wait(self._options.closing_seconds + _HOSTS_SECONDS)
        except subprocess.TimeoutExpired:
            self._first_host.kill()
            self._first_host.wait()
        for control in self._controls:
            control.close()

    def _describe(self) -> Any:
        """Starts the first worker, and asks it. This blocks, since the caller has no loop yet."""
        channel, pid, loaded = self._start_first_process()
        if loaded.is_host:
            channel.socket.settimeout(None)
            self._controls.append(channel.socket)
            channel, pid, loaded = self._start_first_process()
        self._files = loaded.files or {}
        try:
            channel.send(Request(next(self._loans), "describe"))
            reply = channel.receive()
        finally:
            self._idle.append(self._adopt(AsyncChannel(channel.socket), pid))
        if not isinstance(reply, Reply):
            raise EOFError
        if isinstance(reply.error, str):
            raise InputError(f"Loading your code failed: {reply.error}")
        if reply.error:
            raise reply.error
        return reply.value

    def _start_first_process(self) -> tuple[Channel, int, Loaded]:
        channel = Channel(self._fork())
        channel.socket.settimeout(_LOADING_SECONDS)
        pid = None
        try:
            channel.send(Assignment({}, may_host=True))
            pid = channel.receive()
            loaded = channel.receive()
            if problem := _problem_with(loaded):
                raise InputError(problem)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and isinstance(pid, int):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)  # It has nothing to close, so Ctrl-C need not wait for its import.
            hang_up(channel.socket)
            channel.socket.close()
            raise
        return channel, pid, loaded

    def _take_idle(self) -> WorkerProcess | None:
        while self._idle:
            process = self._idle.pop()
            if process.is_usable:
                return process
            self.end_worker(process)
        return None

    def _adopt(self, channel: AsyncChannel, pid: int) -> WorkerProcess:
        process = WorkerProcess(channel, pid)
        self._workers.add(process)
        return process

    def _fork(self) -> socket.socket:
        """Returns the connection to a process that the host is about to fork."""
        if self._is_closed:
            raise RunError("The workers have been closed.")
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._controls[-1], [b"w"], [theirs.fileno()])
            except OSError as error:
                ours.close()
                raise RunError(
                    f"The process that holds your rewards or tools has ended ({error}). "
                    "That is often a lack of memory. The same command resumes."
                ) from None
        return ours


def _problem_with(message: Loaded | Ended) -> str | None:
    return message.problem if isinstance(message, Loaded) else _DIED_LOADING


def _start_host(options: HostOptions) -> tuple[subprocess.Popen, socket.socket]:
    variables = {"OMP_NUM_THREADS": "1", **child_environment(), **options.variables}
    if not variables.get("PYTHONHASHSEED", "").isdigit():
        variables["PYTHONHASHSEED"] = "0"  # A set of strings then has the same order in every run.
    ours, theirs = socket.socketpair()
    with theirs:
        # Not a `Child`, which would be killed with us before its workers could close their environments.
        host = subprocess.Popen(
            [sys.executable, "-P", "-m", "open_rl.processes.host", str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # What the user's code prints must not mix with a command's result.
            env=variables,
            start_new_session=True,
        )
    return host, ours
