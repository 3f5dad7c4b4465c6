"""Opens the adapter for a model."""

from cake.config.settings import ModelSettings
from cake.providers.adapter import Adapter
from cake.providers.anthropic import AnthropicAdapter
from cake.providers.chat import ChatAdapter
from cake.providers.conversation import (
    Listener,
    Provider,
    ProviderError,
    Reply,
    Request,
    UnknownModel,
)
from cake.providers.embedded import server_for
from cake.providers.fetched_key import FetchedKey
from cake.providers.json_calls import JsonCalls
from cake.providers.presets import is_embedded, is_openai_gateway
from cake.providers.responses import ResponsesAdapter

_ADAPTERS: dict[str, type[Adapter]] = {
    "chat_completions": ChatAdapter,
    "responses": ResponsesAdapter,
    "anthropic": AnthropicAdapter,
}


class ResponsesOrChat:
    """Many servers that stand in for OpenAI offer Chat Completions only."""

    def __init__(self, model: ModelSettings) -> None:
        self.model = model
        self._adapters: list[Adapter] = [ResponsesAdapter(model)]

    async def complete(
        self, request: Request, listener: Listener | None = None, *, retries: int = 4
    ) -> Reply:
        if len(self._adapters) == 1:
            try:
                return await self._adapters[0].complete(request, listener, retries=retries)
            except ProviderError as error:
                if error.status not in (404, 405) or isinstance(error, UnknownModel):
                    raise
            chat = self.model.model_copy(update={"api_type": "chat_completions"})
            self._adapters.append(ChatAdapter(chat))
        return await self._adapters[1].complete(request, listener, retries=retries)

    async def context_window(self) -> int | None:
        return await self._adapters[0].context_window()

    async def aclose(self) -> None:
        for adapter in self._adapters:
            await adapter.aclose()


def open_provider(model: ModelSettings, fetched: FetchedKey | None = None) -> Provider:
    """Raises `SetupError` for a missing key or a setting that cannot take effect."""
    if is_openai_gateway(model) and not fetched:
        return ResponsesOrChat(model)
    key = fetched.latest if fetched else ""
    if is_embedded(model):
        server = server_for(model)
        model, key = model.model_copy(update={"base_url": server.wait_for_url()}), server.key
    adapter = _ADAPTERS[model.api_type](model, key)
    adapter.fetched_key = fetched
    return JsonCalls(adapter) if adapter.vendor in ("llama.cpp", None) else adapter
