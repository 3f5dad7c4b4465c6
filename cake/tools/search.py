"""Grep and Glob. They run one fixed, read-only program, so they need no verdict."""

import inspect
import os
import re
import sys
from pathlib import Path

from pydantic import Field

from cake.config.project import Project
from cake.config.settings import Settings
from cake.core import gitignore
from cake.core.gate.tool import CallContext, Output
from cake.core.sandbox.interface import Command, Sandbox
from cake.core.secrets.mask import Masker
from cake.errors import ToolError
from cake.text import plural
from cake.tools import search_program
from cake.tools.arguments import Arguments, TypedTool
from cake.tools.files import sandbox_path
from cake.tools.outputs import readable

MAX_SECONDS = 20


class SearchArgs(Arguments):
    pattern: str = Field(min_length=1, max_length=4096)
    path: str = Field(default="", max_length=4096)


class _Search(TypedTool[SearchArgs]):
    arguments = SearchArgs
    category = "fs_read"
    usable_read_only = True
    writes = False
    concurrent = True
    noun: str

    def __init__(self, sandbox: Sandbox, project: Project, settings: Settings) -> None:
        self._sandbox = sandbox
        self._root = project.root
        self._granted = (project.root, *settings.directories, *settings.sandbox.writable)

    def describe(self, args: SearchArgs) -> str:
        return f"{args.pattern} in {args.path}" if args.path else args.pattern

    async def run(self, args: SearchArgs, call: CallContext) -> Output:
        if "\0" in args.pattern:
            raise ToolError("`pattern` holds a NUL byte, which no text file or name can")
        request = [self.name, str(self._root), args.pattern, sandbox_path(args.path or ".")]
        masker = await call.secrets.refresh()
        request.append(str(masker.longest))
        keep = (1 << 20) + search_program.MAX_RESULTS * 8 * masker.longest
        # -I and -S keep the working directory, PYTHON* variables and .pth files from adding code.
        python = [self._sandbox.python, "-I", "-S", "-B", "-Xutf8", "-Wignore", "-c", _source()]
        done = await self._sandbox.run(
            Command(
                [*python, *request],
                MAX_SECONDS,
                env=self._environment(),
                keep=keep,
                merge_stderr=False,
            )
        )
        # The last line is empty, or was cut off.
        found = [_masked(line, masker) for line in done.output.split(b"\n")[:-1]]
        lines = readable(b"\n".join(found)).splitlines()
        remarks = readable(masker.mask(done.stderr)).splitlines()
        if done.exit_code and not done.timed_out:
            raise ToolError(" ".join([*remarks[-1:], *done.notes]) or f"exit {done.exit_code}")
        summary = plural(len(lines), self.noun)
        if done.timed_out:
            remarks.append(f"Stopped after {MAX_SECONDS} s; simplify the pattern or narrow `path`.")
        elif not lines:
            remarks.insert(0, "No matches.")
        if note := self._sandbox.wall_note(self._start(args), written=False):
            remarks.append(note)
        text = "\n".join([*lines, *(f"[{remark}]" for remark in remarks)])
        return Output(text, summary, is_error=done.timed_out)

    def _start(self, args: SearchArgs) -> str:
        """The file or folder that the search begins at."""
        path = sandbox_path(args.path or ".")
        if self.name == "Glob":
            return os.path.normpath(os.path.join(path, _fixed_part(args.pattern, or_whole=False)))
        return _fixed_part(path, or_whole=True) or "."

    def _environment(self) -> dict[str, str]:
        """No search path may lead to a folder where a command could have put a program."""
        writable = (*self._granted, Path.home().resolve(), Path("/tmp"), Path("/dev/shm"))
        libraries = [
            folder
            for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":")
            if os.path.isabs(folder)
            and (
                Path(folder).is_relative_to(sys.base_prefix)
                or not any(Path(os.path.realpath(folder)).is_relative_to(each) for each in writable)
            )
        ]
        return {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "LD_LIBRARY_PATH": ":".join(libraries),
            "LD_PRELOAD": "",
            "LD_AUDIT": "",
        }


def _fixed_part(glob: str, *, or_whole: bool) -> str:
    """The folders before the first wildcard."""
    fixed = re.split(r"[*?[{]", glob)[0]
    return glob if or_whole and fixed == glob else fixed[: fixed.rfind("/") + 1]


def _masked(line: bytes, masker: Masker) -> bytes:
    """Without the margins that the search program gave a cut line."""
    if not masker or line.count(b"\0") != 4:
        return masker.mask(line)
    place, before, shown, after, mark = line.split(b"\0")
    return place + masker.mask(before + shown + after, len(before), len(before + shown)) + mark


def _source() -> str:
    """The search program with the one module that it imports, since cake is not in the sandbox."""
    return (
        "import sys\n"
        f"module = sys.modules[{gitignore.__name__!r}] = type(sys)({gitignore.__name__!r})\n"
        f"exec({inspect.getsource(gitignore)!r}, vars(module))\n"
        f"exec({inspect.getsource(search_program)!r})"
    )


class Grep(_Search):
    name = "Grep"
    description = (
        "Find lines that match a Python regex; (?i) ignores case. path is a file, a folder or a"
        " glob such as src/**/*.py. Skips what .gitignore lists. Faster than Bash."
    )
    noun = "line"


class Glob(_Search):
    name = "Glob"
    description = (
        "List files below path that match a glob (*, **, ?, {a,b}). Without a slash it matches"
        " names at any depth. Skips what .gitignore lists."
    )
    noun = "file"
