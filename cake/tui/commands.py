"""The slash commands: the built-in ones, and the user's own from Markdown files."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from rich.text import Text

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

# A second slash makes it a path, as in "/etc/hosts is wrong".
_COMMAND = re.compile(r"/([^\s/]+)(?:\s+(.*))?", re.DOTALL)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n([\w-]+:.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_JOB_LINES = 40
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


class SlashCommand(NamedTuple):
    run: Callable[[str], Awaitable[None]]
    meaning: str
    argument: str = ""
    while_busy: bool = False


def parse(line: str) -> tuple[str, str]:
    """A slash command's name and argument. The name is empty for an ordinary prompt."""
    found = _COMMAND.fullmatch(line)
    return (found[1], found[2] or "") if found else ("", line)


def expand(markdown: str, argument: str) -> str:
    header = _FRONT_MATTER.match(markdown)
    body = markdown[header.end() if header else 0 :].strip()
    if "$ARGUMENTS" in body:
        return body.replace("$ARGUMENTS", argument).strip()
    return f"{body}\n\n{argument}".strip()


def _meaning(markdown: str) -> str:
    header = _FRONT_MATTER.match(markdown)
    stated = header and re.search(r"^description:(.*)", header[1], re.MULTILINE)
    return stated[1].strip(" \"'") if stated else expand(markdown, "…").partition("\n")[0]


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
        self.built_in = {
            "help": SlashCommand(self._help, "List commands and keys", "", True),
            "diff": SlashCommand(review.diff, "Show what this session changed", "[PATH…]", True),
            "overlay": SlashCommand(review.overlay, "List the changed paths", "", True),
            "apply": SlashCommand(review.apply, "Bring staged changes into the project", "[PATH…]"),
            "discard": SlashCommand(review.discard, "Drop staged changes", "[PATH…]"),
            "undo": SlashCommand(
                review.undo,
                "Revert the latest prompt, or N writing calls",
                "[--commands N] [PATH…]",
            ),
            "redo": SlashCommand(review.redo, "Take back the latest undo", "[PATH…]"),
            "rewind": SlashCommand(review.rewind, "Go back in the files, the conversation or both"),
            "plan": SlashCommand(self._plan, "Enter or leave read-only plan mode", "[PROMPT]"),
            "accept": SlashCommand(self._accept, "Leave plan mode and carry out the plan"),
            "new": SlashCommand(lambda _: switch(None, None), "Start a new session"),
            "sessions": SlashCommand(self._sessions, "Move to another session", "[ID]"),
            "fork": SlashCommand(self._fork, "Go on in a copy of this session", "[PROMPT]"),
            "model": SlashCommand(self._model, "Change the model", "[NAME]"),
            "until": SlashCommand(self._until, "Set a check for later tasks", "CMD | off", True),
            "compact": SlashCommand(self._compact, "Summarise old turns to make room"),
            "jobs": SlashCommand(self._jobs, "List jobs, or show or stop one", "[stop] [ID]", True),
            "cost": SlashCommand(self._cost, "Show what this session has cost", "", True),
            "rules": SlashCommand(self._rules, "List or revoke remembered approvals"),
            "skills": SlashCommand(self._skills, "List the skills on offer", "", True),
            "mcp": SlashCommand(self._tools, "List MCP and toolbox tools", "", True),
            "thinking": SlashCommand(self._thinking, "Show or hide the model's thinking", "", True),
            "theme": SlashCommand(self._theme, "List themes, or choose one", "[NAME]", True),
            "quit": SlashCommand(leave, "Leave", "", True),
        }

    def meanings(self) -> dict[str, str]:
        return {name: command.meaning for name, command in self.built_in.items()} | self._own()

    def arguments(self, name: str) -> Iterable[str]:
        return {"model": self._view.status.models, "theme": theme_names()}.get(name, [])

    def prompt_for(self, line: str) -> str:
        name, argument = parse(line)
        if not name:
            return line
        if name not in self._view.status.commands:
            close = get_close_matches(name, self.meanings(), 1)
            way_out = f"did you mean /{close[0]}?" if close else "/help lists them"
            raise CakeError(f"there is no command /{one_line(name, 40)}; {way_out}")
        if not (prompt := expand(self._view.status.commands[name], argument)):
            raise CakeError(f"{name}.md is empty; write the prompt in it")
        return prompt

    async def run(self, name: str, argument: str) -> None:
        command = self.built_in[name]
        if argument and not command.argument:
            raise CakeError(f"/{name} takes no argument")
        if self._view.status.busy and not command.while_busy:
            raise CakeError(f"/{name} has to wait for the running task; Esc interrupts it")
        await command.run(argument)

    def _own(self) -> dict[str, str]:
        """A file cannot take the name of a built-in command, such as /undo."""
        own = self._view.status.commands
        return {name: _meaning(text) for name, text in own.items() if name not in self.built_in}

    def _list(self, meanings: Mapping[str, str], if_none: str = "") -> None:
        names = [one_line(name, 40) for name in meanings]
        width = min(max(map(len, names), default=0), self._screen.width // 3)
        for name, meaning in zip(names, meanings.values(), strict=True):
            words = Text(one_line(" ".join(meaning.split()), 300))
            self._screen.show(self._screen.wrap(words, Text(f"  {name:<{width}}  ", "accent")))
        if not meanings:
            self._screen.say(if_none)

    async def _help(self, _: str) -> None:
        usage = {f"/{name} {c.argument}": c.meaning for name, c in self.built_in.items()}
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
            raise CakeError("there is no plan to accept; /plan PROMPT asks for one")
        await self._handle.set_plan_mode(False)
        self._view.queued.appendleft(ACCEPTED)

    async def _skills(self, _: str) -> None:
        self._list(self._view.status.skills, "No skills are on offer.")

    async def _tools(self, _: str) -> None:
        self._list(self._view.status.extension_tools, "There are no MCP or toolbox tools.")

    async def _until(self, command: str) -> None:
        if not command:
            raise CakeError("/until needs a command, as in `/until make test`, or `off`")
        # As on the command line, it may come in quotes.
        quoted = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", command)
        self.until = "" if command == "off" else command[1:-1] if quoted else command
        rule = f"go on until `{one_line(self.until)}` passes" if self.until else "have no check"
        self._screen.say(f"From the next prompt, tasks {rule}.")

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
            self._screen.say("There is too little to compact.")

    async def _jobs(self, argument: str) -> None:
        if not (found := re.fullmatch(r"(stop)?\s*([0-9]{1,9})?", argument.strip())):
            raise CakeError("use /jobs, /jobs ID or /jobs stop ID")
        number = int(found[2]) if found[2] else None
        if found[1] or number is None:
            lines = await self._handle.jobs("stop" if found[1] else "list", number)
        else:
            lines = (await self._handle.jobs("output", number))[-_JOB_LINES:]
        self._screen.say("\n".join(one_line(line.expandtabs(4), 500) for line in lines), "none")

    async def _rules(self, _: str) -> None:
        if not (rules := self._view.status.rules):
            self._screen.say("No approvals are remembered.")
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
