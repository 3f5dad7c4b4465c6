"""Carries a connection to a host at which a token is lent, one checked request at a time."""

import asyncio
import re
import ssl
import zlib
from contextlib import suppress

import h11

from cake.core.sandbox.network.addresses import kind_of
from cake.core.sandbox.network.peer import Destination, Headers, Peer, end_to_end, join, upload
from cake.core.sandbox.network.rules import AllowedHost, Grant
from cake.core.sandbox.network.tokens.lender import Lender
from cake.core.sandbox.network.tokens.loans import login_for, same_host
from cake.core.sandbox.network.tokens.replies import PACKED, MaskedBody, masks_for
from cake.core.sandbox.network.tokens.requests import NotLent, Outgoing, holds_placeholder, prepare
from cake.core.sandbox.network.tokens.tls import TlsPeer
from cake.core.secrets.mask import Masker
from cake.text import authority

HANDSHAKE_SECONDS = 30

_TLS_HELLO = b"\x16"
_HTTP_REQUEST = re.compile(rb"[A-Z]+ (/|https?://)")
_ARCHIVE_TYPE = re.compile(rb"application/(x-)?(gzip|tar|octet-stream)")


class LendingConnection:
    """`server` is connected to `target` already, and no request goes anywhere else."""

    def __init__(
        self,
        lender: Lender,
        client: Peer,
        server: Peer,
        target: Destination,
        route: AllowedHost,
        grant: Grant | None,
    ) -> None:
        self._lender = lender
        self._client = client
        self._server = server
        self._target = target
        self._handshakes = grant.handshakes if grant else set()
        self._report = grant.report if grant else lambda note: None
        self._place = authority(target.host, target.port)
        self._loans = lender.at(target.host, target.port)
        self._masks = masks_for(self._loans)
        self._masker = Masker(self._masks)
        kinds = set(map(kind_of, route.addresses))
        self._on_this_machine = kinds == {"loopback"} and not route.upstream
        self._tls = False
        self._verified: str | None = None

    async def carry_request(self, request: h11.Request) -> bool:
        """For plain HTTP that was sent to the proxy. False if nothing is lent, and so not done."""
        if self._on_this_machine:
            await self._answer(request)
        elif holds_placeholder(list(request.headers), self._loans) or any(
            (login := login_for([loan], str(self._target.path))) and not login.tls
            for loan in self._loans
        ):
            self._report(
                f"The sandbox lent no token at {self._place}: plain HTTP would show it to the "
                "network. Use https://."
            )
        return self._on_this_machine

    async def carry_tunnel(self) -> None:
        self._client.restart()
        self._server.restart()
        opening = await self._client_speaks()
        self._tls = opening.startswith(_TLS_HELLO)
        if not self._tls and not (self._on_this_machine and _HTTP_REQUEST.match(opening)):
            await join(self._client, self._server)  # Such as ssh.
            return
        if self._tls and not await self._accept_tls():
            return
        while await self._client_speaks():
            request = await self._client.receive()
            if not isinstance(request, h11.Request):
                break
            await self._answer(request)
            if not (self._client.is_done and self._server.is_done):
                break
            self._client.http.start_next_cycle()
            self._server.http.start_next_cycle()
        # A reply that broke off must not look whole.
        if self._client.http.our_state is not h11.SEND_BODY:
            await self._client.end_output()

    async def _client_speaks(self) -> bytes:
        """Its next bytes, left unread. Nothing if it hangs up, or the server acts first."""
        if waiting := self._client.http.trailing_data[0]:
            return waiting
        client, server = (asyncio.create_task(each.peek()) for each in (self._client, self._server))
        try:
            await asyncio.wait([client, server], return_when=asyncio.FIRST_COMPLETED)
        finally:
            client.cancel()
            server.cancel()
            said, _ = await asyncio.gather(client, server, return_exceptions=True)
        return said if isinstance(said, bytes) else b""

    async def _accept_tls(self) -> bool:
        self._handshakes.add(ended := asyncio.get_running_loop().create_future())
        try:
            context = self._lender.authority.toward_client(same_host(self._target.host))
            self._client = client = TlsPeer(self._client, context)
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await client.handshake()
        except (OSError, ValueError):
            self._report(
                f"A program broke off TLS with {self._place}. The sandbox lends a token there, so "
                "it answers with its own certificate. Make the program trust $SSL_CERT_FILE."
            )
            return False
        finally:
            self._handshakes.discard(ended)
            ended.set_result(None)
        return True

    async def _verify_server(self, host: str) -> None:
        if not self._tls or self._verified:
            return
        self._server = server = TlsPeer(self._server, self._lender.authority.toward_server, host)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await server.handshake()
        except ssl.SSLCertVerificationError as error:
            raise NotLent(
                f"The sandbox sent nothing to {self._place}, whose certificate it cannot verify "
                f"({error.verify_message}). The user can name its authority in SSL_CERT_FILE, in "
                "a file that commands cannot write."
            ) from error
        except OSError as error:
            raise NotLent(f"Could not reach {self._place}: it did not take up TLS.") from error
        self._verified = host

    async def _answer(self, request: h11.Request) -> None:
        status = 403
        try:
            outgoing = prepare(request, self._target, self._loans, tls=self._tls)
            status = 502
            await self._verify_server(outgoing.host)
            await self._exchange(request, outgoing)
        except NotLent as refusal:
            self._report(str(refusal))
            await self._client.refuse(status, str(refusal))

    async def _exchange(self, request: h11.Request, outgoing: Outgoing) -> None:
        client, server, given = self._client, self._server, dict(request.headers)
        # Only what can be unpacked can be masked.
        gzip = b"gzip" in given.get(b"accept-encoding", b"") and b"range" not in given
        # An archive passes packed, so a server must not be invited to pack what it repeats.
        gzip = gzip and not _names_archive(outgoing)
        headers = [(n, v) for n, v in outgoing.headers if n.lower() != b"accept-encoding"]
        headers.append((b"Accept-Encoding", b"gzip" if gzip else b"identity"))
        # After an upgrade nothing can be checked or masked, so it never goes with a token.
        if not outgoing.lent and given.get(b"upgrade", b"").lower() == b"websocket":
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        await server.send(h11.Request(method=request.method, target=outgoing.path, headers=headers))
        masker = Masker(self._masks | dict(outgoing.masks)) if outgoing.masks else self._masker
        sending = asyncio.create_task(upload(client, server))
        try:
            while isinstance(reply := await server.receive(), h11.InformationalResponse):
                if reply.status_code == 101:
                    await sending
                    headers = _masked(reply.headers.raw_items(), masker)
                    await client.send(h11.InformationalResponse(status_code=101, headers=headers))
                    await join(client, server)
                    return
                if reply.status_code == 100:
                    await client.ask_for_body()
            if not isinstance(reply, h11.Response):
                return
            if outgoing.if_denied and reply.status_code in (401, 403, 404):
                self._report(outgoing.if_denied)
            await self._pass_reply(request, outgoing, reply, masker)
        finally:
            sending.cancel()
            await asyncio.wait([sending])

    async def _pass_reply(
        self, request: h11.Request, outgoing: Outgoing, reply: h11.Response, masker: Masker
    ) -> None:
        client, server = self._client, self._server
        bodiless = request.method == b"HEAD" or reply.status_code in (204, 304)
        packed = not bodiless and self._is_packed(reply, outgoing)
        dropped = {b"alt-svc", b"transfer-encoding", b"trailer"}
        dropped |= set() if bodiless else {b"content-length"}  # Masking changes the length.
        dropped |= {b"content-encoding"} if packed else set()
        dropped |= {b"accept-ranges"} if outgoing.lent else set()
        dropped |= {b"set-cookie"} if outgoing.for_reading else set()  # It might allow writing.
        headers = [
            (n, v) for n, v in end_to_end(reply.headers.raw_items()) if n.lower() not in dropped
        ]
        # A client of the proxy might send its next request, for any host, the same way.
        if self._target.path is not None or server.http.our_state is h11.MUST_CLOSE:
            headers.append((b"Connection", b"close"))
        headers, reason = _masked(headers, masker), masker.mask(reply.reason)
        await client.send(
            h11.Response(status_code=reply.status_code, reason=reason, headers=headers)
        )
        body = MaskedBody(masker, packed=packed)
        with suppress(zlib.error):
            while isinstance(event := await server.receive(), h11.Data):
                for piece in filter(None, body.feed(bytes(event.data))):
                    await client.send(h11.Data(piece))
            if rest := body.flush():
                await client.send(h11.Data(rest))
            await client.send(h11.EndOfMessage())

    def _is_packed(self, reply: h11.Response, outgoing: Outgoing) -> bool:
        """Raises `NotLent` for a packing that would hide a token."""
        named = b",".join(value for name, value in reply.headers if name == b"content-encoding")
        packings = [each for each in re.findall(rb"[^\s,]+", named.lower()) if each != b"identity"]
        if packings[1:] or not set(packings) <= set(PACKED):
            raise NotLent(
                f"The sandbox withheld a reply from {self._place}: its Content-Encoding was not "
                "asked for, and cannot be searched for a lent token."
            )
        # Some servers label an archive so, and its checksum is of the packed bytes.
        archive = _names_archive(outgoing) and _ARCHIVE_TYPE.match(
            dict(reply.headers).get(b"content-type", b"")
        )
        return bool(packings) and not archive


def _names_archive(outgoing: Outgoing) -> bool:
    return outgoing.path.partition("?")[0].endswith((".gz", ".tgz"))


def _masked(headers: Headers, masker: Masker) -> Headers:
    return [(name, masker.mask(value)) for name, value in headers if masker.mask(name) == name]
