"""Edit and Write. Both go through the sandbox, which keeps modes and links."""

import asyncio
import re
from abc import abstractmethod
from typing import Annotated, NamedTuple

from cake.core.gate.tool import Args, CallContext, Output
from cake.core.sandbox.interface import Sandbox
from cake.errors import ToolError
from cake.text import plural
from cake.tools.arguments import Arg, TypedTool
from cake.tools.files import PathArg, as_shown, lossless, refuse_binary, sandbox_path
from cake.tools.replace import Replacement, replace, shared_start

MAX_FILE_BYTES = 8 << 20
_MAX_DIFF_LINES = 2000
_CONTEXT_LINES = 3


class EditArgs(NamedTuple):
    path: PathArg
    edits: Annotated[tuple[Replacement, ...], Arg(least=1, most=20)]


class WriteArgs(NamedTuple):
    path: PathArg
    content: str


class _Writer(TypedTool[Args]):
    category = "fs_write"

    def __init__(self, sandbox: Sandbox, turns: asyncio.Lock) -> None:
        self._sandbox = sandbox
        self._turns = turns

    async def run(self, args: Args, call: CallContext) -> Output:
        # Subagents share these tools, and one's write must not fall inside another's edit.
        async with self._turns:
            return await self._change(args)

    @abstractmethod
    async def _change(self, args: Args) -> Output: ...


class Edit(_Writer[EditArgs]):
    name = "Edit"
    description = (
        "Replace text in a file. Each old_text must occur exactly once in the file as it is now,"
        " and must not overlap another. All edits (up to 20) apply, or none."
    )
    arguments = EditArgs

    def describe(self, args: EditArgs) -> str:
        return args.path

    async def _change(self, args: EditArgs) -> Output:
        path = sandbox_path(args.path)
        old = await self._sandbox.read(path, limit=MAX_FILE_BYTES + 1)
        if len(old) > MAX_FILE_BYTES:
            raise ToolError(f"{args.path} is larger than Edit's 8 MiB limit; use Bash")
        refuse_binary(args.path, old)
        try:
            new = replace(old, args.edits)
        except ToolError as error:
            raise ToolError(f"Nothing was changed: {error}") from error
        if new == old:
            raise ToolError("Nothing was changed: new_text equals old_text, line ends aside")
        await self._sandbox.write(path, new)
        summary = plural(len(args.edits), "edit")
        return Output(f"Made {summary} in {args.path}.", summary, diff=_diff(args.path, old, new))


class Write(_Writer[WriteArgs]):
    name = "Write"
    description = "Create a file and its parent folders, or replace all of a file's content."
    arguments = WriteArgs

    def describe(self, args: WriteArgs) -> str:
        return args.path

    async def _change(self, args: WriteArgs) -> Output:
        path = sandbox_path(args.path)
        new = args.content.encode()
        if len(new) > MAX_FILE_BYTES:
            raise ToolError("`content` is larger than Write's 8 MiB limit; generate it with Bash")
        try:
            old = await self._sandbox.read(path, limit=MAX_FILE_BYTES)
        except OSError:
            old = b""  # Only the diff wants it. If the path is at fault, the write says so.
        created = await self._sandbox.write(path, new)
        summary = plural(len(new.splitlines()), "line")
        text = f"{'Created' if created else 'Replaced'} {args.path} ({summary})."
        if b"\r\n" in old and b"\n" in new and b"\r\n" not in new:
            text += " It had CRLF line ends and now has LF; Edit would have kept them."
        return Output(text, summary, diff=_diff(args.path, old, new))


def _diff(path: str, old: bytes, new: bytes) -> str:
    """A unified diff for the user to watch; none for a binary file or a very large change."""
    from difflib import unified_diff

    if b"\0" in old or b"\0" in new:
        return ""
    before, after = (
        as_shown(lossless(data)).removesuffix("\n").split("\n") if data else []
        for data in (old, new)
    )
    # difflib is quadratic at worst, so it sees only the part that differs.
    skipped = max(shared_start(before, after) - _CONTEXT_LINES, 0)
    before, after = before[skipped:], after[skipped:]
    if (spare := shared_start(before[::-1], after[::-1]) - 2 * _CONTEXT_LINES) > 0:
        before, after = before[:-spare], after[:-spare]
    if max(len(before), len(after)) > _MAX_DIFF_LINES:
        return ""
    return "".join(
        re.sub(r"(?<=[-+])\d+", lambda found: str(int(found[0]) + skipped), line) + "\n"
        if line.startswith("@@")
        else line + "\n"
        for line in unified_diff(before, after, path, path, n=_CONTEXT_LINES, lineterm="")
    )
