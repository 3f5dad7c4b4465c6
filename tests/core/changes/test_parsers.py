import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.core.changes import lines
from cake.core.changes.git import index as gitindex
from cake.core.control_files.rules import is_control_file
from tests.core.changes.rig import sh

texts = st.lists(st.sampled_from([b"a\n", b"b\n", b"c\n", b"d\r\n", b"\n", b"e"])).map(b"".join)


@given(texts, texts)
def test_edits_turn_one_text_into_the_other(old, new):
    assert lines.merge(old, old, new) == lines.merge(old, new, old) == new
    assert lines.merge(old, new, new) == new


@given(texts, texts, texts, texts)
def test_edits_on_either_side_of_a_common_part_merge(top, new_top, end, new_end):
    def text(head, tail):
        return head + b"\nonly\nhere\nonce\n" + tail

    merged = lines.merge(text(top, end), text(new_top, end), text(top, new_end))
    assert merged == text(new_top, new_end)


def test_different_edits_at_one_place_do_not_merge():
    assert lines.merge(b"a\n", b"a\nours\n", b"a\ntheirs\n") is None
    assert lines.merge(b"a\nb\n", b"A\nb\n", b"a\nB\n") is None


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_an_index_is_read_as_git_reads_it_and_damage_never_raises(user, algorithm, version):
    listed = sh(
        user.home,
        f"git init -q --object-format={algorithm} r; cd r; mkdir d; touch d/{'x' * 200} d/y z;"
        f"git add d; git add -N z; git update-index --index-version {version}; git ls-files -s",
    )
    data = (user.home / "r/.git/index").read_bytes()
    entries = gitindex.parse(data).entries
    assert [(staged.meaning[1].hex(), name.decode()) for (name, _), staged in entries.items()] == [
        (line.split()[1], line.split()[3]) for line in listed.splitlines()
    ]
    for place in range(len(data)):
        gitindex.parse(data[:place] + b"\xff" + data[place + 1 :])
        assert not gitindex.says_the_same(data, data[:place])


@pytest.mark.parametrize(
    "command", ["update-index --split-index", "sparse-checkout set --cone --sparse-index a"]
)
def test_an_index_that_is_not_whole_by_itself_is_neither_compared_nor_merged(repo, command):
    sh(repo, "mkdir a b; touch a/x b/y; git add .; git commit -qm more")
    whole = (repo / ".git/index").read_bytes()
    sh(repo, f"git {command}")
    part = (repo / ".git/index").read_bytes()
    assert gitindex.says_the_same(whole, whole)
    assert not gitindex.says_the_same(part, part)
    assert gitindex.merge(whole, whole, part) == (None, False)


CONTROL = """.git sub/.git .git/config .GIT/Config .git/hooks .git/hooks/pre-commit .git/commondir
.git/config.worktree .git/worktrees/w/config.worktree .git/modules/a/b/hooks/post-merge .cake/x
a/b/.git/config .git/objects/info/alternates .git/info/attributes sub/.cake/settings.toml"""
ORDINARY = """config hooks/x .gitignore .git/index .git/refs/heads/config .git/refs/heads/hooks/x
.git/hooks/pre-commit.sample .git/worktrees/config/HEAD
.git/modules/config/HEAD .git/info/exclude"""


def test_control_files():
    assert [path for path in CONTROL.split() if not is_control_file(path)] == []
    assert [path for path in ORDINARY.split() if is_control_file(path)] == []
