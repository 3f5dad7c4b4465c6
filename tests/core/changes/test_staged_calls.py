"""Each call is a step in overlay and ephemeral mode too."""

import pytest

from cake.core.changes.staged import calls
from cake.errors import CakeError
from tests.support.agent import session_with
from tests.support.model import bash, call

LOOK = (
    "find . -path ./.git -prune -o -printf '%p %y %m %l\\n' | sort;"
    " find . -path ./.git -prune -o -type f -print | sort | xargs cksum; git log --format=%s"
)
COMMANDS = [
    "echo more >> src/a.txt; ln -s a.txt src/link; mkdir -p new/deep; echo x > new/deep/x",
    "echo y > new/deep/x; ln new/deep/x twin; chmod 700 new; rm src/b.txt",
    "git add -A && git commit -qm staged",
    "rm -r src && mkdir src && echo fresh > src/a.txt",
    "mv new moved; rm README.md; mkdir README.md; echo z > README.md/z",
    "rm -r src moved; echo file > src",
]


@pytest.fixture(autouse=True)
def files(repo):
    (repo / "src").mkdir()
    for name in ("a", "b", "c"):
        (repo / f"src/{name}.txt").write_text(f"{name}\n")


async def look(session):
    return (await session.call("Bash", {"command": LOOK})).text.rpartition("\n")[0]


@pytest.mark.parametrize(("mode", "heard"), [("overlay", True), ("ephemeral", False)])
async def test_every_state_comes_back_one_call_at_a_time(model, repo, monkeypatch, mode, heard):
    if not heard:
        monkeypatch.setattr(calls, "_upper_writes_are_heard", lambda: False)
    async with session_with(sandbox_mode=mode) as session:
        states = [await look(session)]
        for command in COMMANDS:
            assert (await session.call("Bash", {"command": command})).exit_code == 0
            states.append(await look(session))
        for state in reversed(states[:-1]):
            await session.revise("undo", commands=1)
            assert await look(session) == state
        assert (await session.status()).pending_changes == 0
        for state in states[1:]:
            await session.revise("redo")
            assert await look(session) == state
        await session.revise("undo", commands=4)
        assert await look(session) == states[2]
        with pytest.raises(CakeError, match="only 2 commands"):
            await session.revise("undo", commands=3)
    assert (repo / "src/a.txt").read_text() == "a\n"


async def test_a_call_that_changes_nothing_reads_no_staged_file(model, monkeypatch):
    if not calls._upper_writes_are_heard():
        pytest.skip("this kernel does not report writes to an upper layer")
    async with session_with(sandbox_mode="overlay") as session:
        await session.call("Bash", {"command": "touch one two"})
        monkeypatch.setattr(calls.Upper, "scan", lambda *_: pytest.fail("it scanned"))
        assert (await session.call("Bash", {"command": "cat one"})).text.startswith("[exit:0")
        monkeypatch.undo()


async def test_redo_never_hides_what_the_user_saved_since(model, repo):
    async with session_with(sandbox_mode="overlay") as session:
        model.script(bash("echo run > src/a.txt; echo run > src/b.txt"), call("Undo"))
        await session.prompt("Go.")
        (repo / "src/a.txt").write_text("the user's\n")
        with pytest.raises(CakeError, match=r"src/a\.txt"):
            await session.revise("redo")
        await session.revise("apply")
    assert [(repo / f"src/{name}.txt").read_text() for name in "ab"] == ["the user's\n", "run\n"]
