"""A long task against a server that holds cake to Anthropic's rules on thinking and pairing."""

import hashlib
import json

from cake.agent import events
from tests.providers.wire import Wire, blocks, stream, text_block
from tests.support.agent import heard, run_task

WINDOW = 16_000


def seal(body, messages):
    """A signature is bound to the system prompt, the tools and every earlier message."""

    def bare(value):
        if isinstance(value, dict):
            return {key: bare(inner) for key, inner in value.items() if key != "cache_control"}
        return [bare(inner) for inner in value] if isinstance(value, list) else value

    prefix = json.dumps(bare([body["system"], body["tools"], messages]), sort_keys=True)
    return hashlib.sha256(prefix.encode()).hexdigest()


def of_type(message, kind):
    return [block for block in message["content"] if block["type"] == kind]


class Strict:
    def __init__(self, turns):
        self.left = turns
        self.faults = []
        self.signatures_checked = 0

    def __call__(self, seen):
        body, tokens = seen.body, len(seen.raw) // 4
        if tokens > WINDOW:
            self.faults.append(f"{tokens} tokens")
        parts = [text_block("Notes.")]
        if "tools" in body:
            self.check(body)
            signature = {"type": "signature_delta", "signature": seal(body, body["messages"])}
            parts = [({"type": "thinking", "thinking": ""}, signature), text_block("Going on.")]
            self.left -= 1
            if self.left >= 0:
                use = {"type": "tool_use", "id": f"use_{self.left}", "name": "Read", "input": {}}
                # The same call again and again would end the run as stuck.
                asked = f'{{"path":"page","end_line":{20 + self.left}}}'
                parts.append((use, {"type": "input_json_delta", "partial_json": asked}))
        return stream(*blocks(*parts, usage={"input_tokens": tokens}))

    def check(self, body):
        messages, waiting = body["messages"], []
        for message in messages:
            if [block["tool_use_id"] for block in of_type(message, "tool_result")] != waiting:
                self.faults.append(f"unpaired {waiting}")
            waiting = [block["id"] for block in of_type(message, "tool_use")]
        signed = [index for index, message in enumerate(messages) if of_type(message, "thinking")]
        for index in {*signed[:1], *signed[-1:]}:
            self.signatures_checked += 1
            if of_type(messages[index], "thinking")[0]["signature"] != seal(body, messages[:index]):
                self.faults.append(f"stale signature at {index}")


async def test_500_turns_and_a_resume_break_no_rule(user, repo):
    (repo / "page").write_text("some words on a line\n" * 20)
    wire, server = await Wire().start(), Strict(500)
    wire.script(*[server] * 700)
    user.use_model(wire, api_type="anthropic", context_window=WINDOW, max_output_tokens=2000)
    done, session = await run_task()
    (repo / "AGENTS.md").write_text("A rule that the first run never saw.")
    server.left = 3
    resumed, _ = await run_task("More.", resume="latest")
    await wire.aclose()
    assert (done.turn_count, resumed.subtype) == (501, "success")
    assert len(heard(session, events.Compacted)) >= 3
    assert server.signatures_checked > 500 and not server.faults
