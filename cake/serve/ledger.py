"""HEARTBEAT.md: the user's list of tasks, in which cake changes only states and its own notes."""

import os
import re
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from cake.errors import SetupError, explained
from cake.store.files import write_private
from cake.text import one_line, read_typed

_NEXT = {"pending": ("in-progress",), "in-progress": ("done", "failed"), "done": (), "failed": ()}
_ITEM = re.compile(r"\s*+(?:[-*+]|\d{1,9}[.)]|(?=\[pending))\s*+\[([^\]]{0,40})\](?![(\[])(.*)")
_ASIDE = re.compile(r"^(?:<!--.*?(?:-->|\Z)|(```|~~~).*?(?:^\1|\Z))", re.DOTALL | re.MULTILINE)
_NOTE = "> cake: "
_TEMPLATE = """\
# Heartbeat tasks

Write each task as `- [pending] task-id: Title`, with any details indented under it.
"""


class Task(NamedTuple):
    id: str
    state: str
    prompt: str
    first: int
    end: int
    """`first` and `end` span its lines."""


def parse_ledger(lines: list[str], name: object) -> list[Task]:
    tasks: dict[str, Task] = {}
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
        tasks[task_id] = Task(task_id, state, prompt, first, number)
    return list(tasks.values())


def _without_asides(lines: list[str]) -> list[str]:
    """A task in a code block or a comment is an example, or is switched off."""
    text = _ASIDE.sub(lambda found: "\n".join("#" * (found[0].count("\n") + 1)), "\n".join(lines))
    return text.split("\n")


def _state(written: str) -> str:
    return re.sub(r"[\s_]+", "-", written.strip().lower())


def _indent(line: str) -> int:
    return len(list(takewhile(str.isspace, line)))


def _belongs(line: str, head: str) -> bool:
    """A line with a state is a task of its own, however it is indented."""
    item = _ITEM.fullmatch(line)
    own = item is not None and _state(item[1]) in _NEXT
    return not line.strip() or (_indent(line) > _indent(head) and not own)


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not os.path.lexists(path):
            self._write(_TEMPLATE)

    def tasks(self, state: str) -> list[Task]:
        return [task for task in parse_ledger(self._lines(), self.path) if task.state == state]

    def move(self, task_id: str, state: str, note: str = "") -> Task | None:
        """The task, or `None` if the user has meanwhile removed it or given it another state."""
        lines = self._lines()
        for task in parse_ledger(lines, self.path):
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
        with explained("write the ledger"):
            write_private(self.path, text.encode())
