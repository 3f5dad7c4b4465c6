"""What stands out in a change set: its size, its losses, and what can run code later."""

import os
import stat
from collections import Counter
from functools import cache

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.renames import moved_folder
from cake.core.changes.results import (
    CallAccount,
    ChangeCounts,
    Note,
    PathStatus,
    RepositoryFate,
    Status,
    Summary,
    note_about,
)
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.changes.store.dependencies import is_by_product
from cake.core.changes.store.snapshot import EMPTY, View
from cake.core.changes.store.steps import CallStep
from cake.core.changes.writes import StepWrite, net_changes
from cake.core.control_files.settings import SETTINGS_FILES
from cake.core.entries import Change, ancestors, basename, is_dir, is_file, is_link, parent, within
from cake.text import MAX_NAMED, one_line

_FOLDERS = {
    **dict.fromkeys((".circleci", ".buildkite", ".ci", ".woodpecker", ".gitlab"), "CI"),
    **dict.fromkeys((".github/workflows", ".github/actions"), "CI"),
    **dict.fromkeys((".forgejo/workflows", ".gitea/workflows"), "CI"),
    **dict.fromkeys((".husky", ".githooks"), "hook"),
    **dict.fromkeys((".vscode", ".idea", ".devcontainer", ".cargo"), "tool settings"),
    **dict.fromkeys((".claude", ".codex", ".cursor"), "tool settings"),
}
_FILES = {
    **dict.fromkeys((".gitlab-ci.yml", ".travis.yml", ".drone.yml", "jenkinsfile"), "CI"),
    **dict.fromkeys(("azure-pipelines.yml", "bitbucket-pipelines.yml"), "CI"),
    **dict.fromkeys((".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml"), "hook"),
    **dict.fromkeys((".envrc", "mise.toml", ".mise.toml", ".mcp.json"), "tool settings"),
    **dict.fromkeys((".gitattributes", ".gitmodules", ".npmrc", ".yarnrc.yml"), "tool settings"),
    **dict.fromkeys(("package.json", "setup.py", "build.rs", "makefile"), "build script"),
    **dict.fromkeys(("sitecustomize.py", "usercustomize.py"), "start-up file"),
}
_EXECUTE = stat.S_IXUSR | stat.S_IXGRP | stat.S_IXOTH
_MAX_LINK_HOPS = 40
_MAX_NAMED_DEPENDENCY_FILES = 3


def summarize(changes: ChangeSet) -> Summary:
    if not changes.count:
        return Summary()
    notes = [] if changes.state == "ephemeral" else _notes(changes)
    counts = count_changes(changes)
    caches = sum(
        not change.old
        and change.path not in changes.renames
        and is_by_product(changes.roots.shown(change.path))
        for change in changes.files
    )
    # New caches are left out, as in `notable_statuses`, unless a note can only be about them.
    if caches < changes.count:
        counts["added"] -= caches
    shown = counts if caches < changes.count or notes else None
    return Summary(changes.count, notes, shown, changes.state, changes.session_id)


def account_of(
    store: Store, roots: Roots, call: CallStep, before: View | None = None
) -> CallAccount:
    """What the call changed. Without `before`, the rest of the tree is read as it is now."""
    writes = [StepWrite((0, 0), *write) for write in call.writes if write.author != "other"]
    base = before or View(store, EMPTY, {})
    changes = ChangeSet("", "direct", roots, net_changes(store, writes), base)
    doubted = {write.change.path for write in writes if write.author == "uncertain"}
    uncertain = [roots.shown(change.path) for change in changes.files if change.path in doubted]
    return account_from(changes)._replace(uncertain=uncertain)


def notable_statuses(changes: ChangeSet) -> list[PathStatus]:
    """Without new caches, so that a run of the tests alone counts as no change."""
    rows = path_statuses(changes)
    return [row for row in rows if row.status != "added" or not is_by_product(row.path)]


def account_from(changes: ChangeSet) -> CallAccount:
    rows = notable_statuses(changes)

    def having(*statuses: str) -> list[str]:
        return [row.path for row in rows if row.status in statuses]

    return CallAccount(
        added=having("added"),
        modified=having("modified", "mode", "type"),
        deleted=having("deleted"),
        uncommitted=_deleted_uncommitted(changes),
        refs=having("ref"),
        renamed=[(row.old_path, row.path) for row in rows if row.status == "renamed"],
    )


def path_statuses(changes: ChangeSet) -> list[PathStatus]:
    """A dependency folder is one row, and so is a folder that moved whole."""
    shown, moved = changes.roots.shown, {*changes.renames, *changes.renames.values()}
    rows, groups = _rename_rows(changes), dict[str, list[PathStatus]]()
    is_dependency = cache(changes.holds_dependencies)
    for change in changes.files:
        if change.path not in moved:
            outermost = ["", *filter(is_dependency, ancestors(change.path))][-1]
            name = shown(change.path) + ("/" if change.is_folder else "")
            groups.setdefault(outermost, []).append(PathStatus(changes.status(change), name))
    for folder, inside in groups.items():
        if not folder or len(inside) <= _MAX_NAMED_DEPENDENCY_FILES:
            rows += inside
            continue
        was, stays = changes.before.entry(folder), changes.after.entry(folder)
        status: Status = "modified" if was and stays else "deleted" if was else "added"
        rows.append(PathStatus(status, f"{shown(folder)}/", files=len(inside)))
    rows.sort(key=lambda row: row.path)
    for git_dir, name, _, _ in changes.moves:
        where = "" if shown(git_dir) == ".git" else f" in {shown(git_dir)}"
        rows.append(PathStatus("ref", name + where))
    return rows


