"""The interactive session: events go to the view, and what the user enters goes to the handle."""

import asyncio
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prompt_toolkit.filters import Condition, has_completions
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyPressEvent
from rich.text import Text

from cake.agent import events
from cake.agent.attachments import mentioned
from cake.agent.handle import Handle, Status
from cake.agent.slash import parse
from cake.client.client import RemoteSession
from cake.client.connection import ServerError, Unreachable
from cake.errors import INTERRUPTED, CakeError
from cake.presentation.verdicts import question_heading
from cake.store.log import as_cake_error
from cake.text import one_line
from cake.tui.commands import Commands
from cake.tui.composer import Composer, PromptCompleter, edit
from cake.tui.questions import QuestionChooser, describe
from cake.tui.review import ReviewCommands
from cake.tui.saved import PromptHistory
from cake.tui.screen import Screen
from cake.tui.shell import RunAsUser, ShellLine, run_line
from cake.tui.view import LiveArea, banner

_CHANGES_STATUS = (events.TaskStart, events.TurnUsage, events.Compacted, events.TaskComplete)
_SECOND_CTRL_C_SECONDS = 2
_LONGEST_STRETCH_SECONDS = 0.05


async def run(
    handle: Handle,
    screen: Screen | None = None,
    *,
    recorded: bool = True,
    shell: RunAsUser | None = None,
) -> int:
    """Until the user leaves. Without `recorded`, no prompt is written to the history file.

    Without `shell`, there is no `!command`.
    """
    try:
        await _Terminal(handle, screen or Screen(), await handle.status(), recorded, shell).run()
    except EOFError:
        return INTERRUPTED
    return 0


