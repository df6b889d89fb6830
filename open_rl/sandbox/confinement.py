"""The walls of the sandbox. Landlock hides files, seccomp allows known system calls alone, and rlimits bound memory.

None of this needs a privilege or a namespace, so it works for an ordinary user and in a default container.
"""

import contextlib
import ctypes
import errno
import functools
import importlib
import mmap
import os
import resource
import signal
import socket
import warnings
from collections.abc import Iterator
from fcntl import F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFD, F_SETFL
from pathlib import Path
from termios import FIOCLEX, FIONBIO, FIONCLEX

import py_landlock as landlock
import pyseccomp as seccomp
from py_landlock import AccessFs
from py_landlock.abi import MAX_KNOWN_ABI, get_supported_fs
from py_landlock.prctl import set_no_new_privs

from open_rl.sandbox.limits import FILE_BYTES, MIB, OPEN_FILES, Limits

# Each of these acts only on the process itself, or on paths that Landlock guards. Any other call fails with EPERM.
_ALLOWED_CALLS = """
    read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2
    sendto recvfrom getsockname
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir fchdir
    mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 ftruncate fsync fdatasync umask
    brk munmap mremap mprotect futex rseq set_robust_list sched_yield sched_getaffinity
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend sigaltstack restart_syscall alarm pause getitimer setitimer
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getrlimit getrandom uname
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    getpid getppid gettid getuid geteuid getgid getegid exit exit_group
""".split()  # noqa: SIM905
_CLONE_THREAD = 0x10000
_CLONE_VFORK = 0x4000
_MADV_DONTNEED = 4
_LOW_32_BITS = 0xFFFFFFFF
_STACK_BYTES = 100 * MIB
_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_SECCOMP_MODE_FILTER = 2
_CAPABILITIES_VERSION_3 = 0x20080522

_READ = AccessFs.READ_FILE | AccessFs.READ_DIR
_WRITE = AccessFs.WRITE_FILE | AccessFs.TRUNCATE
_MANAGE = AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR | AccessFs.REFER
_TIME_ZONES = ("/usr/share/zoneinfo", "/usr/lib/zoneinfo", "/usr/share/lib/zoneinfo", "/etc/zoneinfo")
_OWN_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_") and name != "RLIMIT_CPU"]
_libc = ctypes.CDLL(None, use_errno=True)


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Confinement:
    """Confines a zygote's forks. It prepares what is slow once, so that `enter` takes well under a millisecond."""

    def __init__(self, root: str, packages: list[str], package_bytes: int) -> None:
        """Every scratch folder is in `root`. `packages` may be read, and have taken `package_bytes` of memory."""
        self._supported_rights = get_supported_fs(min(landlock.get_abi_version(), MAX_KNOWN_ABI))
        self._package_bytes = package_bytes
        paths = filter(os.path.exists, [*packages, *_TIME_ZONES])
        readable = [(path, _READ if os.path.isdir(path) else AccessFs.READ_FILE) for path in paths]
        # Rule sets intersect. This one grants the standard library and all of `root`, and a program's own narrows that.
        self._shared = self._rule_set([*_standard_library(), *readable, (root, _READ | _WRITE | _MANAGE)])
        self._read_rules = [*_standard_library(in_detail=False), *readable]
        self._filter = _compile_filter()

    def enter(self, scratch: str, limits: Limits) -> None:
        """Confines the calling process for good."""
        os.chdir(scratch)
        own = self._rule_set([*self._read_rules, (scratch, _READ | _WRITE | _MANAGE)])
        rlimits = {
            resource.RLIMIT_AS: limits.memory_mib * MIB + self._package_bytes,
            resource.RLIMIT_FSIZE: FILE_BYTES,
            resource.RLIMIT_NOFILE: OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, value in rlimits.items():
            hard = resource.getrlimit(kind)[1]
            value = value if hard == resource.RLIM_INFINITY else min(value, hard)
            resource.setrlimit(kind, (value, value))
        hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES if hard < 0 else min(_STACK_BYTES, hard), hard))
        set_no_new_privs()
        for rules in (self._shared, own):
            landlock.restrict_self(rules, None)
        _drop_capabilities()
        _check(_libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0))
        program = _FilterProgram(len(self._filter) // 8, self._filter)
        _check(_libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(program), 0, 0))

    def _rule_set(self, rules: list[tuple[str, AccessFs]]) -> landlock.RulesetFd:
        rule_set = landlock.create_ruleset(landlock.RulesetAttr(self._supported_rights))
        for path, rights in rules:
            descriptor = os.open(path, os.O_PATH)
            landlock.add_rule(rule_set, landlock.PathBeneathAttr(rights & self._supported_rights, descriptor))
            os.close(descriptor)
        return rule_set


