"""A server that wants a token, for the tests of lending."""

import base64
import gzip
import json
import zlib
from contextlib import ExitStack

import pytest

from tests.support.internet import Site, _Handler

TOKEN = "s3cr3t/Token+0123456789abcdefXYZ"
PLACEHOLDER = "cake-lent-GH_TOKEN-placeholder"


def carries(headers, token=TOKEN):
    values = list(headers.values())
    logins = [base64.b64decode(each[6:]).decode() for each in values if each.startswith("Basic ")]
    return any(token in each for each in values + logins)


class Service(Site):
    """Serves its pages only to the token. `/echo/PACKING` repeats the request's headers."""

    def __init__(self, certificates=None):
        super().__init__(certificates)
        self.RequestHandlerClass = _ServiceHandler
        self.requests = []
        self.clients = set()

    @property
    def with_token(self):
        return [line for line, headers in self.requests if carries(headers)]


class _ServiceHandler(_Handler):
    def do_GET(self):
        self.server.requests.append((f"{self.command} {self.path}", self.headers))
        self.server.clients.add(self.client_address)
        self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path.startswith("/echo/"):
            self._echo(self.path.removeprefix("/echo/"))
        elif self.headers["upgrade"] == "websocket":
            self.wfile.write(
                b"HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
            )
            self.wfile.write(self.rfile.readline().upper())
            self.close_connection = True
        elif not carries(self.headers):
            self._answer(401, {}, b"who?")
        elif self.command in ("GET", "HEAD"):
            super().do_GET()
        else:
            self._answer(200, {}, b"{}")

    do_HEAD = do_POST = do_PUT = do_DELETE = do_TRACE = do_GET

    def _echo(self, packing):
        said = self.headers["authorization"]
        body = json.dumps(
            [said, *(base64.b64encode(f"{'x' * n}{said}".encode()).decode() for n in range(3))]
        ).encode()
        if packing == "bytewise":
            self.wfile.write(f"HTTP/1.1 200 {said}\r\nTransfer-Encoding: chunked\r\n\r\n".encode())
            self.wfile.write(b"".join(b"1\r\n%c\r\n" % each for each in body) + b"0\r\n\r\n")
            return
        if packing == "gzip":
            body = gzip.compress(body[:20]) + gzip.compress(body[20:])
        elif packing == "deflate":
            body = zlib.compress(body)
        self._answer(200, {"x_said": said, "content_encoding": packing}, body)


@pytest.fixture
def serve(certificates, monkeypatch):
    for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE"):
        monkeypatch.setenv(name, str(certificates / "ca.pem"))
    with ExitStack() as stack:
        yield lambda tls=True: stack.enter_context(Service(certificates if tls else None))


@pytest.fixture
def service(serve):
    return serve()
