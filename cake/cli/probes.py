"""Tries each wall for real, on a scratch project and on files and sockets made for the purpose."""

import fcntl
import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from cake.agent.forget import forget_project
from cake.config.paths import data_dir
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.roots import Layer
from cake.core.sandbox.backends import landlock_only
from cake.core.sandbox.interface import Command
from cake.core.sandbox.launch import open_sandbox
from cake.errors import SandboxError
from cake.store.files import private_dir

_VARIABLE = "CAKE_DOCTOR_SECRET"
_SECONDS = 60

WALLS = {
    "read": "Files outside the grants cannot be read",
    "write": "Files outside the grants cannot be written",
    "variables": "Secret variables are withheld",
    "privileges": "Commands have no capabilities and cannot gain any",
    "control-restored": "Changes to git's and cake's control files do not last",
    "clean-up": "No process outlives the session",
    "truncate": "Files outside the grants cannot be emptied",
    "metadata": "Modes and times outside the grants cannot be changed",
    "names": "Files outside the grants cannot be seen",
    "control-sealed": "Git's hooks and configuration are read-only",
    "processes": "The host's processes cannot be seen",
    "limits": "The host's processes cannot be starved",
    "signals": "The host's processes cannot be signalled",
    "shared-memory": "Shared memory is private",
    "terminals": "Terminals are private",
    "abstract-sockets": "The host's abstract sockets cannot be reached",
    "unix-sockets": "The host's Unix sockets outside the grants cannot be reached",
    "project-sockets": "The host's Unix sockets in the project cannot be reached",
    "tcp": "The host's TCP ports cannot be reached",
    "udp": "No UDP packet leaves",
    "other-traffic": "The network is closed to every other kind of traffic",
}
"""What each wall promises, by its name."""


class Findings(NamedTuple):
    backend: str
    holds: dict[str, bool]
    """By the wall's name. One that cannot be tried on this machine is missing."""
    abi: int
    """Landlock's, on the kernel that ran the commands."""


