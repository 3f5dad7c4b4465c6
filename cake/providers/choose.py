"""Chooses the model for a run, from the settings or from what this machine offers."""

import os
import re
from collections.abc import Callable
from contextlib import aclosing

from cake.config.settings import ModelSettings, Settings
from cake.errors import SetupError
from cake.providers import embedded
from cake.providers.draft import tokens
from cake.providers.endpoint import Endpoint
from cake.providers.presets import EMBEDDED, PRESETS, is_embedded
from cake.providers.window import listed

__all__ = ["EMBEDDED_MODEL", "PRESETS", "choose_model", "find_model"]

EMBEDDED_MODEL = "hf:unsloth/Qwen3.5-4B-GGUF/Qwen3.5-4B-Q4_K_M.gguf"

Say = Callable[[str], None]

LLAMA_PORTS = ("9931", "8080")
MAX_OLLAMA_MODELS = 50


async def choose_model(settings: Settings, say: Say) -> ModelSettings:
    """The agent's model. Embedded models that the run needs are ready when this returns."""
    model = await find_model(settings, say)
    helpers = [settings.judge.model] if settings.judge.enabled else []
    helpers += [settings.compact.model] if settings.compact.enabled else []
    for needed in (model, *(entry for entry in settings.models if entry.name in helpers)):
        if is_embedded(needed):
            await embedded.start(needed, say)
    return model


async def find_model(settings: Settings, say: Say) -> ModelSettings:
    """Like `choose_model`, but starts and downloads nothing."""
    wanted = settings.default_model
    if wanted is not None and wanted.endswith(".gguf"):
        return _embedded(wanted)
    if not settings.models:
        model, why = await _first_run(wanted, say)
        advice = "`cake init --guided` sets your own"
        say(f"no model is configured; using {model.model} ({why}). {advice}")
        return model
    if wanted is not None:
        return settings.model_named(wanted)
    if len(settings.models) > 1:
        names = ", ".join(model.name for model in settings.models)
        raise SetupError(f"choose a model with --model or default_model; the names are: {names}")
    return settings.models[0]


async def _first_run(wanted: str | None, say: Say) -> tuple[ModelSettings, str]:
    hosted = {preset["name"]: preset for preset in PRESETS.values() if "api_key_env" in preset}
    for name, preset in hosted.items():
        variable = preset["api_key_env"]
        if wanted in (name, None) and os.environ.get(variable, "").strip():
            return ModelSettings(**preset), f"{name}, with the key in {variable}"
        if wanted == name:
            raise SetupError(f"model {name!r} needs a key; set {variable}")

    if wanted in (None, "ollama") and (model := await _find_ollama(say)):
        return model, "from Ollama"
    if wanted in (None, "llama-cpp") and (model := await _find_llama()):
        return model, f"from llama.cpp at {model.base_url}"
    if wanted == EMBEDDED or (wanted is None and embedded.installed()):
        return _embedded(EMBEDDED_MODEL), "embedded: small, and slow without a GPU"
    if wanted in ("ollama", "llama-cpp"):
        raise SetupError(f"found no {wanted} server with a usable model; start it first")
    if wanted is not None:
        names = ", ".join([*hosted, "ollama", "llama-cpp", EMBEDDED])
        raise SetupError(
            f"unknown model {wanted!r}; add it with `cake init --guided`, "
            f"or use {names} or a .gguf file"
        )
    variables = ", ".join(preset["api_key_env"] for preset in hosted.values())
    raise SetupError(
        f"found no model. Set one of {variables}; or start Ollama or llama.cpp; "
        f"or {embedded.INSTALL_ADVICE}; or run `cake init --guided`"
    )


def _embedded(source: str) -> ModelSettings:
    return ModelSettings(name=EMBEDDED, model=source, base_url="", provider=EMBEDDED)


async def _find_ollama(say: Say) -> ModelSettings | None:
    """A loaded model that can call tools, else the newest such."""
    found = _at("ollama", _ollama_address())
    async with _server(found, "OLLAMA_HOST") as server:
        root = server.base_path.removesuffix("/v1")
        if (tags := await server.look_up(f"{root}/api/tags")) is None:
            return None
        loaded = [e.get("name") for e in listed(await server.look_up(f"{root}/api/ps"), "models")]
        entries = sorted(listed(tags, "models"), key=lambda entry: entry.get("name") not in loaded)
        for entry in entries[:MAX_OLLAMA_MODELS]:
            name = str(entry.get("name"))
            if entry.get("remote_host") or name.endswith("cloud"):
                continue  # It would send the project off this machine.
            shown = await server.look_up(f"{root}/api/show", question={"model": name})
            if isinstance(shown, dict) and "tools" in str(shown.get("capabilities")):
                return found.model_copy(update={"model": name})
    say(f"Ollama has no local model that calls tools; try `ollama pull {found.model}`")
    return None


async def _find_llama() -> ModelSettings | None:
    """LLAMA_ARG_PORT is the variable that llama.cpp's own server reads."""
    named = os.environ.get("LLAMA_ARG_PORT", "").strip()
    for port in (named,) if named else LLAMA_PORTS:
        found = _at("llama.cpp", f"http://127.0.0.1:{port}")
        async with _server(found, "LLAMA_ARG_PORT") as server:
            # Anything may listen on such a port, so it has to show that it is llama.cpp.
            if tokens(await server.look_up("/props"), "default_generation_settings", "n_ctx"):
                entries = listed(await server.look_up("/v1/models"), "data")
                name = str(entries[0].get("id")) if entries else found.model
                return found.model_copy(update={"model": name})
    return None


def _server(model: ModelSettings, variable: str) -> aclosing[Endpoint]:
    try:
        return aclosing(Endpoint(model))
    except SetupError as error:
        raise SetupError(f"cannot use {variable}; correct or unset it ({error})") from None


def _at(provider: str, address: str) -> ModelSettings:
    return ModelSettings.model_validate(PRESETS[provider] | {"base_url": f"{address}/v1"})


def _ollama_address() -> str:
    """OLLAMA_HOST may lack the scheme, the host or the port."""
    address = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/")
    if "://" not in address:
        host = address if re.search(r":\d+$", address) else f"{address}:11434"
        address = f"http://127.0.0.1{host}" if host.startswith(":") else f"http://{host}"
    return address.replace("//0.0.0.0", "//127.0.0.1")
