"""A worker's own end: it answers requests until the pool hangs up, then closes its code and kills its process group."""

import asyncio
import contextlib
import inspect
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Coroutine, Iterator
from typing import Any, NoReturn, TypeVar

from open_rl.errors import InputError
from open_rl.processes.channel import Channel
from open_rl.processes.messages import Code, Reply, Request
from open_rl.processes.suspects import retry_after, suspect_of

T = TypeVar("T")

_POLL_SECONDS = 0.05
_this_thread = threading.local()


def serve_alone(code: Code, channel: Channel) -> NoReturn:
    """Answers one request at a time, in the main thread and outside any event loop, as a script would run it."""
    is_busy = threading.Event()
    ending = threading.Lock()

    def end() -> NoReturn:
        with ending:
            run_without_a_loop(close(code))
            kill_own_group()

    def end_if_stuck() -> None:
        wait_for_hang_up(channel.socket)
        while not is_busy.is_set():  # The main thread notices by itself, unless it still has a last request to read.
            time.sleep(_POLL_SECONDS)
        end()

    threading.Thread(target=end_if_stuck, daemon=True).start()
    try:
        while True:
            request = channel.receive()
            is_busy.set()
            reply = run_without_a_loop(answer(code, request))
            is_busy.clear()
            channel.send(reply)
    except EOFError:
        pass
    except Exception:  # Such as a message that cannot be unpickled here.
        traceback.print_exc()
    end()


async def answer(code: Code, request: Request) -> Reply:
    assert request.method is not None
    try:
        with ending_forks():
            value = getattr(code, request.method)(*request.arguments)
            return Reply(request.loan, await value if inspect.iscoroutine(value) else value)
    except BaseException as error:
        if type(error) is InputError:
            return Reply(request.loan, error=error)
        return Reply(request.loan, error=short_traceback(), suspect=suspect_of(error), retry_after=retry_after(error))
    finally:
        sys.stdout.flush()


def short_traceback() -> str:
    """Returns the last frames of the exception that is being handled."""
    return traceback.format_exc(limit=-4).strip()


async def close(code: Code) -> None:
    try:
        if inspect.iscoroutine(closing := code.close()):
            await closing
    except BaseException:
        traceback.print_exc()


async def result_of(returned: Any) -> Any:
    """Returns the result of a call of the user's function, which may be `async`.

    Where no loop is running, this blocks and never suspends. So the same coroutine can serve in a shared worker's loop
    and in `run_without_a_loop`, where the user's plain functions are free to start loops of their own.
    """
    if not inspect.isawaitable(returned):
        return returned
    if _is_in_a_loop():
        return await returned
    if not hasattr(_this_thread, "loop"):
        _this_thread.loop = asyncio.new_event_loop()  # One loop, so that clients can be kept between calls.
    return _this_thread.loop.run_until_complete(returned)


def run_without_a_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits the user's code only through `result_of`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise RuntimeError("A coroutine was suspended where no loop is running.")


def _is_in_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def ending_forks() -> Iterator[None]:
    """Ends any child that the user's code forks and that leaves this block, or it would answer in our place."""
    own = os.getpid()
    try:
        yield
    finally:
        if os.getpid() != own:
            os._exit(0 if sys.exception() is None else 1)


def wait_for_hang_up(connection: socket.socket) -> None:
    events = select.poll()
    events.register(connection, select.POLLHUP)
    events.poll()


def kill_own_group() -> NoReturn:
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)
    os._exit(1)
