"""Runs one hook or toolbox program within its limits: sandboxed, or outside after a re-check."""

import asyncio
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cake.core.sandbox.interface import Command, Finished
from cake.core.trust.config import Reread, TrustedConfig
from cake.errors import CakeError
from cake.extensions.environment import blame_guards, host_environment
from cake.extensions.host import run_on_host

RunSandboxed = Callable[[Command], Awaitable[Finished]]
_MAX_STDERR_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Program:
    argv: Sequence[str]
    command_line: str
    """Where trust looks for the workspace files that it runs."""
    cwd: Path
    from_project: bool = False
    sandboxed: bool
    timeout: float
    max_output: int
    stdin: bytes = b""
    env: Mapping[str, str] = field(default_factory=dict)


class Ran(NamedTuple):
    exit_code: int | None
    """`None` if it never started or was ended; `problem` then says why."""
    stdout: bytes
    stderr: bytes
    problem: str = ""
    overflowed: bool = False


class Runner(NamedTuple):
    trusted: TrustedConfig
    run_sandboxed: RunSandboxed

    async def run(self, program: Program, reread: Reread | None = None) -> Ran:
        streams = {1: bytearray(), 2: bytearray()}
        limit = program.max_output

        def hear(stream: int, data: bytes) -> None:
            streams[stream] += data
            if len(streams[1]) > limit and not running.cancelling():
                running.cancel()

        command = Command(
            ["/bin/sh", "-c", 'cd "$0" && exec "$@"', str(program.cwd), *program.argv]
            if program.sandboxed
            else program.argv,
            program.timeout,
            stdin=program.stdin,
            env=program.env,
            keep=limit + 1,
            kill_after=limit + _MAX_STDERR_BYTES,
            merge_stderr=False,
            on_output=hear,
        )
        running = asyncio.create_task(self._start(program, command, reread))
        exit_code, problem = None, ""
        try:
            finished = await running
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            problem = f"printed more than {limit:,} bytes and was ended"
        except (CakeError, OSError) as error:
            problem = f"did not run: {error}"
        else:
            streams[2] += "".join(f"\n{note}" for note in finished.notes).encode(errors="replace")
            if finished.timed_out:
                problem = f"timed out after {program.timeout:g} s"
            elif len(streams[1]) > limit or finished.size > limit + _MAX_STDERR_BYTES:
                problem = "printed too much and was ended"
            else:
                exit_code = finished.exit_code
        stdout, stderr = bytes(streams[1][:limit]), bytes(streams[2])
        if exit_code not in (0, 2):
            stderr += self._advice(program, stderr.decode(errors="replace")).encode(
                errors="replace"
            )
        return Ran(exit_code, stdout, stderr, problem, len(streams[1]) > limit)

    def _advice(self, program: Program, said: str) -> str:
        """Names a cause of failure that the program's own message hides."""
        if program.sandboxed:
            unseen = "(the sandbox shows only the project, toolchains and [sandbox] read_only)"
            return unseen if re.search(r"(?m)^/bin/sh: .*(not found|No such file)", said) else ""
        # The shell blames a missing file, since the interpreter's name ends in a carriage return.
        with suppress(OSError, ValueError):
            script = program.cwd / os.path.expanduser(shlex.split(program.command_line)[0])
            if script.is_file():
                with script.open("rb") as file:
                    if re.match(rb"#!.*\r\n", file.readline(256)):
                        return f"({script} has CRLF line ends; save it with LF)"
        why = blame_guards(said, self.trusted)
        return why and f'({why}, or mark it "sandboxed": true)'

    async def _start(self, program: Program, command: Command, reread: Reread | None) -> Finished:
        if program.sandboxed:
            return await self.run_sandboxed(command)
        self.trusted.recheck(
            program.command_line, program.cwd, from_project=program.from_project, reread=reread
        )
        return await run_on_host(command, program.cwd, host_environment(self.trusted))
