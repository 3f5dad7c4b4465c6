"""Runs a GGUF model in llama.cpp's server, on loopback, for as long as cake runs."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from cake.config.settings import ModelSettings
from cake.errors import SetupError
from cake.text import one_line

CONTEXT_WINDOW = 32_768
INSTALL_ADVICE = "reinstall cake with its `local` extra"


class EmbeddedServer:
    """A process of its own, so that a crash or a long download cannot hold cake up."""

    def __init__(self, source: str, context_window: int, download: bool = True) -> None:
        if not installed():
            raise SetupError(f"the embedded model needs llama.cpp; {INSTALL_ADVICE}")
        repo, file = _locate(source)
        self.key = os.urandom(24).hex()
        self._source = source
        self._url = ""
        self._starting = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # -P and the root folder keep the project's files off the import path.
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("llama_server.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd="/",
            bufsize=0,
            start_new_session=True,  # Ctrl-C ends a turn, not the model.
        )
        self.pid = self._process.pid
        # The key goes through the pipe, where `ps` does not show it.
        request = {"repo": repo, "file": file, "key": self.key}
        line = json.dumps(request | {"context_window": context_window, "download": download})
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait_for_url(self, say: Callable[[str], object] = len) -> str:
        """Blocks until the model is loaded."""
        assert self._process.stdout is not None
        with self._starting:
            while not self._url:
                message = json.loads(self._process.stdout.readline() or '{"error": ""}')
                if "error" in message:
                    raise self._failure(message["error"])
                if "say" in message:
                    say(message["say"])
                else:
                    self._url = f"{message['url']}/v1"
        return self._url

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _failure(self, reason: str) -> SetupError:
        self.stop()
        self._log.seek(0)
        lines = self._log.read(65536).decode(errors="replace").splitlines()
        said = next((line for line in lines if "error" in line.lower()), "")
        reason = "; ".join(filter(None, (reason, said))) or "it stopped, perhaps for lack of memory"
        return SetupError(
            f"cannot start the embedded model {self._source}: {one_line(reason, 400)}. "
            "Name another GGUF file with --model FILE.gguf, "
            "or set up a provider with `cake init --guided`"
        )


servers: dict[tuple[str, int], EmbeddedServer] = {}
"""Those that this process started, by model file and context window."""


def installed() -> bool:
    return all(find_spec(name) for name in ("xllamacpp", "huggingface_hub"))


def server_for(model: ModelSettings, download: bool = True) -> EmbeddedServer:
    """The agent, the judge and subagents share one server for one file."""
    spec = model.model, model.context_window or CONTEXT_WINDOW
    if spec not in servers or not servers[spec].running:
        servers[spec] = EmbeddedServer(*spec, download)
    return servers[spec]


async def start(model: ModelSettings, say: Callable[[str], None], download: bool = True) -> None:
    server, loop = server_for(model, download), asyncio.get_running_loop()
    try:
        await asyncio.to_thread(
            server.wait_for_url, lambda text: loop.call_soon_threadsafe(say, text)
        )
    except asyncio.CancelledError:
        server.stop()
        raise


def _locate(source: str) -> tuple[str | None, str]:
    """A Hugging Face repository and a file in it, or None and a path."""
    if source.startswith("hf:"):
        parts = source.removeprefix("hf:").split("/", 2)
        if len(parts) < 3 or not all(parts):
            raise SetupError(f"write {source} as hf:OWNER/REPOSITORY/FILE.gguf")
        return "/".join(parts[:2]), parts[2]
    path = os.path.abspath(os.path.expanduser(source))
    if not os.path.isfile(path):
        raise SetupError(
            f"there is no model file {path}; name a GGUF file, or hf:OWNER/REPOSITORY/FILE.gguf"
        )
    return None, path
