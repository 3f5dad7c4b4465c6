"""Notes that outlast a session. They lie outside the workspace, where no command can reach them."""

import fcntl
import os
import re
from pathlib import Path

from pydantic import Field

from cake.config.paths import data_dir
from cake.config.project import Project
from cake.core.gate.tool import CallContext, Output
from cake.errors import SetupError, ToolError
from cake.store.files import private_dir, write_private
from cake.text import read_typed, visible
from cake.tools.arguments import Arguments, TypedTool

FORMAT_VERSION = 1
MAX_NOTE_CHARS = 500
MAX_NOTES_CHARS = 10_000


def notes_path(project: Project) -> Path:
    return data_dir() / "memory" / f"{project.key}.md"


def read_notes(project: Project) -> str:
    """The project's notes, or "". Raises `SetupError` if the file cannot be used."""
    path = notes_path(project)
    if not path.exists():
        return ""
    notes = read_typed(path).strip()
    if header := re.match(r"<!--\s*cake notes, format\s+(\d{1,9})\s*-->", notes):
        if int(header[1]) > FORMAT_VERSION:
            raise SetupError(f"{path} was written by a newer cake; upgrade cake to use it")
        notes = notes[header.end() :].strip()
    if len(notes) > MAX_NOTES_CHARS:
        raise SetupError(
            f"this project's notes have {len(notes):,} characters and the limit is"
            f" {MAX_NOTES_CHARS:,}; shorten them with `cake memory edit`"
        )
    return notes


def write_notes(project: Project, notes: str) -> None:
    text = f"<!-- cake notes, format {FORMAT_VERSION} -->\n{notes}".rstrip() + "\n"
    write_private(notes_path(project), text.encode())


class RememberArgs(Arguments):
    text: str = Field(max_length=MAX_NOTE_CHARS)


class Remember(TypedTool[RememberArgs]):
    name = "Remember"
    description = (
        "Keep a short note for later sessions in this project: a lasting fact or a preference of"
        " the user's. Not task progress, and no secrets."
    )
    arguments = RememberArgs
    category = "memory"
    writes = False
    where = "host"

    def __init__(self, project: Project) -> None:
        self._project = project

    def describe(self, args: RememberArgs) -> str:
        return args.text

    async def run(self, args: RememberArgs, call: CallContext) -> Output:
        if not args.text.strip():
            raise ToolError("`text` must not be empty")
        # One visible line, so that a note cannot hide from the user or pose as a heading.
        note = "- " + visible(" ".join(args.text.split()))
        folder = os.open(private_dir(notes_path(self._project).parent), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Another session may be adding one too.
            notes = read_notes(self._project)
            if note in map(str.strip, notes.split("\n")):
                return Output("That is already noted.", "already noted")
            notes = f"{notes}\n{note}".strip()
            if len(notes) > MAX_NOTES_CHARS:
                raise ToolError(
                    f"not saved: the notes are full ({MAX_NOTES_CHARS:,} characters). The user can"
                    " shorten them with `cake memory edit`"
                )
            write_notes(self._project, notes)
        except SetupError as error:
            raise ToolError(f"not saved: {error}") from error
        finally:
            os.close(folder)
        return Output("Noted.", "noted")
