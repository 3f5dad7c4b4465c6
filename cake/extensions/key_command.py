"""Runs a model's `api_key_command` outside the sandbox, under the same rules as a hook."""

import re
from functools import partial

from cake.config.settings import ModelSettings
from cake.core.sandbox.interface import Command
from cake.core.secrets.keys import key_values, redact
from cake.core.trust.config import TrustedConfig
from cake.core.trust.scan import KeyCommand
from cake.errors import SetupError
from cake.extensions.runner import blame_guards, host_environment, run_on_host
from cake.providers.fetched_key import FetchedKey
from cake.text import one_line

TIMEOUT_SECONDS = 30
MAX_OUTPUT_BYTES = 65_536
_LIKE_A_KEY = re.compile(r"[\w+=-]{24,}")


class KeyCommands:
    """Models that name the same command share its key."""

    def __init__(self, trusted: TrustedConfig) -> None:
        self._trusted = trusted
        self._keys: dict[str, FetchedKey] = {}

    async def key_for(self, model: ModelSettings) -> FetchedKey | None:
        """Fetched already, so that a failure shows before the first request."""
        if not (line := model.api_key_command):
            return None
        if line not in self._keys:
            # One from --set is not in the scan, so no file of the project's is approved for it.
            found = self._trusted.scan.key_commands.get(line) or KeyCommand(model.name, line)
            self._keys[line] = FetchedKey(partial(self._run, found))
        await self._keys[line].get()
        return self._keys[line]

    async def aclose(self) -> None:
        for key in self._keys.values():
            await key.aclose()

    async def _run(self, program: KeyCommand) -> str:
        subject = f"the api_key_command of model {program.model!r}"
        streams = {1: bytearray(), 2: bytearray()}
        command = Command(
            ["/bin/sh", "-c", program.command_line],
            TIMEOUT_SECONDS,
            kill_after=MAX_OUTPUT_BYTES,
            merge_stderr=False,
            on_output=lambda stream, data: streams[stream].extend(data),
        )
        try:
            self._trusted.recheck(
                program.command_line, program.cwd, from_project=program.from_project
            )
            finished = await run_on_host(command, program.cwd, host_environment(self._trusted))
        except (SetupError, OSError) as error:
            raise SetupError(f"{subject} did not run: {error}") from None
        key, said = (each.decode("utf-8-sig", "replace").strip() for each in streams.values())
        if finished.timed_out:
            problem = f"did not finish within {TIMEOUT_SECONDS} s; it cannot ask you to sign in"
        elif finished.size > MAX_OUTPUT_BYTES:
            problem = f"printed more than {MAX_OUTPUT_BYTES:,} bytes"
        elif finished.exit_code:
            problem = f"exited with status {finished.exit_code}"
        elif not re.fullmatch(r"[!-~]+", key := key.removeprefix("Bearer ")):
            problem = "must print the key alone, on one line" if key else "printed no key"
        else:
            return key
        # A script that traces itself, or fails half way, shows keys among its errors.
        printed = [word for word in key.split() if len(word) >= 8]
        said = _LIKE_A_KEY.sub("[key]", redact(said, [*printed, *key_values()]))
        reasons = (problem, one_line(said[-400:]), blame_guards(said, self._trusted))
        raise SetupError(f"{subject} {': '.join(filter(None, reasons))}")
