"""When snapshots are taken and shared, and that undo loses nothing by it."""

import asyncio

import pytest

from cake import api
from cake.agent import snapshots
from cake.agent.start import open_session
from cake.config.project import find_project
from cake.core.changes.review import Review
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.watch import Inotify
from tests.support.agent import session_with
from tests.support.model import bash
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def long_rest(monkeypatch):
    monkeypatch.setattr(snapshots, "REST_SECS", 600)


@pytest.fixture
def scans(monkeypatch):
    made, snapshot = [], ChangeHistory.snapshot
    monkeypatch.setattr(
        ChangeHistory, "snapshot", lambda *a, **k: made.append(1) or snapshot(*a, **k)
    )
    return made


async def test_calls_that_only_look_scan_twice_in_all(repo, model, scans):
    async with open_session(api.Options(), kind="exec") as session:
        workspace = api.Workspace(session)
        await session.call("Read", {"path": "README.md"})
        assert not scans
        for number in range(5):
            await workspace.run(f"echo {number}")
    assert len(scans) == 2


async def test_calls_that_write_scan_twice_in_all_too(repo, model, scans):
    async with api.open_workspace() as workspace:
        for number in range(5):
            await workspace.run(f"mkdir -p a/{number}; echo {number} | tee README.md a/{number}/f")
    assert len(scans) == 2
    Review(find_project()).undo()
    assert (repo / "README.md").read_text() == "3\n" and not (repo / "a/4").exists()


async def test_each_command_that_writes_is_undone_alone(repo, model):
    async with api.open_workspace() as workspace:
        for command in ("ls", "touch one", "pwd", "touch two", "true"):
            await workspace.run(command)
        assert "touch two" in "".join(await workspace.undo())
    assert (repo / "one").exists() and not (repo / "two").exists()


async def test_an_edit_between_commands_is_not_the_runs(repo, model):
    async with api.open_workspace() as workspace:
        await workspace.run("ls")
        (repo / "README.md").write_text("mine")
        assert not (await workspace.changes())["files"]
        await workspace.run("pwd")
        (repo / "README.md").write_text("mine again")
        await workspace.run("rm README.md")
        await workspace.undo()
    assert (repo / "README.md").read_text() == "mine again"


async def test_a_write_that_nobody_heard_is_undone_too(repo, model, monkeypatch):
    monkeypatch.setattr(Inotify, "events", lambda *_: iter(()))
    async with api.open_workspace() as workspace:
        await workspace.run("rm README.md")
        await workspace.run("ls")
        await workspace.undo()
    assert (repo / "README.md").exists()


async def test_an_idle_workspace_does_not_hold_up_undo(repo, model, monkeypatch):
    monkeypatch.setattr(snapshots, "REST_SECS", 0)
    async with api.open_workspace() as workspace:
        await workspace.run("touch new")
        await workspace.run("ls")
        lock = ChangeHistory(find_project().key).session(workspace.session_id).lock
        async with asyncio.timeout(30):
            while lock.is_held():
                await asyncio.sleep(0.01)
        Review(find_project()).undo()
    assert not (repo / "new").exists()


async def test_a_command_that_wrote_can_be_undone_from_outside_at_once(repo, model):
    async with api.open_workspace() as workspace:
        await workspace.run("touch new")
        Review(find_project()).undo()
    assert not (repo / "new").exists()


async def test_an_edit_after_a_background_process_has_ended_is_not_the_runs(repo, model):
    def edit_once_it_has_ended(_):
        (repo / "go").touch()
        wait_until(lambda: not session.resources.sandbox.current.lingers)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
        (repo / "README.md").write_text("mine")
        return "Done."

    loop = asyncio.get_running_loop()
    model.script(bash("(until rm go; do sleep .01; done; touch late) &"), edit_once_it_has_ended)
    async with session_with() as session:
        await session.prompt("Go.")
    Review(find_project()).undo()
    assert (repo / "README.md").read_text() == "mine" and not (repo / "late").exists()


async def test_calls_in_an_overlay_scan_only_after_the_user_has_saved(repo, model, scans):
    async with api.open_workspace(options=api.Options(sandbox_mode="overlay")) as workspace:
        for number in range(5):
            await workspace.run(f"echo {number} > new")
        assert len(scans) == 2
        (repo / "README.md").write_text("mine\n")
        await workspace.run("echo staged >> README.md")
        assert b"\n mine\n+staged\n" in await workspace.patch()
        assert len(scans) == 3


async def test_an_overlay_that_has_rested_is_scanned_again(repo, model, scans, monkeypatch):
    async with api.open_workspace(options=api.Options(sandbox_mode="overlay")) as workspace:
        await workspace.run("ls")
        monkeypatch.setattr(snapshots, "REST_SECS", 0)
        await workspace.run("ls")
        await workspace.run("ls")
        assert len(scans) == 3