def _standard_library(in_detail: bool = True) -> Iterator[tuple[str, AccessFs]]:
    """Yields what may be read. Installed packages may be in a folder of the standard library, and are left out."""
    folder = Path(os.__file__).parent
    if in_detail:
        yield str(folder), AccessFs.READ_DIR
        for path in folder.iterdir():
            if path.name not in ("site-packages", "dist-packages") and not path.is_symlink():
                yield str(path), _READ if path.is_dir() else AccessFs.READ_FILE
    else:
        yield str(folder), _READ
    yield os.devnull, AccessFs.READ_FILE | _WRITE
    yield from ((path, AccessFs.READ_FILE) for path in _shared_libraries(folder))


@functools.cache
def _shared_libraries(folder: Path) -> list[str]:
    """Returns what its compiled modules load, such as zlib. A fork imports them, so that the zygote stays small."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        warnings.simplefilter("ignore")
        for path in (folder / "lib-dynload").glob("*.so"):
            name = path.name.partition(".")[0]
            if not name.startswith(("_test", "_xx", "xx", "_tkinter", "_curses", "readline", "nis")):
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        os.write(writing, Path("/proc/self/maps").read_bytes())
        os._exit(0)
    os.close(writing)
    with open(reading) as maps:
        paths = {line.split(maxsplit=5)[-1].strip() for line in maps if ".so" in line}
    os.waitpid(child, 0)
    paths = {path for path in (*paths, "/etc/ld.so.cache") if not path.startswith(str(folder))}
    return sorted(filter(os.path.isfile, paths))


def _compile_filter() -> bytes:
    """Returns the seccomp filter as a BPF program."""

    def having(argument: int, mask: int, value: int) -> seccomp.Arg:
        return seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value)

    rules: list[tuple[str, list[seccomp.Arg]]] = [(name, []) for name in _ALLOWED_CALLS]
    for name, flags in (("open", 1), ("openat", 2)):
        # Before Linux 6.2, Landlock lets a file that is opened for reading be truncated.
        rules.append((name, [having(flags, os.O_TRUNC, 0)]))
        rules += [(name, [having(flags, os.O_ACCMODE, mode)]) for mode in (os.O_WRONLY, os.O_RDWR)]
    # Writing to a file through memory would not count as writing.
    rules.append(("mmap", [having(3, mmap.MAP_SHARED, 0)]))
    rules.append(("mmap", [having(3, mmap.MAP_ANONYMOUS, mmap.MAP_ANONYMOUS)]))
    rules.append(("madvise", [having(2, _LOW_32_BITS, _MADV_DONTNEED)]))
    # A thread that waits for its vfork neither computes nor counts as asleep, so its time would never run out.
    rules.append(("clone", [having(0, _CLONE_THREAD | _CLONE_VFORK, _CLONE_THREAD)]))
    # With a limit on its CPU time it could have itself killed, which would look like a failure of the machine.
    rules += [("prlimit64", [having(0, _LOW_32_BITS, 0), having(1, _LOW_32_BITS, kind)]) for kind in set(_OWN_LIMITS)]
    # asyncio needs a pair. A datagram socket could send to any address.
    rules.append(("socketpair", [having(0, _LOW_32_BITS, socket.AF_UNIX), having(1, 0xF, socket.SOCK_STREAM)]))
    # Other commands can signal another process, or type into a terminal.
    commands = (F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL)
    rules += [("fcntl", [having(1, _LOW_32_BITS, command)]) for command in commands]
    rules += [("ioctl", [having(1, _LOW_32_BITS, command)]) for command in (FIOCLEX, FIONCLEX, FIONBIO)]

    calls = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    for name, conditions in rules:
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:  # ARM lacks the older ones.
            calls.add_rule(seccomp.ALLOW, name, *conditions)
    calls.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")  # Its flags cannot be read. libc then uses `clone`.
    with open(os.memfd_create("filter"), "w+b") as file:
        calls.export_bpf(file)
        file.seek(0)
        return file.read()


def _drop_capabilities() -> None:
    """Drops every capability, or root could raise its limits again."""
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION_3, 0)
    _check(_libc.capset(header, (ctypes.c_uint32 * 6)()))


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