class _Terminal:
    def __init__(
        self,
        handle: Handle,
        screen: Screen,
        status: Status,
        recorded: bool,
        shell: RunAsUser | None,
    ) -> None:
        self._handle = handle
        self._screen = screen
        self._recorded = recorded
        self._shell = shell
        self._unsent: list[str] = []
        """They return to the draft when the task ends."""
        self._awaits_end = False
        """Whether a task was seen to run, so that its end is news and no replay."""
        self._ended: events.TaskComplete | None = None
        history = PromptHistory(status.cwd, screen.warn) if recorded else InMemoryHistory()
        completer = PromptCompleter(
            status.cwd, lambda: self._commands.meanings(), lambda n: self._commands.arguments(n)
        )
        self._composer = Composer(screen, history, completer, self._enter)
        self._view = LiveArea(screen, self._composer, status)
        self._commands: Commands = Commands(handle, self._view, self._switch, self._leave)
        self._wake_up = asyncio.Event()
        self._questions: dict[str, asyncio.Task[None]] = {}
        self._following: asyncio.Task[None] | None = None
        self._editing: asyncio.Task[None] | None = None
        self._finished_tasks: set[str] = set()
        """Those on the screen, which a fork inherits."""
        self._attached = isinstance(handle, RemoteSession)
        self._switching = False
        self._said_something = False
        self._last_ctrl_c = -float("inf")
        self._bind_keys()

    async def run(self) -> None:
        def start() -> None:
            self._open()
            self._spawn(self._serve())

        self._view.app.pre_run_callables.append(start)
        running = asyncio.create_task(self._screen.run(self._view.app))
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            # prompt_toolkit would wait for the user to leave the editor.
            for task in filter(None, (self._editing, running)):
                task.cancel()
            await asyncio.gather(running, return_exceptions=True)
            raise
        if self._recorded and self._said_something:
            verb = "attach --resume" if self._attached else "resume"
            self._screen.say(f"To go on: cake {verb} {self._view.status.session_id[:8]}")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that ends with the terminal, and ends the terminal if it fails."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                app = self._view.app
                if app.is_running and not app.is_done:
                    app.exit(exception=error)

        task = self._view.app.create_background_task(work)
        task.add_done_callback(ended)
        return task

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """One failed action does not cost the user the session."""
        try:
            yield
        except Exception as error:
            known = as_cake_error(error)
            self._screen.say(f"✗ {known}", "error")

    def _open(self) -> None:
        self._said_something = False
        self._screen.gap()
        self._screen.show(banner(self._screen, self._view.status))
        self._screen.gap()
        self._following = self._spawn(self._follow())

    async def _follow(self) -> None:
        rested, shown_before = time.monotonic(), False
        async for event in self._handle.events():
            if isinstance(event, events.TaskStart):
                self._said_something, shown_before = True, event.task_id in self._finished_tasks
            if not shown_before:
                with self._reporting():
                    self._view.feed.hear(event)
                self._track_questions(event)
                self._track_messages(event)
            if isinstance(event, events.TaskComplete):
                self._finished_tasks.add(event.task_id)
                shown_before = False
            if isinstance(event, _CHANGES_STATUS):
                self._wake_up.set()
            self._view.app.invalidate()
            # A backlog of events must not shut out keys and redraws.
            if time.monotonic() - rested > _LONGEST_STRETCH_SECONDS:
                await asyncio.sleep(0.001)
                rested = time.monotonic()
        if not self._switching:
            raise CakeError("the session was closed")

    def _track_questions(self, event: events.Event) -> None:
        match event:
            case events.Question():
                self._questions[event.question_id] = self._spawn(self._ask(event))
            case events.Answered() if asking := self._questions.pop(event.question_id, None):
                asking.cancel()
            case events.TaskStart() | events.TaskComplete():
                while self._questions:
                    self._questions.popitem()[1].cancel()

    def _track_messages(self, event: events.Event) -> None:
        sent = self._view.sent
        match event:
            case events.Said(role="user") | events.Unsent() if event.content in sent:
                sent.remove(event.content)
                if isinstance(event, events.Unsent):
                    self._unsent.append(event.content)
            case events.TaskStart():
                self._ended = None
            case events.TaskComplete():
                self._ended = event
                self._composer.give_back(self._unsent)
                self._unsent.clear()

    def _announce_end(self) -> None:
        """Once the work has stopped, and nothing that the user entered is left to do."""
        status = self._view.status
        if status.busy:
            self._awaits_end |= status.takes_messages
        elif self._awaits_end and (done := self._ended):
            self._awaits_end = False
            if status.planning and not done.is_error:
                self._screen.say("/accept carries out this plan, and a reply revises it.", "accent")
            if done.subtype != "interrupted":
                self._screen.notify(f"stopped: {done.error}" if done.is_error else "finished")

    async def _ask(self, question: events.Question) -> None:
        # A session that was killed at a question has stored it without an answer.
        if not (await self._handle.status()).busy:
            return
        async with self._view.keyboard():
            self._screen.gap()
            self._screen.show([*describe(self._screen, question), Text()])
            asking = QuestionChooser(
                self._screen, question, self._composer, self._view.app.invalidate
            )
            self._view.present(asking)
            self._screen.notify(question_heading(question))
            decision, advice = await asking.answer()
        del self._questions[question.question_id]
        with self._reporting():
            await self._handle.answer(question.question_id, decision, advice)
        if advice:
            self._screen.say(f"You said: {advice}")

    def _enter(self, line: str) -> None:
        self._view.queued.append(line)
        self._wake_up.set()

    async def _serve(self) -> None:
        """Acts on entered lines one at a time. Only built-in commands overtake a waiting one."""
        view, away = self._view, False
        while True:
            self._wake_up.clear()
            entered = len(view.queued)
            try:
                view.status, away = await self._handle.status(), False
            except (Unreachable, ServerError) as error:
                # The event stream waits for the server, and ends the terminal if it stays away.
                if not away:
                    self._screen.warn(str(error))
                away = True
            view.app.invalidate()
            if len(view.queued) > entered:
                continue  # The status is older than that line, and the task may have ended since.
            if line := self._next_line():
                view.queued.remove(line)
                with self._reporting():
                    await self._act(line)
                continue
            self._announce_end()
            # Another client's work can keep the session busy and end without an event.
            with suppress(TimeoutError):
                async with asyncio.timeout(1 if view.status.busy else None):
                    await self._wake_up.wait()

    def _next_line(self) -> str | None:
        status, queued = self._view.status, self._view.queued
        # A `!command` waits for the task, whose undo would otherwise take what it writes.
        is_command = bool(self._shell and queued and isinstance(queued[0], ShellLine))
        if queued and (not status.busy or (status.takes_messages and not is_command)):
            return queued[0]
        return next((line for line in queued if parse(line)[0] in self._commands.built_in), None)

    async def _send(self, line: str) -> None:
        prompt, sent = self._commands.prompt_for(line), self._view.sent
        # Only what was typed: a command file must not reach for files outside the sandbox.
        images = mentioned(line, self._view.status.cwd)
        if self._view.status.busy:
            sent.append(prompt)
        else:
            sent.clear()
            self._ended = None
        try:
            await self._handle.send(prompt, self._commands.until, images)
        except CakeError:
            if prompt in sent:
                sent.remove(prompt)
            raise
        self._awaits_end = True

    async def _run_shell_line(self, line: ShellLine) -> None:
        if not self._shell:
            raise CakeError(
                "!command does not work through a server; run it in a shell, or begin with \\! to"
                " send it as a message"
            )
        self._view.doing = "!"
        try:
            staged = bool(self._view.status.pending_changes)
            await run_line(self._screen, self._shell, line, staged=staged)
        finally:
            self._view.doing = ""

    async def _act(self, line: str) -> None:
        if isinstance(line, ShellLine):
            return await self._run_shell_line(line)
        name, argument = parse(line)
        if name not in self._commands.built_in:
            try:
                await self._send(line)
            except CakeError:
                self._composer.give_back([line])
                raise
            return None
        self._screen.gap()
        self._screen.show([Text.assemble(("> ", "accent"), (one_line(line, 200), "bold"))])
        self._view.doing = f"/{name}"
        try:
            await self._commands.run(name, argument)
        finally:
            self._view.doing = ""

    async def _switch(self, resume: str | None, fork: str | None) -> None:
        left = self._view.status
        self._switching = True
        try:
            await self._handle.switch(resume=resume, fork=fork)
            assert self._following is not None
            await self._following
        finally:
            self._switching = False
        if not fork:
            self._finished_tasks.clear()
        if left.pending_changes:
            name = left.session_id[:8]
            self._screen.say(f"Session {name} keeps its staged changes; /sessions {name} returns.")
        self._view.status = await self._handle.status()
        self._open()

    async def _leave(self, _: str) -> None:
        with suppress(Unreachable):
            if self._attached and (await self._handle.status()).busy:
                self._screen.say("The task goes on in the server.")
            else:
                await self._interrupt()
                while (await self._handle.status()).busy:
                    await asyncio.sleep(0.05)
                if not await ReviewCommands(self._handle, self._view).before_leaving():
                    return
        self._view.queued.clear()
        self._view.app.exit()

    async def _interrupt(self) -> None:
        """What was waiting returns to the draft, since it was written for a task that went on."""
        self._composer.give_back(self._view.queued)
        self._view.queued.clear()
        if self._commands.compacting:
            self._commands.compacting.cancel()
        with self._reporting():
            await self._handle.interrupt()

    async def _edit(self) -> None:
        async with self._view.keyboard():
            with self._reporting():
                self._composer.text = await edit(self._composer.text)

    def _bind_keys(self) -> None:
        add, composer = self._view.keys.add, self._composer
        add("escape")(self._escape)
        add("c-c")(self._ctrl_c)
        add("c-d", filter=Condition(lambda: not composer.text))(lambda _: self._enter("/quit"))
        add("c-g", filter=Condition(lambda: not self._view.asking))(self._ctrl_g)
        add("c-t")(lambda _: self._view.feed.toggle_thinking())
        add("s-tab", filter=~has_completions)(lambda _: self._enter("/plan"))
        add("c-z")(lambda event: event.app.suspend_to_background())

    def _ctrl_g(self, _: KeyPressEvent) -> None:
        if not self._editing or self._editing.done():
            self._editing = self._spawn(self._edit())

    def _escape(self, _: KeyPressEvent) -> None:
        if self._composer.buffer.complete_state:
            self._composer.buffer.cancel_completion()
        else:
            self._spawn(self._interrupt())

    def _ctrl_c(self, _: KeyPressEvent) -> None:
        if self._composer.text:
            self._composer.buffer.reset(append_to_history=True)
        elif self._view.status.busy or self._view.doing:
            self._spawn(self._interrupt())
        elif time.monotonic() - self._last_ctrl_c < _SECOND_CTRL_C_SECONDS:
            self._enter("/quit")
        else:
            self._last_ctrl_c = time.monotonic()
            self._screen.say("Ctrl-C again leaves.")
