"""The process that imports the user's code once, and forks a worker for each connection that the trainer sends it.

A worker is a process group of its own. When its connection ends, for whatever reason, it closes its environment and
kills that group. The host kills what is left of a worker that has died, and ends after its last worker.
"""

import contextlib
import faulthandler
import os
import pickle
import select
import signal
import socket
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from open_rl.environments.user_code import UserCode
from open_rl.errors import InputError
from open_rl.processes.signals import handling_stop_signals
from open_rl.terminal.output import outlasting_the_terminal

CLOSING_SECONDS = 10
"""How long an environment may take to close once its episode has been given up."""
_POLL_SECONDS = 0.05


class Worker:
    """Serves one connection. A request is (method of UserCode, arguments, seconds), and a reply (has failed, value)."""

    def __init__(self, code: UserCode | InputError, connection: Connection) -> None:
        self._code = code
        self._connection = connection
        self._is_busy = False
        self._ending = threading.Lock()
        self._nowhere = os.open(os.devnull, os.O_WRONLY)

    def serve(self) -> NoReturn:
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            while True:
                method, arguments, seconds = self._connection.recv()
                self._is_busy = True
                if seconds:
                    self._die_after(seconds + CLOSING_SECONDS)
                reply = self._answer(method, arguments)
                faulthandler.cancel_dump_traceback_later()
                self._is_busy = False
                sys.stdout.flush()
                self._connection.send(reply)
        finally:
            self._end()

    def _answer(self, method: str, arguments: tuple) -> tuple[bool, object]:
        own = os.getpid()
        try:
            if isinstance(self._code, InputError):
                raise self._code
            return False, getattr(self._code, method)(*arguments)
        except BaseException as error:
            return True, error if type(error) is InputError else traceback.format_exc(limit=-4).strip()
        finally:
            if os.getpid() != own:  # A child that the user's code has forked must not answer in our place.
                os._exit(0)

    def _watch(self) -> None:
        """Ends a worker that is still in the user's code when the trainer hangs up."""
        hang_up = select.poll()
        hang_up.register(self._connection, select.POLLHUP)
        hang_up.poll()
        while not self._is_busy:  # Then the main thread ends it, unless a last request is still to be read.
            time.sleep(_POLL_SECONDS)
        if isinstance(self._code, UserCode):
            self._code.abandon_loop()
        self._end()

    def _end(self) -> NoReturn:
        with self._ending:
            self._die_after(CLOSING_SECONDS)
            try:
                if isinstance(self._code, UserCode):
                    self._code.close()
            except BaseException:
                traceback.print_exc()
            finally:
                os.killpg(0, signal.SIGKILL)
                os._exit(1)

    def _die_after(self, seconds: float) -> None:
        """faulthandler's timer needs neither the interpreter's lock nor a signal, which the user's code may hold."""
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._nowhere)


def main(control: socket.socket) -> None:
    code = _load(control)
    workers: set[int] = set()
    while True:
        if select.select([control], [], [], _POLL_SECONDS if workers else None)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                break
            workers.add(_fork(code, descriptors[0], control))
        _reap(workers)
    deadline = time.monotonic() + CLOSING_SECONDS
    while workers and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS / 10)
        _reap(workers)
    for worker in workers:
        _kill_group(worker)


def _load(control: socket.socket) -> UserCode | InputError:
    """A failure to import is kept, and becomes every worker's answer."""
    with Connection(os.dup(control.fileno())) as connection:
        sys.path[:], packed = connection.recv()
    try:
        return UserCode(pickle.loads(packed))
    except Exception as error:
        return error if type(error) is InputError else InputError(f"Loading the tools failed: {error!r}")


def _fork(code: UserCode | InputError, descriptor: int, control: socket.socket) -> int:
    sys.stdout.flush()
    if worker := os.fork():
        os.close(descriptor)
        return worker
    os.setsid()
    control.close()
    os.set_inheritable(descriptor, False)
    Worker(code, Connection(descriptor)).serve()


def _reap(workers: set[int]) -> None:
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitpid(-1, os.WNOHANG)[0]:
            if ended in workers:
                workers.remove(ended)
                _kill_group(ended)


def _kill_group(worker: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)


if __name__ == "__main__":
    # A signal to the whole job is the trainer's to act on.
    with handling_stop_signals(lambda *_: None), outlasting_the_terminal():
        main(socket.socket(fileno=int(sys.argv[1])))
