"""Runs the real core in the test's own process, which is quicker than starting `cake`."""

from contextlib import asynccontextmanager

from cake.agent import events
from cake.agent.resources import Operator
from cake.agent.start import open_session
from cake.config.options import Options


@asynccontextmanager
async def session_with(patience=0, **options):
    """A session whose `heard` lists its events and whose `said` lists its warnings."""
    said = []
    async with open_session(Options(**options), Operator(said.append, None, patience)) as session:
        session.heard, session.said = [], said
        session.subscribe(session.heard.append)
        yield session


async def run_task(task="Do it.", **options):
    """The closing record of one task, and the session that did it."""
    async with session_with(**options) as session:
        return await session.prompt(task, last=True), session


def heard(session, kind):
    return [event for event in session.heard if isinstance(event, kind)]


def answer_with(session, decision, advice=""):
    def listen(event):
        if isinstance(event, events.Question):
            session.permissions.answer(event.question_id, decision, advice)

    session.subscribe(listen)


def assert_paired(request):
    """Each call has exactly one result, right after the message that made it."""
    waiting = []
    for message in request["messages"]:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    assert not waiting
