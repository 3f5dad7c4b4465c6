"""Opens the adapter for a model."""

from cake.config.settings import ModelSettings
from cake.providers.adapter import Adapter
from cake.providers.anthropic import AnthropicAdapter
from cake.providers.chat import ChatAdapter
from cake.providers.conversation import Provider
from cake.providers.embedded import server_for
from cake.providers.presets import is_embedded
from cake.providers.responses import ResponsesAdapter

_ADAPTERS: dict[str, type[Adapter]] = {
    "chat_completions": ChatAdapter,
    "responses": ResponsesAdapter,
    "anthropic": AnthropicAdapter,
}


def open_provider(model: ModelSettings) -> Provider:
    """Raises `SetupError` for a missing key or a setting that cannot take effect."""
    key = ""
    if is_embedded(model):
        server = server_for(model)
        model, key = model.model_copy(update={"base_url": server.wait_for_url()}), server.key
    return _ADAPTERS[model.api_type](model, key)
