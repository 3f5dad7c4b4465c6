"""The Bot API. The token is part of every URL, so no URL or library message leaves this module."""

import asyncio
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import httpx

from cake.config.proxy import proxy_for
from cake.core.sandbox.network.addresses import LOCALHOST
from cake.core.secrets.keys import redact
from cake.errors import CakeError, SetupError
from cake.serve.settings import TelegramSettings, settings_path
from cake.text import one_line

TOKEN_VARIABLE = "TELEGRAM_BOT_TOKEN"
MAX_UNITS = 4096
_MAX_WAIT_SECONDS = 3600


class TemporaryFailure(CakeError):
    """A failure that may be over after `wait` seconds."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


class BotApi:
    def __init__(self, settings: TelegramSettings) -> None:
        self.settings = settings
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not re.fullmatch(r"[0-9]+:[\w-]{20,}", self._token, re.ASCII):
            raise SetupError(f"--telegram needs the token from @BotFather in {TOKEN_VARIABLE}")
        self.bot_id = self._token.partition(":")[0]
        self._base = settings.base_url.strip().rstrip("/")
        logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each URL as information.
        self._http = httpx.AsyncClient(
            timeout=httpx.Timeout(15, read=settings.poll_timeout_secs + 15),
            transport=_transport(self._base),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def call(self, method: str, **fields: Any) -> Any:
        try:
            response = await self._http.post(f"{self._base}/bot{self._token}/{method}", json=fields)
            reply = dict(response.json())
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, TypeError) as error:
            raise TemporaryFailure(f"no answer from Telegram ({type(error).__name__})") from None
        if reply.get("ok"):
            return reply.get("result")
        status = response.status_code
        said = one_line(redact(str(reply.get("description")), [self._token]), 300)
        if status == 429 or status >= 500:
            parameters = reply.get("parameters")
            wait = parameters.get("retry_after") if isinstance(parameters, dict) else None
            wait = min(wait, _MAX_WAIT_SECONDS) if isinstance(wait, int | float) else None
            raise TemporaryFailure(f"Telegram answered {status}: {said}", wait)
        if status in (401, 404):
            raise SetupError(f"Telegram refused the token in {TOKEN_VARIABLE}: {said}")
        if status == 409:
            # Two pollers that retry would evict each other for ever.
            raise SetupError(f"another poller or a webhook has this bot; end that first: {said}")
        raise CakeError(f"Telegram answered {status}: {said}")

    async def send(self, chat_id: int, text: str, tries: int = 6) -> None:
        # No markup, since this is a model's text. No preview, since Telegram would fetch any
        # address that the model wrote, with whatever it put in it.
        fields = {"chat_id": chat_id, "text": text, "link_preview_options": {"is_disabled": True}}
        for number in range(1, tries + 1):
            try:
                await self.call("sendMessage", **fields)
                return
            except TemporaryFailure as error:
                if number == tries:
                    raise
                await asyncio.sleep(2**number if error.wait is None else error.wait)


def _transport(base_url: str) -> httpx.AsyncHTTPTransport:
    try:
        url = httpx.URL(base_url)
    except httpx.InvalidURL:
        url = httpx.URL()
    local = url.host in LOCALHOST
    if not url.host or url.scheme not in (("http", "https") if local else ("https",)):
        raise SetupError(f"{settings_path()}: telegram.base_url needs https, or http on loopback")
    if local or (proxy := proxy_for(url.host, url.port or 443, tls=True)) is None:
        return httpx.AsyncHTTPTransport()
    try:
        return httpx.AsyncHTTPTransport(proxy=proxy.url)
    except (ImportError, ValueError, httpx.InvalidURL):
        raise SetupError(f"{proxy.variable} is not an http:// or https:// proxy URL") from None


def split_message(text: str) -> Iterator[str]:
    """Parts of at most 4,096 UTF-16 units, which end at a line end where one is near."""
    start = 0
    while start < len(text):
        units = text[start : start + MAX_UNITS].encode("utf-16-le")[: 2 * MAX_UNITS]
        part = units.decode("utf-16-le", errors="ignore")  # Drops half a pair.
        if start + len(part) < len(text) and (cut := part.rfind("\n")) > len(part) // 2:
            part = part[: cut + 1]
        start += len(part)
        if part.strip():
            yield part
