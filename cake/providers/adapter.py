"""What the adapters share: building a body, retrying, and mending a request that was refused."""

import asyncio
import json
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from cake.config.options import Effort
from cake.config.settings import ModelSettings
from cake.errors import SetupError
from cake.providers.conversation import (
    ContextOverflow,
    Delta,
    Item,
    Listener,
    Message,
    ModelItem,
    ProviderError,
    Reasoning,
    Reply,
    Request,
    ToolResult,
    ToolSpec,
    UnknownModel,
    Usage,
)
from cake.providers.draft import Draft
from cake.providers.endpoint import Endpoint
from cake.providers.exchange import Rejected, exchange
from cake.providers.fetched_key import FetchedKey
from cake.providers.history import (
    Encoded,
    EncodedTurns,
    Json,
    arrange,
    encode,
    from_model,
    user_text,
)
from cake.providers.images import ImageSender, WireImage
from cake.providers.lookups import advise_on_model, ollama_sampling
from cake.providers.presets import known_window, least_reasoning, vendor_of
from cake.providers.scaling import OPENAI_BOUNDS
from cake.providers.schemas import for_tool
from cake.providers.throttle import NoAccess, paced
from cake.providers.window import WindowProbe
from cake.text import one_line

FIRST_DELAY_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8
MAX_RETRY_AFTER_SECONDS = 120
MAX_PAUSES = 4
ALTERNATIVES = 5
"""How many first tokens to ask for. Some servers allow no more."""
REASONING_ROOM = 2048
OPENROUTER_CAP = 32_000
"""Without a cap, OpenRouter wants credit for the most that the model could write."""
LEAST_USEFUL_CAP = 512

_STALE_REASONING = re.compile(r"signature|different conversation|encrypted.content|'rs_")
_EFFORT_REFUSED = re.compile(r"reasoning|think|effort")
_SAMPLING = ("temperature", "logprobs")


