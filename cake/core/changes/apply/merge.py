"""Merges a change into a file that has been changed in another way since."""

from cake.core.changes import lines
from cake.core.changes.git import merge as gitmerge
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Store
from cake.core.entries import Change, Entry, is_file


def merged(store: Store, roots: Roots, change: Change, current: Entry | None) -> Entry | None:
    """None for a conflict."""
    path, old, new = change
    if not (current and new and is_file(current) and is_file(new)):
        return None
    if inner := roots.in_git(path):
        content = gitmerge.merge(store, inner, change, current)
        return None if content is None else current.holding(content)
    if not (old and is_file(old)) or roots.is_control(path):
        return None
    if len({old.mode, current.mode, new.mode}) == 3:
        return None
    mode = current.mode if new.mode == old.mode else new.mode
    if store.same_content(old, current):
        return new._replace(mode=mode)
    if store.same_content(old, new) or store.same_content(current, new):
        return current._replace(mode=mode)
    texts = [store.read(side, lines.MAX_TEXT_BYTES) for side in (old, current, new)]
    if not all(map(lines.is_text, texts)):
        return None
    content = lines.merge(*(text or b"" for text in texts))
    return None if content is None else current._replace(mode=mode).holding(content)
