"""The redrawn area: work in progress, then a chooser or the draft, then the status bar."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from prompt_toolkit import key_binding, layout
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.layout.menus import CompletionsMenu
from rich.text import Text

from cake import __version__
from cake.agent.handle import Status
from cake.presentation.cost import amount
from cake.presentation.events import missing_walls
from cake.text import one_line
from cake.tui.chooser import Chooser
from cake.tui.composer import Composer
from cake.tui.feed import Feed
from cake.tui.questions import QuestionChooser
from cake.tui.screen import Screen, dotted

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TICK_SECONDS = 0.1

# No theme can tone this down, and it stands out without colour too.
_ALARM = "bold reverse red"


class LiveArea:
    def __init__(self, screen: Screen, composer: Composer, status: Status) -> None:
        self.screen = screen
        self.composer = composer
        self.status = status
        self.feed = Feed(screen)
        self.queued: deque[str] = deque()
        """Lines that were entered and have not been acted on."""
        self.sent: list[str] = []
        """Messages to the running task that the model has yet to see."""
        self.doing = ""
        """The slash command that is running."""
        self.keys = key_binding.KeyBindings()
        """In force while the draft has the keyboard."""
        self._chooser: Chooser | None = None
        self._one_chooser = asyncio.Lock()
        self._busy_since: float | None = None
        self._tick: asyncio.TimerHandle | None = None
        typing = Condition(lambda: self._chooser is None or self.asking)
        self._panel = self._window(lambda: self._chooser.lines() if self._chooser else [])
        parts: list[layout.AnyContainer] = [
            self._window(self._progress_lines),
            self._panel,
            layout.ConditionalContainer(composer.window, typing),
            composer.search,
            CompletionsMenu(max_height=8),
            self._window(lambda: status_bar(self.status, screen.width)),
        ]
        own_keys = key_binding.merge_key_bindings([composer.keys, self.keys])
        keys = key_binding.merge_key_bindings(
            [
                key_binding.ConditionalKeyBindings(own_keys, typing),
                key_binding.DynamicKeyBindings(
                    lambda: self._chooser.keys if self._chooser else None
                ),
            ]
        )
        root = layout.Layout(layout.HSplit(parts, align=layout.VerticalAlign.TOP), composer.window)
        self.app = screen.application(root, key_binding.ConditionalKeyBindings(keys, ~is_searching))
        self.app.key_processor.after_key_press += self._key_pressed

    @property
    def asking(self) -> bool:
        return isinstance(self._chooser, QuestionChooser)

    @asynccontextmanager
    async def keyboard(self) -> AsyncIterator[None]:
        """Held by a chooser or the editor, so that a question never opens unseen behind one."""
        async with self._one_chooser:
            try:
                yield
            finally:
                self._chooser = None
                if self.app.layout.has_focus(self._panel):
                    self.app.layout.focus(self.composer.window)
                self.app.invalidate()

    def present(self, chooser: Chooser) -> None:
        self._chooser = chooser
        self.composer.buffer.complete_state = None
        if not self.asking:
            self.app.layout.focus(self._panel)
        self.app.invalidate()

    async def choose(self, chooser: Chooser) -> int | None:
        async with self.keyboard():
            self.present(chooser)
            return await chooser.chosen

    def _key_pressed(self, _: object) -> None:
        if isinstance(self._chooser, QuestionChooser):
            self._chooser.key_pressed()

    def _window(self, lines: Callable[[], list[Text]]) -> layout.Window:
        control = layout.FormattedTextControl(lambda: self.screen.formatted(lines()))

        def height() -> layout.Dimension:
            content = control.create_content(self.screen.width, None)
            rows = content.line_count if content.line_count > 1 or content.get_line(0) else 0
            return layout.Dimension(min=0, preferred=rows, max=rows)

        return layout.Window(control, height=height, always_hide_cursor=True)

    def _progress_lines(self) -> list[Text]:
        if self._chooser:
            return []
        if not self.status.busy and not self.doing:
            self._busy_since = None
            return []
        self._busy_since = self._busy_since or time.monotonic()
        seconds = time.monotonic() - self._busy_since
        if self._tick:
            self._tick.cancel()
        self._tick = asyncio.get_running_loop().call_later(_TICK_SECONDS, self.app.invalidate)
        spinner = _SPINNER[int(seconds / _TICK_SECONDS) % len(_SPINNER)]
        words = f" {self.doing or self.feed.activity} · {seconds:.0f} s"
        words += " · Esc interrupts" if self.status.busy or self.doing in ("/compact", "!") else ""
        lines = [*self.sent, *self.queued]
        waiting = [f"  queued: {one_line(line, self.screen.width - 10)}" for line in lines]
        return [
            *self.feed.live(spinner, max(self.screen.height // 2 - 2, 1)),
            Text.assemble((spinner, "accent"), (words, "muted")),
            *(Text(line, "muted") for line in waiting[-3:]),
        ]


def banner(screen: Screen, status: Status) -> list[Text]:
    cwd = Path(status.cwd)
    place = Path("~") / cwd.relative_to(Path.home()) if cwd.is_relative_to(Path.home()) else cwd
    facts = (one_line(str(place)), f"session {status.session_id[:8]}", "/help")
    name = Text.assemble(("cake", "bold"), " ", __version__)
    lines = screen.wrap(dotted(name, *(Text(fact, "muted") for fact in facts)))
    for gap, meaning in missing_walls(status.walls).items():
        lines += screen.wrap(Text.assemble((f" {gap} ", _ALARM), " ", (meaning, "error")))
    return lines


def status_bar(status: Status, width: int) -> list[Text]:
    """A narrow window gets more rows, never fewer facts."""
    walls = status.walls
    parts = [
        *(Text(f" {gap} ", _ALARM) for gap in missing_walls(status.walls)),
        Text(" PLAN " if status.planning else "", "bold reverse"),
        Text(one_line(status.model, 32), "accent"),
        Text(walls["access"], "error" if walls["access"] == "danger-full-access" else "muted"),
        Text(walls["mode"], "muted"),
        Text(f"net {walls['network']}", "warning" if walls["network"] == "host" else "muted"),
        Text(f"{status.pending_changes:,} pending" if status.pending_changes else "", "warning"),
        _window_share(status),
        Text(amount(status.cost) if status.cost and status.cost["total"] != 0 else "", "muted"),
    ]
    rows = [Text()]
    for part in filter(None, parts):
        if (longer := dotted(rows[-1], part)).cell_len <= width:
            rows[-1] = longer
        else:
            rows.append(part)
    return rows


def _window_share(status: Status) -> Text:
    if not status.context_window:
        return Text(f"{status.context_tokens:,} tokens", "muted")
    percent = 100 * status.context_tokens // status.context_window
    style = "error" if percent >= 95 else "warning" if percent >= 80 else "muted"
    return Text(f"{percent}% of {status.context_window / 1000:,.0f}k", style)
