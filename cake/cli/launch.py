"""Runs a command's coroutine, with the log open and signals turned into a clean interrupt."""

import gc
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any

from cake.cli.terminal import INTERRUPTS
from cake.core.sandbox.prestart import prestart


def launch(main: Callable[[], Coroutine[Any, Any, int]]) -> int:
    """`main` imports the core itself, so that the sandbox's worker boots meanwhile."""
    prestart()
    # Imports make many objects and no garbage; collecting during them only costs time.
    gc.disable()
    import asyncio

    import cake.agent.start  # noqa: F401
    from cake.store.log import start_logging

    gc.freeze()
    gc.enable()
    start_logging()

    async def interruptible() -> int:
        task, heard = asyncio.ensure_future(main()), count(1)

        # Not the loop's own kind of handler, which never runs while a full pipe blocks the loop.
        def interrupt(*_: object) -> None:
            if (times := next(heard)) == 1:
                task.get_loop().call_soon_threadsafe(task.cancel)
            elif times == 2:
                with suppress(OSError):
                    os.write(2, b"cake: winding up; interrupt once more to quit at once\n")
            else:
                os._exit(130)  # As safe as a kill: the sandbox ends, and the session resumes.

        for number in INTERRUPTS:
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # nohup
                task.get_loop().add_signal_handler(number, lambda: None)  # So that it wakes up.
                signal.signal(number, interrupt)
        try:
            return await task
        except asyncio.CancelledError:
            return 130

    status = asyncio.run(interruptible())
    gc.freeze()  # Python would search everything for garbage several times on its way out.
    return status
