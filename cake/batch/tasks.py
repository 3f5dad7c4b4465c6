"""Reads a tasks file, and names every fault in it before anything starts."""

import hashlib
import json
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict

from cake.core.sandbox.network.remotes.urls import without_login
from cake.errors import SetupError, explained
from cake.text import one_line, plural

MAX_FILE_BYTES = 64 << 20
MAX_FAULTS = 200
SCHEMES = ("https", "http", "ssh", "git", "file")

_ID = re.compile(r"\w[\w.+@-]*")
_MAX_ID_BYTES = 200
_URL = re.compile(r"[^/]+:")
"""As for git, a colon before the first slash."""
_BETWEEN_TASKS = re.compile(r"[\s,\[\]\ufeff]*")
_BROKEN_TASK = re.compile(r"\{[ \t]*(?:\n(?![ \t]*\{).*)+|.+")
"""An object that is spread over lines, up to the next one, or else the rest of the line."""


class BatchTask(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    repo: str
    """An absolute path, or a URL that may hold a login."""
    task: str
    ref: str | None = None
    until: str | None = None
    model: str | None = None

    @property
    def is_url(self) -> bool:
        return bool(_URL.match(self.repo))

    @property
    def source(self) -> str:
        """`repo` as it may be shown and stored."""
        return without_login(self.repo)

    @property
    def fingerprint(self) -> str:
        """Changes with what the line asks for, but not with a new token in its URL."""
        asked = [self.source, self.task, self.ref, self.until, self.model]
        return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16]


CheckTask = Callable[[BatchTask], Awaitable[None]]
"""Raises `SetupError` for a well-formed task that cannot run."""


async def read_tasks(path: Path, check: CheckTask | None = None) -> list[BatchTask]:
    """A relative `repo` starts at the file's folder, or for a pipe at the working directory."""
    is_saved = path.is_file() and not path.absolute().is_relative_to("/dev")
    base = (path.parent if is_saved else Path()).absolute()
    tasks: list[BatchTask] = []
    faults: list[str] = []
    lines_by_id: dict[str, int] = {}
    for line, value in _values(_read(path)):
        fields, problems = _fields(value)
        if name := fields.get("id"):
            # Some file systems ignore case, and results get copied to them.
            if name.casefold() in lines_by_id:
                first = lines_by_id[name.casefold()]
                problems.append(f"id {name!r} is taken by line {first}; give each task its own")
            lines_by_id.setdefault(name.casefold(), line)
        if not problems:
            if not _URL.match(fields["repo"]):
                fields["repo"] = os.path.realpath(base / os.path.expanduser(fields["repo"]))
            tasks.append(BatchTask(**fields))
            try:
                if check:
                    await check(tasks[-1])
            except SetupError as error:
                problems += str(error).split("\n")
        faults += [f"{path}:{line}: {one_line(without_login(text), 500)}" for text in problems]
        if len(faults) > MAX_FAULTS:
            faults[MAX_FAULTS:] = ["and more, which were not checked"]
            break
    if faults:
        count = plural(min(len(faults), MAX_FAULTS), "fault")
        raise SetupError("\n".join([f"nothing was started, since {path} has {count}:", *faults]))
    if not tasks:
        raise SetupError(f'{path} has no task; write one {{"id", "repo", "task"}} object a line')
    return tasks


def _read(path: Path) -> str:
    with explained(f"read {path}", SetupError), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is larger than the 64 MiB limit; split it")
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}:{line}: this is not UTF-8; save the file as UTF-8") from None


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value or error with its first line. Objects may span lines, or stand in an array."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_TASKS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            value, end = error, next(_BROKEN_TASK.finditer(text, start)).end()
        yield line, value


def _fields(value: Any) -> tuple[dict[str, str], list[str]]:
    """The sound fields, and what is wrong with the rest."""
    if isinstance(value, json.JSONDecodeError):
        place = f"line {value.lineno}, column {value.colno}"
        return {}, [f"this is not JSON ({value.msg.removesuffix(' at')} at {place})"]
    if not isinstance(value, tuple):
        return {}, ['a task is an object, such as {"id": "a", "repo": "../a", "task": "..."}']
    known = BatchTask.model_fields
    fields: dict[str, str] = {}
    problems: list[str] = []
    given: set[str] = set()
    for key, item in value:
        item = str(item) if key == "id" and type(item) is int else item
        if key not in known:
            close = get_close_matches(key.lower(), known, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            problems.append(f"unknown key {key!r}; {advice}")
        elif key in given:
            problems.append(f"{key} is given twice; keep one")
        elif not isinstance(item, str | None):
            problems.append(f"{key} must be a string, in double quotes")
        elif not (text := (item or "").strip()):
            continue
        elif problem := _problem(key, text):
            problems.append(problem)
        else:
            fields[key] = text
        given.add(key)
    missing = [key for key, field in known.items() if field.is_required() and key not in given]
    return fields, problems + [f"{key} is missing or empty" for key in missing]


def _problem(key: str, text: str) -> str | None:
    if re.search("[\0\ud800-\udfff]", text) or (key == "repo" and re.search("[\0-\x1f]", text)):
        return f"{key} holds a control character or a broken escape; write a backslash as \\\\"
    if key == "id" and not (_ID.fullmatch(text) and len(text.encode()) <= _MAX_ID_BYTES):
        return (
            f"id {one_line(text, 60)!r} cannot name a folder; use up to {_MAX_ID_BYTES} letters,"
            " digits and _.+@-, and start with a letter or a digit"
        )
    if key == "ref" and re.search(r"^[-+^]|[\s:*]|\.\.", text):
        return f"ref {text!r} is not a branch, a tag or a commit"
    return _repo_problem(text) if key == "repo" else None


def _repo_problem(repo: str) -> str | None:
    if repo.startswith("-"):
        return "repo looks like an option; write a folder of that name as ./NAME"
    if not _URL.match(repo):
        return None
    scheme, is_whole, _ = repo.partition("://")
    # Any other scheme, like `NAME::`, makes git run a program of that name.
    if re.match(r"[\w+.-]+::", repo) or (is_whole and scheme not in SCHEMES):
        return f"repo names a transport that cake does not use; use {', '.join(SCHEMES)} or a path"
    try:
        url = urlsplit(repo if is_whole else f"ssh://{repo.rpartition(':')[0]}")
        _ = url.port
        is_sound = scheme == "file" or (url.hostname and url.hostname[0] != "-")
        is_sound = is_sound and not url.netloc.startswith("-") and not url.query
        is_sound = is_sound and (url.scheme.startswith("http") or not url.password)
    except ValueError:
        is_sound = False
    # It is not quoted, since a login cannot be found in a broken URL.
    return None if is_sound else "repo is not a URL that git can use; in a password, write / as %2F"
