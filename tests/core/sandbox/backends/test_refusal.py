"""Where cake cannot run, it names the cause."""

import os
import subprocess
import sys
from pathlib import Path

import docker
import pytest

import cake
from cake.core.sandbox.backends.refusal import diagnose
from tests.support.docker import require_image
from tests.support.sandbox import write
from tests.support.user import CAKE

DENIED = "unshare: Operation not permitted"
ROOT_MOUNT = "1 0 8:1 / / rw - ext4 /dev/a rw\n"
IN_POD = {"self/status": "Seccomp:\t2", "self/environ": "KUBERNETES_SERVICE_HOST=api.test"}
APPARMOR = {"sys/kernel/apparmor_restrict_unprivileged_userns": "1"}


@pytest.mark.parametrize(
    ("reason", "files", "cause", "remedy"),
    [
        (DENIED, {"sys/kernel/unprivileged_userns_clone": "0"}, "userns_clone is 0", "clone=1"),
        (DENIED, {"self/mountinfo": "2 1 0:2 / /proc rw - proc proc rw"}, "chroot", "outside"),
        (DENIED, {"self/status": "Seccomp:\t2"}, "seccomp filter", "RestrictNamespaces"),
        ("write uid_map: Operation not permitted", APPARMOR, "AppArmor", "apparmor_parser"),
        ("unshare: No space left on device", APPARMOR, "used up", "sysctl"),
        ("mount /: Permission denied", {"self/attr/current": "docker-default"}, "AppArmor", "=unc"),
        (DENIED, IN_POD, "Kubernetes cluster", "--sandbox-backend native"),
        ("mount /: Invalid argument", {}, "Invalid argument", ""),
    ],
)
def test_the_cause_is_read_from_proc(tmp_path, reason, files, cause, remedy):
    for name, text in ({"self/mountinfo": ROOT_MOUNT} | files).items():
        write(tmp_path / "proc" / name, text)
    found = diagnose(reason, tmp_path)
    assert cause in found.cause and remedy in found.remedy


@pytest.mark.parametrize(
    ("options", "cause"),
    [([], "seccomp profile"), (["seccomp=unconfined"], "masks parts of /proc")],
)
def test_in_a_container_the_first_way_out_works(options, cause):
    # The tests' own Python, with its libraries, is lent to the container.
    lent = {sys.prefix, str(Path(cake.__file__).parent.parent), sys.base_prefix, "/usr"}
    image, engine = require_image(), docker.from_env()
    run = f"{CAKE} exec"
    script = (
        f"mkdir -p /tmp/h/p; cd /tmp/h/p; {run} -- true; echo ===; "
        f"{run} --sandbox-backend landlock -- 'echo $((6 * 7))'"
    )
    container = engine.containers.create(
        image,
        entrypoint=["sh", "-c", script],
        environment={"HOME": "/tmp/h", "CAKE_JUDGE": "off"},
        user="4321",
        network_mode="none",
        security_opt=options,
        volumes=[f"{path}:{path}:ro" for path in lent],
    )
    try:
        container.start()
        container.wait(timeout=100)
        refusal, _, result = container.logs().decode().partition("===")
    finally:
        container.remove(force=True)
        engine.close()
    assert cause in refusal and "systempaths=unconfined" in refusal, refusal
    assert "--sandbox-backend landlock" in refusal.partition("\n  - ")[2].splitlines()[0]
    assert "42" in result.split(), result


def test_a_chroot_is_named(repo, user, model, tmp_path_factory):
    enter = "import os, sys; here = os.getcwd(); os.chroot(sys.argv[1]); os.chdir(here); "
    enter += "os.execv(sys.argv[2], sys.argv[2:])"
    script = 'mount --rbind / "$1" && exec "$2" -c "$3" "$1" "$4" exec -- true'
    words = [tmp_path_factory.mktemp("root"), sys.executable, enter, CAKE]
    argv = ["unshare", "-Urm", "sh", "-c", script, "-", *words]
    refused = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert refused.returncode == 125 and "outside the chroot" in refused.stderr, refused.stderr


def test_a_folder_without_write_permission_stops_the_run(repo, user, model):
    repo.chmod(0o555)
    try:
        assert "chmod u+w" in user.cake("do the task", expect=3).stderr
        assert not model.requests
        user.cake("exec", "--sandbox", "read-only", "--", "true")
    finally:
        repo.chmod(0o755)


def test_another_users_project_stops_root(repo, user, model):
    if os.geteuid():
        pytest.skip("only root can give a folder away")
    os.chown(repo, 4321, 4321)
    assert "belongs to user 4321" in user.cake("do the task", expect=3).stderr
    assert not model.requests
    repo.chmod(0o777)
    user.cake("exec", "--", "touch new")


def test_a_read_only_mount_stops_the_run_unless_writes_are_staged(repo, user, model):
    def on_read_only_mount(*words):
        script = 'mount --bind -o ro "$PWD" "$PWD" && cd "$PWD" && exec "$@"'
        argv = ["unshare", "-Urm", "sh", "-c", script, "-", CAKE, *words]
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    refused = on_read_only_mount("do the task")
    assert refused.returncode == 3 and "read-only mount" in refused.stderr and not model.requests
    staged = on_read_only_mount("exec", "--sandbox-mode", "overlay", "--", "touch new")
    assert staged.returncode == 0, staged.stderr
