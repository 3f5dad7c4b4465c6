"""One chat: its session, and the messages to and from it, each way in order."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from pydantic import BaseModel

from cake.agent.events import REMEMBERED, Answered, Changed, Event, Notice, Question, TaskComplete
from cake.agent.session import Busy
from cake.agent.task import result_or_error
from cake.core.changes.tracker import has_pending
from cake.core.secrets.keys import redact
from cake.errors import CakeError
from cake.presentation.closing import closing_lines
from cake.presentation.events import changed_lines
from cake.presentation.verdicts import question_heading, question_title
from cake.serve.pool import Pool, PooledSession
from cake.serve.telegram.api import BotApi, split_message
from cake.store.sessions import DamagedSession, UnknownSession
from cake.text import one_line, spelled_out, visible

MAX_PARTS = 20
CODE_LENGTH = 6


class ChatRecord(BaseModel):
    session_id: str | None = None
    used: float = 0


class SerialQueue:
    """Does one piece of work after another, without holding up whoever adds it."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self.task: asyncio.Task[None] | None = None
        self._waiting: deque[Callable[[], Awaitable[object]]] = deque()
        self._report = report

    def add(self, work: Callable[[], Awaitable[object]]) -> None:
        self._waiting.append(work)
        self.task = self.task or asyncio.create_task(self._drain())

    async def _drain(self) -> None:
        while self._waiting:
            result = await result_or_error(self._waiting.popleft()())
            if isinstance(result, asyncio.CancelledError):
                self._waiting.clear()
            elif isinstance(result, CakeError):
                self._report(str(result))
        self.task = None


class Chat:
    def __init__(
        self, chat_id: int, record: ChatRecord, pool: Pool, api: BotApi, save: Callable[[], None]
    ) -> None:
        self.record = record
        self.pool = pool
        self.limits = pool.unattended(api.settings.mode, api.settings.model)
        self.inbox = SerialQueue(self.say)
        self.outbox = SerialQueue(lambda problem: pool.say(f"telegram: {problem}"))
        self._id = chat_id
        self._api = api
        self._save = save
        self._arrivals: deque[float] = deque(maxlen=api.settings.messages_per_minute)
        self._warned = False
        self._changes = ""

    @property
    def idle(self) -> bool:
        working = any(
            pooled.busy and pooled.id == self.record.session_id for pooled in self.pool.open
        )
        return not (working or self.inbox.task or self.outbox.task)

    def within_rate(self) -> bool:
        """Whether one more message is within the limit. The chat hears once that it is not."""
        now = time.monotonic()
        if len(self._arrivals) == self._arrivals.maxlen and now - self._arrivals[0] < 60:
            if not self._warned:
                self.say(f"That is over {len(self._arrivals)} messages a minute, so I dropped it.")
            self._warned = True
            return False
        self._arrivals.append(now)
        self._warned = False
        return True

    def say(self, text: str, *, whole: bool = False) -> None:
        text = redact(text, self.pool.secrets)
        parts = list(split_message(visible(text.replace("\r\n", "\n"))))
        if len(parts) > MAX_PARTS and not whole:
            more = len(parts) - MAX_PARTS
            parts[MAX_PARTS:] = [f"{more} more messages are left out; see the rest in a terminal."]
        for part in parts:
            self.outbox.add(partial(self._send, part))

    async def _send(self, part: str) -> None:
        await self._api.send(self._id, part)
        await asyncio.sleep(self._api.settings.send_interval_secs)

    def session(self) -> PooledSession:
        """Reviewing works after the session has expired too, until the next task replaces it."""
        if self.record.session_id:
            with suppress(UnknownSession, DamagedSession):
                return self.pool.find(self.record.session_id)
        raise UnknownSession("this chat has no session yet; send a task")

    async def session_for_work(self) -> PooledSession:
        with suppress(UnknownSession):
            pooled = self.session()
            expired = time.time() - self.record.used > self._api.settings.session_ttl_secs
            # A session from before a restart must not keep a mode that serve.toml has withdrawn.
            if pooled.busy or (not expired and pooled.limits.mode == self.limits.mode):
                return pooled
            cause = "This chat was idle for a while" if expired else "The mode has changed"
            self.say(f"{cause}, so this starts a new session.")
            await self.leave()
        pooled = await self.pool.create(self.limits, "unattended")
        self.record.session_id = pooled.id
        self.touch()
        return pooled

    async def start(self, prompt: str) -> None:
        try:
            await self.pool.start(await self.session_for_work(), prompt, self._relay)
        except Busy:
            raise CakeError("a task is running; wait for it, or /stop it") from None
        self.touch()

    async def leave(self) -> None:
        """Forget the session. It stays stored, with all that it staged."""
        with suppress(UnknownSession):
            pooled = self.session()
            await self.pool.close(pooled)
            if await asyncio.to_thread(has_pending, self.pool.project, pooled.id):
                self.say(f"The last session's changes stay staged: cake diff {pooled.id[:8]}")
        self.record.session_id = None
        self._save()

    def touch(self) -> None:
        self.record.used = time.time()
        self._save()

    def _relay(self, event: Event) -> None:
        if isinstance(event, Question):
            code = event.question_id[:CODE_LENGTH]
            # Behind a bar, no line of the command can pass for cake's own words.
            command = "\n".join(f"┃ {spelled_out(line)}" for line in event.command.split("\n"))
            hosts = f"\nHosts: {', '.join(event.hosts)}" if event.hosts else ""
            self.say(
                f"{question_heading(event)}\n\n{command}\n\n{one_line(event.reason)}{hosts}\n\n"
                f"{question_title(event)} /allow_{code} once, or /deny_{code}. "
                f"No answer in {self.pool.limits.patience:g} s denies it.",
                whole=True,
            )
        elif isinstance(event, Answered) and event.question_id != REMEMBERED:
            self.say("Denied." if event.decision == "deny" else "Allowed.")
        elif isinstance(event, Notice):
            self.say(event.text)
        elif isinstance(event, Changed):
            self._changes = "\n".join(changed_lines(event, slash=True))
        elif isinstance(event, TaskComplete):
            self.say("\n\n".join(filter(None, [event.result, event.error])))
            facts = (line.text for line in closing_lines(event))
            self.say("\n".join([self._changes, *facts]).strip())
            self._changes = ""
            self.inbox.add(self._touch_later)

    async def _touch_later(self) -> None:
        """A listener must not raise, and saving can."""
        self.touch()
