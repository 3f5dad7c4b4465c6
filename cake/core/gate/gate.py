"""The only route to a tool: validate, PreToolUse hooks, judge, run, PostToolUse hooks."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any, Protocol

from cake.core.concurrency import together
from cake.core.gate.events import ToolFinished, ToolProgress, ToolStarted
from cake.core.gate.permissions import Caller, DeniedCall, Permissions, Permit, Refused
from cake.core.gate.tool import CallContext, Output, Tool
from cake.core.masking.placeholders import PLACEHOLDER
from cake.core.masking.secrets import EXPLANATION, ProjectSecrets
from cake.core.sandbox.client import WallError
from cake.core.sandbox.network.addresses import split_host
from cake.errors import SandboxError, ToolError
from cake.providers.conversation import ToolCall
from cake.text import one_line

MAX_AT_ONCE = 8

Deliver = Callable[[ToolCall, Output], Awaitable[None]]


class WriteTracking(Protocol):
    """What surrounds a call that may write."""

    @property
    def backend(self) -> str: ...

    async def before_write(self, *, on_host: bool) -> None: ...

    def step(
        self, call_id: str, caller: str, label: str, command: str | None
    ) -> AbstractAsyncContextManager[None]: ...

    async def restore_control_files(self) -> list[str]:
        """Returns a note for the model about each file that was put back."""

    def after_write(self) -> None: ...

    def new_servers(self) -> list[str]:
        """A note for the model about each server that has come up since the last call."""


@dataclass
class Checked:
    """A valid call. Hooks may rewrite it, and add notes for its result."""

    call_id: str
    tool: Tool[Any]
    arguments: dict[str, Any]
    args: Any
    notes: list[str] = field(default_factory=list)

    @property
    def hook_fields(self) -> dict[str, Any]:
        arguments = self.tool.as_used(self.arguments, self.args)
        return {
            "match": self.tool.name,
            "tool_name": self.tool.name,
            "tool_use_id": self.call_id,
            "tool_input": arguments,
            "tool_input_json": json.dumps(arguments),
        }


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise ToolError(f"the arguments are not valid JSON ({error}); send them again") from error
    if not isinstance(arguments, dict):
        raise ToolError("the arguments must be a JSON object")
    return arguments


def call_label(tool_name: str, subject: str) -> str:
    """What the record of changes names a call by."""
    return one_line(f"{tool_name}: {subject}", 80)


def validate(call: ToolCall, tools: Mapping[str, Tool[Any]]) -> Checked:
    if call.name not in tools:
        raise ToolError(f"no tool is called {call.name!r}; use one of: {', '.join(tools)}")
    tool, arguments = tools[call.name], parse_arguments(call.arguments)
    return Checked(call.call_id, tool, arguments, tool.parse(arguments))


@dataclass
class Gate:
    tools: Mapping[str, Tool[Any]]
    permissions: Permissions
    sandbox: WriteTracking
    caller: Caller
    require_recorded: Callable[[], None]
    """Raises if an event could not be stored, so that nothing runs off the record."""
    seen: Callable[[], Mapping[str, str]] = dict
    secrets: ProjectSecrets = field(default_factory=ProjectSecrets)
    _explained_placeholders: bool = False

    def prefetch_verdict(self, call: ToolCall) -> None:
        """Fetch the verdict of a call that has streamed in, unless a hook could yet stop it."""
        if not self.caller.hooks.matches("PreToolUse", call.name):
            with suppress(ToolError):
                self._prefetch(self._validate(call))

    async def run(self, calls: Sequence[ToolCall], deliver: Deliver) -> None:
        """Answer every call of one turn, in order. Neighbours that only read overlap."""
        checked = await together(self._check(call) for call in calls)
        for call in checked:
            if isinstance(call, Checked):
                self._prefetch(call)
        pairs = zip(calls, checked, strict=True)
        for overlap, group in groupby(pairs, lambda pair: _overlap_key(pair[1])):
            while batch := list(islice(group, MAX_AT_ONCE if overlap else 1)):
                await self._run_together(batch, deliver)
        self.caller.end_turn()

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
        if judged := call.tool.to_judge(call.args):
            self.permissions.prefetch(judged)

    def _validate(self, original: ToolCall) -> Checked:
        call = validate(original, self.tools)
        if call.tool.masked:
            names = call.arguments.keys() - call.tool.restored
            self.secrets.refuse_placeholders(json.dumps([call.arguments[name] for name in names]))
        return call

    async def _check(self, original: ToolCall) -> Checked | ToolError:
        try:
            if (tool := self.tools.get(original.name)) and tool.masked:
                await self.secrets.refresh()
            call = self._validate(original)
            if not self.caller.hooks.matches("PreToolUse", call.tool.name):
                return call
            outcome = await self.caller.hooks.fire("PreToolUse", **call.hook_fields)
            if outcome.blocked is not None:
                cause = f"Hook blocked tool execution: {outcome.blocked}"
                raise Refused(
                    cause, outcome.blocked, advice=_join("", *_hook_notes(outcome.context))
                )
            if outcome.updated_input is not None:
                call.arguments = outcome.updated_input
                call.args = call.tool.parse(call.arguments)
                call.notes.append("Hook updated tool input.")
            call.notes += _hook_notes(outcome.context)
        except ToolError as error:
            return error
        return call

    async def _answer(self, original: ToolCall, call: Checked | ToolError) -> Output:
        call_id, name, emit = original.call_id, original.name, self.caller.emit
        if isinstance(call, ToolError):
            subject, where, output = original.arguments, "sandbox", self._failed(original, call)
        else:
            subject = call.tool.describe(call.args)
            where = "host" if self.sandbox.backend == "none" else call.tool.where
            emit(ToolStarted(call_id, name, subject, where))
            try:
                output = await self._execute(original, call)
            except WallError:
                raise
            except (ToolError, OSError, SandboxError) as error:
                output = self._failed(original, error)
            if call.tool.masked:
                output = await self._masked(output)
            await self._follow_up(call, output)
            notes = map(self.secrets.masker.mask_text, call.notes)
            output = output._replace(text=self._explained(_join(output.text, *notes)))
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
                output.edit,
            )
        )
        return output

    async def _masked(self, output: Output) -> Output:
        mask = (await self.secrets.refresh()).mask_text
        return output._replace(
            text=mask(output.text), summary=mask(output.summary), cause=mask(output.cause)
        )

    def _explained(self, text: str) -> str:
        """Says what a placeholder is, with the first one of a task."""
        if self._explained_placeholders or not (self.secrets.masker and PLACEHOLDER.search(text)):
            return text
        self._explained_placeholders = True
        return _join(text, EXPLANATION)

    async def _execute(self, original: ToolCall, call: Checked) -> Output:
        tool, judged = call.tool, call.tool.to_judge(call.args)
        # The snapshot comes first, so that no long wait falls between a verdict and its command.
        if tool.writes:
            await self.sandbox.before_write(on_host=tool.where == "host")
        permit = (
            await self.permissions.permit(self.caller, original, judged) if judged else Permit()
        )
        self.require_recorded()

        def show(text: str) -> None:
            self.caller.emit(ToolProgress(call.call_id, tool.name, text))

        context = CallContext(
            call.call_id, permit.hosts, show, self.seen(), self.caller.id, self.tools, self.secrets
        )
        if judged:
            ask = partial(self.permissions.ask_meanwhile, self.caller, original, judged.command)
            context = context._replace(ask=ask)
        label = call_label(tool.name, tool.describe(call.args))
        command = judged.command if judged and tool.where == "sandbox" else None
        step = self.sandbox.step(call.call_id, self.caller.id, label, command)
        async with step if tool.writes else nullcontext():
            output = await tool.run(call.args, context)
        output = await tool.conclude(output, context)
        text = permit.guidance + output.text
        if judged and output.refused_hosts:
            # It may have hidden its failure in a pipe, so a host that the call names still counts.
            asked_for = {split_host(host)[0] for host in judged.hosts}
            is_needed = bool(output.is_error or output.exit_code) or any(
                split_host(host)[0] in asked_for for host in output.refused_hosts
            )
            words, were_opened = await self.permissions.offer_hosts(
                self.caller, original, judged.command, permit, output.refused_hosts, is_needed
            )
            return output._replace(text=text + words, hosts_opened=were_opened)
        return output._replace(text=text)

    async def _follow_up(self, call: Checked, output: Output) -> None:
        event, kind = "PostToolUse", "success"
        if output.is_error:
            event, kind = "PostToolUseFailure", "failure"
        # A job writes on its own, and a call that looks at one may be the first after its end.
        may_have_written = call.tool.writes or call.tool.category == "shell"
        if may_have_written:
            call.notes += await self.sandbox.restore_control_files()
        if self.caller.hooks.matches(event, call.tool.name):
            result = {"result_type": kind, "text_result_for_llm": output.text}
            outcome = await self.caller.hooks.fire(event, **call.hook_fields, tool_result=result)
            call.notes += _hook_notes(outcome.context)
        call.notes += self.sandbox.new_servers()
        if may_have_written:
            self.sandbox.after_write()

    def _failed(self, call: ToolCall, error: Exception) -> Output:
        message = str(error)
        if isinstance(error, OSError) and error.strerror:
            message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        if not isinstance(error, Refused):
            return Output(f"Error: {message}", message, is_error=True, cause=message)
        self.caller.rulings.denials.append(DeniedCall(call.name, call.call_id, error.why))
        return Output(
            f"Error: {message}",
            f"not run: {error.why}",
            is_error=True,
            refusal=error.refusal,
            cause=error.cause,
        )


def _overlap_key(call: Checked | ToolError) -> str | None:
    """Reads overlap reads and subagents overlap subagents; a read never races a subagent."""
    if isinstance(call, ToolError) or not call.tool.concurrent:
        return None
    return "agent" if call.tool.category == "agent" else "read"


def _hook_notes(context: Sequence[str]) -> list[str]:
    return [f"Additional hook context:\n{text}" for text in context]


def _join(*parts: str) -> str:
    return "\n\n".join(parts)
