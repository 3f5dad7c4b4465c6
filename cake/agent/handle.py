"""All that an interactive front end needs of a session, whether it runs here or on a server."""

from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, Protocol

from cake.agent.attachments import Attachment
from cake.agent.events import Decision, Event, Json
from cake.agent.rewind import Moment
from cake.core.changes.results import Revision
from cake.store.sessions import SessionInfo
from cake.tools.jobs import UserAction


class Status(NamedTuple):
    """Plain JSON throughout."""

    session_id: str
    cwd: str
    model: str
    models: list[str]
    walls: Json
    """As in `TaskStart.sandbox`."""
    busy: bool
    pending_changes: int
    context_tokens: int
    context_window: int | None
    skills: dict[str, str]
    """Descriptions by name."""
    extension_tools: dict[str, str]
    """Descriptions of toolbox and MCP tools by name."""
    commands: dict[str, str]
    """The Markdown of the user's own slash commands by name."""
    rules: list[str]
    """Remembered approvals, in the order that `revoke` counts them."""
    planning: bool = False
    takes_messages: bool = False
    """Whether `send` would add to the running task."""
    cost: Json | None = None
    """Of the whole session, as in `TaskComplete.cost`."""


class Handle(Protocol):
    """Failures are `CakeError`s. Only `switch` changes which session the handle is on."""

    def events(self) -> AsyncIterator[Event]:
        """The session's stored past, then each event as it happens. Ends at `switch` or closing."""

    async def status(self) -> Status: ...

    async def send(
        self, prompt: str, until: str | None = None, images: Sequence[Attachment] = ()
    ) -> None:
        """Starts a task and returns. Every task that starts ends with a `TaskComplete` event.

        During a task, the prompt joins the model's next request, or else starts the next task.
        `until` replaces the session's check for this task, and the empty string leaves it out.
        """

    async def interrupt(self) -> None: ...

    async def answer(self, question_id: str, decision: Decision, advice: str = "") -> None: ...

    async def revoke(self, rule_index: int) -> None: ...

    async def changes(self) -> Json:
        """What `cake diff --json` prints."""

    async def patch(self, paths: Sequence[str] = ()) -> str: ...

    async def revise(
        self,
        action: Revision,
        paths: Sequence[str] = (),
        *,
        slash: bool = False,
        commands: int | None = None,
    ) -> list[str]: ...

    async def moments(self) -> list[Moment]:
        """What `rewind` can go back to, oldest first."""

    async def rewind(self, moment: str, *, files: bool, conversation: bool) -> list[str]:
        """Goes back to just before a moment, and says what that did to the files."""

    async def jobs(self, action: UserAction = "list", number: int | None = None) -> list[str]:
        """Lists the background jobs, or shows or stops one, by default the latest."""

    async def set_plan_mode(self, on: bool) -> None:
        """Ends background processes, since it builds the sandbox anew."""

    async def compact(self) -> None: ...

    async def use_model(self, name: str) -> None: ...

    async def sessions(self) -> list[SessionInfo]: ...

    async def switch(self, *, resume: str | None = None, fork: str | None = None) -> None:
        """Moves to a stored session, to a fork of one, or with neither to a new one."""
