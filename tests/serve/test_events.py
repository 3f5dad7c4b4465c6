import asyncio
import gc
import json
import os
import socket
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.agent import events
from cake.serve import feed as feed_module
from cake.serve.feed import EventFeed
from cake.serve.limits import BadRequest
from cake.store.sessions import Transcript
from tests.serve.helpers import serving, take_until, tasks_done


class Writer:
    """Stands where a session does: it writes the transcript, then tells the feed."""

    def __init__(self):
        self.name = os.urandom(8).hex()
        self.transcript = Transcript(self.name)
        self.transcript.append({"type": "session_meta"})
        self.feed = EventFeed(self.name)
        self.feed.begin(["a-very-secret-key"])

    def emit(self, text, stored):
        event = events.Notice(text) if stored else events.Streamed("text", text)
        if stored:
            self.transcript.append(events.to_record(event))
        self.feed.hear(event)

    def restart(self):
        self.transcript.close()
        with self.transcript.path.open("ab") as file:
            file.write(b'{"type":"notice","te')
        self.transcript = Transcript(self.name)
        self.feed = EventFeed(self.name)
        self.feed.begin([])


async def drain(frames):
    """The ids and texts that a reader gets before it has to wait."""
    data = b""
    async with aclosing(frames):
        while b": waiting" not in data:
            data += await anext(frames)
    parts = [part.decode().split("\n") for part in data.split(b"\n\n") if part.startswith(b"id: ")]
    return [(first[4:], json.loads(last[6:])["text"]) for first, _, last in parts]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(feed_module, "KEEP_ALIVE_SECONDS", 0)


@given(st.lists(st.sampled_from(["stored", "stored", "live", "read", "idle", "restart"])))
def test_stored_events_come_once_and_in_order_whatever_happens(impatient, monkeypatch, steps):
    monkeypatch.setattr(feed_module, "MAX_SPOOL_BYTES", 400)
    monkeypatch.setattr(feed_module, "BATCH_BYTES", 50)

    async def play():
        writer, got, emitted = Writer(), [], []
        for number, step in enumerate([*steps, "read"]):
            if step == "read":
                got += await drain(writer.feed.read(got[-1][0] if got else None))
            elif step == "idle":
                writer.feed.pause()
                writer.feed.begin([])
            elif step == "restart":
                writer.restart()
            else:
                emitted.append(f"{step} {number}")
                writer.emit(emitted[-1], step == "stored")
        writer.transcript.close()
        texts = [text for _, text in got]
        assert texts == [text for text in emitted if text in texts or "stored" in text]
        assert len({event_id for event_id, _ in got}) == len(got)

    asyncio.run(play())


@given(st.text() | st.from_regex(r"[0-9]{1,20}(-[0-9a-f]{12}-[0-9]{1,20})?", fullmatch=True))
def test_any_id_is_read_or_refused(impatient, last_id):
    writer = Writer()
    writer.emit("one", stored=True)
    writer.transcript.close()
    try:
        frames = writer.feed.read(last_id)
    except BadRequest:
        return
    assert [text for _, text in asyncio.run(drain(frames))] in ([], ["one"])


async def test_keys_stay_out_of_live_events(impatient):
    writer = Writer()
    frames = writer.feed.read(None)
    writer.emit("it is a-very-secret-key", stored=False)
    assert [text for _, text in await drain(frames)] == ["it is [key]"]


async def test_an_id_that_names_no_event_is_refused(repo, model):
    async with serving() as server:
        session = await server.client.create()
        for bad in ("7", "999999999", "x"):
            reply = await server.http.get(f"/v1/sessions/{session.id}/events?since={bad}")
            assert (reply.status_code, "no event id" in reply.text) == (400, True)


async def test_a_reader_that_reads_nothing_holds_nothing_up_and_loses_nothing(repo, model):
    parts = [f"{number:03} " + "x" * 60_000 for number in range(100)]
    model.script(parts)
    async with serving() as server:
        session = await server.client.create()
        slow = socket.socket()
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        slow.connect(("127.0.0.1", server.http.base_url.port))
        reader, writer = await asyncio.open_connection(sock=slow)
        writer.write(
            f"GET /v1/sessions/{session.id}/events HTTP/1.0\r\nHost: localhost\r\n"
            f"Authorization: Bearer {server.token}\r\n\r\n".encode()
        )
        await reader.readuntil(b": open")
        writer.transport.pause_reading()
        await session.send("Say a lot.")
        assert (await tasks_done(session))[-1].subtype == "success"
        await session.aclose()
        writer.transport.resume_reading()
        data = bytearray()
        while b"task_complete" not in data[-70_000:]:
            data += await reader.read(1 << 16)
        writer.close()
    deltas = [line for line in data.splitlines() if line.startswith(b'data: {"type":"delta"')]
    assert "".join(json.loads(line[6:])["text"] for line in deltas) == "".join(parts)


async def test_a_reader_that_leaves_is_forgotten(repo, model):
    async with serving() as server:
        session = await server.client.create()
        await session.send("Hello.")
        async with aclosing(session.stream()) as stream:
            await take_until(stream)
        await session.aclose()
        for _ in range(500):
            gc.collect()
            if not server.pool.known:
                return
            await asyncio.sleep(0.01)
        raise AssertionError("the closed session is still in memory")
