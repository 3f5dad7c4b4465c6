"""Shows a window of a text file, reading no more of the file than the window needs."""

import codecs
import sys
from typing import Annotated, NamedTuple

from cake.config.settings import Limits
from cake.core.gate.tool import CallContext, Output
from cake.core.sandbox.interface import Sandbox
from cake.errors import ToolError
from cake.text import plural
from cake.tools.arguments import Arg, TypedTool
from cake.tools.files import PathArg, as_shown, lossless, refuse_binary, sandbox_path

MAX_LINE_CHARS = 2000
MAX_WINDOW_BYTES = 8 << 20
MAX_SKIPPED_BYTES = 256 << 20
_CHUNK = 1 << 20
_FOOTER_ROOM = 200


class ReadArgs(NamedTuple):
    path: PathArg
    start_line: Annotated[int, Arg("From 1.", least=0)] = 1
    end_line: Annotated[int | None, Arg("Inclusive.", least=1)] = None


class _Window(NamedTuple):
    lines: list[bytes]
    total: int | None
    """The file's line count, if its end was seen."""


class Read(TypedTool[ReadArgs]):
    name = "Read"
    description = "Read a text file, a page at a time. Each line follows its number and a tab."
    arguments = ReadArgs
    category = "fs_read"
    usable_read_only = True
    writes = False
    concurrent = True

    def __init__(self, sandbox: Sandbox, limits: Limits) -> None:
        self._sandbox = sandbox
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
        try:
            lines, total = await self._window(sandbox_path(args.path), first, count)
        except IsADirectoryError as error:
            raise ToolError(f"{args.path} is a directory; list it with Glob") from error
        if total == 0:
            return Output("[The file is empty.]", "empty")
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
        return Output("\n".join(shown), summary)

    async def _window(self, path: str, first: int, count: int) -> _Window:
        data = await self._sandbox.read(path, limit=_CHUNK)
        refuse_binary(path, data)
        offset, ended = len(data), len(data) < _CHUNK
        data = data.removeprefix(codecs.BOM_UTF8)
        skip = first - 1
        # Drop whole chunks that lie before the window, then gather until it is full.
        while not ended:
            newlines = data.count(b"\n")
            if newlines < skip:
                if offset > MAX_SKIPPED_BYTES:
                    raise ToolError(f"line {first} is past the first 256 MiB; use sed -n in Bash")
                skip -= newlines
                data = data[-1:].strip(b"\n")  # An unfinished last line still counts.
            elif newlines >= skip + count or len(data) > _CHUNK + self._max_bytes:
                break
            chunk = await self._sandbox.read(path, limit=_CHUNK, offset=offset)
            offset, ended = offset + len(chunk), len(chunk) < _CHUNK
            data += chunk
        lines = data.split(b"\n", min(skip + count, len(data)))
        if not lines[-1]:
            lines.pop()
        unfinished = bool(data) and not data.endswith(b"\n")
        total = first - 1 - skip + data.count(b"\n") + unfinished if ended else None
        return _Window(lines[skip : skip + count], total)


def _numbered(number: int, line: bytes, room: int, *, alone: bool) -> str:
    text = as_shown(lossless(line[:MAX_WINDOW_BYTES].removesuffix(b"\r")))
    most = max(room - 100, 100)
    cut = text[: most if alone else MAX_LINE_CHARS].encode()[:most].decode(errors="ignore")
    if cut != text:
        way = "Grep it, or use cut -c in Bash" if alone else "Read it alone for more"
        cut += f"… [Long line cut; {way}.]"
    return f"{number}\t{cut}"
