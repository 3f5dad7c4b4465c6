"""What the user, or another cake, changes while a prompt runs."""

import os
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.core.changes import observer, watch
from cake.core.changes.results import Stopped
from cake.core.changes.review import Review
from cake.core.changes.store.history import ChangeHistory
from cake.presentation.changes import revise, summary_lines
from tests.core.changes.rig import Rig
from tests.core.changes.test_git import COMMIT, REFRESH, subjects

FLOOD = "for i in $(seq $(cat /proc/sys/fs/inotify/max_queued_events)); do echo >> log; done"


def authors(rig):
    """Of the latest step's writes to each path."""
    step, found = next(ChangeHistory.of(rig.project).session(rig.session).steps()), {}
    for call in step.calls:
        for change, author in call.writes:
            found.setdefault(step.roots.shown(change.path), set()).add(author)
    return found


def prompt(rig, *turns, lingers=lambda: False):
    """One prompt, in which the user and the run take turns. The user starts."""
    tracker = rig.tracker(lingers=lingers)
    tracker.begin("turns")
    for users, command in zip(turns[::2], [*turns[1::2], None], strict=False):
        rig.sh(users)
        if command is not None:
            with tracker.writing():
                rig.sh(command)
    summary = tracker.finish()
    tracker.close()
    return summary


def test_the_users_work_between_commands_stays(plain):
    plain.sh("mkdir d; echo 1 | tee edited gone d/moved")
    summary = prompt(
        plain,
        *("echo 2 > edited", "mkdir new; touch new/run"),
        *("rm gone; mv d e; touch new/mine", "touch e/run"),
        "echo 3 > edited",
    )
    assert plain.statuses() == {"e/run": "added", "new/run": "added"}
    assert any("--any-author" in line and "new/mine" in line for line in summary_lines(summary))
    plain.review.undo()
    assert plain.sh("find * -type f | sort; cat edited") == "e/moved\nedited\nnew/mine\n3\n"
    Review(plain.project, any_author=True).undo()
    assert plain.sh("find * -type f | sort") == "d/moved\nedited\ngone\n"


@pytest.mark.parametrize(
    "run", ["rm a b", "git checkout -q . && git clean -qf", "echo x | tee a b"]
)
def test_work_that_the_user_did_during_the_prompt_comes_back(rig, run):
    rig.sh(COMMIT.format("a"))
    prompt(rig, "echo mine | tee a b", run)
    rig.review.undo()
    assert rig.sh("cat a b") == "mine\nmine\n"


def test_turns_on_one_file_are_merged(plain):
    plain.sh("seq 10 > f")
    prompt(plain, "", "sed -i 1d f", "echo mine >> f", "sed -i 3d f", "echo more >> f")
    plain.review.undo()
    assert plain.read("f") == plain.sh("seq 10; echo mine; echo more")


@pytest.mark.parametrize("limit", [None, "MAX_READS", "MAX_READ_BYTES", "MAX_HELD_BYTES"])
def test_turns_that_cannot_be_merged_leave_the_users(plain, monkeypatch, limit):
    if limit:
        monkeypatch.setattr(observer, limit, 0)
    plain.sh("echo old > f")
    prompt(plain, "", "echo run > f", "echo mine > f")
    assert not plain.review.undo().is_complete
    assert plain.read("f") == "mine\n"


def test_a_large_edit_of_the_users_comes_back(plain, monkeypatch):
    monkeypatch.setattr(observer, "MAX_READ_BYTES", 0)
    plain.sh("echo old | tee a b")
    prompt(plain, "echo mine | tee a b", "rm b")
    plain.review.undo()
    assert plain.sh("cat a b") == "mine\nmine\n"


def test_a_refreshed_index_does_not_stop_the_undo(rig):
    prompt(rig, "", COMMIT.format("run"), REFRESH.format(1))
    rig.review.undo()
    assert (subjects(rig), rig.sh("git status -s")) == (["Start"], "")


def test_undo_stops_at_a_prompt_whose_command_seemed_to_write_nothing(plain):
    plain.direct("touch run")
    prompt(plain, "touch mine", "true")
    with pytest.raises(Stopped):
        plain.review.undo()
    assert plain.sh("ls") == "mine\nrun\n"


