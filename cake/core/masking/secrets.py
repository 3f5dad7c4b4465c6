"""A session's known secrets: masks them on the way out, and turns them back in their own files."""

import asyncio
import codecs
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path

from cake.core.changes.store.content import Store
from cake.core.entries import Change
from cake.core.masking.files import MAX_FILE_BYTES, FoundFile, SecretFiles, named_for_secrets_in
from cake.core.masking.placeholders import PLACEHOLDER, Placeholders
from cake.core.masking.sources import SecretSources
from cake.core.masking.values import (
    MIN_CHARS,
    Secret,
    base64_spellings,
    dotenv_values,
    encoded,
    is_dotenv,
    is_named_for_secrets,
    may_be_a_key,
    secrets_in,
    spellings,
)
from cake.core.sandbox.hide import HiddenPaths
from cake.core.sandbox.interface import Sandbox
from cake.core.sandbox.paths import inside
from cake.core.secrets.mask import Masker
from cake.errors import SandboxError, ToolError

EXPLANATION = (
    "[Each [secret:…] stands for a value that cake keeps from you. The files are intact and"
    " programs read the real values. To keep a value, copy its placeholder whole into an Edit or"
    " Write of the same file. It works nowhere else.]"
)
_ADVICE = (
    "Let the program read the value from its file or the environment, as in `set -a; . ./.env;"
    " set +a` and then $NAME. To copy it to another file, use grep or cp in Bash"
)
_MAX_VALUE_CHARS = 8192
_PLACEHOLDER_BYTES = re.compile(PLACEHOLDER.pattern.encode())
_LINE = re.compile(rb"[^\r\n]+")
_ARMOUR = re.compile(rb"-----[A-Z0-9 ]+-----")


