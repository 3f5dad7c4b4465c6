"""Runs the user's credential helpers and ssh, away from the project and from the terminal."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

HELPER_SECONDS = 30


@asynccontextmanager
async def started(argv: Sequence[str], environment: Mapping[str, str]) -> AsyncIterator[Process]:
    # In a session of its own it has no terminal to prompt on.
    process = await asyncio.create_subprocess_exec(
        *argv,
        env=environment,
        cwd="/",
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        start_new_session=True,
        limit=1 << 20,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        # A shared ssh connection outlives it, and may keep the pipes open.
        process._transport.close()  # type: ignore[attr-defined]
        await process.wait()


async def output_of(
    argv: Sequence[str], environment: Mapping[str, str], text: str = ""
) -> str | None:
    """None if it failed. Its errors are dropped, since they may hold a secret."""
    with suppress(OSError):
        async with started(argv, environment) as process, asyncio.timeout(HELPER_SECONDS):
            output, _ = await process.communicate(os.fsencode(text))
            return None if process.returncode else os.fsdecode(output)
    return None
