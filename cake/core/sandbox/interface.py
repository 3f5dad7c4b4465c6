"""What the rest of cake may ask of a sandbox, whichever backend stands behind it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Literal, NamedTuple, Protocol

from cake.core.control_files.repair import Repaired

Resource = Literal["memory", "process", "disk"]

UserQuestion = Literal["push", "remote"]


class UserAnswer(NamedTuple):
    allowed: bool
    advice: str = ""


AskUser = Callable[[UserQuestion, str], Awaitable[UserAnswer | None]]
"""Puts a question to the user while a command runs. None if nobody is there."""

NotesSoFar = Callable[[], Awaitable[Sequence[str]]]


class Command(NamedTuple):
    argv: Sequence[str]
    timeout: float | None
    stdin: bytes = b""
    env: Mapping[str, str] = MappingProxyType({})
    """Added to the sandbox's environment."""
    hosts: Sequence[str] = ()
    """Hosts that this command may reach until it ends."""
    keep: int | None = 1 << 20
    """Bytes kept from the start of each stream; `None` streams everything and keeps nothing."""
    kill_after: int | None = None
    """Bytes of output after which the command is killed."""
    merge_stderr: bool = True
    on_output: Callable[[int, bytes], None] | None = None
    """Hears the kept bytes as they come, with 1 for stdout and 2 for stderr."""
    is_shown: bool = False
    """Someone reads its notes, so they may bring news of a background process."""
    host_git: bool = False
    """Git is to run no program that only the sandbox's own git settings name."""
    ask: AskUser | None = None
    on_background: Callable[[], None] | None = None
    """Makes it a job, which `lingers` while it runs. Is called once that holds."""
    on_notes: Callable[[NotesSoFar], None] | None = None
    """Is given a way to ask what the network has refused it, without waiting for its end."""


class Finished(NamedTuple):
    exit_code: int
    """128 plus the signal, for a command that a signal ended."""
    output: bytes
    """The first `keep` bytes."""
    tail: bytes = b""
    """The last bytes after `output`, up to 64 KiB."""
    size: int = 0
    """Everything the command printed, kept or not."""
    stderr: bytes = b""
    timed_out: bool = False
    notes: Sequence[str] = ()
    """What the sandbox has to say: the wall that was hit and its setting, a memory kill."""
    refused_hosts: Sequence[str] = ()
    limit: Resource | None = None
    """What it was killed for taking too much of."""


class ConnectionAttempt(NamedTuple):
    """One attempt to leave the sandbox through the proxy."""

    host: str
    port: int
    allowed: bool
    reason: str


class FileChanged(OSError):
    """A write was not made, since the file no longer has the stamp that it was meant for."""


class PublishedServer(NamedTuple):
    """A server inside that the user can open."""

    port: int
    """The one that it has inside."""
    url: str
    running: bool = True


class Sandbox(Protocol):
    """Calls may overlap. Relative paths start at the project's working directory.

    A refused or failed file operation raises `OSError`, whose `strerror` names the wall if one
    was hit. `SandboxError` means the call was lost; the next call gets a fresh worker.
    """

    backend: str
    python: str
    """An interpreter inside, 3.11 or later, that no command can replace."""
    lingers: bool
    """Whether a process has outlived its command, and may write at any time."""
    git_marks: Path | None
    """Where git inside logs when it runs, as the host sees it."""
    git_settings: Sequence[Path]
    """The private copies that git inside reads in place of its configuration, on the host."""
    on_quiet: Callable[[], None]
    """Is called once the last such process has ended."""
    on_write: Callable[[str, int], None]
    """Hears the path and the size before each `write`."""
    top_pid: int | None
    """The host's id of the process that everything which writes for a command descends from."""

    @property
    def read_only_mounts(self) -> Sequence[Path]:
        """The paths in writable folders that the latest command could not write on the host."""

    def wrote_for_git(self, path: str, ctime: int | None) -> bool:
        """Whether this version of git's settings or a hook file, or its absence, is the run's."""

    @property
    def listening(self) -> frozenset[int]:
        """The ports of the servers inside, where the sandbox has a network of its own."""

    async def run(self, command: Command) -> Finished:
        """Returns when the command exits. Cancelling kills it and all its descendants."""

    async def read(self, path: str, *, limit: int, offset: int = 0) -> bytes:
        """At most `limit` bytes of a regular file."""

    async def locate(self, path: str) -> tuple[str, str]:
        """The path without links, and a stamp that changes with each save."""

    async def write(self, path: str, data: bytes, *, stamp: str | None = None) -> bool:
        """Keeps modes and links, and makes parents. True if the file is new."""

    async def list_dir(self, path: str) -> list[str]: ...

    def wall_note(self, path: str, *, written: bool) -> str | None:
        """What a file tool should add after it wrote or searched `path` without an error."""

    def stopped(self) -> AbstractAsyncContextManager[None]:
        """Ends every process and mount. Calls wait meanwhile, and then get a fresh worker."""

    async def restore_control_files(self) -> list[Repaired]:
        """Takes out changes to files that the host would execute; one record for each."""

    async def aclose(self) -> list[Repaired]:
        """Ends every process, then restores control files one last time."""
