"""Decides whether a git inside gets the user's credentials, and what it may push with them.

`worker/git_client.py` opens a tunnel to the relay's name and says which repository git wants. That
line stays open for the operation: cake sends messages on it, and asks for the commits of a push.
Git's own bytes come on further connections, which name the operation by a random key.
"""

import asyncio
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import h11

from cake.core.sandbox.network.addresses import is_local, plain_host
from cake.core.sandbox.network.gateway import explain
from cake.core.sandbox.network.peer import Destination, Peer
from cake.core.sandbox.network.remotes import carry
from cake.core.sandbox.network.remotes.config import Remote, host_environment
from cake.core.sandbox.network.remotes.over_http import HttpRemote
from cake.core.sandbox.network.remotes.over_ssh import SshRemote
from cake.core.sandbox.network.remotes.push import (
    MAX_PROOF_BYTES,
    Push,
    RefUpdate,
    RelayError,
    advertised_refs,
    is_fast_forward,
    read_push,
)
from cake.core.sandbox.network.remotes.record import KnownRemotes
from cake.core.sandbox.network.remotes.urls import parse_url
from cake.core.sandbox.network.rules import AllowedHost, Grant, HostRefused, HostRules, NotGranted
from cake.errors import CakeError
from cake.text import authority, one_line, plural

_MAX_OPERATIONS = 16
_MAX_SHOWN = 20
_MAX_SHOWN_LOSSES = 200


class GitOperation:
    """One run of git against one repository."""

    def __init__(self, line: Peer, grant: Grant, remotes: Sequence[Remote]) -> None:
        self.line, self.grant, self.remotes = line, grant, remotes
        self.pushable: Sequence[str] = ()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.turn = asyncio.Lock()
        self.proofs: asyncio.Queue[bytes] = asyncio.Queue(1)
        self.over_http: dict[Remote, HttpRemote] = {}
        self.over_ssh: dict[Remote, SshRemote] = {}

    def remote(self, service: str) -> Remote:
        pushing = service == carry.PUSH
        fitting = [remote for remote in self.remotes if remote.push or not pushing]
        if not fitting:
            raise RelayError("the user fetches from this address, but pushes to another")
        return min(fitting, key=lambda r: (r.push != pushing, r.name not in self.pushable))

    async def tell(self, **message: object) -> None:
        await self.line.write(json.dumps(message).encode() + b"\n")

    async def report(self, note: str, refused_host: str | None = None) -> None:
        self.grant.report(note, refused_host)
        if self.grant.ask is None:  # No result will carry the note.
            await self.tell(say=note)

    async def check_push(self, request: IO[bytes], advertisement: bytes) -> bytes | None:
        """None if it may be passed on, and otherwise the answer for git."""
        push, remote = read_push(request), self.remote(carry.PUSH)
        now = advertised_refs(advertisement)
        # Not every server checks the old value, on which all the rest depends.
        if any(now.get(u.ref) != (None if u.creates else u.old) for u in push.updates):
            return push.rejection("fetch first")
        taken = set(map(str.casefold, now))
        losses = {u: loss for u in push.updates if (loss := await self._loss(u, push, taken))}
        if not push.updates or (not losses and push.is_ordinary and remote.name in self.pushable):
            return None
        what = _describe(push, losses)
        if len(losses) > _MAX_SHOWN_LOSSES:
            raise RelayError(f"it would rewind or delete over {_MAX_SHOWN_LOSSES} refs")
        answer = await self.grant.question("push", f"To {remote.label}: {what}.")
        if answer and answer.allowed:
            return None
        if answer:
            why = f"the user denied it. {answer.advice}".rstrip()
        elif losses:
            why = (
                "rewinding or deleting a remote ref needs the user's yes each time, and nobody"
                " is there to ask. No setting allows it; the user can push it themselves."
            )
        elif not push.is_ordinary:
            why = (
                "a push with options, or to a ref that is no branch, tag or note, needs the"
                " user's yes each time, and nobody is there to ask."
            )
        else:
            why = (
                f'a push needs the user\'s yes, or [git] push = ["{remote.name}"] in their'
                " settings, and nobody is there to ask."
            )
        await self.report(f"Nothing was pushed to {remote.name} ({one_line(what, 300)}): {why}")
        return push.rejection("cake: needs the user's approval")

    async def _loss(self, update: RefUpdate, push: Push, taken: set[str]) -> str | None:
        """What the update would take away, as a verb."""
        if update.deletes:
            return "DELETE"
        if update.ref.startswith("refs/replace/"):
            return "REPLACE HISTORY through"
        if update.creates:  # On some file systems, MAIN is main.
            return "MAYBE OVERWRITE, through its case," if update.ref.casefold() in taken else None
        if update.ref.startswith("refs/tags/"):
            return "MOVE"
        await self.tell(prove=[update.old, update.new])
        proved = await is_fast_forward(update, await self.proofs.get(), push.shallow)
        return None if proved else "REWIND"


