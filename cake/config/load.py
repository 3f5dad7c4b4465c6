"""Merges settings files, a profile, the environment and flags into the settings in force."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cake.config.layers import (
    AnySection,
    SettingsFile,
    SettingsLayer,
    Values,
    absolute,
    parse_settings,
)
from cake.config.options import AttemptOptions, Options
from cake.config.paths import config_dir, trace
from cake.config.project import Project
from cake.config.settings import ModelSettings, Settings
from cake.errors import SetupError
from cake.text import read_typed

FILE_KEYS = ("system_prompt", "tools.bash.judge.rubric_file")
_WRITE_GRANTS = ("directories", "sandbox.writable")
_GRANTS = (*_WRITE_GRANTS, "sandbox.read_only", "sandbox.sockets")
_UNIONS = (
    *_GRANTS,
    "credentials",
    "sandbox.env",
    "git.push",
    "sandbox.hide",
    "sandbox.allow_hosts",
    "sandbox.deny_hosts",
    "tools.bash.judge.allowlist",
    "tools.exclude",
    "tools.exclude_categories",
)
_OFF = ("off", "0", "false", "no")
_ON = ("on", "1", "true", "yes")


class Loaded(NamedTuple):
    settings: Settings
    origins: dict[str, list[str]]
    """The sources behind each dotted key that is not at its default."""
    warnings: list[str]


def global_settings(project: Project) -> list[SettingsFile]:
    """The user's own settings file, if there is one."""
    path = config_dir() / "settings.toml"
    return [parse_settings(read_typed(path), path, project.cwd)] if os.path.lexists(path) else []


def resolve(files: Sequence[SettingsFile], project: Project, options: Options) -> Loaded:
    """Later files win."""
    warnings = [warning for file in files for warning in file.warnings]
    layers = [
        *(file.top for file in files),
        *_profile(files, options.profile),
        *_environment(project, warnings),
    ]
    layers += _overrides(project, options, layers)
    layers += _flags(project, options)
    writable = [project.root] + [
        trace(absolute(path, layer.base)).end
        for layer in layers
        for key in _WRITE_GRANTS
        for path in layer.values.get(key, ())
    ]
    merged: Values = {}
    origins: dict[str, list[str]] = {}
    for layer in layers:
        # Rules from two policies could combine into one that neither author meant.
        if any(key.startswith("url_policy.") for key in layer.values):
            for key in [key for key in merged if key.startswith("url_policy.")]:
                del merged[key], origins[key]
        for key, value in layer.values.items():
            if key in _GRANTS:
                value = tuple(_grants(layer, key, project, writable, warnings))
            elif key in FILE_KEYS:
                value = absolute(value, layer.base)
            elif key == "skills.path":
                roots = filter(None, value.split(os.pathsep))
                value = os.pathsep.join(str(absolute(root, layer.base)) for root in roots)
            if key in _UNIONS:
                merged[key] = tuple(dict.fromkeys((*merged.get(key, ()), *value)))
                origins.setdefault(key, []).append(layer.source)
            else:
                merged[key], origins[key] = value, [layer.source]
    merged["models"] = tuple(model for key, model in merged.items() if key.startswith("models."))
    settings = _build(Settings, merged, "")
    _check_models(settings, origins)
    return Loaded(settings, origins, warnings)


def hide_patterns(project: Project, options: Options) -> list[str]:
    """Those of every file, profile and `--set`. They need no trust, since they only hide more."""
    files = global_settings(project)
    for folder in {project.cake_dir, project.root / ".cake"}:
        if (path := folder / "settings.toml").is_file():
            files.append(parse_settings(read_typed(path), path, folder.parent, from_project=True))
    layers = [layer for file in files for layer in file.layers]
    layers += _overrides(project, options, layers)
    return [pattern for layer in layers for pattern in layer.values.get("sandbox.hide", ())]


def with_flags(model: ModelSettings, options: Options) -> ModelSettings:
    """The agent's model under `--max-tokens` and the reasoning flags."""
    update: dict[str, Any] = {}
    if options.max_tokens is not None:
        update["max_output_tokens"] = options.max_tokens
    # Providers take an effort or a budget, so either flag sets aside all that the file said.
    if options.reasoning_effort is not None or options.reasoning_budget is not None:
        update["reasoning_effort"] = options.reasoning_effort
        update["reasoning_max_tokens"] = options.reasoning_budget
        update["reasoning_enabled"] = None
    return model.model_copy(update=update)


def _profile(files: Sequence[SettingsFile], name: str | None) -> list[SettingsLayer]:
    if name is None:
        return []
    layers = [file.profiles[name] for file in files if name in file.profiles]
    if not layers:
        known = ", ".join(sorted({each for file in files for each in file.profiles}))
        choices = f"the [profiles] names are: {known}" if known else "there are no [profiles]"
        raise SetupError(f"unknown profile {name!r}; {choices}")
    return layers


