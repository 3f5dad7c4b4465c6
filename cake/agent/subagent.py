"""The Agent tool: a focused task in a child session with a fresh context."""

from collections.abc import Awaitable, Callable

from pydantic import Field

from cake.agent import events
from cake.core.gate.tool import CallContext, Output
from cake.errors import CakeError, LimitError, ToolError
from cake.text import one_line
from cake.tools.arguments import Arguments, TypedTool


class SubagentArgs(Arguments):
    task: str = Field(description="Everything it needs to know.", min_length=1)


class Subagent(TypedTool[SubagentArgs]):
    name = "Agent"
    description = (
        "Hand a focused task to a fresh agent with your tools and files but not your history, and"
        " get its answer. Several in one reply run at the same time."
    )
    arguments = SubagentArgs
    category = "agent"
    usable_read_only = True
    concurrent = True
    # Each of the child's own calls waits for the snapshot and is checked afterwards.
    writes = False

    def __init__(self, delegate: Callable[[str, events.Emit], Awaitable[str]]) -> None:
        self._delegate = delegate

    def describe(self, args: SubagentArgs) -> str:
        return args.task

    async def run(self, args: SubagentArgs, call: CallContext) -> Output:
        def report(event: events.Event) -> None:
            match event:
                case events.ToolFinished():
                    subject = one_line(event.subject, 100)
                    call.on_output(f"{event.name} {subject} ({one_line(event.summary, 100)})\n")
                case events.Verdict() if event.verdict in ("warn", "block"):
                    call.on_output(f"judge: {event.verdict}: {one_line(event.message or '')}\n")
                case events.ToolProgress() if event.name == self.name:
                    call.on_output(event.text)
                case events.Notice():
                    call.on_output(f"{event.text}\n")

        try:
            return Output(await self._delegate(args.task, report), "answered")
        except LimitError:
            raise
        except CakeError as error:
            raise ToolError(f"the subagent failed: {error}") from error
