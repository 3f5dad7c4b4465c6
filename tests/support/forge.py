"""Git servers on loopback: the real `git http-backend` behind a login, and the real sshd."""

import base64
import getpass
import os
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

from tests.support.loopback import LoopbackServer
from tests.support.user import require

PASSWORD = "s3cret-of-the-forge"
LOGIN = "Basic " + base64.b64encode(f"ada:{PASSWORD}".encode()).decode()


class Forge(LoopbackServer):
    """Serves the repositories in `root`. `seen` has each request's path and headers."""

    def __init__(self, root, certificates=None):
        super().__init__(_Handler)
        self.root, self.seen, self.redirects, self.public = root, [], {}, set()
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates / "site.pem", certificates / "site.key")
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def logged_in(self):
        """The first word of each path that was asked for with a login."""
        return {path.split("/")[1] for path, headers in self.seen if headers["Authorization"]}


class _Handler(BaseHTTPRequestHandler):
    wbufsize = 0

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name, _, rest = self.path[1:].partition("/")
        if self.headers["Authorization"] != LOGIN and name not in self.server.public:
            echo = str(self.headers).encode()
            self._head(401, b'WWW-Authenticate: Basic realm="forge"\r\n\r\n' + echo)
        elif moved := self.server.redirects.get(name):
            self._head(301, f"Location: {moved}/{rest}\r\n\r\n".encode())
        else:
            self._run_backend(body)

    do_POST = do_GET

    def _head(self, status, rest):
        self.wfile.write(b"HTTP/1.0 %d -\r\n%b" % (status, rest))

    def _run_backend(self, body):
        path, _, query = self.path.partition("?")
        variables = {f"HTTP_{k.upper().replace('-', '_')}": v for k, v in self.headers.items()} | {
            "PATH": os.defpath,
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "ada",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "CONTENT_LENGTH": str(len(body)),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["git", "http-backend"], env=variables, **pipes) as backend:
            threading.Thread(target=_feed, args=(backend.stdin, body)).start()
            first = backend.stdout.readline()
            self._head(int(first.split()[1]) if first.startswith(b"Status:") else 200, first)
            while piece := backend.stdout.read1(1 << 18):
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


def _feed(pipe, body):
    with suppress(OSError, ValueError), pipe:
        pipe.write(body)


@contextmanager
def sshd(folder, port):
    """Gives an ssh configuration in which `forge` is an alias for it."""
    program = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")
    require(program, "sshd")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    folder.mkdir()
    for name in ("host", "id"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name], check=True)
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/id.pub\nAcceptEnv GIT_PROTOCOL\nUsePAM no\n"
        f"PasswordAuthentication no\nPermitUserRC no\nSetEnv HOME={folder}\n"
    )
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host forge\nHostName 127.0.0.1\nPort {port}\nHost *\nUser {getpass.getuser()}\n"
        f"IdentityFile {folder}/id\nIdentityAgent none\nUserKnownHostsFile {folder}/known\n"
        "KexAlgorithms curve25519-sha256\n"
    )
    log = folder / "log"
    log.touch()
    with subprocess.Popen([program, "-D", "-E", log, "-f", folder / "sshd_config"]) as server:
        try:
            while "listening" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.01)
            yield folder / "config"
        finally:
            server.terminate()
