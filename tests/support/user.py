"""A user with a scratch home, who runs the real `cake` program."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w

API_KEY = "sk-scripted-0123456789abcdef"
_ROUTES_TO_MODELS = ("_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_API_BASE", "_PROXY")
CAKE = str(Path(sys.executable).with_name("cake"))
REAL_HOME = Path.home()


def require(present, what):
    """A missing part skips on a contributor's machine and fails in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def git(repo, *args):
    done = subprocess.run(["git", *args], cwd=repo, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class User:
    def __init__(self, scratch, monkeypatch):
        self.home = scratch / "home"
        self.config = self.home / ".config/cake"
        self.data = self.home / ".local/share/cake"
        self.config.mkdir(parents=True)
        self.settings = {}
        self._processes = []
        self._monkeypatch = monkeypatch
        (self.home / ".gitconfig").write_text(
            "[user]\nname = Ada Tester\nemail = ada@cake.test\n[init]\ndefaultBranch = main\n"
        )
        for name in list(os.environ):
            ours = name.startswith(("XDG_", "CAKE_", "OLLAMA_")) and not name.startswith(
                "CAKE_TEST"
            )
            if ours or name.upper().endswith(_ROUTES_TO_MODELS):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(self.home))
        if "CAKE_TEST_IMAGE" not in os.environ:
            monkeypatch.setenv("DOCKER_HOST", f"unix://{scratch}/no-engine")
        # First-run discovery must meet a port of ours that refuses, and must download nothing.
        self._closed_port = socket.socket()
        self._closed_port.bind(("127.0.0.1", 0))
        port = self._closed_port.getsockname()[1]
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{port}")
        monkeypatch.setenv("LLAMA_ARG_PORT", str(port))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        # Nor may a tool inside a test find the environment that the tests run in.
        for name in ("HF_HOME", "HF_HUB_CACHE", "UV_PYTHON", "VIRTUAL_ENV"):
            monkeypatch.delenv(name, raising=False)

    def configure(self, **settings):
        """Set top-level keys and tables of the user's settings.toml."""
        self.settings.update(settings)
        (self.config / "settings.toml").write_text(tomli_w.dumps(self.settings))

    def use_model(self, model, priced=True, **fields):
        """With prices of its own, it spares each run the loading of the price list."""
        self._monkeypatch.setenv("SCRIPTED_API_KEY", API_KEY)
        entry = {
            "name": "scripted",
            "model": "scripted-1",
            "base_url": model.url,
            "api_key_env": "SCRIPTED_API_KEY",
        }
        entry |= {"price_input": 0, "price_output": 0} if priced else {}
        self.configure(default_model="scripted", models=[entry | fields])

    def make_repo(self, name):
        path = self.home / name
        path.mkdir()
        (path / "README.md").write_text("# project\n")
        git(path, "init", "-q", "--template=")
        (path / ".git/hooks").mkdir()
        git(path, "add", "-A")
        git(path, "-c", "maintenance.auto=false", "commit", "-qm", "Start")  # It may detach.
        return path

    def start(self, *args, env=None, **popen):
        """Start `cake` in the current directory without waiting for it."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [CAKE, *map(str, args)],
            env=os.environ | (env or {}),
            **pipes | {"encoding": "utf-8", "errors": "surrogateescape"} | popen,
        )
        self._processes.append(process)
        return process

    def cake(self, *args, input=None, expect=0, **popen):
        """Run `cake` to its end and check its exit status, unless `expect` is None."""
        if input is not None:
            popen["stdin"] = subprocess.PIPE
        process = self.start(*args, **popen)
        stdout, stderr = process.communicate(input, timeout=150)
        assert "Traceback (most recent call last)" not in stderr, stderr
        assert expect in (None, process.returncode), f"exit {process.returncode}\n{stdout}{stderr}"
        return subprocess.CompletedProcess(args, process.returncode, stdout, stderr)

    def end_processes(self):
        self._closed_port.close()
        for process in self._processes:
            with process:
                process.kill()
