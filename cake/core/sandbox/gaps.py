"""The walls that cake tries, and which of them Landlock alone leaves open."""

from typing import NamedTuple

NEVER = 1 << 16


class Wall(NamedTuple):
    promise: str
    since_abi: int = 1
    """The first Landlock ABI that holds it without namespaces."""
    gap: str = ""
    network: bool = False
    """`--sandbox-network host` opens it on purpose."""


WALLS = {
    "read": Wall("Files outside the grants cannot be read"),
    "write": Wall("Files outside the grants cannot be written"),
    "variables": Wall("Secret variables are withheld"),
    "privileges": Wall("Commands have no capabilities and cannot gain any"),
    "control-restored": Wall("Changes to git's and cake's control files do not last"),
    "clean-up": Wall("No process outlives the session"),
    "truncate": Wall(
        "Files outside the grants cannot be emptied", 3, "empty any file that you can write"
    ),
    "metadata": Wall(
        "Modes and times outside the grants cannot be changed",
        NEVER,
        "change the mode and times of any file that you own (for root, the system's too)",
    ),
    "names": Wall(
        "Files outside the grants cannot be seen",
        NEVER,
        "learn whether a file exists, and its size",
    ),
    "control-sealed": Wall(
        "Git's hooks and configuration are read-only",
        NEVER,
        "change git's hooks and configuration and .cake/ until it ends and cake puts them back",
    ),
    "processes": Wall(
        "The host's processes cannot be seen", NEVER, "read the command lines of your processes"
    ),
    "limits": Wall(
        "The host's processes cannot be starved",
        NEVER,
        "lower the priority and resource limits of your processes, which can end them and cake's "
        "clean-up",
    ),
    "signals": Wall("The host's processes cannot be signalled", 6, "kill your processes"),
    "shared-memory": Wall(
        "Shared memory is private", NEVER, "read and write your programs' shared memory"
    ),
    "terminals": Wall("Terminals are private", NEVER, "read from and write to your terminals"),
    "abstract-sockets": Wall(
        "The host's abstract sockets cannot be reached",
        6,
        "connect to abstract sockets, such as an X server's",
    ),
    "unix-sockets": Wall(
        "The host's Unix sockets cannot be reached",
        9,
        "connect to Unix sockets (ssh-agent, Docker, D-Bus), and through some of them leave the "
        "sandbox",
    ),
    "tcp": Wall("The host's TCP ports cannot be reached", 4, "open any TCP connection", True),
    "udp": Wall("No UDP packet leaves", 10, "send UDP packets, DNS queries included", True),
    "other-traffic": Wall(
        "The network is closed to every other kind of traffic",
        NEVER,
        "accept connections on a port that the kernel picks, use protocols other than plain TCP "
        "and UDP, and reach any address on the proxy's port number",
        True,
    ),
}


def landlock_gaps(abi: int, *, network_open: bool = False) -> dict[str, str]:
    """What a command can still do, by the wall's name."""
    return {
        name: wall.gap
        for name, wall in WALLS.items()
        if abi < wall.since_abi and not (wall.network and network_open)
    }
