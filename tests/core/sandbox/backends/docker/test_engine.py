"""An engine that is missing, closed, elsewhere or too weak; and a host that is not Linux."""

import asyncio
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.config.settings import SandboxSettings
from cake.core.sandbox.backends.docker.container import ContainerOutput
from cake.core.sandbox.backends.docker.engine import Engine, limits, memory_bytes
from cake.core.sandbox.limits.bounds import Bounds
from cake.errors import SandboxError
from tests.support.docker import run_flags
from tests.support.model import bash
from tests.support.sandbox import write
from tests.support.user import CAKE

ABLE = {"NCPU": 2, "PidsLimit": True, "MemoryLimit": True, "CpuCfsQuota": True}


def test_without_an_engine_nothing_runs(user, repo, model):
    absent = {"DOCKER_HOST": f"unix://{repo}/none"}
    done = user.cake("--sandbox-backend", "docker", "task", env=absent, expect=3)
    assert "no Docker engine answers" in done.stderr and not model.requests


def test_a_closed_socket_is_explained(monkeypatch):
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX) as server:
        server.bind(path := f"{short}/s")
        os.chmod(path, 0)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
        user = os.geteuid()
        os.seteuid(user or 65534)
        try:
            with pytest.raises(SandboxError, match="no permission"):
                Engine()
        finally:
            os.seteuid(user)


def test_only_a_local_socket_is_used(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(SandboxError, match="not on a local socket"):
            Engine()


def test_the_current_context_names_the_socket(user, monkeypatch):
    folder, address = user.home / ".docker", f"unix://{user.home}/desktop"
    meta = {"Name": "desk", "Metadata": {}, "Endpoints": {"docker": {"Host": address}}}
    write(folder / "config.json", '{"currentContext": "desk"}')
    write(folder / f"contexts/meta/{sha256(b'desk').hexdigest()}/meta.json", json.dumps(meta))
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.setenv("DOCKER_CONTEXT", "desk")
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    with pytest.raises(SandboxError, match=f"no Docker engine answers at {address}"):
        Engine()


@pytest.mark.parametrize(("folder", "cause"), [(".", "another folder"), ("new", "it has no /")])
def test_an_engine_that_sees_other_files_is_refused(user, model, folder, cause):
    """cake runs where the project is a mount that the engine does not have."""
    top = write(user.home / "top/engines-file").parent
    script = f"mount -t tmpfs none {top}; mkdir -p {top}/{folder}; cd {top}/{folder}; touch ours"
    private = ["unshare", "-Um", "--map-current-user", "--keep-caps", "sh", "-ec"]
    argv = [*private, f'{script}; exec "$@"', "sh", CAKE, *run_flags(), "task"]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 3 and "cannot see" in done.stderr and cause in done.stderr, done


NOT_LINUX = """
import asyncio, os, select, socket, sys, sysconfig, urllib.request
import docker, psutil
sysconfig.get_config_vars()  # Read from a module that is named after the platform.
sys.platform, sys.modules["landlock"] = "darwin", None
for name in ("O_PATH", "getxattr", "listxattr", "setxattr", "memfd_create",
             "pidfd_open", "sched_getaffinity", "copy_file_range", "fdatasync", "pipe2"):
    vars(os).pop(name, None)
del select.POLLRDHUP
os.process_cpu_count = os.cpu_count  # As Python defines it without sched_getaffinity.
from cake.cli.main import main
main()
"""


def test_a_task_and_its_undo_need_nothing_of_linux_on_the_host(user, repo, model):
    def cake(*args):
        argv = [sys.executable, "-c", NOT_LINUX, *args]
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    model.script(bash("rm README.md; uname"))
    done = cake(*run_flags(), "task")
    assert done.returncode == 0 and "Linux" in model.results[0], done
    assert not (repo / "README.md").exists()
    assert cake("undo").returncode == 0 and (repo / "README.md").exists()
    done = cake(*run_flags(), "--sandbox-mode", "overlay", "task")
    assert done.returncode == 3 and "cannot stage writes" in done.stderr, done


@pytest.mark.parametrize("lacking", ["PidsLimit", "MemoryLimit", "CpuCfsQuota"])
def test_a_limit_that_the_engine_would_drop_stops_the_run(lacking):
    wanted = SandboxSettings(memory="1g", cpus=1.5)
    assert limits(wanted, Bounds(1 << 30, 100), ABLE)["NanoCpus"] == 1_500_000_000
    with pytest.raises(SandboxError, match="cannot enforce"):
        limits(wanted, Bounds(1 << 30, 100), ABLE | {lacking: False})


@pytest.mark.parametrize("cpus", [0.001, 3])
def test_cpus_out_of_range(cpus):
    with pytest.raises(SandboxError, match=r"from 0\.01 to 2"):
        limits(SandboxSettings(cpus=cpus), Bounds(), ABLE)


@pytest.mark.parametrize("text", ["2g", "2G", " 2 GB ", "2GiB", "2048m", "2.0g", "2147483648"])
def test_sizes_as_people_type_them(text):
    assert memory_bytes(text) == 2 << 30


@pytest.mark.parametrize("text", ["", "0", "512", "-1g", "lots", "1e9", "2gg", "9999t", "٢g"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(SandboxError, match="such as 512m"):
        memory_bytes(text)


@given(st.text("0123456789. kmgtibKİ-e\n", max_size=24))
def test_any_size_is_a_limit_or_an_error(text):
    with suppress(SandboxError):
        assert memory_bytes(text) >= 32 << 20


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=40))), st.integers(1, 30))
def test_frames_are_split_wherever_the_reads_end(frames, size):
    data = b"".join(struct.pack("!B3xI", stream, len(part)) + part for stream, part in frames)

    async def read():
        output = ContainerOutput()
        for start in range(0, len(data), size):
            output.feed_data(data[start : start + size])
        output.feed_eof()
        return await output.read(), output.errors

    stdout, stderr = (b"".join(part for kind, part in frames if kind == n) for n in (1, 2))
    assert asyncio.run(read()) == (stdout, stderr[-2000:])
