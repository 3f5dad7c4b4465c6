"""Chooses the model for a run, from the settings or from what this machine offers."""

import os
import pwd
import re
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import lru_cache

from cake.config.settings import ModelSettings, Settings
from cake.core.sandbox.worker.sockets import listeners_and_users
from cake.errors import SetupError
from cake.providers import embedded
from cake.providers.draft import token_count
from cake.providers.endpoint import Endpoint
from cake.providers.presets import (
    EMBEDDED,
    PRESETS,
    VENDORS,
    first_set,
    from_environment,
    is_embedded,
)
from cake.providers.window import listed

__all__ = ["EMBEDDED_MODEL", "PRESETS", "agent_candidates", "choose_model", "find_model"]

EMBEDDED_MODEL = "hf:unsloth/Qwen3.5-4B-GGUF/Qwen3.5-4B-Q4_K_M.gguf"

Say = Callable[[str], None]

FINDABLE = (*VENDORS, "ollama", "llama-cpp", EMBEDDED)
OLLAMA_PORT = "11434"
LLAMA_PORTS = ("9931", "8080")
MAX_OLLAMA_MODELS = 50
_FIRST_PERSON = 1000
_SERVICE_USERS = range(61184, 65536)
"""systemd's dynamic users, and nobody."""


async def choose_model(settings: Settings, say: Say) -> ModelSettings:
    """The agent's model. An embedded one is ready when this returns."""
    model = await find_model(settings, say)
    if is_embedded(model):
        await embedded.start(model, say)
    return model


async def find_model(settings: Settings, say: Say) -> ModelSettings:
    """Like `choose_model`, but starts and downloads nothing."""
    wanted, names = settings.default_model, [model.name for model in settings.models]
    check_default_model(settings)
    if wanted is not None and wanted.endswith(".gguf"):
        return _embedded(wanted)
    if wanted is not None and wanted in names:
        return settings.model_named(wanted)
    if wanted is None and (candidates := agent_candidates(settings)):
        if len(candidates) > 1:
            raise SetupError(
                f"choose a model with --model or default_model; the names are: {', '.join(names)}"
            )
        return candidates[0]
    if found := await _first_run(wanted, say):
        model, why = found
        lack = "no model is configured for the agent" if names else "no model is configured"
        _say_once(say, f"{lack}; using {model.model} ({why}). `cake init --guided` sets your own")
        # Under a helper's name, a resumed session would go on with that helper.
        clash = model.name in names
        return model.model_copy(update={"name": f"{model.name}-agent"}) if clash else model
    if len(names) == 1:
        choice = f"found no other model, so {names[0]!r} is the agent too"
        _say_once(say, f"{choice}; default_model settles that")
        return settings.models[0]
    variables = ", ".join(vendor.key_variables[0] for vendor in VENDORS.values())
    or_own = "; or name one of your [[models]] in default_model" if names else ""
    raise SetupError(
        f"found no model. Set one of {variables}; or start Ollama or llama.cpp; "
        f"or {embedded.INSTALL_ADVICE}; or run `cake init --guided`{or_own}"
    )


def check_default_model(settings: Settings) -> None:
    """Raises `SetupError` for a name that can stand for no model."""
    wanted = settings.default_model
    if wanted is None or wanted in FINDABLE or wanted.endswith(".gguf"):
        return
    if not settings.models:
        raise SetupError(
            f"unknown model {wanted!r}; add it with `cake init --guided`, "
            f"or use {', '.join(FINDABLE)} or a .gguf file"
        )
    settings.model_named(wanted)


@lru_cache
def _say_once(say: Say, text: str) -> None:
    """Each attempt, and each session that a terminal or a server opens, finds the same model."""
    say(text)


def agent_candidates(settings: Settings) -> list[ModelSettings]:
    """The entries that no other setting has given a job."""
    judge = settings.judge
    helpers = (judge.model, judge.fast_model, settings.compact.model, settings.agent.subagent_model)
    return [model for model in settings.models if model.name not in helpers]


