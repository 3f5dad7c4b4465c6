"""The worker's event loop and its line to cake."""

import select
from collections.abc import Callable

from . import wire


class Loop:
    def __init__(self, outgoing: int) -> None:
        self._outgoing = outgoing
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], None]] = {}

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        wire.write_all(self._outgoing, wire.frame(kind, number, payload))

    def watch(self, fd: int, handler: Callable[[], None], events: int = select.POLLIN) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, events)

    def forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def run(self) -> None:
        while True:
            for fd, handler in [(fd, self._handlers[fd]) for fd, _ in self._poll.poll()]:
                # An earlier handler may have closed this descriptor and reused its number.
                if self._handlers.get(fd) is handler:
                    handler()
