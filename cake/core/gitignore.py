"""Matches paths against gitignore rules as git does, without git.

The search tools send this source into the sandbox, so it uses only the standard library. A model
may have written the rules, so no pattern can take exponential time.
"""

from __future__ import annotations

import os
import re
from itertools import groupby

NAMED_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_PART = re.compile(r"(?P<folders>(?<![^/])\*\*+(?:\\?/|\Z))|\*+|\[[!^]?|\\.|.", re.DOTALL)
_MEMBER = re.compile(
    r"\[:(?P<name>[^\]]{0,20}):\]|(?P<low>\\.|[^\\])(?:-(?P<high>\\.|[^\]\\]))?", re.DOTALL
)
_NOTHING = "(?!)"


class IgnoreRules:
    """One ignore file, which rules on the paths below `folder` and ranks above `outer`.

    `folder` ends with a slash, or is empty if the paths are relative to it.
    """

    def __init__(self, data: bytes, folder: str = "", outer: IgnoreRules | None = None) -> None:
        self._start, self._outer = len(folder), outer
        self._patterns: list[tuple[re.Pattern[str], bool, bool, bool]] = []
        # The last rule that matches decides. Among neighbours of one sign the order is free, so
        # those of a kind share a regex, which is many times faster.
        for negated, rules in groupby(reversed(_rules(data)), lambda rule: rule.startswith("!")):
            kinds: dict[tuple[bool, bool], list[str]] = {}
            for rule in rules:
                glob = rule.removeprefix("!").removesuffix("/")
                regex = glob_to_regex(glob.removeprefix("/"))
                kinds.setdefault(("/" in glob, rule.endswith("/")), []).append(regex)
            for (anchored, folders_only), regexes in kinds.items():
                pattern = re.compile("|".join(regexes))
                self._patterns.append((pattern, anchored, folders_only, negated))

    def matches(self, path: str, is_folder: bool) -> bool:
        """Whether the rules exclude `path` itself.

        All that lies in an excluded folder is ignored too, so ask about those above it first.
        """
        rules: IgnoreRules | None = self
        while rules:
            relative = path[rules._start :]
            if not relative.isascii():
                relative = os.fsencode(relative).decode("latin-1")
            name = relative.rpartition("/")[2]
            for pattern, anchored, folders_only, negated in rules._patterns:
                applies = is_folder or not folders_only
                if applies and pattern.fullmatch(relative if anchored else name):
                    return not negated
            rules = rules._outer
        return False


def _rules(data: bytes) -> list[str]:
    rules = []
    # Git compares bytes, and Latin-1 makes one character of each.
    for line in data.removeprefix(b"\xef\xbb\xbf").decode("latin-1").split("\n"):
        line = line.removesuffix("\r").partition("\0")[0]
        bare = line.rstrip(" ")
        escapes_a_space = (len(bare) - len(bare.rstrip("\\"))) % 2
        if bare and not bare.startswith("#"):
            rules.append(line[: len(bare) + escapes_a_space])
    return rules


def glob_to_regex(glob: str) -> str:
    """A regex for whole paths. As in git, a malformed glob matches nothing."""
    # Cut at each `**/` into stretches, those at each `/` into names, and those at each `*`.
    stretches = [[[""]]]
    at = 0
    while found := _PART.match(glob, at):
        part, at, names = found[0], found.end(), stretches[-1]
        if found["folders"]:
            if part.endswith("\\/"):  # This form stands for at least one folder.
                names[-1].append("")
                names.append([""])
            stretches.append([[""]] if part.endswith("/") else [["", ""]])
        elif part in ("/", "\\/"):
            names.append([""])
        elif part[0] == "*":
            names[-1].append("")
        elif part[0] == "[":
            members, at = _class_members(glob, at)
            if not members:
                return _NOTHING
            negation = "^" if len(part) > 1 else ""
            names[-1][-1] += f"(?!/)[{negation}{members}]"
        elif part == "\\":
            return _NOTHING
        else:
            names[-1][-1] += "[^/]" if part == "?" else re.escape(part[-1])
    regexes = ["/".join(_join(name, "[^/]*") for name in names) for names in stretches]
    return _join(regexes, "(?:[^/]*/)*")


def _join(pieces: list[str], gap: str) -> str:
    """`pieces` with a wildcard between each two.

    The earliest place for a middle piece is always the best, so an atomic group tries no other.
    """
    if len(pieces) == 1:
        return pieces[0]
    first, *middle, last = pieces
    return first + "".join(f"(?>{gap}?{piece})" for piece in middle) + gap + last


def _class_members(glob: str, at: int) -> tuple[str, int]:
    """The inside of the class that starts at `at`, or "" if it is malformed, and its end."""
    members = ""
    while found := _MEMBER.match(glob, at):
        if found["low"]:
            low = found["low"][-1]
            high = max(low, (found["high"] or low)[-1])
            members += f"{re.escape(low)}-{re.escape(high)}"
        elif found["name"] in NAMED_CLASSES:
            members += NAMED_CLASSES[found["name"]]
        else:
            break
        at = found.end()
        if glob.startswith("]", at):
            return members, at + 1
    return "", at
