"""An editor on the protocol's own package, which runs the real `cake acp`."""

import asyncio
import json
import os
from contextlib import asynccontextmanager

from acp import schema, spawn_agent_process

from tests.support.user import CAKE


class Editor:
    """`wire` has every message from cake, as JSON and in order."""

    def __init__(self):
        self.wire, self.asked = [], []
        self.answer = "deny"
        """An option's id, or a coroutine function that gives the reply."""

    def observe(self, event):
        if event.direction == "incoming":
            self.wire.append(event.message)

    async def session_update(self, **_):
        pass

    async def request_permission(self, tool_call, options, **_):
        self.asked.append((json.dumps(tool_call.model_dump(mode="json")), options))
        if callable(self.answer):
            return await self.answer()
        return chosen(self.answer)

    async def new(self, folder, servers=()):
        return (await self.agent.new_session(cwd=str(folder), mcp_servers=list(servers))).session_id

    async def send(self, session, *blocks):
        blocks = [schema.TextContentBlock(text=b) if isinstance(b, str) else b for b in blocks]
        return (await self.agent.prompt(session_id=session, prompt=blocks)).stop_reason

    async def reply_to(self, session, *blocks):
        self.wire.clear()
        assert await self.send(session, *blocks) == "end_turn"
        return self.text()

    async def mode(self, session, name):
        await self.agent.set_session_mode(session_id=session, mode_id=name)

    def updates(self, kind):
        sent = (m["params"]["update"] for m in self.wire if m.get("method") == "session/update")
        return [update for update in sent if update["sessionUpdate"].startswith(kind)]

    def text(self, kind="agent_message_chunk"):
        return "".join(update["content"]["text"] for update in self.updates(kind))

    def calls(self):
        """Each tool call as the editor would show it in the end."""
        calls = {}
        for update in self.updates("tool_call"):
            assert (update["sessionUpdate"] == "tool_call") != (update["toolCallId"] in calls)
            calls.setdefault(update["toolCallId"], {}).update(update)
        return list(calls.values())

    def diffs(self):
        parts = (part for call in self.calls() for part in call.get("content", ()))
        return [(p["path"], p.get("oldText"), p["newText"]) for p in parts if p["type"] == "diff"]


def chosen(option):
    return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(option_id=option))


@asynccontextmanager
async def editor_with(*flags, cwd="/", env=None):
    editor = Editor()
    async with spawn_agent_process(
        editor,
        CAKE,
        "acp",
        *flags,
        env=os.environ | (env or {}),
        cwd=cwd,
        observers=[editor.observe],
    ) as (editor.agent, editor.process):
        offer = {"fs": {"readTextFile": True, "writeTextFile": True}, "terminal": True}
        offer = schema.ClientCapabilities.model_validate(offer)
        await editor.agent.initialize(protocol_version=1, client_capabilities=offer)
        yield editor
        editor.process.stdin.close()
        assert await asyncio.wait_for(editor.process.wait(), 60) == 0
    used = {message.get("method") for message in editor.wire}
    assert used <= {None, "session/update", "session/request_permission", "$/cancel_request"}
