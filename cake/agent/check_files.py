"""Which of a task's changes could make a check pass without the work being done."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import pairwise
from os.path import basename, normpath

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.store.dependencies import is_by_product
from cake.core.entries import Change, Entry, is_file
from cake.text import MAX_TYPED_FILE_BYTES

_TEST_FILE = re.compile(
    r"(?:^|/)(?:test[_-][^/]*|tests?\.\w+)$|(?:[._-](?:tests?|spec)|[a-z]Tests?)\.\w+$"
)
_TEST = re.compile(
    r"(?:^|/)(?:tests?|specs?|__tests__|__snapshots__|__mocks__|testdata|e2e)/"
    rf"|(?:^|/)conftest\.\w+$|{_TEST_FILE.pattern}"
)
_TEST_SETTINGS = re.compile(
    r"(?:^|/)(?:\.?pytest\.(?:ini|toml)|\.rspec|\.mocharc\.\w+|phpunit\.xml[.\w]*"
    r"|(?:jest|vitest|playwright|cypress)\.config\.\w+)$"
)
_LOADED_BY_NAME = re.compile(r"\.(?:py|rb|[cm]?[jt]sx?)$")
_RUST_TESTS = re.compile(r"#\[cfg\(test\)\]\s*mod \w+ *\{.*?(?=^\})", re.DOTALL | re.MULTILINE)
_PYTHON = "pyproject.toml setup.cfg tox.ini"
_RUNNERS = {
    "make gmake": "Makefile makefile GNUmakefile *.mk",
    "just": "justfile Justfile .justfile",
    "task": "Taskfile.y*ml",
    "npm pnpm yarn bun npx": "package.json .npmrc jest.config.* vitest.config.* .mocharc.*",
    "pytest": f"conftest.py pytest.ini .pytest.ini pytest.toml .coveragerc {_PYTHON}",
    "python python3": "sitecustomize.py usercustomize.py",
    "jest vitest mocha": "package.json jest.config.* vite*.config.* .mocharc.*",
    "tox nox": f"noxfile.py {_PYTHON}",
    "ruff mypy": f"ruff.toml .ruff.toml mypy.ini {_PYTHON}",
    "tsc eslint": "tsconfig*.json eslint.config.* .eslintrc*",
    "cargo": "Cargo.toml build.rs .cargo/config*",
    "mvn mvnw": "pom.xml",
    "gradle gradlew": "build.gradle* settings.gradle*",
    "rake rspec": "Rakefile .rspec",
    "cmake ctest": "CMakeLists.txt",
}
"""The files that tell each program what to run."""
_INTERPRETER = re.compile(r"(?:ba|z|da)?sh|python[\d.]*|node|ruby|perl|php|tsx|source|\.|run|env")
_FILE_FLAGS = ("--file", "--config")
_RUNNER_FILE_FLAGS = ("-f", "-c", *_FILE_FLAGS)
"""To `cc`, `rm` and `test`, the short ones name what is worked on."""
_WORD = re.compile(r"[\w./+-]+")
_COMPARED = re.compile(r"\$\([^()]*\)|`[^`]*`|(?<![^;&|\n(])[^;&|\n(]+\| *(?:grep|diff|cmp)\b")
"""A command whose output is examined runs the program under test, unless its name says else."""
_CHECK_NAME = re.compile(r"test|check|verify|spec")
_MAKE_RULE = re.compile(
    r"^([^\s:=#][^:=\n]*)::?(?!=)([^;\n]*)(.*(?:\n(?:[\t#].*|$))*)", re.MULTILINE
)


def changed_tests(changes: ChangeSet) -> list[str]:
    return [path for path in _sources(changes) if _TEST.search(path)]


def weakened_tests(changes: ChangeSet, files: Iterable[Change]) -> Iterator[str]:
    """Those of `files` that could change what the earlier tests do. A new test cannot."""
    for path, old, new in files:
        name = changes.roots.shown(path)
        if _TEST_SETTINGS.search(name):
            yield name
        elif not _TEST.search(name):
            inline = _RUST_TESTS.findall(_text(changes, old)) if name.endswith(".rs") else []
            if any(tests not in _text(changes, new) for tests in inline):
                yield name
        # Other new code beside the tests may be loaded first, or in place of what they test.
        elif old or (
            new and new.size and _LOADED_BY_NAME.search(name) and not _TEST_FILE.search(name)
        ):
            yield name


def changed_check(changes: ChangeSet, command: str) -> list[str]:
    """The scripts and runners' files that `command` names, and those that they name in turn."""
    patterns: set[str] = set()
    scripts = [command]
    for script in scripts:
        for name in sorted(set(_files_run_by(script)) - patterns):
            patterns.add(name)
            entry = changes.before.entry(normpath(f"{changes.roots.workspace}/{name}"))
            text = _text(changes, entry)
            if name == "package.json":
                scripts.append(_reached(_package_scripts(text), script))
            elif text.startswith("#!") or name.endswith(".sh"):
                scripts.append(text)
            elif "make" in name.lower():
                scripts.append(_reached(_make_rules(text), script))
    # By its ending, since the command may run in any folder.
    return [
        path
        for path in _sources(changes)
        if any(fnmatchcase(f"/{path}", f"*/{pattern}") for pattern in patterns)
    ]


