"""Stands in for git's HTTP helper and for ssh, inside the sandbox. It holds no secret or right.

For one of the user's remotes it leads git to cake's relay. For anything else it becomes the real
program. It runs as a script, so it imports nothing of cake's.
"""

import base64
import json
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, NoReturn

RELAY_HOST = "git.cake.invalid"
_PIECE = 1 << 18


def _proxy() -> str:
    return os.environ.get("CAKE_GIT_RELAY") or os.environ.get("http_proxy", "")


def _connect(**hello: object) -> socket.socket:
    found = re.fullmatch(r"http://(cake:\w+)@(127\.0\.0\.1):(\d+)", _proxy())
    if not found:
        raise ConnectionError
    line = socket.create_connection((found[2], int(found[3])))
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    login = base64.b64encode(found[1].encode()).decode()
    head = f"CONNECT {RELAY_HOST}:80 HTTP/1.1\r\nHost: {RELAY_HOST}\r\n"
    line.sendall(f"{head}Proxy-Authorization: Basic {login}\r\n\r\n".encode())
    if b" 200 " not in line.recv(4096):
        raise ConnectionError
    line.sendall(json.dumps(hello).encode() + b"\n")
    return line


def _next_key(messages: IO[bytes]) -> str | None:
    for message in map(json.loads, messages):
        if "key" in message:
            return message["key"] and str(message["key"])
        print(f"cake: {message['say']}", file=sys.stderr)
    sys.exit("fatal: cake did not connect to the remote")


def _answer(line: socket.socket, messages: IO[bytes]) -> None:
    with suppress(OSError):
        for message in map(json.loads, messages):
            if "say" in message:
                print(f"cake: {message['say']}", file=sys.stderr)
            else:
                commits = _commits_between(*message["prove"]) or b"\n"
                line.sendall(b"%d\n%b" % (len(commits), commits))


def _commits_between(old: str, new: str) -> bytes:
    def git(*arguments: str, text: bytes = b"") -> bytes:
        argv = ["git", "--no-replace-objects", *arguments]
        return subprocess.run(argv, input=text, capture_output=True).stdout

    names = git("rev-list", "--ancestry-path", f"{old}..{new}")
    return git("cat-file", "--batch=%(objectsize)", text=names)


def _ssh_request(arguments: list[str]) -> tuple[str, str] | None:
    """The repository's address and the service, if git wants one."""
    found = re.fullmatch(r"(git-(?:upload|receive)-pack) '(.*)'", "".join(arguments[-1:]))
    if not found or len(arguments) < 2:
        return None
    user, at, host = arguments[-2].rpartition("@")
    place = user + at + (f"[{host}]" if ":" in host else host)
    path = found[2].replace("'\\''", "'").replace("'\\!'", "!")
    if "-p" not in arguments[:-3]:
        return f"{place}:{path}", found[1]
    port = arguments[arguments.index("-p") + 1]
    return f"ssh://{place}:{port}/{path.removeprefix('/').replace('%', '%25')}", found[1]


def _carry_ssh(key: str, service: str) -> int:
    data = _connect(key=key, service=service, protocol=os.environ.get("GIT_PROTOCOL"))

    def upload() -> None:
        with suppress(OSError):
            while piece := os.read(0, _PIECE):
                data.sendall(piece)
            data.shutdown(socket.SHUT_WR)

    threading.Thread(target=upload, daemon=True).start()
    with suppress(OSError):
        while piece := data.recv(_PIECE):
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
    return 0


def _become_real(real: str, name: str, arguments: list[str]) -> NoReturn:
    own = os.path.dirname(os.path.abspath(__file__))
    folders = [folder for folder in os.get_exec_path() if folder != own]
    for folder in folders if name == "ssh" else [real]:
        with suppress(OSError):
            os.execv(f"{folder}/{name}", [name, *arguments])
    sys.exit(f"{name}: not found")


def main(real: str, name: str, *given: str) -> None:
    arguments = list(given)
    wanted = _ssh_request(arguments) if name == "ssh" else ("".join(arguments[-1:]), "")
    key = None
    if wanted:
        with suppress(OSError):
            line = _connect(url=wanted[0])
            messages = line.makefile("rb")
            key = _next_key(messages)
    if not key or not wanted:
        _become_real(real, name, arguments)
    answering = threading.Thread(target=_answer, args=(line, messages), daemon=True)
    answering.start()
    if name == "ssh":
        status = _carry_ssh(key, wanted[1])
    else:
        url = f"http://{RELAY_HOST}/{key}"
        # The repository's own http.proxy would lead elsewhere.
        options = f"{os.environ.get('GIT_CONFIG_PARAMETERS', '')} 'http.{url}.proxy="
        environment = os.environ | {
            "GIT_CONFIG_PARAMETERS": f"{options}{_proxy()}'".strip(),
            "GIT_HTTP_PROXY_AUTHMETHOD": "basic",
            "no_proxy": "localhost",
            "NO_PROXY": "localhost",
        }
        status = subprocess.call([f"{real}/git-remote-http", url, url], env=environment)
    with suppress(OSError):
        line.shutdown(socket.SHUT_WR)
    answering.join(2)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
