"""What a pool, its host and its workers say to each other, and what they ask of the code that they run.

A *loan* is one borrower's use of a worker, for one call or one episode. Its number goes with each request and reply.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from open_rl.processes.suspects import Suspect


class Code(Protocol):
    """The user's code, loaded. A request calls one of its methods, which may be a coroutine function."""

    def describe(self) -> Any:
        """Returns what the trainer needs to know of it."""

    def close(self) -> Any:
        """Releases what the requests so far have opened."""


class SharedCode(Code, Protocol):
    """Code that shared workers can run."""

    containers: list[Any]
    """The lists, dicts and sets that all loans see, and none may change."""


class Recipe(Protocol):
    """Says which code to load. It is pickled for the host."""

    def load(self) -> Code: ...


@dataclass(frozen=True)
class HostOptions:
    """How one pool's processes differ from another's."""

    closing_seconds: float = 0.0
    """How long `Code.close` may take before its worker is killed."""
    always_forks: bool = False
    """Fork the loaded code even if it has started threads or opened files, since there are too many workers to load."""
    variables: dict[str, str] = field(default_factory=dict)
    """Added to the environment."""


class Assignment(NamedTuple):
    """The first message to a new process. It answers with its id, and then with `Loaded`."""

    files: dict[str, bytes]
    """The user's files as the run first read them, for a process that has yet to load them."""
    may_host: bool = False
    is_shared: bool = False


class Loaded(NamedTuple):
    """A new process has its code, or says why not."""

    problem: str | None = None
    is_host: bool = False
    """Whether it has become the second host, which serves no request and forks the workers from now on."""
    files: dict[str, bytes] | None = None
    """What later assignments must bring."""


class Request(NamedTuple):
    """A call of a method of `Code`."""

    loan: int
    method: str | None
    """None ends a loan of a shared worker, and has no reply."""
    arguments: tuple = ()


class Reply(NamedTuple):
    """The answer to a loan's request."""

    loan: int
    value: Any = None
    error: Exception | str | None = None
    """An `InputError`, or the traceback of any other."""
    suspect: Suspect = Suspect.MODEL
    """Whom that other error points at."""
    retry_after: float = 0.0


class Ended(NamedTuple):
    """The host's last word on the connection of a worker that has died."""

    status: int
