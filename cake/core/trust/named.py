"""Finds the paths that a shell command line may name. It errs towards too many."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cake.config.project import Project
from cake.core.sandbox.shell_words import shell_lexer
from cake.core.trust.files import MAX_ENTRIES, TrustedFiles
from cake.core.trust.programs import Hook, McpServer
from cake.errors import SetupError

MAX_COMMAND_TEXT = 64_000
_SEPARATORS = frozenset(";|&(\n")
_PIECE = re.compile(r"""[^\s'"`;|&()<>=,:]+""")
# What follows an expansion that only the shell can make, as in "$(git rev-parse ...)/check.sh".
_AFTER_EXPANSION = re.compile(r"""(?:[)`}]|\$\w+)["']*/+([^\s'"`;|&()<>]+)""")
_REDIRECTIONS = (">", ">>", "&>", "&>>", ">|", ">&")
_WRITERS = ("tee", "touch", "rm")
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "exec", "time")
_QUOTED = re.compile(r"""(sh\s+-\w*c\s+|eval\s+)?('[^']*'|"[^"]*")""")
_MAX_FOLDERS = 16


class Named(NamedTuple):
    inputs: set[Path]
    outputs: set[Path]
    """Only written, as by `>` or `tee`, so their contents change with every run."""


def named_paths(command: str, cwd: Path, project: Project) -> Named:
    inputs, outputs, programs, folders = set[str](), set[str](), set[str](), [cwd]
    for role, word in _words(command):
        if role == "output":
            outputs.add(word)
        elif role == "program":
            programs.add(word)
        elif role == "folder" and len(folders) < _MAX_FOLDERS:
            reached = [base / _expand(word, cwd) for base in (*folders, project.root)]
            more = [reached[0], project.root, *filter(os.path.isdir, reached)]
            folders = list(dict.fromkeys(folders + more))
        elif role != "text":
            inputs.update(each for each in (word, *_PIECE.findall(word)) if not each.isdigit())
    tails = set(_AFTER_EXPANSION.findall(command))
    tails -= {tail for tail in tails for word in outputs if word.endswith(f"/{tail}")}
    unquoted = _without_patterns(command)

    def places(words: set[str], bases: list[Path]) -> set[Path]:
        # Quoted, a `$` or `~` is part of the name.
        spellings = words | {_expand(word, cwd) for word in words}
        paths = {base / word for word in spellings for base in bases}
        globs = {
            base / _expand(word, cwd)
            for word in words
            if _is_glob(word, unquoted)
            for base in bases
        }
        return paths | {match for pattern in globs for match in _matches(pattern, project)}

    read = places(inputs, folders) | places(tails, [*folders, project.root])
    read |= _links_on_path(programs, project)
    logs = {path for path in read if path.suffix == ".log" and not os.access(path, os.X_OK)}
    return Named(read - logs, places(outputs, folders) | logs)


def _links_on_path(programs: set[str], project: Project) -> set[Path]:
    """A bare name is looked up on PATH, where it may be a link into the workspace."""
    folders = (each for each in os.get_exec_path() if os.path.isabs(each))
    outside = [each for each in folders if not f"{each}/".startswith(f"{project.root}/")]
    found = (f"{folder}/{name}" for folder in outside for name in programs)
    return set(map(Path, filter(os.path.islink, found)))


def _words(command: str) -> Iterator[tuple[str, str]]:
    """Each word with its role: input, output, folder, program or text."""
    lexer = shell_lexer(command)
    try:
        tokens = list(lexer)
    except ValueError:
        yield from (("input", piece) for piece in _PIECE.findall(command))
        return
    last_pipe = max((at for at, token in enumerate(tokens) if token == "|"), default=-1)
    before: list[str] = []
    previous, depth = "", 0
    for at, token in enumerate(tokens):
        if token != command and "cd " in token:
            yield from (word for word in _words(token) if word[0] == "folder")
        if set(token) <= set(lexer.punctuation_chars):
            depth += token.count("(") - token.count(")")
            # A bracket that nothing opened ends a pattern of `case`.
            if depth < 0 or (token not in _REDIRECTIONS and not _SEPARATORS.isdisjoint(token)):
                before, depth = [], max(depth, 0)
            elif ")" in token:
                before = [token]
        elif "`" in token or "$(" in token:
            before = [token] if token.count("`") % 2 else [*before, token]
            yield "input", token
        elif previous in _REDIRECTIONS:
            yield "output", token
        elif previous.endswith("<"):
            yield "input", token
        elif not before and re.match(r"\w+=", token):
            name, _, value = token.partition("=")
            yield "input", token
            if re.search(rf'\$\{{?{name}[}}"]*/', command):
                yield "folder", value
        elif before or token not in _KEYWORDS:
            captured = at < last_pipe or depth > 0 or "`" in command
            yield _role(token, before, captured), token
            before.append(token)
        previous = token


def _role(word: str, before: list[str], captured: bool) -> str:
    """`before` is the rest of its command, whose output another one may read if `captured`."""
    if not before:
        return "program" if re.fullmatch(r"[\w.+-]+", word) else "input"
    program = before[0]
    if program in _WRITERS:
        return "output"
    if program in ("cd", "pushd"):
        return "folder"
    is_text = (
        program == "case"
        or (program in ("[", "[[", "test") and before[-1] in ("=", "==", "!="))
        or (program in ("echo", "printf") and not captured)
        or (program == "grep" and word[0] != "-" and _takes_pattern(before[1:]))
    )
    return "text" if is_text else "input"


def _takes_pattern(options: list[str]) -> bool:
    """With -f, grep's first word is a file of patterns."""
    return options[-1:] == ["-e"] or all(each[0] == "-" and "f" not in each for each in options)


def _expand(word: str, cwd: Path) -> str:
    word = re.sub(r"\$(PWD\b|\{PWD\})", lambda _: str(cwd), word)
    return os.path.expanduser(os.path.expandvars(word))


def _without_patterns(command: str) -> str:
    """A quoted pattern or one of a `case` is matched against text, and names no file."""
    kept = _QUOTED.sub(lambda m: m[0] if m[1] or re.match(r'".*(\$\(|`)', m[2]) else "", command)
    return re.sub(r"(?<![^\s;|])[^\s;|()]++\s*[|)]", "", kept) if "esac" in command else kept


def _is_glob(word: str, unquoted: str) -> bool:
    return any(part in unquoted for part in word.split("/") if not set(part).isdisjoint("*?["))


def _matches(pattern: Path, project: Project) -> Iterator[Path]:
    if (pattern := Path(os.path.normpath(pattern))).is_relative_to(project.root):
        found = glob.iglob(str(pattern.relative_to(project.root)), root_dir=project.root)
        yield from (project.root / name for name in islice(found, MAX_ENTRIES))


def add_command_files(files: TrustedFiles, command: str, cwd: Path) -> None:
    """Covers the workspace files that a command line names."""
    inputs, outputs = named_paths(command, cwd, files.project)
    for path in inputs:
        files.add_file(path)
    # A log that became a link would let the model's text be appended to ~/.bashrc.
    for path in outputs:
        files.add_links(path)


def add_program_files(files: TrustedFiles, programs: Sequence[Hook | McpServer]) -> None:
    if sum(len(program.command_line) for program in programs) > MAX_COMMAND_TEXT:
        raise SetupError(
            f"the commands of hooks and MCP servers pass {MAX_COMMAND_TEXT:,} characters in "
            "all; move long ones into scripts, or use --ignore-project"
        )
    for program in programs:
        add_command_files(files, program.command_line, program.cwd)
