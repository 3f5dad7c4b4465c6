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
    replaces: str = Field("", description="Words from the one note to rewrite or drop.")


class Remember(TypedTool[RememberArgs]):
    name = "Remember"
    description = (
        "Keep a short note for later sessions in this project: a lasting fact or a preference of"
        " the user's. Not task progress, and no secrets. To drop a note, give `replaces` and an"
        " empty `text`."
    )
    arguments = RememberArgs
    category = "memory"
    writes = False
    where = "host"

    def __init__(self, project: Project) -> None:
        self._project = project

    def describe(self, args: RememberArgs) -> str:
        return f"{args.replaces} -> {args.text or '(dropped)'}" if args.replaces else args.text

    async def run(self, args: RememberArgs, call: CallContext) -> Output:
        if not (args.text.strip() or args.replaces.strip()):
            raise ToolError("`text` must not be empty")
        # One visible line, so that a note cannot hide from the user or pose as a heading.
        note = "- " + visible(" ".join(args.text.split())) if args.text.strip() else ""
        folder = os.open(private_dir(notes_path(self._project).parent), os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Another session may be adding one too.
            lines = read_notes(self._project).split("\n")
            is_known = note in map(str.strip, lines)
            if args.replaces.strip():
                at = _find_note(lines, args.replaces)
                old = lines.pop(at).strip()
                if note and (note == old or not is_known):
                    lines.insert(at, note)
                done = "rewrote" if note else "dropped"
                result = Output(f"{done.capitalize()} this note:\n{old}", f"{done} {old}")
            elif is_known:
                return Output("That is already noted.", "already noted")
            else:
                lines.append(note)
                result = Output("Noted.", "noted")
            notes = "\n".join(lines).strip()
            if len(notes) > MAX_NOTES_CHARS:
                raise ToolError(
                    f"not saved: the notes are full ({MAX_NOTES_CHARS:,} characters). Drop or"
                    " shorten one with `replaces`; the user can run `cake memory edit`"
                )
            write_notes(self._project, notes)
        except SetupError as error:
            raise ToolError(f"not saved: {error}") from error
        finally:
            os.close(folder)
        return result


def _find_note(lines: list[str], words: str) -> int:
    """A whole note wins over one that merely holds the words."""
    wanted = " ".join(words.split())
    tidy = [" ".join(line.split()) for line in lines]
    whole = [at for at, line in enumerate(tidy) if line in (wanted, f"- {wanted}")]
    found = whole[:1] or [at for at, line in enumerate(tidy) if wanted in line]
    if len(found) == 1:
        return found[0]
    problem = f"{len(found)} notes hold those words" if found else "no note holds those words"
    listed = "\n".join(lines[at] for at in found or range(len(lines))) or "(none)"
    raise ToolError(f"nothing changed: {problem}. Quote one of these:\n{listed}")
