"""Finds out a model's context window, and notices when Ollama has cut a prompt to fit it."""

from typing import Any

from cake.config.settings import ModelSettings
from cake.providers.conversation import ContextOverflow, Usage
from cake.providers.draft import token_count
from cake.providers.endpoint import Endpoint
from cake.providers.history import Encoded, Json

# Bytes to a token in dense, ordinary and sparse text.
_DENSE, _ORDINARY, _SPARSE = 1.5, 4.5, 7

OLLAMA_ADVICE = "restart it with OLLAMA_CONTEXT_LENGTH=64000 or more"


def listed(document: Any, key: str) -> list[Json]:
    """The objects in a list that a server may not have sent."""
    entries = document.get(key) if isinstance(document, dict) else None
    return [e for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []


class WindowProbe:
    def __init__(self, endpoint: Endpoint, model: ModelSettings, vendor: str | None) -> None:
        self._endpoint = endpoint
        self._model = model
        self._vendor = vendor
        self._size = 0
        self._asked = False

    async def reported(self) -> int | None:
        # Ollama knows the window of a loaded model only, so it is asked until it does.
        if not self._size and (not self._asked or self._vendor == "ollama"):
            self._size = await self._ask()
            self._asked = True
        return self._size or None

    async def check_ollama(self, conversation: Encoded, size: int, usage: Usage) -> None:
        """Ollama drops the oldest messages without a word, and counts only what is left."""
        self._vendor = "ollama"
        window = await self.reported() or self._model.context_window
        if not window or not (counted := usage.input_tokens):
            return
        size_before, counted_before = conversation.measured
        added = max(size - size_before, 0)
        density = min(size_before / counted_before, _ORDINARY) if counted_before else _ORDINARY
        full = max(counted + usage.output_tokens, counted_before + added / density) >= window - 1
        could_be_full = counted_before + added / _DENSE >= window
        if full or (could_be_full and counted < counted_before + added / _SPARSE):
            raise ContextOverflow(
                f"the prompt does not fit Ollama's window of {window:,} tokens, and Ollama drops "
                f"the oldest messages; {OLLAMA_ADVICE}"
            )
        conversation.measured = size, counted

    async def _ask(self) -> int:
        look_up, base, name = self._endpoint.look_up, self._endpoint.base_path, self._model.model
        root = self._endpoint.root_path
        match self._vendor:
            case "openai" | "deepseek":
                return 0
            case "anthropic":
                return token_count(await look_up(f"{base}/models/{name}"), "max_input_tokens")
            case "gemini":
                path = f"{base.removesuffix('/openai')}/models/{name.removeprefix('models/')}"
                key = {"x-goog-api-key": self._endpoint.key}
                return token_count(await look_up(path, key), "inputTokenLimit")
            case "llama.cpp":
                return token_count(
                    await look_up(f"{root}/props"), "default_generation_settings", "n_ctx"
                )
            case "ollama":
                for entry in listed(await look_up(f"{root}/api/ps"), "models"):
                    if str(entry.get("name")).lower() in (name.lower(), f"{name.lower()}:latest"):
                        return token_count(entry, "context_length")
                return 0
        entries = listed(await look_up(f"{base}/models"), "data")
        for owner, vendor in (("llamacpp", "llama.cpp"), ("library", "ollama")):
            if any(entry.get("owned_by") == owner for entry in entries):
                self._vendor = vendor
                return await self._ask()
        for wanted in (name, name.partition(":")[0]):  # OpenRouter's variants, such as :nitro.
            for entry in entries:
                if entry.get("id") == wanted:
                    keys = ("context_length", "max_model_len", "max_input_tokens", "context_window")
                    return max(token_count(entry, key) for key in keys)
        return 0
