import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cake.config.settings import Limits
from cake.core.sandbox.limits import bounds
from cake.core.sandbox.limits.bounds import MB, bounds_of
from cake.core.sandbox.limits.cgroup import Cgroup, delegated_folder, memory_limits
from cake.errors import SandboxError
from tests.support.sandbox import write


def test_the_defaults_follow_the_machine_the_container_and_the_engine(monkeypatch):
    monkeypatch.setattr(bounds, "memory_limits", list)
    assert bounds_of(Limits())[:2] == (psutil.virtual_memory().total * 3 // 4, 4096)
    monkeypatch.setattr(bounds, "memory_limits", lambda: [1 << 62, 400 * MB])
    assert bounds_of(Limits()).memory == 300 * MB
    assert bounds_of(Limits(), engine_memory=200 * MB).memory == 150 * MB


def test_too_little_memory_is_refused_by_name():
    with pytest.raises(SandboxError, match=r"max_memory_mb = 4 .* at least 32"):
        bounds_of(Limits(max_memory_mb=4))


def test_the_limits_above_cake_are_read_from_both_versions_of_cgroups(tmp_path):
    membership = write(tmp_path / "own", "4:memory:/outside/the/container\n0::/a/b\n")
    write(tmp_path / "memory/memory.limit_in_bytes", "7\n")
    write(tmp_path / "a/b/memory.max", "max\n")
    write(tmp_path / "a/memory.max", "5\n")
    assert sorted(memory_limits(tmp_path, membership)) == [5, 7]


def test_only_a_cgroup_that_was_handed_to_an_ordinary_user_is_used(tmp_path):
    membership = write(tmp_path / "own", "0::/apps/terminal\n")
    controllers = write(tmp_path / "apps/cgroup.subtree_control", "memory pids\n")
    limit = write(tmp_path / "apps/terminal/memory.max", "max\n")
    assert delegated_folder(tmp_path, membership) == (tmp_path / "apps" if os.geteuid() else None)
    limit.write_text("1000000\n")
    assert delegated_folder(tmp_path, membership) is None
    limit.write_text("max\n")
    controllers.write_text("pids\n")
    assert delegated_folder(tmp_path, membership) is None


def test_a_cgroup_holds_its_process_to_the_ceiling_and_is_removed():
    parent = delegated_folder() or Path("/sys/fs/cgroup/pids")
    if not os.access(parent, os.W_OK):
        pytest.skip("no cgroup may be made here")
    code = "import os; input(); os.fork()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stderr=-1) as process:
        cgroup = Cgroup(parent, process.pid, {"pids.max": 1, "memory.max": None})
        said = process.communicate(b"\n")[1]
    cgroup.remove()
    assert b"Resource temporarily unavailable" in said
    assert not (parent / f"cake-sandbox-{process.pid}").exists()
