"""Grep and Glob, as they run inside the sandbox: `python -I -S -c SOURCE TOOL ROOT PATTERN PATH N`.

It uses only the standard library and the gitignore matcher, which is sent with it. It starts no
other program, so nothing in the workspace can make it run code. It prints one result a line;
remarks go to stderr. With N above 0, a line that is cut comes with N more characters on each side,
so that cake can mask a secret that the cut would halve.
"""

from __future__ import annotations

import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cake.core.gitignore import NAMED_CLASSES, IgnoreRules, glob_to_regex

MAX_RESULTS = 200
MAX_ALTERNATIVES = 1000
MAX_LINE_CHARS = 300
MAX_IGNORE_BYTES = 1 << 20
MAX_LINE_BYTES = 16 << 20
CHUNK = 64 << 10
FOLD_TO_ASCII = [letter.encode() for letter in "\u0130\u0131\u017f\u212a"]
NEVER_SEARCHED = {".git", ".hg", ".svn", ".jj", ".bzr", ".pijul"}
POSIX_CLASS = r"\[:(" + "|".join(NAMED_CLASSES) + r"):\]"
GLOB_PART = r"(?s)\[[!^]?\]?(?:\[:[a-z]+:\]|\\.|[^\]\\])*\]|\\.|."
MAX_NAMED = 4
IGNORED = "ignored (name one in `path` to search it)"
LINK = "links (name one in `path` to follow it)"
BINARY = "binary or UTF-16"
UNREADABLE = "unreadable"
Skipped = defaultdict[str, list[str]]
"""Paths, by the reason for which they were not searched."""


class BinaryFile(Exception):
    """It has no lines to search."""


class SearchError(Exception):
    """The request cannot be served; the message says why."""


def expand_braces(glob: str) -> list[str]:
    """The plain globs that one with {a,b} stands for."""
    globs = [""]
    # For each open brace: the globs before it, and its finished alternatives.
    opened: list[tuple[list[str], list[str]]] = []
    for part in re.findall(GLOB_PART, glob):
        if part == "{":
            opened.append((globs, []))
            globs = [""]
        elif opened and part == ",":
            opened[-1][1].extend(globs)
            globs = [""]
        elif opened and part == "}":
            starts, ends = opened.pop()
            if len(starts) * len(ends + globs) > MAX_ALTERNATIVES:
                raise SearchError(f"the braces make over {MAX_ALTERNATIVES:,} patterns; use *")
            globs = [start + end for start in starts for end in ends + globs]
        else:
            text = "\\" + part if part in ("[", "\\") else part  # Unfinished, so meant as text.
            globs = [each + text for each in globs]
    if opened:
        raise re.error("a { is not closed")
    return globs


