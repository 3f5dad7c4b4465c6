"""Bash for a person or a program: the same gate, with the output passed through untouched."""

import shlex
from collections.abc import Callable, Sequence

from cake.agent.session import Session
from cake.core.gate.tool import CallContext, Output
from cake.core.sandbox.interface import Command, Finished
from cake.tools.bash import Bash, BashArgs, shell_argv


class DirectCommand(Bash):
    """One string is for the shell. A sequence is an argument vector."""

    masked = False

    def __init__(
        self,
        session: Session,
        command: str | Sequence[str],
        *,
        stdin: bytes = b"",
        timeout: float | None = None,
        on_output: Callable[[int, bytes], None],
    ) -> None:
        resources = session.resources
        super().__init__(resources.sandbox.current, resources.settings, resources.outputs)
        self._session = session
        self._argv = None if isinstance(command, str) else list(command)
        self._text = command if isinstance(command, str) else shlex.join(command)
        self._stdin = stdin
        self._timeout = timeout
        self._on_output = on_output
        self.finished: Finished | None = None

    async def submit(
        self, *, hosts: Sequence[str] = (), reason: str | None = None, last: bool = False
    ) -> Output:
        if self._stdin:
            reason = f"It reads piped input that is not shown here. {reason or ''}".strip()
        arguments = {"command": self._text, "reason": reason, "hosts": list(hosts)}
        given = {name: value for name, value in arguments.items() if value}
        return await self._session.call(self.name, given, tool=self, last=last)

    async def run(self, args: BashArgs, call: CallContext) -> Output:
        # A hook may have rewritten the command, and what runs is what the judge ruled on.
        as_given = self._argv if args.command == self._text else None
        self.finished = done = await self._sandbox.run(
            Command(
                as_given or shell_argv(self._sandbox, args.command),
                self._timeout,
                stdin=self._stdin,
                hosts=call.hosts,
                ask=call.ask,
                keep=None,
                merge_stderr=False,
                on_output=self._on_output,
                is_shown=True,
            )
        )
        summary = "timed out" if done.timed_out else f"exit {done.exit_code}"
        return Output(f"[{summary}]", summary, is_error=done.timed_out, exit_code=done.exit_code)
