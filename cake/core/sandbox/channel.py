"""Requests to one worker, and its replies."""

import asyncio
import itertools
import os
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from cake.core.sandbox.worker import wire
from cake.core.sandbox.worker.wire import Fields
from cake.errors import SandboxError

T = TypeVar("T")
Listener = Callable[[int, bytes], None]

_SECONDS_OF_GRACE = 5.0


class WorkerStreams(NamedTuple):
    """A started worker's stdout and stdin."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    stop: Callable[[], Awaitable[None]]
    """Returns once the worker and all that it started have ended."""
    pid: int | None = None
    """The host's id of the process that all of those descend from."""


class WorkerReply(NamedTuple):
    fields: Fields
    data: bytes


class Channel:
    """cake's end of the line to one worker. Whatever arrives on it may be a command's doing."""

    def __init__(self, line: WorkerStreams, on_event: Callable[[int, int, bytes], None]) -> None:
        self._line = line
        self._on_event = on_event
        self._numbers = itertools.count(1)
        self._calls: dict[int, tuple[asyncio.Future[WorkerReply], Listener | None]] = {}
        self._listening = asyncio.create_task(self._listen())
        self._stopping: asyncio.Future[None] | None = None
        self.lost: str | None = None

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        if not self.lost and not self._line.writer.is_closing():
            self._line.writer.write(wire.frame(kind, number, payload))

    def request(
        self, kind: int, fields: Fields, data: bytes = b"", listener: Listener | None = None
    ) -> tuple[int, asyncio.Future[WorkerReply]]:
        """The reply may be an OSError from inside, or a SandboxError."""
        if self.lost:
            raise SandboxError(self.lost)
        number, reply = next(self._numbers), asyncio.get_running_loop().create_future()
        self._calls[number] = reply, listener
        self.send(kind, number, wire.pack(fields, data))
        return number, reply

    async def wait(self, reply: asyncio.Future[WorkerReply], seconds: float) -> WorkerReply:
        """A cancelled call ends only when the worker is done, or its write would pass unwatched."""
        deadline, cancelled = time.monotonic() + seconds, None
        while not reply.done():
            try:
                if not (await asyncio.wait([reply], timeout=deadline - time.monotonic()))[0]:
                    self.abandon("stopped answering")
            except asyncio.CancelledError as error:
                deadline, cancelled = min(deadline, time.monotonic() + _SECONDS_OF_GRACE), error
        if cancelled:
            raise cancelled from reply.exception()
        return reply.result()

    def field(self, reply: WorkerReply, name: str, kind: type[T]) -> T:
        value = reply.fields.get(name)
        if not isinstance(value, kind):
            raise SandboxError(self.abandon("answered with nonsense"))
        return value

    def abandon(self, what: str) -> str:
        if not self.lost:
            self.lost = f"the sandbox's worker {what}; the next call starts a new one"
            self._listening.cancel()
            self._line.writer.transport.abort()
            self._stopping = asyncio.ensure_future(self._line.stop())
            for reply, _ in self._calls.values():
                reply.set_exception(SandboxError(self.lost))
            self._calls.clear()
        return self.lost

    async def aclose(self) -> None:
        self.abandon("was closed")
        if self._stopping:
            await asyncio.shield(self._stopping)

    async def _listen(self) -> None:
        reader = self._line.reader
        try:
            while True:
                kind, number, size = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
                if size > wire.MAX_REPLY:
                    raise ValueError("oversized")
                self._dispatch(kind, number, await reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            self.abandon("ended unexpectedly")
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            self.abandon("answered with nonsense")

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind not in (wire.DONE, wire.FAILED, wire.STDOUT, wire.STDERR):
            self._on_event(kind, number, payload)
            return
        reply, listener = self._calls[number]
        if kind in (wire.STDOUT, wire.STDERR):
            if listener is None:
                raise ValueError("output without a command")
            listener(1 if kind == wire.STDOUT else 2, payload)
            return
        fields, data = wire.unpack(payload)
        error = _error(fields) if kind == wire.FAILED else None
        del self._calls[number]
        reply.set_exception(error) if error else reply.set_result(WorkerReply(fields, data))


def _error(fields: Fields) -> OSError:
    code = int(fields["errno"])
    return OSError(code, str(fields["text"] or os.strerror(code))[:200], str(fields["step"])[:4096])
