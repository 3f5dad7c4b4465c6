import os
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.core.gitignore import IgnoreRules

NAMES = [*"abAz1-]![\\*?#^:é \t", "ab", "aab", "aba", "a ", "a\\", "a.b", "!a", "#a", "a\r", "[a]"]
FOLDERS = ["a", "b", "a/a", "a/b", "a/b/a", "a/b/a/b", "b/a"]
WORDS = r"""**/ /** /**/ \* \? \[ \\ \! \# \a \/ **\/ [ab] [!a] [^a] [a-z] [z-a] []] [!]] [a-]
[\]] [a\-z] [A-\]] [--1] [a-b-z] [/a] [é] [[:alpha:]] [[:space:]1] [![:punct:]] [[:nothing:]]
[[:a] [[:digit:]-z] *a* /**/a/**/"""
PARTS = [*"aaabb///***?-]![\\#^:é \t\r\0", "\\ ", "  ", *WORDS.split()]


def ignore_file(chance):
    rules = []
    for _ in range(chance.randint(1, 4)):
        rule = ""
        for part in chance.choices(PARTS, k=chance.choice([1, 1, 2, 2, 3, 4, 6])):
            # Versions of git differ on a `**` that follows plain text.
            if "**" not in (rule[-1:] + part) or rule[-1:] in ("", "/"):
                rule += part
        rules.append(chance.choice(["", "", "!"]) + rule + chance.choice(["\n", "\r\n"]))
    return (chance.choice(["", "\ufeff"]) + "".join(rules)).encode()


def is_ignored(rules, path):
    names = path.split("/")
    steps = ("/".join(names[:end]) for end in range(1, len(names) + 1))
    return any(rules.matches(step, step in FOLDERS) for step in steps)


@pytest.mark.parametrize("seed", range(3))
def test_rules_agree_with_git(repo, seed):
    chance = random.Random(seed)
    paths = [*NAMES, *(f"{folder}/{name}" for folder in FOLDERS for name in NAMES)]
    files = {f"case{number}": ignore_file(chance) for number in range(200)}
    for case, data in files.items():
        for folder in FOLDERS:
            (repo / case / folder).mkdir(parents=True)
        (repo / case / ".gitignore").write_bytes(data)
    asked = "".join(f"{case}/{path}\0" for case in files for path in paths)
    command = ["git", "-c", "core.ignoreCase=false", "check-ignore", "--no-index", "--stdin", "-z"]
    answer = subprocess.check_output(command, input=os.fsencode(asked), cwd=repo)
    theirs = set(os.fsdecode(answer).split("\0"))
    for case, data in files.items():
        rules = IgnoreRules(data)
        ours = [path for path in paths if is_ignored(rules, path)]
        assert ours == [path for path in paths if f"{case}/{path}" in theirs], data


def test_an_inner_file_ranks_above_an_outer_one():
    rules = IgnoreRules(b"!keep.log\n/top", "/w/é/", IgnoreRules(b"*.log", "/w/"))
    names = ["a.log", "keep.log", "top", "sub/top"]
    assert [name for name in names if rules.matches(f"/w/é/{name}", False)] == ["a.log", "top"]


@pytest.mark.parametrize(
    ("rule", "start"), [("*a" * 40 + "*b", "a" * 250), ("**/*a*/" * 40 + "b", "aaa/" * 250)]
)
def test_many_wildcards_do_not_make_matching_endless(rule, start):
    rules = IgnoreRules(rule.encode())
    assert rules.matches(start + "b", False)
    assert not rules.matches(start + "c", False)


@given(st.text("ab*?[]!^/\\#-:&~| \n").map(str.encode) | st.binary(), st.text("ab/"))
def test_any_file_can_be_read_and_a_last_rule_decides(data, folder):
    assert IgnoreRules(data + b"\nc").matches(f"{folder}/c", False)
    assert not IgnoreRules(data + b"\n!c").matches(f"{folder}/c", False)
