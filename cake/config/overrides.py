"""`--set KEY=VALUE`: one more settings file, given on the command line."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from cake.config.layers import SettingsLayer, Values, parse_settings
from cake.errors import SetupError

_FLAG = "--set"


def override_layer(
    assignments: Sequence[str], below: Sequence[SettingsLayer], base: Path
) -> SettingsLayer:
    """`below` has the models whose keys `models.NAME.KEY` changes."""
    table: Values = {}
    for assignment in assignments:
        _merge(table, _parse(assignment))
    if "profiles" in table:
        raise SetupError(f"{_FLAG} cannot define a profile; set the key itself")
    if isinstance(changed := table.get("models"), dict):
        table["models"] = [_model(name, fields, below) for name, fields in changed.items()]
    # A file may be meant for another version of cake, but a flag that does nothing is a slip.
    return parse_settings(tomli_w.dumps(table), Path(_FLAG), base, strict=True).top


def _parse(assignment: str) -> Values:
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if equals and key and key.isprintable():
        # The shell has taken the quotes off a string, so what is not TOML is text.
        as_text = tomli_w.dumps({"text": value}).removeprefix("text")
        as_toml = [] if "\n" in value else [f"{key} = {value}"]
        for line in (*as_toml, f"{key}{as_text}"):
            try:
                line.encode()
                return tomllib.loads(line)
            except (ValueError, RecursionError):
                continue
    raise SetupError(f"{_FLAG} takes KEY=VALUE in UTF-8, as in {_FLAG} limits.max_turns=20")


def _merge(table: Values, more: Values) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge(table[key], value)
        elif isinstance(value, list) and isinstance(table.get(key), list):
            table[key] += value
        else:
            table[key] = value


def _model(name: str, fields: Any, below: Sequence[SettingsLayer]) -> Values:
    if not isinstance(fields, dict):
        raise SetupError(f"{_FLAG} names a model's key as models.NAME.KEY")
    entry: Values = {"name": name}
    for layer in below:
        if model := layer.values.get(f"models.{name}"):
            entry = model.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    _merge(entry, fields)
    return entry
