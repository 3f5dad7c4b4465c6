"""Finds running servers. A project has at most one, and it holds a lock for as long as it lives."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cake.config.paths import data_dir
from cake.config.project import Project, find_project
from cake.core.changes.store.records import Lock, names_in
from cake.errors import SetupError, explained
from cake.store.files import write_private
from cake.store.records import Stored

_LOCK_TRIES = 20


def servers_dir() -> Path:
    """Inside cake's data folder, which no sandbox shows."""
    return data_dir() / "servers"


def server_dir(project: Project) -> Path:
    return servers_dir() / project.key


class Instance(Stored):
    version: int = Stored.VERSION
    """`cake ls --json` prints it."""
    pid: int
    url: str
    workspace: str
    started: str
    token_file: str


def instance_in(folder: Path) -> Instance | None:
    """A dead server's record does not count: anybody may be listening on its port by now."""
    return Instance.load(folder / "server.json") if Lock(folder / "lock").is_held() else None


def running() -> list[Instance]:
    found = (instance_in(servers_dir() / name) for name in names_in(servers_dir()))
    return sorted(filter(None, found), key=lambda instance: instance.started)


def find_server(name: str | Path | None = None) -> Instance:
    """By process id, URL or project folder. The default is the project that we are in."""
    wanted = str(name).rstrip("/").replace("//localhost:", "//127.0.0.1:")
    for instance in running():
        if wanted in (str(instance.pid), instance.url):
            return instance
    if name is not None and not Path(name).is_dir():
        raise SetupError(f"no running server matches {str(name)!r}; `cake ls` lists them")
    project = find_project(Path(name) if name else None)
    if found := instance_in(server_dir(project)):
        return found
    raise SetupError(f"no server is running for {project.root}; start one with `cake serve`")


@contextmanager
def claim(project: Project) -> Iterator[None]:
    """Be the project's one server."""
    folder = server_dir(project)
    lock = Lock(folder / "lock")
    with explained("register the server", SetupError):
        # Whoever looks for a server holds the lock for an instant too.
        for _ in range(_LOCK_TRIES):
            if lock.acquire():
                break
            time.sleep(0.01)
        else:
            raise SetupError(f"{project.root} already has a server; `cake ls` shows it")
    try:
        _withdraw(folder)
        yield
    finally:
        _withdraw(folder)
        lock.release()


def publish(project: Project, url: str, token: str) -> Instance:
    folder = server_dir(project)
    instance = Instance(
        pid=os.getpid(),
        url=url,
        workspace=str(project.root),
        started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        token_file=str(folder / "token"),
    )
    write_private(folder / "token", token.encode())
    instance.save(folder / "server.json")
    return instance


def _withdraw(folder: Path) -> None:
    for name in ("server.json", "token"):
        (folder / name).unlink(missing_ok=True)
