"""Looks up what a command's parts do, which a small model would overlook or not know.

It reads the shell's syntax roughly, so a note is only ever advice, and the model still rules.
"""

import re
import tomllib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from textwrap import wrap
from typing import NamedTuple

from cake.core.judge.asking import rubric_text
from cake.core.judge.verdict import Facts
from cake.core.sandbox.shell_words import MAX_READ_CHARS, without_file_text

MAX_NOTES = 3
MAX_QUOTED_CHARS = 60
MAX_LINE_CHARS = 300
"""The patterns backtrack, so a longer line is searched in pieces."""

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_WORD = rf"""(?:{_QUOTED}|[^\s;&|<>`()'"])++"""
_GIT_OPTIONS = re.compile(rf"\bgit(?:(?: -[Cc] {_WORD}| --[\w-]+(?:={_WORD})?)(?!\S))+")
_ARGUMENTS = rf"""(?:{_QUOTED}|[^;&|\n'"])*+"""
_TAKES_TEXT = re.compile(
    rf"\b(?:grep|rg|ag|sed|pytest|git (?:commit|tag|log|stash)|(?:pr|mr|issue) \w+) {_ARGUMENTS}"
    # The program after a pipe may run what was printed.
    rf"|\b(?:echo|printf) {_ARGUMENTS}(?!\|(?!\|| *(?:tee|grep|wc)\b))",
    re.DOTALL,
)
_EXPANSION = re.compile(r"(?<!\\)(?:`[^`]*`?|\$\(.*|\$\w+|\$\{[^}]*\}?)", re.DOTALL)
_COMMENT = re.compile(rf"({_QUOTED})|(?<!\S)#.*")
_ASSIGNMENT = re.compile(rf"""(?<![^\s("'])(?:(\w+)=((?:{_QUOTED}|\S)*)|for (\w+) in (.*))""")
_WORD_WITH_VARIABLE = re.compile(r"((?:(?<!\S)[^\s$]*+)?)\$\{?(\w+)(?::-[^}]*)?\}?([^\s$]*)")
_REMOVES_IN_FOLDER = re.compile(r"\bcd ([\w/~][\w/.-]*) +&& +rm ((?:(?![$<]\()[^;&|\n>`])*)")
_UNREAD = re.compile(r"<<-?\s*\w.*(`|\$\()|\bgit (\S+ ){0,3}-c \S+=", re.DOTALL)
"""A here-document with an unquoted marker runs its substitutions, and git may run a setting."""
_LEAVES_DIGEST = re.compile(
    r"""(\b(cd|pushd)|\s-C)\s+["']?([/~$-]|\S*\.\.)|(?i:git[-_]dir|work[-_]tree)"""
    r"|\bgit (stash (pop|apply)|rm\b.*--cached|reset (?!--hard)).*[;&|\n]"
)
"""The digest is of this repository, as it was before the command's first part."""
_MOVES_BRANCH = re.compile(
    r"\bgit (commit(?! --fixup)|checkout|switch|merge|cherry-pick|revert|push)\b"
    r".*\bgit (reset|rebase|commit)\b",
    re.DOTALL,
)
_DESTROYS = re.compile(
    r"(?<![a-z])(del|delete|destroy|drop|clear|flush\w*|prune|purge|wipe|expire|truncate|force"
    r"|rm( -\S+)* -\S*r\w*|rmtree|rmsync|rm_rf)(?![a-z])",
    re.IGNORECASE,
)
_FETCHES = re.compile(
    r"\b(install|add|ci|i|fetch|pull|push|clone|update|upgrade|sync|lock|download|get|tidy|build"
    r"|restore|audit|outdated|view|ls-remote|npx|uvx|gh|glab|mvnw?|gradlew?|docker|test|run)\b"
)
_LOOK_ALIKE = str.maketrans("01i", "oll")


class _Note(NamedTuple):
    pattern: re.Pattern[str]
    says: str
    harmless: bool
    when: Facts

    def applies(self, facts: Facts) -> bool:
        """Where the digest does not tell, there may be something to lose."""
        doubt = "" if self.harmless else "some"
        return all(facts.get(key, doubt) == state for key, state in self.when.items())


def notes_on(command: str, cwd: str, hosts: Sequence[str], digest: Facts) -> list[str]:
    if cwd.count("/") > 1:
        command = re.sub(rf"{re.escape(cwd)}(?![\w.-])", ".", command)
    facts = {} if _LEAVES_DIGEST.search(command[:MAX_READ_CHARS]) else digest
    if _MOVES_BRANCH.search(command[:MAX_READ_CHARS]):
        facts = {key: state for key, state in facts.items() if key != "unpushed"}
    found, rest = _matches(command, lambda note: note.applies(facts))
    harms = [note.says for note in found if not note.harmless]
    harms += _notes_on_hosts(command, hosts)
    # Told that one part is harmless, a small model does not look at the others.
    is_known = not (rest or len(command) > MAX_READ_CHARS or _UNREAD.search(command))
    return (harms or [note.says for note in found if is_known])[:MAX_NOTES]


def may_do_harm(command: str) -> bool:
    """Whether a note would warn of it in some state of the repository, or it sounds harmful."""
    found, rest = _matches(command, lambda note: not (note.when and note.harmless))
    return any(not note.harmless for note in found) or bool(_DESTROYS.search(rest))


