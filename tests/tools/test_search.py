import os
import re
import shutil
from collections import defaultdict
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cake.core.gitignore import glob_to_regex
from cake.errors import ToolError
from cake.tools import search, search_program
from tests.support.user import git


def plant(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(os.fsencode(content))


async def test_grep(tools, repo):
    plant(
        repo,
        {
            "a.py": "\ufeffÉtat = 1\r\nother\r\n",
            "src/b.txt": "caf\udce9\n\n  état = 2\u2028x",
            "binary": "\0état",
            "long": "." * 5000 + "needle" + "." * 5000,
        },
    )
    found = await tools.call("Grep", pattern=r"(?i)état = \d")
    assert found.text.splitlines() == [
        "a.py:1:État = 1",
        "src/b.txt:3:  état = 2\\u2028x",
        "[Skipped as binary or UTF-16: binary.]",
    ]
    assert found.summary == "2 lines"
    for pattern in ("^État = 1$", r"\A.tat[^\n]*\Z", "tat[[:space:]]"):
        assert await tools.text("Grep", pattern=pattern, path="*.py") == "a.py:1:État = 1"
    with pytest.raises(ToolError, match="binary"):
        await tools.text("Grep", pattern="état", path="binary")
    assert "No matches" in await tools.text("Grep", pattern=r"1\s+other")
    assert re.match(r"long:1:…\.+needle\.{,200}…\n", await tools.text("Grep", pattern="needle"))


async def test_glob(tools, repo):
    plant(repo, dict.fromkeys(["a.py", "src/b.py", "src/x/c.ts", "src/[id]/d.js", ".ci/run"], ""))
    for pattern, path, expected in [
        ("*.py", "", "a.py src/b.py"),
        ("./*.py", "", "a.py"),
        ("src/*", "", "src/b.py"),
        ("**/*.{py,ts}", "src", "src/b.py src/x/c.ts"),
        ("{src,.ci}/[a-r]*", "", ".ci/run src/b.py"),
        (f"{repo}/src/x/**", "", "src/x/c.ts"),
        ("src/[id]/d.js", "", "src/[id]/d.js"),
        ("{a,src/{b,x/c}}.*", "", "a.py src/b.py src/x/c.ts"),
        ("*", "src/[id]", "src/[id]/d.js"),
    ]:
        assert (await tools.text("Glob", pattern=pattern, path=path)).split() == expected.split()
    assert "No matches" in await tools.text("Glob", pattern="HEAD")


async def test_ignored_files_without_git_and_from_a_subfolder(open_tools, repo, monkeypatch):
    shutil.rmtree(repo / ".git")
    (repo / ".hg").mkdir()
    files = dict.fromkeys(["sub/a.log", "sub/keep.log", "sub/deps/x/b.log", "sub/c"], "word")
    rules = {".gitignore": "\ufeff*.log  \r\ndeps/\r\n", "sub/.gitignore": "!keep.log"}
    plant(repo, files | rules)
    monkeypatch.chdir(repo / "sub")
    tools = await open_tools()
    *found, remark = (await tools.text("Grep", pattern="word")).splitlines()
    assert found == ["c:1:word", "keep.log:1:word"] and remark.endswith("it): deps/, a.log.]")
    assert await tools.text("Grep", pattern="word", path="a.log") == "a.log:1:word"
    assert await tools.text("Glob", pattern="*", path="deps") == "deps/x/b.log"


async def test_a_pattern_stays_a_pattern(tools, repo):
    for text in ("--pre=sh", "$(touch ran)", "`touch ran`; touch ran"):
        plant(repo, {"-f": text})
        assert await tools.text("Grep", pattern=re.escape(text), path="-f") == f"-f:1:{text}"
        assert "No matches" in await tools.text("Glob", pattern=text)
    assert not (repo / "ran").exists()


async def test_nothing_from_the_workspace_runs(open_tools, repo, monkeypatch):
    for name in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):
        monkeypatch.setenv(name, f"{repo}::{os.environ.get(name, '')}")
    tools = await open_tools()
    programs = dict.fromkeys(("python3", "git", "rg", "grep"), f"#!/bin/sh\n: > {repo}/ran")
    modules = {f"{name}.py": f"open('{repo}/ran', 'w')" for name in ("re", "sitecustomize")}
    plant(repo, programs | modules | {"libc.so.6": "loading this fails"})
    for name in programs:
        (repo / name).chmod(0o755)
    assert await tools.text("Grep", pattern="^# project") == "README.md:1:# project"
    assert not (repo / "ran").exists()


