"""A stand-in for Telegram's Bot API on loopback, with its offsets, limits and errors."""

import json
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import LoopbackServer
from tests.support.waiting import until

TOKEN = "123456:test-token-that-must-stay-secret"
ADA = 42


class Telegram(LoopbackServer):
    def __init__(self):
        super().__init__(_Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.updates, self.sent = [], []
        self.failures = {"getUpdates": deque(), "sendMessage": deque()}
        """Statuses that the next calls get."""
        self.forgetful = False
        """Whether acknowledgements are lost, as when a poller dies before its next call."""
        self._next_id = 100
        self._news = threading.Condition()

    def write(self, text, user=ADA, chat=None, age=0):
        message = {
            "from": {"id": user},
            "chat": {"id": chat or user},
            "date": int(time.time()) - age,
        }
        self.push({"message": message | ({"text": text} if text else {"sticker": {}})})

    def push(self, update):
        with self._news:
            self._next_id += 1
            self.updates.append({"update_id": self._next_id} | update)
            self._news.notify_all()

    def texts(self, chat=ADA):
        return [message["text"] for message in self.sent if message["chat_id"] == chat]

    async def ask(self, text, expecting, chat=ADA):
        """Writes, and returns the first new reply that holds `expecting`."""
        seen = len(self.texts(chat))
        self.write(text, chat=chat)

        def replies():
            return [reply for reply in self.texts(chat)[seen:] if expecting in reply]

        await until(replies)
        return replies()[0]

    def answer(self, path, fields):
        prefix, _, method = path.rpartition("/")
        if prefix != f"/bot{TOKEN}":
            return 401, "Unauthorized"
        if method == "getMe":
            return 200, {"username": "Cake_bot"}
        if self.failures[method]:
            return self.failures[method].popleft(), f"trouble at {path}"
        if method == "sendMessage":
            if not fields["text"].strip() or len(fields["text"].encode("utf-16-le")) > 8192:
                return 400, "Bad Request: message is too long or empty"
            self.sent.append(fields)
            return 200, {}
        with self._news:

            def unseen():
                return [each for each in self.updates if each["update_id"] >= fields["offset"]]

            if not self.forgetful:
                self.updates = unseen()
            return 200, self._news.wait_for(unseen, fields["timeout"])[:100]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        fields = json.loads(self.rfile.read(int(self.headers["content-length"])))
        status, result = self.server.answer(self.path, fields)
        reply = {"ok": True, "result": result}
        if status != 200:
            reply = {"ok": False, "error_code": status, "description": result}
            reply["parameters"] = {"retry_after": 0.05}
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
