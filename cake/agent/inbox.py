"""Messages that the user sends while a task runs."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from cake.agent.events import Emit, Said, Unsent
from cake.agent.resources import HookRunner
from cake.agent.stream import Stream
from cake.errors import CakeError
from cake.store.images import Image

MAX_WAITING = 50


class WaitingMessage(NamedTuple):
    text: str
    until: str | None
    """The check to use if it comes too late for this task, and starts the next."""
    images: Sequence[Image] = ()


class Inbox:
    def __init__(self) -> None:
        self.is_open = False
        """Whether a task is running that takes messages."""
        self._waiting: deque[WaitingMessage] = deque()

    def add(self, message: WaitingMessage) -> None:
        if len(self._waiting) >= MAX_WAITING:
            raise CakeError(f"{MAX_WAITING} messages are waiting; let the model read those first")
        self._waiting.append(message)

    def close(self) -> None:
        self.is_open = False

    def has_messages(self) -> bool:
        return bool(self._waiting)

    def take(self) -> WaitingMessage | None:
        return self._waiting.popleft() if self._waiting else None

    async def deliver(self, hooks: HookRunner, stream: Stream) -> None:
        """Call this just before a request, when every call has its result."""
        while self._waiting:
            # It stays in line while the hooks run, so that an interrupt can hand it back.
            text, _, images = self._waiting[0]
            outcome = await hooks.fire("UserPromptSubmit", prompt=text)
            self._waiting.popleft()
            if outcome.blocked is not None:
                stream.emit(Unsent(text, f"a UserPromptSubmit hook stopped it: {outcome.blocked}"))
                continue
            for addition in outcome.context:
                stream.emit(Said("developer", addition))
            stream.emit(Said("user", text, images=stream.keep(images)))

    def hand_back(self, reason: str, emit: Emit) -> None:
        while message := self.take():
            emit(Unsent(message.text, reason))
