"""Reads what a push would do to a remote's refs. All of it comes from the sandbox."""

import asyncio
import io
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

from cake.config.paths import data_dir
from cake.core.changes.git.files import algorithm_of
from cake.core.changes.git.scratch import ask_git
from cake.store.files import private_dir

FLUSH = b"0000"
MAX_UPDATES = 10_000
MAX_PROOF_BYTES = 64 << 20
MAX_PROOF_COMMITS = 50_000

_ID = rb"([0-9a-f]{40}|[0-9a-f]{64})"
_UPDATE = re.compile(_ID + b" " + _ID + rb" (refs/[^\x00-\x20\x7f~^:?*\[\\]{1,1000})\n?")
_ORDINARY = ("refs/heads/", "refs/tags/", "refs/notes/")
_COMMIT = re.compile(rb"tree \w+\n((?:parent \w+\n)*)")


class RelayError(Exception):
    """The message goes into the sandbox, so it holds nothing that a helper or a server said."""


class RefUpdate(NamedTuple):
    old: str
    new: str
    ref: str

    @property
    def creates(self) -> bool:
        return not self.old.strip("0")

    @property
    def deletes(self) -> bool:
        return not self.new.strip("0")


class Push(NamedTuple):
    updates: list[RefUpdate]
    capabilities: list[bytes]
    shallow: set[str]
    options: list[str]

    @property
    def is_ordinary(self) -> bool:
        """Through options and refs such as `refs/for/`, a forge merges, rewinds or publishes."""
        return not self.options and all(u.ref.startswith(_ORDINARY) for u in self.updates)

    def rejection(self, reason: str) -> bytes:
        """What a server would answer, so that git fails in its usual words."""
        lines = [b"unpack ok\n", *(os.fsencode(f"ng {u.ref} {reason}\n") for u in self.updates)]
        report = [*map(packet, lines), FLUSH]
        if b"side-band-64k" in self.capabilities:
            report = [*(packet(b"\1" + each) for each in report), FLUSH]
        return b"".join(report)


def packet(data: bytes) -> bytes:
    return b"%04x%b" % (len(data) + 4, data)


def packet_size(head: bytes) -> int:
    """Of what follows these four bytes; 0 for a flush. It is strict, so no server reads another."""
    if head == FLUSH:
        return 0
    if not re.fullmatch(rb"[0-9a-f]{4}", head) or int(head, 16) <= 4:
        raise RelayError("that is not git's protocol")
    return int(head, 16) - 4


def _section(source: IO[bytes], limit: int) -> list[bytes]:
    lines: list[bytes] = []
    while size := packet_size(source.read(4)):
        lines.append(source.read(size))
        if (limit := limit - size) < 0:
            raise RelayError("it names too many refs; push them in parts")
    return lines


def read_push(request: IO[bytes]) -> Push:
    request.seek(0)
    push = Push([], [], set(), [])
    for line in _section(request, MAX_UPDATES * 200):
        if shallow := re.fullmatch(b"shallow " + _ID + b"\n?", line):
            push.shallow.add(shallow[1].decode())
            continue
        if not push.updates:
            line, _, capabilities = line.partition(b"\0")
            # Git takes `push-options=x` for `push-options`.
            push.capabilities.extend(re.findall(rb"[^\s=\0]+", capabilities))
        if not (found := _UPDATE.fullmatch(line)) or len(found[1]) != len(found[2]):
            raise RelayError("only plain ref updates are passed on, and no signed pushes")
        if re.search(rb"//|/\.|\.\.", found[3]):  # A lax server could take it for another ref.
            raise RelayError("a ref's name is not valid")
        push.updates.append(RefUpdate(*map(os.fsdecode, found.groups())))
    if len({update.ref for update in push.updates}) < len(push.updates):
        raise RelayError("it names one ref twice")
    if b"push-options" in push.capabilities:
        push.options.extend(map(os.fsdecode, _section(request, 2000)))
    return push


def advertised_refs(advertisement: bytes) -> dict[str, str]:
    source = io.BytesIO(advertisement)
    lines = _section(source, len(advertisement))
    if lines and lines[0].startswith(b"# service="):
        lines = _section(source, len(advertisement))
    pairs = (os.fsdecode(line.partition(b"\0")[0]).rstrip("\n").partition(" ") for line in lines)
    return {ref: value for value, _, ref in pairs}


async def is_fast_forward(update: RefUpdate, commits: bytes, shallow: Collection[str]) -> bool:
    """Whether `commits`, each a size and a text, lead from the new commit to the old one."""
    parents = await asyncio.to_thread(_parents, commits, algorithm_of(update.new))
    seen, ahead = {update.new}, [update.new]
    for commit in ahead:
        if commit in shallow and commit != update.old:
            continue  # A server may cut the history there.
        unseen = set(parents.get(commit, ())) - seen
        seen |= unseen
        ahead += unseen
    return update.old in seen


def _parents(commits: bytes, algorithm: str) -> Mapping[str, list[str]]:
    """Git names each commit from its content, in a repository that holds nothing else."""
    source, texts = io.BytesIO(commits), list[bytes]()
    while (size := source.readline(12).strip()).isdigit() and len(texts) < MAX_PROOF_COMMITS:
        texts.append(source.read(int(size) + 1)[:-1])
    with TemporaryDirectory(dir=private_dir(data_dir())) as name:
        scratch = Path(name)
        ask_git(scratch, ["init", "--bare", "--template=", f"--object-format={algorithm}"])
        files = [f"commit-{number}" for number in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            (scratch / file).write_bytes(text)
        hashing = ["hash-object", "-t", "commit", "--literally", "--no-filters", "--stdin-paths"]
        names = (ask_git(scratch, hashing, files) or b"").decode().split()
    return {
        commit: found[1].decode().split()[1::2]
        for commit, text in zip(names, texts, strict=False)
        if (found := _COMMIT.match(text))
    }
