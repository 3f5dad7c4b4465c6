"""Lists to choose from with the arrow keys, in the redrawn area."""

import asyncio
from collections.abc import Sequence

from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.layout import FormattedTextControl, Layout, Window
from rich.text import Text

from cake.errors import SetupError
from cake.store.sessions import SessionInfo, as_tree, local_time
from cake.text import one_line
from cake.tui.screen import Screen, fit


class Chooser:
    hint = "↑↓ move · Enter choose · Esc cancel"

    def __init__(self, screen: Screen, title: str, rows: Sequence[str], start: int = 0) -> None:
        self.screen = screen
        self.title = title
        self.rows = rows
        self.index = start
        self.chosen: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        """The index of the row, or `None` if the user backed out."""
        self.keys = KeyBindings()
        self.bind()

    @property
    def page(self) -> int:
        """As many rows as fit beside the title, the hint, the draft and the status bar."""
        words = sum(len(self.screen.wrap(Text(text))) for text in (self.title, self.hint))
        return max(min(self.screen.height - words - 4, 20), 1)

    def bind(self) -> None:
        self.keys.add("up")(lambda _: self.move(-1))
        self.keys.add("down")(lambda _: self.move(1))
        self.keys.add("pageup")(lambda _: self.turn_page(-1))
        self.keys.add("pagedown")(lambda _: self.turn_page(1))
        self.keys.add("enter")(lambda _: self.settle(self.index))
        for key in ("escape", "c-c", "c-d"):
            self.keys.add(key, eager=True)(lambda _: self.settle(None))

    def move(self, rows: int) -> None:
        self.index = max(0, min(self.index + rows, len(self.rows) - 1))

    def turn_page(self, pages: int) -> None:
        self.move(pages * self.page)

    def settle(self, index: int | None) -> None:
        if not self.chosen.done():
            self.chosen.set_result(index)

    def lines(self) -> list[Text]:
        place = f"{self.index + 1} of {len(self.rows):,} · " if len(self.rows) > self.page else ""
        return [
            *self.screen.wrap(Text(self.title, "bold")),
            *self.body(),
            *self.screen.wrap(Text(place + self.hint, "muted")),
        ]

    def body(self) -> list[Text]:
        return self.listing(self.screen.width, self.page)

    def listing(self, width: int, height: int) -> list[Text]:
        top = max(0, min(self.index - height // 2, len(self.rows) - height))
        return [
            fit(Text(f"▸ {self.label(row, width - 2)}", "accent"), width)
            if row == self.index
            else fit(Text(f"  {self.label(row, width - 2)}"), width)
            for row in range(top, min(top + height, len(self.rows)))
        ]

    def label(self, row: int, width: int) -> str:
        return self.rows[row]

    async def alone(self) -> int | None:
        """Ask while no session is on the screen."""
        control = FormattedTextControl(lambda: self.screen.formatted(self.lines()))
        window = Window(control, dont_extend_height=True, always_hide_cursor=True)
        app = self.screen.application(Layout(window), self.keys)
        self.chosen.add_done_callback(lambda _: app.exit())
        await self.screen.run(app)
        return self.chosen.result()


class SessionPicker(Chooser):
    def __init__(self, screen: Screen, sessions: Sequence[SessionInfo], current: str = "") -> None:
        """Sessions in which nothing was said are left out, and so are those of subagents."""
        own = (info for info in sessions if info.kind in ("task", "unattended"))
        listed = [info for info in own if info.first_prompt or info.session_id == current]
        if not (tree := list(as_tree(listed))):
            raise SetupError("this project has no session yet; start one with `cake`")
        self.ids = [info.session_id for _, info in tree]
        rows = [_session_row(depth, info, info.session_id == current) for depth, info in tree]
        start = self.ids.index(current) if current in self.ids else 0
        super().__init__(screen, "Sessions of this project", rows, start)


def _session_row(depth: int, info: SessionInfo, is_current: bool) -> str:
    began = local_time(info.timestamp)
    branch = "  " * (min(depth, 8) - 1) + "└ " if depth else ""
    here = "(this one) " if is_current else ""
    here += f"({info.name}) " if info.name else ""
    here += "(unattended) " if info.kind == "unattended" else ""
    return one_line(f"{branch}{info.session_id[:8]}  {began}  {here}{info.first_prompt}", 300)