class ProjectSecrets:
    """Knows none until `watch` or `learn`. A value stays masked after its file has gone."""

    def __init__(self, provider_keys: Sequence[str] = ()) -> None:
        self.masker = Masker({})
        self._provider_keys = provider_keys
        self._unreadable: set[bytes] | None = None
        """The spellings of those keys, which commands may have no way to read."""
        self._placeholders = Placeholders()
        self._masked: dict[bytes, bytes] = {}
        self._values: dict[bytes, bytes] = {}
        """By tag."""
        self._named: dict[bytes, bytes] = {}
        """The placeholder of each value."""
        self._names: set[str] = set()
        self._held: dict[str, set[bytes]] = {}
        """The tags of the values that each secret file has held."""
        self._files: SecretFiles | None = None
        self._linked: dict[str, bytes] = {}
        self._lock = threading.Lock()
        self._starting: asyncio.Future[None] | None = None

    def watch(
        self, roots: Mapping[str, str], sandbox: Sandbox, hide: Sequence[str], workspace: Path
    ) -> None:
        """Nothing is read before `start` or `refresh`."""
        self._files, self._sandbox = SecretFiles(roots), sandbox
        self._hide, self._workspace = hide, workspace
        self._sources = SecretSources(workspace, self._placeholders)

    def start(self) -> None:
        """Walk the project behind other work."""
        self._starting = asyncio.ensure_future(asyncio.to_thread(self._update))

    async def aclose(self) -> None:
        files, self._files = self._files, None
        if self._starting:
            await asyncio.gather(self._starting, return_exceptions=True)
        if files:
            with self._lock:
                files.close()

    async def refresh(self) -> Masker:
        """The masker for the files as they are now."""
        if not (files := self._files):
            return self.masker
        if starting := self._starting:
            await asyncio.shield(starting)
            self._starting = None
        if self._has_news():
            await asyncio.to_thread(self._update)
        for link in sorted(files.links):
            with suppress(OSError, SandboxError):
                data = await self._sandbox.read(link, limit=MAX_FILE_BYTES)
                if data != self._linked.get(link):
                    real_path, _ = await self._sandbox.locate(link)
                    file = FoundFile(real_path, os.path.basename(link), data)
                    with self._lock:
                        self.learn(self._sources.secrets_of([file], files), data)
                    self._linked[link] = data
        return self.masker

    async def mask_context(self, text: str, cwd: Path) -> str:
        """A first request waits for the walk only if a quick look finds a secret in `text`."""
        is_walking = self._starting and not self._starting.done()
        if is_walking and not await self._seems_to_hold_one(text, cwd):
            return self.masker.mask_text(text)
        return (await self.refresh()).mask_text(text)

    async def _seems_to_hold_one(self, text: str, cwd: Path) -> bool:
        if any(secrets_in(name, encoded(text)) for name in (".env", "secrets.json")):
            return True
        values = list(self._provider_keys)
        for folder in {self._workspace.resolve(), cwd.resolve()}:
            for path, name, data in named_for_secrets_in(str(folder)):
                if os.path.islink(path):
                    with suppress(OSError, SandboxError):
                        data = await self._sandbox.read(path, limit=MAX_FILE_BYTES)
                values += [each.text for each in secrets_in(name, data) if not each.beside]
        return any(value in text for value in values)

    def masker_now(self) -> Masker:
        """Like `refresh` without links, for output that streams: its command may just have
        written what it prints."""
        if self._has_news():
            self._update()
        return self.masker

    def learn(self, found: Mapping[str, Iterable[Secret]], data: bytes) -> None:
        """`found` has the secrets by path, and `data` is what those files hold."""
        known = len(self._masked)
        for path, secrets in found.items():
            held = self._held.setdefault(path, set())
            for secret in secrets:
                for text in chain(
                    *map(spellings, _in_parts(secret.text)), base64_spellings(secret)
                ):
                    pieces = self._add(secret, encoded(text))
                    held.update(_tag(self._named[piece]) for piece in pieces if piece in data)
        if len(self._masked) > known:
            self.masker = Masker(self._masked, self._unreadable or ())

    def refuse_placeholders(self, text: str) -> None:
        for found in PLACEHOLDER.finditer(text):
            if self._is_ours(found["name"], found["tag"] or ""):
                raise ToolError(
                    f"nothing ran: {found[0]} only stands for a secret, and is not turned back"
                    f" here. {_ADVICE}"
                )

    def restore(self, path: str, old: bytes, written: bytes) -> bytes:
        """What to put in place of `old`, given what the model wrote for its masked form."""
        shown = self.masker.mask(old)
        allowed = self._tags_held(path, old, shown)

        def value_of(found: re.Match[bytes]) -> bytes:
            name, tag = found["name"].decode(), found["tag"] or b""
            if found[0] in old or not self._is_ours(name, tag.decode()):
                return found[0]
            if tag not in allowed or tag not in self._values:
                raise ToolError(
                    f"{found[0].decode()} is not a value of this file. If it was, Read the file"
                    f" again and copy the placeholder whole. {_ADVICE}"
                )
            return self._values[tag]

        new = _PLACEHOLDER_BYTES.sub(value_of, written)
        if _PLACEHOLDER_BYTES.sub(value_of, shown) != old and new != written:
            raise ToolError("its secrets overlap, so they cannot be put back; use sed in Bash")
        if new != written and is_dotenv(os.path.basename(path)):
            _check_quotes(*map(dotenv_values, (shown, old, written, new)))
        return new

    def masker_for(self, path: str, old: bytes) -> Masker:
        """For a diff that the user watches: only the values that its file already held.

        Otherwise a model could pass code off as a secret, and write it where nobody reads it.
        """
        tags = self._tags_held(path, old, self.masker.mask(old))
        pairs = self._masked.items() if tags else ()
        return Masker({value: masked for value, masked in pairs if _tags_in(masked) <= tags})

    def _tags_held(self, path: str, old: bytes, shown: bytes) -> set[bytes]:
        # A placeholder that a command wrote into the file does not make it hold the value.
        tags = {tag for tag in _tags_in(shown) if self._values.get(tag, b"") in old}
        return tags | self._held.get(path, set())

    def _is_ours(self, name: str, tag: str) -> bool:
        return name in self._names or (bool(tag) and self._placeholders.is_genuine(tag))

    def _add(self, secret: Secret, spelling: bytes) -> list[bytes]:
        """Each line gets a placeholder of its own, so that lines keep their numbers."""
        pieces = [line.strip() for line in _LINE.findall(spelling)]
        if len(pieces) == 1 and pieces[0]:
            pieces = _LINE.findall(spelling)
        pieces = [piece for piece in pieces if piece and not _ARMOUR.fullmatch(piece)]
        for piece in pieces:
            if piece not in self._named:
                placeholder = self._placeholders.of(secret.name, piece).encode()
                self._named[piece], self._values[_tag(placeholder)] = placeholder, piece
                self._names.add(placeholder.decode().split(":")[1])
                self._masked[placeholder] = placeholder  # Masking twice changes nothing.
            if len(piece) >= MIN_CHARS and not secret.beside:
                self._masked[piece] = self._named[piece]

        def masked_line(line: re.Match[bytes]) -> bytes:
            piece = line[0] if line[0] in pieces else line[0].strip()
            return line[0].replace(piece, self._named[piece]) if piece in pieces else line[0]

        masked = _LINE.sub(masked_line, spelling)
        for before, after in secret.beside or [("", "")]:
            start, end = encoded(before), encoded(after)
            self._masked[start + spelling + end] = start + masked + end
        return pieces

    def _has_news(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return True
        try:
            return self._files is not None and self._files.has_news()
        finally:
            self._lock.release()

    def _update(self) -> None:
        with self._lock:
            if not (files := self._files):
                return
            holding = []
            for file in files.changed():
                if self._files is not files:
                    return
                if secrets_in(file.name, file.data):
                    holding.append(file)
            found = self._sources.secrets_of(holding, files)
            if found and self._hide:
                # To mask a hidden value would tell a command that it had guessed right.
                with suppress(SandboxError), closing(HiddenPaths(self._hide, self._workspace)) as h:
                    found = {path: found[path] for path in found if not inside(Path(path), h.paths)}
            self.learn(found, b"\n".join(file.data for file in holding))
            if self._unreadable is None:
                self._add_provider_keys()

    def _add_provider_keys(self) -> None:
        """After the project's files, so that a key in one of them keeps the name it has there."""
        known = set(self._masked)
        for secret in (Secret("PROVIDER_KEY", key) for key in self._provider_keys):
            for text in (*spellings(secret.text), *base64_spellings(secret)):
                self._add(secret, encoded(text))
        self._unreadable = self._masked.keys() - known
        self.masker = Masker(self._masked, self._unreadable)


class MaskedProgress:
    """A running command's output as text for the user to watch."""

    def __init__(self, secrets: ProjectSecrets, show: Callable[[str], None]) -> None:
        self._secrets, self._show = secrets, show
        self._stream = secrets.masker.stream()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def hear(self, _stream: int, data: bytes) -> None:
        self._stream.masker = self._secrets.masker_now()
        if ready := self._stream.feed(data):
            self._show(self._decoder.decode(ready))

    def finish(self) -> None:
        """Only for output that is whole, since what was held back may be half of a value."""
        if rest := self._stream.flush():
            self._show(self._decoder.decode(rest))


def diff_maskers(changes: Iterable[Change], store: Store) -> dict[str, Masker]:
    """A masker for each changed file that holds secrets, before or after. It needs no session."""
    secrets, paths = ProjectSecrets(), []
    for path, old, new in changes:
        name = os.path.basename(path)
        for entry in (old, new) if is_named_for_secrets(name) or may_be_a_key(name) else ():
            data = store.read(entry, MAX_FILE_BYTES) or b""
            if found := secrets_in(name, data):
                secrets.learn({path: found}, data)
                paths.append(path)
    return dict.fromkeys(paths, secrets.masker)


def refuse_split(shown: str, start: int, end: int) -> None:
    """For an edit of `shown[start:end]`. Half a placeholder would be written as it is."""
    for found in PLACEHOLDER.finditer(shown, max(start - 100, 0), end + 100):
        if found["tag"] and any(found.start() < at < found.end() for at in (start, end)):
            raise ToolError(f"an old_text takes only part of {found[0]}; take all of it or none")


def _check_quotes(*versions: dict[str, str]) -> None:
    shown, old, written, new = versions
    for name, value in written.items():
        if shown.get(name) == value and old.get(name) != new.get(name):
            raise ToolError(f"that would change the value of {name}; keep its quotes as they are")


def _in_parts(text: str) -> list[str]:
    """The longest secret bounds what a stream holds back, so a huge value counts as several."""
    count = len(text) // _MAX_VALUE_CHARS + 1
    return [text[n * len(text) // count : (n + 1) * len(text) // count] for n in range(count)]


def _tags_in(masked: bytes) -> set[bytes]:
    return {found["tag"] for found in _PLACEHOLDER_BYTES.finditer(masked) if found["tag"]}


def _tag(placeholder: bytes) -> bytes:
    return placeholder[:-1].rpartition(b":")[2]
