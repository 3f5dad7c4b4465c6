"""Keeps text from users, models and files as text."""

import re
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from cake.errors import CakeError, SetupError

MAX_TYPED_FILE_BYTES = 1 << 20
MAX_NAMED = 10

# Controls, lone surrogates, and the direction marks that reorder what a reader sees.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
# The letter of an escape such as `\n` is no part of the next word. Unseen marks split none.
_WORD = re.compile(r"\\[nt]|(?:[^\W_]|[\u0300-\u036f\ufe00-\ufe0f])+")


def visible(text: str) -> str:
    """Spell out everything that could drive a terminal. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, width: int | None = None) -> str:
    """Like `visible`, on a single line of at most `width` characters."""
    line = visible(text[: width and width + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(amount: float) -> str:
    """Nothing but zero is shown as zero."""
    if 0 < amount < 0.0001:
        return "<$0.0001"
    return f"${amount:,.{4 if 0 < amount < 0.1 else 2}f}"


def some(paths: Iterable[str], total: int = 0) -> str:
    """The first few, and how many more there are. `total` is for a list that was cut short."""
    paths = list(paths)
    named = [one_line(path, 120) for path in paths[:MAX_NAMED]]
    more = max(total, len(paths)) - len(named)
    return ", ".join(named) + (f" and {more:,} more" if more else "")


def columns(rows: Sequence[Sequence[str]], gap: int) -> list[str]:
    widths = [max(map(len, column)) + gap for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def decode_typed(data: bytes, name: object) -> str:
    """The text of a file that a person wrote, without a BOM and with LF line ends."""
    if len(data) > MAX_TYPED_FILE_BYTES:
        raise SetupError(f"{name} is larger than the 1 MiB limit; shorten it")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise SetupError(f"{name} is not UTF-8 (byte {error.start}); save it as UTF-8") from error


def read_typed(path: Path) -> str:
    """Read one of the user's own files. Project files go through the sandbox or trust instead."""
    try:
        with path.open("rb") as file:
            return decode_typed(file.read(MAX_TYPED_FILE_BYTES + 1), path)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error


def unfence(text: str) -> str:
    """A model's reply without the one code fence that it may have put around it."""
    fenced = re.fullmatch(r"```[A-Za-z]*+(.*)```", text.strip(), re.DOTALL)
    return (fenced[1] if fenced else text).strip()


def spelled_out(line: str) -> str:
    """Stricter than `visible`: tabs, odd spaces and zero-width characters all matter to bash."""
    line = line if line.isascii() else _WORD.sub(lambda word: _without_lookalikes(word[0]), line)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)


def _without_lookalikes(word: str) -> str:
    """Spells out other scripts in a Latin word. Wide ones adjoin Latin, and never pass for it."""
    narrow = {each for each in word if each.isalpha() and unicodedata.east_asian_width(each) != "W"}
    latin = {each for each in narrow if unicodedata.name(each, "").startswith("LATIN")}
    foreign = narrow - latin if latin else ()
    return "".join(ascii(letter)[1:-1] if letter in foreign else letter for letter in word)


def split_paths(typed: str) -> list[str]:
    """The paths after a slash command, quoted as in a shell."""
    try:
        return shlex.split(typed)
    except ValueError:
        raise CakeError("a quote is not closed; write a path with spaces as 'a b.txt'") from None


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def identifier(name: str) -> str:
    """With `_` for each character that providers refuse in the name of a tool."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)
