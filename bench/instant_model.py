"""A model on loopback that asks for a set number of distinct commands and costs almost nothing."""

import json
import socketserver
import threading
import time

_USAGE = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}

EDITS = ("Edit", "Write", "command")
EDITED = "package0/edited.py"


class InstantModel(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128  # Or early verdicts overflow it, and wait a second to connect.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.origin = f"http://127.0.0.1:{self.server_address[1]}"
        self.expect(0)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def expect(self, commands, thinking=0.0, edit=None):
        """With `edit`, one of `EDITS`, a file is changed before each command. Only cake can."""
        self.commands, self.thinking, self.edit = commands, thinking, edit
        self.arrivals, self.verdicts, self.first_size, self.last_body = [], 0, 0, b""

    def answer(self, path, body):
        # Bodies are searched, never parsed, so that the model's cost does not grow with history.
        if b"repo_digest" in body[-600:]:
            self.verdicts += 1
            return _chat({"content": '{"verdict":"allow"}'})
        self.arrivals.append(time.perf_counter())
        self.first_size, self.last_body = self.first_size or len(body), body
        if self.thinking:
            time.sleep(self.thinking)
        turn = len(self.arrivals)
        number = (turn + 1) // 2 if self.edit else turn
        command = f"echo ran-$((1000+{number}))" if number <= self.commands else None
        if command and self.edit and turn % 2:
            return _chat(_call(turn, *_edit_call(self.edit, number)))
        if path.endswith(b"/responses"):
            return _responses(turn, command)
        if b"COMPLETE_TASK_AND_SUBMIT" in body[:8000]:
            command = command or "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
            message = _call(turn, "bash", {"command": command})
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return "application/json", json.dumps({"choices": [choice], "usage": _USAGE})
        return _chat(_call(turn, "Bash", {"command": command}) if command else {"content": "Done."})

    def handle_error(self, request, client_address):
        """Agents hang up without ceremony."""


def _edit_call(edit, number):
    """The tool and the arguments that change one file."""
    path, text = EDITED, f"EDITED = {number}\n"
    if edit == "Write":
        return "Write", {"path": path, "content": text}
    if edit == "Edit" and number > 1:
        change = {"old_text": f"EDITED = {number - 1}\n", "new_text": text}
        return "Edit", {"path": path, "edits": [change]}
    return "Bash", {"command": f"echo EDITED = {number} > {path}"}


def _call(turn, name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"index": 0, "id": f"call_{turn}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def _events(*events):
    return "text/event-stream", "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def _chat(delta):
    kind, text = _events({"choices": [{"delta": delta, "finish_reason": "stop"}], "usage": _USAGE})
    return kind, text + "data: [DONE]\n\n"


def _responses(turn, command):
    text = [{"type": "output_text", "text": "Done."}]
    item = {"type": "message", "role": "assistant", "id": f"msg_{turn}", "content": text}
    if command:
        item = {"type": "function_call", "call_id": f"call_{turn}", "name": "exec_command"}
        item["arguments"] = json.dumps({"cmd": command})
    return _events(
        {"type": "response.created", "response": {"id": f"resp_{turn}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"resp_{turn}"}},
    )


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        while start := self.rfile.readline().split():
            length = 0
            while line := self.rfile.readline().strip():
                if line.lower().startswith(b"content-length:"):
                    length = int(line.partition(b":")[2])
            body = self.rfile.read(length)
            status, kind, text = "404 Not Found", "application/json", "{}"
            if start[0] == b"POST" and start[1].endswith((b"/completions", b"/responses")):
                status, (kind, text) = "200 OK", self.server.answer(start[1], body)
            head = f"HTTP/1.1 {status}\r\ncontent-type: {kind}\r\ncontent-length: {len(text)}"
            self.wfile.write(f"{head}\r\n\r\n{text}".encode())
