"""Servers that refuse as the vendors do, and what cake makes of it."""

import asyncio
import math

import pytest
from jsonschema import validate

from cake.providers.conversation import (
    ContextOverflow,
    Message,
    ProviderError,
    Request,
    ToolSpec,
    UnknownModel,
)
from cake.providers.prices import price_of
from cake.providers.throttle import NoAccess, RateLimited
from tests.providers.sdk import BODIES, fits
from tests.providers.wire import (
    APIS,
    HELLO,
    KEY,
    delta,
    document,
    output,
    output_text,
    refusal,
    says,
    stream,
)

CHAT = "chat_completions"
SCREEN = HELLO._replace(temperature=0, max_tokens=2, first_token=True)
LOGPROBS = [
    {
        "token": "yes",
        "logprob": math.log(0.75),
        "top_logprobs": [{"token": "no", "logprob": math.log(0.25)}],
    }
]


def serve(wire, api, object_to):
    """Answer every request, unless `object_to` finds words against its body."""

    def answer(seen):
        words = object_to(seen.body)
        return refusal(400, words) if words else says(api, "ok")

    wire.script(*[answer] * 20)


@pytest.mark.parametrize("api", APIS)
async def test_a_request_sets_its_own_temperature_and_cap(wire, api):
    body = await wire.body_for(SCREEN, api, temperature=1)
    assert fits(body, BODIES[api]) or api == "anthropic"  # Its SDK has dropped temperature.
    assert body["temperature"] == 0
    assert body.get("max_tokens", body.get("max_output_tokens")) == (
        16 if api == "responses" else 2
    )
    assert ("top_logprobs" in body) == (api != "anthropic")


@pytest.mark.parametrize(
    ("model", "takes"),
    [("claude-haiku-4-5", True), ("claude-opus-4-7", False), ("claude-haiku-5-5", False)],
)
async def test_only_an_older_claude_gets_a_temperature(wire, model, takes):
    body = await wire.body_for(SCREEN, "anthropic", provider="anthropic", model=model)
    assert ("temperature" in body) == takes
    assert (wire.seen[0].headers["anthropic-version"] == "2023-06-01") == takes


async def test_the_first_token_comes_with_its_alternatives(wire):
    first, later = delta(content="yes"), delta("length", content=".")
    first["choices"][0]["logprobs"] = {"content": LOGPROBS}
    later["choices"][0]["logprobs"] = {"content": [{"token": ".", "logprob": 0}]}
    text = {"type": "response.output_text.delta", "delta": "yes", "logprobs": LOGPROBS}
    wire.script(stream(first, later), stream(text, *output(output_text("yes"))), says(CHAT, "yes"))
    for api in (CHAT, "responses"):
        reply = await wire.open(api).complete(SCREEN)
        assert reply.first_token == pytest.approx({"yes": 0.75, "no": 0.25})
    assert (await wire.open().complete(SCREEN)).first_token is None


@pytest.mark.parametrize("api", [CHAT, "responses"])
async def test_refused_sampling_is_dropped_for_good_and_reasoning_stays_off(wire, api):
    serve(
        wire,
        api,
        lambda body: (
            ("temperature" in body and "Unsupported parameter: 'temperature'")
            or ("top_logprobs" in body and "logprobs are not supported with reasoning models.")
        ),
    )
    provider = wire.open(api, reasoning_effort="none")
    await asyncio.gather(provider.complete(SCREEN), provider.complete(SCREEN))
    before = len(wire.seen)
    await provider.complete(SCREEN)
    assert len(wire.seen) == before + 1
    assert "'none'" in str(wire.seen[-1].body)


