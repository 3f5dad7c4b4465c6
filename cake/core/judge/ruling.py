"""What the judge said about one command."""

from typing import Literal, NamedTuple

from cake.providers.conversation import Usage

Facts = dict[str, str | int]
"""A repository digest, as it is sent."""


class Ruling(NamedTuple):
    verdict: Literal["allow", "warn", "block", "unavailable", "bypassed"]
    code: str | None = None
    """The code of a block or a warning, or the class of failure that left no verdict."""
    message: str = ""
    overridden: bool = False
    """A block of a command that is on the user's allowlist."""
    latency_ms: float = 0
    """How long the command waited."""
    usage: Usage = Usage()
    remembered: bool = False
    digest: Facts | None = None
    reply: str = ""
    """The model's own words, for diagnosis."""

    @property
    def permits(self) -> bool:
        return self.overridden or self.verdict in ("allow", "warn", "bypassed")

    @property
    def grants_hosts(self) -> bool:
        """The allowlist vouches for a command's text, not for the hosts that a model adds."""
        return self.verdict in ("allow", "warn")
