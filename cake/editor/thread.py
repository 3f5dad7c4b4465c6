"""What goes to the editor's view of one session, in order: text, updates and questions."""

import asyncio
import re
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from acp import schema
from acp.core import AgentSideConnection

from cake.agent.events import Decision
from cake.core.concurrency import start_in
from cake.store.log import logged
from cake.text import visible

Speaker = Literal["user", "text", "thinking"]

_CHUNKS: dict[Speaker, Any] = {
    "user": schema.UserMessageChunk,
    "text": schema.AgentMessageChunk,
    "thinking": schema.AgentThoughtChunk,
}
_CHUNK_CHARACTERS = 8_000
"""Escaped as JSON, that still fits in the 64 KiB line that some clients take."""
_MARKUP = re.compile(r"(?<!`)`[^`]+`(?!`)|([\\*_<\[`&~])")


class _Words(NamedTuple):
    speaker: Speaker
    text: str


def fenced(text: str, language: str = "") -> str:
    """Editors render Markdown, and nothing in `text` can end this block."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(longest + 1, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def escaped(line: str) -> str:
    return _MARKUP.sub(lambda found: f"\\{found[1]}" if found[1] else found[0], line)


def text_content(markdown: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=visible(markdown)))


def decision_of(asked: asyncio.Task[Decision]) -> Decision:
    return "deny" if asked.cancelled() or asked.exception() else asked.result()


class EditorThread:
    """Nothing here waits for the editor, except `flush` and `confirm`."""

    def __init__(self, connection: AgentSideConnection, session_id: str) -> None:
        self._connection, self._session_id = connection, session_id
        self._waiting: deque[Any] = deque()
        self._sending: asyncio.Task[None] | None = None
        self._is_open = False
        self._questions: set[asyncio.Task[Decision]] = set()

    def start(self) -> None:
        self._is_open = True
        self._send_soon()

    def close(self) -> None:
        self._is_open = False
        if self._sending:
            self._sending.cancel()

    def send(self, update: Any) -> None:
        self._waiting.append(update)
        self._send_soon()

    def write(self, speaker: Speaker, text: str) -> None:
        text = visible(text.replace("\r", ""))
        # What piles up behind a slow editor goes as one message.
        last = self._waiting[-1] if self._waiting else None
        if isinstance(last, _Words) and last.speaker == speaker:
            text = self._waiting.pop().text + text
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            self.send(_Words(speaker, text[start : start + _CHUNK_CHARACTERS]))

    def say(self, text: str) -> None:
        """cake's own words, set apart from the model's."""
        markdown = fenced(text) if "\n" in text else f"> {escaped(text)}"
        self.write("text", f"\n\n{markdown}\n\n")

    @contextmanager
    def ahead(self) -> Iterator[None]:
        """What is sent meanwhile goes before all that is waiting."""
        later, self._waiting = self._waiting, deque()
        try:
            yield
        finally:
            self._waiting += later

    async def flush(self) -> None:
        if self._sending:
            await asyncio.wait([self._sending])

    def ask(
        self,
        call: schema.ToolCallUpdate,
        ways_to_allow: Mapping[Decision, str],
        *,
        is_lasting: bool = False,
    ) -> asyncio.Task[Decision]:
        """Read the result with `decision_of`. All but a way that was offered is a denial."""
        options = [schema.PermissionOption(option_id="deny", name="Deny", kind="reject_once")]
        for way, name in ways_to_allow.items():
            kind: Any = "allow_once" if way == "once" and not is_lasting else "allow_always"
            options.append(schema.PermissionOption(option_id=way, name=name, kind=kind))

        async def request() -> Decision:
            await self.flush()
            reply = await self._connection.request_permission(
                session_id=self._session_id, tool_call=call, options=options
            )
            chosen = isinstance(reply.outcome, schema.AllowedOutcome) and reply.outcome.option_id
            return next((way for way in ways_to_allow if way == chosen), "deny")

        return start_in(self._questions, request())

    async def confirm(self, title: str, text: str, *, is_lasting: bool = False) -> bool:
        """A question that belongs to no call of the model's."""
        fields: Any = {"tool_call_id": uuid.uuid4().hex, "title": title, "kind": "other"}
        fields |= {"status": "pending", "content": [text_content(fenced(text))]}
        self.send(schema.ToolCallStart(**fields))
        asking = self.ask(schema.ToolCallUpdate(**fields), {"once": title}, is_lasting=is_lasting)
        agreed = False
        try:
            await asyncio.wait([asking])
            agreed = decision_of(asking) != "deny"
        finally:
            fields["status"] = "completed" if agreed else "failed"
            self.send(schema.ToolCallProgress(**fields))
        return agreed

    def withdraw_questions(self) -> None:
        for asking in self._questions:
            asking.cancel()

    def _send_soon(self) -> None:
        if self._is_open and (not self._sending or self._sending.done()):
            self._sending = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        while self._waiting:
            update = self._waiting.popleft()
            if isinstance(update, _Words):
                update = _CHUNKS[update.speaker](content=schema.TextContentBlock(text=update.text))
            try:
                await self._connection.session_update(self._session_id, update)
            except ConnectionError:
                self._waiting.clear()
            except ValueError as error:
                logged(error)
