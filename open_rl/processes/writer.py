"""Writes a large JSON Lines file in a process of its own, since that would hold our interpreter for seconds."""

import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from open_rl.files import partial_file, write_jsonl
from open_rl.files.lookup import child_environment
from open_rl.processes.channel import Channel
from open_rl.processes.child import Child


class BackgroundWrite:
    """One file that a child process is writing."""

    def __init__(self, path: Path, rows: Iterable[dict[str, Any]]) -> None:
        """Starts to write the rows to `path`. A thread goes through them, so they must not change meanwhile."""
        self.path = path
        command = [sys.executable, "-P", "-m", __name__, str(path)]
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = Child(command, stdin=theirs, stderr=subprocess.DEVNULL, env=child_environment())
        self._feeder = threading.Thread(target=self._feed, args=(rows,), name="writer", daemon=True)
        self._feeder.start()

    def finish(self) -> bool:
        """Waits, and returns whether the file is whole. If not, writing it here instead shows why."""
        self._feeder.join()
        status = self._child.process.wait()
        self._child.kill()
        return status == 0

    def abandon(self) -> None:
        self._child.kill()
        self._feeder.join()
        self.path.unlink(missing_ok=True)
        partial_file(self.path).unlink(missing_ok=True)

    def _feed(self, rows: Iterable[dict[str, Any]]) -> None:
        channel = Channel(self._socket)
        # After any failure the child misses the closing None, and `finish` says so.
        with contextlib.suppress(Exception), self._socket:
            for row in rows:
                channel.send(row)
            channel.send(None)


if __name__ == "__main__":
    write_jsonl(Path(sys.argv[1]), iter(Channel(socket.socket(fileno=sys.stdin.fileno())).receive, None))