@pytest.mark.parametrize("folder", [".tox", "node_modules"])
def test_undo_stops_at_a_prompt_that_wrote_only_where_no_copy_is_kept(plain, monkeypatch, folder):
    plain.sh(f"mkdir {folder}; touch package.json {folder}/f")
    plain.sh(f"head -c 4M /dev/urandom | split -b 100K - {folder}/part-")
    monkeypatch.setattr("cake.core.changes.store.content.free_bytes", lambda _: 4 << 20)
    plain.direct("touch earlier")
    prompt(plain, "", f"sleep 0.02; echo broken > {folder}/f")
    with pytest.raises(Stopped, match=folder):
        plain.review.undo()
    assert (plain.root / "earlier").exists()


@pytest.mark.parametrize("last", ["true", COMMIT.format("run")])
def test_the_users_commit_between_commands_stays(rig, last):
    same_blob = "echo mine > early; git add early"
    mine = "echo mine > mine; git add mine; git commit -qm mine mine"
    prompt(rig, REFRESH.format(1), same_blob, mine, last, REFRESH.format(2))
    rig.review.undo()
    assert (subjects(rig), rig.sh("git status -s")) == (["mine", "Start"], "")


def test_the_users_commit_keeps_the_objects_that_the_run_staged(rig):
    prompt(rig, "", "echo run > run; git add run", "git commit -qm mine")
    rig.review.undo()
    assert (subjects(rig), rig.sh("git show HEAD:run")) == (["mine", "Start"], "run\n")


def test_the_users_commit_on_top_of_the_runs_stays(rig):
    prompt(rig, "", COMMIT.format("run"), COMMIT.format("mine"))
    assert not rig.review.undo().is_complete
    assert subjects(rig)[0] == "mine"


def test_a_control_file_that_the_sandbox_defuses_is_no_conflict(plain):
    prompt(plain, "", "git init -q; git config core.pager x", "git config --unset core.pager")
    plain.review.undo()
    assert plain.sh("ls -A") == ""


@pytest.mark.parametrize("made_by_run", [False, True])
def test_the_files_of_a_moved_folder_are_known_to_be_gone(plain, made_by_run):
    make = "mkdir d; echo old > d/f"
    plain.sh("" if made_by_run else make)
    prompt(plain, "", make if made_by_run else "", "", "mv d e; mkdir d", "echo mine > d/f")
    plain.review.undo()
    assert plain.read("d/f") == "mine\n"


def test_a_command_that_ends_does_not_end_its_neighbours_turn(plain):
    tracker = plain.tracker(lingers=lambda: False)
    tracker.begin("two at once")
    with tracker.writing():
        with tracker.writing():
            plain.sh("touch first")
        plain.sh("touch second")
    tracker.close()
    plain.review.undo()
    assert plain.sh("ls") == ""


@pytest.mark.parametrize("users", ["true", "echo mine > f"])
def test_a_snapshot_serves_again_only_while_nobody_writes(plain, users):
    plain.sh("echo old > f")
    tracker = plain.tracker(lingers=lambda: False)
    tracker.begin("reads")
    expected = plain.sh(f"{users}; cat f")
    assert tracker.is_untouched() == (users == "true")
    tracker.begin("deletes")
    with tracker.writing():
        plain.sh("rm f")
    assert not tracker.is_untouched()
    tracker.close()
    assert revise(plain.review, "undo")[0].startswith('Undid "deletes"')
    assert plain.read("f") == expected


def test_another_cakes_changes_between_commands_are_its_own(plain):
    first = plain.tracker(session="first", lingers=lambda: False)
    first.begin("first")
    prompt(plain, "", "touch second")
    with first.writing():
        plain.sh("touch first")
    first.close()
    Review(plain.project, "first").undo()
    assert plain.sh("ls") == "second\n"


def test_beside_a_process_that_cannot_be_measured_a_write_is_uncertain(plain):
    prompt(plain, "touch early", "touch run", "touch late", lingers=lambda: True)
    assert authors(plain) == {"early": {"uncertain"}, "run": {"run"}, "late": {"uncertain"}}


@pytest.mark.parametrize("goes_on", [False, True])
def test_what_a_background_process_deletes_between_prompts_can_be_had_back(plain, goes_on):
    plain.sh("echo mine > f")
    tracker = plain.tracker(lingers=lambda: True)
    tracker.begin("starts it")
    plain.sh("touch run")
    assert "--any-author" in summary_lines(tracker.finish())[-1]
    plain.sh("rm f")
    if goes_on:
        tracker.begin("does nothing")
    tracker.close()
    Review(plain.project, any_author=True).undo()
    assert plain.sh("ls") == "f\nrun\n"


