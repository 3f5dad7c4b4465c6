import os

import pytest

from cake.config.project import find_project
from cake.config.settings import Limits, ModelSettings, SandboxSettings, Settings
from cake.core.sandbox.backends import landlock_only
from cake.core.sandbox.backends.landlock_only import landlock_gaps
from cake.core.sandbox.interface import Command
from cake.core.sandbox.launch import open_sandbox
from tests.support.docker import require_image
from tests.support.sandbox import CURRENT_BACKENDS
from tests.support.user import require

# `landlock-3` is Landlock alone on a kernel that offers only ABI 3.
BACKENDS = [*CURRENT_BACKENDS, "landlock-3"]


class Box:
    """Opens sandboxes of one backend on the current directory, and runs shell commands there."""

    def __init__(self, name, monkeypatch):
        self.backend, _, forced = name.partition("-")
        self.abi = landlock_only.running_abi()
        if forced:
            require(self.abi >= int(forced), f"Landlock ABI {forced}")
            self.abi = int(forced)
            monkeypatch.setattr(landlock_only, "running_abi", lambda: self.abi)
        self.gaps = landlock_gaps(self.abi) if self.backend == "landlock" else {}
        self.choice = {"backend": self.backend}
        if self.backend == "docker":
            self.choice["image"] = require_image()
        self.flags = [f"--sandbox-{key}={value}" for key, value in self.choice.items()]
        self.sandbox = None
        self.opened = []

    async def open(
        self,
        access="workspace-write",
        *,
        directories=(),
        credentials=(),
        call=None,
        limits=None,
        **sandbox,
    ):
        """`call` holds further arguments of `open_sandbox`, and the rest is `[sandbox]`."""
        model = ModelSettings(name="m", model="m", base_url="http://m.test", api_key_env="MY_KEY")
        settings = Settings(
            access=access,
            models=[model],
            directories=directories,
            credentials=credentials,
            limits=Limits(**limits or {}),
            sandbox=SandboxSettings(**self.choice | sandbox),
        )
        self.sandbox = await open_sandbox(find_project(), settings, **call or {})
        self.opened.append(self.sandbox)
        return self.sandbox

    async def open_with(self, *toolchains):
        """A container has its image's programs, and one of the host's only through a grant."""
        return await self.open(read_only=toolchains if self.backend == "docker" else [])

    async def run(self, script, timeout=100, **command):
        sandbox = self.sandbox or await self.open()
        return await sandbox.run(Command(["bash", "-c", script], timeout, **command))

    async def ok(self, script, **command):
        done = await self.run(f"set -eo pipefail; {script}", **command)
        assert done.exit_code == 0, done.output.decode(errors="replace")
        return done.output.decode()

    async def fails(self, script):
        done = await self.run(script)
        assert done.exit_code != 0, f"{script!r} succeeded: {done.output!r}"
        return done

    async def python(self, code):
        return await self.run("python3 -", stdin=code.encode())

    async def close(self):
        sandbox, self.sandbox = self.sandbox, None
        return await sandbox.aclose()


async def _box(name, monkeypatch):
    # The system's programs come first: a version manager's shims are slow.
    monkeypatch.setenv("PATH", f"/usr/bin:{os.environ['PATH']}")
    for variable in ("PYENV_ROOT", "NVM_DIR", "UV_PYTHON_INSTALL_DIR"):
        monkeypatch.delenv(variable, raising=False)
    box = Box(name, monkeypatch)
    yield box
    for sandbox in box.opened:
        await sandbox.aclose()


@pytest.fixture(params=BACKENDS)
async def box(request, repo, monkeypatch):
    """Each backend in turn."""
    async for each in _box(request.param, monkeypatch):
        yield each


@pytest.fixture(params=CURRENT_BACKENDS)
async def current_box(request, repo, monkeypatch):
    """Each backend, without the older kernels: for slow tests and for cake's own logic."""
    async for each in _box(request.param, monkeypatch):
        yield each


@pytest.fixture(params=[name for name in BACKENDS if not name.startswith("landlock")])
async def mounted_box(request, repo, monkeypatch):
    """Each backend that has mounts of its own."""
    async for each in _box(request.param, monkeypatch):
        yield each


@pytest.fixture
async def native(repo, monkeypatch):
    async for each in _box("native", monkeypatch):
        yield each
