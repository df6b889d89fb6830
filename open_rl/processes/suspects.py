"""Says whom an exception of the user's code points at: the model, or the machinery around it.

Libraries' errors are known by the names of their classes, so that a worker need import none of them.
"""

import contextlib
import enum
import errno
import socket
import traceback
from collections.abc import Iterator


class Suspect(enum.Enum):
    """Whom one failure points at. `retrying.py` turns that into a verdict."""

    MODEL = enum.auto()
    MACHINERY = enum.auto()
    """Nothing that the model writes brings this about, such as a refused connection or a 429."""
    EITHER = enum.auto()
    """Such as a 500 or a killed worker: an outage looks like this, and so does an input that breaks a service."""
    PROBABLY_MODEL = enum.auto()
    """A worker has ended itself, or slept through its time."""


# Unauthorised, out of credit, too many requests, unavailable, and Anthropic's "overloaded".
_OUTAGE_STATUSES = frozenset({401, 402, 429, 503, 529})
_REQUEST_TIMEOUT = 408
_OUTAGE_ERRNOS = frozenset(
    {errno.ECONNREFUSED, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL, errno.ENOSPC}
)
_NEVER_CONNECTED = frozenset(
    {
        *("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError"),  # httpx and requests
        *("NewConnectionError", "ConnectTimeoutError"),  # urllib3
        *("ClientConnectorError", "ConnectionTimeoutError"),  # aiohttp
        "SandboxError",
    }
)
_BROKE_OFF = frozenset(
    {
        *("TimeoutError", "BrokenPipeError", "RemoteDisconnected", "IncompleteRead", "SSLError"),  # Python's own
        *("Timeout", "ChunkedEncodingError", "RetryError", "ProtocolError"),  # requests and urllib3
        *("TimeoutException", "NetworkError", "RemoteProtocolError"),  # httpx
        *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
        *("APIConnectionError", "ConnectionClosed", "ConnectionClosedError"),  # openai, anthropic, websockets, mcp
        "OutOfMemoryError",  # torch
    }
)


def suspect_of(error: BaseException) -> Suspect:
    """Returns whom an error points at. The errors that led to it count too, since libraries and users wrap them."""
    found = {_suspect_of_one(link) for link in _chain(error, set())}
    if Suspect.MACHINERY in found and not _is_from_executed_text(error):
        return Suspect.MACHINERY
    return Suspect.EITHER if found - {Suspect.MODEL} else Suspect.MODEL


def cause_of(suspect: Suspect) -> str:
    """Returns the name under which an exception with this suspect is counted."""
    return "exception" if suspect is Suspect.MODEL else "service"


def retry_after(error: BaseException) -> float:
    """Returns the seconds for which a server has asked to be left alone, or 0."""
    for link in _chain(error, set()):
        for holder in (link, _attribute(link, "response")):
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                return float(holder.headers["Retry-After"])  # type: ignore[attr-defined]
    return 0.0


def _suspect_of_one(error: BaseException) -> Suspect:
    if status := _http_status(error):
        if status in _OUTAGE_STATUSES:
            return Suspect.MACHINERY
        return Suspect.EITHER if status >= 500 or status == _REQUEST_TIMEOUT else Suspect.MODEL
    names = {kind.__name__ for kind in type(error).__mro__}
    number = error.errno if isinstance(error, OSError) else None
    if names & _NEVER_CONNECTED or number in _OUTAGE_ERRNOS or isinstance(error, socket.gaierror):
        return Suspect.MACHINERY
    if names & _BROKE_OFF:
        return Suspect.EITHER
    if isinstance(error, ConnectionError) and number is None:
        return Suspect.MACHINERY  # The system's own have a number, so somebody has raised this one to say so.
    return Suspect.EITHER if "ConnectionError" in names else Suspect.MODEL


def _http_status(error: BaseException) -> int | None:
    for holder in (error, _attribute(error, "response")):
        for name in ("status_code", "status"):
            status = _attribute(holder, name)
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def _attribute(holder: object, name: str) -> object:
    try:
        return getattr(holder, name)
    except Exception:  # It may be a property, which can raise anything.
        return None


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Yields the error and those that led to it, as a traceback shows them. So `raise ... from None` ends it."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield error
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _chain(member, seen)
    yield from _chain(error.__cause__ if error.__suppress_context__ else error.__context__, seen)


def _is_from_executed_text(error: BaseException) -> bool:
    """Whether it came from within `exec` or `eval`. That is often the model's code, which can raise what it likes."""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(code.co_name == "<module>" and code.co_filename.startswith("<string") for code in codes)
