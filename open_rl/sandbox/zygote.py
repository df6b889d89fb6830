"""A clean process that forks each confined one, watches its limits, and removes its scratch folder.

It starts with an empty environment, and no program, test or answer passes through it: they arrive as descriptors, which
a child reads once it is confined. So a fork of it holds no secret. When its client goes, it kills what is running.
"""

import contextlib
import fcntl
import gc
import json
import os
import select
import shutil
import socket
import sys
import tempfile
from typing import Any, NoReturn

from open_rl.sandbox.limits import MIB, READY, Limits
from open_rl.sandbox.preload import ONE_THREAD, import_ahead, link_packages
from open_rl.sandbox.programs import ROLES
from open_rl.sandbox.scratch import own_folder, remove_abandoned
from open_rl.sandbox.watch import POLL_SECONDS, ConfinedProcess, Job, written_bytes

_MOST_DESCRIPTORS = 16  # In one request.


def main(control: socket.socket, temporary: str, bindings: list[str]) -> None:
    """Prepares the confinement, and then serves the client until it goes.

    `bindings` are the folders of the Landlock and seccomp libraries, which are on the import path only for a moment.
    """
    modules, paths = json.loads(control.recv(MIB))
    remove_abandoned(temporary)
    with contextlib.ExitStack() as stack:
        try:
            root = stack.enter_context(own_folder(temporary))
            standard = list(sys.path)
            sys.path += bindings
            from open_rl.sandbox.confinement import Confinement

            sys.path[:] = standard
            links = link_packages(paths, root)
            confinement = Confinement(root, [links, *paths], import_ahead(modules))
            written_bytes(os.getpid())  # Raises now if this kernel does not count them.
        except Exception as error:
            control.send(_described(error).encode())
            return
        sys.dont_write_bytecode = True
        # Landlock cannot keep chmod and utime to one folder, so they are denied. A copy then has only the content.
        vars(shutil).update(copymode=_do_nothing, copystat=_do_nothing)
        control.send(READY + os.fsencode(root))
        gc.freeze()  # A child's collector then leaves these pages shared.
        _serve(control, confinement, root)


def _serve(control: socket.socket, confinement: Any, root: str) -> None:
    jobs: list[Job] = []
    try:
        while True:
            watched = select.poll()
            watched.register(control, select.POLLIN)
            for job in jobs:
                watched.register(job.report, select.POLLIN)
                for process in job.running:
                    watched.register(process.pidfd, select.POLLIN)
            ready = {descriptor for descriptor, _ in watched.poll(1000 * POLL_SECONDS if jobs else None)}
            jobs = [job for job in jobs if _goes_on(job, ready)]
            if control.fileno() in ready:
                message, descriptors, _, _ = socket.recv_fds(control, 1024, _MOST_DESCRIPTORS)
                if not message:
                    return
                # With no room for even one descriptor, the client finds its report closed.
                if descriptors and (started := _start(json.loads(message), descriptors, confinement, root)):
                    jobs.append(started)
    finally:
        for job in jobs:
            if job.running:
                job.finish("it has been closed")


def _goes_on(job: Job, ready: set[int]) -> bool:
    """Looks after a job, and finishes it if it is over."""
    for process in job.running:
        if process.pidfd in ready:
            process.reap()
    if not job.running or job.report.fileno() in ready:
        job.finish()
        return False
    try:
        job.watch()
    except OSError as error:
        job.finish(_described(error))
        return False
    return True


def _start(request: list, descriptors: list[int], confinement: Any, root: str) -> Job | None:
    """Forks a confined process for each item of the request. If that fails, it tells the client and returns None."""
    report, *streams = descriptors
    job = Job(socket.socket(fileno=report))
    parent = os.getpid()
    try:
        if len(streams) != sum(count for _, _, count in request):
            raise OSError("too many open files")
        job.scratch = tempfile.mkdtemp(dir=root)
        left = streams
        for role, limits, count in request:
            own, left = left[:count], left[count:]
            if role == "tests":
                job.turn = os.memfd_create("turn")
                own.append(job.turn)
            if not (pid := os.fork()):
                _run_confined(role, Limits(*limits), job.scratch, report, own, confinement, parent)
            job.processes.append(ConfinedProcess(pid, Limits(*limits)))
    except OSError as error:
        job.finish(_described(error))
        return None
    finally:
        for descriptor in streams:
            os.close(descriptor)
    return job


def _run_confined(
    role: str, limits: Limits, scratch: str, report: int, streams: list[int], confinement: Any, parent: int
) -> NoReturn:
    """In a new fork, enters the confinement, gives `streams` the numbers from 0 up, and runs the role's program."""
    try:
        open_now = [int(name) for name in os.listdir("/proc/self/fd")]
        highest = max(open_now) + 16  # With room for what `enter` opens.
        # They are moved in two steps, since one may already have the number that another is to get.
        moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, highest) for descriptor in streams]
        confinement.enter(scratch, limits)
        if os.getppid() != parent:  # It has died too early for the kernel to pass that on.
            os._exit(1)
    except BaseException as error:
        try:
            os.write(report, json.dumps(_described(error)).encode())
        finally:
            os._exit(1)
    try:
        for number, descriptor in enumerate(moved):
            os.dup2(descriptor, number)
        os.closerange(len(moved), max(moved) + 1)
        os.environ.clear()
        os.environ.update(HOME=scratch, TMPDIR=scratch)
        for name, value in ONE_THREAD.items():
            os.putenv(name, value)
        tempfile.tempdir = scratch
        os._exit(ROLES[role]())
    finally:
        os._exit(1)


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _do_nothing(*arguments: Any, **keywords: Any) -> None:
    pass