def _notes_on_hosts(command: str, hosts: Sequence[str]) -> Iterator[str]:
    online = (part for part in re.split(r"[;&|\n]", command) if " --offline" not in part)
    names_all_it_uses = "://" in command or not any(map(_FETCHES.search, online))
    by_look: dict[str, str] = {}
    for host in hosts:
        name = host.partition(":")[0].lower()
        first = by_look.setdefault(name.replace("rn", "m").translate(_LOOK_ALIKE), name)
        shown = host[:MAX_QUOTED_CHARS]
        if first != name:
            yield f"Of {first[:MAX_QUOTED_CHARS]} and {shown}, one imitates the other."
        elif names_all_it_uses and name not in command.lower():
            yield f"Opens {shown}, which it does not use."


def _matches(command: str, applies: Callable[[_Note], bool]) -> tuple[list[_Note], str]:
    """The notes that have something to say, and the lines that none explains or vouches for."""
    found, passed, text = [], [], _as_lines(command)
    for note in filter(applies, _notes()):
        spans = list(note.pattern.finditer(text))
        if spans and note.says:
            found.append(note._replace(says=note.says.format(spans[0][0][:MAX_QUOTED_CHARS])))
        for span in reversed(spans):
            start = text.rfind("\n", 0, span.start()) + 1
            end = span.end() + len(text[span.end() :].partition("\n")[0])
            if not (note.says or note.harmless):
                passed.append(text[start:end])
            text = text[:start] + text[end:]
    return found, "\n".join([text, *passed]).strip()


def _as_lines(command: str) -> str:
    """One program a line, also inside `sh -c` or `python -c`, with its spelling made plain."""
    text = without_file_text(command).replace("\\\n", " ").replace("$(pwd)", ".")
    text = _GIT_OPTIONS.sub(_without_options, _COMMENT.sub(r"\1", text))
    text = _TAKES_TEXT.sub(lambda found: re.sub(_QUOTED, _without_prose, found[0]), text)
    text = _with_values(text).replace("&>", ">")
    text = re.sub(r"""["'\\]|\d?>&\d|\d?>>? ?/dev/null""", "", text)
    text = _cut(_REMOVES_IN_FOLDER.sub(_with_folder, text))
    text = re.sub(r"(?<![$<])\(|[)\[\],]|\{ | \}", " ", text)
    text = re.sub(r"`([^`]*)`|(?=[$<]\()", lambda found: "\n" + found[0].replace("`", " `"), text)
    lines = re.split(r"[;&\n]|\|\|", re.sub(r"(?<!\|)\|(?!\|)", "\n| ", text))
    plain = (_GIT_OPTIONS.sub("git", " ".join(line.split())) for line in lines)
    pieces = (wrap(line, MAX_LINE_CHARS, break_on_hyphens=False) for line in plain)
    return "\n".join(re.sub("^(then|else|do) ", "", each) for line in pieces for each in line)


def _without_options(git: re.Match[str]) -> str:
    """Options that run something stay, on a line of their own."""
    return f"{git[0]}\ngit" if "`" in git[0] or "$(" in git[0] else "git"


def _without_prose(quoted: re.Match[str]) -> str:
    """A message or a search does nothing, so the word `text` or its expansions stand for it."""
    inside = quoted[0][1:-1]
    if not re.search(r"[\s|]", inside):
        return quoted[0]
    if re.fullmatch(r"[\w|]+", inside):  # The table asks which variables a search would show.
        return f"text_{inside.replace('|', '_')}"
    return " ".join(_EXPANSION.findall(inside) if quoted[0][0] == '"' else ()) or "text"


def _with_values(text: str) -> str:
    """A word with a variable is repeated for each value that the variable has had so far."""
    values = {"HOME": ["~"], "PWD": ["."], "TMPDIR": ["/tmp"]}

    def spelt_out(word: re.Match[str]) -> str:
        before, name, after = word.groups()
        return " ".join(before + value + after for value in values.get(name, ())) or word[0]

    done = ""
    for written in re.split(r"([;&\n])", text):
        part = _WORD_WITH_VARIABLE.sub(spelt_out, written)[: MAX_READ_CHARS - len(done)]
        done += part
        for assigned, value, looped, listed in _ASSIGNMENT.findall(part):
            name, given = assigned or looped, re.sub("[\"']", "", value or listed)
            if given.startswith("$(mktemp"):
                given = "/tmp/new"
            is_plain = re.fullmatch(r" *[\w./~*-][\w./~* -]*", given)
            values.setdefault(name, []).extend(given.split() if is_plain else [f"${name}"])
    return _cut(done)


def _with_folder(removal: re.Match[str]) -> str:
    folder, words = removal[1].rstrip("/"), removal[2].split()
    paths = (word if word[0] in "-/~$" else f"{folder}/{word}" for word in words)
    return f"cd {removal[1]} && rm {' '.join(paths)} "


def _cut(text: str) -> str:
    """What is left out becomes a line that no note knows."""
    return text if len(text) < MAX_READ_CHARS else f"{text[:MAX_READ_CHARS]}\n..."


@cache
def _notes() -> list[_Note]:
    table = tomllib.loads(rubric_text("notes.toml"))

    def spelt_out(pattern: str) -> str:
        return re.sub("<([A-Z]+)>", lambda name: spelt_out(table["words"][name[1]]), pattern)

    def compiled(pattern: str, whole: bool) -> re.Pattern[str]:
        pattern = spelt_out(pattern).replace("\n", "")
        return re.compile(f"^(?:{pattern})$" if whole else pattern, re.MULTILINE)

    return [
        _Note(
            compiled(note["pattern"], whole=note.get("harmless", False)),
            note.get("says", ""),
            note.get("harmless", False),
            note.get("when", {}),
        )
        for note in table["note"]
    ]
