"""Asks the user about a blocked command, a judge outage, a refused host or a push."""

import asyncio
from collections.abc import Callable

from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyPressEvent
from rich.cells import chop_cells
from rich.text import Text

from cake.agent.events import Decision, Question
from cake.presentation.verdicts import question_heading, question_title, ways_to_allow
from cake.text import one_line, plural, spelled_out
from cake.tui.chooser import Chooser
from cake.tui.composer import Composer
from cake.tui.screen import Screen

QUIET_SECONDS = 0.6

_ADVISE = 1
_ARMED_HINT = "↑↓ move · Enter choose · Esc interrupt the task"


def describe(screen: Screen, question: Question) -> list[Text]:
    """The whole command, each row behind a bar so that none can pass for cake's own words."""
    lines = screen.wrap(Text(question_heading(question), "bold"), Text("! ", "error"))
    for source in question.command.split("\n"):
        for row, piece in enumerate(chop_cells(spelled_out(source), screen.width - 4) or [""]):
            lines.append(Text.assemble(("  ┆ " if row else "  ┃ ", "error"), piece))
    lines += screen.wrap(Text(one_line(question.reason), "warning"), Text("  "))
    if question.hosts:
        lines += screen.wrap(Text(one_line(", ".join(question.hosts))), Text("  Hosts: "))
    return lines


class QuestionChooser(Chooser):
    """Keys go on reaching the draft, and count as an answer only after the keyboard has rested.

    Even then no letter or digit answers, and Enter alone can only deny.
    """

    def __init__(
        self, screen: Screen, question: Question, composer: Composer, redraw: Callable[[], None]
    ) -> None:
        host = question.kind == "host"
        self._choices: list[tuple[Decision, str]] = [
            ("deny", "Deny"),
            ("deny", "Deny, and tell the agent what to do instead"),
            *ways_to_allow(question).items(),
        ]
        self._composer = composer
        self._redraw = redraw
        self._armed = False
        self._moved = False
        self._timer: asyncio.TimerHandle | None = None
        self._draft: str | None = None
        """What the user was typing before the composer was lent for advice."""
        self._handled = False
        self._advice = ""
        title = question_title(question)
        if (rows := len(describe(screen, question))) > max(screen.height - 12, 5):
            title += f" It takes {plural(rows, 'row')}: scroll up and read them all."
        # Other calls can print below the question, so the title says which command is meant.
        title += "  " + one_line(", ".join(question.hosts) if host else question.command, 56)
        super().__init__(screen, title, [label for _, label in self._choices])
        self._wait_for_quiet()

    @property
    def advising(self) -> bool:
        return self._draft is not None

    async def answer(self) -> tuple[Decision, str]:
        try:
            return self._choices[await self.chosen or 0][0], self._advice
        finally:
            if self._timer:
                self._timer.cancel()
            self._stop_advising()

    def bind(self) -> None:
        armed = Condition(lambda: self._armed and not self.advising)
        advising = Condition(lambda: self.advising)
        # With a draft and no move, Enter is the end of a message, not an answer.
        meant = Condition(lambda: self._moved or not self._composer.text)
        self.keys.add("up", filter=armed)(lambda _: self.move(-1))
        self.keys.add("down", filter=armed)(lambda _: self.move(1))
        self.keys.add("enter", filter=armed & meant)(self._choose)
        self.keys.add("enter", filter=advising)(self._send_advice)
        self.keys.add("escape", filter=advising)(lambda _: self._stop_advising())

    def move(self, rows: int) -> None:
        self._handled = self._moved = True
        super().move(rows)

    def key_pressed(self) -> None:
        """Any key that was not a move shows that the user is typing something else."""
        if not self._handled and not self.advising:
            self._wait_for_quiet()
        self._handled = False

    def _wait_for_quiet(self) -> None:
        self._armed, self._moved, self.index = False, False, 0
        if self._timer:
            self._timer.cancel()
        # A timer, not a clock: keys that waited while the loop was busy are read before it fires.
        self._timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, self._arm)

    def _arm(self) -> None:
        self._armed = True
        self._redraw()

    def _choose(self, _: KeyPressEvent) -> None:
        if self.index == _ADVISE:
            self._draft, self._composer.text = self._composer.text, ""
        else:
            self.settle(self.index)

    def _send_advice(self, _: KeyPressEvent) -> None:
        self._advice = self._composer.text.strip()
        self._stop_advising()
        self.settle(_ADVISE)

    def _stop_advising(self) -> None:
        if self._draft is not None:
            self._composer.text, self._draft = self._draft, None

    def lines(self) -> list[Text]:
        if self.advising:
            return self.screen.wrap(
                Text("What should it do instead? Enter sends, Esc goes back.", "bold")
            )
        self.hint = _ARMED_HINT if self._armed else "Stop typing for a moment to answer."
        return super().lines()

    def body(self) -> list[Text]:
        if self._armed:
            return super().body()
        return [Text(f"  {row}", "muted") for row in self.rows[: self.page]]
