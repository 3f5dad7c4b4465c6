"""Finds an extension's files: the user's own on disk, the project's among the covered bytes."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cake.config.options import Options
from cake.config.paths import config_dir
from cake.core.trust.files import TrustedFiles
from cake.errors import SetupError
from cake.text import decode_typed, read_typed

MAX_COMMAND_LENGTH = 16_000


class Source(NamedTuple):
    path: Path
    from_project: bool
    document: Any


def json_sources(covered: TrustedFiles, name: str, *local_names: str) -> Iterator[Source]:
    if os.path.lexists(path := config_dir() / name):
        yield Source(path, False, _parse(read_typed(path), path))
    for each in (name, *local_names):
        if entry := covered.cake_files.get(each):
            path = covered.project.cake_dir / each
            yield Source(path, True, _parse(decode_typed(entry.data, path), path))


def candidates(folder: Path) -> list[Path]:
    """The files in a folder that could be programs, in name order."""
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SetupError(f"cannot list {folder}: {error.strerror}") from error
    paths = (folder / name for name in names if may_be_program(name))
    return [path for path in paths if os.path.isfile(path)]


def may_be_program(name: str) -> bool:
    return not name.startswith(".") and not name.lower().endswith((".md", ".txt", "~"))


def toolbox_folders(cwd: Path, options: Options) -> list[Path]:
    listed = os.environ.get("CAKE_TOOLBOX")
    named = [config_dir() / "tools"] if listed is None else filter(None, listed.split(os.pathsep))
    return [cwd / os.path.expanduser(folder) for folder in (*named, *options.toolbox)]


def _parse(text: str, path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # JSON keeps the last of two equal keys, which would drop a guard without a word.
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise SetupError(f"{path} has the key {key!r} twice in one object; join the two")
            found[key] = value
        return found

    try:
        document = json.loads(text, object_pairs_hook=unique)
        # No command line or variable can carry a NUL or half a character.
        encoded = json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
        if b"\\u0000" in encoded.replace(b"\\\\", b""):
            raise ValueError("it holds a NUL character")
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    return document
