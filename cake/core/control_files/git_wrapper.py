"""Tells cake when a git that may replace a single hook file starts and ends.

Git cannot replace a file under a mount, so the mount has to go for as long as that git runs.
"""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from cake.store.files import private_dir

REWRITING_COMMANDS = (
    "am|apply|bisect|checkout|checkout-index|cherry-pick|merge|mv|pull|read-tree|rebase|reset"
    "|restore|revert|rm|sparse-checkout|stash|switch"
)
_SCRIPT = """#!/bin/sh
# cake's wrapper, which lets git replace a protected hook file. It runs the next git on PATH.
here=${0%/*} real=/usr/bin/git name= skip=
next_git() {
    set -f; IFS=:; rest=:$PATH
    for folder in ${rest##*":$here:"}; do
        if [ -x "$folder/git" ] && ! [ "$folder/git" -ef "$0" ]; then real=$folder/git; break; fi
    done
    unset IFS
}
tell() {
    echo "$1$$" > "$here/../asks/line" || return
    tries=0
    until [ -e "$here/../asks/$1$$" ] || [ $((tries += 1)) -gt 2000 ]; do /bin/sleep 0.005; done
    /bin/rm -f "$here/../asks/$1$$"
}
next_git
for word do
    case $skip$word in
        -C|-c|--git-dir|--work-tree|--namespace) skip=1 ;;
        -*) ;;
        *) [ "$skip" ] || { name=$word; break; }; skip= ;;
    esac
done
case $name in
    REWRITING) ;;
    '') exec "$real" "$@" ;;
    *) [ -e "$here/always" ] || "$real" config "alias.$name" >/dev/null 2>&1 || exec "$real" "$@" ;;
esac
tell start
"$real" "$@"
status=$?
tell end
exit $status
""".replace("REWRITING", REWRITING_COMMANDS)


class GitWrapper:
    """Makes `bin` and `asks` in `folder`. Each git waits until `on_ask(starts)` has returned.

    Any command can write to `asks`, so nothing in it is opened once the sandbox runs.
    """

    def __init__(self, folder: Path, on_ask: Callable[[bool], Awaitable[None]]) -> None:
        self._always, self._on_ask = private_dir(folder / "bin") / "always", on_ask
        (script := folder / "bin/git").write_text(_SCRIPT)
        script.chmod(0o700)
        self._asks = os.open(private_dir(folder / "asks"), os.O_RDONLY)
        os.mkfifo("line", 0o600, dir_fd=self._asks)
        self._line = os.open("line", os.O_RDWR | os.O_NONBLOCK, dir_fd=self._asks)
        self._task = asyncio.create_task(self._serve())

    def ask_always(self, wanted: bool) -> None:
        """Whether every git asks, whatever it is to do."""
        with suppress(OSError):
            self._always.touch() if wanted else self._always.unlink()

    async def aclose(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        os.close(self._line)
        os.close(self._asks)

    async def _serve(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while True:
            readable.clear()
            loop.add_reader(self._line, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._line)
            with suppress(BlockingIOError):
                for ask in re.findall(rb"(?:start|end)\d{1,9}", os.read(self._line, 4096)):
                    await self._on_ask(ask.startswith(b"start"))
                    with suppress(OSError):
                        os.close(os.open(ask, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._asks))
