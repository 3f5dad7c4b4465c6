"""Where the user types: a multi-line draft with history, completion and their own editor."""

import asyncio
import os
import re
import shlex
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from prompt_toolkit.application import in_terminal
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, ThreadedCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import has_completions
from prompt_toolkit.formatted_text import AnyFormattedText
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, Dimension, Window
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.widgets import SearchToolbar
from rich.text import Text

from cake.errors import CakeError
from cake.store.files import private_dir
from cake.text import MAX_TYPED_FILE_BYTES, one_line
from cake.tui.saved import saved_folder
from cake.tui.screen import Screen
from cake.tui.shell import as_draft, entered

_SHIFT_ENTER = "\x1b[27;2;13~"

MAX_PATHS = 30_000
_MAX_OFFERED = 50
_WALK_SECONDS = 0.5
_FRESH_SECONDS = 5
_NOT_WALKED = {"node_modules", "__pycache__", "venv", "target", "dist", "build"}
_MENTION = re.compile(r"(?:^|\s)@(\S*)$")

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)


class Composer:
    def __init__(
        self, screen: Screen, history: History, completer: Completer, submit: Callable[[str], None]
    ) -> None:
        self._screen = screen
        self._submit = submit
        self.buffer = Buffer(
            completer=ThreadedCompleter(completer), history=history, complete_while_typing=True
        )
        self.search = SearchToolbar(backward_search_prompt="Search history: ", ignore_case=True)
        self.window = Window(
            BufferControl(
                self.buffer,
                [TabsProcessor(char1=" ", char2=" ")],
                search_buffer_control=self.search.control,
                preview_search=True,
            ),
            height=lambda: Dimension(min=1, max=max(screen.height // 2, 1)),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=self._margin,
        )
        self.keys = KeyBindings()
        self.keys.add("enter")(self._enter)
        self.keys.add("escape", "enter")(lambda _: self.buffer.insert_text("\n"))
        self.keys.add("tab", filter=has_completions)(self._tab)

    @property
    def text(self) -> str:
        return self.buffer.text

    @text.setter
    def text(self, text: str) -> None:
        self.buffer.document = Document(text)

    def give_back(self, unsent: Sequence[str]) -> None:
        if unsent:
            parts = list(filter(None, [*unsent, self.text]))
            # Joined lines are a message, or those after a `!command` would run with it.
            self.text = as_draft(parts[0] if len(parts) == 1 else "\n".join(parts))

    def _margin(self, line: int, wraps: int) -> AnyFormattedText:
        return "  " if line or wraps else self._screen.formatted([Text("> ", "accent")])

    def _tab(self, _: KeyPressEvent) -> None:
        state = self.buffer.complete_state
        assert state is not None
        if len(state.completions) == 1:
            self.buffer.apply_completion(state.completions[0])
        else:
            self.buffer.complete_next()

    def _enter(self, event: KeyPressEvent) -> None:
        buffer, state = self.buffer, self.buffer.complete_state
        if state and state.current_completion and not self.text.startswith("/"):
            buffer.apply_completion(state.current_completion)
        elif event.data == _SHIFT_ENTER:
            buffer.insert_text("\n")
        elif buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif len(data := self.text.encode(errors="replace")) > MAX_TYPED_FILE_BYTES:
            self._screen.say(
                "A message can be 1 MiB at most; put it in a file and name that.", "error"
            )
        elif text := data.decode().strip():
            buffer.reset(append_to_history=True)
            self._submit(entered(text))


class PathFinder:
    """Lists folders itself: git would run whatever the repository's config names, unconfined."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._paths: list[str] = []
        self._walked = -float("inf")

    def matches(self, typed: str) -> list[str]:
        """What continues `typed` in its folder, then paths anywhere that contain it."""
        wanted = typed.lower()
        folder = typed[: typed.rfind("/") + 1]
        found = sorted(
            path
            for path in islice(self._entries(folder), MAX_PATHS)
            if path.lower().startswith(wanted) and (typed != folder or path[len(folder)] != ".")
        )
        if typed != folder:
            found += islice((path for path in self._tree() if wanted in path.lower()), _MAX_OFFERED)
        return list(dict.fromkeys(found))[:_MAX_OFFERED]

    def _tree(self) -> list[str]:
        if time.monotonic() - self._walked > _FRESH_SECONDS:
            self._paths = list(islice(self._walk(), MAX_PATHS))
            self._walked = time.monotonic()
        return self._paths

    def _walk(self) -> Iterator[str]:
        """Breadth first, so that a tree too large to finish loses its deepest paths."""
        folders, deadline = deque([""]), time.monotonic() + _WALK_SECONDS
        while folders and time.monotonic() < deadline:
            folder = folders.popleft()
            for path in self._entries(folder):
                name = path[len(folder) :]
                if not name.startswith("."):
                    yield path
                    if name.endswith("/") and name[:-1] not in _NOT_WALKED:
                        folders.append(path)

    def _entries(self, folder: str) -> Iterator[str]:
        with suppress(OSError, ValueError), os.scandir(os.path.join(self._root, folder)) as entries:
            for entry in entries:
                if entry.name.isprintable():
                    slash = "/" if entry.is_dir(follow_symlinks=False) else ""
                    yield folder + entry.name + slash


class PromptCompleter(Completer):
    def __init__(
        self,
        root: str,
        commands: Callable[[], Mapping[str, str]],
        arguments: Callable[[str], Iterable[str]],
    ) -> None:
        self._finder = PathFinder(root)
        self._commands = commands
        self._arguments = arguments

    def get_completions(self, document: Document, _: CompleteEvent) -> Iterator[Completion]:
        if mention := _MENTION.search(document.current_line_before_cursor[-500:]):
            for path in self._finder.matches(mention[1]):
                yield Completion(f'"{path}"' if " " in path else path, -len(mention[1]), path)
        elif (typed := document.text_before_cursor).startswith("/"):
            name, space, argument = typed[1:].partition(" ")
            known = dict.fromkeys(self._arguments(name), "") if space else self._commands()
            start = argument if space else name
            for word, meaning in known.items():
                if word.startswith(start) and word.isprintable():
                    yield Completion(word, -len(start), display_meta=one_line(meaning, 60))


async def edit(draft: str) -> str:
    """Hand a draft to the user's editor."""
    editor = os.environ.get("VISUAL", "").strip() or os.environ.get("EDITOR", "").strip() or "vi"
    # Among cake's own records, where no sandboxed command can rewrite what the user will send.
    with TemporaryDirectory(dir=private_dir(saved_folder())) as folder:
        path = Path(folder, "prompt.md")
        path.write_text(draft, encoding="utf-8", errors="replace")
        try:
            async with in_terminal():
                status = await _run_editor([*shlex.split(editor), str(path)])
        except (OSError, ValueError) as error:
            raise CakeError(f"cannot start the editor {editor!r} ({error}); set $EDITOR") from error
        if status:
            raise CakeError(f"the editor ended with status {status}, so the draft is unchanged")
        return path.read_text(encoding="utf-8-sig", errors="replace").rstrip("\n")


async def _run_editor(argv: list[str]) -> int:
    with ExitStack() as stack:
        # The terminal sends Ctrl-C to cake as well as to the editor that it was meant for.
        for number in _KEYBOARD_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        restored = (*_KEYBOARD_SIGNALS, signal.SIGPIPE)
        pid = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=restored)
        ended = asyncio.ensure_future(asyncio.to_thread(os.waitpid, pid, 0))
        try:
            return os.waitstatus_to_exitcode((await asyncio.shield(ended))[1])
        finally:
            # The editor must let go of the terminal before cake restores it.
            for number in (signal.SIGTERM, signal.SIGKILL):
                if not ended.done():
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)
                    await asyncio.wait([ended], timeout=2)
