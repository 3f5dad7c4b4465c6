"""Runs one hook or toolbox program within its limits: sandboxed, or outside after a re-check."""

import asyncio
import fcntl
import os
import re
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cake.core.sandbox.environment import without_provider_keys
from cake.core.sandbox.interface import Command, Finished
from cake.core.secrets.mask import Masker
from cake.core.trust.config import Reread, TrustedConfig
from cake.errors import CakeError

RunSandboxed = Callable[[Command], Awaitable[Finished]]
_MAX_STDERR_BYTES = 16 << 20
# Output may come through a child such as `tee`, but a daemon must not hold the run up.
_LINGER_SECONDS = 0.5
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "NODE_PATH", "RUBYLIB", "PERL5LIB", "LD_LIBRARY_PATH")
_NOT_FOUND = r": (command )?not found|No such file|Cannot find module|Can't locate|cannot load"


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
    untrusted: bool = False
    """Whether the re-check kept it from starting."""

    def masked(self, masker: Masker) -> "Ran":
        mask = masker.mask_start if self.exit_code is None else masker.mask
        return self._replace(stdout=mask(self.stdout), stderr=mask(self.stderr))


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
        exit_code, problem, untrusted = None, "", False
        try:
            finished = await running
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            problem = f"printed more than {limit:,} bytes and was ended"
        except (CakeError, OSError) as error:
            problem = f"did not run: {error}"
            untrusted = isinstance(error, CakeError) and not program.sandboxed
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
            advice = self._advice(program, stderr.decode(errors="replace"))
            stderr += advice.encode(errors="replace")
        return Ran(exit_code, stdout, stderr, problem, len(streams[1]) > limit, untrusted)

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


async def run_on_host(command: Command, cwd: Path, env: Mapping[str, str]) -> Finished:
    """Like `Sandbox.run`, except that output goes to `on_output` alone."""
    spawning = asyncio.create_task(
        asyncio.get_running_loop().subprocess_exec(
            lambda: _Listener(command),
            *command.argv,
            cwd=cwd,
            env={**env, **command.env, "PWD": str(cwd)},
            start_new_session=True,
        )
    )
    try:
        # Cancelled half way, asyncio would kill the program alone and wait for its children.
        await asyncio.shield(spawning)
    except asyncio.CancelledError:
        with suppress(OSError):
            await _close(*await spawning, kill=True)
        raise
    transport, listener = spawning.result()
    stdin = transport.get_pipe_transport(0)
    assert isinstance(stdin, asyncio.WriteTransport)
    finished = False
    try:
        with dying_with_cake(transport.get_pid()):
            stdin.write(command.stdin)
            stdin.close()
            stopped, _ = await asyncio.wait([listener.stopped], timeout=command.timeout)
        if transport.get_returncode() is not None:
            await asyncio.wait([listener.drained], timeout=_LINGER_SECONDS)
            finished = not listener.flooded
    finally:
        if stdin.get_write_buffer_size():
            stdin.abort()
        await _close(transport, listener, kill=not finished)
    code = transport.get_returncode() or 0
    size = sum(listener.sizes.values())
    return Finished(code if code >= 0 else 128 - code, b"", size=size, timed_out=not stopped)


@contextmanager
def dying_with_cake(group: int) -> Iterator[None]:
    """Even after `kill -9`: whichever end of this pipe closes first, the other signals `group`."""
    if sys.platform != "linux":
        yield
        return
    ends = os.pipe()
    try:
        for end in ends:
            with suppress(ProcessLookupError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        yield
    finally:
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        for end in ends:
            os.close(end)


class _Listener(asyncio.SubprocessProtocol):
    def __init__(self, command: Command) -> None:
        self._command = command
        self._open = {1, 2}
        self.sizes = {1: 0, 2: 0}
        self.flooded = False
        self.exited, self.drained = asyncio.Future[None](), asyncio.Future[None]()
        self.stopped = asyncio.Future[None]()
        """Exited or flooded."""

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        keep, kill_after = self._command.keep, self._command.kill_after
        kept = data if keep is None else data[: max(0, keep - self.sizes[fd])]
        self.sizes[fd] += len(data)
        if kept and self._command.on_output:
            self._command.on_output(fd, kept)
        if kill_after is not None and sum(self.sizes.values()) > kill_after:
            self.flooded = True
            self._stop()

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open.discard(fd)
        if not self._open and not self.drained.done():
            self.drained.set_result(None)

    def process_exited(self) -> None:
        self.exited.set_result(None)
        self._stop()

    def _stop(self) -> None:
        if not self.stopped.done():
            self.stopped.set_result(None)


async def _close(
    transport: asyncio.SubprocessTransport, listener: _Listener, *, kill: bool
) -> None:
    try:
        if kill:
            _kill_family(transport.get_pid())
            await asyncio.wait([listener.exited], timeout=5)
    finally:
        transport.close()


def _kill_family(leader: int) -> None:
    # Stopped first, so that the group cannot fork while those who left it are looked up.
    with suppress(OSError):
        os.killpg(leader, signal.SIGSTOP)
    import psutil  # Slow to load, and most runs kill no program.

    with suppress(psutil.Error):
        for child in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def host_environment(trusted: TrustedConfig) -> dict[str, str]:
    """The user's variables, less provider keys, under `guard_variables`."""
    env = without_provider_keys(os.environ, trusted.settings)
    kept = {name: value for name, value in env.items() if name not in _SEARCH_PATHS}
    return kept | guard_variables(trusted)


def guard_variables(trusted: TrustedConfig) -> dict[str, str]:
    """Set so that a program outside the sandbox loads no code of the model's."""
    # With a virtual environment active, a hook's `jq` could be a file that the model wrote.
    paths = {
        name: [folder for folder in _folders(name) if not _may_hold_model_code(folder, trusted)]
        for name in _SEARCH_PATHS
    }
    paths["PYTHONPATH"].insert(0, str(Path(__file__).with_name("python_start")))
    rules = [f"-{root}" for root in trusted.writable] + [
        f"+{each}" for each in trusted.approved_folders
    ]
    return {
        "PATH": os.defpath,
        **{name: os.pathsep.join(folders) for name, folders in paths.items() if folders},
        # Python would import the workspace's json.py before its own.
        "PYTHONSAFEPATH": "1",
        "CAKE_IMPORT_RULES": "\n".join(["", *rules, ""]),
        # A new __pycache__ under .cake/ would suspend the trust.
        "PYTHONDONTWRITEBYTECODE": "1",
    }


def blame_guards(said: str, trusted: TrustedConfig) -> str:
    """Why a program failed with this message, if `guard_variables` may be the cause."""
    left_out = [
        f"{name} lacks {folder}"
        for name in _SEARCH_PATHS
        for folder in _folders(name)
        if folder and _may_hold_model_code(folder, trusted)
    ]
    if "No module named" not in said and not (left_out and re.search(_NOT_FOUND, said)):
        return ""
    return (
        "outside the sandbox cake lets nothing load from a folder that the model can write"
        + "".join(f", so {each}" for each in left_out[:1])
        + "; keep what it needs under .cake/ or outside the project"
    )


def _folders(name: str) -> list[str]:
    return os.environ[name].split(os.pathsep) if name in os.environ else []


def _may_hold_model_code(folder: str, trusted: TrustedConfig) -> bool:
    return not os.path.isabs(folder) or trusted.model_can_write(Path(folder))