def _environment(project: Project, warnings: list[str]) -> Iterator[SettingsLayer]:
    for name, key, on, off in (
        ("CAKE_JUDGE", "tools.bash.judge.enabled", True, False),
        ("CAKE_SANDBOX", "access", "workspace-write", "danger-full-access"),
    ):
        value = os.environ.get(name, "").strip().lower()
        if value in _ON + _OFF:
            yield SettingsLayer(name, project.cwd, {key: on if value in _ON else off})
        elif value:
            warnings.append(f"{name}={value} is ignored; it takes 'on' or 'off'")


def _overrides(
    project: Project, options: Options, below: Sequence[SettingsLayer]
) -> list[SettingsLayer]:
    if not options.overrides:
        return []
    from cake.config.overrides import override_layer  # Most runs never need a TOML writer.

    return [override_layer(options.overrides, below, project.cwd)]


def _flags(project: Project, options: Options) -> Iterator[SettingsLayer]:
    # Made absolute, so that a link which no command can write is followed, as in `../sibling`.
    added = tuple(absolute(path, project.cwd) for path in options.add_dir)
    for path, full in zip(options.add_dir, added, strict=True):
        if not os.path.exists(full):
            raise SetupError(f"--add-dir {path} does not exist")
    for flag, key, value in (
        ("--model", "default_model", options.model),
        ("--sandbox", "access", options.sandbox),
        ("--sandbox-mode", "sandbox.mode", options.sandbox_mode),
        ("--sandbox-backend", "sandbox.backend", options.sandbox_backend),
        ("--sandbox-network", "sandbox.network", options.sandbox_network),
        ("--sandbox-image", "sandbox.image", options.sandbox_image),
        ("--sandbox-memory", "sandbox.memory", options.sandbox_memory),
        ("--sandbox-cpus", "sandbox.cpus", options.sandbox_cpus),
        ("--sandbox-strict", "sandbox.strict", options.sandbox_strict or None),
        ("--attempts", "attempt", isinstance(options, AttemptOptions) or None),
        ("--max-cost", "limits.max_cost", options.max_cost),
        ("--add-dir", "sandbox.read_only", added or None),
        ("--no-skills", "skills.disabled", options.no_skills or None),
    ):
        if value is not None:
            yield SettingsLayer(flag, project.cwd, {key: value})
    if options.skills is not None and not options.no_skills:
        only = tuple(filter(None, map(str.strip, options.skills.split(","))))
        yield SettingsLayer(
            "--skills", project.cwd, {"skills.only": only, "skills.disabled": not only}
        )


def _grants(
    layer: SettingsLayer, key: str, project: Project, writable: Sequence[Path], warnings: list[str]
) -> Iterator[Path]:
    for written in layer.values[key]:
        # An agent's socket moves with each login, so it is named as "$SSH_AUTH_SOCK".
        named = os.path.expandvars(written) if key == "sandbox.sockets" else written
        path = absolute(named, layer.base)
        end, links = trace(path)
        relative = not os.path.isabs(os.path.expanduser(named))
        # A repository or the model could aim such a link at ~/.ssh.
        suspect = [link for link in links if relative or any(map(link.is_relative_to, writable))]
        if not os.path.exists(end):
            logging.getLogger(__name__).info("%s: %s entry %s is missing", layer.source, key, path)
        elif not suspect:
            yield path
        elif end.is_relative_to(project.root):
            yield end
        else:
            warnings.append(
                f"{layer.source}: {key} entry '{written}' is not granted, since the link "
                f"{suspect[0]} leads it to {end}; if you mean that place, name it in full"
            )


def _build(kind: type[AnySection], merged: Values, prefix: str) -> AnySection:
    """Files were checked as they were read, and flags are checked where they take effect."""
    values = {key: merged[prefix + key] for key in kind.model_fields if prefix + key in merged}
    for key, inner in kind.subsections().items():
        values[key] = _build(inner, merged, f"{prefix}{key}.")
    return kind.model_construct(**values)


def _check_models(settings: Settings, origins: dict[str, list[str]]) -> None:
    if settings.agent.subagent_model is not None:
        try:
            settings.model_named(settings.agent.subagent_model)
        except SetupError as error:
            source = origins["agent.subagent_model"][0]
            raise SetupError(f"{source}: [agent] subagent_model is an {error}") from None
    for table, user, key in (
        ("tools.bash.judge", settings.judge, "model"),
        ("tools.bash.judge", settings.judge, "fast_model"),
        ("compact", settings.compact, "model"),
    ):
        if user.enabled and (name := getattr(user, key)) is not None:
            try:
                settings.model_named(name)
            except SetupError as error:
                source = origins[f"{table}.{key}"][0]
                raise SetupError(f"{source}: [{table}] has an {error}") from None
