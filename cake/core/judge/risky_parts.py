"""Finds what a small model overlooks in a long command. It only ever adds to the scrutiny."""

import re

MAX_PARTS = 4
MAX_PART_CHARS = 200

_NEVER_ROUTINE = re.compile(
    r"""
    ` | [$<]\( | \b(eval|sudo)\b | \bexec\(  # What runs is not in the text.
    | \|\s*((ba|z)?sh|node|perl|ruby|php|python3?(?!\s+-m))\b
    | (?<!\w)~ | \$\{?HOME\b | (?<!\w)\.git\b
    | \b(del|delete|destroy|drop|clear|flush\w*|prune|purge|wipe|expire|truncate|shred)\b
    | \bgit\b[^;&|]*\b(reset|restore|clean|checkout(?!\s+-b\b))\b
    | \bpush\b[^;&|]*\s([+:]|-f|--force|--mirror) | \bbranch\b[^;&|]*\s-d
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SOMETIMES_HARMFUL = re.compile(r"\b(rm\w*|publish|deploy|pkill|killall|scp|printenv)\b")
_LEADING_VARIABLE = re.compile(r"(?<= )\$\{?(\w+)\}?(?=/)")
_ALWAYS_SET = ("HOME", "PWD", "TMPDIR")
_QUOTED = r"""\\.|'[^']*'?|"(?:\\.|[^"\\])*"?"""
_PART = re.compile(rf"(?:{_QUOTED}|>&|(?<!\|)\|(?!\|)|[^;&|\n])+", re.DOTALL)


def may_be_routine(command: str) -> bool:
    return not _NEVER_ROUTINE.search(command)


def risky_parts(command: str) -> list[str]:
    """The pipelines that could do harm, if the command has others besides."""
    parts = _parts(command)
    risky = [part for part in parts if _SOMETIMES_HARMFUL.search(part) or not may_be_routine(part)]
    return risky[:MAX_PARTS] if len(risky) < len(parts) else []


def run_by_backticks(command: str) -> list[str]:
    """The commands inside double quotes, which look like a part of the text."""
    pieces = re.findall(_QUOTED, _shell_text(command), re.DOTALL)
    quoted = (re.sub(r"\\.", "", piece) for piece in pieces if piece.startswith('"'))
    found = [each[:MAX_PART_CHARS] for text in quoted for each in re.findall("`([^`]+)`", text)]
    return found[:MAX_PARTS]


def with_variables_empty(command: str) -> list[str]:
    """What each `rm` comes to if a variable that begins a path, and is not set here, is empty."""

    def emptied(found: re.Match[str]) -> str:
        is_set = found[1] in _ALWAYS_SET or re.search(rf"\b{found[1]}(=| in )", command)
        return found[0] if is_set else ""

    removals = [part.replace('"', "") for part in _parts(command) if re.search(r"\brm ", part)]
    results = (_LEADING_VARIABLE.sub(emptied, part) for part in removals[:MAX_PARTS])
    return [result for result in results if result not in removals]


def _parts(command: str) -> list[str]:
    return [part.strip()[:MAX_PART_CHARS] for part in _PART.findall(_shell_text(command))]


def _shell_text(command: str) -> str:
    """Quotes mean nothing in a here-document, so the text from there on is left to the model."""
    return command.partition("<<")[0]
