"""Throughput and memory of `cake serve`: python bench/serve.py [SESSIONS [COMMANDS]]

Every session runs its commands at the same time as the others, judged and sandboxed in an overlay
of its own, while a client checks its events. Run it as root: nobody else may read a sandbox's
memory map.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

import contenders
import psutil
from instant_model import InstantModel, _call, _chat

from cake.agent.events import Returned, TaskComplete
from cake.client import Client

TIME_LIMIT_SECONDS = 300


class ManyAtOnce(InstantModel):
    """Tells a session's turn from its own request."""

    def answer(self, path, body):
        if b"repo_digest" in body[-600:]:
            return super().answer(path, body)
        turn = body.count(b'"tool_call_id"')
        if turn == self.commands:
            return _chat({"content": "Done."})
        return _chat(_call(turn, "Bash", {"command": f"echo {turn} | tee -a log.txt"}))


def megabytes(server):
    """Proportional set sizes of the server, and of its sandboxes."""
    sizes = [each.memory_full_info().pss / 1e6 for each in (server, *server.children(True))]
    return sizes[0], sum(sizes[1:])


async def work(session, commands):
    outputs, count = [], 0
    await session.send("Run the commands.")
    async with aclosing(session.stream()) as stream:
        async for _, event in stream:
            count += 1
            if isinstance(event, Returned):
                outputs.append(event.output.split()[0])
            if isinstance(event, TaskComplete):
                assert (event.session_id, event.subtype) == (session.id, "success"), event
                assert outputs == list(map(str, range(commands))), outputs
                break
    return count


async def measure(server, count, commands):
    async with Client(str(server.pid)) as client, asyncio.timeout(TIME_LIMIT_SECONDS):
        empty, _ = megabytes(server)
        start = time.perf_counter()
        sessions = await asyncio.gather(*(client.create() for _ in range(count)))
        opened, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
        events = sum(await asyncio.gather(*(work(each, commands) for each in sessions)))
        seconds, cpu = time.perf_counter() - opened, sum(server.cpu_times()[:2]) - cpu
        own, sandboxes = megabytes(server)
        descriptors = server.num_fds()
    total = count * commands
    print(f"{count} sessions opened in {opened - start:.2f} s")
    print(
        f"{total} commands and {events} events in {seconds:.2f} s: {total / seconds:.0f} a second"
    )
    print(f"server CPU per command: {cpu / total * 1000:.1f} ms")
    print(f"empty server: {empty:.0f} MB")
    print(
        f"per session: {(own - empty) / count:.2f} MB in the server, {sandboxes / count:.1f} MB in"
        f" its sandbox, {descriptors / count:.0f} descriptors"
    )


def main(count=50, commands=20):
    model = ManyAtOnce()
    model.expect(commands)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        home = Path(scratch)
        project = home / "project"
        subprocess.run(["git", "init", "-q", project], check=True)
        contenders.cake(home, model.origin)
        os.environ.pop("CAKE_DATA_DIR", None)
        os.environ["HOME"] = scratch
        command = [contenders.CAKE, "serve", "--max-sessions", str(max(count, 2))]
        environment = contenders.environment(home)
        with psutil.Popen(command, cwd=project, env=environment, stdout=subprocess.PIPE) as server:
            try:
                server.stdout.readline()
                asyncio.run(measure(server, count, commands))
            finally:
                server.terminate()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
