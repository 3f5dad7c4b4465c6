"""Session transcripts: private, append-only JSONL with one writer."""

import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from cake.config.options import LATEST
from cake.config.paths import data_dir
from cake.config.project import Project
from cake.core.secrets.keys import redact
from cake.errors import CakeError, SetupError, explained
from cake.store.files import private_dir

FORMAT_VERSION = 4

Record = dict[str, Any]
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f-]*)?", re.IGNORECASE)
"""As cake prints an id, whole or short. No name looks like this."""


class UnknownSession(SetupError):
    pass


class DamagedSession(CakeError):
    pass


class NewerSession(CakeError):
    pass


class SessionInfo(NamedTuple):
    session_id: str
    timestamp: str
    first_prompt: str
    working_directory: str
    kind: str
    """`task`, `unattended`, `exec` or `subagent`."""
    parent_id: str | None
    workspace: str
    name: str | None = None


def session_path(session_id: str) -> Path:
    return data_dir() / "sessions" / f"{session_id}.jsonl"


def aside_mark(session_id: str) -> Path:
    return session_path(session_id).with_suffix(".aside")


def is_aside(session_id: str) -> bool:
    """Whether it is an attempt that has not won. Such a session counts only when it is named."""
    return aside_mark(session_id).exists()


def set_aside(session_id: str) -> None:
    with explained("record the attempt"):
        private_dir(aside_mark(session_id).parent)
        aside_mark(session_id).touch(0o600)


def bring_forward(session_id: str) -> None:
    """Make a session that was set aside the latest one."""
    with explained("record the chosen attempt"), suppress(FileNotFoundError):
        aside_mark(session_id).unlink()
        os.utime(session_path(session_id), ns=(now := time.time_ns(), now))


def read_records(
    session_id: str, worth_parsing: Callable[[bytes], bool] | None = None
) -> Iterator[Record | None]:
    """Every record, `session_meta` first. A line that a crash tore or a disk damaged is `None`."""
    path = session_path(session_id)
    with path.open("rb") as file:
        meta = _parse(file.readline())
        if meta is None or meta["type"] != "session_meta":
            raise DamagedSession(f"{path} has lost its first line; start a new session")
        if meta.get("format_version") != FORMAT_VERSION:
            raise NewerSession(
                f"{path} has format {meta.get('format_version')} and this cake reads"
                f" {FORMAT_VERSION}; open it with the cake that wrote it"
            )
        yield meta
        yield from map(_parse, filter(worth_parsing, file))


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("type"), str) else None


def session_ids() -> list[str]:
    """Every session, the most recently used first."""
    used = {}
    for path in (data_dir() / "sessions").glob("*.jsonl"):
        with suppress(FileNotFoundError):  # Another cake may have just removed it.
            used[path.stem] = path.stat().st_mtime_ns
    return sorted(used, key=used.__getitem__, reverse=True)


def list_sessions(project: Project | None) -> Iterator[SessionInfo]:
    """The readable sessions of one project, or of all, the most recently used first."""
    for session_id in session_ids():
        records = filter(None, read_records(session_id))
        try:
            meta = next(records)
        except (CakeError, OSError):
            continue
        cwd = str(meta.get("working_directory"))
        workspace = str(meta.get("workspace", cwd))
        if project is None or workspace == str(project.root):
            prompts = (str(r.get("content")) for r in records if r.get("role") == "user")
            yield SessionInfo(
                session_id,
                str(meta.get("timestamp")),
                next(prompts, "").strip().partition("\n")[0],
                cwd,
                str(meta.get("kind", "task")),
                meta.get("parent_id"),
                workspace,
                name if isinstance(name := meta.get("name"), str) else None,
            )


def local_time(timestamp: object) -> str:
    """A record's timestamp in the user's time zone, to the second."""
    try:
        return f"{datetime.fromisoformat(str(timestamp)).astimezone():%F %T}"
    except (ValueError, OverflowError):
        return "?".ljust(19)


