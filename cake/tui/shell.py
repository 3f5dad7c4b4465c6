"""`!command` at the prompt: which lines count as one, and its output on the screen."""

import re
from collections.abc import Awaitable, Callable

from rich.text import Text

from cake.errors import CakeError
from cake.text import visible
from cake.tools.outputs import readable
from cake.tui.screen import Screen

RunAsUser = Callable[[str, Callable[[bytes], None]], Awaitable[int]]

_MAX_SHOWN_BYTES = 100_000
_MAX_SHOWN_LINES = 2_000
_COMMAND = re.compile(r"!(?!\[[^\]\n]*\]\()")  # A pasted Markdown image is none.


class ShellLine(str):
    """Made only from the draft, so text from a file or an argument can never be one."""


def entered(line: str) -> str:
    if _COMMAND.match(line):
        return ShellLine(line)
    return line[1:] if line.startswith("\\!") else line


def as_draft(line: str) -> str:
    """A message that returns to the draft must not turn into a command there."""
    is_message = not isinstance(line, ShellLine)
    return f"\\{line.lstrip()}" if is_message and _COMMAND.match(line.lstrip()) else line


class ShellOutput:
    """Prints whole lines as they come, up to a limit."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._unfinished = b""
        self._bytes = self._lines = 0
        self._is_cut = False

    def hear(self, data: bytes) -> None:
        if self._is_cut:
            return
        room = _MAX_SHOWN_BYTES - self._bytes
        self._bytes += len(data)
        *lines, self._unfinished = (self._unfinished + data[:room]).split(b"\n")
        self._show(lines[: _MAX_SHOWN_LINES - self._lines])
        self._lines += len(lines)
        if self._bytes > _MAX_SHOWN_BYTES or self._lines > _MAX_SHOWN_LINES:
            self._is_cut, self._unfinished = True, b""
            self._screen.say("… the rest is not shown")

    def finish(self) -> None:
        self._show([self._unfinished] if self._unfinished else [])

    def _show(self, lines: list[bytes]) -> None:
        self._screen.show(Text(f"  {readable(line.rstrip()).expandtabs()}") for line in lines)


async def run_line(screen: Screen, run: RunAsUser, line: ShellLine, *, staged: bool) -> None:
    if not (command := line[1:].strip()):
        raise CakeError("! needs a command, as in !git status")
    screen.gap()
    screen.show(screen.wrap(Text(visible(command), "bold"), Text("! ", "warning")))
    output = ShellOutput(screen)
    try:
        status = await run(command, output.hear)
    finally:
        output.finish()
    where = "on the host, without the staged changes" if staged else "on the host"
    screen.say(f"exit {status} · ran as you, {where}", "warning" if status else "muted")
    screen.gap()
