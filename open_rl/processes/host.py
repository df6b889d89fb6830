"""The processes that start a pool's workers, and kill what is left of them.

    pool ── first host ── second host, which has loaded the user's code ── workers

The first host never loads the user's code. Its first fork does, and becomes the second host, whose forks are ready
in milliseconds. If the loaded code would not survive a fork, that process becomes a worker instead, and so does
every later fork of the first host, each loading the code for itself.
"""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn, cast

from open_rl.errors import InputError
from open_rl.files.snapshot import import_from_snapshot, take_snapshot
from open_rl.processes.channel import Channel, hang_up
from open_rl.processes.messages import Assignment, Code, Ended, HostOptions, Loaded, SharedCode
from open_rl.processes.shared_worker import SharedWorker
from open_rl.processes.signals import handling_stop_signals
from open_rl.processes.worker import ending_forks, serve_alone
from open_rl.terminal.output import outlasting_the_terminal

_SECOND_HOSTS_SECONDS = 2
"""What the second host gets for its own end, after its workers have had their time."""


class Host:
    """Forks a process for each connection that arrives on `control`, and ends after the last of them.

    Each is a process group of its own. The host keeps a copy of its connection, to see the pool hang up. From then on
    it has `closing_seconds` to end by itself. That also holds when the trainer is killed, which hangs up on all.
    """

    def __init__(self, control: socket.socket, run: Callable[[Channel], None], closing_seconds: float) -> None:
        self._control = control
        self._run = run
        self._closing_seconds = closing_seconds
        self._connections: dict[int, int] = {}
        """By process id, the descriptor of its connection."""
        self._watched: dict[int, int] = {}
        """The other way round, for those whose pool has not hung up."""
        self._deadlines: dict[int, float] = {}
        self._events = select.poll()
        self._child_ended, self._signal_writer = socket.socketpair()

    def serve(self) -> None:
        self._signal_writer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        self._events.register(self._child_ended, select.POLLIN)
        self._events.register(self._control, select.POLLIN)
        is_open = True
        while is_open or self._connections:
            for descriptor, _ in self._events.poll(self._milliseconds_to_wait()):
                if descriptor == self._child_ended.fileno():
                    self._child_ended.recv(4096)
                elif descriptor == self._control.fileno():
                    is_open = self._accept()
                else:
                    self._start_deadline(descriptor)
            self._kill_overdue()
            self._reap()

    def _accept(self) -> bool:
        """Forks a process for the connection that the pool has sent. Returns False once the pool has closed."""
        descriptors: list[int] = []
        with contextlib.suppress(ConnectionError):
            _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
        if not descriptors:
            self._events.unregister(self._control)
            return False
        (descriptor,) = descriptors
        os.set_inheritable(descriptor, False)
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            self._become_child(descriptor)
        self._connections[pid] = descriptor
        self._watched[descriptor] = pid
        self._events.register(descriptor, select.POLLHUP)
        return True

    def _become_child(self, descriptor: int) -> NoReturn:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for own in (self._control, self._child_ended, self._signal_writer):
            own.close()
        for other in self._connections.values():
            os.close(other)
        try:
            with _ignoring_stop_signals(), contextlib.suppress(EOFError):
                self._run(Channel(socket.socket(fileno=descriptor)))
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    def _start_deadline(self, descriptor: int) -> None:
        self._events.unregister(descriptor)
        self._deadlines[self._watched.pop(descriptor)] = time.monotonic() + self._closing_seconds

    def _milliseconds_to_wait(self) -> float | None:
        if not self._deadlines:
            return None
        return 1000 * max(0.0, min(self._deadlines.values()) - time.monotonic())

    def _kill_overdue(self) -> None:
        for pid, deadline in list(self._deadlines.items()):
            if deadline <= time.monotonic():
                del self._deadlines[pid]
                os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        while self._connections:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if pid in self._connections:  # Any other was started by the user's import.
                self._clean_up_after(pid, os.waitstatus_to_exitcode(status))

    def _clean_up_after(self, pid: int, status: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for zombies.
            os.killpg(pid, signal.SIGKILL)
        self._deadlines.pop(pid, None)
        descriptor = self._connections.pop(pid)
        if self._watched.pop(descriptor, None):
            self._events.unregister(descriptor)
        with socket.socket(fileno=descriptor) as connection:
            connection.setblocking(False)
            with contextlib.suppress(EOFError, OSError):
                Channel(connection).send(Ended(status))
            hang_up(connection)


def _load_and_serve(packed_recipe: bytes, options: HostOptions, channel: Channel) -> None:
    """In a fork of the first host, loads the user's code, and then becomes the second host or a worker."""
    assignment = _greet(channel)
    import_from_snapshot(assignment.files)
    open_before = _open_files()
    try:
        with ending_forks():
            code = pickle.loads(packed_recipe).load()
    except (Exception, SystemExit) as error:
        channel.send(Loaded(str(error) if type(error) is InputError else f"Loading your code failed: {error!r}"))
        return
    files = assignment.files or take_snapshot()
    import_from_snapshot(files)

    if assignment.may_host and (options.always_forks or _survives_a_fork(open_before)):
        gc.freeze()  # A worker's collector would otherwise write to every object, and so copy the pages that hold them.
        channel.send(Loaded(is_host=True))
        Host(channel.socket, functools.partial(_serve, code), options.closing_seconds).serve()
        if options.closing_seconds:
            sys.exit(0)  # Runs what the user's import has registered with `atexit`.
    else:
        channel.send(Loaded(files=files))
        serve_alone(code, channel)


def _serve(code: Code, channel: Channel) -> None:
    """In a fork of the second host, becomes a worker with the code that is already loaded."""
    assignment = _greet(channel)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Or all workers would draw the same numbers. Python does this for `random`.
    channel.send(Loaded())
    if assignment.is_shared:
        SharedWorker(cast(SharedCode, code), channel).serve()
    serve_alone(code, channel)


def _greet(channel: Channel) -> Assignment:
    assignment = channel.receive()
    channel.send(os.getpid())
    return assignment


def _survives_a_fork(open_before: set[str]) -> bool:
    """Whether loading the code has started no thread or child, and left no file open. Only Linux tells us all this.

    A fork has none of its parent's threads or children, and all forks would share one connection or open file.
    CUDA shows as both threads and open files.
    """
    if sys.platform != "linux":
        return False
    has_threads = len(os.listdir("/proc/self/task")) > 1
    return not (has_threads or _has_children() or _open_files() - open_before)


def _open_files() -> set[str]:
    # The listing's own descriptor is closed by the time that it is looked at.
    return {name for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")}


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _ignoring_stop_signals() -> contextlib.AbstractContextManager[None]:
    """Ignores the signals that stop a run: one that is sent to the whole job is the trainer's to act on."""
    return handling_stop_signals(lambda *_: None)


def main(control: socket.socket) -> None:
    search_path, recipes_module, packed_recipe, options = Channel(control).receive()
    search_path.adopt()
    importlib.import_module(recipes_module)  # It is ours, so no fork need import it again.
    run = functools.partial(_load_and_serve, packed_recipe, options)
    Host(control, run, options.closing_seconds + _SECOND_HOSTS_SECONDS).serve()
    os._exit(0)  # The pool waits for this, and there is nothing to tidy.


if __name__ == "__main__":
    with _ignoring_stop_signals(), outlasting_the_terminal(), contextlib.suppress(EOFError):
        main(socket.socket(fileno=int(sys.argv[1])))
