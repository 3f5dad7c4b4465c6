"""The agent loop: ask the model, answer its calls, repeat until it speaks without one."""

import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cake.agent import events, text_calls
from cake.agent.context.window import ContextWindow
from cake.agent.cost import Spender
from cake.agent.repeats import Repeats
from cake.agent.stream import Stream
from cake.agent.task import CutOff, TaskBudget
from cake.core.gate.gate import Gate, parse_arguments
from cake.core.gate.tool import Output
from cake.errors import CakeError, Stuck, ToolError
from cake.providers.conversation import (
    ContextOverflow,
    Delta,
    Message,
    Provider,
    Reasoning,
    Reply,
    Request,
    ToolCall,
)
from cake.tools.jobs import Jobs

_MAX_EMPTY_REPLIES = 3
_MAX_TEXT_CALLS = 3
_REPEAT_ADVICE = (
    "Repeating it will not help. Read the result, then try something else, or stop and say what is"
    " in the way. If you are waiting for something, `sleep` for longer between tries."
)


@dataclass
class Loop:
    provider: Provider
    gate: Gate
    window: ContextWindow
    stream: Stream
    budget: TaskBudget
    jobs: Jobs
    is_subagent: bool
    take_messages: Callable[[], Awaitable[None]] | None = None
    """Adds what the user has sent meanwhile to the conversation."""
    ended_refused: bool = field(default=False, init=False)
    """Whether the latest call was refused."""

    async def run(self) -> str:
        empty_replies, calls_as_text, repeats = 0, 0, Repeats()
        while True:
            self.budget.spend_turn()
            if warning := self.budget.warning_for(self.stream.session_id):
                self.stream.emit(events.Said("developer", warning))
            if news := self.jobs.news(self.stream.session_id, of_all=not self.is_subagent):
                self.stream.emit(events.Said("developer", news))
            reply = await self._ask()
            self._record(reply)
            await self.window.warn_if_small()
            if reply.stop == "cut_off":
                raise CutOff(reply.text)
            if reply.stop == "refusal":
                raise CakeError(f"the model refused: {reply.text or 'no reason given'}")
            if reply.calls:
                empty_replies = calls_as_text = 0
                await self._answer(reply.calls, repeats)
            elif text_calls.holds_call(reply.text, self.gate.tools):
                self._point_out_text_call(calls_as_text := calls_as_text + 1)
            elif reply.text.strip():
                if not self._has_open_jobs():
                    return reply.text
            elif (empty_replies := empty_replies + 1) == _MAX_EMPTY_REPLIES:
                raise CakeError(f"the model gave {empty_replies} empty replies; try another model")
            else:
                self.stream.emit(
                    events.Said("developer", "That reply was empty. Go on, or answer.")
                )

    def _has_open_jobs(self) -> bool:
        """Tells the model of them, if its answer would cut them off."""
        text = "" if self.is_subagent else self.jobs.before_answer(self.stream.session_id)
        if text:
            self.stream.emit(events.Said("developer", text))
        return bool(text)

    async def _ask(self) -> Reply:
        if self.take_messages:
            await self.take_messages()
        await self.window.make_room()
        if self.take_messages:  # Making room can take as long as a turn.
            await self.take_messages()
        while True:
            self.stream.check()
            items = tuple(self.stream.history.items)
            request = Request(
                self.window.system, items, self.window.tools, cache_key=self.stream.session_id
            )
            try:
                return await self.provider.complete(request, self._hear)
            except ContextOverflow as overflow:
                self.stream.emit(events.Streamed("retry", "the context window is full"))
                await self.window.recover(overflow)

    def _hear(self, part: Delta | ToolCall) -> None:
        if isinstance(part, ToolCall):
            self.gate.prefetch_verdict(part)
        else:
            self.stream.emit(events.Streamed(part.kind, part.text))

    def _point_out_text_call(self, count: int) -> None:
        if count == _MAX_TEXT_CALLS:
            raise Stuck(
                f"the model wrote a tool call as plain text {count} times in a row, so none of"
                " them ran; use a model and a server that support tool calls"
            )
        self.stream.emit(events.Notice("the model wrote a tool call as text, so it did not run"))
        self.stream.emit(events.Said("developer", text_calls.ADVICE))

    async def _answer(self, calls: list[ToolCall], repeats: Repeats) -> None:
        turn: list[tuple[ToolCall, Output]] = []

        async def deliver(call: ToolCall, output: Output) -> None:
            turn.append((call, output))
            text = await self.window.fit(output.text, len(calls))
            images = self.stream.keep(output.images)
            self.stream.emit(
                events.Returned(call.call_id, text, output.is_error, output.seen, images)
            )

        self.budget.spend_calls(len(calls))
        await self.gate.run(calls, deliver)
        self.ended_refused = turn[-1][1].refusal is not None
        if warning := repeats.weigh(turn):
            self.stream.emit(events.Notice(warning))
            self.stream.emit(events.Said("developer", f"{warning} {_REPEAT_ADVICE}"))

    def _record(self, reply: Reply) -> None:
        for item in reply.items:
            self.stream.emit(_event_for(item))
        spender: Spender = "subagents" if self.is_subagent else "agent"
        self.budget.charge(spender, self.provider.model, reply.usage)
        self.stream.emit(
            events.TurnUsage(
                self.stream.session_id,
                self.budget.task_id,
                self.budget.turns,
                reply.usage.as_record(),
                self.window.size,
            )
        )


def _event_for(item: Message | Reasoning | ToolCall) -> events.Event:
    if isinstance(item, Message):
        return events.Said(item.role, item.content, item.opaque)
    if isinstance(item, Reasoning):
        summary = [{"type": "summary_text", "text": item.text}] if item.text else None
        return events.Reasoned(f"rs_{uuid.uuid4().hex}", summary, item.opaque)
    fault = None
    try:
        parse_arguments(item.arguments)
    except ToolError as error:
        fault = str(error)
    return events.Called(item.call_id, item.call_id, item.name, item.arguments, fault, item.opaque)
