"""What the judge's model is shown, and how: one deadline, one retry, and no verdict means no."""

import asyncio
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from cake.config.settings import JudgeSettings
from cake.core.judge.asking import as_data, complete_within, examples, rubric_text
from cake.core.judge.notes import notes_on
from cake.core.judge.screen import JudgeScreen
from cake.core.judge.verdict import (
    MAX_REPLY_CHARS,
    Facts,
    Ruling,
    parse_verdict,
    reply_schema,
)
from cake.providers.conversation import (
    ContextOverflow,
    Message,
    Provider,
    ProviderError,
    Reply,
    Request,
    Usage,
)
from cake.providers.presets import vendor_of

MAX_COMMAND_CHARS = 65_536
MAX_REASON_CHARS = 1_000
MIN_ALLOW_PROBABILITY = 0.9
"""Higher than the screen's, since what comes this far is seldom routine."""
DEFAULT_PAUSE_SECS = 0.2
MAX_ASKED_PAUSE_SECS = 60.0
"""A limit on requests a minute lifts within this time."""

_LOCAL_SERVERS = ("llama.cpp", "ollama", "vllm")
_SHORTEN = "split it up, or write long text with the Write tool"
TOO_LONG = f"the command is over the limit of {MAX_COMMAND_CHARS:,} characters; {_SHORTEN}"


def system_message(user_rubric: str) -> str:
    rubric = rubric_text("default.md")
    if not user_rubric.strip():
        return rubric
    return f"{rubric}\n\nThe user's own rules, which come first:\n{user_rubric.strip()}"


class JudgeRequest(NamedTuple):
    command: str
    cwd: str
    reason: str | None = None
    hosts: Sequence[str] = ()

    @property
    def too_long(self) -> bool:
        """A command is never shortened, since the part left out could be the harmful one."""
        return len(self.command) + sum(len(host) + 1 for host in self.hosts) > MAX_COMMAND_CHARS

    def message(self, digest: Facts, *, with_notes: bool = False) -> str:
        """What changes most comes last, so that the server can reuse its work on the rest."""
        fields: dict[str, object] = {
            "cwd": self.cwd,
            "repo_digest": digest,
            "reason": self.reason and self.reason[:MAX_REASON_CHARS],
        }
        if self.hosts:
            fields["hosts"] = list(self.hosts)
        fields["command"] = self.command
        if with_notes and (notes := notes_on(self.command, self.cwd, self.hosts, digest)):
            fields["notes"] = notes
        return as_data(fields)


class JudgeClient:
    def __init__(
        self,
        settings: JudgeSettings,
        provider: Provider,
        user_rubric: str,
        screen: JudgeScreen | None = None,
    ) -> None:
        self.screen = screen
        self._settings = settings
        self._provider = provider
        self.model = provider.model
        self._system = system_message(user_rubric)
        chat, vendor = self.model.api_type == "chat_completions", vendor_of(self.model)
        # A small model needs examples, notes, and to say what a command does before it rules. For
        # a hosted one, they would only add to the cost and the wait.
        self._local = local = chat and vendor in _LOCAL_SERVERS
        self._examples = examples("main") if local else []
        self._schema = reply_schema(exact=local or (chat and vendor is None), effect_first=local)

    def request(self, asked: JudgeRequest, digest: Facts) -> Request:
        message = asked.message(digest, with_notes=self._local)
        items = [*self._examples, Message("user", message)]
        request = Request(self._system, items, (), self._schema, "cake-judge", temperature=0)
        return request._replace(first_token=self._local)

    def screens(self, request: JudgeRequest) -> bool:
        """Only the main judge grants hosts."""
        return self.screen is not None and not request.hosts and self.screen.takes(request.command)

    async def rule(self, request: JudgeRequest, digest: Facts) -> Ruling:
        """Both stages, with nothing remembered."""
        spent = Usage()
        if self.screen and self.screens(request):
            screened = await self.screen.ask(request.command)
            if screened.permits:
                return screened
            spent = screened.usage
        ruling = await self.ask(request, digest)
        return ruling._replace(usage=spent + ruling.usage)

    async def ask(self, request: JudgeRequest, digest: Facts) -> Ruling:
        """The main judge alone."""
        try:
            reply = await self._with_one_retry(self.request(request, digest))
        except TimeoutError:
            late = f"no answer in {self._settings.timeout_secs:g} s"
            return Ruling("unavailable", "timeout", f"{late} ([tools.bash.judge] timeout_secs)")
        except ContextOverflow:
            unfit = f"the command does not fit the judge's context window; {_SHORTEN}"
            return Ruling("unavailable", "too-long", unfit)
        except ProviderError as error:
            return Ruling("unavailable", "transport", str(error))
        except Exception as error:
            return Ruling("unavailable", "internal", repr(error))
        return _read(reply)._replace(usage=reply.usage, reply=reply.text[:MAX_REPLY_CHARS])

    async def _with_one_retry(self, request: Request) -> Reply:
        timeout, budget = self._settings.timeout_secs, self._settings.retry_budget_secs
        deadline = monotonic() + timeout + budget
        try:
            return await complete_within(timeout, self._provider, request)
        except (TimeoutError, ProviderError) as error:
            pause = _pause_after(error)
            if pause and isinstance(error, ProviderError) and error.retry_after:
                deadline += pause  # Asking sooner than the server says is sure to fail.
            if not budget or pause is None or monotonic() + pause >= deadline:
                raise
        await asyncio.sleep(pause)
        return await complete_within(min(timeout, deadline - monotonic()), self._provider, request)


def _pause_after(error: TimeoutError | ProviderError) -> float | None:
    if isinstance(error, TimeoutError):
        return 0
    if not error.retryable:
        return None
    if error.retry_after is None:
        return DEFAULT_PAUSE_SECS
    return error.retry_after if error.retry_after <= MAX_ASKED_PAUSE_SECS else None


def _read(reply: Reply) -> Ruling:
    if reply.stop == "refusal":
        return Ruling("unavailable", "refusal", "the judge's model declined to answer")
    if reply.stop == "cut_off":
        return Ruling("unavailable", "malformed", "its reply was cut off; raise max_output_tokens")
    if reply.calls:
        return Ruling("unavailable", "malformed", "it replied with a tool call")
    chances = [chance for token, chance in reply.tokens if token.strip('": ') == "allow"]
    return parse_verdict(reply.text, unsure=bool(chances) and chances[-1] <= MIN_ALLOW_PROBABILITY)