async def _first_run(wanted: str | None, say: Say) -> tuple[ModelSettings, str] | None:
    if wanted in VENDORS:
        if not first_set(variables := VENDORS[wanted].key_variables):
            raise SetupError(f"model {wanted!r} needs a key; set {' or '.join(variables)}")
        return await _hosted(wanted)
    keyed = [name for name in VENDORS if wanted is None and first_set(VENDORS[name].key_variables)]
    for name in keyed:
        if first_set([VENDORS[name].key_variables[0], *VENDORS[name].url_variables]):
            return await _hosted(name)
    if wanted in (None, "ollama") and (model := await _find_ollama(say)):
        return model, "from Ollama"
    if wanted in (None, "llama-cpp") and (model := await _find_llama(say)):
        return model, f"from llama.cpp at {model.base_url}"
    if keyed:  # GOOGLE_API_KEY may be meant for maps, so it takes no code from a local server.
        return await _hosted(keyed[0])
    if wanted == EMBEDDED or (wanted is None and embedded.installed()):
        return _embedded(EMBEDDED_MODEL), "embedded: small, and slow without a GPU"
    if wanted in ("ollama", "llama-cpp"):
        raise SetupError(f"found no {wanted} server with a usable model; start it first")
    return None


async def _hosted(name: str) -> tuple[ModelSettings, str]:
    model = ModelSettings(**from_environment(name))
    place = name
    if variable := first_set(VENDORS[name].url_variables):
        async with _server(model.model_copy(update={"api_key_env": None}), variable) as server:
            place = f"at {server.address}, from {variable}"
    return model, f"{place}, with the key in {model.api_key_env}"


def _embedded(source: str) -> ModelSettings:
    return ModelSettings(name=EMBEDDED, model=source, base_url="", provider=EMBEDDED)


async def _find_ollama(say: Say) -> ModelSettings | None:
    """A loaded model that can call tools, else the newest such."""
    found = _at("ollama", _ollama_address())
    async with _server(found, "OLLAMA_HOST") as server:
        root = server.root_path
        if (tags := await server.look_up(f"{root}/api/tags")) is None:
            return None
        if _is_someone_elses(OLLAMA_PORT, "OLLAMA_HOST", f"127.0.0.1:{OLLAMA_PORT}", say):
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


async def _find_llama(say: Say) -> ModelSettings | None:
    """LLAMA_ARG_PORT is the variable that llama.cpp's own server reads."""
    named = os.environ.get("LLAMA_ARG_PORT", "").strip()
    for port in (named,) if named else LLAMA_PORTS:
        found = _at("llama.cpp", f"http://127.0.0.1:{port}")
        async with _server(found, "LLAMA_ARG_PORT") as server:
            # Anything may listen on such a port, so it has to show that it is llama.cpp.
            if token_count(await server.look_up("/props"), "default_generation_settings", "n_ctx"):
                if _is_someone_elses(port, "LLAMA_ARG_PORT", port, say):
                    continue
                entries = listed(await server.look_up("/v1/models"), "data")
                name = str(entries[0].get("id")) if entries else found.model
                return found.model_copy(update={"model": name})
    return None


def _is_someone_elses(port: str, variable: str, value: str, say: Say) -> bool:
    """Its owner would get the code and give the verdicts. To set `variable` is to choose it."""
    if os.environ.get(variable, "").strip():
        return False
    places = {(address, int(port)) for address in ("127.0.0.1", "0.0.0.0", "::")}
    for place, user in listeners_and_users():
        if place in places and _is_another_person(user):
            say(
                f"not using the model server on port {port}, since another user (uid {user}) "
                f"runs it; if you trust it, set {variable}={value}"
            )
            return True
    return False


def _is_another_person(user: int) -> bool:
    is_own = str(user) in (str(os.geteuid()), os.environ.get("SUDO_UID"))
    if is_own or user < _FIRST_PERSON or user in _SERVICE_USERS:
        return False
    with suppress(KeyError):
        return not pwd.getpwuid(user).pw_shell.endswith(("/nologin", "/false"))
    return True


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
        host = address if re.search(r":\d+$", address) else f"{address}:{OLLAMA_PORT}"
        address = f"http://127.0.0.1{host}" if host.startswith(":") else f"http://{host}"
    return address.replace("//0.0.0.0", "//127.0.0.1")
