import asyncio
import os
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.config.settings import Limits
from cake.core.secrets.mask import Masker
from cake.errors import ToolError
from cake.tools import files


async def test_pages(tools, repo):
    (repo / "f").write_text("".join(f"line {n}\n" for n in range(1, 451)))
    first = await tools.text("Read", path="f")
    assert first.endswith("200\tline 200\n[Lines 1-200 of 450. Go on with start_line=201.]")
    assert (await tools.text("Read", path="f", start_line=401)).endswith("450\tline 450")
    assert (await tools.call("Read", path="f", end_line=999)).summary == "450 lines"
    with pytest.raises(ToolError, match="only 450 lines"):
        await tools.text("Read", path="f", start_line=451)
    with pytest.raises(ToolError, match="comes before"):
        await tools.text("Read", path="f", start_line=5, end_line=4)


async def test_files_as_people_save_them(tools, repo):
    (repo / "f").write_bytes(b"\xef\xbb\xbfa\r\ncaf\xe9\x0c\nend")
    assert await tools.text("Read", path="f") == "1\ta\n2\tcaf\ufffd\x0c\n3\tend"
    (repo / "f").write_bytes(b"")
    assert await tools.text("Read", path="f") == "[The file is empty.]"


async def test_what_is_not_text_is_refused_by_name(tools, repo):
    (repo / "binary").write_bytes(b"a\0b")
    (repo / "wide").write_text("a", encoding="utf-16")
    os.mkfifo(repo / "pipe")
    causes = {
        "binary": "binary",
        "wide": "UTF-16",
        ".": "directory",
        "pipe": "regular",
        "\0": "NUL",
    }
    for path, cause in causes.items():
        with pytest.raises((ToolError, OSError), match=cause):
            await tools.text("Read", path=path)


async def test_long_lines_and_the_byte_limit(open_tools, repo):
    tools = await open_tools(limits={"read_max_output_bytes": 10_000})
    (repo / "f").write_text(("é" * 3000 + "\n") * 9)
    page = await tools.text("Read", path="f")
    assert len(page.encode()) <= 10_000
    assert page.count("Long line cut") == 2 and page.endswith("start_line=3.]")
    assert "é" * 3000 in await tools.text("Read", path="f", start_line=2, end_line=2)


async def test_a_window_deep_in_a_large_file(tools):
    await tools.bash("seq 2000000 > big")
    text = await tools.text("Read", path="big", start_line=1_500_000, end_line=1_500_000)
    assert text.startswith("1500000\t1500000\n[Lines 1500000-1500000. ")


@settings(max_examples=300)
@given(st.text("ab\n", min_size=1, max_size=40), st.integers(1, 8), st.integers(1, 8))
def test_chunk_borders_do_not_show(monkeypatch, text, first, count):
    async def read_bytes(path, *, limit, offset=0):
        return text.encode()[offset : offset + limit]

    monkeypatch.setattr(files, "CHUNK_BYTES", 4)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 6)
    tool = files.Read(SimpleNamespace(read=read_bytes), Limits(), None)
    lines, total = asyncio.run(tool.window("f", text.encode()[:7], first, count, Masker({})))
    assert lines == text.encode().splitlines()[first - 1 : first - 1 + count]
    assert total in (None, len(text.splitlines()))
