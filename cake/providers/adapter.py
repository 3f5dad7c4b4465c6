"""Sends a request, and again after a failure, with a new key, or changed to meet a refusal."""

import asyncio
import random
from functools import partial
from typing import ClassVar

from cake.config.settings import ModelSettings
from cake.errors import SetupError
from cake.providers.conversation import (
    ContextOverflow,
    Delta,
    Listener,
    ProviderError,
    Reply,
    Request,
    UnknownModel,
    Usage,
)
from cake.providers.draft import Draft
from cake.providers.endpoint import Endpoint
from cake.providers.exchange import Rejected, exchange
from cake.providers.fetched_key import FetchedKey
from cake.providers.history import Json, arrange
from cake.providers.lookups import advise_on_model, ollama_sampling
from cake.providers.presets import known_window
from cake.providers.request_writer import RequestWriter
from cake.providers.throttle import NoAccess, paced
from cake.providers.window import WindowProbe
from cake.text import one_line

FIRST_DELAY_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8
MAX_RETRY_AFTER_SECONDS = 120
MAX_PAUSES = 4


class Adapter(RequestWriter):
    """A subclass is one wire format. It translates requests, and its `draft` reads replies."""

    path: ClassVar[str]
    draft: ClassVar[type[Draft]]

    def __init__(self, model: ModelSettings, key: str = "") -> None:
        self.endpoint = Endpoint(model, key)
        super().__init__(model, f"{model.api_type} {self.endpoint.address} {model.model}")
        self.fetched_key: FetchedKey | None = None
        self._url = self.endpoint.url(self.endpoint.base_path + self.path)
        self._window = WindowProbe(self.endpoint, model, self.vendor)
        self._refused_schemas: list[Json | None] = []
        self._complaints_met = 0

    async def complete(
        self, request: Request, listener: Listener | None = None, *, retries: int = 4
    ) -> Reply:
        failed = 0
        while True:
            try:
                return await paced(
                    self.model, partial(self._send_with_key, request, listener), listener
                )
            except ProviderError as caught:
                error = caught
            reason = self._reason(error)
            if isinstance(error, UnknownModel):
                advice = await advise_on_model(self.endpoint, self.model.model)
                reason = f"{reason.rstrip('.')}. {advice}"
            delay = error.retry_after
            if delay is None:
                backoff = min(FIRST_DELAY_SECONDS * 2**failed, MAX_BACKOFF_SECONDS)
                delay = backoff * random.uniform(0.75, 1)
            elif delay > MAX_RETRY_AFTER_SECONDS:
                reason += f"; the server asks for a wait of {delay:,.0f} s"
            if not error.retryable or failed >= retries or delay > MAX_RETRY_AFTER_SECONDS:
                # A new error, so that no cause or attribute carries the server's raw words.
                raise (ProviderError if isinstance(error, Rejected) else type(error))(
                    f"model {self.model.name!r} at {self.endpoint.address}: {reason}",
                    retryable=error.retryable,
                    retry_after=error.retry_after,
                    status=error.status,
                )
            failed += 1
            if listener is not None:
                listener(Delta("retry", f"{reason}; retry {failed} of {retries} in {delay:.1f} s"))
            await asyncio.sleep(delay)

    async def context_window(self) -> int | None:
        if self.vendor == "ollama" and (real := await self._window.reported()):
            return min(real, self.model.context_window or real)  # No setting of ours widens it.
        return (
            self.model.context_window or await self._window.reported() or known_window(self.model)
        )

    async def aclose(self) -> None:
        await self.endpoint.aclose()

    def _reason(self, error: ProviderError) -> str:
        return one_line(" ".join(self.endpoint.redact(str(error)).split()), 600)

    async def _send_with_key(self, request: Request, listener: Listener | None) -> Reply:
        """A fetched key that is refused is fetched again, once. Bedrock refuses with 403."""
        if (fetched := self.fetched_key) is None:
            return await self._offer_images(request, listener)
        try:
            self.endpoint.use_key(sent := await fetched.get())
            try:
                return await self._offer_images(request, listener)
            except ProviderError as error:
                refused = error.status in (401, 403) and not isinstance(error, UnknownModel)
                if not refused or await fetched.get(refused=sent) == sent:
                    raise
            self.endpoint.use_key(fetched.latest)
            return await self._offer_images(request, listener)
        except SetupError as error:
            raise NoAccess(str(error)) from None

    async def _offer_images(self, request: Request, listener: Listener | None) -> Reply:
        """Only trying shows whether a model takes images. If not, notes go in their place."""
        try:
            return await self._negotiate(request, listener)
        except ProviderError as caught:
            if not self.images.may_have_caused(caught, request.items):
                raise
            error = caught
        if listener is not None:
            listener(Delta("retry", f"{self._reason(error)}; going on without the images"))
        self.history.clear()
        try:
            with self.images.withheld(error, request.items):
                return await self._negotiate(request, listener)
        finally:
            self.history.clear()

    async def _negotiate(self, request: Request, listener: Listener | None) -> Reply:
        """Resend for as long as there is something to change. Each change is made only once."""
        schema = None if request.schema in self._refused_schemas else request.schema
        while True:
            met, cap = self._complaints_met, self.own_cap
            try:
                reply = await self._attempt(request._replace(schema=schema), listener)
            except Rejected as error:
                if self._complaints_met == met:  # Else a concurrent request has just made a change.
                    self._complaints_met += self.meet_complaint(error.complaint, request)
                if self._complaints_met == met:
                    if schema is None:
                        raise
                    schema = None
                continue
            except (NoAccess, ContextOverflow) as error:
                if not self.lower_cap(error) and self.own_cap == cap:
                    raise
                continue
            if schema is None and request.schema not in (None, *self._refused_schemas):
                self._refused_schemas.append(request.schema)
            return reply

    async def _attempt(self, request: Request, listener: Listener | None) -> Reply:
        """One reply, which a server may pause and has to be asked to go on with."""
        system, items = arrange(request)
        if self.vendor == "ollama" and not self.default_sampling:
            self.default_sampling = await ollama_sampling(self.endpoint, self.model.model)
        image_bytes = await self.images.encode_ahead(items)
        so_far = Reply([], Usage())
        for _ in range(MAX_PAUSES):
            known, body = self.write_body(request, system, [*items, *so_far.items])
            draft = self.draft(self.origin, known.call_ids, self.model)
            reply = await exchange(self.endpoint, self._url, body, draft, listener)
            if self.vendor == "ollama" or draft.from_ollama:
                await self._window.check_ollama(known, len(body) - image_bytes, reply.usage)
            so_far = reply._replace(
                items=[*so_far.items, *reply.items], usage=so_far.usage + reply.usage
            )
            if not draft.paused or reply.calls:
                return so_far
        return so_far._replace(stop="cut_off")