async def test_nothing_hangs(tools, repo, monkeypatch):
    plant(repo, {"a": "aab\n" + "a" * 60 + "!"})
    for name in ("pipe", ".gitignore"):
        os.mkfifo(repo / name)
    (repo / "loop").symlink_to(".")
    (repo / "endless").symlink_to("/dev/urandom")
    assert (await tools.text("Grep", pattern="aab")).startswith("a:1:aab\n[Skipped as unreadable")
    with pytest.raises(ToolError, match="neither a file nor a folder"):
        await tools.text("Grep", pattern="a", path="endless")
    monkeypatch.setattr(search, "MAX_SECONDS", 0.5)
    output = await tools.call("Grep", pattern="(a+)+b")
    assert output.is_error and "simplify the pattern" in output.text


async def test_refusals_and_limits(tools, repo):
    for name, arguments, cause in [
        ("Grep", {"pattern": "f("}, "pattern is not valid"),
        ("Glob", {"pattern": "{a,b"}, "pattern is not valid"),
        ("Glob", {"pattern": "{a,b}" * 30}, "over 1,000 patterns"),
        ("Grep", {"pattern": "\0"}, "NUL"),
        ("Grep", {"pattern": "a", "path": "nowhere"}, "nowhere: No such file"),
    ]:
        with pytest.raises(ToolError, match=cause):
            await tools.text(name, **arguments)
    plant(repo, {"many": "x\n" * 201, "odd\n\x1b\udcff": ""})
    assert "many:200:x\n[Only the first 200" in await tools.text("Grep", pattern="x")
    assert await tools.text("Glob", pattern="odd*") == "odd\\n\\x1b\ufffd"


ATOMS = [
    "a",
    "a",
    "k",
    "K",
    "é",
    ".",
    "|",
    "(a|kk)",
    "(?i:a)",
    "(?!a)",
    "?",
    "*",
    "+",
    "{0}",
    "^",
    "$",
]


@settings(max_examples=500)
@given(
    st.sampled_from(["", "(?i)"]),
    st.lists(st.sampled_from(ATOMS), max_size=4),
    st.text("aAkK\u212aéÉ\n"),
)
@example("(?i)", ["k"], "\u212a")
@example("(?i)", ["é"], "É")
@example("", ["(?i:a)"], "A")
def test_grep_agrees_with_a_plain_search_of_each_line(tmp_path, monkeypatch, flags, atoms, text):
    monkeypatch.setattr(search_program, "CHUNK", 4)
    (tmp_path / "f").write_text(text)
    with suppress(re.error):
        pattern = flags + "".join(atoms)
        found = search_program.LineMatcher(pattern).lines(str(tmp_path / "f"))
        lines = enumerate(text.splitlines(), 1)
        assert list(found) == [f"{n}:{line}" for n, line in lines if re.search(pattern, line)]


@settings(max_examples=300)
@given(st.text("a*?[]!^-\\/{},:# \n\0", max_size=12))
def test_any_glob_is_read_or_refused(text):
    with suppress(re.error):
        for glob in search_program.expand_braces(text):
            assert not re.fullmatch(glob_to_regex(glob), "b/" * 20 + "b") or "**" in glob


TREE = ["a.b", "b", "a/a", "a/b/a.b", "a/b/b/b", "a/ab", "ab/a/b", "ab/b", "b ", "!a", "#a"]
PARTS = [
    "a",
    "b",
    ".",
    "/",
    "/",
    "*",
    "**",
    "?",
    "[ab]",
    "[!a]",
    "[[:alpha:]]",
    "\\",
    " ",
    "!",
    "#",
]
RULE = st.builds(
    str.__add__,
    st.sampled_from(["", "", "!"]),
    st.lists(st.sampled_from(PARTS), max_size=4).map("".join),
)
RULES = st.lists(RULE, max_size=4).map("\n".join)


@settings(max_examples=200)
@given(RULES, RULES, RULES)
@example("*\n!*/\n!*.b", "", "")
@example("a/**\n!a/ab", "", "b\\ ")
@example("a/**/b", "/a", "**/a/")
def test_ignore_rules_agree_with_git(repo, outer, inner, private):
    rules = {".gitignore": outer, "a/.gitignore": inner, ".git/info/exclude": private}
    plant(repo, dict.fromkeys(TREE, "") | rules)
    ours = {
        entry.path for entry in search_program.find(f"{repo}/", str(repo), "", defaultdict(list))
    }
    theirs = git(repo, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    assert ours - {f"{repo}/README.md"} == {f"{repo}/{name}" for name in theirs}
