import os
import resource
import time

import pytest

from cake.core.changes import ending
from cake.core.changes.review import Review
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.store.records import changes_dir
from cake.errors import CakeError, SetupError
from cake.presentation.changes import Incomplete, revise, summary_lines
from tests.core.changes.rig import Rig, sh, tree

TEN_LINES = "seq 10 > text"


def test_only_the_runs_changes_are_reverted(rig):
    rig.sh("echo .env > .gitignore; echo KEY=1 > .env; echo mine > notes")
    rig.direct("sed -i s/1/2/ .env; rm README.md; cat > new <<END\nhello\nEND")
    rig.sh("echo more >> notes; echo later > later")
    assert rig.statuses() == {".env": "modified", "README.md": "deleted", "new": "added"}
    rig.review.undo()
    assert rig.sh("cat .env notes later README.md") == "KEY=1\nmine\nmore\nlater\n# project\n"
    assert not (rig.root / "new").exists()
    assert rig.statuses() == {}


def test_prompt_by_prompt_by_path_and_back(plain):
    plain.direct("echo 1 > a; echo 1 > b", "echo 2 > a; echo 2 > b")
    plain.review.undo(["a"])
    assert plain.sh("cat a b") == "1\n2\n"
    plain.review.undo()
    assert plain.sh("cat a b") == "1\n1\n"
    plain.review.undo()
    assert plain.sh("ls") == ""
    with pytest.raises(CakeError, match="nothing to undo"):
        plain.review.undo()
    for _ in range(3):
        plain.review.redo()
    assert plain.sh("cat a b") == "2\n2\n"
    with pytest.raises(CakeError, match="no undo to take back"):
        plain.review.redo()


def test_a_mistyped_path_undoes_nothing(plain):
    plain.direct("echo 1 > a")
    with pytest.raises(CakeError, match="no change at typo"):
        plain.review.undo(["a", "typo"])
    assert plain.read("a") == "1\n"


def test_later_edits_elsewhere_in_a_file_are_kept(plain):
    plain.sh(TEN_LINES)
    plain.direct("sed -i 1s/.*/run/ text")
    plain.sh("echo mine >> text; chmod +x text")
    assert "Merged with your edits: text" in revise(plain.review, "undo")
    assert plain.read("text") == plain.sh("seq 10; echo mine")
    assert os.access(plain.root / "text", os.X_OK)


@pytest.mark.parametrize(
    ("run", "user_does", "path"),
    [
        ("sed -i 1s/.*/run/ text", "sed -i 1s/.*/mine/ text", "text"),
        ("echo run > new", "echo mine >> new", "new"),
        ("rm text", "echo mine > text", "text"),
        ("echo run >> text", "rm text", "text"),
        ("rm text; mkdir text", "echo mine > text/mine", "text"),
        ("printf '\\0' >> text", "sed -i 1d text", "text"),
    ],
)
def test_a_conflict_leaves_that_path_and_undoes_the_rest(plain, run, user_does, path):
    plain.sh(TEN_LINES)
    plain.direct(f"{run}; echo 1 > other")
    plain.sh(user_does)
    before = plain.tree()
    with pytest.raises(Incomplete, match=f"changed since: {path}\n"):
        revise(plain.review, "undo")
    del before["other"]
    assert plain.tree() == before


def test_a_new_folder_stays_for_the_users_file(plain):
    plain.direct("mkdir d; echo 1 > d/run")
    plain.sh("echo mine > d/mine")
    plain.review.undo()
    assert plain.sh("ls d") == "mine\n"


def test_nothing_is_written_through_a_link(plain, user):
    (user.home / "outside").mkdir()
    plain.sh("mkdir d; echo 1 > d/file")
    plain.direct("rm d/file")
    plain.sh("rmdir d; ln -s ../outside d")
    assert not plain.review.undo().is_complete
    assert os.listdir(user.home / "outside") == []


def test_a_rewrite_that_keeps_size_and_time_is_seen(plain, monkeypatch):
    monkeypatch.setattr("cake.core.changes.store.scan.COARSEST_TICK_NS", 0)
    plain.sh("echo old > f; touch -d 2020-01-01 f")
    plain.direct("true")
    plain.direct("echo new 1<> f; touch -d 2020-01-01 f")
    plain.review.undo()
    assert plain.read("f") == "old\n"


