"""Reads a web page under the same grants and address rules as a command."""

import shlex
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from cake.config.settings import Settings
from cake.core.gate.tool import CallContext, JudgedCommand, Output
from cake.core.sandbox.interface import ConnectionAttempt
from cake.tools.arguments import Arg, TypedTool


class FetchArgs(NamedTuple):
    url: Annotated[str, Arg(least=1, most=4096)]


class Fetch(TypedTool[FetchArgs]):
    """Only the declaration: the web client loads when it is first used."""

    name = "Fetch"
    description = "Get a web page or text file as readable text, once a judge allows the URL."
    arguments = FetchArgs
    category = "network"
    usable_read_only = True
    writes = False
    concurrent = True
    where = "host"

    def __init__(
        self, settings: Settings, on_connection: Callable[[ConnectionAttempt], None]
    ) -> None:
        self._settings = settings
        self._on_connection = on_connection
        policy = settings.url_policy
        if policy.allow or policy.deny or policy.allow_override or policy.deny_override:
            from cake.tools.url_policy import check_presets

            check_presets(policy)

    def parse(self, arguments: dict[str, Any]) -> FetchArgs:
        from cake.tools.web import parse_url

        # The judge sees the URL exactly as it will be requested.
        return FetchArgs(str(parse_url(super().parse(arguments).url)))

    def describe(self, args: FetchArgs) -> str:
        return args.url

    def review(self, args: FetchArgs) -> JudgedCommand:
        from cake.tools.web import host_of, parse_url

        # Quoted, so that a verdict or approval for this text does not cover commands in a URL.
        return JudgedCommand(
            f"Fetch {shlex.quote(args.url)}", hosts=(host_of(parse_url(args.url)),)
        )

    async def run(self, args: FetchArgs, call: CallContext) -> Output:
        from cake.tools.web import Visit, parse_url

        visit = Visit(self._settings, self._on_connection, call.hosts)
        return await visit.fetch(parse_url(args.url))
