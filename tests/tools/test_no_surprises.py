import pytest

from cake.errors import ToolError
from cake.tools.conventions import keep_conventions
from cake.tools.near_miss import near_miss
from tests.support.agent import run_task
from tests.support.model import call
from tests.support.sandbox import write


@pytest.mark.parametrize(
    ("text", "old", "said"),
    [
        (
            "if a:\n\tgo()\n",
            "if a:\n    go()",
            "Line 2, column 1: the file has 1 tab where old_text has 4 spaces",
        ),
        ("\tgo()\n", "    go()", "1 tab where old_text has 4 spaces"),
        (
            "a = 1  \nb\n",
            "a = 1\nb",
            "at its end: the file has 2 spaces where old_text has nothing",
        ),
        ("say(\u201chi\u201d)\n", 'say("hi")', "U+201C LEFT DOUBLE QUOTATION MARK"),
        ("x = tot\u200bal + 1\n", "total + 1", "U+200B ZERO WIDTH SPACE"),
        ("a\u00a0b\n", "a b", "NO-BREAK SPACE"),
        ("cafe\u0301 = 1\n", "caf\u00e9 = 1", "COMBINING ACUTE"),
        ("one\n\ntwo\n", "one\ntwo", "lacks line 2: a blank line"),
        ("x\nreturn totals + 1\n", "return total + 1", "`totals` where old_text has `total`"),
        ("one\ntwo\n", "1\tone\n2\ttwo", "line numbers; leave out"),
        ("one\ntwo", "two\n", "line break"),
        ("one\ntwo\n", "something else", "Read the file again"),
    ],
)
def test_a_near_miss_names_the_difference(text, old, said):
    assert said in near_miss(text, old)


@pytest.mark.parametrize(
    ("old", "content", "stored"),
    [
        (b"\xef\xbb\xbfa\r\nb", "a\nc\n", b"\xef\xbb\xbfa\r\nc"),
        (b"a\r\nb\nc\n", "a\nb\nnew\n", b"a\r\nb\nnew\n"),
        (
            b"caf\xe9 = 1\r\nna\xefve\r\n",
            "caf\ufffd = 2\nna\ufffdve\n",
            b"caf\xe9 = 2\r\nna\xefve\r\n",
        ),
        ("\ufeffa\r\n".encode("utf-16-be"), "é\n", "\ufeffé\r\n".encode("utf-16-be")),
        (b"a\n", "b\r\nc", b"b\r\nc"),
        (b"\0\xff\r\n", "é\n", "é\n".encode()),
        (b"", "a\n", b"a\n"),
    ],
)
def test_conventions(old, content, stored):
    assert keep_conventions(old, content.encode(), was_read=True)[0] == stored


async def test_write_refuses_text_that_a_legacy_file_cannot_take(tools, repo):
    (repo / "f").write_bytes(b"caf\xe9\n")
    with pytest.raises(ToolError, match="iconv"):
        await tools.call("Write", path="f", content="thé\n")
    assert (repo / "f").read_bytes() == b"caf\xe9\n"


async def test_read_edit_and_write_on_a_windows_file_with_a_secret(repo, model):
    (repo / ".env").write_bytes(b"\xef\xbb\xbfAPI_TOKEN=q8Zr2LmX9vTb4KdW7\r\nA=1")
    (repo / "f").write_bytes(b"\xef\xbb\xbfa\r\nb")
    miss = [{"old_text": "API_TOKEN=q8Zr2LmX\nA=1", "new_text": ""}]
    model.script(
        call("Edit", path=".env", edits=miss),
        call("Read", path="f"),
        call("Write", path="f", content="a\nc\n"),
        "Done.",
    )
    await run_task()
    assert "the file has" in model.results[0] and "9vTb4KdW7" not in model.results[0]
    assert (repo / "f").read_bytes() == b"\xef\xbb\xbfa\r\nc" and "CRLF" in model.results[-1]


async def test_a_search_says_what_it_skipped(open_tools, repo):
    for name in ("build/a.py", "x.log", "private/b.py", "src/c.py"):
        write(repo / name, "word\n")
    write(repo / ".gitignore", "build/\n*.log\n")
    (repo / "link").symlink_to("src")
    tools = await open_tools(sandbox={"hide": ["private"]})
    for text in (
        await tools.text("Grep", pattern="word", path="**/*.py"),
        await tools.text("Glob", pattern="*.py"),
    ):
        assert "search it): build/.]" in text and "follow it): link.]" in text
        assert "hidden by the sandbox: private." in text
    assert await tools.text("Glob", pattern="src/*.py") == "src/c.py"