def test_a_prompt_that_ran_nothing_owns_nothing_however_much_the_user_wrote(plain):
    plain.direct("touch run")
    assert summary_lines(prompt(plain, f"{FLOOD}; touch mine")) == []
    plain.review.undo()
    assert plain.sh("ls") == "log\nmine\n"


def test_a_burst_loses_no_event(plain):
    plain.sh("seq 10 > f")
    prompt(plain, "", f"{FLOOD}; sed -i 1d f", "echo mine >> f")
    assert authors(plain)["f"] == {"run", "other"}
    plain.review.undo()
    assert plain.read("f") == plain.sh("seq 10; echo mine")


def test_after_an_overflow_the_call_is_uncertain_and_the_watcher_goes_on(plain, monkeypatch):
    tracker = plain.tracker(lingers=lambda: False)
    tracker.begin("floods")
    with monkeypatch.context() as patch, tracker.writing("1"):
        patch.setattr(watch, "MAX_QUEUED_BYTES", -1)
        plain.sh("mkdir d; touch d/lost")
    plain.sh("touch d/mine")
    with tracker.writing("2"):
        plain.sh("touch d/run")
    assert tracker.account("1").uncertain == ["d/lost"]
    tracker.close()
    found = authors(plain)
    assert (found["d/mine"], found["d/run"]) == ({"other"}, {"run"})


@pytest.mark.parametrize(("platform", "author"), [("linux", "uncertain"), ("darwin", "run")])
def test_without_watches_each_call_is_found_by_a_scan(plain, monkeypatch, platform, author):
    def refuse(self, path, fd):
        self.is_deaf = True

    monkeypatch.setattr(watch.Inotify, "watch", refuse)
    monkeypatch.setattr("cake.core.changes.recorder.sys", SimpleNamespace(platform=platform))
    prompt(plain, "touch early", "touch run", "touch late")
    assert authors(plain) == {"early": {"other"}, "run": {author}, "late": {"other"}}


def test_a_killed_run_keeps_its_calls_and_their_authors(plain):
    plain.session = "killed"
    if not (child := os.fork()):
        try:
            tracker = plain.tracker(session="killed", lingers=lambda: False)
            tracker.begin("killed")
            for name in ("one", "two"):
                plain.sh(f"touch mine-{name}")
                with tracker.writing(name, "killed", name):
                    plain.sh(f"touch {name}")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    plain.review.undo(commands=1)
    assert plain.sh("ls") == "mine-one\nmine-two\none\n"


def test_another_cakes_undo_during_a_command_is_not_the_commands(plain):
    plain.direct("touch theirs", session="other")
    tracker = plain.tracker(lingers=lambda: False)
    tracker.begin("runs")
    with tracker.writing("1", command="touch run"):
        Review(plain.project, "other").undo()
        plain.sh("touch run")
    tracker.close()
    assert authors(plain) == {"theirs": {"other"}, "run": {"run"}}


_PATHS = st.sampled_from(["a", "b", "a/a", "a/b", "b/a", "a/a/a"])
_FORMS = ["mkdir -p {0}", "echo $RANDOM >> {0}", "rm -r {0}", "mv -T {0} {1}", "chmod 700 {0}"]
_SCRIPTS = st.lists(st.tuples(st.sampled_from(_FORMS), _PATHS, _PATHS), max_size=4)


@settings(max_examples=40)
@given(st.lists(_SCRIPTS, min_size=2, max_size=4), st.sampled_from([0, 20]))
def test_nothing_of_the_run_escapes_while_the_user_touches_every_file(user, scripts, limit):
    start, *commands = (
        "".join(f"{form.format(*paths)} || true;" for form, *paths in each) for each in scripts
    )
    (root := user.home / "turns").mkdir()
    with Rig(root) as rig, pytest.MonkeyPatch.context() as patch:
        patch.setattr(observer, "MAX_READS", limit)
        rig.sh("mkdir a; echo 1 > a/b;" + start)
        before = rig.tree()
        touch = "find . -exec touch {} +"
        turns = [turn for command in commands for turn in (touch, command)]
        if prompt(rig, *turns, touch).changed:
            rig.review.undo()
        assert rig.tree() == before
