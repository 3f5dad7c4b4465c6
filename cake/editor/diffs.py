"""Changed files as the protocol has them: whole, before and after."""

from collections.abc import Sequence

from acp import schema

from cake.config.project import Project
from cake.core.changes.lines import is_text
from cake.core.changes.review import Review
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory
from cake.core.entries import is_file
from cake.core.gate.events import FileEdit
from cake.core.masking.secrets import diff_maskers
from cake.text import one_line

MAX_FILE_BYTES = 512 << 10
MAX_FILES = 30


def as_diff(edit: FileEdit) -> schema.FileEditToolCallContent | None:
    """None for a binary or a large file."""
    sides = edit.old or b"", edit.new
    if not all(len(side) <= MAX_FILE_BYTES and is_text(side) for side in sides):
        return None
    old, new = (side.decode(errors="backslashreplace") for side in sides)
    return schema.FileEditToolCallContent(
        path=one_line(edit.path), old_text=None if edit.old is None else old, new_text=new
    )


def changed_files(
    project: Project, review: Review, paths: Sequence[str] = (), *, last: bool = False
) -> list[FileEdit]:
    """The first that `as_diff` can show, with their secrets masked. A deleted one is empty."""
    edits: list[FileEdit] = []
    with (
        review.report(paths, last=last) as report,
        Store(ChangeHistory.of(project).folder) as store,
    ):
        for change in report.files if report else ():
            sides = [side if is_file(side) else None for side in (change.old, change.new)]
            old, new = (store.read(side, MAX_FILE_BYTES) for side in sides)
            if old is None or new is None or (old == new and all(sides)) or not any(sides):
                continue
            if masker := diff_maskers([change], store).get(change.path):
                old, new = masker.mask(old), masker.mask(new)
            if as_diff(edit := FileEdit(change.path, old if sides[0] else None, new)):
                edits.append(edit)
            if len(edits) == MAX_FILES:
                break
    return edits