def _describe(push: Push, losses: dict[RefUpdate, str]) -> str:
    def words(update: RefUpdate, verb: str) -> str:
        ids = " to ".join(each[:10] for each in update[:2] if each.strip("0"))
        return f"{verb} {update.ref} ({ids})"

    plain = [update for update in push.updates if update not in losses]
    parts = [words(update, verb) for update, verb in losses.items()]
    parts += [words(u, "create" if u.creates else "fast-forward") for u in plain[:_MAX_SHOWN]]
    if more := len(plain[_MAX_SHOWN:]):
        parts.append(f"create or fast-forward {plural(more, 'more ref')}")
    return "; ".join([*parts, *(f"with the option {option!r}" for option in push.options)])


class GitRelay:
    def __init__(self, known: KnownRemotes, rules: HostRules, pushable: Sequence[str]) -> None:
        self._known, self._rules, self._pushable = known, rules, pushable
        self._operations: dict[str, GitOperation] = {}
        self._room = asyncio.Semaphore(_MAX_OPERATIONS)

    async def serve(
        self, client: Peer, request: h11.Request, target: Destination, grant: Grant | None
    ) -> None:
        if target.path is not None:
            key, _, rest = target.path[1:].partition("/")
            await self._join(key, client, request, rest)
            return
        await client.accept_tunnel()
        with suppress(ValueError, TypeError, KeyError, RecursionError, EOFError):
            hello = json.loads(await client.reader.readline())
            if "key" in hello:
                await self._join(str(hello["key"]), client, None, str(hello["service"]), hello)
            else:
                async with self._room:
                    await self._operate(client, str(hello["url"]), grant or Grant(()))

    async def _operate(self, line: Peer, address: str, grant: Grant) -> None:
        key, operation = os.urandom(16).hex(), GitOperation(line, grant, [])
        operation.pushable = self._pushable
        with _within(grant.connections):
            try:
                operation.remotes = await self._confirmed(operation, address)
                if not operation.remotes:
                    await operation.tell(key=None)
                    return
                if await self._prepare(operation):
                    grant.connections.discard(asyncio.current_task())
                self._operations[key] = operation
                await operation.tell(key=key)
                while size := int(await line.reader.readline() or 0):
                    if not 0 < size <= MAX_PROOF_BYTES or operation.proofs.full():
                        return
                    operation.proofs.put_nowait(await line.reader.readexactly(size))
            except HostRefused:
                pass
            except h11.ProtocolError:
                await operation.report("cake could not reach the remote: the exchange broke off.")
            except (RelayError, CakeError, OSError) as error:
                await operation.report(f"cake could not reach the remote: {error}.")
            finally:
                self._operations.pop(key, None)
                for task in operation.tasks:
                    task.cancel()

    async def _confirmed(self, operation: GitOperation, address: str) -> list[Remote]:
        """The user's remotes at this address. It asks about what may not be the user's."""
        known, url = self._known, parse_url(address)
        if not url:
            return []
        known.refresh()
        there = [each for each in known.config.remotes if each.url.repository == url.repository]
        if not there:
            there = [r for r in known.config.submodules if r.url.repository == url.repository]
            if not there or await self._needs_no_login(operation, there):
                return []
            known.want(there)
        marks = {*known.config.setting_marks, *(remote.mark for remote in there)}
        if pending := {mark: text for mark, text in known.pending().items() if mark in marks}:
            what = "; ".join(dict.fromkeys(pending.values()))
            reason = (
                f"cake cannot tell whether you set this in the repository: {what}. Allowing it"
                " lets cake use it with your credentials, outside the sandbox, from now on."
            )
            answer = await operation.grant.question("remote", reason)
            if answer and answer.allowed:
                known.confirm(pending)
            else:
                names = "; ".join(dict.fromkeys(t.partition(" = ")[0] for t in pending.values()))
                await operation.report(
                    f"The user's credentials are not used with {one_line(names, 300)} until the"
                    " user confirms that with `cake trust --git`."
                )
        return [remote for remote in there if remote.mark in (None, *known.confirmed)]

    async def _needs_no_login(self, operation: GitOperation, submodules: list[Remote]) -> bool:
        """Nobody is asked about a public submodule."""
        known, remote = self._known, submodules[0]
        if remote.url.scheme == "ssh" or any(r.mark in known.confirmed for r in submodules):
            return False
        host = remote.url.host
        route = await self._route(operation, host, host, remote.url.port or 0)
        access = known.config.access(known.confirmed, known.writable)
        trust = [o for o in access if not o.name.endswith(("extraheader", "sslcert", "sslkey"))]
        environment = host_environment(known.writable)
        end = await asyncio.to_thread(HttpRemote, remote, route, known.git, trust, environment)
        return await end.is_public()

    async def _prepare(self, operation: GitOperation) -> bool:
        """Checks the host. True if the user's own list allows it."""
        known, listed = self._known, True
        access = known.config.access(known.confirmed, known.writable)
        environment = host_environment(known.writable, access)
        found: dict[str, HttpRemote | SshRemote] = {}
        for remote in operation.remotes:
            url, end = remote.url, found.get(remote.address)
            if not end and url.scheme == "ssh":
                end = await SshRemote.find(url, environment, known.writable)
                try:
                    listed &= (await self._route(operation, url.host, end.host, end.port)).listed
                except OSError:
                    if not end.jumps:
                        raise
                    listed = False
            elif not end:
                route = await self._route(operation, url.host, url.host, url.port or 0)
                listed &= route.listed
                end = await asyncio.to_thread(
                    HttpRemote, remote, route, known.git, access, environment
                )
            found[remote.address] = end
            if isinstance(end, SshRemote):
                operation.over_ssh[remote] = end
            else:
                operation.over_http[remote] = end
        return listed

    async def _route(
        self, operation: GitOperation, alias: str, host: str, port: int
    ) -> AllowedHost:
        grant, alias, host = operation.grant, plain_host(alias), plain_host(host)
        hosts = grant.hosts
        try:
            self._rules.check_denied(alias, port)
            # The port is the remote's own, so a grant need not name it.
            if {alias, host} & {*hosts} or (
                alias != host
                and {None, port} & (grant.ports(alias) | self._rules.listed_ports(alias))
            ):
                hosts = (*hosts, authority(host, port))
            return await self._rules.route(host, port, hosts, tls=True)
        except HostRefused as refusal:
            _, note = explain(refusal, Destination(host, port, None, None), grant)
            if is_local(host):
                grant.proxied_ports.add((host, port))
            await operation.report(note, host if isinstance(refusal, NotGranted) else None)
            raise

    async def _join(
        self,
        key: str,
        client: Peer,
        request: h11.Request | None,
        wanted: str,
        hello: dict[str, Any] | None = None,
    ) -> None:
        if not (operation := self._operations.get(key)):
            await client.refuse(404, "no such git operation")
            return
        with _within(operation.tasks):
            try:
                async with operation.turn:
                    if request:
                        service = carry.http_service(request, wanted)
                        over_http = operation.over_http[operation.remote(service)]
                        await carry.http(client, request, service, over_http, operation.check_push)
                    else:
                        over_ssh = operation.over_ssh[operation.remote(wanted)]
                        protocol = str((hello or {}).get("protocol"))
                        await carry.ssh(client, wanted, protocol, over_ssh, operation.check_push)
            except (RelayError, OSError, h11.ProtocolError, KeyError) as error:
                # h11 quotes the bytes that it did not understand.
                why = error if isinstance(error, RelayError | OSError) else "the exchange broke off"
                note = f"cake's relay to {operation.remotes[0].label} failed: {why}."
                await operation.report(note)
                if request and client.http.our_state is h11.SEND_RESPONSE:
                    await client.refuse(502, note)


@contextmanager
def _within(tasks: set[asyncio.Task[Any]]) -> Iterator[None]:
    """Whoever holds `tasks` can end this one."""
    task = asyncio.current_task()
    assert task
    tasks.add(task)
    try:
        yield
    finally:
        tasks.discard(task)
