"""Turns a report into lines that are safe to put on a terminal."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cake.core.changes.report import Report
from cake.core.changes.results import fold_paths
from cake.core.entries import Change
from cake.presentation.changes import LETTERS, note_lines
from cake.text import MAX_NAMED, one_line, plural, some, visible

_STATES = {
    "staged": "staged, not yet in the project",
    "ephemeral": "staged, and not to be kept",
    "undone": "taken by the latest undo",
    "direct": "changed in the project",
}
_COLORS = {b"+": "green", b"-": "red", b"@": "cyan"}
_AUTHORS = {"uncertain": "All that may be yours:", "others": "All that someone else changed:"}
_NAMED_REFS = 20
_NAMED_PATHS = 200


class Line(NamedTuple):
    text: str
    color: str | None = None


def overview(summary: dict[str, Any]) -> Iterator[Line]:
    """Everything but the files' own differences."""
    yield Line(f"Session {summary['session'][:8]}: {_STATES[summary['state']]}")
    for commit in summary["commits"]:
        text = f"commit {commit['id'][:10]} {commit['subject']} ({commit['author']})"
        yield Line(one_line(text), "yellow")
    for ref in summary["refs"][:_NAMED_REFS]:
        where = "" if ref["repository"] == ".git" else f" in {ref['repository']}"
        yield Line(one_line(f"{ref['name']}{where}: {_value(ref['old'])} -> {_value(ref['new'])}"))
    if len(summary["refs"]) > _NAMED_REFS:
        yield Line(f"and {len(summary['refs']) - _NAMED_REFS:,} more refs")
    if quiet := set(summary["repositories"]) - {ref["repository"] for ref in summary["refs"]}:
        yield Line(f"Git's index or other state changed in: {some(sorted(quiet))}")
    if ignored := summary["ignored"]:
        count = plural(sum(place["changes"] for place in ignored), "change")
        yield Line(f"Ignored output, {count} not shown: {some(p['path'] for p in ignored)}")
    for file in summary["files"]:
        if file["flags"]:
            text = f"Can run code later ({', '.join(file['flags'])}): {one_line(file['path'])}"
            yield Line(text, "magenta")
    yield from map(Line, note_lines(summary["notes"]))
    for key, heading in _AUTHORS.items():
        # The notes name only the first few.
        if len(summary[key]) > MAX_NAMED:
            yield Line(heading)
            for path, files in fold_paths(summary[key], _NAMED_PATHS):
                yield Line(f"  {one_line(path)}{f' ({files:,} paths)' if files > 1 else ''}")


def name_status(summary: dict[str, Any]) -> Iterator[Line]:
    for file in listed_files(summary):
        if source := file["renamed_from"]:
            yield Line(f"R\t{one_line(source)}\t{one_line(file['path'])}")
        else:
            yield Line(f"{LETTERS[file['status']]}\t{_name(file)}")


def listed_files(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """A rename is listed once, under its new name."""
    return [file for file in summary["files"] if not file["renamed_to"]]


def stat(summary: dict[str, Any]) -> Iterator[Line]:
    files = listed_files(summary)
    width = min(max((len(_name(file)) for file in files), default=0), 60)
    for file in files:
        size = f"+{file['added']} -{file['removed']}" if file["added"] or file["removed"] else ""
        yield Line(
            f" {_name(file):{width}} | {'binary' if file['binary'] else size or _what(file)}"
        )
    added, removed = (sum(file[key] for file in files) for key in ("added", "removed"))
    yield Line(f" {plural(len(files), 'path')} changed, +{added:,} -{removed:,}")


def unified(report: Report, summary: dict[str, Any]) -> Iterator[Line]:
    for change, described in zip(report.files, summary["files"], strict=True):
        if not described["renamed_to"]:
            yield from one_file(report, change, described)


def one_file(report: Report, change: Change, described: dict[str, Any]) -> Iterator[Line]:
    flags = "".join(f" [{flag}]" for flag in described["flags"])
    yield Line(f"{_name(described)}: {_what(described)}{flags}", "magenta" if flags else "yellow")
    for patch in report.patches(change):
        if patch.binary:
            yield Line("(binary or very large)")
        for line in patch.hunks:
            text = line.removesuffix(b"\n").decode(errors="backslashreplace")
            yield Line(visible(text), _COLORS.get(line[:1]))


def _name(file: dict[str, Any]) -> str:
    source = f"{one_line(file['renamed_from'])} -> " if file["renamed_from"] else ""
    return source + one_line(file["path"]) + ("/" if file["kind"] == "folder" else "")


def _what(file: dict[str, Any]) -> str:
    status, kind, old, new = file["status"], file["kind"], file["old_mode"], file["new_mode"]
    if file["renamed_from"]:
        return "renamed"
    if status == "type":
        return f"now a {kind}"
    words = [] if status == "mode" else [status if kind == "file" else f"{kind} {status}"]
    return ", ".join(words + ([f"mode {old} -> {new}"] if old and new and old != new else []))


def _value(ref: str | None) -> str:
    return "none" if ref is None else ref.removeprefix("ref: ")[: 80 if " " in ref else 10]
