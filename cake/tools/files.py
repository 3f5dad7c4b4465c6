"""Read, Edit and Write. They go through the sandbox, which keeps modes and links."""

import asyncio
import codecs
import os
import re
import sys
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from difflib import unified_diff
from itertools import islice, pairwise
from typing import Annotated

from pydantic import Field

from cake.config.settings import Limits
from cake.core.gate.events import FileEdit
from cake.core.gate.tool import CallContext, Output
from cake.core.masking.secrets import ProjectSecrets, refuse_split
from cake.core.sandbox.interface import FileChanged, Sandbox
from cake.core.secrets.mask import Masker
from cake.errors import ToolError
from cake.providers.scaling import MAX_SOURCE_BYTES, BadImage, is_image, prepare
from cake.text import one_line, plural
from cake.tools.arguments import Arguments, Model, TypedTool
from cake.tools.conventions import STRAY, as_shown, has_stray_bytes, keep_conventions, lossless
from cake.tools.near_miss import near_miss
from cake.tools.seen import (
    MAX_FILE_BYTES,
    FileVersion,
    Seen,
    SeenContent,
    Sightings,
    digest_of,
    load,
)

MAX_LINE_CHARS = 2000
MAX_WINDOW_BYTES = 8 << 20
MAX_SKIPPED_BYTES = 256 << 20
CHUNK_BYTES = 1 << 20
_FOOTER_ROOM = 200
_MAX_DIFF_LINES = 2000
_CONTEXT_LINES = 3
_MAX_NEWS_LINES = 40
_TRIES = 3

PathArg = Annotated[str, Field(min_length=1, max_length=4096)]


def sandbox_path(path: str) -> str:
    """The path to hand to the sandbox, where the kernel decides whether it may be touched."""
    if "\0" in path:
        raise ToolError("`path` holds a NUL byte, which no file name can")
    # Taken literally, this would make a folder named ~, which is dangerous to remove.
    return os.path.expanduser(path) if path.partition("/")[0] == "~" else path


def _refuse_binary(path: str, start: bytes) -> None:
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise ToolError(f"{path} is UTF-16; in Bash, `iconv -f UTF-16 -t UTF-8` converts it")
    if b"\0" in start[:8192]:
        raise ToolError(f"{path} is a binary file; use Bash to look at it or change it")


class ReadArgs(Arguments):
    path: PathArg
    start_line: int = Field(default=1, description="From 1.", ge=0)
    end_line: int | None = Field(default=None, description="Inclusive.", ge=1)


class Read(TypedTool[ReadArgs]):
    name = "Read"
    description = (
        "Read a text file, a page at a time, or look at an image. Each line follows its number and"
        " a tab."
    )
    arguments = ReadArgs
    category = "fs_read"
    usable_read_only = True
    writes = False
    concurrent = True

    def __init__(self, sandbox: Sandbox, limits: Limits, content: SeenContent) -> None:
        self._sandbox = sandbox
        self._content = content
        self._page = limits.read_default_end_line or sys.maxsize
        self._max_bytes = min(limits.read_max_output_bytes or MAX_WINDOW_BYTES, MAX_WINDOW_BYTES)

    def describe(self, args: ReadArgs) -> str:
        if args.start_line <= 1 and args.end_line is None:
            return args.path
        return f"{args.path}:{args.start_line}-{args.end_line or ''}"

    async def run(self, args: ReadArgs, call: CallContext) -> Output:
        first = max(args.start_line, 1)
        count = self._page if args.end_line is None else args.end_line - first + 1
        if count < 1:
            raise ToolError(f"`end_line` {args.end_line} comes before `start_line` {first}")
        path = sandbox_path(args.path)
        try:
            now = await load(self._sandbox, path)
        except IsADirectoryError as error:
            raise ToolError(f"{args.path} is a directory; list it with Glob") from error
        if is_image(now.data):
            return await self._look_at(args.path, now.data)
        lines, total = await self.window(path, now.data, first, count, await call.secrets.refresh())
        if total == 0:
            seen = self._content.after_read(call.seen, now, range(1))
            return Output("[The file is empty.]", "empty", seen=seen)
        if not lines:
            raise ToolError(f"{args.path} has only {plural(total or 0, 'line')}")
        room = most = max(self._max_bytes - _FOOTER_ROOM, _FOOTER_ROOM)
        shown: list[str] = []
        for number, line in enumerate(lines, first):
            text = _numbered(number, line, most, alone=count == 1)
            room -= len(text.encode()) + 1
            if room < 0 and shown:
                break
            shown.append(text)
        summary = plural(len(shown), "line")
        last = first + len(shown) - 1
        if last != total:
            of = f" of {total}" if total else ""
            shown.append(f"[Lines {first}-{last}{of}. Go on with start_line={last + 1}.]")
        seen = self._content.after_read(call.seen, now, range(first - 1, last))
        return Output("\n".join(shown), summary, seen=seen)

    async def _look_at(self, path: str, data: bytes) -> Output:
        if len(data) > MAX_FILE_BYTES:
            data = await self._sandbox.read(sandbox_path(path), limit=MAX_SOURCE_BYTES + 1)
        try:
            image = await asyncio.to_thread(prepare, path, data)
        except BadImage as error:
            raise ToolError(str(error)) from error
        return Output(f"[Image: {image.caption}]", "image", images=(image,))

    async def window(
        self, path: str, data: bytes, first: int, count: int, masker: Masker
    ) -> tuple[list[bytes], int | None]:
        """The lines asked for, and the file's line count if its end was seen. `data` begins it."""
        _refuse_binary(path, data)
        offset, ended = len(data), len(data) <= MAX_FILE_BYTES
        masking = masker.stream()
        data = masking.feed(data.removeprefix(codecs.BOM_UTF8))
        skip = first - 1
        # Drop whole chunks that lie before the window, then gather until it is full.
        while not ended:
            newlines = data.count(b"\n")
            if newlines < skip:
                if offset > MAX_SKIPPED_BYTES:
                    raise ToolError(f"line {first} is past the first 256 MiB; use sed -n in Bash")
                skip -= newlines
                data = data[-1:].strip(b"\n")  # An unfinished last line still counts.
            elif newlines >= skip + count or len(data) > CHUNK_BYTES + self._max_bytes:
                break
            chunk = await self._sandbox.read(path, limit=CHUNK_BYTES, offset=offset)
            offset, ended = offset + len(chunk), len(chunk) < CHUNK_BYTES
            data += masking.feed(chunk)
        if ended:
            data += masking.flush()
        lines = data.split(b"\n", min(skip + count, len(data)))
        if not lines[-1]:
            lines.pop()
        unfinished = bool(data) and not data.endswith(b"\n")
        total = first - 1 - skip + data.count(b"\n") + unfinished if ended else None
        return lines[skip : skip + count], total


