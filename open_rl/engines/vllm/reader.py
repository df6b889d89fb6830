"""The reply reader: a process that makes the calls for samples, and turns their replies into arrays and text.

A reply is some 140 bytes of JSON for each token. Read in a thread, it would hold the interpreter that also launches the
training's kernels. The trainer's process gets only the finished `Completion`. Both ends are here, and import no torch.
"""

import asyncio
import contextlib
import itertools
import pickle
import socket
import subprocess
import sys
from typing import TYPE_CHECKING, Any

import aiohttp
import cloudpickle
import msgspec

from open_rl.engines.vllm.connections import KeptConnections
from open_rl.engines.vllm.wire import GenerateCall, ServerLost, read_reply
from open_rl.errors import RunError, first_line
from open_rl.files.lookup import child_environment
from open_rl.processes.channel import AsyncChannel
from open_rl.processes.child import Child
from open_rl.processes.signals import handling_stop_signals
from open_rl.types import Completion

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ReplyReader:
    """The trainer's end. Its coroutines must all run on one event loop."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self.child = Child(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2, env=child_environment()
            )
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future] = {}
        self._failure: RunError | None = None

    async def connect(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._channel = AsyncChannel(self._socket)
        self._channel.send((sys.path, cloudpickle.dumps(tokenizer)))
        self._listening = asyncio.create_task(self._listen())

    async def generate(self, call: GenerateCall) -> Completion:
        """Returns the sample, or raises `ServerLost` or `RunError`. Cancelling it closes the call's connection."""
        if self._failure:
            raise self._failure
        number = next(self._numbers)
        self._answers[number] = asyncio.get_running_loop().create_future()
        self._channel.send((number, call))
        try:
            answer = await self._answers[number]
        except asyncio.CancelledError:
            self._channel.send((number, None))
            raise
        finally:
            del self._answers[number]
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def _listen(self) -> None:
        try:
            while True:
                self._deliver(*await self._channel.receive())
        except EOFError:
            self.child.kill()
            self._failure = RunError(
                f"The process that reads vLLM's replies ended with status {self.child.process.returncode}. "
                "That is often a lack of memory. The same command resumes."
            )
            for number in self._answers:
                self._deliver(number, self._failure)
        finally:
            self._channel.close()

    def _deliver(self, number: int, answer: Completion | Exception) -> None:
        waiting = self._answers.get(number)
        if waiting and not waiting.done():
            waiting.set_result(answer)


async def _generate(call: GenerateCall, connections: KeptConnections, tokenizer: Any) -> Completion:
    try:
        status, reply = await connections.post(call.url + call.route, call.body(), call.headers)
    except aiohttp.ClientError as error:
        raise ServerLost(f"its connection failed: {first_line(error)}") from None
    if status >= 400:
        refusal = f"{call.server_name} answered {call.route} with {status}: {reply[:400].decode(errors='replace')}"
        raise RunError(refusal) if status < 500 else ServerLost(refusal)
    try:
        return read_reply(reply, call.sampling, tokenizer)
    except (ValueError, OverflowError, msgspec.DecodeError) as error:
        raise RunError(
            f"{call.server_name} sent a sample that cannot be read ({error!r:.200}): {reply[:200]!r}"
        ) from None


async def _serve(connection: socket.socket) -> None:
    channel = AsyncChannel(connection)
    sys.path[:], packed = await channel.receive()  # A tokenizer with code of its own is imported from there.
    tokenizer = pickle.loads(packed)
    running: dict[int, asyncio.Task] = {}

    async def answer(number: int, call: GenerateCall) -> None:
        try:
            channel.send((number, await _generate(call, connections, tokenizer)))
        except (ServerLost, RunError) as error:
            channel.send((number, error))
        except Exception as error:  # Unanswered, the call would be waited for until its server is given up.
            channel.send((number, RunError(f"Reading a sample of {call.server_name} failed: {error!r}")))

    async with contextlib.aclosing(KeptConnections()) as connections:
        while True:
            number, call = await channel.receive()
            if call:
                running[number] = asyncio.create_task(answer(number, call))
                running[number].add_done_callback(lambda _, number=number: running.pop(number))  # type: ignore[misc]
            elif number in running:
                running[number].cancel()


if __name__ == "__main__":
    # A signal to the whole job is the trainer's to act on, and the trainer's end is ours too.
    with handling_stop_signals(lambda *_: None), contextlib.suppress(EOFError):
        asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1]))))