def _rename_rows(changes: ChangeSet) -> list[PathStatus]:
    shown, rows = changes.roots.shown, []
    moves: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for new, old in changes.renames.items():
        moves.setdefault(moved_folder(old, new), []).append((old, new))
    for (source, target), pairs in moves.items():
        if len(pairs) > 1 and not (changes.after.entry(source) or changes.before.entry(target)):
            rows.append(PathStatus("renamed", f"{shown(target)}/", f"{shown(source)}/", len(pairs)))
        else:
            rows += [PathStatus("renamed", shown(new), shown(old)) for old, new in pairs]
    return rows


def count_changes(changes: ChangeSet) -> ChangeCounts:
    sides = Counter((bool(change.old), bool(change.new)) for change in changes.files)
    repositories = {
        one_line(changes.roots.shown(git_dir)): _fate(changes, git_dir)
        for git_dir in changes.git_dirs[:MAX_NAMED]
    }
    renamed = len(changes.renames)
    counts = ChangeCounts(
        added=sides[False, True] + sides[False, False] - renamed,
        modified=sides[True, True],
        deleted=sides[True, False] - renamed,
        repositories=repositories,
    )
    if renamed:
        counts["renamed"] = renamed
    return counts


def _fate(changes: ChangeSet, git_dir: str) -> RepositoryFate:
    was, stays = (is_dir(view.entry(git_dir)) for view in (changes.before, changes.after))
    return "updated" if was and stays else "deleted" if was else "created"


def _notes(changes: ChangeSet) -> list[Note]:
    shown, staged = changes.roots.shown, changes.state == "staged"
    gone = _deleted_uncommitted(changes)
    risky = (shown(change.path) for change in changes.files if flags_of(changes, change))
    lost = (shown(c.path) for c in changes.files if c.old and not changes.store.intact(c.old))
    return [
        *note_about("would_delete_uncommitted" if staged else "deleted_uncommitted", gone),
        *note_about("runs_code", risky),
        *note_about("unrestorable", lost),
        *changes.caveats,
    ]


def _deleted_uncommitted(changes: ChangeSet) -> list[str]:
    moved = set(changes.renames.values())
    deleted = [
        change
        for change in changes.files
        if change.old
        and not is_dir(change.old)
        and (change.new is None or is_dir(change.new))
        and change.path not in moved
        and not changes.in_dependency(change.path)
    ]
    if not deleted:
        return []
    # It starts processes, which most reviews never need.
    from cake.core.changes.git.commits import in_no_commit

    return [changes.roots.shown(change.path) for change in in_no_commit(changes, deleted)]


def flags_of(changes: ChangeSet, change: Change) -> list[str]:
    path, old, new = change
    name = changes.roots.shown(path).casefold()
    if new is None or is_dir(new):
        return []
    if changes.rules.forbids(change, checked=changes.state == "direct"):
        # Such as the upstream that `git push -u` sets.
        is_setting = changes.state == "direct" and basename(path) in SETTINGS_FILES
        return [] if is_setting and changes.rules.is_harmless(path, new, old) else ["control file"]
    flags = {"set-id"} if new_set_id_bits(changes.store, change) else set()
    if changes.in_dependency(path):
        return sorted(flags)
    flags |= {flag for folder, flag in _FOLDERS.items() if f"/{folder}/" in f"/{name}"}
    flags.update(filter(None, [_FILES.get(basename(name))]))
    gained = new.mode & ~(old.mode if is_file(old) else 0) if is_file(new) else 0
    if gained & _EXECUTE:
        flags.add("new executable")
    if is_link(new) and _leads_out(changes, path):
        flags.add("link out of the tree")
    return sorted(flags)


def new_set_id_bits(store: Store, change: Change) -> int:
    """Those that the file did not have with this content. On a folder they run nothing."""
    _, old, new = change
    bits = new.mode & (stat.S_ISUID | stat.S_ISGID) if is_file(new) else 0
    return bits & ~old.mode if bits and old and store.same_content(old, new) else bits


def _leads_out(changes: ChangeSet, link: str) -> bool:
    """Resolves as the kernel would after the change: `..` behind another link goes elsewhere."""
    place, pending, hops = parent(link), [basename(link)], 0
    while pending and hops < _MAX_LINK_HOPS:
        step = os.path.normpath(f"{place}/{pending.pop()}").rstrip("/")
        entry = changes.after.entry(step) if within(step, changes.roots.workspace) else None
        if is_link(entry):
            target, hops = str(entry.ref), hops + 1
            pending += filter(None, reversed(target.split("/")))
            place = "" if target.startswith("/") else place
        else:
            place = step
    return not within(place, changes.roots.workspace)