def _numbered(number: int, line: bytes, room: int, *, alone: bool) -> str:
    text = as_shown(lossless(line[:MAX_WINDOW_BYTES].removesuffix(b"\r")))
    most = max(room - 100, 100)
    cut = text[: most if alone else MAX_LINE_CHARS].encode()[:most].decode(errors="ignore")
    if cut != text:
        way = "Grep it, or use cut -c in Bash" if alone else "Read it alone for more"
        cut += f"… [Long line cut; {way}.]"
    return f"{number}\t{cut}"


class Replacement(Arguments):
    old_text: str = Field(min_length=1)
    new_text: str


class EditArgs(Arguments):
    path: PathArg
    edits: list[Replacement] = Field(min_length=1, max_length=20)


class WriteArgs(Arguments):
    path: PathArg
    content: str


class _Writer(TypedTool[Model]):
    category = "fs_write"

    def __init__(self, sandbox: Sandbox, lock: asyncio.Lock, content: SeenContent) -> None:
        self._sandbox = sandbox
        self._content = content
        self._lock = lock

    async def run(self, args: Model, call: CallContext) -> Output:
        # Subagents share these tools, and one's write must not fall inside another's edit.
        async with self._lock:
            for _ in range(_TRIES):
                with suppress(FileChanged):  # Someone saved between the read and the write.
                    return await self._change(args, call.seen, call.secrets)
        raise ToolError("Nothing was changed: another program keeps writing to the file")

    @abstractmethod
    async def _change(self, args: Model, seen: Seen, secrets: ProjectSecrets) -> Output: ...


class Edit(_Writer[EditArgs]):
    name = "Edit"
    description = (
        "Replace text in a file. Each old_text must occur exactly once in the file as it is now,"
        " and must not overlap another. All edits (up to 20) apply, or none."
    )
    arguments = EditArgs
    restored = ("edits",)

    def describe(self, args: EditArgs) -> str:
        return args.path

    async def _change(self, args: EditArgs, seen: Seen, secrets: ProjectSecrets) -> Output:
        path = sandbox_path(args.path)
        now = await load(self._sandbox, path)
        old = now.data
        if len(old) > MAX_FILE_BYTES:
            raise ToolError(f"{args.path} is larger than Edit's 8 MiB limit; use Bash")
        _refuse_binary(args.path, old)
        await secrets.refresh()
        try:
            new = edit_masked(now.real_path, old, args.edits, secrets)
        except ToolError as error:
            raise ToolError(f"Nothing was changed: {error}") from error
        if new == old:
            raise ToolError("Nothing was changed: new_text equals old_text, line ends aside")
        await self._sandbox.write(path, new, stamp=now.stamp)
        summary = plural(len(args.edits), "edit")
        text = f"Made {summary} in {args.path}."
        if note := self._sandbox.wall_note(path, written=True):
            text += f" {note}"
        name, edit = now.name_in(seen), _masked_edit(now, new, secrets)
        if name not in seen or seen[name] == now.digest:
            return _written(text, summary, {name: self._content.keep(new)}, args.path, edit)
        # The model knows its own edit, and still not what someone else changed.
        believed: Sightings = {}
        with suppress(ToolError):
            earlier = self._content.get(seen[name]) or b""
            believed[name] = self._content.keep(
                edit_masked(now.real_path, earlier, args.edits, secrets)
            )
        text += " It has other changes since you last saw it, which stay."
        return _written(text, summary, believed, args.path, edit)


