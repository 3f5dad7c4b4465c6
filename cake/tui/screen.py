"""The terminal: finished lines go to its scrollback, above a small area that is redrawn."""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import StringIO

from prompt_toolkit.application import Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.formatted_text import ANSI
from prompt_toolkit.key_binding import KeyBindingsBase
from prompt_toolkit.layout import Layout
from prompt_toolkit.output import ColorDepth, Output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.styles import Style
from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text
from rich.theme import Theme

from cake.errors import CakeError
from cake.text import plural, visible
from cake.tui.notify import notification
from cake.tui.saved import chosen_theme
from cake.tui.theme import default_styles, load_styles

_BINARY = re.compile(r"^GIT binary patch\n(?:(?!diff ).*\n)*+", re.MULTILINE)
_DIFF_STYLES = {"+": "added", "-": "removed", "@": "accent", " ": ""}
_MENU_STYLE = {
    "completion-menu": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:default reverse",
    "completion-menu.meta.completion": "bg:default fg:default italic",
    "completion-menu.meta.completion.current": "bg:default fg:default",
    "scrollbar.background": "bg:default",
}


def _window_size() -> Size:
    """Asks the terminal itself, since `COLUMNS` would outlive a resize."""
    try:
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
    except OSError:
        columns = rows = 0
    return Size(rows or 24, columns or 80)


class Screen:
    def __init__(self, output: Output | None = None) -> None:
        # Asking for the cursor's position would stretch the redrawn area to the window's foot.
        self.output = output or Vt100_Output(
            sys.stdout, _window_size, os.environ.get("TERM"), enable_cpr=False
        )
        self.console = Console(
            file=StringIO(),
            force_terminal=True,
            markup=False,
            emoji=False,
            highlight=False,
            theme=Theme(default_styles()),
        )
        self._app: Application[None] | None = None
        self._unwritten: deque[str] = deque()
        self._after_gap = True
        try:
            self.use_theme(chosen_theme())
        except CakeError as error:
            self.warn(f"using the default theme: {error}")

    @property
    def width(self) -> int:
        """One short of the window, since the redrawn area cannot use the last column."""
        return max(self.output.get_size().columns - 1, 10)

    @property
    def height(self) -> int:
        return self.output.get_size().rows

    def use_theme(self, name: str) -> None:
        self.console.push_theme(Theme(load_styles(name)))

    def show(self, lines: Iterable[Text]) -> None:
        """Add lines to the scrollback, from any thread."""
        if lines := list(lines):
            self._after_gap = not lines[-1]
            self._unwritten.append(self._ansi(lines))
            if self._app:
                self._app.invalidate()
            else:
                self._write()

    def gap(self) -> None:
        if not self._after_gap:
            self.show([Text()])

    def say(self, text: str, style: str = "muted") -> None:
        self.show(self.wrap(Text(visible(text), style)))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "warning")

    def notify(self, text: str) -> None:
        self.output.write_raw(notification(text))
        self.output.flush()

    def wrap(self, body: Text, first: Text | None = None, rest: Text | None = None) -> list[Text]:
        """`body` in lines that fit, the first after `first` and the others aligned with it."""
        first = first or Text()
        rest = rest or Text(" " * first.cell_len)
        lines = body.wrap(self.console, max(self.width - first.cell_len, 8), overflow="fold")
        return [Text.assemble(rest if row else first, line) for row, line in enumerate(lines)]

    def formatted(self, lines: Iterable[Text]) -> ANSI:
        return ANSI(self._ansi(lines).removesuffix("\n"))

    def _ansi(self, lines: Iterable[Text]) -> str:
        # Everything passes here, so the only escape codes are those of the theme's styles.
        segments = [
            Segment(visible(segment.text), segment.style)
            for line in lines
            for segment in Text.assemble(line).render(self.console, end="\n")
        ]
        with self.console.capture() as captured:
            self.console.print(Segments(segments), crop=False)
        return captured.get()

    def _write(self) -> None:
        if self._unwritten and self._app:
            self._app.renderer.erase()
        while self._unwritten:
            self.output.write_raw(self._unwritten.popleft())
        self.output.flush()

    def application(self, layout: Layout, keys: KeyBindingsBase | None = None) -> Application[None]:
        app: Application[None] = Application(
            layout,
            Style.from_dict(_MENU_STYLE),
            key_bindings=keys,
            color_depth=ColorDepth.TRUE_COLOR if self._true_colour else None,
            erase_when_done=True,
            min_redraw_interval=1 / 60,
            before_render=lambda _: self._write(),
            output=self.output,
        )
        # Short, so that Esc acts at once although it also begins Alt-Enter and the arrow keys.
        app.ttimeoutlen, app.timeoutlen = 0.05, 0.1
        return app

    @property
    def _true_colour(self) -> bool:
        return self.console.color_system == "truecolor" and not self.console.no_color

    async def run(self, app: Application[None]) -> None:
        """Until `app` exits. However that happens, the terminal is left as it was found."""
        self._app = app
        try:
            await app.run_async(set_exception_handler=False, handle_sigint=False)
        finally:
            self._app = None
            self._write()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Lend the terminal to code that blocks while it reads a line."""
        if not (app := self._app):
            yield
            return
        self._write()
        app.renderer.erase()
        try:
            with app.input.cooked_mode():
                yield
        finally:
            app.invalidate()


def fit(text: Text, width: int, pad: bool = False) -> Text:
    text = text.copy()
    text.truncate(max(width, 1), overflow="ellipsis", pad=pad)
    return text


def dotted(*parts: Text) -> Text:
    return Text.assemble((" · ", "muted")).join(filter(None, parts))


def diff_lines(diff: str, limit: int) -> list[Text]:
    diff = _BINARY.sub("(binary or very large)\n", diff)
    sources = diff.removesuffix("\n").split("\n") if diff else []
    lines, in_hunk = [], False
    for source in sources[:limit]:
        in_hunk = source.startswith("@@") or (in_hunk and not source.startswith("diff "))
        style = _DIFF_STYLES.get(source[:1], "muted") if in_hunk else "bold"
        lines.append(Text(visible(source).expandtabs(4), style))
    if len(sources) > limit:
        lines.append(Text(f"… {plural(len(sources) - limit, 'more line')}", "muted"))
    return lines


def hunk_lines(diff: str, limit: int) -> list[Text]:
    """One file's diff, without the header that names the file."""
    return diff_lines(diff[diff.find("\n@@") + 1 :], limit)
