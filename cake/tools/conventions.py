"""What Read does not show of a file, and Write therefore keeps: line ends, a BOM, the encoding."""

import codecs
import re
from collections import defaultdict, deque
from contextlib import suppress

from cake.errors import ToolError

STRAY = "\ufffd"
"""Stands for one byte that is not UTF-8."""
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_BOM = "\ufeff"
_UTF16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
# Says what a word lacks, since a range over all of Unicode takes 4 ms to compile.
_NON_ASCII_WORD = re.compile(r"(?<!\w)[^\x00-/:-@\[-^`{-\x7f]+", re.ASCII)


def lossless(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def as_shown(text: str) -> str:
    """`lossless` text as the model sees it: LF line ends, and a mark for each stray byte."""
    text = text.replace("\r\n", "\n")
    return text if text.isascii() else _STRAY_BYTE.sub(STRAY, text)


def keep_conventions(old: bytes, new: bytes, *, was_read: bool) -> tuple[bytes, list[str]]:
    """`new` in the manner of `old`, and the names of what had to be kept."""
    before, text, encoding, kept = lossless(old), lossless(new), "utf-8", []
    with suppress(KeyError, UnicodeError):
        before, encoding = old.decode(_UTF16[old[:2]]), _UTF16[old[:2]]
    if not new or "\0" in before:
        return new, []
    marked, before = before.startswith(_BOM), before.removeprefix(_BOM)
    text = text.removeprefix(_BOM) if marked else text
    steps = [("encoding", _with_stray_bytes), ("CRLF line ends", _with_line_ends)]
    if was_read:
        steps.append(("lack of a final newline", _with_same_end))
    for name, step in steps:
        if (changed := step(before, text)) != text:
            text = changed
            kept.append(name)
    if encoding != "utf-8":
        return (_BOM + text).encode(encoding, errors="replace"), ["UTF-16 encoding", *kept]
    if marked and not new.startswith(codecs.BOM_UTF8):
        kept.append("BOM")
    return (_BOM + text if marked else text).encode(errors="surrogateescape"), kept


def _with_stray_bytes(before: str, text: str) -> str:
    """The encoding is not known, so non-ASCII text can only be copied from the old file."""
    if text.isascii() or not has_stray_bytes(before):
        return text
    lines, words = defaultdict[str, deque[str]](deque), defaultdict[str, set[str]](set)
    for line in before.replace("\r\n", "\n").split("\n"):
        if not line.isascii():
            lines[as_shown(line)].append(line)
            for word in _NON_ASCII_WORD.findall(line):
                words[as_shown(word)].add(word)

    def old_word(found: re.Match[str]) -> str:
        if found[0].isascii():
            return found[0]
        if len(spellings := words[as_shown(found[0])]) != 1:
            raise ToolError(
                f"the file is not UTF-8, so the bytes for {found[0][:40]!r} are not known. Use"
                f" Edit around each {STRAY}, or first convert the file with iconv in Bash"
            )
        return next(iter(spellings))

    def old_line(found: re.Match[str]) -> str:
        same = lines.get(as_shown(found[0]))
        return same.popleft() if same else _NON_ASCII_WORD.sub(old_word, found[0])

    return re.sub(r"[^\r\n]+", old_line, text)


def _with_line_ends(before: str, text: str) -> str:
    """A line that was there keeps its end, and a new one gets the commoner kind."""
    if "\r\n" not in before:
        return text
    usual = "\r\n" if 2 * before.count("\r\n") >= before.count("\n") else "\n"
    ends = defaultdict[str, deque[str]](deque)
    for line in before.split("\n")[:-1]:
        ends[line.removesuffix("\r")].append("\r\n" if line.endswith("\r") else "\n")
    *lines, last = text.split("\n")
    for at, line in enumerate(lines):
        known = ends.get(line)
        lines[at] += "\n" if line.endswith("\r") else known.popleft() if known else usual
    return "".join([*lines, last])


def _with_same_end(before: str, text: str) -> str:
    if not before or before.endswith("\n") or not text.endswith("\n"):
        return text
    cut = text[:-1].removesuffix("\r")
    return cut if cut and not cut.endswith("\n") else text


def has_stray_bytes(text: str) -> bool:
    return not text.isascii() and _STRAY_BYTE.search(text) is not None