class Write(_Writer[WriteArgs]):
    name = "Write"
    description = "Create a file and its parent folders, or replace all of a file's content."
    arguments = WriteArgs
    restored = ("content",)

    def __init__(self, sandbox: Sandbox, lock: asyncio.Lock, content: SeenContent) -> None:
        super().__init__(sandbox, lock, content)
        self._spelled_out: set[tuple[str, str | None]] = set()
        """Files whose every byte the model gave itself, so that nothing is hidden from it."""

    def describe(self, args: WriteArgs) -> str:
        return args.path

    async def _change(self, args: WriteArgs, seen: Seen, secrets: ProjectSecrets) -> Output:
        path = sandbox_path(args.path)
        new = args.content.encode()
        if len(new) > MAX_FILE_BYTES:
            raise ToolError("`content` is larger than Write's 8 MiB limit; generate it with Bash")
        try:
            now = await load(self._sandbox, path)
        except OSError:  # If the path is at fault, the write says so.
            now = FileVersion(*await self._sandbox.locate(path), b"")
        name, old = now.name_in(seen), now.data
        masker = await secrets.refresh()
        try:
            new, kept = secrets.restore(now.real_path, old, new), list[str]()
            if (now.real_path, now.digest) not in self._spelled_out:
                was_read = name in seen and len(old) <= MAX_FILE_BYTES
                new, kept = keep_conventions(old, new, was_read=was_read)
        except ToolError as error:
            raise ToolError(f"Nothing was written: {error}") from error
        if name in seen and seen[name] != now.digest and (old != new or not now.stamp):
            return self._outdated(args.path, now, self._content.get(seen[name]), new, masker)
        created = await self._sandbox.write(path, new, stamp=now.stamp)
        summary = plural(len(new.splitlines()), "line")
        text = f"{'Created' if created else 'Replaced'} {args.path} ({summary})."
        if kept:
            text += f" It keeps its {' and '.join(kept)}; to change that, use Bash."
        elif new == args.content.encode():
            self._spelled_out.add((now.real_path, digest_of(new)))
        if note := self._sandbox.wall_note(path, written=True):
            text += f" {note}"
        edit = _masked_edit(now, new, secrets)
        return _written(text, summary, {name: self._content.keep(new)}, args.path, edit)

    def _outdated(
        self, path: str, now: FileVersion, believed: bytes | None, new: bytes, masker: Masker
    ) -> Output:
        if not now.stamp:
            return _refusal(
                f"Nothing was written: {path} was deleted or moved since you last saw it. If it"
                " should exist, Write it again",
                {now.real_path: None},
            )
        refusal = _refusal(f"Nothing was written: {path} has changed since you last saw it", {})
        text = f"{refusal.text}. Use Edit, or Read it again and keep those changes."
        before = new if believed is None else believed
        diff = _diff(path, masker.mask(before), masker.mask(now.data)).splitlines()[2:]
        if diff:
            shown = [one_line(line.expandtabs(4), 200) for line in diff[:_MAX_NEWS_LINES]]
            if more := len(diff) - len(shown):
                shown.append(f"[{plural(more, 'more line')}]")
            start = "your content" if believed is None else "what you saw"
            text = "\n".join([text, f"From {start} to the file as it is now:", *shown])
        return refusal._replace(text=text)


def _refusal(cause: str, seen: Sightings) -> Output:
    """Unlike a `ToolError`, it can say what the model has learnt about the file."""
    return Output(f"Error: {cause}", cause, is_error=True, cause=cause, seen=seen)


def _masked_edit(old: FileVersion, new: bytes, secrets: ProjectSecrets) -> FileEdit:
    mask = secrets.masker_for(old.real_path, old.data).mask
    return FileEdit(old.real_path, mask(old.data) if old.stamp else None, mask(new))


