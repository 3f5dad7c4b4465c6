"""Reads when and where the sandbox's git was at work, from the log that git itself keeps.

The format is git's trace2 event stream, in api-trace2. A command can write to the log, so it is
only ever evidence.
"""

import json
import math
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from cake.core.disk import Disk

MAX_LOG_BYTES = 32 << 20
"""Read at once. What is older is passed over."""

_EVENTS = (b'"start"', b'"cmd_name"', b'"def_repo"', b'"child_', b'"atexit"', b'"signal"')


class GitProcess:
    def __init__(self, start: float) -> None:
        self.command = ""
        self.arguments: list[str] = []
        self.has_failed = False
        self.has_logged = False
        """Whether the commit or the stash entry that it makes has been seen."""
        self.worktree = ""
        """Empty in a bare repository, and outside any."""
        self.spans = [Span(start, math.inf)]
        self.hook: object = None
        """The child that it is waiting for."""

    def pause(self, time: float) -> None:
        self.spans[-1] = Span(self.spans[-1].start, min(time, self.spans[-1].end))


class Span(NamedTuple):
    """In seconds."""

    start: float
    end: float


class GitLog:
    def __init__(self) -> None:
        self.processes: dict[str, GitProcess] = {}
        self._offset = 0

    def read(self, path: Path) -> None:
        """Take in what was added since the last time."""
        with suppress(OSError), Disk() as disk, disk.open(str(path)) as file:
            size = os.fstat(file.fileno()).st_size
            start = max(self._offset if self._offset <= size else 0, size - MAX_LOG_BYTES)
            file.seek(start)
            data = file.read(size - start)
            self._offset = start + data.rfind(b"\n") + 1
            for line in data.split(b"\n")[:-1]:
                if line.startswith(_EVENTS, len(b'{"event":')):
                    with suppress(ValueError, LookupError, TypeError, RecursionError):
                        self._add(json.loads(os.fsdecode(line)))

    def forget_before(self, time: float) -> None:
        self.processes = {sid: p for sid, p in self.processes.items() if p.spans[-1].end >= time}

    def _add(self, event: dict[str, Any]) -> None:
        sid, time = str(event["sid"]), datetime.fromisoformat(event["time"]).timestamp()
        if event["event"] == "start":
            self.processes[sid] = GitProcess(time)
        process = self.processes[sid]
        match event["event"]:
            case "start":
                process.arguments = list(map(str, event["argv"]))
            case "cmd_name":
                process.command = str(event["name"])
            case "def_repo":
                process.worktree = process.worktree or str(event["worktree"])
            # A hook may take minutes, and any git that it starts keeps its own log.
            case "child_start" if event["child_class"] == "hook":
                process.pause(time)
                process.hook = event["child_id"]
            case "child_exit" if event["child_id"] == process.hook:
                process.spans.append(Span(time, math.inf))
            case "atexit" | "signal":
                process.pause(time)
                process.has_failed = event.get("code") != 0
