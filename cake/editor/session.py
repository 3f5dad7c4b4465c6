"""One of the editor's sessions: opening it, its prompts, its mode and its model."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from acp import schema
from acp.core import AgentSideConnection

from cake.agent import events, slash
from cake.agent.resources import Operator
from cake.agent.session import Busy, Session
from cake.agent.start import start_session
from cake.agent.stream import EarlierSession, Stream
from cake.config.options import Mode, Options
from cake.config.project import Project
from cake.core.trust.config import load_trusted
from cake.core.trust.record import TrustChange, approve
from cake.core.trust.scan import TrustScan
from cake.editor import prompts
from cake.editor.commands import COMMANDS, EditorCommands
from cake.editor.diffs import changed_files
from cake.editor.feed import EditorFeed
from cake.editor.thread import EditorThread
from cake.errors import CakeError
from cake.presentation.events import missing_walls
from cake.presentation.trust import trust_question
from cake.store.sessions import session_path
from cake.text import one_line, plural

StopReason = Literal["end_turn", "max_tokens", "max_turn_requests", "cancelled"]

_STOP_REASONS: dict[str, StopReason] = {
    "success": "end_turn",
    "interrupted": "cancelled",
    "cut_off": "max_tokens",
    "limit_exceeded": "max_turn_requests",
}
_MODES = {
    "plan": "The project is read-only until you accept a plan",
    "direct": "Changes go straight to your files; /undo takes them back",
    "staged": "Changes wait until you /apply them",
    "ephemeral": "Changes are dropped when the session ends",
    "read-only": "Nothing can be changed",
}
_SANDBOX_MODES: dict[str, Mode] = {"direct": "bind", "staged": "overlay"}


class _NeedsConsent(Exception):
    """Start-up cannot wait for an answer, so it stops here and is begun again."""

    def __init__(self, title: str, text: str, agree: Callable[[], object]) -> None:
        self.title, self.text, self.agree = title, text, agree


class EditorSession:
    """If opening needs consent, it is put off until the first prompt, where editors can ask."""

    def __init__(
        self, connection: AgentSideConnection, session_id: str, project: Project, options: Options
    ) -> None:
        self.id, self.project = session_id, project
        self.thread = EditorThread(connection, session_id)
        self._options = options
        self._feed = EditorFeed(self.thread, project.cwd)
        self._commands = EditorCommands(self._feed)
        self._session: Session | None = None
        self._model, self._models = "", list[str]()
        self._agreed: set[str] = set()
        self._lock = asyncio.Lock()
        """Held for all but the wait for a task's end."""
        self._opening: asyncio.Task[Session] | None = None
        self._work: asyncio.Future[events.TaskComplete] | None = None
        """Ends with the last task that the open prompts have started."""
        self._cancels = 0
        self._cancelled_work: asyncio.Future[events.TaskComplete] | None = None
        self._closed = False
        self._announced: dict[str, Any] = {}

    async def open(self) -> None:
        async with self._lock:
            await self._open_without_asking()

    async def aclose(self) -> None:
        self._closed = True
        await self.cancel()
        if self._opening:
            await asyncio.wait([self._opening])
        async with self._lock:
            try:
                await self._end()
            finally:
                self.thread.close()

    async def replay(self) -> None:
        """From the transcript, so that it needs neither trust nor a sandbox."""
        async with self._lock:
            if self._work:
                raise Busy

            def read() -> list[events.Event]:
                return EarlierSession(self.id, self.project).replay(Stream(self.id, None))

            past = await asyncio.to_thread(read)
            with self.thread.ahead():
                self._feed.replay(past)
            self._announced.clear()
            self.thread.start()
            await self._announce()

    async def prompt(self, blocks: Sequence[Any]) -> StopReason:
        """One that comes during a task joins it, and both are answered when the work ends."""
        cancels, done = self._cancels, None

        def is_cancelled() -> bool:
            return self._closed or self._cancels != cancels

        try:
            async with self._lock:
                work = None if is_cancelled() else await self._begin(blocks, is_cancelled)
            if work:
                done = await asyncio.shield(work)
        except asyncio.CancelledError:
            await self.cancel()
            raise
        except CakeError:
            if not is_cancelled():
                await self.thread.flush()
                raise
        async with self._lock:
            await self._show_changes()
            await self._announce()
        if is_cancelled():
            return "cancelled"
        if done and done.subtype not in _STOP_REASONS:
            raise CakeError(done.error)
        return _STOP_REASONS[done.subtype] if done else "end_turn"

    async def cancel(self) -> None:
        self._cancels += 1
        self._cancelled_work = self._work
        self.thread.withdraw_questions()
        if self._opening and not self._opening.cancelling():
            self._opening.cancel()
        if self._session:
            await self._session.interrupt()

    async def choose(self, what: str, value: str) -> None:
        async with self._lock:
            try:
                offered = {"mode": self._modes(), "model": self._models}.get(what)
                if not offered or value not in offered:
                    choices = f"choose from {', '.join(offered)}" if offered else "there is none"
                    raise CakeError(f"no {one_line(what, 40)} {one_line(value, 40)}; {choices}")
                if value == (self._mode() if what == "mode" else self._model):
                    return
                if self._work or self._closed:
                    raise Busy
                if what == "mode":
                    await self._set_mode(value)
                elif self._session:
                    await self._session.use_model(value)
            except CakeError as error:
                # Editors put the selector back without a word.
                self.thread.say(f"Not changed: {error}")
                raise
            finally:
                await self._announce()

    def choices(self) -> dict[str, Any]:
        """The mode in both forms, since editors read one or the other, and the model."""
        modes, current = self._modes(), self._mode()
        names = {mode: {"name": mode.capitalize(), "description": _MODES[mode]} for mode in modes}
        options = [_selector("mode", current, names)]
        if self._models:
            options.append(_selector("model", self._model, {m: {"name": m} for m in self._models}))
        offered = [schema.SessionMode.model_validate({"id": m, **names[m]}) for m in modes]
        state = schema.SessionModeState(current_mode_id=current, available_modes=offered)
        return {"modes": state, "config_options": options}

    def _writing_mode(self) -> str:
        access, mode = self._options.sandbox, self._options.sandbox_mode
        if self._session:
            settings = self._session.resources.settings
            access, mode = settings.access, settings.sandbox.mode
        if access == "read-only":
            return "read-only"
        return {"overlay": "staged", "ephemeral": "ephemeral"}.get(mode or "", "direct")

    def _mode(self) -> str:
        planning = self._session.resources.sandbox.planning if self._session else self._options.plan
        return "plan" if planning else self._writing_mode()

    def _modes(self) -> list[str]:
        """No mode loosens what the settings forbid."""
        writing = self._writing_mode()
        return ["plan", *(_SANDBOX_MODES if writing in _SANDBOX_MODES else [writing])]

    async def _set_mode(self, mode: str) -> None:
        session, before = self._session, replace(self._options, plan=self._mode() == "plan")
        if session and mode in ("plan", self._writing_mode()):
            await session.set_plan_mode(mode == "plan")
            return
        if session and (pending := await session.resources.sandbox.pending_changes()):
            raise CakeError(f"{plural(pending, 'staged change')} must go first: /apply or /discard")
        # The mode is part of the settings, so the session is closed and resumed.
        await self._end()
        sandbox_mode = _SANDBOX_MODES.get(mode, before.sandbox_mode)
        self._options = replace(before, plan=mode == "plan", sandbox_mode=sandbox_mode)
        try:
            await self._open_without_asking()
        except CakeError:
            self._options = before
            await self._open_without_asking()
            raise

    async def _open_without_asking(self) -> None:
        try:
            await self._start()
        except _NeedsConsent:
            if session_path(self.id).exists():  # So that the editor shows its mode meanwhile.
                self._options = EarlierSession(self.id, self.project).carry_on(self._options)
        await self._announce(flush=False)

    async def _open_asking(self) -> Session:
        while True:
            try:
                return await self._start()
            except _NeedsConsent as needed:
                if not await self.thread.confirm(needed.title, needed.text, is_lasting=True):
                    raise CakeError(
                        f'nothing ran, as "{needed.title}" was denied; the next prompt asks again'
                    ) from None
                needed.agree()

    async def _start(self) -> Session:
        def ask_trust(scan: TrustScan, changes: list[TrustChange]) -> bool:
            # A yes is for the bytes that were read now, whatever they become meanwhile.
            agree = partial(approve, scan.files, changes)
            raise _NeedsConsent("Trust this project", trust_question(scan, changes), agree)

        def confirm(text: str) -> bool:
            if text not in self._agreed:
                raise _NeedsConsent("Start this session", text, partial(self._agreed.add, text))
            return True

        def say(text: str) -> None:
            loop.call_soon_threadsafe(self.thread.say, text)

        loop = asyncio.get_running_loop()
        options = replace(self._options, resume=self.id if session_path(self.id).exists() else None)
        load_trusted(self.project, options, ask_trust)
        operator = Operator(say, confirm, patience=None)
        session = await start_session(self.project, options, operator, new_id=self.id)
        self._session = session
        session.subscribe(self._feed.hear)
        session.subscribe(partial(self._hear, session))
        for warning in missing_walls(session.resources.walls).values():
            operator.warn(warning)
        status = await session.status()
        if self._model != status.model and self._model in status.models:
            await session.use_model(self._model)
        return session

    async def _end(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.aclose()

    async def _begin(
        self, blocks: Sequence[Any], is_cancelled: Callable[[], bool]
    ) -> asyncio.Future[events.TaskComplete] | None:
        line = prompts.typed_line(blocks, self.project.cwd)
        if self._work and self._work is self._cancelled_work:
            await asyncio.wait([self._work])
        if not (session := self._session):
            self._opening = asyncio.create_task(self._open_asking())
            await asyncio.wait([self._opening])
            if self._opening.cancelled():
                return None
            session = self._opening.result()
            await self._announce()
        while slash.parse(line)[0] in COMMANDS:
            if not (line := await self._commands.run(session, line, busy=bool(self._work))):
                return None
            await self._announce()
        text = slash.prompt_for(line, session.resources.slash_commands(), COMMANDS)
        files, attached = await prompts.attachments(blocks, session.resources, self.thread.say)
        text, images = "\n\n".join([text, *files]).strip(), await session.load_images(attached)
        if not (text or images):
            raise CakeError("the prompt is empty")
        if is_cancelled():
            return None
        text = text or "Look at this."
        if not session.steer(text, self._commands.until, images):
            session.start(text, until=self._commands.until, images=images)
        self._work = self._work or asyncio.get_running_loop().create_future()
        return self._work

    def _hear(self, session: Session, event: events.Event) -> None:
        def settle(done: events.TaskComplete) -> None:
            if self._work and not session.busy:
                self._work.set_result(done)
                self._work = None

        match event:
            case events.Question():
                self._feed.ask(event, session.permissions)
            case events.TaskComplete():
                # By then, a prompt that came too late for this task has started the next.
                asyncio.get_running_loop().call_soon(settle, event)
                if event.subtype in ("cut_off", "limit_exceeded"):
                    self.thread.say(f"Stopped: {event.error}")

    async def _show_changes(self) -> None:
        """Those that no call has shown, such as a command's."""
        if self._session and self._feed.has_changes:
            reading = partial(changed_files, self.project, last=True)
            self._feed.show_new_changes(await self._session.inspect(reading))

    async def _announce(self, *, flush: bool = True) -> None:
        """Sends what has changed of the session's state."""
        own, updates = dict[str, str](), list[Any]()
        if self._session:
            status = await self._session.status()
            own, self._model, self._models = status.commands, status.model, status.models
            if status.context_tokens and status.context_window:
                cost = status.cost or {}
                is_known = isinstance(cost.get("total"), int | float)
                updates.append(
                    schema.UsageUpdate(
                        used=status.context_tokens,
                        size=status.context_window,
                        cost=schema.Cost(amount=cost["total"], currency="USD")
                        if is_known
                        else None,
                    )
                )
        updates += [
            schema.AvailableCommandsUpdate(available_commands=self._commands.offered(own)),
            schema.CurrentModeUpdate(current_mode_id=self._mode()),
            schema.ConfigOptionUpdate(config_options=self.choices()["config_options"]),
        ]
        for update in updates:
            if self._announced.get(update.session_update) != update:
                self._announced[update.session_update] = update
                self.thread.send(update)
        if flush:
            await self.thread.flush()


def _selector(
    name: str, current: str, options: dict[str, dict[str, str]]
) -> schema.SessionConfigOptionSelect:
    return schema.SessionConfigOptionSelect.model_validate(
        {
            "id": name,
            "name": name.capitalize(),
            "category": name,
            "currentValue": current,
            "options": [{"value": value, **words} for value, words in options.items()],
        }
    )
