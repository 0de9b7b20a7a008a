"""Messages between two of tailrace's processes: one JSON object to a line, on a Unix socket.

A message names an operation, and a call also has an `id` that its reply repeats. Unknown operations and
fields are passed over, so that processes of different releases can talk.
"""

import asyncio
import inspect
import itertools
import json
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
Handler = Callable[[Message], Any]
"""Its result, or that of the coroutine which it returns, is the reply."""

MAX_BUFFERED_BYTES = 32 * 1024 * 1024
_READ_BYTES = 256 * 1024
_MAX_DESCRIPTORS = 253  # what Linux passes in one message


class RemoteError(Exception):
    """The other side does not know the operation, or failed in it."""


class Channel:
    """One end of the link. It reads only while `run` runs, and handles messages in their order."""

    def __init__(self, connected: socket.socket, *, takes_descriptors: bool = False) -> None:
        connected.setblocking(False)
        self.handlers: dict[str, Handler] = {}
        self.descriptors: list[int] = []
        """Those that have come with the messages so far. Whoever takes one out closes it."""
        self._socket = connected
        self._max_descriptors = _MAX_DESCRIPTORS if takes_descriptors else 0
        self._loop = asyncio.get_running_loop()
        self._unread, self._unsent = bytearray(), bytearray()
        self._numbers = itertools.count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended = asyncio.Event()
        self._can_send = True

    @property
    def is_backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, operation: str, /, **fields: object) -> None:
        self._write({"op": operation, **fields})

    async def call(self, operation: str, /, **fields: object) -> Any:
        """It never returns if the other side has gone, so the owner cancels its callers when `run` ends."""
        number = next(self._numbers)
        reply = self._calls[number] = self._loop.create_future()
        self._write({"op": operation, "id": number, **fields})
        try:
            return await reply
        finally:
            del self._calls[number]

    def send_descriptors(self, descriptors: list[int]) -> None:
        """They travel on a blank line, so they must be the first thing that is sent."""
        with suppress(ConnectionError):
            socket.send_fds(self._socket, [b"\n"], descriptors)

    async def run(self) -> None:
        """Returns when the other side has gone."""
        self._loop.add_reader(self._socket.fileno(), self._read)
        try:
            await self._ended.wait()
        finally:
            self._loop.remove_reader(self._socket.fileno())
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)

    def hang_up(self) -> None:
        """`run` returns once it has read what has already come."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    async def flushed(self) -> None:
        while self._unsent:  # noqa: ASYNC110  # only at an exit
            await asyncio.sleep(0.005)

    def close(self) -> None:
        self._stop_sending()
        self._socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, self._max_descriptors)
        except BlockingIOError:
            return
        except OSError:
            data, descriptors = b"", []
        self.descriptors += descriptors
        self._unread += data
        if not data or len(self._unread) > MAX_BUFFERED_BYTES:
            self._end()
        elif b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            try:
                for line in filter(None, lines):
                    self._take(json.loads(line))
            except (ValueError, LookupError, TypeError, RecursionError):
                self._end()  # the other side is not tailrace

    def _end(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._stop_sending()
        self._ended.set()

    def _take(self, message: Message) -> None:
        if "re" in message:
            if (reply := self._calls.get(message["re"])) and not reply.done():
                if "errno" in message:
                    reply.set_exception(OSError(message["errno"], message["error"]))
                elif "error" in message:
                    reply.set_exception(RemoteError(message["error"]))
                else:
                    reply.set_result(message["result"])
        elif handler := self.handlers.get(message["op"]):
            self._handle(handler, message)
        else:
            self._reply(message, error=f"{message['op']} is unknown")

    def _handle(self, handler: Handler, message: Message) -> None:
        try:
            result = handler(message)
        except Exception as error:  # noqa: BLE001  # it is passed on
            self._reply_with(error, message)
            return
        if inspect.isawaitable(result):
            task = self._loop.create_task(self._reply_later(result, message), name=f"{message['op']} call")
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            self._reply(message, result=result)

    async def _reply_later(self, result: Awaitable[object], message: Message) -> None:
        try:
            self._reply(message, result=await result)
        except Exception as error:  # noqa: BLE001  # it is passed on
            self._reply_with(error, message)

    def _reply_with(self, error: Exception, message: Message) -> None:
        if isinstance(error, OSError) and error.errno:
            self._reply(message, errno=error.errno, error=error.strerror)
        else:
            self._loop.call_exception_handler({"message": f"{message['op']} failed", "exception": error})
            self._reply(message, error=f"{message['op']} failed with {type(error).__name__}")

    def _reply(self, message: Message, **fields: object) -> None:
        if "id" in message:
            self._write({"re": message["id"], **fields})

    def _write(self, message: Message) -> None:
        if not self._can_send:
            return
        was_empty = not self._unsent
        self._unsent += json.dumps(message, separators=(",", ":")).encode() + b"\n"
        if len(self._unsent) > MAX_BUFFERED_BYTES:
            self._end()
        elif was_empty:
            self._flush()
            if self._unsent:
                self._loop.add_writer(self._socket.fileno(), self._flush)

    def _flush(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return
        except OSError:
            self._stop_sending()  # what it sent before it went is still to be read
        if not self._unsent:
            self._loop.remove_writer(self._socket.fileno())

    def _stop_sending(self) -> None:
        if self._can_send:
            self._can_send = False
            self._unsent.clear()
            self._loop.remove_writer(self._socket.fileno())
