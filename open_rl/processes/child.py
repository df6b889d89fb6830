"""Child processes that end when we do, however we end, together with whatever they have started."""

import contextlib
import os
import signal
import subprocess
import weakref
from typing import Any

# Reads a process group's id, waits for the end of its input, and kills the group.
_WATCHDOG = 'trap "" HUP INT TERM; read group && { read _; kill -s KILL -- "-$group"; }'

_children: "weakref.WeakSet[Child]" = weakref.WeakSet()


class Child:
    """A command in a session of its own, so that Ctrl-C reaches only us, who may need it while saving.

    Beside it runs a watchdog shell that reads a pipe from us. The system closes that pipe even when we get SIGKILL.
    """

    def __init__(self, command: list[str], **options: Any) -> None:
        """`options` are those of `subprocess.Popen`."""
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._watchdog.stdin is not None
        self._pipe = self._watchdog.stdin
        _children.add(self)
        self.process = subprocess.Popen(command, start_new_session=True, **options)
        self._pipe.write(b"%d\n" % self.process.pid)

    def kill(self) -> None:
        """Ends the command and all that it has started. A second call does nothing."""
        if self._watchdog.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for zombies.
                os.killpg(self.process.pid, signal.SIGKILL)
            self._watchdog.kill()
            self._watchdog.wait()
            self._pipe.close()
        self.process.wait()


def _close_pipes() -> None:
    """A fork of ours that held the pipes open would keep the watchdogs from noticing our end."""
    for child in _children:
        child._pipe.close()


os.register_at_fork(after_in_child=_close_pipes)
