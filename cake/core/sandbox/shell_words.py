"""A rough reading of a shell command, good for hints and for nothing that must be right."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MAX_READ_CHARS = 4000
_FILE_TEXT = re.compile(
    r"^((?>[^\n]*?\b(?:cat|tee)\b)[^\n]*?)<<-?\s*['\"]?(\w++)['\"]?([^\n]*+)\n.*?(?:^\t*\2$|\Z)",
    re.S | re.M,
)
_BEFORE_PROGRAM = re.compile(r"\w+=.*|if|then|else|elif|do|while|time|env|exec|command|[!{]", re.S)
_HOME = re.compile(r"(?:~|\$HOME|\$\{HOME\})(?=/|$)")


class SimpleCommand(NamedTuple):
    words: list[str]
    """The program and its arguments."""
    targets: list[str]
    """The files that its output is sent to."""
    cwd: Path | None
    """None after a `cd` that cannot be followed."""


def command_text(argv: Sequence[str]) -> str:
    if argv and argv[0].endswith("sh") and "-c" in argv[:-1]:
        return without_file_text(argv[-1])
    return shlex.join(argv) if sum(map(len, argv)) < MAX_READ_CHARS else ""


def without_file_text(script: str) -> str:
    """Its start, less the here-documents that `cat` or `tee` only write."""
    text = script[:MAX_READ_CHARS]
    return _FILE_TEXT.sub(r"\1\3", text) if "<<" in text else text


def shell_lexer(text: str) -> shlex.shlex:
    """Gives words and operators, and raises `ValueError` at an open quote."""
    lexer = shlex.shlex(text, posix=True, punctuation_chars="();<>|&\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    return lexer


def simple_commands(text: str, cwd: Path | None, home: Path) -> list[SimpleCommand]:
    lexer = shell_lexer(text.replace("\\\n", " "))
    found, current, redirected = [], SimpleCommand([], [], cwd), False
    with suppress(ValueError):  # An open quote; what came before it still counts.
        for word in lexer:
            if word.strip("();<>|&\n") or not word:
                if redirected:
                    current.targets.append(word)
                elif current.words or not _BEFORE_PROGRAM.fullmatch(word):
                    current.words.append(word)
                redirected = False
            elif not (redirected := ">" in word) and "<" not in word:
                found.append(current)
                if current.words[:1] in (["cd"], ["pushd"]):
                    cwd = named_path([*current.words, "~"][1], cwd, home)
                current = SimpleCommand([], [], cwd)
    return [each for each in (*found, current) if each.words or each.targets]


def named_path(word: str, cwd: Path | None, home: Path) -> Path | None:
    """Where `word` leads by its letters alone, if that can be told."""
    if start := _HOME.match(word):
        word = f"{home}{word[start.end() :]}"
    if not word or word[0] in "-~" or re.search(r"[$`\0\n]", word):
        return None
    if cwd is None and not os.path.isabs(word):
        return None
    return Path(os.path.normpath(os.path.join(cwd or "/", word)))
