"""Works through the tasks in HEARTBEAT.md, one at each beat."""

import asyncio
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from cake.agent.task import result_or_error
from cake.client.registry import server_dir
from cake.errors import SetupError, explained
from cake.serve.pool import Pool
from cake.serve.settings import HeartbeatSettings
from cake.serve.unattended import WarnOnce, run_unattended
from cake.store.files import write_private
from cake.store.records import Stored
from cake.text import one_line, read_typed

_NEXT = {"pending": ("in-progress",), "in-progress": ("done", "failed"), "done": (), "failed": ()}
_ITEM = re.compile(r"\s*+(?:[-*+]|\d{1,9}[.)]|(?=\[pending))\s*+\[([^\]]{0,40})\](?![(\[])(.*)")
_ASIDE = re.compile(r"^(?:<!--.*?(?:-->|\Z)|(```|~~~).*?(?:^\1|\Z))", re.DOTALL | re.MULTILINE)
_NOTE = "> cake: "
_TEMPLATE = """\
# Heartbeat tasks

Write each task as `- [pending] task-id: Title`, with any details indented under it.
"""


class HeartbeatTask(NamedTuple):
    id: str
    state: str
    prompt: str
    first: int
    end: int
    """`first` and `end` span its lines."""


def parse_tasks(lines: list[str], name: object) -> list[HeartbeatTask]:
    tasks: dict[str, HeartbeatTask] = {}
    lines, number = _without_asides(lines), 0
    while number < len(lines):
        first, line = number, lines[number]
        number += 1
        if not (item := _ITEM.fullmatch(line)):
            continue
        while number < len(lines) and _belongs(lines[number], line):
            number += 1
        while not lines[number - 1].strip():
            number -= 1
        state, (task_id, _, title) = _state(item[1]), map(str.strip, item[2].partition(":"))
        place = f"{name}, line {first + 1}"
        if state not in _NEXT:
            raise SetupError(f"{place}: [{one_line(item[1])}] is not one of {', '.join(_NEXT)}")
        if not title or len(task_id.split()) != 1:
            raise SetupError(f"{place}: write a task as `- [pending] task-id: Title`")
        if task_id in tasks:
            raise SetupError(f"{place}: the id {one_line(task_id, 80)} is used twice; rename one")
        details = [each.rstrip() for each in lines[first + 1 : number] if _NOTE not in each]
        margin = min((_indent(each) for each in details if each), default=0)
        prompt = "\n".join([title, *(each[margin:] for each in details)]).strip()
        tasks[task_id] = HeartbeatTask(task_id, state, prompt, first, number)
    return list(tasks.values())


def _without_asides(lines: list[str]) -> list[str]:
    """A task in a code block or a comment is an example, or is switched off."""
    text = _ASIDE.sub(lambda found: "\n".join("#" * (found[0].count("\n") + 1)), "\n".join(lines))
    return text.split("\n")


def _state(written: str) -> str:
    return re.sub(r"[\s_]+", "-", written.strip().lower())


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _belongs(line: str, head: str) -> bool:
    """A line with a state is a task of its own, however it is indented."""
    item = _ITEM.fullmatch(line)
    own = item is not None and _state(item[1]) in _NEXT
    return not line.strip() or (_indent(line) > _indent(head) and not own)


class TaskFile:
    """HEARTBEAT.md: the user's tasks, in which cake changes only states and its own notes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not os.path.lexists(path):
            self._write(_TEMPLATE)

    def tasks(self, state: str) -> list[HeartbeatTask]:
        return [task for task in parse_tasks(self._lines(), self.path) if task.state == state]

    def move(self, task_id: str, state: str, note: str = "") -> HeartbeatTask | None:
        """The task, or `None` if the user has meanwhile removed it or given it another state."""
        lines = self._lines()
        for task in parse_tasks(lines, self.path):
            if task.id == task_id and state in _NEXT[task.state]:
                head = lines[task.first]
                lines[task.first] = re.sub(r"\[[^\]]*\]", f"[{state}]", head, count=1)
                if note:
                    lines.insert(task.end, f"{head[: _indent(head)]}  {_NOTE}{note}")
                self._write("\n".join(lines))
                return task
        return None

    def _lines(self) -> list[str]:
        if self.path.is_symlink():
            # It could lead into a workspace, where a model would write its own next tasks.
            raise SetupError(f"{self.path} is a link; put the file itself there")
        return read_typed(self.path).split("\n") if self.path.exists() else []

    def _write(self, text: str) -> None:
        with explained("write the task file"):
            write_private(self.path, text.encode())


class _LastBeat(Stored):
    time: float


class Heartbeat:
    def __init__(self, pool: Pool, settings: HeartbeatSettings) -> None:
        self.settings = settings
        self.task_file = TaskFile(server_dir(pool.project) / "HEARTBEAT.md")
        self._pool = pool
        self._limits = pool.unattended(settings.mode, settings.model)
        self._last_beat_file = server_dir(pool.project) / "heartbeat.json"
        self._ending: dict[str, tuple[str, str]] = {}
        """The last task's, in case the file was half edited then, or an editor saves over it."""
        self._close_started_tasks()

    async def run_for_ever(self) -> None:
        problems = WarnOnce(self._pool.say, "heartbeat")
        interval = self.settings.interval_secs
        last = _LastBeat.load(self._last_beat_file)
        # A restart keeps the rhythm; it does not add a beat.
        await asyncio.sleep(min(interval, last.time + interval - time.time()) if last else 0)
        while True:
            problems.about(await result_or_error(self.beat()))
            await asyncio.sleep(interval)

    async def beat(self) -> None:
        _LastBeat(time=time.time()).save(self._last_beat_file)
        self._close_started_tasks()
        pending = self.task_file.tasks("pending")
        if not pending and not self.settings.prompt.strip():
            return
        # The session opens first, so that broken settings leave a task pending.
        pooled = await self._pool.create(self._limits, "unattended", asks=False)
        task = self.task_file.move(pending[0].id, "in-progress") if pending else None
        if pending and task is None:
            await self._pool.close(pooled)
            return

        def record(succeeded: bool, text: str) -> None:
            if task:
                state = "done" if succeeded else "failed"
                self._ending = {task.id: (state, f"{text}, session {pooled.id[:8]}")}
                self._close_started_tasks()

        await run_unattended(
            self._pool,
            pooled,
            f"heartbeat {one_line(task.id, 80)}" if task else "heartbeat",
            task.prompt if task else self.settings.prompt,
            self.settings.timeout_secs,
            record,
        )

    def _close_started_tasks(self) -> None:
        """No run is under way, so no task is in progress. One cut short may have done half."""
        for task in self.task_file.tasks("in-progress"):
            ending = self._ending.get(task.id, ("failed", "the server stopped"))
            self.task_file.move(task.id, *ending)
