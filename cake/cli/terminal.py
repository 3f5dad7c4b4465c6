"""Plain lines to and from the user. Everything but a command's result goes to stderr."""

import io
import os
import select
import signal
import stat
import sys
import termios
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import click

from cake.errors import CakeError, SetupError
from cake.text import visible

MAX_STDIN_BYTES = 10 << 20
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _TerminalFile(io.FileIO):
    """A closed terminal is announced by SIGHUP. A failed write must not cut the wind-up short."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _for_writing(stream: TextIO | None) -> TextIO:
    if stream is None:
        return open(os.devnull, "w")
    if not stream.isatty():
        return stream
    buffer = io.BufferedWriter(_TerminalFile(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)


@contextmanager
def standard_streams() -> Iterator[None]:
    """Keeps the exit status right when a stream is closed from the start or goes away later."""
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    streams = sys.stdout, sys.stderr = _for_writing(sys.stdout), _for_writing(sys.stderr)
    try:
        yield
    finally:
        # What a failed write left in a buffer would fail again at exit, and make the status 120.
        for stream in streams:
            try:
                stream.flush()
            except OSError:
                discard_output(stream.fileno())


def discard_output(descriptor: int) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)


def coloured(text: str, color: str | None) -> str:
    return click.style(text, fg=color) if color and not os.environ.get("NO_COLOR") else text


def say(text: str, color: str | None = None) -> None:
    """Never fails: work and its exit status do not depend on somebody reading stderr."""
    with suppress(OSError):
        click.echo(coloured(visible(text), color), err=True)


def print_text(text: str) -> None:
    """To stdout, with what its encoding lacks spelled out."""
    click.echo(visible(text).encode(sys.stdout.encoding, "backslashreplace"))


def confirm(text: str) -> bool:
    # Keys typed before the question was shown must not answer it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    # The question blocks the event loop, through which an interrupt usually works.
    before = {number: signal.signal(number, signal.default_int_handler) for number in INTERRUPTS}
    try:
        return click.confirm(visible(text), default=False, err=True)
    except click.Abort:
        raise KeyboardInterrupt from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def confirmer() -> Callable[[str], bool] | None:
    return confirm if sys.stdin.isatty() and sys.stderr.isatty() else None


def require_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
        raise SetupError(
            "the interactive session needs a terminal that can move its cursor;"
            ' without one, give a task: cake [--continue | --resume ID] "task"'
        )


def is_pipe(descriptor: int) -> bool:
    """A socket counts, since Node gives its children those."""
    return stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)


def piped_input() -> bytes:
    """All of stdin, or nothing when it is a terminal."""
    if sys.stdin.isatty():
        return b""
    if not select.select([sys.stdin], [], [], 2)[0]:
        say("cake: waiting for stdin to end; add </dev/null if there is no input")
    data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(data) > MAX_STDIN_BYTES:
        raise SetupError("stdin is larger than the 10 MiB limit; put it in a file and name that")
    return data


def report(error: Exception) -> int:
    """Tell the user, without a traceback, and give the exit status."""
    if not isinstance(error, CakeError):
        from cake.store.log import logged

        error = logged(error)
    say(f"cake: {error}", "red")
    return error.exit_code
