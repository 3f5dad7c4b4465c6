"""`cake config`: each setting in force, and where it came from."""

import json
import re
from collections.abc import Iterator
from typing import Any

import click

from cake.cli.flags import make_options, sandbox_flags, settings_flags
from cake.cli.terminal import confirmer, say
from cake.config.load import with_flags
from cake.config.options import Options
from cake.config.project import find_project
from cake.config.settings import ModelSettings
from cake.core.trust.check import TrustedConfig, admit
from cake.errors import SetupError
from cake.providers.presets import VARIABLE_NAME
from cake.text import one_line

Row = tuple[str, Any, list[str]]
_MODEL_FLAGS = {
    "max_output_tokens": "--max-tokens",
    "reasoning_effort": "--reasoning-effort",
    "reasoning_max_tokens": "--reasoning-budget",
}


@click.command("config")
@click.argument("key", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
@settings_flags
@sandbox_flags
def config_command(key: str | None, as_json: bool, **flags: Any) -> int:
    """Show each setting in force and where it came from, or only those under KEY."""
    options = make_options(flags)
    admitted = admit(find_project(), options, confirmer())
    for warning in admitted.warnings:
        say(f"cake: warning: {warning}")
    rows = [row for row in _rows(admitted, options) if not key or f".{key}." in f".{row[0]}."]
    if not rows:
        raise SetupError(f"no setting is called {key!r}; `cake config` lists them all")
    if as_json:
        found = {name: {"value": value, "from": sources} for name, value, sources in rows}
        click.echo(json.dumps(found, indent=2))
        return 0
    for name, value, sources in rows:
        unset = '"unlimited"' if name.startswith("limits.") else "(unset)"
        shown = unset if value is None else json.dumps(value, ensure_ascii=False)
        click.echo(one_line(f"{f'{name} = {shown}':56}  # {', '.join(sources)}"))
    return 0


def _rows(admitted: TrustedConfig, options: Options) -> Iterator[Row]:
    settings = admitted.settings
    for key, value in _flat(settings.model_dump()):
        if key != "models":
            yield key, value, admitted.origins.get(key, ["default"])
    for model in settings.models:
        chosen = model.name == (settings.default_model or settings.models[0].name)
        flagged = with_flags(model, options) if chosen else model
        prefix = f"models.{model.name}"
        for key, value in _without_secrets(flagged).items():
            sources = admitted.origins[prefix] if key in vars(model) else ["default"]
            if getattr(flagged, key) != getattr(model, key):
                sources = [_MODEL_FLAGS.get(key, "a reasoning flag")]
            if key != "name" and value not in (None, [], {}):
                yield f"{prefix}.{key}", value, sources


def _flat(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _without_secrets(model: ModelSettings) -> dict[str, Any]:
    """People paste this output into bug reports."""
    fields = model.model_dump()
    fields["provider_headers"] = dict.fromkeys(model.provider_headers, "[hidden]")
    fields["base_url"] = re.sub(r"(?<=//)[^/]*(?=@)|(?<=\?).*", "[hidden]", model.base_url)
    if model.api_key_env and not VARIABLE_NAME.fullmatch(model.api_key_env):
        fields["api_key_env"] = "[hidden]"
    return fields
