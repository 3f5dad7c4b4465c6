"""Servers for tests: in this process, or as the real program."""

import json
import threading
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx

from cake.agent.events import TaskComplete
from cake.agent.resources import Operator
from cake.client import Client
from cake.config.options import Options
from cake.serve.pool import PoolLimits
from cake.serve.server import open_server
from tests.support.model import bash


@asynccontextmanager
async def serving(
    *, patience=60, idle=600, max_sessions=64, heartbeat=False, telegram=False, **options
):
    said = []
    limits = PoolLimits(max_sessions, idle, patience)
    async with open_server(
        Options(**options), Operator(said.append), limits, heartbeat=heartbeat, telegram=telegram
    ) as server:
        token = Path(server.instance.token_file).read_text()
        http = httpx.AsyncClient(
            base_url=server.instance.url,
            headers={"authorization": f"Bearer {token}"},
            verify=False,
            timeout=60,
        )
        async with Client() as client, http:
            yield SimpleNamespace(
                **server._asdict(), client=client, http=http, token=token, said=said
            )


def start_server(user, *flags):
    process = user.start("serve", *flags)
    url = process.stdout.readline().strip()
    assert url.startswith("http://127.0.0.1:"), process.communicate()
    return process, url


async def take_until(stream, kind=TaskComplete):
    """The ids and events up to the first of `kind`."""
    taken = []
    async for event_id, event in stream:
        taken.append((event_id, event))
        if isinstance(event, kind):
            return taken
        assert not isinstance(event, TaskComplete), event
    raise AssertionError(f"the stream ended after {taken}")


async def tasks_done(session, count=1):
    """Every event up to the end of the session's `count`th task."""
    async with aclosing(session.stream()) as stream:
        return [event for _ in range(count) for _, event in await take_until(stream)]


def obey_prompts(model):
    """The agent runs the commands in its prompt, a JSON list, one a turn."""

    def reply(body):
        model.replies.append(reply)
        roles = [message["role"] for message in body["messages"]]
        for index in reversed(range(len(roles))):
            if str(content := body["messages"][index]["content"]).startswith('["'):
                commands, _ = json.JSONDecoder().raw_decode(content)  # cake may add words.
                turn = roles[index:].count("tool")
                return bash(commands[turn]) if turn < len(commands) else "Done."
        return "Done."

    model.script(*[reply] * 200)


def run(*commands):
    return json.dumps(commands)


class Held:
    """A reply that waits until the test lets it go."""

    def __init__(self, reply="Done."):
        self.reached, self.release, self._reply = threading.Event(), threading.Event(), reply

    def __call__(self, body):
        self.reached.set()
        self.release.wait(60)
        return self._reply
