"""One request: its answer is read into a draft, or its failure is classified."""

import asyncio
import json
import re
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from cake.providers.conversation import (
    ContextOverflow,
    Listener,
    ProviderError,
    Reply,
    UnknownModel,
)
from cake.providers.draft import Draft
from cake.providers.endpoint import CONNECT_SECONDS, Endpoint, read_document
from cake.providers.throttle import NoAccess, RateLimited

SILENCE_SECONDS = 600.0
"""Reasoning, and loading a local model, can keep a server quiet for minutes."""
REPLY_SECONDS = 3600.0
USAGE_SECONDS = 2.0
"""The wait for the token counts once the reply is whole."""
CLOSING_SECONDS = 0.1
"""The wait for the end of the body, which only saves the connection."""
MAX_STREAM_BYTES = 256 << 20

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_CONNECT_ADVICE = "check base_url and that the server is running"
_ADVICE = {
    401: "check the key, and api_key_env or api_key_command",
    403: "check that the key may use this model",
    404: "check base_url, api_type and model",
    405: "check base_url and api_type",
} | dict.fromkeys((301, 302, 303, 307, 308), "cake follows no redirect; correct base_url")

MAX_EVENT_BYTES = 16 << 20

# A comment, or a field that holds no JSON. Skipping more could drop a piece of a command unseen.
_IGNORED = re.compile(rb":|(?:event|id|retry):|[\w-]+(?::[^{]*)?\Z")

_NO_CREDIT = re.compile(r"insufficient_quota|spend_limit_reached|credit balance|billing_error")
_UNKNOWN_MODEL = re.compile(
    r'model_not_found|deploymentnotfound|"model: \S+"|no endpoints found for'
    r"|(unknown|invalid|no such|not a valid|access( to)?) model\b"
    r"|\bmodels?[ /](\S+ )?(is |was |does )?not (found|exist)"
)
_RATE_LIMIT = re.compile(r"rate.?limit|too many requests|resource_exhausted|tokens per min")
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|prompt is too long"
    r"|maximum context length|input token count.{0,80}exceeds"
    r"|(exceeds?|exceeded|longer than).{0,40}context (window|length|size|limit)"
    r"|context (window|length|size).{0,20}exceeded"
)
_PASSING = re.compile(r"overloaded|api_error|server_error|unavailable|time.?out|timed out")


class Rejected(ProviderError):
    """The server found fault with the request, so a changed one may pass."""

    def __init__(self, message: str, complaint: str) -> None:
        super().__init__(message)
        self.complaint = complaint
        """The error object in lower case, for finding out which part was refused."""


