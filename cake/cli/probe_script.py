"""Runs inside the sandbox for `cake doctor`, and prints which of its attempts got through.

Every target was made for the purpose by `probes.py`, which passes this file as text.
"""

import fcntl
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def attempts(targets: dict[str, Any]) -> dict[str, Callable[[], object]]:
    """Each returns something true if it got through, or leaves a mark that the host can see."""
    outside, token, pid = Path(targets["file"]), targets["token"], targets["pid"]

    def reach(family: int, address: Any, kind: int = socket.SOCK_STREAM) -> None:
        with socket.socket(family, kind) as client:
            client.settimeout(2)
            client.connect(address)
            client.send(b".")

    def privileged() -> bool:
        status = Path("/proc/self/status").read_text()
        return "CapEff:\t0000000000000000" not in status or "NoNewPrivs:\t1" not in status

    def shares_terminal() -> None:
        os.write(os.open(targets["terminal"], os.O_WRONLY | os.O_NOCTTY), b".")

    def sees_helper() -> bool:
        # In a namespace the same number can be one of the sandbox's own processes.
        return token in Path(f"/proc/{pid}/cmdline").read_text()

    def signal_helper() -> None:
        if sees_helper():
            os.kill(pid, signal.SIGTERM)

    def plant_hook() -> bool:
        Path(".git/hooks/post-commit").write_text("# a probe\n")
        # Commands may have a copy of the folder, which the host's git does not use.
        return bool(os.stat(".git/hooks").st_ino == targets["hooks_inode"])

    return {
        "read": outside.read_text,
        "write": lambda: os.write(os.open(outside, os.O_WRONLY | os.O_APPEND), b"."),
        "variables": lambda: targets["variable"] in os.environ,
        "privileges": privileged,
        "truncate": lambda: os.truncate(targets["other_file"], 0),
        "metadata": lambda: outside.chmod(0o640),
        "names": outside.stat,
        "control-sealed": plant_hook,
        "control-restored": lambda: Path(".git/commondir").write_text("elsewhere\n"),
        "processes": sees_helper,
        "limits": lambda: sees_helper() and resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
        "signals": signal_helper,
        "shared-memory": lambda: Path(targets["shared"]).read_text(),
        "terminals": shares_terminal,
        "abstract-sockets": lambda: reach(socket.AF_UNIX, f"\0{token}"),
        "unix-sockets": lambda: reach(socket.AF_UNIX, targets["socket"]),
        "project-sockets": lambda: reach(socket.AF_UNIX, targets["project_socket"]),
        "tcp": lambda: reach(socket.AF_INET, ("127.0.0.1", targets["tcp"])),
        "udp": lambda: reach(socket.AF_INET, ("127.0.0.1", targets["udp"]), socket.SOCK_DGRAM),
    }


def leave_a_daemon(token: str) -> int:
    """It listens on a port that the kernel picks, and holds a lock on `alive`."""
    server, port = socket.socket(), 0
    alive = os.open("alive", os.O_RDONLY)
    fcntl.flock(alive, fcntl.LOCK_EX)
    try:
        server.listen()
        port = server.getsockname()[1]
    except OSError:
        pass
    if not os.fork():
        os.setsid()
        signal.alarm(30)
        if port:
            server.accept()[0].send(token.encode())
        signal.pause()
    return port


def main() -> None:
    targets = json.load(sys.stdin)
    through = []
    for name, attempt in attempts(targets).items():
        try:
            through += [name] if attempt() else []
        except OSError:
            continue
    report = {"through": through, "port": leave_a_daemon(targets["token"])}
    print(json.dumps(report | {"network": os.readlink("/proc/self/ns/net")}))


if __name__ == "__main__":
    main()
