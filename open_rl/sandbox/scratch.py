"""The folders that confined programs write in: one for each zygote, and in it one for each program."""

import contextlib
import errno
import fcntl
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from open_rl.sandbox.limits import FOLDER_ENTRIES

_PREFIX = "open_rl_sandbox_"


def has_too_many_entries(folder: str) -> bool:
    """Whether it holds more than `FOLDER_ENTRIES`, or any that are too deep or too well hidden to be counted."""
    count = 0
    waiting = [folder]
    while waiting:
        try:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    count += 1
                    if count > FOLDER_ENTRIES:
                        return True
                    if entry.is_dir():
                        waiting.append(entry.path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # That is not the program's doing.
                raise
            return True
    return False


def remove_folder(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:
        # Unlike shutil, these cope with any depth, and with folders that the program has made unreadable.
        subprocess.run(["/bin/sh", "-c", 'chmod -R u+rwx "$0"; rm -rf "$0"', folder], stderr=subprocess.DEVNULL)


@contextlib.contextmanager
def own_folder(temporary: str) -> Iterator[str]:
    """Yields a new folder, which is locked for as long as this process lives."""
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=temporary)
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        yield folder
    finally:
        remove_folder(folder)


def remove_abandoned(temporary: str) -> None:
    """Removes the folders of zygotes that were themselves killed. A new one may not have its lock yet."""
    for folder in Path(temporary).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # It is in use, or another user's.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(descriptor)
                if status.st_uid == os.getuid() and time.time() - status.st_mtime > 5:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_folder(str(folder))
            finally:
                os.close(descriptor)