class EventParser:
    """Splits a stream into the payloads of its server-sent events.

    httpx's line iterator would also split at U+2028 and U+0085, which may stand in JSON, and
    would keep a line of any length.
    """

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that `chunk` completes. Raises `ValueError` for anything but events."""
        if not chunk:
            return []
        skip = self._after_cr and chunk.startswith(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for piece in chunk[skip:].splitlines(keepends=True):
            self._size += len(piece)
            if self._size > MAX_EVENT_BYTES:
                raise ValueError("an event is larger than the 16 MiB limit")
            self._line += piece
            if piece.endswith((b"\n", b"\r")):
                line = bytes(self._line).rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf")
                self._line.clear()
                if event := self._take(line):
                    events.append(event)
        return events

    def close(self) -> list[bytes]:
        """The last event of a stream that ended without a blank line."""
        return self.feed(b"\r\r")

    def _take(self, line: bytes) -> bytes | None:
        if not line:
            event, self._data, self._size = b"\n".join(self._data), [], 0
            return event.strip()
        if line.startswith(b"data:"):
            self._data.append(line[5:].removeprefix(b" "))
        elif line.startswith(b"error:"):  # Older llama.cpp builds report failures this way.
            self._data.append(b'{"error":%s}' % line[6:])
        elif not _IGNORED.match(line):
            raise ValueError("a line is not part of an event stream")
        return None


async def exchange(
    endpoint: Endpoint, url: httpx.URL, body: bytes, draft: Draft, listener: Listener | None
) -> Reply:
    response = None
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as timeout:
            response = await endpoint.send(url, body)
            kind = response.headers.get("content-type", "")
            if response.status_code == 200 and "json" not in kind and "html" not in kind:
                await _read_stream(response, draft, listener, timeout)
            else:
                _take_document(response, await read_document(response), draft)
                _tell(draft, listener)
    except TimeoutError:
        problem = "the server stopped answering"
    except httpx.ConnectTimeout:
        problem = f"no connection within {CONNECT_SECONDS} s; {_CONNECT_ADVICE}"
    except httpx.ConnectError as error:
        problem = f"cannot connect ({error}); {_CONNECT_ADVICE}"
        if "CERTIFICATE_VERIFY_FAILED" in problem:
            advice = "name your own authority's certificate in SSL_CERT_FILE"
            raise ProviderError(f"cannot connect ({error}); {advice}") from None
    except (httpx.HTTPError, ssl.SSLError) as error:
        problem = str(error) or "the connection was reset"
    else:
        problem = "the reply broke off before its end"
    finally:
        if response is not None:
            await response.aclose()
    if draft.stop is None:
        raise ProviderError(problem, retryable=True)
    try:
        return draft.reply(draft.stop)
    except _MALFORMED as error:
        raise _malformed(error) from None


async def _read_stream(
    response: httpx.Response, draft: Draft, listener: Listener | None, timeout: asyncio.Timeout
) -> None:
    parser, clock, size = EventParser(), asyncio.get_running_loop().time, 0
    deadline = clock() + REPLY_SECONDS
    async for chunk in response.aiter_bytes():
        if (size := size + len(chunk)) > MAX_STREAM_BYTES:
            raise ProviderError("the reply is larger than the 256 MiB limit")
        _take_chunk(parser, chunk, draft)
        _tell(draft, listener)
        if draft.stop is not None:
            deadline = min(deadline, clock() + (CLOSING_SECONDS if draft.over else USAGE_SECONDS))
        elif draft.over:
            return
        if not timeout.expired():
            timeout.reschedule(min(deadline, clock() + SILENCE_SECONDS))
    _take_chunk(parser, None, draft)
    _tell(draft, listener)


def _take_chunk(parser: EventParser, chunk: bytes | None, draft: Draft) -> None:
    try:
        for data in parser.close() if chunk is None else parser.feed(chunk):
            if data == b"[DONE]":
                draft.over = True
            elif not draft.over:
                event = json.loads(data.decode(errors="replace"))
                if isinstance(event, list) or event.get("error") or event.get("type") == "error":
                    raise classify(event)
                draft.take(event)
    except _MALFORMED as error:
        # After the terminal signal only the usage is at stake.
        if draft.stop is None and chunk is not None:
            raise _malformed(error) from None
        draft.over = True


def _take_document(response: httpx.Response, document: bytes, draft: Draft) -> None:
    if (status := response.status_code) != 200:
        error = _from_response(status, response.headers, document)
        if status in _ADVICE and not isinstance(error, UnknownModel):
            error.args = (f"{error} ({_ADVICE[status]})",)
        raise error
    if "html" in response.headers["content-type"]:
        raise ProviderError("the answer is a web page; check base_url, which often ends in /v1")
    try:
        whole = json.loads(document)
        if isinstance(whole, list) or whole.get("error"):
            raise classify(whole)
        draft.take_whole(whole)
    except _MALFORMED as error:
        raise _malformed(error) from None


def _tell(draft: Draft, listener: Listener | None) -> None:
    news, draft.news = draft.news, []
    if listener is not None:
        for piece in news:
            listener(piece)


def _malformed(error: Exception) -> ProviderError:
    reason = error if isinstance(error, ValueError) else "an event has the wrong shape"
    return ProviderError(f"the reply is malformed ({reason}); check api_type", retryable=True)


def _from_response(status: int, headers: Mapping[str, str], document: bytes) -> ProviderError:
    text = document[:65536].decode(errors="replace")
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = " ".join(re.sub(r"<[^<>]*>", " ", text).split())
    error = classify(body, status)
    error.status = status
    if headers.get("x-should-retry") in ("true", "false") and type(error) is not ContextOverflow:
        error.retryable = headers["x-should-retry"] == "true"
    if (delay := _delay(headers, text)) is not None:
        error.retry_after = delay
    return error


def classify(body: Any, status: int = 200) -> ProviderError:
    """Too long, try again, or give up. `body` is an error in any vendor's wrapping."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    fields = body if isinstance(body, dict) else {"message": body}
    complaint = json.dumps(body).lower()
    message = str(fields.get("message") or fields.get("detail") or body or "no explanation")
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
        message += f" ({metadata['raw']})"  # OpenRouter keeps the upstream's words here.
    if status == 200 and re.fullmatch(r"[45]\d\d", str(fields.get("code"))):
        status = int(fields["code"])
    if status != 200:
        message = f"HTTP {status}: {message}"

    if status != 429 and _UNKNOWN_MODEL.search(complaint):
        return UnknownModel(message)
    if status in (401, 402) or _NO_CREDIT.search(complaint) or "api_key_invalid" in complaint:
        return NoAccess(message)
    if status == 429 or _RATE_LIMIT.search(complaint):
        return RateLimited(message, retryable=True)
    if status == 413 or _OVERFLOW.search(complaint):
        return ContextOverflow(message)
    if status in (400, 422):
        return Rejected(message, complaint)
    passing = status == 200 and _PASSING.search(complaint) is not None
    return ProviderError(message, retryable=passing or status in (408, 409) or status >= 500)


def _delay(headers: Mapping[str, str], text: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value := headers.get(name, "")):
            return float(value) * unit
    try:
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    except (KeyError, ValueError, OverflowError):
        found = re.search(r'"retryDelay":\s*"(\d{1,12}(?:\.\d+)?)s"', text)
        return float(found[1]) if found else None
