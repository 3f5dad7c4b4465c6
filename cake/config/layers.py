"""Turns one settings.toml into checked values under dotted keys, such as `sandbox.mode`."""

import json
import os
import re
import tomllib
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from cake.config.settings import CredentialSettings, Limits, ModelSettings, Section, Settings
from cake.errors import SetupError

Values = dict[str, Any]
AnySection = TypeVar("AnySection", bound=Section)

_EXACT_TEXTS = ("allowlist", "stop")
_BARE_TYPES = ("int_type", "float_type", "bool_type")
_PASTED = {
    "```": "a code fence; remove it",
    "\N{NO-BREAK SPACE}": "a no-break space; type a plain one",
    "\N{LEFT DOUBLE QUOTATION MARK}": "curly quotes; type straight ones",
}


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


def parse_settings(
    text: str, path: Path, base: Path, *, from_project: bool = False, strict: bool = False
) -> SettingsFile:
    """With `strict`, an unknown key is an error instead of a warning."""
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {error}{_pasted_in(text)}") from error
    reader = _Reader(path, from_project, strict)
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


def _pasted_in(text: str) -> str:
    """What copying from a page leaves behind, which TOML's own message does not name."""
    for number, line in enumerate(text.split("\n"), 1):
        for mark, advice in _PASTED.items():
            if mark in line.partition("#")[0]:
                return f". Line {number} has {advice}"
    return ""


def _stripped(value: object) -> object:
    if isinstance(value, list):
        return [each.strip() if isinstance(each, str) else each for each in value]
    return value.strip() if isinstance(value, str) else value


def _is_quoted(value: object) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[\d.]+|true|false", value))


class _Reader:
    def __init__(self, path: Path, from_project: bool, strict: bool) -> None:
        self.path = path
        self.from_project = from_project
        self.strict = strict
        self.warnings: list[str] = []

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.path}: {problem}")

    def table(self, value: object, header: str) -> Values:
        if not isinstance(value, dict):
            raise self.error(f"{header} must be a table, written [{header}]")
        return value

    def section(self, kind: type[Section], table: Values, header: str) -> Values:
        inner = kind.subsections()
        own = {key: value for key, value in table.items() if key not in inner}
        lent = self._credentials(own.pop("credentials", None)) if kind is Settings else {}
        checked = self._checked(kind, own, f"[{header}]" if header else "the top level")
        values = {key: value for key, value in checked if key in checked.model_fields_set}
        for key in filter(inner.__contains__, table):
            inner_header = f"{header}.{key}".lstrip(".")
            found = self.section(inner[key], self.table(table[key], inner_header), inner_header)
            values |= {f"{key}.{name}": value for name, value in found.items()}
        return values | lent

    def models(self, entries: object) -> Values:
        models: Values = {}
        for number, entry in enumerate(self._entries(entries, "model"), 1):
            place = f"[[models]] entry {entry.get('name', number)!r}"
            model = self._checked(ModelSettings, entry, place)
            embedded = (model.provider or "").lower() == "embedded"
            if not embedded and not re.match(r"(?i)https?://[^\s/]", model.base_url):
                raise self.error(f"{place} needs a base_url that starts with http:// or https://")
            # The value is left out of the message, since it is often the key itself.
            if model.api_key_env is not None and not model.api_key_env.isidentifier():
                raise self.error(
                    f"api_key_env in {place} takes the name of a variable, such as "
                    "OPENAI_API_KEY; leave it out for a server that needs no key"
                )
            if model.api_key_env and model.api_key_command:
                raise self.error(f"{place} has both api_key_env and api_key_command; keep one")
            prices = {key for key in model.model_fields_set if key.startswith("price_")}
            if prices and not prices >= {"price_input", "price_output"}:
                raise self.error(f"{place} needs both price_input and price_output")
            if f"models.{model.name}" in models:
                raise self.error(f"{place} is defined twice; rename or remove one")
            models[f"models.{model.name}"] = model
        return models

    def _credentials(self, entries: object) -> Values:
        if entries is None:
            return {}
        # Even a trusted project must not choose where the user's tokens go.
        if self.from_project:
            self.warnings.append(
                f"{self.path}: [[credentials]] counts only in your own settings; ignored"
            )
            return {}
        checked = (
            self._checked(CredentialSettings, entry, f"[[credentials]] entry {number}")
            for number, entry in enumerate(self._entries(entries, "credential"), 1)
        )
        return {"credentials": tuple(checked)}

    def _entries(self, entries: object, kind: str) -> list[Values]:
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self.error(f"each {kind} needs its own [[{kind}s]] header, with double brackets")
        return entries

    def _checked(self, kind: type[AnySection], table: Values, place: str) -> AnySection:
        # No file may switch the sandbox off.
        fields = kind.model_fields.keys() - {"access", "attempt"}
        known = {}
        for key, value in table.items():
            if key not in fields:
                self._unknown(key, place, fields)
            elif "\\u0000" in json.dumps(value, default=str).replace("\\\\", ""):
                raise self.error(f"{key} in {place} holds a NUL character; remove it")
            else:
                known[key] = value if key in _EXACT_TEXTS else _stripped(value)
        try:
            # Through JSON, so that a TOML date cannot reach a request.
            return kind.model_validate(json.loads(json.dumps(known, default=str)))
        except ValidationError as error:
            first = error.errors()[0]
        name, problem = first["loc"][0], re.sub(r"^(Input|Value error,) ", "", first["msg"])
        if first["type"] == "missing":
            raise self.error(f"{place} needs the key {name!r}")
        if first["type"] == "tuple_type":
            problem = "should be a valid array"
        elif first["type"] == "path_type":
            problem = "should be a valid string"
        elif first["type"] == "string_pattern_mismatch":
            problem = "should be a name of small letters, digits and dashes"
        elif first["type"] in _BARE_TYPES and _is_quoted(first["input"]):
            problem += ", without quotes"
        elif name == "max_cost":
            problem = 'should be a number of US dollars above 0, or "unlimited"'
        elif kind is Limits and name != "check_timeout_secs":
            problem = 'should be a whole number above 0, or "unlimited"'
        raise self.error(f"{name} in {place}: {problem}")

    def _unknown(self, key: str, place: str, known: Iterable[str]) -> None:
        hint = "".join(f" (did you mean {near!r}?)" for near in get_close_matches(key, known, 1))
        if place != "the top level" and key in ("default_model", "directories", "system_prompt"):
            hint = " (move it above the first [header])"
        elif key == "judge":
            hint = " (did you mean [tools.bash.judge]?)"
        problem = f"unknown key {key!r} in {place}"
        if self.strict:
            raise self.error(problem + hint)
        self.warnings.append(f"{self.path}: {problem}; ignored{hint}")
