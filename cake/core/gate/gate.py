"""The only route to a tool: validate, PreToolUse hooks, judge, run, PostToolUse hooks."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from cake.agent.budget import TaskBudget
from cake.agent.events import ToolFinished, ToolProgress, ToolStarted
from cake.agent.hooks import HookRunner
from cake.agent.resources import SessionResources
from cake.agent.stream import Stream
from cake.core.concurrency import together
from cake.core.gate.calls import Checked, validate
from cake.core.gate.permissions import Clearance, Refused
from cake.core.gate.tool import CallContext, Output, Tool
from cake.core.sandbox.client import WallError
from cake.errors import SandboxError, ToolError
from cake.providers.conversation import ToolCall

MAX_AT_ONCE = 8

Deliver = Callable[[ToolCall, Output], Awaitable[None]]


@dataclass
class Gate:
    resources: SessionResources
    tools: Mapping[str, Tool[Any]]
    hooks: HookRunner
    clearance: Clearance
    budget: TaskBudget
    stream: Stream

    def foresee(self, call: ToolCall) -> None:
        """Fetch the verdict of a call that has streamed in, unless a hook could yet stop it."""
        if not self.hooks.matches("PreToolUse", call.name):
            with suppress(ToolError):
                self._prefetch(validate(call, self.tools))

    async def run(self, calls: Sequence[ToolCall], deliver: Deliver) -> None:
        """Answer every call, in order. Neighbours that only read overlap."""
        checked = await together(self._check(call) for call in calls)
        for call in checked:
            if isinstance(call, Checked):
                self._prefetch(call)
        pairs = zip(calls, checked, strict=True)
        for overlap, group in groupby(pairs, lambda pair: _overlap_key(pair[1])):
            while batch := list(islice(group, MAX_AT_ONCE if overlap else 1)):
                await self._run_together(batch, deliver)

    async def _run_together(
        self, batch: Sequence[tuple[ToolCall, Checked | ToolError]], deliver: Deliver
    ) -> None:
        outputs: dict[int, Output] = {}

        async def answer(index: int) -> None:
            outputs[index] = await self._answer(*batch[index])

        try:
            await together(map(answer, range(len(batch))))
        finally:
            # An interrupt must not cost the answers of the calls that had finished.
            for index in sorted(outputs):
                await deliver(batch[index][0], outputs[index])

    def _prefetch(self, call: Checked) -> None:
        if review := call.tool.review(call.args):
            self.resources.judge.prefetch(review.command, review.reason, review.hosts)

    async def _check(self, original: ToolCall) -> Checked | ToolError:
        try:
            call = validate(original, self.tools)
            outcome = await self.hooks.fire("PreToolUse", **call.hook_fields)
            if outcome.blocked is not None:
                message = f"Hook blocked tool execution: {outcome.blocked}"
                raise Refused(_join(message, *_hook_notes(outcome.context)), outcome.blocked)
            if outcome.updated_input is not None:
                call.arguments = outcome.updated_input
                call.args = call.tool.parse(call.arguments)
                call.notes.append("Hook updated tool input.")
            call.notes += _hook_notes(outcome.context)
        except ToolError as error:
            return error
        return call

    async def _answer(self, original: ToolCall, call: Checked | ToolError) -> Output:
        call_id, name, emit = original.call_id, original.name, self.stream.emit
        if isinstance(call, ToolError):
            subject, where, output = original.arguments, "sandbox", self._failed(original, call)
        else:
            subject = call.tool.describe(call.args)
            where = "host" if self.resources.sandbox.backend == "none" else call.tool.where
            emit(ToolStarted(call_id, name, subject, where))
            try:
                output = await self._execute(call)
            except WallError:
                raise
            except (ToolError, OSError, SandboxError) as error:
                output = self._failed(original, error)
            await self._follow_up(call, output)
            output = output._replace(text=_join(output.text, *call.notes))
        emit(
            ToolFinished(
                call_id,
                name,
                subject,
                where,
                output.summary,
                output.is_error,
                output.diff,
                output.exit_code,
                output.refusal,
            )
        )
        return output

    async def _execute(self, call: Checked) -> Output:
        tool, review = call.tool, call.tool.review(call.args)
        # The snapshot comes first, so that no long wait falls between a verdict and its command.
        if tool.writes:
            await self.resources.snapshots.taken()
        if tool.writes and tool.where == "host":
            await self.resources.clear_for_host()
        hosts, guidance = (
            await self.clearance.clear(call.call_id, tool.name, review) if review else ((), "")
        )
        self.stream.check()

        def show(text: str) -> None:
            self.stream.emit(ToolProgress(call.call_id, tool.name, text))

        with self.resources.tracker.writing() if tool.writes else nullcontext():
            output = await tool.run(call.args, CallContext(call.call_id, hosts, show))
        text = guidance + output.text
        if review and output.refused_hosts:
            text += await self.clearance.offer_hosts(
                call.call_id, tool.name, review.command, output.refused_hosts
            )
        return output._replace(text=text)

    async def _follow_up(self, call: Checked, output: Output) -> None:
        event, kind = "PostToolUse", "success"
        if output.is_error:
            event, kind = "PostToolUseFailure", "failure"
        if call.tool.writes:
            call.notes += await self.resources.restore_control_files()
        result = {"result_type": kind, "text_result_for_llm": output.text}
        outcome = await self.hooks.fire(event, **call.hook_fields, tool_result=result)
        call.notes += _hook_notes(outcome.context)
        if call.tool.writes:
            self.resources.digest.invalidate()

    def _failed(self, call: ToolCall, error: Exception) -> Output:
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        if not isinstance(error, Refused):
            return Output(f"Error: {message}", message, is_error=True)
        self.budget.denials.append(f"{call.name}({call.call_id}): {error.why}")
        return Output(f"Error: {message}", f"not run: {error.why}", True, refusal=error.refusal)


def _overlap_key(call: Checked | ToolError) -> str | None:
    """Reads overlap reads and subagents overlap subagents; a read never races a subagent."""
    if isinstance(call, ToolError) or not call.tool.concurrent:
        return None
    return "agent" if call.tool.category == "agent" else "read"


def _hook_notes(context: Sequence[str]) -> list[str]:
    return [f"Additional hook context:\n{text}" for text in context]


def _join(*parts: str) -> str:
    return "\n\n".join(parts)
