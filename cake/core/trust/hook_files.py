"""Reads hooks.json files and `hooks/<Event>/` folders."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cake.config.paths import config_dir
from cake.core.trust.files import TrustedFiles
from cake.core.trust.sources import (
    MAX_COMMAND_LENGTH,
    Source,
    candidates,
    json_sources,
    may_be_program,
)
from cake.errors import SetupError

MATCHED_EVENTS = (
    "SessionStart",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "PermissionRequest",
)
EVENTS = (*MATCHED_EVENTS, "UserPromptSubmit", "Stop", "ErrorOccurred", "SessionEnd")
_MEANT_AS_EVENT = re.compile(r"(?i)(pre|post).?tool|session|user.?prompt|stop|error|permission")
DEFAULT_TIMEOUT, MAX_TIMEOUT = 60, 600
MAX_HOOKS = 200
_MATCHABLE = "Bash Read Edit Write Grep Glob Fetch Agent Remember startup resume fork"
_SPELLINGS = {name.lower(): name for name in _MATCHABLE.split()}
_HOOK_KEYS = ("type", "command", "timeout", "fail_closed", "status_message", "sandboxed")


class Hook(NamedTuple):
    event: str
    command_line: str
    source: Path
    from_project: bool
    cwd: Path
    fail_closed: bool
    matcher: tuple[str, ...] = ()
    """Empty matches everything."""
    timeout: float = DEFAULT_TIMEOUT
    sandboxed: bool = False
    status_message: str | None = None


def find_hooks(covered: TrustedFiles, warnings: list[str]) -> list[Hook]:
    """In load order: the user's before the project's, and files before folders."""
    project = covered.project
    # A project's hooks name their scripts from the folder that holds `.cake/`.
    cwd = project.cake_dir.parent
    hooks = [
        hook
        for source in json_sources(covered, "hooks.json", "hooks.local.json")
        for hook in _Parser(source, cwd, warnings).hooks()
    ]
    own = sorted(config_dir().absolute().glob("hooks/*/"))
    dropped = [(path, False, os.access(path, os.X_OK)) for each in own for path in candidates(each)]
    for name, entry in sorted(covered.cake_files.items()):
        path = project.cake_dir / name
        if name == f"hooks/{path.parent.name}/{path.name}" and may_be_program(path.name):
            dropped.append((path, True, entry.kind == "executable"))
    for path, from_project, executable in dropped:
        event, command = path.parent.name, shlex.quote(os.fspath(path))
        if event in EVENTS and executable:
            hooks.append(Hook(event, command, path, from_project, cwd, event == "PreToolUse"))
        elif event in EVENTS:
            warnings.append(f"{path} is not executable, so it is no hook; run chmod +x on it")
        elif executable and _MEANT_AS_EVENT.match(event):
            warnings.append(f"{path} never runs, since the events are {', '.join(EVENTS)}")
    if len(hooks) > MAX_HOOKS:
        raise SetupError(f"there are {len(hooks):,} hooks; the limit is {MAX_HOOKS}")
    return sorted(hooks, key=lambda hook: hook.from_project)


class _Parser:
    def __init__(self, source: Source, cwd: Path, warnings: list[str]) -> None:
        self.source, self.cwd, self.warnings = source, cwd, warnings

    def hooks(self) -> Iterator[Hook]:
        document = self._object(self.source.document, "the file", ("$schema", "version", "hooks"))
        if (version := document.get("version")) != 1 or version is True:
            raise self._error('this cake reads only files that declare "version": 1')
        events = document.get("hooks", {})
        self._expect(isinstance(events, dict), '"hooks"', "an object with a key for each event")
        for event, groups in events.items():
            if event not in EVENTS:
                raise self._error(f"unknown event {event!r}; the events are {', '.join(EVENTS)}")
            self._expect(isinstance(groups, list), event, "a list")
            for number, each in enumerate(groups, 1):
                place = f"{event} entry {number}"
                group = self._object(each, place, ("matcher", "hooks"))
                self._expect(isinstance(group.get("hooks"), list), f'"hooks" in {place}', "a list")
                matcher = self._matcher(group.get("matcher"), event, place)
                yield from (self._hook(hook, event, matcher, place) for hook in group["hooks"])

    def _matcher(self, matcher: object, event: str, place: str) -> tuple[str, ...]:
        if matcher in (None, "", "*"):
            return ()
        if event not in MATCHED_EVENTS:
            raise self._error(f'{event} takes no "matcher"; remove it')
        self._expect(isinstance(matcher, str), f'"matcher" in {place}', "a string")
        names = tuple(filter(None, map(str.strip, str(matcher).split("|"))))
        if "*" in names:
            return ()
        for name in names:
            spelling = _SPELLINGS.get(name.lower(), name)
            if spelling != name or not re.fullmatch(r"[A-Za-z0-9_-]+", name):
                advice = (
                    "give exact names separated by |" if spelling == name else f"write {spelling}"
                )
                self.warnings.append(
                    f"{self.source.path}: the matcher {name!r} in {place} never matches; {advice}"
                )
        return names

    def _hook(self, value: object, event: str, matcher: tuple[str, ...], place: str) -> Hook:
        given = self._object(value, f"a hook of {place}", _HOOK_KEYS)
        fields = {key: each for key, each in given.items() if each is not None}
        command, timeout = fields.get("command"), fields.get("timeout", DEFAULT_TIMEOUT)
        fail_closed = fields.get("fail_closed", event == "PreToolUse")
        sandboxed, status = fields.get("sandboxed", False), fields.get("status_message")
        is_command = isinstance(command, str) and 0 < len(command.strip()) <= MAX_COMMAND_LENGTH
        for key, sound, expected in (
            ("type", fields.get("type") == "command", '"command"'),
            ("command", is_command, f"a string of 1 to {MAX_COMMAND_LENGTH:,} characters"),
            ("timeout", type(timeout) in (int, float), "a number of seconds"),
            ("fail_closed", isinstance(fail_closed, bool), "true or false"),
            ("sandboxed", isinstance(sandboxed, bool), "true or false"),
            ("status_message", isinstance(status, str | None), "a string"),
        ):
            self._expect(sound, f'"{key}" in {place}', expected)
        path, from_project, _ = self.source
        timeout = max(1, min(timeout, MAX_TIMEOUT))
        return Hook(
            event,
            str(command),
            path,
            from_project,
            self.cwd,
            fail_closed,
            matcher,
            timeout,
            sandboxed,
            status,
        )

    def _object(self, value: object, place: str, known: tuple[str, ...]) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self._error(f"{place} must be an object")
        self.warnings += [
            f"{self.source.path}: unknown key {key!r} in {place}; ignored"
            for key in value
            if key not in known
        ]
        return value

    def _expect(self, sound: bool, place: str, expected: str) -> None:
        if not sound:
            raise self._error(f"{place} must be {expected}")

    def _error(self, problem: str) -> SetupError:
        return SetupError(f"{self.source.path}: {problem}")