class Adapter(ABC):
    path: ClassVar[str]
    history_field: ClassVar[bytes] = b"messages"
    draft: ClassVar[type[Draft]]
    image_bounds = OPENAI_BOUNDS
    cap_field = "max_tokens"
    least_cap = 1
    low_efforts: ClassVar[tuple[str, ...]] = ("none", "minimal", "low")
    """What to try in turn for a model that is asked not to reason."""

    def __init__(self, model: ModelSettings, key: str = "") -> None:
        self.model = model
        self.vendor = vendor_of(model)
        self.endpoint = Endpoint(model, key)
        self.effort: str | None = _effort(model)
        self._fallback_efforts: list[str | None] = []
        if self.effort == "none":
            least = least_reasoning(model)
            first = self.low_efforts.index(least) if least in self.low_efforts else 0
            self.effort, *self._fallback_efforts = *self.low_efforts[first:], None
        if model.providers and self.vendor not in ("openrouter", None):
            self.refuse("providers", because="it chooses among OpenRouter's upstreams")
        try:
            self.settings = self.translate_settings()
            json.dumps(self.settings, allow_nan=False)
        except (TypeError, ValueError, AttributeError) as error:
            raise SetupError(
                f"model {model.name!r} has a response_format or penalty that cannot be sent "
                f"({error}); correct it or leave it out"
            ) from error
        self.history = EncodedTurns(self._translate_turn)
        self.images = ImageSender(self.image_bounds)
        self._url = self.endpoint.url(self.endpoint.base_path + self.path)
        self._origin = f"{model.api_type} {self.endpoint.address} {model.model}"
        self._window = WindowProbe(self.endpoint, model, self.vendor)
        self._tools: tuple[list[ToolSpec], bytes] = ([], b"")
        self._refused_extras: set[str] = set()
        self._refused_schemas: list[Json | None] = []
        self._mends = 0
        self.own_cap: int | None = None
        """An output cap that the user did not set, lowered when the server asks."""
        if self.vendor == "openrouter" and not model.max_output_tokens:
            self.own_cap = OPENROUTER_CAP + (model.reasoning_max_tokens or 0)
        self.fetched_key: FetchedKey | None = None
        self._ollama_sampling: Json = {}
        self._stale_reasoning: dict[int, Reasoning] = {}

    @abstractmethod
    def translate_settings(self) -> Json:
        """The fields of every request. Raises `SetupError` for a setting that cannot work."""

    @abstractmethod
    def translate_request(self, system: str, schema: Json | None) -> Json:
        """The fields of one request. Messages among them go ahead of the history."""

    @abstractmethod
    def extras(self, request: Request) -> Json:
        """Fields that the user did not ask for, left out once the server objects to them."""

    @abstractmethod
    def translate_tool(self, tool: ToolSpec) -> Json: ...

    @abstractmethod
    def translate_model_turn(self, turn: Sequence[Item]) -> list[Json]: ...

    @abstractmethod
    def translate_user_turn(self, turn: Sequence[Item]) -> list[Json]: ...

    @abstractmethod
    def translate_image(self, image: WireImage) -> Json: ...

    def ask_for_first_token(self) -> Json:
        return {}

    def takes_temperature(self) -> bool:
        return True

    def translate_text(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def user_parts(self, turn: Sequence[Item]) -> tuple[str, list[Json]]:
        """The text of a turn's messages, and their images, each after its caption."""
        messages, parts = [], []
        for item in turn:
            if isinstance(item, Message):
                text, images = self.images.split(item)
                messages.append(item._replace(content=text))
                parts += self.captioned(images, "Image")
        return user_text(messages), parts

    def captioned(self, images: Sequence[WireImage], heading: str) -> list[Json]:
        parts = []
        for image in images:
            caption = self.translate_text(f"[{heading}: {image.caption}]")
            parts += [caption, self.translate_image(image)]
        return parts

    def result_content(self, result: ToolResult, blank: str = "") -> str | list[Json]:
        """For the APIs whose tool results take images. `blank` stands for a text of only spaces."""
        text, images = self.images.split(result)
        text = text if text.strip() else blank or text
        return [self.translate_text(text), *map(self.translate_image, images)] if images else text

    def translate_tool_choice(self) -> Json:
        model = self.model
        return {"tool_choice": model.tool_choice, "parallel_tool_calls": model.parallel_tool_calls}

    async def complete(
        self, request: Request, listener: Listener | None = None, *, retries: int = 4
    ) -> Reply:
        failed = 0
        while True:
            try:
                return await paced(self.model, partial(self._sign_in, request, listener), listener)
            except ProviderError as caught:
                error = caught
            reason = self._reason(error)
            if isinstance(error, UnknownModel):
                advice = await advise_on_model(self.endpoint, self.model.model)
                reason = f"{reason.rstrip('.')}. {advice}"
            delay = error.retry_after
            if delay is None:
                backoff = min(FIRST_DELAY_SECONDS * 2**failed, MAX_BACKOFF_SECONDS)
                delay = backoff * random.uniform(0.75, 1)
            elif delay > MAX_RETRY_AFTER_SECONDS:
                reason += f"; the server asks for a wait of {delay:,.0f} s"
            if not error.retryable or failed >= retries or delay > MAX_RETRY_AFTER_SECONDS:
                # A new error, so that no cause or attribute carries the server's raw words.
                raise (ProviderError if isinstance(error, Rejected) else type(error))(
                    f"model {self.model.name!r} at {self.endpoint.address}: {reason}",
                    retryable=error.retryable,
                    retry_after=error.retry_after,
                    status=error.status,
                )
            failed += 1
            if listener is not None:
                listener(Delta("retry", f"{reason}; retry {failed} of {retries} in {delay:.1f} s"))
            await asyncio.sleep(delay)

    async def context_window(self) -> int | None:
        if self.vendor == "ollama" and (real := await self._window.reported()):
            return min(real, self.model.context_window or real)  # No setting of ours widens it.
        return (
            self.model.context_window or await self._window.reported() or known_window(self.model)
        )

    async def aclose(self) -> None:
        await self.endpoint.aclose()

    def _reason(self, error: ProviderError) -> str:
        return one_line(" ".join(self.endpoint.redact(str(error)).split()), 600)

    async def _sign_in(self, request: Request, listener: Listener | None) -> Reply:
        """A fetched key that is refused is fetched again, once. Bedrock refuses with 403."""
        if (fetched := self.fetched_key) is None:
            return await self._offer_images(request, listener)
        try:
            self.endpoint.use_key(sent := await fetched.get())
            try:
                return await self._offer_images(request, listener)
            except ProviderError as error:
                refused = error.status in (401, 403) and not isinstance(error, UnknownModel)
                if not refused or await fetched.get(refused=sent) == sent:
                    raise
            self.endpoint.use_key(fetched.latest)
            return await self._offer_images(request, listener)
        except SetupError as error:
            raise NoAccess(str(error)) from None

    async def _offer_images(self, request: Request, listener: Listener | None) -> Reply:
        """Only trying shows whether a model takes images. If not, notes go in their place."""
        try:
            return await self._negotiate(request, listener)
        except ProviderError as caught:
            if not self.images.may_have_caused(caught, request.items):
                raise
            error = caught
        if listener is not None:
            listener(Delta("retry", f"{self._reason(error)}; going on without the images"))
        self.history.clear()
        try:
            with self.images.withheld(error, request.items):
                return await self._negotiate(request, listener)
        finally:
            self.history.clear()

    async def _negotiate(self, request: Request, listener: Listener | None) -> Reply:
        """Resend for as long as there is something to change. Each change is made only once."""
        schema = None if request.schema in self._refused_schemas else request.schema
        while True:
            mends, cap = self._mends, self.own_cap
            try:
                reply = await self._attempt(request._replace(schema=schema), listener)
            except Rejected as error:
                if self._mends == mends:  # Else a concurrent request has just made a change.
                    self._mends += self.mend(error.complaint, request)
                if self._mends == mends:
                    if schema is None:
                        raise
                    schema = None
                continue
            except (NoAccess, ContextOverflow) as error:
                if not self._lower_cap(error) and self.own_cap == cap:
                    raise
                continue
            if schema is None and request.schema not in (None, *self._refused_schemas):
                self._refused_schemas.append(request.schema)
            return reply

    def _lower_cap(self, error: ProviderError) -> bool:
        """OpenRouter counts the whole cap against the credit, and against the window."""
        if affordable := re.search(r"can only afford (\d{1,9})", str(error)):
            cap = int(affordable[1]) * 3 // 4
        elif window := re.search(r"maximum context length is (\d{1,9})", str(error)):
            cap = int(window[1]) // 6
        else:
            return False
        if lowered := self.vendor == "openrouter" and LEAST_USEFUL_CAP <= cap < (self.own_cap or 0):
            self.own_cap = cap
        return lowered

    async def _attempt(self, request: Request, listener: Listener | None) -> Reply:
        """One reply, which a server may pause and has to be asked to go on with."""
        system, items = arrange(request)
        if self.vendor == "ollama" and not self._ollama_sampling:
            self._ollama_sampling = await ollama_sampling(self.endpoint, self.model.model)
        image_bytes = await self.images.encode_ahead(items)
        so_far = Reply([], Usage())
        for _ in range(MAX_PAUSES):
            known, body = self._encode(request, system, [*items, *so_far.items])
            draft = self.draft(self._origin, known.call_ids, self.model)
            reply = await exchange(self.endpoint, self._url, body, draft, listener)
            if self.vendor == "ollama" or draft.from_ollama:
                await self._window.check_ollama(known, len(body) - image_bytes, reply.usage)
            so_far = reply._replace(
                items=[*so_far.items, *reply.items], usage=so_far.usage + reply.usage
            )
            if not draft.paused or reply.calls:
                return so_far
        return so_far._replace(stop="cut_off")

    def _encode(self, request: Request, system: str, items: list[Item]) -> tuple[Encoded, bytes]:
        fields = {
            "model": self.model.model,
            "stream": True,
            **self._ollama_sampling,
            **self.settings,
        }
        fields |= {k: v for k, v in self.extras(request).items() if k not in self._refused_extras}
        fields |= self._sampling(request) | self.translate_request(system, request.schema)
        if request.tools:
            fields |= self.translate_tool_choice()
        first = b"".join(encode(message) + b"," for message in fields.pop("messages", ()))
        known, last = self.history.encode(items)
        head = encode(present(**fields))[:-1] + self._encode_tools(request.tools)
        opening = b'%s,"%s":[%s' % (head, self.history_field, first)
        return known, b"".join((opening, known.turns, last, b"]}"))

    def _sampling(self, request: Request) -> Json:
        fields: Json = {}
        if request.first_token and "logprobs" not in self._refused_extras:
            fields |= self.ask_for_first_token()
        takes_one = "temperature" not in self._refused_extras and self.takes_temperature()
        if request.temperature is not None and takes_one:
            fields["temperature"] = request.temperature
        most = fields[self.cap_field] = self.own_cap or self.settings.get(self.cap_field)
        if cap := request.max_tokens:
            if self.model.reasoning_max_tokens or (_effort(self.model) and self.effort != "none"):
                cap += self.model.reasoning_max_tokens or REASONING_ROOM
            cap = max(cap, self.least_cap)
            fields[self.cap_field] = min(cap, most or cap)
        return fields

    def mend(self, complaint: str, request: Request) -> bool:
        """Change later requests to meet a complaint. False if there is nothing left to change."""
        if _STALE_REASONING.search(complaint):
            sent = [item for item in request.items if type(item) is Reasoning and self.own(item)]
            if sent:
                self._stale_reasoning |= {id(item): item for item in sent}
                self.history.clear()
                return True
        # These come first, since their refusals often mention reasoning too.
        sampled = " ".join(self._sampling(request))
        named = {name for name in _SAMPLING if name in sampled and name in complaint}
        if not named:
            named = {name for name in self.extras(request) if re.search(rf"\b{name}\b", complaint)}
        if named := named - self._refused_extras:
            self._refused_extras |= named
        elif self._fallback_efforts and _EFFORT_REFUSED.search(complaint):
            self.effort = self._fallback_efforts.pop(0)
            self.settings = self.translate_settings()
        else:
            return False
        return True

    def own(self, item: ModelItem) -> Json:
        """The item's opaque part if this endpoint and model made it and still accept it."""
        ours = item.opaque and item.opaque.get("origin") == self._origin
        return item.opaque if item.opaque and ours and id(item) not in self._stale_reasoning else {}

    def refuse(self, *names: str, because: str) -> None:
        """Raise if any of these settings is in use."""
        for name in names:
            if getattr(self.model, name) not in (None, ()):
                flag = " or --reasoning-budget" if name == "reasoning_max_tokens" else ""
                raise SetupError(
                    f"model {self.model.name!r} cannot use {name}{flag}: {because}; leave it out"
                )

    def _translate_turn(self, turn: Sequence[Item]) -> list[Json]:
        if turn and from_model(turn[0]):
            return self.translate_model_turn(turn)
        return self.translate_user_turn(turn)

    def _encode_tools(self, tools: Sequence[ToolSpec]) -> bytes:
        if not tools:
            return b""
        if list(tools) != self._tools[0]:
            fitted = (tool._replace(parameters=for_tool(tool.parameters)) for tool in tools)
            self._tools = list(tools), b',"tools":' + encode([*map(self.translate_tool, fitted)])
        return self._tools[1]


def present(**fields: Any) -> Json:
    """The fields that are set. Servers refuse null where they would accept absence."""
    return {name: value for name, value in fields.items() if value not in (None, (), {})}


def _effort(model: ModelSettings) -> Effort | None:
    """`reasoning_enabled` in terms of effort, which every API has."""
    asked = model.reasoning_max_tokens or model.reasoning_effort not in (None, "none")
    if model.reasoning_enabled is False or model.reasoning_effort == "none":
        if asked or model.reasoning_enabled:
            raise SetupError(
                f"model {model.name!r} turns reasoning both on and off; "
                "keep one of reasoning_enabled, reasoning_effort and reasoning_max_tokens"
            )
        return "none"
    return "medium" if model.reasoning_enabled and not asked else model.reasoning_effort
