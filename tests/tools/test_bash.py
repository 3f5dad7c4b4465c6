import os
import re
import tracemalloc

from cake.tools.outputs import MAX_FILE_BYTES
from tests.support.waiting import timed_from


async def test_output_footer_and_live_output(tools):
    output = await tools.bash("echo out; printf err >&2; exit 3")
    assert re.fullmatch(r"out\nerr\n\[exit:3 \| \d+ms\]", output.text)
    assert (output.is_error, output.exit_code, output.summary) == (False, 3, "exit 3")
    assert "".join(tools.heard) == "out\nerr"


async def test_a_character_split_between_writes_is_heard_whole(tools):
    await tools.bash(r"printf '\303'; sleep 0.05; printf '\251'")
    assert "".join(tools.heard) == "é"


async def test_a_timeout_is_an_error_that_keeps_the_output(tools):
    output = await timed_from(lambda: tools.heard, tools.bash("echo begun; sleep 600", timeout=1))
    assert output.is_error
    assert output.text.startswith("begun\n[Killed: timed out after 1 s.")


async def test_the_sandbox_notes_are_shown(tools):
    assert "[sandbox] writable" in (await tools.bash("touch /usr/planted")).text


async def test_a_command_is_never_an_option_of_the_shell(tools):
    assert (await tools.bash("--version")).exit_code == 127


async def test_the_longest_command_runs(tools):
    assert (await tools.bash("true #".ljust(120_000, "x"))).exit_code == 0


async def test_a_bash_on_the_path_is_not_the_shell(open_tools, repo, monkeypatch):
    (repo / "bin").mkdir()
    (repo / "bin/bash").write_text("#!/bin/sh\necho planted\n")
    (repo / "bin/bash").chmod(0o755)
    monkeypatch.setenv("PATH", f"{repo}/bin:{os.environ['PATH']}")
    assert (await (await open_tools()).bash("echo real; bash")).text.startswith("real\nplanted\n")


async def test_binary_output_becomes_harmless_text(tools):
    text = (await tools.bash(r"printf '\033]0;x\007\000\377ok\r\n'")).text
    assert text.startswith("\\x1b]0;x\\x07\\x00\ufffdok\n[exit:0")


async def test_long_output_is_paged_with_read_and_grep(tools):
    text = (await tools.bash("seq 100000")).text
    assert len(text.encode()) <= 50_000
    assert text.startswith("1\n2\n") and "\n100000\n[exit:0" in text
    line, path = re.search(r"from line (\d+)\. Read or Grep (\S+) for all of it", text).groups()
    assert f"\n{int(line) - 1}\n[" in text
    assert (await tools.text("Read", path=path, start_line=line)).startswith(f"{line}\t{line}\n")
    assert await tools.text("Grep", pattern="^54321$", path=path) == f"{path}:54321:54321"
    assert (await tools.bash(f"echo forged > {path}")).exit_code != 0


async def test_a_gigabyte_on_one_line(tools):
    tracemalloc.start()
    try:
        text = (await tools.bash("printf first; head -c 1000000000 /dev/zero; printf last")).text
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50_000_000
    head, left_out, tail = re.fullmatch(r"(.*)\n\[([\d,]+) bytes left.*\n(.*)\n.*", text).groups()
    assert head.startswith("first") and tail.endswith("last") and len(text) <= 50_000
    shown = len((head + tail).replace("\\x00", "0"))
    assert shown + int(left_out.replace(",", "")) == 1_000_000_009
    assert [path.stat().st_size for path in tools.outputs.folder.iterdir()] == [MAX_FILE_BYTES]


async def test_limits_from_settings(open_tools):
    tools = await open_tools(
        limits={"bash_read_cap": 200_000, "bash_output_max_bytes": "unlimited"}
    )
    assert "left out" not in (await tools.bash("seq 20000")).text
    assert "bash_read_cap (200,000 bytes)" in (await tools.bash("yes")).text
