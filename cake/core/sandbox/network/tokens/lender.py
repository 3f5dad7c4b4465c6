"""A session's loans: placeholders for the sandbox, and an authority once a command needs one."""

import os
import shutil
import time
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from cake.config.paths import cache_dir
from cake.config.settings import Settings
from cake.core.sandbox.network.addresses import split_host
from cake.core.sandbox.network.rules import HostPattern
from cake.core.sandbox.network.tokens.loans import (
    REGISTRY_PLACEHOLDER,
    Loan,
    path_loans,
    registry_loans,
    same_host,
    variable_loans,
)
from cake.core.sandbox.policy import Policy
from cake.core.sandbox.toolchains.package_settings import COPIED_LIST
from cake.core.sandbox.toolchains.registries import cargo_token_variable
from cake.errors import SandboxError
from cake.store.files import private_dir

if TYPE_CHECKING:
    from cake.core.sandbox.network.tokens.authority import SessionAuthority

_LEFTOVER_SECONDS = 30 * 24 * 3600


class Lender:
    def __init__(self, policy: Policy, settings: Settings) -> None:
        """Raises `SetupError` for a bad entry in `[[credentials]]`."""
        self._variables = variable_loans(settings)
        self._logins = list(registry_loans(policy.registries))
        self.loans: Sequence[Loan] = [
            *self._variables,
            *self._logins,
            *path_loans(policy.registries),
        ]
        parent = private_dir(cache_dir().resolve() / "authorities")
        self._folder = private_dir(parent / os.urandom(8).hex())
        for other in parent.iterdir():  # A session that crashed leaves its folder.
            with suppress(OSError):
                if other.stat().st_mtime < time.time() - _LEFTOVER_SECONDS:
                    shutil.rmtree(other)
        self.policy = replace(
            policy,
            environment=self._with_placeholders(policy) | self._cargo_variables(policy),
            home_files={**policy.home_files, **self._npm_files(policy)},
            readable=[*policy.readable, self._folder],
        )
        """The one given, with the placeholders."""

    @cached_property
    def authority(self) -> "SessionAuthority":
        from cake.core.sandbox.network.tokens.authority import SessionAuthority  # A slow import.

        return SessionAuthority(self.policy, self._folder)

    def at(self, host: str, port: int) -> list[Loan]:
        return [loan for loan in self.loans if loan.covers(host, port)]

    def trust_variables(self, granted: Iterable[str], listed: Iterable[str]) -> dict[str, str]:
        """Nothing for a command that can reach no host with a loan."""
        reachable = {*(split_host(each)[0] for each in granted), *listed}
        lent = {pattern.host for loan in self.loans for pattern in loan.hosts}
        if not any(_overlap(a, b) for a in reachable for host in lent for b in same_host(host)):
            return {}
        try:
            return self.authority.variables
        except OSError as error:
            raise SandboxError(f"cannot write the session's certificates: {error}") from error

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _with_placeholders(self, policy: Policy) -> dict[str, str]:
        variables = dict(policy.environment)
        for loan in self._variables:
            # `[sandbox] env` may pass a copy under another name.
            for name, value in variables.items():
                if loan.value in value and (len(loan.value) >= 8 or value == loan.value):
                    variables[name] = value.replace(loan.value, loan.placeholder)
        return variables | {loan.name: loan.placeholder for loan in self._variables}

    def _npm_files(self, policy: Policy) -> dict[str, str]:
        """Without a token of some kind, npm does not even try what needs one."""
        lines = [
            f"{login.url.partition(':')[2]}:_authToken={REGISTRY_PLACEHOLDER}\n"
            for login in self._logins
            if login.tool == "npm"
        ]
        files = {".npmrc": "".join(lines), COPIED_LIST: "\n.npmrc"} if lines else {}
        return {name: policy.home_files.get(name, "") + text for name, text in files.items()}

    def _cargo_variables(self, policy: Policy) -> dict[str, str]:
        """Nor does cargo."""
        urls = {login.url for login in self._logins if login.tool == "cargo"}
        if not urls:
            return {}
        registries = tomllib.loads(policy.home_files.get(".cargo/config.toml", ""))
        return {"CARGO_REGISTRY_GLOBAL_CREDENTIAL_PROVIDERS": "cargo:token"} | {
            variable: REGISTRY_PLACEHOLDER
            for name, each in registries.get("registries", {}).items()
            if str(each.get("index")).removeprefix("sparse+") in urls
            and (variable := cargo_token_variable(name)) not in policy.environment
        }


def _overlap(first: str, second: str) -> bool:
    """Either may be a pattern."""
    return HostPattern(first, None).covers(second, 0) or HostPattern(second, None).covers(first, 0)