@pytest.mark.parametrize(
    ("model", "takes", "requests"),
    [
        ("claude-haiku-5-5", "disabled", 1),
        ("claude-sonnet-5-6", "between_tools", 1),
        ("claude-opus-5-6", "adaptive", 1),
        ("claude-sonnet-5-6", "adaptive", 2),
        ("claude-unheard-of", "adaptive", 3),
    ],
)
async def test_reasoning_off_becomes_the_least_that_claude_takes(wire, model, takes, requests):
    def object_to(body):
        kind = body["thinking"]["type"]
        return kind != takes and f'"thinking.type.{kind}" is not supported for this model.'

    serve(wire, "anthropic", object_to)
    provider = wire.open("anthropic", model=model, reasoning_enabled=False)
    await provider.complete(SCREEN)
    await provider.complete(SCREEN)
    assert len(wire.seen) == requests + 1
    body = wire.seen[-1].body
    assert fits(body, BODIES["anthropic"])
    assert body.get("output_config") == ({"effort": "low"} if takes == "adaptive" else None)
    assert (body["max_tokens"] == 2) == (takes == "disabled")


async def test_a_budget_that_claude_refuses_leaves_the_length_to_it(wire):
    words = '"thinking.type.enabled" is not supported for this model.'
    serve(wire, "anthropic", lambda body: body["thinking"]["type"] == "enabled" and words)
    await wire.open("anthropic", reasoning_max_tokens=2000).complete(HELLO)
    assert wire.seen[-1].body["thinking"]["type"] == "adaptive"


@pytest.mark.parametrize("api", [CHAT, "responses"])
async def test_only_reasoning_off_is_changed_to_suit_the_server(wire, api):
    words = "Unsupported value for reasoning effort. Supported values are: 'low' and 'medium'."
    serve(wire, api, lambda body: "'low'" not in str(body) and words)
    assert (await wire.open(api, reasoning_effort="none").complete(HELLO)).text == "ok"
    with pytest.raises(ProviderError, match="Supported values"):
        await wire.open(api, reasoning_effort="max").complete(HELLO)


@pytest.mark.parametrize(
    "answer",
    [
        refusal(404, "The model `coder-1` does not exist", code="model_not_found"),
        refusal(404, "model: coder-1", type="not_found_error"),
        refusal(404, "models/coder-1 is not found for API version v1main"),
        refusal(404, "model 'coder-1' not found"),
        refusal(400, "Model Not Exist"),
        refusal(400, "coder-1 is not a valid model ID"),
        refusal(400, "Invalid model name passed in model=coder-1."),
        refusal(401, "key not allowed to access model. Tried to access coder-1"),
    ],
)
async def test_an_unknown_model_gets_a_list_of_what_is_offered(wire, answer):
    names = [f"painter-{number}" for number in range(100)] + ["coder-2\x1b[2J", KEY]
    wire.pages["/v1/models"] = {"data": [{"id": name} for name in names]}
    wire.script(answer)
    with pytest.raises(UnknownModel, match=r"offers coder-2.* and 87 more.*\[\[models") as caught:
        await wire.open(model="coder-1").complete(HELLO._replace(schema={"type": "object"}))
    assert str(caught.value).isprintable()
    assert len(wire.seen) == 1


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (refusal(404, "Not Found"), ProviderError),
        (refusal(400, "Invalid value for model parameter top_p"), ProviderError),
        (refusal(401, "Incorrect API key"), NoAccess),
        (refusal(429, "Rate limit reached for model m1"), RateLimited),
    ],
)
async def test_other_refusals_do_not_blame_the_models_name(wire, answer, kind):
    wire.script(answer)
    with pytest.raises(ProviderError) as caught:
        await wire.open().complete(HELLO, retries=0)
    assert (type(caught.value), wire.looked_up) == (kind, [])


async def test_geminis_wait_is_read_from_the_body(wire):
    error = {"code": 429, "message": "Quota exceeded", "details": [{"retryDelay": "31s"}]}
    wire.script(document([{"error": error}], 429))
    with pytest.raises(RateLimited) as caught:
        await wire.open(provider="gemini").complete(HELLO, retries=0)
    assert caught.value.retry_after == 31


async def test_deepseek_gets_reasoning_content_on_every_turn_of_its_own(wire):
    items = [*HELLO.items, Message("assistant", "Hi"), Message("user", "Go on")]
    body = await wire.body_for(Request("", items), provider="deepseek")
    assert [each.get("reasoning_content") for each in body["messages"]] == [None, "", None]


