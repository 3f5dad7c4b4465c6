"""The providers that cake knows by name, from presets.toml."""

import os
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cake.config.settings import ModelSettings
from cake.errors import SetupError

EMBEDDED = "embedded"

VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*|[a-z_]{1,30}")
"""Any other `api_key_env` is never shown, since it may be a key pasted in the wrong place."""

_DATA = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


class Vendor(NamedTuple):
    small_model: str
    key_variables: list[str]
    url_variables: list[str]


VENDORS: dict[str, Vendor] = {
    name: Vendor(*(table[key] for key in Vendor._fields))
    for name, table in _DATA["presets"].items()
    if "key_variables" in table
}
"""The presets that are hosted, and so need a key."""

PRESETS: dict[str, dict[str, Any]] = {
    name: {"name": name.replace(".", "-")}
    | {key: value for key, value in table.items() if key not in Vendor._fields}
    | ({"api_key_env": VENDORS[name].key_variables[0]} if name in VENDORS else {})
    for name, table in _DATA["presets"].items()
}
"""The fields of a `ModelSettings` for each provider, in the order that a first run tries them."""


def first_set(variables: list[str]) -> str | None:
    return next((name for name in variables if os.environ.get(name, "").strip()), None)


def _address_in(variable: str) -> str:
    return os.environ[variable].strip().rstrip("/")


def from_environment(name: str) -> dict[str, Any]:
    """The preset, at the address and with the key variable that the environment gives it."""
    preset = dict(PRESETS[name])
    if name not in VENDORS:
        return preset
    keys = VENDORS[name].key_variables
    if variable := first_set(VENDORS[name].url_variables):
        address = _address_in(variable)
        if not re.match(r"(?i)https?://[^\s/]", address):
            raise SetupError(f"{variable} must start with http:// or https://; correct or unset it")
        if name == "gemini" and not address.endswith("/openai"):
            address = address.removesuffix("/v1beta") + "/v1beta/openai"
        preset["base_url"] = address
        if "api_type" not in preset:  # Chat Completions has dialects, and the host hides which.
            preset["provider"] = name
        # Beside a token for the gateway, a key is the vendor's own and stays here.
        keys = sorted(keys, key=lambda key: not key.endswith("_TOKEN"))
    return preset | {"api_key_env": first_set(keys) or preset["api_key_env"]}


def is_openai_gateway(model: ModelSettings) -> bool:
    """Whether its address came from a variable, which does not say what API is offered there."""
    variable = first_set(VENDORS["openai"].url_variables)
    address = variable and _address_in(variable)
    is_found = model.name.partition("-")[0] == "openai" and model.api_type == "responses"
    return is_found and model.base_url == address


def small_partner(model: ModelSettings) -> ModelSettings | None:
    """The vendor's small model with reasoning off, at the same address and with the same key."""
    # A gateway's address names no vendor, but the model's name does.
    by_model = (name for name in VENDORS if PRESETS[name]["model"] == model.model)
    vendor = VENDORS.get(vendor_of(model) or next(by_model, ""))
    if vendor is None:
        return None
    route = {"base_url", "api_type", "provider", "provider_headers"}
    route |= {"api_key_env", "api_key_command"}
    return ModelSettings(
        name=f"{model.name}-small",
        model=vendor.small_model,
        reasoning_effort="none",
        **model.model_dump(include=route),
    )


def known_window(model: ModelSettings) -> int | None:
    """Gateways put the maker's name in front, as in `openai/gpt-6-luna`."""
    window: int | None = _DATA["windows"].get(model.model.rpartition("/")[2])
    return window


def least_reasoning(model: ModelSettings) -> str:
    known: dict[str, str] = _DATA["least_reasoning"]
    return next((least for name, least in known.items() if re.search(name, model.model)), "none")


def is_embedded(model: ModelSettings) -> bool:
    return (model.provider or "").strip().lower() == EMBEDDED


def vendor_of(model: ModelSettings) -> str | None:
    """Whose dialect the server speaks: a key of `PRESETS`, or None for the common one."""
    if model.provider is not None:
        named = model.provider.strip().lower()
        named = "llama.cpp" if named in (EMBEDDED, "llama-cpp", "llamacpp") else named
        if named not in PRESETS:
            raise SetupError(
                f"model {model.name!r} names the unknown provider {model.provider!r}; use one of "
                f"{', '.join(PRESETS)}, or leave it out for any other compatible server"
            )
        return named
    try:
        url = urlsplit(model.base_url.strip())
        if url.port == 11434:
            return "ollama"
    except ValueError:
        return None
    return _vendors_by_host().get(url.hostname)


@cache
def _vendors_by_host() -> dict[str | None, str]:
    return {urlsplit(PRESETS[name]["base_url"]).hostname: name for name in VENDORS}