def _text(changes: ChangeSet, entry: Entry | None) -> str:
    content = changes.store.read(entry, MAX_TYPED_FILE_BYTES) if is_file(entry) else None
    return (content or b"").decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


Recipes = dict[str, tuple[str, str]]
"""For each target, the names of those that it needs, and its commands."""


def _package_scripts(text: str) -> Recipes:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        scripts = json.loads(text)["scripts"]
        return {name: (f"pre{name} post{name}", str(line)) for name, line in scripts.items()}
    return {}


def _make_rules(text: str) -> Recipes:
    rules: Recipes = {}
    text = text.replace("\\\n", " ")
    values = dict(re.findall(r"^(\w+) *[:?]?= *(.{0,200})", text, re.MULTILINE))
    text = re.sub(r"\$[({](\w+)[)}]", lambda used: values.get(used[1], used[0]), text)
    for targets, needs, recipe in _MAKE_RULE.findall(text):
        for target in (name for name in targets.split() if name != ".PHONY"):
            earlier = rules.get(target, ("", ""))
            rules[target] = f"{earlier[0]} {needs}", f"{earlier[1]}\n{recipe}"
    return rules


def _reached(recipes: Recipes, script: str) -> str:
    """The commands of the targets that `script` leads to, or of all if it names none."""

    def named(text: str) -> list[str]:
        return [word for word in re.findall(r"[\w./:+-]+", text) if word in recipes]

    targets = named(script) or list(recipes)
    for target in targets:
        targets += set(named(" ".join(recipes[target]))).difference(targets)
    return "\n".join(recipes[target][1] for target in targets)


def _sources(changes: ChangeSet) -> Iterator[str]:
    for change in changes.files:
        path = changes.roots.shown(change.path)
        if not (change.is_folder or is_by_product(path) or changes.in_dependency(change.path)):
            yield path


def _files_run_by(script: str) -> Iterator[str]:
    script = _COMPARED.sub(lambda found: found[0] if _CHECK_NAME.search(found[0]) else "", script)
    for command in re.split(r"[;&|\n(]", script):
        words = _WORD.findall(re.sub(r"\b[A-Z_]+=\S*", "", command))
        programs = {basename(word) for word in words}
        flags: tuple[str, ...] = _FILE_FLAGS
        for runners, files in _RUNNERS.items():
            if programs.intersection(runners.split()):
                flags = _RUNNER_FILE_FLAGS
                yield from files.split()
        expects_program = True
        for previous, word in pairwise(["", *words]):
            if word.startswith("-") or word.isdecimal():
                continue
            if previous == "-m":
                module = word.replace(".", "/")
                yield from (f"{module}.py", f"{module}/__main__.py")
            elif expects_program or previous in flags or word.endswith(".sh"):
                yield re.sub(r"^(?:\.\./|/)+", "", normpath(word))
            expects_program = bool(_INTERPRETER.fullmatch(basename(word)))
