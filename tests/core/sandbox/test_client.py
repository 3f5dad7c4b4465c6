"""A worker's replies are untrusted."""

import asyncio
import resource
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.core.sandbox.channel import WorkerStreams
from cake.core.sandbox.client import WorkerSandbox
from cake.core.sandbox.interface import Command, Finished
from cake.core.sandbox.network.bridge import Bridge
from cake.core.sandbox.worker import wire
from cake.errors import SandboxError

GOOD = wire.frame(wire.DONE, 2, wire.pack({"code": 0, "size": 0}))


async def run_against(*scripts, hang_up=False):
    """Runs one command for each script, which is what a worker sends after its set-up."""
    left, results, tasks = list(scripts), [], []

    async def play(end, script):
        reader, writer = await asyncio.open_connection(sock=end)
        for answer in (wire.frame(wire.DONE, 1, wire.pack({})), script):
            await reader.readline()
            writer.write(answer)
        if not hang_up:
            await reader.read()
        writer.close()

    async def connect():
        ours, theirs = socket.socketpair()
        tasks.append(asyncio.create_task(play(theirs, left.pop(0))))
        return WorkerStreams(*await asyncio.open_connection(sock=ours), lambda: asyncio.sleep(0))

    sandbox = WorkerSandbox("scripted", connect, {"padding": "." * 10})
    for _ in scripts:
        try:
            results.append(await sandbox.run(Command(["true"], None, keep=4)))
        except SandboxError as error:
            results.append(error)
    await sandbox.aclose()
    await asyncio.gather(*tasks, return_exceptions=True)
    return results


NONSENSE = {
    "oversized": wire.HEADER.pack(wire.DONE, 2, wire.MAX_REPLY + 1),
    "unknown kind": wire.frame(99, 2),
    "unknown call": wire.frame(wire.DONE, 7, b"{}"),
    "no JSON": wire.frame(wire.DONE, 2, b"\xff"),
    "no object": wire.frame(wire.DONE, 2, b"[]"),
    "deep": wire.frame(wire.DONE, 2, b"[" * 100_000),
    "wrong type": wire.frame(wire.DONE, 2, wire.pack({"code": "0", "size": 0})),
    "too much output": wire.frame(wire.STDOUT, 2, b"12345"),
    "a failure": wire.frame(wire.FAILED, 2, wire.pack({"errno": 1, "text": "", "step": ""})),
    "a connection without a proxy": wire.frame(wire.OPENED, 1),
}


@pytest.mark.parametrize("name", NONSENSE)
async def test_nonsense_fails_the_call_and_the_next_gets_a_new_worker(name):
    first, second = await run_against(NONSENSE[name], GOOD)
    assert isinstance(first, SandboxError) and "nonsense" in str(first)
    assert second.exit_code == 0


VALUES = st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.just([])
FIELDS = st.dictionaries(st.sampled_from(["code", "size", "errno", "text", "step"]), VALUES)
FRAMES = st.builds(wire.frame, st.integers(9, 24), st.just(2), FIELDS.map(wire.pack) | st.binary())


@given(st.lists(FRAMES | st.binary(), max_size=3).map(b"".join))
def test_any_reply_ends_in_a_result_or_a_sandbox_error(script):
    [result] = asyncio.run(run_against(script, hang_up=True))
    assert isinstance(result, SandboxError | Finished)


async def test_the_relay_cannot_fill_cakes_memory():
    bridge = Bridge(lambda _: lambda reader, writer: reader.read(), lambda *frame: None)
    for number in range(wire.MAX_CONNECTIONS):
        bridge.handle(wire.OPENED, number, b"")
    bridge.handle(wire.DATA, 1, b"a")
    for frame in ((wire.OPENED, -1, b""), (wire.DATA, 1, b"b")):
        with pytest.raises(ValueError):
            bridge.handle(*frame)
    await bridge.aclose()


async def test_a_connection_is_closed_when_cake_has_no_descriptor_for_it():
    sent, limits = [], resource.getrlimit(resource.RLIMIT_NOFILE)
    bridge = Bridge(
        lambda _: lambda reader, writer: reader.read(), lambda *frame: sent.append(frame)
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        bridge.handle(wire.OPENED, 1, b"")
        await asyncio.sleep(0)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sent == [(wire.CLOSED, 1, b"")]