def as_tree(sessions: Sequence[SessionInfo]) -> Iterator[tuple[int, SessionInfo]]:
    """Each session with its depth, children right after their parent."""
    ids = {info.session_id for info in sessions}
    children: dict[str | None, list[SessionInfo]] = {}
    for info in sessions:
        children.setdefault(info.parent_id if info.parent_id in ids else None, []).append(info)
    pending = [(0, info) for info in reversed(children.get(None, []))]
    while pending:
        depth, info = pending.pop()
        yield depth, info
        pending += [(depth + 1, child) for child in reversed(children.get(info.session_id, []))]


def session_named(project: Project, name: str) -> str | None:
    """The id of the project's session that has this name, in any case."""
    if _ID.fullmatch(name):
        return None
    named = (info for info in list_sessions(project) if info.name)
    return next((info.session_id for info in named if str(info.name).lower() == name.lower()), None)


def check_new_name(project: Project, name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise SetupError("a session's name has up to 64 letters, digits, dots and dashes")
    if name.lower() == LATEST or _ID.fullmatch(name):
        raise SetupError(f"{name!r} could mean another session; choose another name")
    if session_named(project, name):
        raise SetupError(
            f"this project has a session {name!r} already; go on with --resume {name}, or choose"
            " another name"
        )


def find_session(project: Project, name: str) -> str:
    """The id for a name, an id, a prefix of one, or `LATEST`."""
    if name == LATEST:
        for info in list_sessions(project):
            if is_aside(info.session_id):
                raise UnknownSession(
                    "the latest session is an attempt that has not won, so name the one that you"
                    f" mean, as in --resume {info.session_id[:8]}; `cake sessions` lists them"
                )
            if info.kind == "task":
                return info.session_id
        raise UnknownSession(f'{project.root} has no session yet; start one with cake "task"')
    if named := session_named(project, name.strip()):
        return named
    name = name.strip().lower()
    found = [known for known in session_ids() if name and known.startswith(name)]
    if len(found) > 1:
        raise UnknownSession(f"{len(found)} sessions start with {name!r}; give more of the id")
    if not found:
        raise UnknownSession(f"no session {name!r}; `cake sessions` lists them")
    return found[0]


def search_session(session_id: str, text: str) -> Iterator[tuple[str, str]]:
    """The speaker and the line, for each line of the conversation that holds `text`."""
    wanted = re.compile(re.escape(text), re.IGNORECASE)
    # Most lines do not match, and scanning bytes is far cheaper than parsing them.
    word = max(re.findall(r"[A-Za-z0-9]+", text), key=len, default="").lower().encode()
    for record in filter(None, read_records(session_id, lambda line: word in line.lower())):
        field = _SEARCHED_FIELDS.get(record["type"], "")
        for line in str(record.get(field, "")).splitlines():
            if found := wanted.search(line):
                speaker = record.get("role") or record.get("name") or "tool"
                yield str(speaker), line[max(0, found.start() - 40) :].strip()


_SEARCHED_FIELDS = {
    "message": "content",
    "function_call": "arguments",
    "function_call_output": "output",
}


def record_line(record: Record, keys: Iterable[str]) -> str:
    """The record as one line of JSON, without the keys, however JSON spells them."""
    spelled = (json.dumps(key)[1:-1] for key in keys)
    return redact(json.dumps(record, separators=(",", ":")), spelled)


class Transcript:
    """The one writer of a session. The kernel drops its lock however cake ends."""

    def __init__(self, session_id: str, secrets: Iterable[str] = ()) -> None:
        self.path = session_path(session_id)
        self.secrets = list(secrets)
        private_dir(self.path.parent)
        fd = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._file = open(fd, "ab", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise SetupError(
                f"session {session_id} is open in another cake; wait for it, or use --fork"
            ) from None
        size = os.fstat(fd).st_size
        self._torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"

    def append(self, record: Record) -> None:
        line = ("\n" if self._torn else "") + record_line(record, self.secrets) + "\n"
        rest = memoryview(line.encode())
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
                self._torn = bool(rest)
        except OSError as error:
            raise CakeError(
                f"cannot record the session in {self.path}: {error.strerror}; fix that",
                resume_advice=", then go on with {}",
            ) from error

    def close(self) -> None:
        self._file.close()
