"""Polls for messages, and hands those of allowed users to their chats."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial

from pydantic import BaseModel, Field, ValidationError

from cake.client.registry import server_dir
from cake.errors import CakeError, SetupError
from cake.serve.heartbeat import Heartbeat
from cake.serve.pool import Pool
from cake.serve.settings import TelegramSettings, settings_path
from cake.serve.telegram.api import BotApi, TemporaryFailure
from cake.serve.telegram.chat import Chat, ChatRecord
from cake.serve.telegram.commands import ChatCommands
from cake.serve.unattended import WarnOnce
from cake.store.records import Stored

STALE_SECONDS = 600
"""Telegram keeps a message for a day. An `/apply` that old may no longer be meant."""


class _BotState(Stored):
    offset: int = 0
    chats: dict[int, ChatRecord] = Field(default_factory=dict)


class _Party(BaseModel):
    id: int


class _Message(BaseModel):
    sender: _Party = Field(alias="from")
    chat: _Party
    date: int
    text: str = ""


class Bot:
    def __init__(self, pool: Pool, api: BotApi, commands: ChatCommands) -> None:
        self._pool = pool
        self._api = api
        self._commands = commands
        self._path = server_dir(pool.project) / f"telegram-{api.bot_id}.json"
        self._state = _BotState.load(self._path) or _BotState()
        self._chats = {key: self._chat(key, record) for key, record in self._state.chats.items()}

    async def run_for_ever(self) -> None:
        warning, failures = WarnOnce(self._pool.say, "telegram"), 0
        while True:
            try:
                await self._poll()
                warning.about(None)
                failures = 0
            except TemporaryFailure as error:
                warning.about(error)
                failures = min(failures + 1, 6)
                await asyncio.sleep(2**failures / 2 if error.wait is None else error.wait)

    async def aclose(self) -> None:
        """Gives last words, such as that a task was interrupted, a moment to go out."""
        queues = [queue for chat in self._chats.values() for queue in (chat.inbox, chat.outbox)]
        for grace in (2, None):
            if tasks := [queue.task for queue in queues if queue.task]:
                _, late = await asyncio.wait(tasks, timeout=grace)
                for task in late:
                    task.cancel()

    async def _poll(self) -> None:
        updates = await self._api.call(
            "getUpdates",
            offset=self._state.offset,
            timeout=self._api.settings.poll_timeout_secs,
            allowed_updates=["message"],
        )
        if not updates:
            return
        try:
            self._state.offset = max(int(update["update_id"]) for update in updates) + 1
        except (TypeError, KeyError, ValueError):
            raise TemporaryFailure("Telegram's answer is not a list of updates") from None
        # On disk before anything is done, so that no restart repeats a message.
        self._save()
        for update in updates:
            with suppress(ValidationError):
                await self._take(_Message.model_validate(update.get("message")))

    async def _take(self, message: _Message) -> None:
        if message.sender.id not in self._api.settings.allowed_user_ids:
            return
        chat = self._chats.get(message.chat.id) or await self._open_chat(message.chat.id)
        if chat is None or not chat.within_rate():
            return
        if time.time() - message.date > STALE_SECONDS:
            chat.say("A message came while I was off, and I have not acted on it. Send it again.")
        elif not message.text.strip():
            chat.say("I can only read text.")
        else:
            chat.inbox.add(partial(self._commands.handle_message, chat, message.text))

    async def _open_chat(self, chat_id: int) -> Chat | None:
        while len(self._chats) >= self._api.settings.max_sessions:
            if not (idle := [key for key, chat in self._chats.items() if chat.idle]):
                with suppress(CakeError):
                    await self._api.send(chat_id, "Every session is at work. Try later.", tries=1)
                return None
            oldest = min(idle, key=lambda key: self._chats[key].record.used)
            del self._state.chats[oldest]
            with suppress(CakeError):
                await self._chats.pop(oldest).leave()
        record = self._state.chats[chat_id] = ChatRecord()
        chat = self._chats[chat_id] = self._chat(chat_id, record)
        return chat

    def _chat(self, chat_id: int, record: ChatRecord) -> Chat:
        return Chat(chat_id, record, self._pool, self._api, self._save)

    def _save(self) -> None:
        self._state.save(self._path)


@asynccontextmanager
async def open_bot(
    pool: Pool, settings: TelegramSettings, heartbeat: Heartbeat | None
) -> AsyncIterator[Bot]:
    if not settings.allowed_user_ids:
        raise SetupError(
            f"--telegram needs [telegram] allowed_user_ids in {settings_path()}, since anybody "
            "can write to a bot"
        )
    pool.unattended(settings.mode, settings.model)
    async with aclosing(BotApi(settings)) as api:
        name = str((await api.call("getMe"))["username"])
        pool.say(f"Telegram: @{name}")
        async with aclosing(Bot(pool, api, ChatCommands(name, heartbeat))) as bot:
            yield bot
