"""Runs a shell command in the sandbox, once the gate has its verdict."""

import os
import time

from pydantic import Field, field_validator

from cake.config.settings import Settings
from cake.core.gate.tool import CallContext, JudgedCommand, Output
from cake.core.masking.secrets import MaskedProgress
from cake.core.sandbox.interface import Command, Finished, Sandbox
from cake.core.sandbox.network.addresses import is_local, plain_grant
from cake.core.secrets.mask import Masker
from cake.text import one_line
from cake.tools.arguments import Arguments, TypedTool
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

    @field_validator("timeout")
    @classmethod
    def _clamped(cls, timeout: float) -> float:
        return min(max(timeout, 1), MAX_SECONDS)

    @field_validator("hosts")
    @classmethod
    def _canonical(cls, hosts: list[str]) -> list[str]:
        return list(dict.fromkeys(map(_host, hosts)))


class Bash(TypedTool[BashArgs]):
    name = "Bash"
    description = (
        "Run a bash command in the sandbox, once a judge allows it. Each call is a new shell in"
        " the working directory, without stdin. A process started with & lasts for the session."
    )
    arguments = BashArgs
    category = "shell"
    usable_read_only = True

    def __init__(
        self,
        sandbox: Sandbox,
        settings: Settings,
        outputs: OutputStore,
        calls: OwnCalls | None = None,
        content: SeenContent | None = None,
    ) -> None:
        """With `calls`, each result says what its command changed."""
        self._calls = calls
        self._content = content or SeenContent()
        self._sandbox = sandbox
        self._limits = settings.limits
        self._outputs = outputs

    def describe(self, args: BashArgs) -> str:
        return args.command

    def review(self, args: BashArgs) -> JudgedCommand:
        return JudgedCommand(args.command, args.reason, tuple(args.hosts))

    async def run(self, args: BashArgs, call: CallContext) -> Output:
        progress = MaskedProgress(call.secrets, call.on_output)
        cap = self._limits.bash_read_cap
        started = time.monotonic()
        done = await self._sandbox.run(
            Command(
                shell_argv(self._sandbox, args.command),
                args.timeout,
                hosts=call.hosts,
                ask=call.ask,
                keep=MAX_FILE_BYTES,
                kill_after=cap,
                is_shown=True,
                on_output=progress.hear,
            )
        )
        elapsed = round((time.monotonic() - started) * 1000)
        killed = done.timed_out or (cap is not None and done.size > cap)
        if not killed and done.size <= len(done.output):
            progress.finish()
        start, end, size = _masked(done, await call.secrets.refresh(), killed=killed)
        notes = list(done.notes)
        if any(host in args.hosts and not is_local(host) for host in done.refused_hosts):
            notes.append(NO_GRANTS)
        summary = f"exit {done.exit_code}"
        if done.timed_out:
            summary = f"timed out after {args.timeout:g} s"
            notes.append(
                f"Killed: {summary}. Pass a larger `timeout` (at most {MAX_SECONDS}), or start it"
                " with & and send its output to a file."
            )
        elif done.limit:
            summary += f", killed at the {done.limit} limit"
        elif cap is not None and done.size > cap and done.exit_code:
            notes.append(f"Killed: the output passed [limits] bash_read_cap ({cap:,} bytes).")
        footer = "\n".join(f"[{note}]" for note in [*notes, f"exit:{done.exit_code} | {elapsed}ms"])
        room = self._limits.bash_output_max_bytes
        if room is not None:
            room -= len(footer.encode(errors="replace")) + 1
        text = self._outputs.fit_stream(start, end, size, room) if size else ""
        return Output(
            text + ("\n" if text and not text.endswith("\n") else "") + footer,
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


def _masked(done: Finished, masker: Masker, *, killed: bool) -> tuple[bytes, bytes, int]:
    """The start, the end and the size of the output, without half a value where it was cut."""
    if not masker:
        return done.output, done.tail, done.size
    lost = max(done.size - len(done.output) - len(done.tail), 0)
    if lost:
        start = masker.mask_start(done.output)
        end = masker.mask(done.tail, masker.longest, len(done.tail) - killed * masker.longest)
    else:
        start, end = (masker.mask_start if killed else masker.mask)(done.output + done.tail), b""
    return start, end, len(start) + lost + len(end)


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
