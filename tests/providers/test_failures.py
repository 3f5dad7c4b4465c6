import asyncio
import logging
import time
import traceback
from email.utils import formatdate

import pytest

from cake.errors import SetupError
from cake.providers.conversation import ContextOverflow, Message, ProviderError, Request, ToolResult
from cake.providers.conversation import ToolCall as Call
from tests.providers.wire import (
    APIS,
    HELLO,
    KEY,
    delta,
    document,
    http,
    refusal,
    says,
    stream,
)

CHAT = "chat_completions"
OK = says(CHAT, "ok")
OVERFLOWS = [
    refusal(400, "Too big", code="context_length_exceeded"),
    refusal(400, "Your input exceeds the context window of this model"),
    refusal(400, "prompt is too long: 9 tokens > 8 maximum"),
    refusal(400, "This model's maximum context length is 8 tokens"),
    refusal(400, "the prompt is longer than the context length"),
    refusal(500, "No", type="exceed_context_size_error"),
    document([{"error": {"message": "The input token count (9) exceeds the maximum"}}], 400),
    http(b"<h1>Too large</h1>", 413, "text/html"),
    http(b'error: {"type": "exceed_context_size_error"}\n\n'),
    stream({"error": {"code": 400, "metadata": {"error_type": "context_length_exceeded"}}}),
]
PASSING = [
    *(refusal(status, "Later") for status in (408, 409, 429, 500, 529)),
    refusal(400, "Rate limit: this exceeds the context size allowed per minute"),
    document({"error": "Odd"}, 400, x_should_retry="true"),
    refusal(200, "Upstream", code=502),
    stream(delta(content="Ha"), {"type": "error", "error": {"type": "overloaded_error"}}),
    stream({"type": "error", "code": "server_error", "message": "Oops"}),
    stream(delta("stop"), {"error": {"code": "502"}}),
    stream(delta("error")),
    stream(delta(content="Ha"), "[DONE]"),
]
LASTING = [
    *(refusal(status, "No") for status in (400, 401, 402, 403, 404)),
    refusal(429, "No", code="insufficient_quota"),
    refusal(429, "No", details={"error_code": "enforced_spend_limit_reached"}),
    document({"error": "No"}, 500, x_should_retry="false"),
    stream({"type": "error", "error": {"type": "invalid_request_error"}}),
    http(b"<html>Welcome</html>", kind="text/html"),
]


async def failure(provider, request=HELLO, retries=0):
    with pytest.raises(ProviderError) as caught:
        await provider.complete(request, retries=retries)
    return caught.value


@pytest.mark.parametrize(
    ("answers", "kind", "retryable"),
    [
        (OVERFLOWS, ContextOverflow, False),
        (PASSING, ProviderError, True),
        (LASTING, ProviderError, False),
    ],
)
async def test_failures_are_told_apart(wire, answers, kind, retryable):
    for answer in answers:
        wire.script(answer)
        error = await failure(wire.open(), retries=0 if retryable else 3)
        found = isinstance(error, ContextOverflow), error.retryable
        assert found == (kind is ContextOverflow, retryable), answer
    assert len(wire.seen) == len(answers)


async def test_a_failed_response_is_classified(wire):
    error = {"code": "context_length_exceeded", "message": "Too big"}
    wire.script(stream({"type": "response.failed", "response": {"error": error}}))
    assert type(await failure(wire.open("responses"))) is ContextOverflow


async def test_a_retry_voids_what_was_streamed(wire):
    wire.script(stream(delta(content="Ha")), OK)
    heard = []
    reply = await wire.open().complete(HELLO, heard.append)
    assert [piece.kind for piece in heard] == ["text", "retry", "text"]
    assert reply.text == "ok"


async def test_retries_are_bounded(wire):
    wire.script(*[refusal(503, "Busy")] * 9)
    assert "HTTP 503: Busy" in str(await failure(wire.open(), retries=4))
    assert len(wire.seen) == 5


async def test_the_servers_delay_is_read_and_a_long_one_is_not_waited_for(wire):
    wire.script(
        document({}, 429, retry_after_ms=1500, retry_after=9),
        document({}, 429, retry_after=2.5),
        document({"error": {"details": [{"retryDelay": "12s"}]}}, 429),
        document({}, 429, retry_after="nan"),
        document({}, 429, retry_after=formatdate(time.time() + 9000, usegmt=True)),
    )
    provider = wire.open()
    assert [(await failure(provider)).retry_after for _ in range(4)] == [1.5, 2.5, 12, None]
    assert "asks for a wait of" in str(await failure(provider, retries=4))


async def test_a_redirect_is_not_followed(wire):
    wire.script(document({}, 307, location=f"{wire.url}/elsewhere"))
    assert "no redirect" in str(await failure(wire.open(), retries=4))
    assert len(wire.seen) == 1


