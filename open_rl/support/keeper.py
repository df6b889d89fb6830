"""Runs a command whose processes all end when ours does, however ours ends.

A small keeper process sits in between. It holds a pipe from us, which the system closes even on SIGKILL, and then it
kills the command's process group. This file is that keeper's script too, so it imports the standard library alone.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path


class KeptProcess:
    def __init__(self, command: list[str], env: dict[str, str], log: Path, cores: list[int] | None = None) -> None:
        with log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", __file__],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is for us, who still need the command while saving.
            )
        assert self._keeper.stdin is not None
        self._pipe = self._keeper.stdin
        self._pipe.write(json.dumps([command, cores]).encode() + b"\n")

    @property
    def has_ended(self) -> bool:
        return self._keeper.poll() is not None

    def kill(self) -> None:
        # A fork of ours may hold the pipe open too, so closing it would not be enough.
        with contextlib.suppress(OSError, ValueError), self._pipe:
            self._pipe.write(b"\n")
        self._keeper.send_signal(signal.SIGCONT)
        self._keeper.wait()


def _keep() -> None:
    command, cores = json.loads(os.fdopen(0, "rb", buffering=0, closefd=False).readline())
    if cores:
        os.sched_setaffinity(0, cores)
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)

    def kill_group() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)

    def watch_pipe() -> None:
        os.read(0, 1)
        kill_group()

    signal.signal(signal.SIGTERM, lambda *_: kill_group())
    threading.Thread(target=watch_pipe, daemon=True).start()
    print(f"The process ended with status {child.wait()}.")
    kill_group()


if __name__ == "__main__":
    _keep()
