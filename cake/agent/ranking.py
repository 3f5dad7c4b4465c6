"""How large an attempt's change is, and whether it left the tests and the check alone."""

import re
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from cake.agent.check_files import changed_check, weakened_tests
from cake.config.project import Project
from cake.core.changes.changeset import ChangeSet
from cake.core.changes.ignored import Ignored
from cake.core.changes.lines import MAX_TEXT_BYTES, is_text
from cake.core.changes.report import Report
from cake.core.changes.staged.calls import StagedCalls
from cake.core.changes.store.content import Store
from cake.core.changes.store.dependencies import is_by_product
from cake.core.changes.store.history import ChangeHistory, Overlay
from cake.core.entries import Change, Entry, is_file
from cake.core.gate.gate import call_label
from cake.errors import explained

_BYTES_PER_LINE = 80
_USUAL_OUTPUT = re.compile(
    r"(?:^|/)(?:\.cache|\.hypothesis|\.gradle|\.nyc_output|htmlcov|[^/]+\.egg-info)/"
    r"|(?:^|/)(?:\.coverage[\d.]*|a\.out)$"
    r"|\.(?:py[co]|o|class|gcda|gcno|tsbuildinfo)$"
)


class AttemptChange(NamedTuple):
    """What an attempt staged, without caches and build output."""

    files: int = 0
    added: int = 0
    removed: int = 0
    moved_refs: int = 0
    changed_tests: tuple[str, ...] = ()
    changed_check: tuple[str, ...] = ()

    @property
    def size(self) -> tuple[int, int]:
        return self.added + self.removed, self.files


def measure(project: Project, session_id: str, check: str) -> AttemptChange:
    history = ChangeHistory.of(project)
    with explained("read the changes"), Store(history.folder) as store:
        if (staging := history.session(session_id).overlay()) is None:
            return AttemptChange()
        changes = ChangeSet.staged_in(store, session_id, staging)
        by_check = _written_by(check, session_id, staging)
        files = list(_without_output(changes, by_check))
        report, added, removed = Report(changes), 0, 0
        for patch in (patch for change in files for patch in report.patches(change)):
            old, new = patch.binary or (None, None)
            added += patch.added + _as_lines(new)
            removed += patch.removed + _as_lines(old)
        # A check may run a program that was just built, but also a script in an ignored folder.
        named = set(changed_check(changes, check))
        scripts = (
            path
            for path, old, _ in changes.files
            if changes.roots.shown(path) in named
            and is_file(old)
            and path not in by_check
            and is_text(store.read(old, MAX_TEXT_BYTES))
        )
        edited = map(changes.roots.shown, [*scripts, *(change.path for change in files)])
        return AttemptChange(
            len(files),
            added,
            removed,
            len(changes.moves),
            tuple(weakened_tests(changes, files)),
            tuple(sorted(named.intersection(edited))),
        )


def _as_lines(binary: Entry | None) -> int:
    return binary.size // _BYTES_PER_LINE + 1 if binary else 0


def _written_by(check: str, session_id: str, staging: Overlay) -> set[str]:
    """Not what a file tool also wrote, since a check may run a formatter."""
    label = call_label("Bash", check)
    with closing(StagedCalls(session_id, staging)) as calls:
        return {
            path
            for path, labels in calls.writers().items()
            if label in labels and not any(each.startswith(("Write:", "Edit:")) for each in labels)
        }


def _without_output(changes: ChangeSet, by_check: set[str]) -> Iterator[Change]:
    # By the user's ignore rules, or an attempt could hide its work behind a rule of its own.
    others = [c for c in changes.changes if not c.path.endswith(("/.gitignore", "/info/exclude"))]
    ignored = Ignored(ChangeSet("", "staged", changes.roots, others, changes.before))
    for change in changes.files:
        name = changes.roots.shown(change.path)
        if change.is_folder or is_by_product(name) or ignored.output_in(change):
            continue
        is_made = change.path in by_check or _USUAL_OUTPUT.search(name)
        if not (is_made and (change.old is None or ignored.output_in(change._replace(old=None)))):
            yield change