def _written(text: str, summary: str, seen: Sightings, path: str, edit: FileEdit) -> Output:
    return Output(text, summary, diff=_diff(path, edit.old or b"", edit.new), seen=seen, edit=edit)


def _diff(path: str, old: bytes, new: bytes) -> str:
    """A unified diff for the user to watch; none for a binary file or a very large change."""
    if b"\0" in old or b"\0" in new:
        return ""
    before, after = (
        as_shown(lossless(data)).removesuffix("\n").split("\n") if data else []
        for data in (old, new)
    )
    # difflib is quadratic at worst, so it sees only the part that differs.
    skipped = max(_shared_start(before, after) - _CONTEXT_LINES, 0)
    before, after = before[skipped:], after[skipped:]
    if (spare := _shared_start(before[::-1], after[::-1]) - 2 * _CONTEXT_LINES) > 0:
        before, after = before[:-spare], after[:-spare]
    if max(len(before), len(after)) > _MAX_DIFF_LINES:
        return ""
    return "".join(
        re.sub(r"(?<=[-+])\d+", lambda found: str(int(found[0]) + skipped), line) + "\n"
        if line.startswith("@@")
        else line + "\n"
        for line in unified_diff(before, after, path, path, n=_CONTEXT_LINES, lineterm="")
    )


def edit_masked(
    path: str, data: bytes, edits: Sequence[Replacement], secrets: ProjectSecrets
) -> bytes:
    """Edits the file as the model sees it, so that no match can fall inside a secret."""
    masker = secrets.masker
    if (masked := masker.mask(data)) != data:
        shown = as_shown(lossless(masked))
        # The model may spell out a value that it chose itself.
        edits = [e.model_copy(update={"old_text": masker.mask_text(e.old_text)}) for e in edits]
        for index, edit in enumerate(edits):
            at = _find_once(shown, old := as_shown(edit.old_text), f"edits[{index}]")
            refuse_split(shown, at, at + len(old))
    return secrets.restore(path, data, replace(masked, edits))


def replace(data: bytes, edits: Sequence[Replacement]) -> bytes:
    """Applies edits written as plain LF text, keeping every byte that they spare.

    Every edit is matched against the original. Raises `ToolError` unless all of them apply.
    """
    text = lossless(data)
    shown = as_shown(text)
    legacy = has_stray_bytes(text)
    # Where `shown` lacks a CR, to map its positions back.
    crlfs = [found.start() - n for n, found in enumerate(re.finditer("\r\n", text))]
    matches = []
    for index, edit in enumerate(edits):
        old, new = as_shown(edit.old_text), as_shown(edit.new_text)
        matches.append((_find_once(shown, old, f"edits[{index}]"), old, new, f"edits[{index}]"))
    matches.sort()
    for (at, old, _, name), (following, _, _, other) in pairwise(matches):
        if at + len(old) > following:
            raise ToolError(f"{name} and {other} overlap; merge them into one edit")
    pieces, done = [], 0
    for at, old, new, name in matches:
        # Context that both texts share keeps its own bytes: line ends and stray bytes alike.
        before = _shared_start(old, new)
        after = _shared_start(old[before:][::-1], new[before:][::-1])
        start, end = (n + bisect_left(crlfs, n) for n in (at + before, at + len(old) - after))
        added = new[before : len(new) - after]
        if legacy and not added.isascii():
            raise ToolError(
                f"the file is not UTF-8, so {name} cannot write non-ASCII text into it. Edit around"
                f" each {STRAY} with separate edits, or convert the file with iconv in Bash"
            )
        pieces += [text[done:start], added.replace("\n", _line_end(text, start))]
        done = end
    return "".join([*pieces, text[done:]]).encode(errors="surrogateescape")


def _shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    """How many leading items are the same."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _line_end(text: str, position: int) -> str:
    """How the line at `position` ends, or else the line before it."""
    at = text.find("\n", position)
    if at < 0:
        at = text.rfind("\n")
    return "\r\n" if at > 0 and text[at - 1] == "\r" else "\n"


def _find_once(text: str, old: str, name: str) -> int:
    at = text.find(old)
    if at < 0:
        raise ToolError(f"{name}.old_text is not in the file. {near_miss(text, old)}")
    if (again := text.find(old, at + 1)) >= 0:
        places = {at, again, *(m.start() for m in islice(re.finditer(re.escape(old), text), 5))}
        lines = ", ".join(str(text.count("\n", 0, place) + 1) for place in sorted(places))
        raise ToolError(
            f"{name}.old_text matches {max(text.count(old), len(places))} times (first at lines"
            f" {lines}); add neighbouring lines until it matches once"
        )
    return at