def test_an_unchanged_tree_is_not_copied_again(plain):
    plain.sh("head -c 100000 /dev/urandom > f")
    for _ in range(3):
        assert plain.direct("touch f").changed == 0
    packs = changes_dir() / plain.project.key / "packs"
    assert sum(pack.stat().st_size for pack in packs.iterdir()) < 110_000


def test_hard_links_come_back_as_hard_links(plain):
    plain.sh("echo 1 > a; ln a b")
    plain.direct("rm a b")
    plain.review.undo()
    assert (plain.root / "a").samefile(plain.root / "b")


@pytest.mark.parametrize("version", [2, 4])
def test_tracked_and_hand_written_folders_are_work_whatever_their_name(rig, version):
    work = "node_modules/x target/x a/__pycache__/x env/x .venv/src/x build/x dist/x vendor/x"
    rig.sh(
        f"for f in {work} t/web/node_modules/x web/node_modules/x; do"
        " mkdir -p $(dirname $f); echo 1 > $f; done;"
        "touch {.,web}/package.json Cargo.toml target/CACHEDIR.TAG {env,.venv}/pyvenv.cfg;"
        f"git add node_modules target a t; git update-index --index-version {version}"
    )
    before = rig.tree()
    assert "Deleted 8 files that no commit holds" in summary_lines(rig.direct(f"rm {work}"))[1]
    assert sorted(rig.statuses()) == sorted(work.split())
    rig.review.undo()
    assert rig.tree() == before


def test_a_name_alone_hides_nothing_from_review(plain):
    plain.sh("mkdir env")
    plain.direct("mkdir venv .venv; touch venv/setup.py {env,.venv}/pyvenv.cfg .venv/setup.py")
    files = {file["path"]: file["flags"] for file in plain.review.summary()["files"]}
    assert files == {"env/pyvenv.cfg": [], "venv/setup.py": ["build script"]}


def test_a_planted_marker_does_not_take_a_folder_out_of_the_snapshot(plain):
    plain.sh("mkdir env; echo mine > env/prod")
    plain.direct("touch env/pyvenv.cfg", "rm -r env")
    plain.review.undo()
    assert plain.read("env/prod") == "mine\n"


def test_losing_its_marker_does_not_make_a_folders_files_the_runs(plain):
    plain.sh("mkdir node_modules; touch package.json node_modules/x")
    plain.direct("rm package.json")
    assert plain.statuses() == {"package.json": "deleted"}
    plain.review.undo()
    assert plain.sh("ls node_modules") == "x\n"


def test_a_dependency_folder_that_the_run_made_goes_and_comes_back(plain):
    plain.direct("mkdir -p .venv/lib; touch .venv/pyvenv.cfg; echo 1 > .venv/lib/x")
    after = plain.tree()
    plain.review.undo()
    assert plain.sh("ls -A") == ""
    plain.review.redo()
    assert plain.tree() == after


def test_a_tree_deeper_than_any_path_or_stack(plain):
    down = "for i in $(seq 11); do p=$(printf 'deep/%.0s' $(seq 100)); {}cd -P $p; done; "
    plain.sh(down.format("mkdir -p $p; ") + "echo bottom > file")
    plain.direct("rm -r deep")
    plain.review.undo()
    assert plain.sh(down.format("") + "cat file") == "bottom\n"


def test_locked_files_and_folders_stay_locked_and_come_back(plain):
    plain.sh("mkdir -p d/e; echo 1 > d/e/f; mkfifo pipe; chmod 000 d/e/f d/e d")
    before = plain.tree()
    assert plain.direct("true").changed == 0
    assert plain.tree() == before
    plain.direct("chmod -R u+rwx d; rm -r d pipe")
    plain.review.undo()
    assert plain.tree() == before


def test_every_writable_root_is_covered(plain, user):
    extra = user.home / "extra"
    sh(user.home, "mkdir extra; echo 1 > extra/f")
    plain.writable = (extra,)
    plain.direct("rm ../extra/f")
    assert plain.statuses() == {f"{extra}/f": "deleted"}
    plain.review.undo()
    assert (extra / "f").read_text() == "1\n"


