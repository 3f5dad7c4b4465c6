"""What each release stored opens whole."""

import json
from pathlib import Path

import pytest

from tests.released.stored import Home, unpack
from tests.support.user import CAKE


@pytest.fixture(params=["0.1.0"])
def home(request, tmp_path, model):
    folder = tmp_path / "stored"
    folder.mkdir()
    unpack(Path(__file__).with_name(f"{request.param}.tar.gz"), folder)
    return Home(folder, CAKE, model)


def changed(home, session):
    files = json.loads(home.cake("diff", session, "--json"))["files"]
    return {file["path"]: file["status"] for file in files}


def test_a_session_resumes_with_its_conversation_and_notes(home, model):
    session = home.session("edit directly")
    assert "assistant: I edited it." in home.cake("replay", session)
    home.cake("--resume", session, "go on")
    sent = json.dumps(model.requests[0]["messages"])
    for part in ("edit directly", "git commit -qm Edit", "I edited it.", "go on"):
        assert part in sent
    assert len(model.results) == 2
    assert "Tests need no network." in home.cake("memory")


@pytest.mark.parametrize("later_run", [False, True])
def test_a_snapshot_undoes_and_redoes(home, model, later_run):
    session = home.session("edit directly")
    if later_run:
        home.cake("exec", "--", "echo later > later.txt")
    assert changed(home, session) == {".env": "deleted", "a.txt": "modified", "new.txt": "added"}
    home.cake("undo", session)
    assert home.run("cat", "a.txt", ".env") == "one\nA=1\n"
    assert home.run("git", "log", "--format=%s") == "Start\n"
    assert home.run("git", "status", "--short") == "?? later.txt\n" * later_run
    home.run("git", "fsck", "--strict")
    home.cake("undo", session, "--redo")
    assert home.run("cat", "a.txt", "new.txt") == "one\nedited\nnew\n"
    assert home.run("git", "log", "--format=%s") == "Edit\nStart\n"


@pytest.mark.parametrize("resumed", [False, True])
def test_an_overlay_applies_and_is_undone(home, resumed):
    session = home.session("stage a change")
    if resumed:
        home.cake("--resume", session, "go on")
    staged = {"b.txt": "modified", "docs/faq.md": "added", "docs/guide.md": "deleted"}
    assert changed(home, session) == staged
    home.cake("apply", session)
    assert home.run("sh", "-c", "cat b.txt docs/*") == "two\nstaged\nfaq\n"
    home.cake("undo")
    assert home.run("sh", "-c", "cat b.txt docs/*") == "two\nguide\n"


def test_trust_holds_until_the_files_change(home):
    home.cake("trust", "--check")
    assert "77" in home.cake("config")
    (home.project / ".cake/settings.toml").write_text("[limits]\nmax_turns = 78\n")
    shown = home.run("sh", "-c", f"! {CAKE} trust --check 2>&1")
    assert "-max_turns = 77" in shown and "+max_turns = 78" in shown


def test_approvals_and_schedules_are_listed(home):
    assert (
        home.cake("rules") == "1. command make deploy (reaching deploy.test)\n2. host docs.test\n"
    )
    listed = home.cake("schedule", "list")
    for part in ("nightly", "0 3 * * *", "Europe/Oslo", "mend the tests"):
        assert part in listed