def openrouter(affordable=10**6, window=10**6):
    def answer(seen):
        cap = seen.body.get("max_tokens", 128_000)
        if cap > affordable:
            return refusal(
                402, f"You requested up to {cap} tokens, but can only afford {affordable}"
            )
        if cap > window:
            return refusal(400, f"This endpoint's maximum context length is {window} tokens.")
        return stream(delta("stop", content="ok"), {"usage": {"prompt_tokens": 7, "cost": 0.25}})

    return [answer] * 4


@pytest.mark.parametrize(
    ("limits", "requests"),
    [({"affordable": 40_000}, 2), ({"affordable": 4000}, 3), ({"window": 8192}, 3)],
)
async def test_openrouter_gets_a_cap_that_fits_and_its_cost_counts(wire, limits, requests):
    wire.script(*openrouter(**limits))
    provider = wire.open(provider="openrouter")
    await provider.complete(HELLO)
    assert price_of(provider.model, (await provider.complete(HELLO)).usage) == 0.25
    assert len(wire.seen) == requests


@pytest.mark.parametrize(
    ("limits", "fields", "kind"),
    [
        ({"affordable": 30}, {}, NoAccess),
        ({"affordable": 4000}, {"max_output_tokens": 5000}, NoAccess),
        ({"window": 100}, {}, ContextOverflow),
    ],
)
async def test_a_cap_is_not_lowered_past_use_or_against_a_setting(wire, limits, fields, kind):
    wire.script(*openrouter(**limits))
    with pytest.raises(kind):
        await wire.open(provider="openrouter", **fields).complete(HELLO)
    assert len(wire.seen) == 1


async def test_ollama_samples_as_its_modelfile_says(wire):
    async def sampling(request=HELLO, **fields):
        body = await wire.body_for(request, provider="ollama", **fields)
        return body["temperature"], body["top_p"]

    assert await sampling() == (0.8, 0.9)
    wire.pages = {
        "/api/ps": {"models": []},
        "/api/show": {"parameters": 'stop    "<|end|>"\ntemperature    0.6\ntop_k   20'},
    }
    assert await sampling() == (0.6, 0.9)
    assert await sampling(temperature=0.2, top_p=0.5) == (0.2, 0.5)
    assert await sampling(SCREEN) == (0, 0.9)


async def test_a_window_comes_from_the_server_before_the_list(wire):
    assert await wire.open(model="openai/gpt-6-luna").context_window() == 272_000
    wire.pages["/v1/models"] = {"data": [{"id": "gpt-6-luna", "max_input_tokens": 50_000}]}
    assert await wire.open(model="gpt-6-luna").context_window() == 50_000


BY_ID = {"properties": {"kind": {"const": "id"}, "id": {"type": "integer"}}}
BY_URL = {"properties": {"kind": {"const": "url"}, "url": {"type": "string"}}}
CHOICES = [BY_ID | {"required": ["kind", "id"]}, BY_URL | {"required": ["kind", "url"]}]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("top", "required"),
    [
        ({"anyOf": CHOICES}, ["kind"]),
        ({"oneOf": [{"$ref": "#/$defs/a"}, CHOICES[1]], "$defs": {"a": CHOICES[0]}}, ["kind"]),
        ({"allOf": [{"oneOf": CHOICES}, {"required": ["id"]}]}, ["kind", "id"]),
        ({"anyOf": [*CHOICES, {"$ref": "#/$defs/a"}], "$defs": {"a": {"$ref": "#/$defs/a"}}}, []),
    ],
)
async def test_a_choice_at_the_top_of_a_tools_schema_is_merged(wire, api, top, required):
    schema = {"type": "object", "properties": {}} | top
    body = await wire.body_for(HELLO._replace(tools=[ToolSpec("find", "Find it.", schema)]), api)
    tool = body["tools"][0].get("function", body["tools"][0])
    sent = tool.get("input_schema") or tool["parameters"]
    assert not sent.keys() & {"anyOf", "oneOf", "allOf"}
    assert (sent["properties"].keys(), sent["required"]) == ({"kind", "id", "url"}, required)
    validate({"kind": "id", "id": 1}, sent)
    validate({"kind": "url", "url": "u", "id": 1}, sent)
    assert schema["properties"] == {}
