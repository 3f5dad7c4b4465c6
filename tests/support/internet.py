"""A pretend internet on loopback: web servers, a company proxy, and made-up DNS."""

import select
import socket
import ssl
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address

from tests.support.loopback import LoopbackServer

PUBLIC = "11.22.33.44"
"""Only a label: `Internet` turns every connection to it into one to loopback."""


class Internet:
    """Stands in for DNS and routing, so that even a broken guard stays on loopback."""

    def __init__(self, monkeypatch):
        self.names = dict.fromkeys(("docs.test", "other.test", "index.test"), (PUBLIC,))
        self.looked_up = []
        self.dialled = []
        self.dead = set()
        real_lookup, real_connect = socket.getaddrinfo, socket.socket.connect

        def lookup(host, port, family=0, type=0, proto=0, flags=0):
            host = host.decode() if isinstance(host, bytes) else host
            try:
                addresses = [str(ip_address(host))]
            except ValueError:
                self.looked_up.append(host)
                addresses = self.names.get(host, ())
            if not addresses:
                raise socket.gaierror(socket.EAI_NONAME, "unknown name")
            flags = socket.AI_NUMERICHOST
            return [e for a in addresses for e in real_lookup(a, port, 0, type, proto, flags)]

        def connect(sock, address):
            if sock.family == socket.AF_UNIX:
                return real_connect(sock, address)
            self.dialled.append(address[0])
            if address[0] in self.dead or sock.family != socket.AF_INET:
                raise ConnectionRefusedError(111, "Connection refused")
            return real_connect(sock, ("127.0.0.1", address[1]))

        monkeypatch.setattr(socket, "getaddrinfo", lookup)
        monkeypatch.setattr(socket.socket, "connect", connect)


class Site(LoopbackServer):
    """Serves `pages`, echoes a POST, and answers CONNECT like a proxy. `seen` has each request."""

    def __init__(self, certificates=None):
        super().__init__(_Handler)
        self.port = self.server_port
        self.pages = {}
        self.seen = []
        self.page("/", "hello")
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "site.pem", certificates / "site.key")
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def page(self, path, body="", status=200, **headers):
        self.pages[path] = (status, headers, body.encode() if isinstance(body, str) else body)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        self._answer(*self.server.pages.get(self.path.partition("?")[0], (404, {}, b"missing")))

    do_HEAD = do_GET

    def do_POST(self):
        self.server.seen.append((self.path, self.headers))
        self._answer(200, {}, self.rfile.read(int(self.headers.get("content-length", 0))))

    def do_CONNECT(self):
        if self.path in self.server.pages:
            return self.do_GET()
        self.server.seen.append((self.path, self.headers))
        self.close_connection = True
        port = int(self.path.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as far, suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
        return None

    def _answer(self, status, headers, body):
        self.send_response(status)
        for name, value in ({"content_length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
