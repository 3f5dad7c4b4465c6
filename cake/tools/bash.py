"""Runs a shell command in the sandbox, once the gate has its verdict."""

import os
import time
from typing import Any

from pydantic import Field, field_validator

from cake.config.settings import Settings
from cake.core.gate.tool import CallContext, JudgedCommand, Output
from cake.core.masking.secrets import MaskedProgress
from cake.core.sandbox.interface import Command, Sandbox
from cake.core.sandbox.network.addresses import is_local, plain_grant
from cake.errors import ToolError
from cake.text import one_line
from cake.tools.arguments import Arguments, TypedTool
from cake.tools.command_result import outcome, result_text
from cake.tools.jobs import Jobs, JobTool
from cake.tools.outputs import MAX_FILE_BYTES, OutputStore
from cake.tools.seen import SeenContent
from cake.tools.undo import OwnCalls, UndoTool, account_notes

MAX_COMMAND_BYTES = 120_000  # Linux takes 128 KiB in one argument.
MAX_SECONDS = 600
NO_GRANTS = (
    "No judge in this run can grant hosts, so asking again will not help. The user can add them"
    " to [sandbox] allow_hosts."
)


class BashArgs(Arguments):
    command: str
    timeout: float = Field(default=60, description="Seconds; default 60, at most 600.")
    reason: str | None = Field(
        default=None, description="Why, if the command looks risky.", max_length=2000
    )
    hosts: list[str] = Field(
        default=[],
        description="Hosts this command needs, as name or name:port. Others are unreachable.",
        max_length=20,
    )
    background: bool = Field(default=False, description="Run as a job, with no time limit.")

    @property
    def seconds(self) -> float:
        return max(self.timeout if self.background else min(self.timeout, MAX_SECONDS), 1)

    @field_validator("command")
    @classmethod
    def _runnable(cls, command: str) -> str:
        if not command.strip():
            raise ValueError("must not be empty")
        if "\0" in command:
            raise ValueError(r"holds a NUL byte, which bash cannot take; use printf '\0'")
        if (size := len(command.encode())) > MAX_COMMAND_BYTES:
            raise ValueError(
                f"is {size:,} bytes and the limit is {MAX_COMMAND_BYTES:,};"
                " create large files with Write"
            )
        return command

    @field_validator("hosts")
    @classmethod
    def _canonical(cls, hosts: list[str]) -> list[str]:
        return list(dict.fromkeys(map(_host, hosts)))


class Bash(TypedTool[BashArgs]):
    name = "Bash"
    description = (
        "Run a bash command in the sandbox, once a judge allows it. Each call is a new shell in"
        " the working directory, without stdin. Use `background` for servers and long work."
    )
    arguments = BashArgs
    category = "shell"
    usable_read_only = True
    more_time = f"Pass a larger `timeout` (at most {MAX_SECONDS}), or set `background`."

    def __init__(
        self,
        sandbox: Sandbox,
        settings: Settings,
        outputs: OutputStore,
        calls: OwnCalls | None = None,
        content: SeenContent | None = None,
        jobs: Jobs | None = None,
    ) -> None:
        """With `calls`, each result says what its command changed."""
        self._calls = calls
        self._jobs = jobs
        self._content = content or SeenContent()
        self._sandbox = sandbox
        self._limits = settings.limits
        self._outputs = outputs

    def describe(self, args: BashArgs) -> str:
        return args.command

    def as_used(self, arguments: dict[str, Any], args: BashArgs) -> dict[str, Any]:
        return super().as_used(arguments, args.model_copy(update={"timeout": args.seconds}))

    def to_judge(self, args: BashArgs) -> JudgedCommand:
        return JudgedCommand(args.command, args.reason, tuple(args.hosts))

    async def run(self, args: BashArgs, call: CallContext) -> Output:
        command = Command(
            shell_argv(self._sandbox, args.command),
            args.seconds,
            hosts=call.hosts,
            kill_after=self._limits.bash_read_cap,
            is_shown=True,
        )
        if not args.background:
            return await self._run_to_the_end(command, args, call)
        if not self._jobs or JobTool.name not in call.tools:
            raise ToolError("`background` needs the Job tool, which is off; end the command with &")
        if "timeout" not in args.model_fields_set:
            command = command._replace(timeout=None)
        return await self._jobs.start(self._sandbox, args.command, command, call)

    async def _run_to_the_end(self, command: Command, args: BashArgs, call: CallContext) -> Output:
        progress = MaskedProgress(call.secrets, call.on_output)
        cap = command.kill_after
        started = time.monotonic()
        done = await self._sandbox.run(
            command._replace(ask=call.ask, keep=MAX_FILE_BYTES, on_output=progress.hear)
        )
        elapsed = round((time.monotonic() - started) * 1000)
        killed = done.timed_out or (cap is not None and done.size > cap)
        if not killed and done.size <= len(done.output):
            progress.finish()
        notes, summary = list(done.notes), outcome(done, args.seconds)
        if any(host in args.hosts and not is_local(host) for host in done.refused_hosts):
            notes.append(NO_GRANTS)
        if args.seconds != args.timeout:
            notes.append(
                f"The timeout of {args.timeout:g} s became {args.seconds:g} s: it runs from 1 to"
                f" {MAX_SECONDS}. Longer work needs `background`."
            )
        if done.timed_out:
            notes.append(f"Killed: {summary}. {self.more_time}")
        notes.append(f"exit:{done.exit_code} | {elapsed}ms")
        masker = await call.secrets.refresh()
        return Output(
            result_text(done, notes, masker, self._outputs, self._limits, is_cut=killed),
            summary,
            is_error=done.timed_out,
            exit_code=done.exit_code,
            refused_hosts=done.refused_hosts,
        )

    async def conclude(self, output: Output, call: CallContext) -> Output:
        if self._calls is None:
            return output
        account, rewrites = await self._calls.report(call.call_id, call.seen)
        seen = self._content.after_own_changes(call.seen, rewrites)
        notes = account_notes(account, can_undo=UndoTool.name in call.tools)
        # The footer stays last, where programs look for it.
        above, newline, footer = output.text.rpartition("\n")
        text = above + newline + "".join(f"[{note}]\n" for note in notes) + footer
        return output._replace(text=text, seen=seen or None)


def shell_argv(sandbox: Sandbox, command: str) -> list[str]:
    # By its full path: a `bash` in a workspace folder on PATH would run what no judge has seen.
    usual = sandbox.backend == "docker" or os.path.exists("/bin/bash")
    # Taking itself for a remote shell, bash would read ~/.bashrc, which Write can make unjudged.
    return ["/bin/bash" if usual else "bash", "--norc", "-c", "--", command]


def _host(text: str) -> str:
    try:
        return plain_grant(text.strip())
    except ValueError as error:
        raise ValueError(
            "takes plain ASCII host names such as docs.example or db.example:5432, without scheme,"
            f" path or wildcard; {one_line(text, 80)!r} is not one"
        ) from error
