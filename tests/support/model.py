"""A model on loopback that answers from a script, over real HTTP."""

import json
from collections import deque
from http.server import BaseHTTPRequestHandler
from itertools import count
from typing import NamedTuple

from tests.support.loopback import LoopbackServer

ALLOW = '{"verdict": "allow"}'
_ids = count(1)


class Failure(NamedTuple):
    status: int
    error: dict


def call(name, **arguments):
    return {"id": f"call_{next(_ids)}", "name": name, "arguments": json.dumps(arguments)}


def bash(command, **arguments):
    return call("Bash", command=command, **arguments)


def block(code="destructive-rm", message="That would delete work."):
    return json.dumps({"verdict": "block", "code": code, "message": message})


class ScriptedModel(LoopbackServer):
    """A reply is text, a `call`, a list of both, an HTTP status, or a function of the request."""

    def __init__(self):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies = deque()
        self.judge = lambda asked: ALLOW
        """Maps the judge's JSON request to a reply."""
        self.finish_reason = "stop"
        self.requests = []
        """The agent's request bodies."""
        self.judged = []
        """The judge's JSON requests."""

    def script(self, *replies):
        self.replies.extend(replies)

    @property
    def results(self):
        """The tool results in the agent's latest request."""
        return [m["content"] for m in self.requests[-1]["messages"] if m["role"] == "tool"]

    def answer(self, body):
        if (asked := _judge_request(body)) is not None:
            self.judged.append(asked)
            return self.judge(asked)
        self.requests.append(body)
        reply = self.replies.popleft() if self.replies else "Done."
        return reply(body) if callable(reply) else reply


def _judge_request(body):
    try:
        asked = json.loads(body["messages"][-1]["content"])
        return asked if "repo_digest" in asked and not body.get("tools") else None
    except (ValueError, TypeError):
        return None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"]))
        reply = self.server.answer(json.loads(raw))
        if isinstance(reply, int):
            reply = Failure(reply, {"message": f"scripted {reply}"})
        if isinstance(reply, Failure):
            return self._send(reply.status, json.dumps({"error": reply.error}))
        chunks, calls = [], count()
        for part in reply if isinstance(reply, list) else [reply]:
            delta = {"content": part}
            if isinstance(part, dict):
                function = {"name": part["name"], "arguments": part["arguments"]}
                entry = {"index": next(calls), "id": part["id"], "function": function}
                delta = {"tool_calls": [entry]}
            chunks.append({"choices": [{"delta": delta}]})
        chunks.append({"choices": [{"delta": {}, "finish_reason": self.server.finish_reason}]})
        usage = {"prompt_tokens": len(raw) // 4, "completion_tokens": 5}
        events = [*map(json.dumps, [*chunks, {"choices": [], "usage": usage}]), "[DONE]"]
        return self._send(200, "".join(f"data: {event}\n\n" for event in events))

    def _send(self, status, text):
        self.send_response(status)
        self.send_header(
            "content-type", "text/event-stream" if status == 200 else "application/json"
        )
        self.send_header("content-length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
