"""How much a session may do under the server's ceiling, and the ways that a server refuses."""

from dataclasses import replace
from typing import Self

from cake.config.options import Access, Mode, Network, Options
from cake.config.settings import Settings
from cake.errors import CakeError, SetupError
from cake.store.records import Stored

# Each wall's flag, and its values from the tightest to the widest.
_SCALES = {
    "access": ("--sandbox", ("read-only", "workspace-write", "danger-full-access")),
    "mode": ("--sandbox-mode", ("ephemeral", "overlay", "bind")),
    "network": ("--sandbox-network", ("none", "judged", "host")),
}


class BadRequest(SetupError):
    """The request itself is at fault."""


class Forbidden(SetupError):
    """It asks for more than the server's ceiling."""


class Occupied(CakeError):
    """Another session has the project for now."""


class Unavailable(CakeError):
    """The server is full, or is stopping."""


def can_stage(settings: Settings) -> bool:
    return settings.access != "danger-full-access" and settings.sandbox.backend != "landlock"


class SessionLimits(Stored):
    version: int = Stored.VERSION
    """`GET /v1/instance` shows it."""
    access: Access
    mode: Mode
    network: Network
    model: str | None = None
    max_cost: float | None = None
    """It can only lower the limit that the server has."""

    def grant(self, **asked: object) -> Self:
        """These limits with what was asked for, which may only be tighter."""
        given = {name: value for name, value in asked.items() if value is not None}
        for name, (flag, scale) in _SCALES.items():
            limit = getattr(self, name)
            if scale.index(given.get(name, limit)) > scale.index(limit):
                raise Forbidden(
                    f"this server's {name} is {limit}, and {given[name]} is wider; "
                    f"it would need `cake serve {flag} {given[name]}`"
                )
        return self.model_copy(update=given)

    def within(self, ceiling: "SessionLimits") -> Self:
        """A server that was restarted with less takes it from its old sessions too."""
        tighter = {
            name: min(getattr(self, name), getattr(ceiling, name), key=scale.index)
            for name, (_, scale) in _SCALES.items()
        }
        return self.model_copy(update=tighter)

    def applied_to(self, options: Options) -> Options:
        return replace(
            options,
            sandbox=self.access,
            sandbox_mode=self.mode,
            sandbox_network=self.network,
            model=self.model or options.model,
            apply_on_success=options.apply_on_success and self.mode == "overlay",
        )
