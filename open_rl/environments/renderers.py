"""Where episodes' transcripts live: at first in the trainer's process, and then in processes of their own.

A chat template is Python code that goes through the whole conversation for every turn. In the trainer's process it
holds the interpreter that also launches the training's kernels. A renderer takes seconds to start and has a tokenizer
of its own, so renderers are started only once rendering has cost something. A prompt is the same wherever it is made.
Both ends are here.
"""

import asyncio
import collections
import contextlib
import itertools
import math
import os
import pickle
import socket
import subprocess
import sys
import time

import cloudpickle

from open_rl.environments.chat_format import ChatFormat
from open_rl.environments.transcript import NextPrompt, Transcript, Update
from open_rl.errors import RunError
from open_rl.files.lookup import child_environment
from open_rl.processes.channel import AsyncChannel, Channel
from open_rl.processes.child import Child
from open_rl.processes.signals import handling_stop_signals

_SECONDS_BEFORE_RENDERERS = 1.0
_EPISODES_PER_RENDERER = 256
_CORES_PER_RENDERER = 4
_MOST_RENDERERS = 8


class Renderers:
    """Keeps the transcripts of a task's episodes, by number. All but `close` must be called on one event loop."""

    def __init__(self, chat: ChatFormat, episodes: int) -> None:
        """`episodes` is how many may be under way at one time."""
        self.chat = chat
        cores = os.cpu_count() or 1
        needed = math.ceil(episodes / _EPISODES_PER_RENDERER)
        self._wanted = max(1, min(needed, cores // _CORES_PER_RENDERER, _MOST_RENDERERS))
        self._numbers = itertools.count()
        self._here: dict[int, Transcript] = {}
        self._seconds_here = 0.0
        self.processes: list[_Renderer] = []

    def add(self, transcript: Transcript) -> int:
        number = next(self._numbers)
        self._here[number] = transcript
        return number

    def remove(self, number: int) -> None:
        if self._here.pop(number, None) is None:
            self._renderer_of(number).forget(number)

    async def advance(self, number: int, update: Update) -> NextPrompt:
        """Calls that transcript's `advance`, wherever it is."""
        if self.processes:
            renderer = self._renderer_of(number)
            # A renderer that could not start says why when it is asked.
            if renderer.is_up or renderer.failure:
                return await renderer.advance(number, update, self._here.pop(number, None))

        started = time.thread_time()
        following = self._here[number].advance(update)
        self._seconds_here += time.thread_time() - started
        if self._seconds_here >= _SECONDS_BEFORE_RENDERERS and not self.processes:
            packed_chat = cloudpickle.dumps(self.chat.without_data())
            self.processes = [_Renderer(packed_chat) for _ in range(self._wanted)]
        return following

    def close(self) -> None:
        """Call this once the loop has ended."""
        for renderer in self.processes:
            renderer.close()

    def _renderer_of(self, number: int) -> "_Renderer":
        return self.processes[number % len(self.processes)]


class _Renderer:
    """The trainer's end of one process, which answers in the order in which it is asked."""

    def __init__(self, packed_chat: bytes) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            self.child = Child(
                command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2, env=child_environment()
            )
        self.is_up = False
        self.failure: RunError | None = None
        self._answers: collections.deque[asyncio.Future] = collections.deque()
        self._channel = AsyncChannel(ours)
        self._channel.send((sys.path, packed_chat))
        self._listening = asyncio.create_task(self._listen())

    async def advance(self, number: int, update: Update, arriving: Transcript | None) -> NextPrompt:
        """`arriving` is the transcript, if that has not been here before."""
        if self.failure:
            raise self.failure
        self._channel.send((number, update, arriving))
        waiting = asyncio.get_running_loop().create_future()
        self._answers.append(waiting)
        answer = await waiting
        if isinstance(answer, Exception):
            raise answer
        return answer

    def forget(self, number: int) -> None:
        if not self._listening.done():
            self._channel.send((number, None, None))

    def close(self) -> None:
        self.child.kill()
        self._channel.socket.close()

    async def _listen(self) -> None:
        try:
            await self._channel.receive()
            self.is_up = True
            while True:
                self._deliver(await self._channel.receive())
        except EOFError:
            self.child.kill()
            self.failure = RunError(
                f"The process that renders episodes' prompts ended with status {self.child.process.returncode}. "
                "That is often a lack of memory. The same command resumes."
            )
            while self._answers:
                self._deliver(self.failure)
        finally:
            self._channel.close()

    def _deliver(self, answer: NextPrompt | Exception) -> None:
        waiting = self._answers.popleft()
        if not waiting.cancelled():
            waiting.set_result(answer)


def _serve(channel: Channel) -> None:
    sys.path[:], packed_chat = channel.receive()  # A tokenizer with code of its own is imported from there.
    chat = pickle.loads(packed_chat)
    channel.send("up")
    transcripts: dict[int, Transcript] = {}
    while True:
        number, update, arriving = channel.receive()
        if update is None:
            transcripts.pop(number, None)
            continue
        if arriving:
            arriving.chat = chat
            transcripts[number] = arriving
        try:
            answer: NextPrompt | Exception = transcripts[number].advance(update)
        except Exception as error:  # It is raised in the episode, as if the transcript were there.
            answer = error
        channel.send(answer)


if __name__ == "__main__":
    # A signal to the whole job is the trainer's to act on, and the trainer's end is ours too.
    with handling_stop_signals(lambda *_: None), contextlib.suppress(EOFError):
        _serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