def add_ignores(outer: IgnoreRules | None, folder: str, name: str) -> IgnoreRules | None:
    try:
        # A named pipe in this place must not hang the search.
        with open(
            os.open(folder + name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb"
        ) as file:
            data = file.read(MAX_IGNORE_BYTES) or b""
    except OSError:
        return outer
    return IgnoreRules(data, folder, outer)


def ignores_above(root: str, folder: str) -> IgnoreRules | None:
    """The rules that the workspace's outer folders lay on `folder`."""
    ignores = None
    while folder.startswith(root) and root != folder:
        ignores = add_ignores(add_ignores(ignores, root, ".git/info/exclude"), root, ".gitignore")
        name = folder[len(root) :].partition("/")[0]
        if ignores and ignores.matches(root + name, True):
            ignores = None  # Naming an ignored folder is the way to look inside it.
        root += name + "/"
    return ignores


def walk(
    folder: str, ignores: IgnoreRules | None, skipped: Skipped, wanted: Callable[[str], bool]
) -> Iterator[os.DirEntry[str]]:
    """The wanted files that are not ignored, in name order. A folder's path ends in a slash."""
    pending = [(folder, ignores)]
    while pending:
        folder, ignores = pending.pop()
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError:
            skipped[UNREADABLE].append(folder)
            continue
        if ".git" in entries:
            ignores = add_ignores(None, folder, ".git/info/exclude")
        if ".gitignore" in entries:
            ignores = add_ignores(ignores, folder, ".gitignore")
        inner = []
        for name in sorted(entries.keys() - NEVER_SEARCHED):
            entry = entries[name]
            is_folder = entry.is_dir(follow_symlinks=False)
            path = folder + name + ("/" if is_folder else "")
            if not wanted(path):
                if entry.is_symlink() and wanted(path + "/") and os.path.isdir(path):
                    skipped[LINK].append(path)
            elif ignores and ignores.matches(folder + name, is_folder):
                skipped[IGNORED].append(path)
            elif is_folder:
                inner.append((path, ignores))
            else:
                yield entry
        pending += reversed(inner)


def find(root: str, base: str, glob: str, skipped: Skipped) -> Iterator[os.DirEntry[str]]:
    """What matches `glob` below `base`. A glob without a slash matches names at any depth."""
    anchored = "/" in glob
    head = re.match(r"(?:[^/*?[{\\]*/)*", glob)
    assert head
    folder = os.path.realpath(os.path.join(base, head[0])).rstrip("/") + "/"
    os.scandir(folder).close()
    glob = glob[head.end() :]
    patterns = [re.compile(glob_to_regex(each)) for each in expand_braces(glob or "**")]
    is_flat = anchored and bool(glob) and "/" not in glob and "**" not in glob

    def wanted(path: str) -> bool:
        if path.endswith("/"):
            return not is_flat
        relative = path[len(folder) :] if anchored else path.rpartition("/")[2]
        # Some frameworks put brackets in file names, so the glob also matches itself.
        return relative == glob or any(pattern.fullmatch(relative) for pattern in patterns)

    yield from walk(folder, ignores_above(root, folder), skipped, wanted)


def required_texts(parsed: Iterable[Any], ascii_only: bool) -> list[str]:
    """Texts of which every match of a parsed regex holds at least one; at worst the empty one."""
    choices, run = [[""]], ""
    for operator, value in parsed:
        kind = str(operator)
        if kind == "LITERAL" and value < (0x80 if ascii_only else 0xD800):
            run += chr(value)
            continue
        choices.append([run])
        run = ""
        if kind == "BRANCH":
            choices.append([text for each in value[1] for text in required_texts(each, ascii_only)])
        elif (kind == "SUBPATTERN" and not value[1]) or (kind.endswith("_REPEAT") and value[0]):
            choices.append(required_texts(value[-1], ascii_only))
    return max([*choices, [run]], key=lambda texts: min(map(len, texts)))


class LineMatcher:
    def __init__(self, pattern: str, margin: int = 0) -> None:
        self.margin = margin
        classes = NAMED_CLASSES | {"space": r"\s"}
        pattern = re.sub(POSIX_CLASS, lambda found: classes[found[1]], pattern)
        self.regex = re.compile(pattern)
        self.any_case = bool(self.regex.flags & re.IGNORECASE)
        texts = required_texts(re._parser.parse(pattern), self.any_case)  # type: ignore[attr-defined]
        self.required = [(text.lower() if self.any_case else text).encode() for text in texts]

    def may_match(self, data: bytes) -> bool:
        """Rules most files out many times faster than the regex could."""
        if self.any_case:
            if not data.isascii() and any(letter in data for letter in FOLD_TO_ASCII):
                return True
            data = data.lower()
        return any(map(data.__contains__, self.required))

    def lines(self, path: str) -> Iterator[str]:
        handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(handle, CHUNK)
            if b"\0" in data:
                raise BinaryFile(f"{path} is binary or UTF-16; use Bash to search it")
            number, more = 1, len(data) == CHUNK
            data = data.removeprefix(b"\xef\xbb\xbf")
            while True:
                end = data.rfind(b"\n") + 1 if more and len(data) < MAX_LINE_BYTES else len(data)
                whole, data = data[:end], data[end:]
                if whole and self.may_match(whole):
                    text = whole.decode(errors="replace").replace("\r\n", "\n").removesuffix("\n")
                    for at, found in enumerate(map(self.regex.search, text.split("\n")), number):
                        if found:
                            yield f"{at}:{excerpt(found, self.margin)}"
                if not more:
                    return
                number += whole.count(b"\n")
                size = max(CHUNK, len(data))
                chunk = os.read(handle, size)
                data, more = data + chunk, len(chunk) == size
        finally:
            os.close(handle)


def excerpt(found: re.Match[str], margin: int) -> str:
    line = found.string
    start = max(0, min(found.start() - MAX_LINE_CHARS // 3, len(line) - MAX_LINE_CHARS))
    end = start + MAX_LINE_CHARS
    before = "…" if start > 0 else ""
    after = "…" if end < len(line) else ""
    if not (margin and (before or after)):
        return before + line[start:end] + after
    parts = line[max(start - margin, 0) : start], line[start:end], line[end : end + margin]
    return "\0".join([before, *(part.replace("\0", "\\x00") for part in parts), after])


def results(
    tool: str, root: str, pattern: str, path: str, margin: int, skipped: Skipped
) -> Iterator[str]:
    here = os.getcwd().rstrip("/") + "/"
    if tool == "Glob":
        for entry in find(root, path, pattern, skipped):
            yield entry.path.removeprefix(here)
        return
    matcher = LineMatcher(pattern, margin)
    if os.path.lexists(path) or not re.search(r"[*?[{]", path):
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode):
            yield from (f"{path}:{line}" for line in matcher.lines(path))
            return
        if not stat.S_ISDIR(mode):
            raise SearchError(f"{path} is neither a file nor a folder")
        entries = find(root, path, "", skipped)
    else:
        entries = find(root, ".", path, skipped)
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            try:
                for line in matcher.lines(entry.path):
                    yield f"{entry.path.removeprefix(here)}:{line}"
            except BinaryFile:
                skipped[BINARY].append(entry.path)
            except OSError:
                skipped[UNREADABLE].append(entry.path)
        else:
            skipped[LINK if entry.is_symlink() else UNREADABLE].append(entry.path)


def remark(reason: str, paths: list[str]) -> str:
    """Folders come first, since they hide the most, and among them the outermost."""
    here = os.getcwd().rstrip("/") + "/"
    first = sorted(paths, key=lambda path: (path[-1] != "/", path.count("/")))[:MAX_NAMED]
    names = ", ".join(path.removeprefix(here)[:120].replace("\n", "\\n") for path in first)
    more = f" and {len(paths) - len(first):,} more" if len(paths) > len(first) else ""
    return f"Skipped as {reason}: {names}{more}."


def main(tool: str, root: str, pattern: str, path: str, margin: str = "0") -> int:
    skipped: Skipped = defaultdict(list)
    try:
        for count, line in enumerate(
            results(tool, root + "/", pattern, path, int(margin), skipped)
        ):
            if count == MAX_RESULTS:
                print(f"Only the first {count} are shown; narrow the search.", file=sys.stderr)
                break
            os.write(1, line.replace("\n", "\\n").encode(errors="surrogateescape") + b"\n")
    except (re.error, RecursionError, OverflowError) as error:
        print(f"the pattern is not valid: {error}; escape special characters", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"{error.filename}: {error.strerror}", file=sys.stderr)
        return 2
    except (SearchError, BinaryFile) as error:
        print(error, file=sys.stderr)
        return 2
    for reason, paths in skipped.items():
        print(remark(reason, paths), file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
