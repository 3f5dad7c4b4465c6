"""The one conversation model that every adapter translates to and from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from cake.config.settings import ModelSettings
from cake.errors import CakeError
from cake.store.images import Image

Stop = Literal["end", "cut_off", "refusal"]
Opaque = dict[str, Any]
"""JSON that an adapter needs back unchanged, marked with the endpoint and model that made it."""


class Message(NamedTuple):
    role: Literal["user", "assistant", "developer"]
    content: str
    opaque: Opaque | None = None
    images: tuple[Image, ...] = ()


class Reasoning(NamedTuple):
    text: str
    opaque: Opaque | None = None


class ToolCall(NamedTuple):
    call_id: str
    name: str
    arguments: str
    """As the model wrote them, which may not be JSON."""
    opaque: Opaque | None = None


class ToolResult(NamedTuple):
    call_id: str
    output: str
    is_error: bool = False
    images: tuple[Image, ...] = ()


ModelItem = Message | Reasoning | ToolCall
Item = ModelItem | ToolResult


class ToolSpec(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """The whole prompt, cached or not."""
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0
    charged: float | None = None
    """In US dollars, where the provider says."""

    def __add__(self, other: "Usage") -> "Usage":
        charges = [each for each in (self.charged, other.charged) if each is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.cached_tokens + other.cached_tokens,
            self.output_tokens + other.output_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            sum(charges) if charges else None,
        )

    def as_record(self) -> dict[str, Any]:
        return {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": self.input_tokens + self.output_tokens,
        }


class Request(NamedTuple):
    system: str
    items: Sequence[Item]
    tools: Sequence[ToolSpec] = ()
    schema: dict[str, Any] | None = None
    """A JSON Schema for the reply, enforced where the provider can."""
    cache_key: str | None = None
    temperature: float | None = None
    """Replaces the model's own, wherever the API and the model take one."""
    max_tokens: int | None = None
    """Room for the answer. A model that is known to reason first gets more."""
    first_token: bool = False
    """Asks for `Reply.first_token`."""
    continues: bool = False
    """The last item is the start of the reply. Only for llama.cpp, whose text may repeat it."""


class Reply(NamedTuple):
    items: Sequence[ModelItem]
    usage: Usage
    stop: Stop = "end"
    """Only a reply that stopped at `end` holds tool calls."""
    first_token: dict[str, float] | None = None
    """The likeliest first tokens of the text, with their probabilities, if the server says."""
    tokens: Sequence[tuple[str, float]] = ()
    """Then also each token of the text, with its probability."""

    @property
    def text(self) -> str:
        return "".join(item.content for item in self.items if isinstance(item, Message))

    @property
    def calls(self) -> list[ToolCall]:
        return [item for item in self.items if isinstance(item, ToolCall)]


class Delta(NamedTuple):
    kind: Literal["text", "thinking", "retry"]
    """`retry` voids everything streamed so far, and its text says why."""
    text: str


Listener = Callable[[Delta | ToolCall], None]
"""Hears a reply as it streams. A call is reported once its arguments are a whole object."""


class ProviderError(CakeError):
    """The model gave no reply."""

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.status = status


class ContextOverflow(ProviderError):
    """The request does not fit the model's window."""


class UnknownModel(ProviderError):
    """The server lacks the model, or keeps it from this key."""


class Provider(Protocol):
    model: ModelSettings

    async def complete(
        self, request: Request, listener: Listener | None = None, *, retries: int = 4
    ) -> Reply:
        """Raises `ProviderError` only. Resending on a stale connection is not a retry."""

    async def context_window(self) -> int | None:
        """The configured window, else the one the server reports. Never raises."""

    async def aclose(self) -> None: ...