async def test_no_secret_reaches_an_error_or_a_log(wire, caplog):
    caplog.set_level(logging.DEBUG)
    echo = f"\x1b[2J{KEY} sk-wi****cdef team-token-77 hunter2 query-secret"
    wire.script(refusal(500, echo), refusal(400, echo))
    provider = wire.open(
        base_url=wire.url.replace("//", "//ada:hunter2@") + "?key=query-secret",
        provider_headers={"X-Team": "Bearer team-token-77"},
    )
    heard = []
    with pytest.raises(ProviderError) as caught:
        await provider.complete(HELLO, heard.append)
    chain = [
        vars(caught.value),
        caught.value.__context__,
        *traceback.format_exception(caught.value),
    ]
    shown = f"{heard} {chain} {caplog.text}"
    assert "[redacted]" in shown
    assert "\x1b" not in str(caught.value)
    for secret in (KEY, "cdef", "team-token", "hunter2", "query-secret"):
        assert secret not in shown


async def test_a_dummy_key_does_not_garble_the_message(wire, monkeypatch):
    monkeypatch.setenv("WIRE_KEY", "x")
    wire.script(refusal(400, "unexpected key x"))
    assert str(await failure(wire.open())).endswith("unexpected key [redacted]")


async def test_a_damaged_or_misplaced_key_is_not_shown(wire, monkeypatch):
    monkeypatch.setenv("WIRE_KEY", f" {KEY}\r\n")
    await wire.body_for(HELLO)
    assert wire.seen[0].headers["authorization"] == f"Bearer {KEY}"
    monkeypatch.setenv("WIRE_KEY", f"{KEY}\nmore")
    for variable in ("WIRE_KEY", KEY):
        with pytest.raises(SetupError) as caught:
            wire.open(api_key_env=variable)
        assert KEY not in str(caught.value)


@pytest.mark.parametrize("api", APIS)
async def test_refused_signatures_are_dropped_for_good_and_new_ones_kept(wire, api):
    provider, items = wire.open(api), list(HELLO.items)
    stale = refusal(400, "Invalid `signature`: it is bound to a different conversation")
    wire.script(says(api, "A", thought="Old"), stale, says(api, "B", thought="New"), says(api, "C"))
    for _ in range(3):
        reply = await provider.complete(Request("", items), retries=0)
        items += [*reply.items, Message("user", "More")]
    sent = [(b"Old" in seen.raw, b"New" in seen.raw) for seen in wire.seen[1:]]
    assert sent == [(True, False), (False, False), (False, True)]


@pytest.mark.parametrize(
    ("api", "fields", "complaint", "before", "after"),
    [
        (CHAT, {}, "Unknown field stream_options", b"stream_options", b""),
        (CHAT, {"max_output_tokens": 9}, "Use max_completion_tokens", b"max_tok", b"max_compl"),
        (CHAT, {}, "Function tools with reasoning_effort are unsupported", None, b'"none"'),
        (CHAT, {}, "Unexpected role 'user' after role 'tool'", None, b"(empty)"),
        (CHAT, {}, "Bad Request", b"json_schema", b""),
        ("anthropic", {}, "max_tokens: 8192 > 4096, the maximum", b"8192", b"4096"),
    ],
)
async def test_a_refused_request_is_mended_once(wire, api, fields, complaint, before, after):
    items = [*HELLO.items, Call("c", "F", "{}"), ToolResult("c", "ok"), *HELLO.items]
    provider, request = wire.open(api, **fields), Request("", items, schema={"type": "object"})
    wire.script(
        refusal(400, complaint), says(api, "A"), says(api, "B"), *[refusal(400, complaint)] * 2
    )
    for _ in range(2):
        await provider.complete(request, retries=0)
    first, second, third = (seen.raw for seen in wire.seen)
    assert first != second == third
    assert after in second
    assert before is None or (before in first and before not in second)
    assert complaint in str(await failure(provider, request))


async def test_a_schema_is_kept_when_it_was_not_the_fault(wire):
    provider, request = wire.open(), Request("", HELLO.items, schema={"type": "object"})
    wire.script(refusal(400, "No"), refusal(400, "No"), OK)
    await failure(provider, request)
    await provider.complete(request)
    assert "response_format" in wire.seen[-1].body


async def test_concurrent_requests_share_a_mend(wire):
    wire.script(*[refusal(400, "Unknown field stream_options")] * 3, *[OK] * 3)
    provider = wire.open()
    replies = await asyncio.gather(*(provider.complete(HELLO, retries=0) for _ in range(3)))
    assert [reply.text for reply in replies] == ["ok"] * 3
