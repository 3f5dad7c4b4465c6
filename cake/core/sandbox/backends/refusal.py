"""Finds out why this machine refuses namespaces, and what lifts the refusal."""

import errno
import os
import shlex
from pathlib import Path
from typing import NamedTuple

from cake.config.paths import shipped
from cake.core.sandbox.paths import read_small

_LIMITS = ("user", "mnt", "pid", "ipc", "net")
_CONTAINER_MARKS = (".dockerenv", "run/.containerenv", "run/secrets/kubernetes.io")
_UNMASK = "--security-opt systempaths=unconfined"
_POD_REMEDY = "use a pod that may make them (`cake batch --sandbox-backend native` asks for one)"


class Diagnosis(NamedTuple):
    cause: str
    remedy: str = ""
    """What gives the full sandbox, if that is known."""
    from_outside: bool = False
    """The remedy cannot be applied from where cake runs."""


def diagnose(reason: str, root: Path = Path("/")) -> Diagnosis:
    """`reason` is the step that failed and the kernel's word. `root` holds `proc`."""

    def read(name: str) -> str:
        return os.fsdecode(read_small(root / "proc" / name)).strip()

    in_pod = "KUBERNETES_SERVICE_HOST=" in read("self/environ")
    contained = in_pod or any(os.path.lexists(root / mark) for mark in _CONTAINER_MARKS)

    def sysctl(cause: str, setting: str) -> Diagnosis:
        where = " on the container's host" if contained else ""
        return Diagnosis(cause, f"run `sudo sysctl -w {setting}`{where}", contained)

    if reason.endswith(os.strerror(errno.ENOSPC)) and reason.startswith("unshare"):
        for name in (f"max_{kind}_namespaces" for kind in _LIMITS):
            if read(f"sys/user/{name}") == "0":
                return sysctl(f"the sysctl user.{name} is 0", f"user.{name}=15000")
        return Diagnosis(
            "a limit such as user.max_user_namespaces is used up, here or in an outer namespace",
            "raise that limit with sysctl",
            from_outside=True,
        )

    mounts = [line.split()[4] for line in read("self/mountinfo").splitlines()]
    masked = any(path.startswith("/proc/") and "binfmt_misc" not in path for path in mounts)
    profiled = read("self/attr/current").startswith(("docker-default", "containers-", "cri-"))
    options = [_UNMASK] if masked else []
    if profiled:
        options.append("--security-opt apparmor=unconfined")

    def restart(cause: str, *more: str) -> Diagnosis:
        if in_pod:
            return Diagnosis(f"{cause}, as is usual in a Kubernetes cluster", _POD_REMEDY, True)
        return Diagnosis(cause, f"start the container with `{' '.join([*more, *options])}`", True)

    if reason.startswith("unshare"):
        if mounts and "/" not in mounts:
            return Diagnosis("cake runs in a chroot", "run cake outside the chroot", True)
        filtered = "Seccomp:\t2" in read("self/status")
        if filtered and contained:
            cause = "this container's seccomp profile forbids them"
            return restart(cause, "--security-opt seccomp=unconfined")
        if read("sys/kernel/unprivileged_userns_clone") == "0":
            name = "kernel.unprivileged_userns_clone"
            return sysctl(f"the sysctl {name} is 0", f"{name}=1")
        if filtered:
            return Diagnosis(
                "a seccomp filter forbids them, from a container, a service or another sandbox",
                "start cake without that filter (for systemd, RestrictNamespaces=no)",
                from_outside=True,
            )
    elif profiled:
        return restart("this container's AppArmor profile forbids mounts")
    elif masked and reason.startswith("mount") and "proc" in reason:
        return restart("this container masks parts of /proc, so no new one may be mounted")
    if read("sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        name = "kernel.apparmor_restrict_unprivileged_userns"
        cause = f"AppArmor restricts them ({name} is 1)"
        return sysctl(cause, f"{name}=0") if contained else Diagnosis(cause, _install_profile())
    if reason == f"unshare: {os.strerror(errno.EPERM)}":
        # A chroot onto a mount point leaves no mark, and is the kernel's usual other reason.
        return Diagnosis(f"{reason}, most likely for a chroot", "run cake outside the chroot", True)
    return Diagnosis(reason)


def _install_profile() -> str:
    profile = shlex.quote(str(shipped("sandbox/cake.apparmor")))
    return (
        f"""run `sed "s|@CAKE@|$(realpath "$(command -v cake)")|" {profile} """
        "| sudo tee /etc/apparmor.d/cake && sudo apparmor_parser --replace /etc/apparmor.d/cake`"
    )
