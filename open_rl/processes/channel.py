"""How our processes talk to each other: pickled messages over a socket, each after its length.

One end may be a `Channel` and the other an `AsyncChannel`. Both raise `EOFError` once the other end has gone.
"""

import asyncio
import contextlib
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("!Q")
_READ_BYTES = 2**18


def _encode(message: Any) -> bytes:
    content = pickle.dumps(message, protocol=5)
    return _LENGTH.pack(len(content)) + content


def hang_up(connection: socket.socket) -> None:
    """Ends the connection for both sides. Closing it would not, while a fork holds a copy. Any thread may call this."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Channel:
    """The end of a connection for code that may block."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: Any) -> None:
        try:
            self.socket.sendall(_encode(message))
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, length: int) -> bytearray:
        content = bytearray()
        while len(content) < length:
            content += _read_some(self.socket, min(length - len(content), _READ_BYTES))
        return content


class AsyncChannel:
    """An end for coroutines. Unlike asyncio's streams it belongs to no loop, so it can outlive the one that used it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._received = bytearray()
        self._unsent = bytearray()
        self._sending_loop: asyncio.AbstractEventLoop | None = None

    def send(self, message: Any) -> None:
        """Returns at once, and the running loop sends what does not fit yet. Only `receive` tells of a lost peer."""
        self._unsent += _encode(message)
        if self._sending_loop is None:
            self._send_some()
            if self._unsent:
                self._sending_loop = asyncio.get_running_loop()
                self._sending_loop.add_writer(self.socket.fileno(), self._send_some)

    async def receive(self) -> Any:
        """Returns the next message. Cancelling this loses nothing. Only one coroutine may wait here at a time."""
        while (content := self._take_message()) is None:
            await self._until_readable()
            with contextlib.suppress(BlockingIOError):
                self._received += _read_some(self.socket, _READ_BYTES)
        return pickle.loads(content)

    def close(self) -> None:
        """Hangs up and closes the socket. Nothing may be waiting in `receive`."""
        self._stop_sending()
        hang_up(self.socket)
        self.socket.close()

    def _take_message(self) -> bytearray | None:
        if len(self._received) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        if len(self._received) < end:
            return None
        content = self._received[_LENGTH.size : end]
        del self._received[:end]
        return content

    async def _until_readable(self) -> None:
        loop = asyncio.get_running_loop()
        is_readable = asyncio.Event()
        descriptor = self.socket.fileno()
        loop.add_reader(descriptor, is_readable.set)
        try:
            await is_readable.wait()
        finally:
            loop.remove_reader(descriptor)

    def _send_some(self) -> None:
        try:
            sent = self.socket.send(self._unsent)
            del self._unsent[:sent]
        except BlockingIOError:
            return
        except OSError:
            self._unsent.clear()
        if not self._unsent:
            self._stop_sending()

    def _stop_sending(self) -> None:
        if self._sending_loop:
            self._sending_loop.remove_writer(self.socket.fileno())
            self._sending_loop = None


def _read_some(connection: socket.socket, most: int) -> bytes:
    try:
        piece = connection.recv(most)
    except ConnectionError:
        raise EOFError from None
    if not piece:
        raise EOFError
    return piece
