"""Which of a task's changes could make a check pass without the work being done."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import pairwise
from os.path import basename, normpath

from cake.core.changes.changeset import ChangeSet
from cake.core.changes.store.dependencies import is_by_product
from cake.core.entries import is_file
from cake.text import MAX_TYPED_FILE_BYTES

_TEST = re.compile(
    r"(?:^|/)(?:tests?|specs?|__tests__|__snapshots__|testdata|e2e)/"
    r"|(?:^|/)(?:test[_-][^/]*|(?:conftest|tests?)\.\w+)$"
    r"|(?:[._-](?:tests?|spec)|[a-z]Tests?)\.\w+$"
)
_PYTHON = "pyproject.toml setup.cfg tox.ini"
_RUNNERS = {
    "make gmake": "Makefile makefile GNUmakefile *.mk",
    "just": "justfile Justfile .justfile",
    "task": "Taskfile.y*ml",
    "npm pnpm yarn bun npx": "package.json jest.config.* vitest.config.* .mocharc.*",
    "pytest": f"conftest.py pytest.ini .pytest.ini pytest.toml {_PYTHON}",
    "tox nox": f"noxfile.py {_PYTHON}",
    "ruff mypy": f"ruff.toml .ruff.toml mypy.ini {_PYTHON}",
    "tsc eslint": "tsconfig*.json eslint.config.* .eslintrc*",
    "cargo": "Cargo.toml build.rs",
    "mvn mvnw": "pom.xml",
    "gradle gradlew": "build.gradle* settings.gradle*",
    "rake rspec": "Rakefile .rspec",
    "cmake ctest": "CMakeLists.txt",
}
"""The files that tell each program what to run."""
_INTERPRETER = re.compile(r"(?:ba|z|da)?sh|python[\d.]*|node|ruby|perl|php|tsx|source|\.|run|env")
_FILE_FLAGS = ("-f", "-c", "--file", "--config")
_WORD = re.compile(r"[\w./+-]+")


def changed_tests(changes: ChangeSet) -> list[str]:
    return [path for path in _sources(changes) if _TEST.search(path)]


def changed_check(changes: ChangeSet, command: str) -> list[str]:
    """The scripts and runners' files that `command` names, and those that they name in turn."""
    patterns = set(_files_run_by(command))
    for name in list(patterns):
        entry = changes.before.entry(normpath(f"{changes.roots.workspace}/{name}"))
        if is_file(entry) and (content := changes.store.read(entry, MAX_TYPED_FILE_BYTES)):
            recipe = content.decode(errors="replace")
            if name == "package.json":
                recipe = "\n".join(re.findall(r'": *"(.*)"', recipe))
            elif "make" in name.lower():
                recipe = "\n".join(re.findall(r"(?:^\t|;)(.*)", recipe, re.MULTILINE))
            elif not (recipe.startswith("#!") or name.endswith(".sh")):
                continue
            patterns.update(_files_run_by(recipe))
    # By its ending, since the command may run in any folder.
    return [
        path
        for path in _sources(changes)
        if any(fnmatchcase(f"/{path}", f"*/{pattern}") for pattern in patterns)
    ]


def _sources(changes: ChangeSet) -> Iterator[str]:
    for change in changes.files:
        path = changes.roots.shown(change.path)
        if not (change.is_folder or is_by_product(path) or changes.in_dependency(change.path)):
            yield path


def _files_run_by(script: str) -> Iterator[str]:
    for command in re.split(r"[;&|\n(]", script):
        words = _WORD.findall(re.sub(r"\b[A-Z_]+=\S*", "", command))
        programs = {basename(word) for word in words}
        for runners, files in _RUNNERS.items():
            if programs.intersection(runners.split()):
                yield from files.split()
        expects_program = True
        for previous, word in pairwise(["", *words]):
            if word.startswith("-") or word.isdecimal():
                continue
            if previous == "-m":
                module = word.replace(".", "/")
                yield from (f"{module}.py", f"{module}/__main__.py")
            elif expects_program or previous in _FILE_FLAGS or word.endswith(".sh"):
                yield re.sub(r"^(?:\.\./|/)+", "", normpath(word))
            expects_program = bool(_INTERPRETER.fullmatch(basename(word)))
