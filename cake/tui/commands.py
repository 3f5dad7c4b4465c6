"""Carries out the slash commands in the terminal."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping

from rich.text import Text

from cake.agent import slash
from cake.agent.handle import Handle
from cake.agent.plan import ACCEPTED
from cake.errors import CakeError
from cake.presentation.cost import cost_lines
from cake.text import one_line
from cake.tui.chooser import Chooser, SessionPicker
from cake.tui.review import ReviewCommands
from cake.tui.saved import choose_theme, chosen_theme
from cake.tui.theme import theme_names
from cake.tui.view import LiveArea

_KEYS = {
    "Enter": "Send. While the agent works, the model gets it with its next request",
    "!COMMAND": "Run it as you, outside the sandbox, and show the model its output",
    "Shift-Tab": "Enter or leave plan mode",
    "\\ Enter": "New line; so is Alt-Enter",
    "Esc": "Interrupt the task and keep the session",
    "Ctrl-G": "Edit the draft in $EDITOR",
    "Ctrl-T": "Show or hide thinking",
    "↑ ↓": "Earlier prompts; Ctrl-R searches them",
    "@ Tab": "Complete a path",
    "Ctrl-D": "Leave",
}


class Commands:
    def __init__(
        self,
        handle: Handle,
        view: LiveArea,
        switch: Callable[[str | None, str | None], Awaitable[None]],
        leave: Callable[[str], Awaitable[None]],
    ) -> None:
        self._handle = handle
        self._view = view
        self._screen = view.screen
        self._switch = switch
        self.compacting: asyncio.Task[None] | None = None
        self.until: str | None = None
        """What `/until` has put in place of the session's check."""
        review = ReviewCommands(handle, view)
        self.built_in: dict[str, Callable[[str], Awaitable[None]]] = {
            "help": self._help,
            "diff": review.diff,
            "overlay": review.overlay,
            "apply": review.apply,
            "discard": review.discard,
            "undo": review.undo,
            "redo": review.redo,
            "rewind": review.rewind,
            "plan": self._plan,
            "accept": self._accept,
            "new": lambda _: switch(None, None),
            "sessions": self._sessions,
            "fork": self._fork,
            "model": self._model,
            "until": self._until,
            "compact": self._compact,
            "jobs": self._jobs,
            "cost": self._cost,
            "rules": self._rules,
            "skills": self._skills,
            "mcp": self._tools,
            "thinking": self._thinking,
            "theme": self._theme,
            "quit": leave,
        }

    def meanings(self) -> dict[str, str]:
        return {name: command.meaning for name, command in slash.BUILT_IN.items()} | self._own()

    def arguments(self, name: str) -> Iterable[str]:
        return {"model": self._view.status.models, "theme": theme_names()}.get(name, [])

    def prompt_for(self, line: str) -> str:
        return slash.prompt_for(line, self._view.status.commands, self.built_in)

    async def run(self, name: str, argument: str) -> None:
        command, busy = slash.BUILT_IN[name], self._view.status.busy
        command.check_use(name, argument, busy=busy, busy_advice="; Esc interrupts it")
        await self.built_in[name](argument)

    def _own(self) -> dict[str, str]:
        return slash.own_meanings(self._view.status.commands, self.built_in)

    def _list(self, meanings: Mapping[str, str], if_none: str = "") -> None:
        names = [one_line(name, 40) for name in meanings]
        width = min(max(map(len, names), default=0), self._screen.width // 3)
        for name, meaning in zip(names, meanings.values(), strict=True):
            words = Text(one_line(" ".join(meaning.split()), 300))
            self._screen.show(self._screen.wrap(words, Text(f"  {name:<{width}}  ", "accent")))
        if not meanings:
            self._screen.say(if_none)

    async def _help(self, _: str) -> None:
        usage = {f"/{name} {c.argument}": c.meaning for name, c in slash.BUILT_IN.items()}
        self._list(usage | {f"/{name}": meaning for name, meaning in self._own().items()})
        self._screen.gap()
        self._list(_KEYS)

    async def _cost(self, _: str) -> None:
        for line in cost_lines((await self._handle.status()).cost or {}):
            self._screen.say(line)

    async def _plan(self, prompt: str) -> None:
        await self._handle.set_plan_mode(bool(prompt) or not self._view.status.planning)
        if prompt:
            self._view.queued.appendleft(prompt)

    async def _accept(self, _: str) -> None:
        if not self._view.status.planning:
            raise CakeError(slash.NO_PLAN)
        await self._handle.set_plan_mode(False)
        self._view.queued.appendleft(ACCEPTED)

    async def _skills(self, _: str) -> None:
        self._list(self._view.status.skills, slash.NO_SKILLS)

    async def _tools(self, _: str) -> None:
        self._list(self._view.status.extension_tools, slash.NO_EXTENSION_TOOLS)

    async def _until(self, command: str) -> None:
        self.until, sentence = slash.until_check(command)
        self._screen.say(sentence)

    async def _thinking(self, _: str) -> None:
        self._view.feed.toggle_thinking()

    async def _theme(self, name: str) -> None:
        if name:
            self._screen.use_theme(name)
            choose_theme(name)
        for known in theme_names():
            chosen = known == chosen_theme()
            self._screen.say(f"{'*' if chosen else ' '} {known}", "accent" if chosen else "muted")

    async def _model(self, name: str) -> None:
        if not name:
            models, current = self._view.status.models, self._view.status.model
            start = models.index(current) if current in models else 0
            chooser = Chooser(self._screen, "Model", [one_line(m) for m in models], start)
            if (row := await self._view.choose(chooser)) is None:
                return
            name = models[row]
        if name != self._view.status.model:
            await self._handle.use_model(name)
        self._screen.say(f"The model is {name}.")

    async def _compact(self, _: str) -> None:
        before = self._view.status.context_tokens
        self.compacting = work = asyncio.create_task(self._handle.compact())
        try:
            await asyncio.wait([work])
        finally:
            work.cancel()
        if work.cancelled():
            raise CakeError("interrupted, so the conversation is as it was")
        work.result()
        if (await self._handle.status()).context_tokens == before:
            self._screen.say(slash.TOO_LITTLE_TO_COMPACT)

    async def _jobs(self, argument: str) -> None:
        self._screen.say("\n".join(await slash.job_lines(self._handle, argument)), "none")

    async def _rules(self, _: str) -> None:
        if not (rules := self._view.status.rules):
            self._screen.say(slash.NO_RULES)
            return
        self._list({str(number): rule for number, rule in enumerate(rules, 1)})
        rows = [f"Revoke {number}: {one_line(rule, 300)}" for number, rule in enumerate(rules, 1)]
        chooser = Chooser(self._screen, "Remembered approvals", ["Keep them all", *rows])
        if row := await self._view.choose(chooser):
            # `cake rules` in a shell may have renumbered them meanwhile.
            if (rule := rules[row - 1]) in (current := (await self._handle.status()).rules):
                await self._handle.revoke(current.index(rule))
            self._screen.say(f"Revoked: {one_line(rule, 300)}", "success")

    async def _sessions(self, name: str) -> None:
        current = self._view.status.session_id
        if not name:
            picker = SessionPicker(self._screen, await self._handle.sessions(), current)
            row = await self._view.choose(picker)
            name = current if row is None else picker.ids[row]
        if name != current:
            await self._switch(name, None)

    async def _fork(self, prompt: str) -> None:
        await self._switch(None, self._view.status.session_id)
        if prompt:
            self._view.queued.appendleft(prompt)
