import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.errors import ToolError
from cake.tools.files import Replacement, replace


def edit(old, new):
    return Replacement(old_text=old, new_text=new)


def edits(*pairs):
    return [{"old_text": old, "new_text": new} for old, new in pairs]


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", b"x\r\ny\r\nz\r\nc\r\n"),
        (b"a\r\nb\r\n", "a\r\nb", "x\r\ny", b"x\r\ny\r\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc\n", "a\nB\nb2\nc\n", b"a\r\nB\nb2\nc\r\n"),
        (b"a\r\nb\r\nc", "b\n", "", b"a\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"\xef\xbb\xbfa\n", "a", "é", b"\xef\xbb\xbf\xc3\xa9\n"),
        (b"caf\xe9 = 1\nx = 2\n", "x = 2", "x = 3", b"caf\xe9 = 1\nx = 3\n"),
        (b"caf\xe9 = 1\n", "caf\ufffd = 1", "caf\ufffd = 2", b"caf\xe9 = 2\n"),
        (b"a.*b", ".*", r"\1", rb"a\1b"),
    ],
)
def test_bytes_outside_the_change_survive(before, old, new, after):
    assert replace(before, [edit(old, new)]) == after


@pytest.mark.parametrize(
    ("data", "pairs", "message"),
    [
        (b"x\ny\nx\n", [("x", "z")], "matches 2 times (first at lines 1, 3)"),
        (b"aaa", [("aa", "b")], "matches 2 times"),
        (b"abc", [("bc", "x"), ("ab", "y")], "edits[1] and edits[0] overlap"),
        (b"abc", [("a", "x"), ("x", "y")], "edits[1].old_text is not in the file"),
        (b"if a:\n\tb\n", [("if a:\n    b", "c")], "From line 1 the file has:\nif a:\n\tb"),
        (b"caf\xe9 a", [("a", "b"), ("caf", "é")], "matches 2 times"),
        (b"caf\xe9 x", [("x", "é")], "not UTF-8"),
    ],
)
def test_a_failed_edit_says_why(data, pairs, message):
    with pytest.raises(ToolError, match=re.escape(message)):
        replace(data, [edit(*pair) for pair in pairs])


BYTES = st.lists(st.sampled_from([b"a", b"\n", b"\r\n", b"\r", b"\xe9", "é".encode()])).map(
    b"".join
)


@settings(max_examples=200)
@given(BYTES, st.sampled_from([b"\n", b"\r\n"]), BYTES, st.text("xy\n"))
def test_any_surroundings_survive(before, line_end, after, new):
    result = replace(before + b"<" + line_end + b">" + after, [edit("<\n>", f"[{new}]")])
    assert result == before + f"[{new}]".encode().replace(b"\n", line_end) + after


async def test_mode_and_link_survive(tools, repo):
    (repo / "run").write_text("one\n")
    (repo / "run").chmod(0o750)
    (repo / "link").symlink_to("run")
    await tools.call("Edit", path="link", edits=edits(("one", "two")))
    assert (repo / "run").read_text() == "two\n"
    await tools.call("Write", path="link", content="3")
    assert (repo / "link").is_symlink() and (repo / "run").stat().st_mode & 0o777 == 0o750
    assert (repo / "run").read_text() == "3"


async def test_all_edits_apply_or_none(tools, repo):
    (repo / "f").write_text("a b")
    for pairs in [("a", "x"), ("missing", "y")], [("a", "a")]:
        with pytest.raises(ToolError, match="Nothing was changed"):
            await tools.call("Edit", path="f", edits=edits(*pairs))
    await tools.call("Edit", path="f", edits=edits(("b", "a"), ("a", "b")))
    assert (repo / "f").read_text() == "b a"


async def test_a_file_past_the_limit_is_not_cut_short(tools, repo):
    (repo / "f").write_bytes(b"first" + b"." * (8 << 20))
    with pytest.raises(ToolError, match="8 MiB"):
        await tools.call("Edit", path="f", edits=edits(("first", "x")))


async def test_the_diff_has_true_line_numbers(tools, repo):
    (repo / "f").write_text("".join(f"<{n}>\n" for n in range(1, 9001)))
    diff = (await tools.call("Edit", path="f", edits=edits(("<5000>", "new")))).diff
    assert "@@ -4997,7 +4997,7 @@\n <4997>\n <4998>\n <4999>\n-<5000>\n+new\n <5001>\n" in diff


async def test_write_creates_and_replaces_exactly(tools, repo):
    assert await tools.text("Write", path="a/b/f", content="é\r\n") == "Created a/b/f (1 line)."
    assert (repo / "a/b/f").read_bytes() == "é\r\n".encode()
    await tools.call("Write", path="a/b/f", content="x\n")
    assert (repo / "a/b/f").read_bytes() == b"x\n"


async def test_a_tilde_is_never_a_folder_in_the_project(tools, repo):
    await tools.call("Write", path="~/scratch", content="private")
    assert not (repo / "~").exists() and not (repo.parent / "scratch").exists()
    assert (await tools.bash("cat ~/scratch")).text.startswith("private")


async def test_no_tool_follows_a_link_out_of_the_grants(tools, repo, user):
    secret = user.home / "outside/secret"
    secret.parent.mkdir()
    secret.write_text("hidden")
    (repo / "file").symlink_to(secret)
    (repo / "folder").symlink_to(secret.parent)
    for name, arguments in [
        ("Read", {"path": "file"}),
        ("Edit", {"path": "file", "edits": edits(("hidden", "x"))}),
        ("Write", {"path": "file", "content": "x"}),
        ("Write", {"path": "folder/new", "content": "x"}),
        ("Grep", {"pattern": ".", "path": "file"}),
        ("Glob", {"pattern": "folder/*"}),
    ]:
        with pytest.raises((ToolError, OSError)):
            await tools.call(name, **arguments)
    assert "No matches" in await tools.text("Grep", pattern="hidden")
    assert [path.read_text() for path in secret.parent.iterdir()] == ["hidden"]
