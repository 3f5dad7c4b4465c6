"""`cake models`: lists the models that cake can use."""

import asyncio
import json
import os
import re
from typing import Any

import click

from cake.cli.flags import make_options, settings_flags
from cake.cli.terminal import confirmer, say
from cake.config.project import find_project
from cake.config.settings import ModelSettings, Settings
from cake.core.trust.check import admit
from cake.providers.choose import find_model
from cake.providers.presets import VARIABLE_NAME
from cake.text import one_line


@click.command("models")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
@settings_flags
def models_command(as_json: bool, **flags: Any) -> int:
    """List the configured models, or the one that a first run would use."""
    settings = admit(find_project(), make_options(flags), confirmer()).settings
    models, agent = list(settings.models), None
    if settings.default_model is not None or len(models) < 2:
        agent = asyncio.run(find_model(settings, lambda text: say(f"cake: {text}")))
        models += [] if agent in models else [agent]
    records = [_describe(model, agent.name if agent else None, settings) for model in models]
    if as_json:
        click.echo(json.dumps(records, indent=2))
        return 0
    rows = [("NAME", "USED AS", "MODEL", "API", "SERVER", "KEY"), *map(_row, records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    return 0


def _describe(model: ModelSettings, agent: str | None, settings: Settings) -> dict[str, Any]:
    roles = {
        "agent": agent,
        "judge": settings.judge.enabled and (settings.judge.model or agent),
        "compact": settings.compact.enabled and settings.compact.model,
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
        "context_window": model.context_window,
    }


def _row(record: dict[str, Any]) -> tuple[str, ...]:
    state = "set" if record["key_set"] else "not set"
    key = f"{record['api_key_env']} ({state})" if record["api_key_env"] else "none needed"
    server = record["base_url"] or "embedded"
    cells = (record["name"], ", ".join(record["roles"]), record["model"], record["api_type"])
    return tuple(one_line(cell) for cell in (*cells, server, key))
