import json
import os

import pytest

from cake.core.changes.results import Conflict
from cake.core.changes.review import Review
from cake.core.changes.store.records import changes_dir
from cake.core.changes.tracker import Tracker, forget, has_any_pending, has_pending
from cake.errors import CakeError, SetupError
from cake.presentation.changes import summary_lines
from cake.store.files import write_private
from cake.store.sessions import FORMAT_VERSION, session_path
from tests.core.changes.rig import sh

each_backend = pytest.mark.parametrize("backend", ["native", "docker"])


def leftovers(rig):
    return list((changes_dir() / rig.project.key / "sessions").iterdir())


@each_backend
def test_a_recreated_folder_shows_its_deletions(plain):
    plain.sh("mkdir -p d/sub; touch d/old d/sub/old")
    summary = plain.staged("rm -r d; mkdir d; touch d/new")
    assert plain.statuses() == {"d/new": "added", "d/old": "deleted", "d/sub/old": "deleted"}
    assert summary.changed == 3
    assert "cake apply" in summary_lines(summary)[-1]
    plain.review.apply()
    assert plain.sh("ls -A d") == "new\n"
    assert not has_pending(plain.project, plain.session)


@each_backend
def test_ephemeral_keeps_nothing(rig):
    before = rig.tree()
    summary = rig.staged("rm README.md; git commit -qam Gone", mode="ephemeral")
    assert "Not kept" in summary_lines(summary)[0]
    assert rig.tree() == before
    assert leftovers(rig) == []


def test_a_crashed_ephemeral_layer_is_removed_by_the_next_run(plain):
    plain.killed("touch file", "ephemeral")
    with pytest.raises(CakeError, match="no staged changes"):
        plain.review.apply()
    plain.direct("true")
    assert leftovers(plain) == []


@each_backend
def test_an_overlay_survives_and_a_fork_is_its_own(plain):
    plain.sh("mkdir d; touch d/old gone")
    plain.staged("rm -r d gone; mkdir d; echo 1 > d/f; chmod 500 d", session="first")
    plain.staged("echo 2 >> d/f; ls . d", session="fork", fork_of="first")
    assert plain.output == ".:\nd\n\nd:\nf\n"
    plain.staged("cat d/f", session="first")
    assert plain.output == "1\n"
    assert plain.tracker("overlay", "first").pending() == 4
    Review(plain.project, "fork").apply()
    assert plain.sh("cat d/*") == "1\n2\n"
    assert has_pending(plain.project, "first")


@pytest.mark.parametrize("mode", ["bind", "ephemeral"])
def test_staged_work_is_not_resumed_in_another_mode_or_forgotten(plain, mode):
    plain.staged("touch f", session="s")
    with pytest.raises(SetupError, match="staged changes"):
        plain.tracker(mode, "s")
    with pytest.raises(CakeError, match="cake apply s"):
        forget(plain.project, "s")
    with pytest.raises(CakeError, match="cake discard"):
        plain.review.undo()
    assert has_any_pending(plain.project)
    plain.review.discard()
    assert not has_any_pending(plain.project)
    assert leftovers(plain) == []


def test_a_mounted_overlay_is_locked(plain):
    plain.staged("touch f", session="s")
    tracker = plain.tracker("overlay", "s")
    for action in (plain.review.apply, plain.review.discard):
        with pytest.raises(CakeError, match="still open"):
            action()
    with pytest.raises(SetupError, match="another cake"):
        plain.tracker("overlay", "s")
    tracker.close()
    plain.review.apply()


@each_backend
def test_the_users_edits_are_merged_and_never_shown_as_the_runs(plain):
    plain.sh("seq 10 | tee early late")
    plain.staged("sed -i 1s/.*/run/ early", session="s")
    plain.sh("echo mine | tee -a early late")
    plain.staged("sed -i 10s/.*/run/ late", session="s")
    assert b"+mine" not in plain.review.patch()
    assert b"-mine" not in plain.review.patch()
    plain.review.apply()
    assert plain.read("early") == plain.sh("echo run; seq 2 10; echo mine")
    assert plain.read("late") == plain.sh("seq 9; echo run; echo mine")


