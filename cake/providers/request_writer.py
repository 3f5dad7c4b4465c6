"""Writes the body of a request, and changes later ones to meet a server's complaints."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from cake.config.options import Effort
from cake.config.settings import ModelSettings
from cake.errors import SetupError
from cake.providers.conversation import (
    Item,
    Message,
    ModelItem,
    ProviderError,
    Reasoning,
    Request,
    ToolResult,
    ToolSpec,
)
from cake.providers.history import Encoded, EncodedTurns, Json, encode, from_model, user_text
from cake.providers.images import ImageSender, WireImage
from cake.providers.presets import least_reasoning, vendor_of
from cake.providers.scaling import OPENAI_BOUNDS
from cake.providers.schemas import for_tool

ALTERNATIVES = 5
"""How many first tokens to ask for. Some servers allow no more."""
REASONING_ROOM = 2048
OPENROUTER_CAP = 32_000
"""Without a cap, OpenRouter wants credit for the most that the model could write."""
LEAST_USEFUL_CAP = 512

_STALE_REASONING = re.compile(r"signature|different conversation|encrypted.content|'rs_")
_EFFORT_REFUSED = re.compile(r"reasoning|think|effort")
_SAMPLING = ("temperature", "logprobs")


class RequestWriter(ABC):
    history_field: ClassVar[bytes] = b"messages"
    image_bounds = OPENAI_BOUNDS
    cap_field = "max_tokens"
    least_cap = 1
    low_efforts: ClassVar[tuple[str, ...]] = ("none", "minimal", "low")
    """What to try in turn for a model that is asked not to reason."""

    def __init__(self, model: ModelSettings, origin: str) -> None:
        """`origin` names the server and the model, which take back only their own reasoning."""
        self.model = model
        self.vendor = vendor_of(model)
        self.origin = origin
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
        self._tools: tuple[list[ToolSpec], bytes] = ([], b"")
        self._refused_extras: set[str] = set()
        self.own_cap: int | None = None
        """An output cap that the user did not set, lowered when the server asks."""
        if self.vendor == "openrouter" and not model.max_output_tokens:
            self.own_cap = OPENROUTER_CAP + (model.reasoning_max_tokens or 0)
        self.default_sampling: Json = {}
        """Sent wherever the settings say nothing."""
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

    def write_body(self, request: Request, system: str, items: list[Item]) -> tuple[Encoded, bytes]:
        fields = {
            "model": self.model.model,
            "stream": True,
            **self.default_sampling,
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

    def meet_complaint(self, complaint: str, request: Request) -> bool:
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

    def lower_cap(self, error: ProviderError) -> bool:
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

    def own(self, item: ModelItem) -> Json:
        """The item's opaque part if this endpoint and model made it and still accept it."""
        ours = item.opaque and item.opaque.get("origin") == self.origin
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
