"""`cake config` and `cake models`: the settings in force, and the models that they name."""

import asyncio
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import click

from cake.cli.flags import json_flag, make_options, sandbox_flags, settings_flags
from cake.cli.terminal import confirmer, say
from cake.config.load import with_flags
from cake.config.options import Options
from cake.config.project import find_project
from cake.config.settings import ModelSettings, Settings
from cake.core.trust.config import TrustedConfig, load_trusted
from cake.errors import SetupError
from cake.presentation.trust import trust_asker
from cake.providers.choose import agent_candidates, check_default_model, find_model
from cake.providers.presets import VARIABLE_NAME, known_window
from cake.text import columns, one_line

Setting = tuple[str, Any, list[str]]
_MODEL_FLAGS = {
    "max_output_tokens": "--max-tokens",
    "reasoning_effort": "--reasoning-effort",
    "reasoning_max_tokens": "--reasoning-budget",
}


@click.command("config")
@click.argument("key", required=False)
@json_flag("Print a JSON object.")
@settings_flags
@sandbox_flags
def config_command(key: str | None, as_json: bool, **flags: Any) -> None:
    """Show each setting in force and where it came from, or only those under KEY."""
    options = make_options(flags)
    config = load_trusted(find_project(), options, trust_asker(confirmer()))
    for warning in config.warnings:
        say(f"cake: warning: {warning}")
    try:
        check_default_model(config.settings)
    except SetupError as error:  # The listing below shows where the name was set.
        say(f"cake: warning: default_model: {error}")
    rows = [
        row for row in _settings_in_force(config, options) if not key or f".{key}." in f".{row[0]}."
    ]
    if not rows:
        raise SetupError(f"no setting is called {key!r}; `cake config` lists them all")
    if as_json:
        found = {name: {"value": value, "from": sources} for name, value, sources in rows}
        click.echo(json.dumps(found, indent=2))
        return
    for name, value, sources in rows:
        unset = '"unlimited"' if name.startswith("limits.") else "(unset)"
        shown = unset if value is None else json.dumps(value, ensure_ascii=False)
        click.echo(one_line(f"{f'{name} = {shown}':56}  # {', '.join(sources)}"))


def _settings_in_force(config: TrustedConfig, options: Options) -> Iterator[Setting]:
    settings, origins = config.settings, config.origins.items()
    for key, value in _flat(settings.model_dump(mode="json")):
        if key != "models":
            # A table such as `kubernetes.limits` is set as a whole.
            found = (each for name, each in origins if f"{key}.".startswith(f"{name}."))
            yield key, value, next(found, ["default"])
    agent = settings.default_model or next((each.name for each in agent_candidates(settings)), None)
    for model in settings.models:
        flagged = with_flags(model, options) if model.name == agent else model
        prefix = f"models.{model.name}"
        for key, value in _without_secrets(flagged).items():
            sources = config.origins[prefix] if key in model.model_fields_set else ["default"]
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
    fields = model.model_dump(mode="json")
    fields["provider_headers"] = dict.fromkeys(model.provider_headers, "[hidden]")
    fields["base_url"] = re.sub(r"(?<=//)[^/]*(?=@)|(?<=\?).*", "[hidden]", model.base_url)
    if model.api_key_env and not VARIABLE_NAME.fullmatch(model.api_key_env):
        fields["api_key_env"] = "[hidden]"
    if model.api_key_command:
        fields["api_key_command"] = "[hidden]"
    return fields


@click.command("models")
@json_flag("Print a JSON array.")
@settings_flags
def models_command(as_json: bool, **flags: Any) -> None:
    """List the configured models, or the one that a first run would use."""
    settings = load_trusted(find_project(), make_options(flags), trust_asker(confirmer())).settings
    models, agent = list(settings.models), None
    try:
        agent = asyncio.run(find_model(settings, lambda text: say(f"cake: {text}")))
        models += [] if agent in models else [agent]
    except SetupError:
        if settings.default_model is not None or len(models) < 2:
            raise
    records = [_describe_model(model, agent.name if agent else None, settings) for model in models]
    if as_json:
        click.echo(json.dumps(records, indent=2))
        return
    rows = [("NAME", "USED AS", "MODEL", "API", "SERVER", "KEY"), *map(_model_row, records)]
    click.echo("\n".join(columns(rows, 2)))


def _describe_model(model: ModelSettings, agent: str | None, settings: Settings) -> dict[str, Any]:
    roles = {
        "agent": agent,
        "judge": settings.judge.enabled and (settings.judge.model or agent),
        "screen": settings.judge.enabled and settings.judge.fast_model,
        "compact": settings.compact.enabled and settings.compact.model,
        "subagents": settings.agent.subagent_model,
    }
    variable = model.api_key_env
    key_set = bool(os.environ.get(variable, "").strip()) if variable else None
    if variable and not key_set and not VARIABLE_NAME.fullmatch(variable):
        variable = "[redacted]"
    return {
        "name": model.name,
        "roles": [role for role, name in roles.items() if name == model.name],
        "model": model.model,
        "api_type": model.api_type,
        # A URL can hold a password or a key.
        "base_url": re.sub(r"(?<=//)[^/]*@|\?.*", "", model.base_url) or None,
        "api_key_env": variable,
        "key_set": key_set,
        "key_from_command": bool(model.api_key_command),
        "context_window": model.context_window or known_window(model),
    }


def _model_row(record: dict[str, Any]) -> tuple[str, ...]:
    state = "set" if record["key_set"] else "not set"
    key = f"{record['api_key_env']} ({state})" if record["api_key_env"] else "none needed"
    key = "from a command" if record["key_from_command"] else key
    server = record["base_url"] or "embedded"
    cells = (record["name"], ", ".join(record["roles"]), record["model"], record["api_type"])
    return tuple(one_line(cell) for cell in (*cells, server, key))
