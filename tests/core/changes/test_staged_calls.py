"""Each call is a step in overlay and ephemeral mode too."""

import random
import threading

import pytest

from cake.core.changes.staged import calls
from cake.errors import CakeError
from tests.support.agent import session_with
from tests.support.docker import require_image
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


async def test_a_write_that_an_older_kernel_does_not_report_is_found(model, monkeypatch):
    monkeypatch.setattr(calls, "_upper_writes_are_heard", lambda: False)
    async with session_with(sandbox_mode="overlay") as session:
        await session.call("Bash", {"command": "echo 1 > one"})
        monkeypatch.setattr(calls.Inotify, "heard", lambda _: {})
        result = await session.call("Bash", {"command": "echo 2 1<> one"})
    assert result.text.startswith("[Changed: modified one]")


async def test_redo_never_hides_what_the_user_saved_since(model, repo):
    async with session_with(sandbox_mode="overlay") as session:
        model.script(bash("echo run > src/a.txt; echo run > src/b.txt"), call("Undo"))
        await session.prompt("Go.")
        (repo / "src/a.txt").write_text("the user's\n")
        with pytest.raises(CakeError, match=r"src/a\.txt"):
            await session.revise("redo")
        await session.revise("apply")
    assert [(repo / f"src/{name}.txt").read_text() for name in "ab"] == ["the user's\n", "run\n"]


async def test_random_commands_go_back_to_any_earlier_state(model):
    dice = random.Random(2)
    names = ["src", "src/a.txt", "src/d", "src/d/e", "new", "new/f", "README.md"]
    verbs = ["rm -rf {}", "mkdir -p {}", "echo $RANDOM >> {}", "mv -T {} {}", "ln -s x {}"]
    verbs += ["chmod 750 {}", "cp -rT {} {}", "rm -rf {0}; mkdir {0}"]
    async with session_with(sandbox_mode="overlay") as session:
        states = {}
        for _ in range(5):
            for _ in range(3):
                parts = (dice.choice(verbs).format(*dice.sample(names, 2)) for _ in range(3))
                before = await look(session)
                await session.call("Bash", {"command": "; ".join(parts)})
                if not (latest := (await session.moments())[-1]).is_prompt:
                    states[latest.id] = before
            if standing := [each.id for each in await session.moments() if not each.is_prompt]:
                await session.rewind(
                    chosen := dice.choice(standing), files=True, conversation=False
                )
                assert await look(session) == states[chosen]
        assert len(states) > 5


async def test_undo_works_on_an_overlay_that_the_engine_mounts(model):
    options = {"sandbox_backend": "docker", "sandbox_image": require_image()}
    async with session_with(sandbox_mode="overlay", **options) as session:
        model.script(bash(COMMANDS[0]), bash(LOOK), bash(COMMANDS[3]), call("Undo"), bash(LOOK))
        await session.prompt("Go.")
    _, before, _, undone, after = (
        result.rpartition("[exit")[0] or result for result in model.results
    )
    assert "brought back src/b.txt" in undone and after == before


async def test_undo_leaves_what_a_call_beside_it_may_have_written(model, repo):
    wait = "until [ -e {} ]; do sleep 0.01; done"
    commands = {
        "A": f"touch /tmp/a; {wait.format('b')}; touch a",
        "B": f"{wait.format('/tmp/a')}; touch b; {wait.format('a')}",
    }
    b_has_ended = threading.Event()

    def child(request):
        name = next(m["content"] for m in request["messages"] if m["role"] == "user")[-1]
        turn = sum(m["role"] == "tool" for m in request["messages"])
        if turn == 0:
            return bash(commands[name])
        if name == "B":
            b_has_ended.set()
            return "Done."
        assert b_has_ended.wait(30)
        return call("Undo") if turn == 1 else "Done."

    model.script([call("Agent", task="A"), call("Agent", task="B")], *[child] * 5)
    async with session_with(sandbox_mode="overlay") as session:
        await session.prompt("Go.")
        assert "./b f" in await look(session)


def test_the_command_line_takes_staged_calls_back_by_path(model, user, repo):
    model.script(bash("echo 1 > one"), bash("mkdir d; echo 2 | tee one d/two d/three"))
    user.cake("--sandbox-mode", "overlay", "Go.")

    def staged():
        return user.cake("diff", "--name-status").stdout.split()[1::2]

    user.cake("undo", "--commands", "1", "--", "d/two")
    assert staged() == ["d/three", "one"]
    user.cake("undo", "--commands", "2")
    assert staged() == []
    user.cake("--continue", "Look.")
    user.cake("undo", "--redo", "--", "d/three")
    user.cake("apply")
    assert (repo / "d/three").read_text() == "2\n" and not (repo / "one").exists()
