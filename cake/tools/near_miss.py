"""Says where a failed edit probably aimed and what differs there, so that it needs no new Read."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher, get_close_matches
from itertools import groupby, islice

from cake.text import plural, spelled_out

# difflib is quadratic at worst, so all that it sees is bounded.
_MAX_LINES = 200
_MAX_CHARS = 400
_MAX_CANDIDATES = 20
_MAX_DIFFERENCES = 5
_QUOTES = dict.fromkeys('"`\u2018\u2019\u201c\u201d\u00ab\u00bb', "'")
_ALIKE = str.maketrans(_QUOTES | dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"))
_NAMES = {" ": "space", "\t": "tab", "\r": "carriage return"}


def near_miss(text: str, old: str) -> str:
    """`text` must be masked already, since it is quoted in pieces."""
    unnumbered = re.sub(r"(?m)^ *\d+\t", "", old)
    if unnumbered.strip() and unnumbered in text:
        return "It holds Read's line numbers; leave out each number and the tab after it"
    lines, wanted = text.split("\n"), old.strip("\n").split("\n")[:_MAX_LINES]
    if (place := _place(lines, wanted)) is None:
        return "Read the file again and copy the text exactly, without line numbers"
    actual = lines[place.start : place.stop]
    differences = list(islice(_differences(actual, wanted, place.start + 1), _MAX_DIFFERENCES))
    if not differences and old.strip("\n") in text:
        differences = ["old_text has a line break at its start or end that the file lacks there"]
    quoted = "\n".join(actual)[:2000]
    return "\n".join([*differences, f"From line {place.start + 1} the file has:", quoted])


def _folded(line: str) -> str:
    """Without the differences that are hard to see."""
    if not line.isascii():
        letters = unicodedata.normalize("NFKD", line)
        line = "".join(each for each in letters if unicodedata.category(each) not in ("Cf", "Mn"))
    return "".join(line.translate(_ALIKE).split()).lower()


def _place(lines: list[str], wanted: list[str]) -> range | None:
    numbered = [(at, folded) for at, line in enumerate(lines) if (folded := _folded(line))]
    probes = {folded: at for at, line in enumerate(wanted) if (folded := _folded(line))}
    if not probes:
        return None
    whole = "\n".join(folded for _, folded in numbered)
    probe = "\n".join(filter(None, map(_folded, wanted)))
    if (found := whole.find(probe)) >= 0:
        first = whole.count("\n", 0, found)
        return range(numbered[first][0], numbered[first + probe.count("\n")][0] + 1)
    # Each line that is there speaks for one start, and a long one says more than a brace.
    starts = Counter[int]()
    for at, folded in numbered:
        if folded in probes:
            starts[at - probes[folded]] += len(folded)
    if max(starts.values(), default=0) < min(len(probe) // 4, 12) or not starts:
        longest = max(probes, key=len)
        if (similar := _most_similar(longest, numbered)) is not None:
            starts = Counter([similar - probes[longest]])
    if not starts:
        return None
    start = starts.most_common(1)[0][0]
    return range(max(start, 0), max(start + len(wanted), 1))


def _most_similar(probe: str, numbered: list[tuple[int, str]]) -> int | None:
    pieces = {probe[at : at + 4] for at in range(0, min(len(probe), 80), 4)}
    shared = Counter(
        {line: sum(map(line.__contains__, pieces)) for _, line in numbered[:50_000]}
    ).most_common(_MAX_CANDIDATES)
    candidates = {line[:_MAX_CHARS]: line for line, _ in shared}
    best = get_close_matches(probe[:_MAX_CHARS], candidates, n=1, cutoff=0.7)
    return next((at for at, line in numbered if best and line == candidates[best[0]]), None)


def _differences(actual: list[str], wanted: list[str], first: int) -> Iterator[str]:
    ours, theirs = ([_folded(line) for line in side[: 2 * _MAX_LINES]] for side in (actual, wanted))
    for _, start, end, old_start, old_end in SequenceMatcher(None, ours, theirs).get_opcodes():
        pairs = list(zip(range(start, end), range(old_start, old_end), strict=False))
        for at, old_at in pairs:
            opens, closes = old_at == 0, old_at == len(wanted) - 1
            if changes := _in_line(actual[at], wanted[old_at], opens=opens, closes=closes):
                yield f"Line {first + at}, {'; '.join(changes[:3])}."
        if (at := start + len(pairs)) < end and old_end < len(wanted):
            yield f"old_text lacks line {first + at}: {_named(actual[at][:80], 'a blank line')}."
        if (old_at := old_start + len(pairs)) < old_end and end < len(actual):
            extra = _named(wanted[old_at][:80], "a blank line")
            yield f"Before line {first + end}, only old_text has {extra}."


def _in_line(line: str, wanted: str, *, opens: bool, closes: bool) -> list[str]:
    """The first line of an edit may begin within the file's line, and the last may end there."""
    head, tail = "" if opens else "^", "" if closes else r"\Z"
    if re.search(head + re.escape(wanted) + tail, line):
        return []
    skipped = max(line.find(wanted[:20]), 0) if opens and len(line) > _MAX_CHARS else 0
    ours, theirs = (
        re.findall(r"(?a)\w+|[ \t]+|.", each)[:_MAX_CHARS] for each in (line[skipped:], wanted)
    )
    changes = []
    for kind, start, end, old_start, old_end in SequenceMatcher(
        None, ours, theirs, autojunk=False
    ).get_opcodes():
        beyond = (opens and old_end == 0) or (closes and old_start == len(theirs))
        if kind == "equal" or beyond:
            continue
        column = skipped + len("".join(ours[:start])) + 1
        where = "at its end" if end == len(ours) and start else f"column {column}"
        has, lacks = "".join(ours[start:end]), "".join(theirs[old_start:old_end])
        changes.append(f"{where}: the file has {_named(has)} where old_text has {_named(lacks)}")
    return changes


def _named(text: str, empty: str = "nothing") -> str:
    if not text:
        return empty
    if set(text) <= _NAMES.keys():
        runs = [plural(len(list(run)), _NAMES[letter]) for letter, run in groupby(text)]
        return " and ".join(runs[:4])
    odd = dict.fromkeys(letter for letter in text[:80] if not letter.isascii())
    names = [f"U+{ord(each):04X} {unicodedata.name(each, '')}".strip() for each in odd]
    return f"`{spelled_out(text[:80])}`" + (f" ({', '.join(names[:3])})" if names else "")
