"""Runs a command's coroutine, with the log open and signals turned into a clean interrupt."""

import asyncio
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

from cake.cli.terminal import INTERRUPTS
from cake.core.sandbox.prestart import prestart
from cake.errors import INTERRUPTED
from cake.store.log import start_logging


def launch(main: Callable[[], Coroutine[Any, Any, int]]) -> int:
    """`main` imports the core itself, so that the sandbox's worker boots meanwhile."""
    prestart()
    start_logging()

    async def interruptible() -> int:
        task, interrupts = asyncio.ensure_future(main()), count(1)

        # Not the loop's own kind of handler, which never runs while a full pipe blocks the loop.
        def interrupt(*_: object) -> None:
            if (times := next(interrupts)) == 1:
                task.get_loop().call_soon_threadsafe(task.cancel)
            elif times == 2:
                with suppress(OSError):
                    os.write(2, b"cake: winding up; interrupt once more to quit at once\n")
            else:
                # As safe as a kill: the sandbox ends, and the session resumes.
                os._exit(INTERRUPTED)

        for number in INTERRUPTS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                task.get_loop().add_signal_handler(number, lambda: None)  # So that it wakes up.
                signal.signal(number, interrupt)
        try:
            return await task
        except asyncio.CancelledError:
            return INTERRUPTED

    return asyncio.run(interruptible())
