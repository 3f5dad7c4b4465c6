"""What a command's result says that it changed, and the tool that takes it back."""

import re

import pytest

from cake.core.changes.authorship import Authorship
from tests.support.agent import run_task, session_with
from tests.support.model import bash, call

everywhere = pytest.mark.parametrize("mode", ["bind", "overlay", "ephemeral"])
in_both = pytest.mark.parametrize("mode", ["bind", "overlay"])


def offered(model):
    return [tool["function"]["name"] for tool in model.requests[-1]["tools"]]


@everywhere
async def test_a_mistake_is_named_and_taken_back(model, repo, mode):
    (repo / "notes.txt").write_text("mine\n")
    mistake = bash("rm notes.txt; echo more >> README.md; echo new > new.txt")
    model.script(bash("echo kept > kept.txt"), mistake, bash("git status -s"), call("Undo"))
    model.script(bash("cat kept.txt notes.txt README.md; ls new.txt"))
    await run_task(sandbox_mode=mode)
    _, account, looked, undone, after = model.results
    changed, deleted, footer = account.split("\n")
    assert changed == "[Changed: added new.txt; modified README.md; deleted notes.txt]"
    assert "in no commit: notes.txt" in deleted and "Undo" in deleted
    assert re.fullmatch(r"\[exit:0 \| \d+ms]", footer)
    assert "Changed" not in looked
    assert "brought back notes.txt" in undone and "removed new.txt" in undone
    assert after.startswith("kept\nmine\n# project\nls: cannot access")


@in_both
async def test_the_account_of_many_files_is_short(model, repo, mode):
    make = "mkdir -p out node_modules/x; touch package.json {out,node_modules/x}/{1..200} f{1..20}"
    model.script(bash(make), bash("rm f{1..20}; git add package.json; git commit -qm x"))
    await run_task(sandbox_mode=mode)
    assert "out/ (200 files)" in model.results[0] and "node_modules/" in model.results[0]
    assert "git moved refs/heads/" in model.results[1]
    assert max(map(len, model.results)) < 400


@in_both
async def test_undo_reaches_only_the_callers_calls_in_this_prompt(model, repo, mode):
    async with session_with(sandbox_mode=mode) as session:
        model.script(bash("echo 1 > earlier"), "Done.")
        await session.prompt("One.")
        model.script(call("Undo"), bash("echo 2 > own"), call("Agent", task="Help."))
        model.script(call("Undo"), bash("echo 3 > childs"), "Helped.")
        model.script(call("Undo"), call("Undo"), bash("ls"))
        await session.prompt("Two.")
    _, too_early, _, _, undone, nothing_left, listed = model.results
    assert too_early.startswith("Error") and nothing_left.startswith("Error")
    assert "removed own" in undone
    assert listed.split()[:-3] == ["README.md", "childs", "earlier"]


@in_both
async def test_the_models_own_command_and_undo_do_not_stand_in_writes_way(model, repo, mode):
    read, write = call("Read", path="README.md"), call("Write", path="README.md", content="new\n")
    model.script(read, bash("sed -i s/project/x/ README.md"), write, call("Undo", steps=2))
    model.script(call("Write", path="README.md", content="newer\n"), bash("rm README.md"))
    model.script(call("Write", path="README.md", content="newest\n"))
    await run_task(sandbox_mode=mode)
    assert [result for result in model.results if result.startswith("Error")] == []


@in_both
async def test_a_command_does_not_vouch_for_a_save_before_it(model, repo, mode):
    def save(_):
        (repo / "README.md").write_text("# project\nmine\n")
        return bash("sed -i s/project/x/ README.md")

    model.script(call("Read", path="README.md"), save, call("Write", path="README.md", content=""))
    await run_task(sandbox_mode=mode)
    assert "\n+mine" in model.results[-1]


async def test_undo_keeps_the_users_save_and_background_processes(model, repo):
    def save(_):
        (repo / "saved.txt").write_text("mine\n")
        return bash("echo x > made.txt; sleep 60 >/dev/null 2>&1 & echo $! > /tmp/pid")

    model.script(bash("true"), save, call("Undo"), bash("kill -0 $(cat /tmp/pid) && echo alive"))
    await run_task()
    assert "saved.txt" not in model.results[1] and model.results[3].startswith("alive")
    assert (repo / "saved.txt").exists() and not (repo / "made.txt").exists()


async def test_undo_is_absent_under_read_only(model, repo):
    await run_task()
    assert "Undo" in offered(model)
    await run_task(sandbox="read-only")
    assert "Undo" not in offered(model)


def test_a_direct_command_gets_no_account(model, user, repo):
    assert user.cake("exec", "--", "touch made; echo out").stdout == "out\n"


async def test_undo_leaves_and_names_a_path_of_uncertain_author(model, repo, monkeypatch):
    def author(_self, _store, change, *_):
        return "uncertain" if change.path.endswith("/doubt") else "run"

    monkeypatch.setattr(Authorship, "_author", author)
    model.script(bash("touch sure doubt"), call("Undo"))
    await run_task()
    assert "added sure; by this command or by the user: doubt" in model.results[0]
    assert "the user may have written them: doubt" in model.results[1]
    assert (repo / "doubt").exists() and not (repo / "sure").exists()