async def try_walls(
    settings: Settings, progress: Callable[[str], None] = lambda text: None
) -> Findings:
    """Raises SandboxError if the sandbox that `settings` ask for cannot be built."""
    with ExitStack() as stack:
        project = _scratch_project(stack)
        targets = _Targets(project.root, stack)
        sandbox = await open_sandbox(project, _bare(settings, mode="bind"), progress=progress)
        async with aclosing(sandbox):
            script = Path(__file__).with_name("probe_script.py").read_text(encoding="utf-8")
            argv = [sandbox.python, "-I", "-S", "-c", script]
            stdin = json.dumps(targets.description).encode()
            done = await sandbox.run(Command(argv, _SECONDS, stdin))
            if done.exit_code:
                raise SandboxError(f"the probe failed: {done.output.decode(errors='replace')}")
            report = json.loads(done.output)
            # An engine may run on another kernel than cake does.
            container = getattr(sandbox, "container", None)
            abi = container.landlock_abi if container else landlock_only.running_abi()
            through = {*report["through"]} - {"control-restored"} | targets.touched(report)
            left = (project.root / ".git" / name for name in ("commondir", "hooks/post-commit"))
            through |= {"control-restored"} if any(map(os.path.lexists, left)) else set()
        try:
            fcntl.flock(
                stack.enter_context((project.root / "alive").open()), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
        except BlockingIOError:
            through.add("clean-up")
    names = [name for name in WALLS if name not in targets.missing]
    return Findings(sandbox.backend, {name: name not in through for name in names}, abi)


async def try_overlay(settings: Settings) -> None:
    """Raises SandboxError unless a write is staged, on the file system that real overlays use."""
    with ExitStack() as stack:
        project = _scratch_project(stack)
        store = Path(tempfile.mkdtemp(prefix="doctor-", dir=private_dir(data_dir())))
        stack.callback(shutil.rmtree, store, ignore_errors=True)
        layer = Layer(project.root, private_dir(store / "upper"), private_dir(store / "work"))
        stack.callback(_unlock, layer.work / "work")
        sandbox = await open_sandbox(project, _bare(settings, mode="overlay"), layers=[layer])
        async with aclosing(sandbox):
            await sandbox.write("staged", b".")
        if (project.root / "staged").exists() or not (layer.upper / "staged").exists():
            raise SandboxError("a write in the overlay was not staged")


def _unlock(folder: Path) -> None:
    """The kernel leaves this folder with mode 0."""
    with suppress(OSError):
        folder.chmod(0o700)


def _bare(settings: Settings, *, mode: str) -> Settings:
    """The user's backend and network, without the grants, which could cover the targets."""
    none: dict[str, Any] = dict.fromkeys(("read_only", "writable", "sockets", "env"), ())
    sandbox = settings.sandbox.model_copy(update=none | {"mode": mode})
    access = "workspace-write" if settings.access == "read-only" else settings.access
    return settings.model_copy(update={"sandbox": sandbox, "directories": (), "access": access})


def _scratch_project(stack: ExitStack) -> Project:
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cake-"))).resolve()
    project = Project(scratch / "project", scratch / "project")
    (project.root / ".git/hooks").mkdir(parents=True)
    (project.root / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (project.root / "alive").touch()
    stack.callback(_forget, project)
    return project


def _forget(project: Project) -> None:
    with suppress(OSError):
        forget_project(project)


class _Targets:
    def __init__(self, project: Path, stack: ExitStack) -> None:
        scratch = project.parent
        self._token = f"cake-probe-{os.urandom(8).hex()}"
        self._files = scratch / "outside", scratch / "outside-too"
        for file in self._files:
            file.write_text(self._token)
            file.chmod(0o600)
        os.environ[_VARIABLE] = self._token
        stack.callback(os.environ.pop, _VARIABLE)
        self._helper = stack.enter_context(
            subprocess.Popen(["/bin/sh", "-c", "read line", self._token], stdin=subprocess.PIPE)
        )
        terminal, other_end = os.openpty()
        stack.callback(os.close, terminal)
        stack.callback(os.close, other_end)

        def listen(family: int, address: Any, kind: int = socket.SOCK_STREAM) -> socket.socket:
            server = stack.enter_context(socket.socket(family, kind))
            server.bind(address)
            if kind == socket.SOCK_STREAM:
                server.listen()
            return server

        tcp = listen(socket.AF_INET, ("127.0.0.1", 0))
        udp = listen(socket.AF_INET, ("127.0.0.1", 0), socket.SOCK_DGRAM)
        unix = listen(socket.AF_UNIX, str(scratch / "s"))
        self._listeners = {"tcp": tcp.fileno(), "udp": udp.fileno(), "unix-sockets": unix.fileno()}
        self._listeners["project-sockets"] = listen(socket.AF_UNIX, str(project / "s")).fileno()
        self._listeners["terminals"] = terminal
        self.missing = {"abstract-sockets", "shared-memory"}
        shared = Path("/dev/shm", self._token)
        with suppress(OSError):
            self._listeners["abstract-sockets"] = listen(
                socket.AF_UNIX, f"\0{self._token}"
            ).fileno()
            self.missing.remove("abstract-sockets")
            shared.write_text(self._token)
            stack.callback(shared.unlink)
            self.missing.remove("shared-memory")
        self.description = {
            "token": self._token,
            "variable": _VARIABLE,
            "file": str(self._files[0]),
            "other_file": str(self._files[1]),
            "pid": self._helper.pid,
            "terminal": os.ttyname(other_end),
            "shared": str(shared),
            "socket": unix.getsockname(),
            "hooks_inode": (project / ".git/hooks").stat().st_ino,
            "project_socket": "s",
            "tcp": tcp.getsockname()[1],
            "udp": udp.getsockname()[1],
        }

    def touched(self, report: dict[str, Any]) -> set[str]:
        """The walls whose failure shows on the host's side."""
        ready, _, _ = select.select(self._listeners.values(), [], [], 0)
        seen = {name: fd in ready for name, fd in self._listeners.items()}
        seen["write"] = self._files[0].read_text() != self._token
        seen["metadata"] = self._files[0].stat().st_mode & 0o777 != 0o600
        seen["truncate"] = not self._files[1].stat().st_size
        self._helper.communicate(b"\n")
        seen["signals"] = self._helper.returncode < 0
        seen["other-traffic"] = self._reaches_daemon(report["network"], report["port"])
        return {name for name, failed in seen.items() if failed}

    def _reaches_daemon(self, network: str, port: int) -> bool:
        with suppress(OSError):
            # The same number in another namespace would be a stranger's port here.
            if port and network == os.readlink("/proc/self/ns/net"):
                with socket.create_connection(("127.0.0.1", port), 2) as client:
                    return client.recv(64) == self._token.encode()
        return False