def test_the_summary_names_deleted_files_that_no_commit_holds(rig):
    rig.sh("touch clean edited; git add .; git commit -qm More; echo 1 | tee edited staged loose")
    rig.sh("git add staged")
    lines = summary_lines(rig.direct("rm clean edited staged loose; touch made; rm made"))
    assert lines[1] == "Deleted 3 files that no commit holds: edited, loose, staged"
    assert lines[-1] == f"Next: cake diff {rig.session[:8]}, cake undo {rig.session[:8]}"


def test_a_full_disk_changes_nothing(plain):
    plain.sh("head -c 300000 /dev/urandom > z-large; echo 1 > a")
    start = plain.tree()
    plain.direct("rm z-large; echo 2 > a")
    after = plain.tree()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CakeError, match="nothing was changed: File too large"):
            plain.review.undo()
        plain.root.with_name("second").mkdir()
        with Rig(plain.root.with_name("second")) as second:
            for name in "abc":
                (second.root / name).write_bytes(os.urandom(90_000))
            with pytest.raises(SetupError, match="cannot take the snapshot"):
                second.tracker().begin("no room")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert plain.tree() == after
    plain.review.undo()
    assert plain.tree() == start


def test_a_killed_run_can_be_diffed_and_undone(rig):
    before = rig.tree()
    rig.killed("rm README.md; echo 1 > new")
    assert rig.statuses() == {"README.md": "deleted", "new": "added"}
    rig.review.undo()
    assert rig.tree() == before


def test_work_done_after_a_killed_run_is_not_the_runs(plain, monkeypatch):
    monkeypatch.setattr(ending, "GRACE_NS", 0)
    plain.killed("echo 1 > run")
    last_seen = (plain.root / "run").stat().st_ctime_ns
    marker = ChangeHistory(plain.project.key).session(plain.session).marker
    os.utime(marker, ns=(last_seen, last_seen))
    while plain.sh("touch mine") or (plain.root / "mine").stat().st_ctime_ns <= last_seen:
        time.sleep(0.001)
    plain.review.undo()
    assert plain.sh("ls") == "mine\n"
    Review(plain.project, any_author=True).undo()
    assert plain.sh("ls") == ""


def test_a_running_prompt_can_be_reviewed_but_not_undone(plain):
    first = plain.tracker()
    first.begin("first")
    running = Review(plain.project, plain.session)
    plain.sh("echo 1 > second")
    assert [file["path"] for file in running.summary()["files"]] == ["second"]
    with pytest.raises(CakeError, match="still running"):
        running.undo()
    first.close()


def test_sessions_are_undone_apart(plain):
    plain.direct("echo 1 > first", session="one")
    plain.direct("echo 1 > second", session="only")
    with pytest.raises(SetupError, match="several"):
        Review(plain.project, "on").undo()
    Review(plain.project, "one").undo()
    assert set(tree(plain.root)) == {".", "second"}


def test_sessions_that_took_turns_are_undone_newest_first(plain):
    for session, name in (("one", "a"), ("two", "b"), ("one", "c")):
        plain.direct(f"touch {name}", session=session)
    for left in ("a\nb\n", "a\n", ""):
        plain.review.undo()
        assert plain.sh("ls") == left


def test_nothing_is_deleted_through_a_link(plain, user):
    plain.sh("mkdir d")
    plain.direct("echo 1 > d/file")
    plain.sh("mv d ../outside; ln -s ../outside d")
    plain.review.undo()
    assert os.listdir(user.home / "outside") == ["file"]


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_run_that_ended_on_a_full_disk_can_be_undone(plain, goes_on):
    plain.sh("echo mine > f")
    tracker = plain.tracker()
    tracker.begin("fills the disk")
    plain.sh("rm f; head -c 200000 /dev/zero > large")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert "Cannot list the changes" in summary_lines(tracker.finish())[0]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    if goes_on:
        tracker.begin("does nothing")
    tracker.close()
    plain.review.undo()
    assert plain.sh("ls; cat f") == "f\nmine\n"
