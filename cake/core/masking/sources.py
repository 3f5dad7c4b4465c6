"""Says which of the values that were found count as secrets, given what git tracks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.core.masking.files import FoundFile, SecretFiles
from cake.core.masking.placeholders import Placeholders
from cake.core.masking.values import Secret, encoded, secrets_in
from cake.errors import CakeError
from cake.store.records import Stored

_EXAMPLE = re.compile(r"(?i).*[._-](example|sample|template|dist)\b.*")


class MaskedValues(Stored):
    """Keyed hashes of the values that a project has kept in untracked files."""

    hashes: list[str]


class SecretSources:
    """Remembers each value, so that a `git add` does not show it to the next session."""

    def __init__(self, workspace: Path, placeholders: Placeholders) -> None:
        name = Project(workspace, workspace).key
        self._record = data_dir() / "masked" / f"{name}.json"
        self._placeholders = placeholders
        self._examples: set[str] = set()

    def secrets_of(self, found: Sequence[FoundFile], files: SecretFiles) -> dict[str, list[Secret]]:
        holding = [(file, each) for file in found if (each := secrets_in(file.name, file.data))]
        if not holding:
            return {}
        stored = MaskedValues.load(self._record)
        earlier, new = set(stored.hashes if stored else ()), set[str]()
        for file, secrets in holding:
            # After `cp .env.example .env`, the stand-ins that nobody filled in are no secrets.
            if _EXAMPLE.fullmatch(file.name) and files.is_as_tracked(file):
                self._examples.update(secret.text for secret in secrets)
        chosen: dict[str, list[Secret]] = {}
        for file, secrets in holding:
            is_tracked = files.is_tracked(file.path)
            for secret in secrets:
                is_new = not is_tracked and secret.text not in self._examples
                if is_new or (earlier and self._hash(secret) in earlier):
                    chosen.setdefault(file.path, []).append(secret)
                if is_new and not _EXAMPLE.fullmatch(file.name):
                    new.add(self._hash(secret))
        if not new <= earlier:
            with suppress(CakeError):  # A full disk must not stop the masking.
                MaskedValues(hashes=sorted(earlier | new)).save(self._record)
        return chosen

    def _hash(self, secret: Secret) -> str:
        return self._placeholders.hash(b"kept " + encoded(secret.text))[:16]
