"""Starts git's two services on one remote, with the user's own ssh, settings and keys."""

import asyncio
import glob
import os
import pwd
import re
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from cake.config.paths import trace
from cake.core.sandbox.network.remotes.config import runs_any
from cake.core.sandbox.network.remotes.programs import output_of, started
from cake.core.sandbox.network.remotes.push import RelayError
from cake.core.sandbox.network.remotes.urls import RemoteUrl
from cake.core.sandbox.paths import is_exposed, read_small

_OPTIONS = (
    *("BatchMode=yes", "ClearAllForwardings=yes", "ForwardAgent=no", "ForwardX11=no"),
    *("RequestTTY=no", "SendEnv=GIT_PROTOCOL"),
)
_ACTIVE_LINE = re.compile(r"(?im)^[ \t]*(include|match|\w+command|\w+provider)[ \t=]+(.*)")
# Nothing else is passed on, since a wrapper or a ProxyCommand may print a secret.
_KNOWN_FAILURES = re.compile(
    r"(?i)Permission denied( \([\w,-]+\))?|Host key verification failed|Could not resolve hostname"
    r"|Connection (refused|timed out|closed|reset)|Repository not found|ssh: not found"
    r"|does not appear to be a git repository|Permission to \S+ denied|marked as read.only"
)


class SshStreams(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class SshRemote(NamedTuple):
    url: RemoteUrl
    argv: list[str]
    environment: dict[str, str]
    host: str
    """With `port`, where the user's aliases lead."""
    port: int
    jumps: bool
    """Another machine connects, so the name need not resolve here."""

    @classmethod
    async def find(
        cls, url: RemoteUrl, environment: dict[str, str], writable: Sequence[Path]
    ) -> Self:
        command = environment.get("GIT_SSH_COMMAND") or shlex.quote(
            environment.get("GIT_SSH", "ssh")
        )
        if exposed := _exposed_part(command, writable):
            raise RelayError(
                f"the user's ssh depends on {exposed}, which commands can change, so cake does not"
                " run it here; the user can run this git command themselves"
            )
        program = ["/bin/sh", "-c", f'{command} "$@"', "ssh"]
        place = ["-p", str(url.port)] if url.port else []
        place.append(f"{url.user}@{url.host}" if url.user else url.host)
        options = [word for option in _OPTIONS for word in ("-o", option)]
        said = await output_of([*program, "-G", *options, *place], environment)
        found = dict(re.findall(r"(?m)^(\w+) (.*)$", said or ""))
        return cls(
            url,
            [*program, *(options if found else ()), *place],
            environment,
            found.get("hostname", url.host),
            int(found.get("port", url.port or 22)),
            "proxyjump" in found or "proxycommand" in found,
        )

    @asynccontextmanager
    async def service(self, name: str, protocol: str = "") -> AsyncIterator[SshStreams]:
        """Read it to its end. Raises `RelayError` if ssh failed."""
        path = self.url.path.replace("'", "'\\''").replace("!", "'\\!'")
        environment = self.environment | ({"GIT_PROTOCOL": protocol} if protocol else {})
        async with started([*self.argv, f"{name} '{path}'"], environment) as process:
            assert process.stdin and process.stdout and process.stderr
            errors = bytearray()
            listening = asyncio.create_task(_collect(process.stderr, errors))
            try:
                with suppress(asyncio.IncompleteReadError, ConnectionError):
                    yield SshStreams(process.stdout, process.stdin)
                process.stdin.close()
                await asyncio.wait([listening], timeout=1)
            finally:
                listening.cancel()
            if known := _KNOWN_FAILURES.search(errors.decode(errors="replace")):
                with suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), 1)
            if process.returncode:
                why = known[0] if known else f"exit status {process.returncode}"
                raise RelayError(
                    f"ssh failed ({why}). It cannot prompt here, so it needs a known host and"
                    " a key that is in the agent or has no passphrase"
                )


def _exposed_part(command: str, writable: Sequence[Path]) -> str | None:
    """ssh runs what its configuration names, and that may be a link into a dotfiles project."""
    if runs_any(command, writable):
        return "a program in the project"
    homes = {Path.home()}
    with suppress(KeyError):
        homes.add(Path(pwd.getpwuid(os.getuid()).pw_dir))
    named = re.findall(r"""\s-F\s*['"]?([^\s'"]+)""", command)
    files = [Path(os.path.expanduser(os.path.expandvars(name))) for name in named]
    files = files or [home / ".ssh/config" for home in homes]
    for file in files:
        if is_exposed(route := trace(file), writable):
            return "a configuration file in the project"
        text = os.fsdecode(read_small(route.end))
        for key, value in _ACTIVE_LINE.findall(text):
            if key.lower() != "include":
                if runs_any(value.replace("%d", "~"), writable):
                    return f"a program in the project ({key})"
                continue
            for quoted, plain in re.findall(r'"([^"]*)"|(\S+)', value):
                for home in homes:
                    pattern = home / ".ssh" / os.path.expanduser(quoted or plain)
                    found = {pattern, *map(Path, glob.glob(str(pattern)))}
                    files += found - set(files)
    return None


async def _collect(stream: asyncio.StreamReader, last: bytearray) -> None:
    while data := await stream.read(4096):
        last[:] = (last + data)[-8192:]