@each_backend
def test_a_conflict_applies_nothing_and_keeps_both_versions(plain):
    plain.sh("echo base > f")
    plain.staged("echo run > f; touch other")
    plain.sh("echo mine > f")
    with pytest.raises(Conflict) as caught:
        plain.review.apply()
    assert caught.value.paths == ["f"]
    assert plain.sh("ls; cat f") == "f\nmine\n"
    assert b"+run" in plain.review.patch()
    plain.review.discard(["f"])
    plain.review.apply()
    assert plain.sh("ls; cat f") == "f\nother\nmine\n"


def test_what_the_run_never_saw_is_not_deleted(plain):
    plain.sh("mkdir d e; touch d/old; echo 1 > e/f")
    plain.staged("rm -r d; echo run > e/f", session="s")
    plain.sh("touch d/mine; echo mine > e/f")
    plain.staged("rm -r e", session="s")
    with pytest.raises(Conflict) as caught:
        plain.review.apply()
    assert caught.value.paths == ["e/f"]
    plain.review.apply(["d"])
    assert plain.sh("ls d") == "mine\n"


@pytest.mark.parametrize("run", ["rm -r d", "rm -r d; mkdir -p d/sub"])
def test_one_file_of_a_deleted_folder_can_be_discarded(plain, run):
    plain.sh("mkdir -p d/sub; touch d/a d/sub/keep d/sub/b")
    plain.staged(run, session="s")
    plain.review.discard(["d/sub/keep"])
    plain.staged("find d -type f", session="s")
    assert plain.output == "d/sub/keep\n"
    plain.review.apply()
    assert plain.sh("find d -type f") == "d/sub/keep\n"


@each_backend
def test_a_dependency_folder_is_staged_like_any_other(plain):
    plain.sh("mkdir -p node_modules/a; touch package.json node_modules/a/old node_modules/kept")
    before = plain.tree()
    plain.staged("rm -r node_modules/a; echo 1 > node_modules/kept", "touch node_modules/new")
    plain.review.apply()
    assert plain.sh("ls node_modules; cat node_modules/kept") == "kept\nnew\n1\n"
    plain.review.undo()
    assert plain.tree() == before


@each_backend
def test_other_writable_folders_are_staged_and_files_are_warned_of(plain, user):
    sh(user.home, "mkdir extra; touch single")
    plain.writable = (user.home / "extra",)
    plain.staged("touch ../extra/f")
    assert os.listdir(user.home / "extra") == []
    plain.review.apply()
    assert os.listdir(user.home / "extra") == ["f"]
    tracker = Tracker(plain.project, "t", "overlay", [plain.root, user.home / "single"])
    assert tracker.warnings == [
        f"writes to {user.home}/single are not staged: only a folder can be"
    ]
    tracker.close()


def test_a_data_folder_inside_the_project(plain, monkeypatch):
    monkeypatch.setenv("CAKE_DATA_DIR", str(plain.root / "data"))
    with pytest.raises(SetupError, match="CAKE_DATA_DIR"):
        plain.tracker("overlay")
    assert plain.direct("touch f").changed == 1


def test_a_deleted_folder_can_be_applied_file_by_file(plain):
    plain.sh("mkdir -p d/sub; touch d/sub/f")
    plain.staged("rm -r d")
    plain.review.apply(["d/sub/f"])
    assert plain.statuses() == {"d/sub": "deleted"}
    plain.review.apply()
    assert plain.sh("ls") == ""


def test_an_unattended_runs_overlay_has_to_be_named(plain):
    plain.staged("touch mine")
    plain.staged("touch unseen")
    meta = {"type": "session_meta", "format_version": FORMAT_VERSION, "kind": "unattended"}
    write_private(session_path(plain.session), json.dumps(meta).encode())
    assert plain.statuses() == {"mine": "added"}
    plain.review.apply()
    with pytest.raises(CakeError, match="has to be named"):
        plain.review.discard()
    Review(plain.project, plain.session).apply()
    plain.review.undo()
    assert plain.sh("ls") == "mine\n"


@pytest.mark.parametrize("action", ["apply", "discard"])
def test_a_file_cannot_be_picked_from_a_folder_that_became_a_file(plain, action):
    plain.sh("mkdir d; touch d/f")
    plain.staged("rm -r d; touch d")
    with pytest.raises(CakeError, match="name the whole folder"):
        getattr(plain.review, action)(["d/f"])
