"""Turns one settings.toml into checked values under dotted keys, such as `sandbox.mode`."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import ValidationError

from cake.config.section import Section
from cake.config.settings import ModelSettings, Settings
from cake.errors import SetupError

Values = dict[str, Any]
_EXACT_TEXTS = ("allowlist", "stop")


class SettingsLayer(NamedTuple):
    source: str
    """The file, flag or variable that the values came from."""
    base: Path
    """Where its relative paths start."""
    values: Values


class SettingsFile(NamedTuple):
    top: SettingsLayer
    profiles: dict[str, SettingsLayer]
    warnings: list[str]

    @property
    def layers(self) -> list[SettingsLayer]:
        return [self.top, *self.profiles.values()]


def absolute(path: Path | str, base: Path) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(path)))


def parse_settings(text: str, path: Path, base: Path) -> SettingsFile:
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from error
    reader = _Reader(path)
    models = reader.models(table.pop("models", []))
    profiles = {}
    for name, profile in reader.table(table.pop("profiles", {}), "profiles").items():
        header = f"profiles.{name}"
        if "models" in reader.table(profile, header):
            raise reader.error(f"[{header}] cannot define models; move them to [[models]]")
        values = reader.section(Settings, profile, header)
        profiles[name] = SettingsLayer(f"{path} [{header}]", base, values)
    top = SettingsLayer(str(path), base, models | reader.section(Settings, table, ""))
    return SettingsFile(top, profiles, reader.warnings)


def _stripped(value: object) -> object:
    if isinstance(value, list):
        return [each.strip() if isinstance(each, str) else each for each in value]
    return value.strip() if isinstance(value, str) else value


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.path}: {problem}")

    def table(self, value: object, header: str) -> Values:
        if not isinstance(value, dict):
            raise self.error(f"{header} must be a table, written [{header}]")
        return value

    def section(self, kind: type[Section], table: Values, header: str) -> Values:
        values: Values = {}
        place = f"[{header}]" if header else "the top level"
        # No file may switch the sandbox off.
        fields = kind.model_fields.keys() - {"access"}
        for key, value in table.items():
            if key not in fields:
                self._unknown(key, place, fields)
            elif inner_kind := kind.subsection(key):
                inner_header = f"{header}.{key}".lstrip(".")
                inner = self.section(inner_kind, self.table(value, inner_header), inner_header)
                values |= {f"{key}.{name}": found for name, found in inner.items()}
            else:
                values[key] = self._checked(kind, key, value, place)
        return values

    def models(self, entries: object) -> Values:
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self.error("each model needs its own [[models]] header, with double brackets")
        models: Values = {}
        fields = ModelSettings.model_fields
        for number, entry in enumerate(entries, 1):
            place = f"[[models]] entry {entry.get('name', number)!r}"
            values: Values = {}
            for key, value in entry.items():
                if key in fields:
                    values[key] = self._checked(ModelSettings, key, value, place)
                else:
                    self._unknown(key, place, fields)
            for key in ("name", "model"):
                if key not in values:
                    raise self.error(f"{place} needs the key {key!r}")
            embedded = values.get("provider", "").lower() == "embedded"
            if not embedded and not re.match(r"(?i)https?://[^\s/]", values.get("base_url", "")):
                raise self.error(f"{place} needs a base_url that starts with http:// or https://")
            # The value is left out of the message, since it is often the key itself.
            if not values.get("api_key_env", "unset").isidentifier():
                raise self.error(
                    f"api_key_env in {place} takes the name of a variable, such as "
                    "OPENAI_API_KEY; leave it out for a server that needs no key"
                )
            if f"models.{values['name']}" in models:
                raise self.error(f"{place} is defined twice; rename or remove one")
            models[f"models.{values['name']}"] = ModelSettings.model_construct(**values)
        return models

    def _checked(self, kind: type[Section], key: str, value: object, place: str) -> Any:
        # Through JSON, so that a TOML date cannot reach a request.
        encoded = json.dumps(value if key in _EXACT_TEXTS else _stripped(value), default=str)
        if "\\u0000" in encoded.replace("\\\\", ""):
            raise self.error(f"{key} in {place} holds a NUL character; remove it")
        try:
            return kind.validator(key).validate_json(encoded)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            if place.endswith("limits]"):
                problem = 'should be a whole number above 0, or "unlimited"'
            raise self.error(f"{key} in {place}: {problem}") from None

    def _unknown(self, key: str, place: str, known: Iterable[str]) -> None:
        from difflib import get_close_matches

        hint = "".join(f" (did you mean {near!r}?)" for near in get_close_matches(key, known, 1))
        if place != "the top level" and key in ("default_model", "directories", "system_prompt"):
            hint = " (move it above the first [header])"
        elif key == "judge":
            hint = " (did you mean [tools.bash.judge]?)"
        self.warnings.append(f"{self.path}: unknown key {key!r} in {place}; ignored{hint}")
