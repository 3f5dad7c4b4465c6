"""Undo and redo over steps whose calls and authors the test decides."""

import sqlite3
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.core.changes.apply.actions import take_back
from cake.core.changes.results import Stopped
from cake.core.changes.review import Review
from cake.core.changes.roots import Roots
from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.store.snapshot import compare
from cake.core.changes.store.steps import CallStep, PathWrite
from cake.core.changes.summary import account_of
from cake.core.entries import Change
from cake.errors import CakeError
from cake.presentation.changes import Incomplete, revise, undo_arguments
from tests.core.changes.rig import Rig


def history_of(rig):
    return ChangeHistory.of(rig.project)


def prompt(rig, *calls, label="prompt", idle=False):
    """Each call is a script of the run's, or (author, script), or (author, script, caller)."""
    history, roots = history_of(rig), Roots.of(rig.root, [rig.root])
    root, made = roots.workspace, []
    with history.lock, Store(history.folder) as store:
        first = last = history.snapshot(store, roots, None)
        step = history.session("session").new_step(label, roots, first, first)
        for number, call in enumerate(calls):
            author, script, caller = ("run", call, "") if isinstance(call, str) else (*call, "")[:3]
            rig.sh(script)
            store.disk.close()
            now = history.snapshot(store, roots, None)
            changes = sorted(compare(store, [Change(root, last.roots[root], now.roots[root])]))
            writes = [PathWrite(change, author) for change in changes]
            made.append(CallStep(f"call-{number}", caller, script, now.taken, writes))
            last = now
        changes = sorted(compare(store, [Change(root, first.roots[root], last.roots[root])]))
        step = step._replace(changes=changes, calls=made, idle=idle)
        step.save()
        history.session("session").touch()
    return step


def taken_back(rig, count, caller=""):
    history = history_of(rig)
    session = history.session("session")
    with history.lock, Store(history.folder) as store:
        return take_back(history, store, session, next(session.steps()), caller, count)[0]


def test_commands_go_back_across_prompts_and_a_plain_undo_takes_the_rest(plain):
    prompt(plain, "echo 1 > f", "echo 2 >> f", "echo 3 >> f")
    prompt(plain, "echo 4 >> f", "true", ("other", "touch mine"), "echo 5 >> f")
    assert revise(plain.review, "undo", commands=1)[0] == 'Undid "echo 5 >> f": 1 modified.'
    with pytest.raises(CakeError, match="only 4 commands"):
        plain.review.undo(commands=5)
    assert plain.read("f") == "1\n2\n3\n4\n"
    plain.review.undo(commands=2)
    assert plain.read("f") == "1\n2\n"
    plain.review.undo()
    assert plain.sh("ls") == "mine\n"
    for _ in range(4):
        plain.review.redo()
    assert plain.read("f") == plain.sh("seq 5")


def test_a_file_that_lived_only_between_two_commands_can_be_had(plain):
    prompt(plain, "echo draft > f", "rm f")
    plain.review.undo(commands=1)
    assert plain.read("f") == "draft\n"


def test_rewind_goes_to_just_before_a_call_or_a_prompt(plain):
    prompt(plain, "touch a", "touch b", label="first")
    second = prompt(plain, "touch c", "true", "touch d", label="second")
    points = plain.review.points()
    assert [(point.label, point.paths) for point in points] == [
        *[("first", ["a", "b"]), ("touch a", ["a"]), ("touch b", ["b"])],
        *[("second", ["c", "d"]), ("touch c", ["c"]), ("touch d", ["d"])],
    ]
    plain.review.rewind_to(second.calls[1].time)
    assert plain.sh("ls") == "a\nb\nc\n"
    plain.review.rewind(points[2])
    assert plain.sh("ls") == "a\n"
    plain.review.rewind(points[0])
    assert (plain.sh("ls"), plain.review.points()) == ("", [])


def test_someone_elses_lines_between_the_runs_stay_and_are_not_in_the_diff(plain):
    plain.sh("seq 20 > f")
    prompt(plain, "sed -i 1d f", ("other", "sed -i s/10/mine/ f"), "echo run >> f")
    assert b"mine" not in plain.review.patch()
    assert plain.review.summary()["others"] == ["f"]
    plain.review.undo()
    assert plain.read("f") == plain.sh("seq 20 | sed s/10/mine/")
    Review(plain.project, any_author=True).undo()
    assert plain.read("f") == plain.sh("seq 20")


def test_the_users_version_returns_when_the_run_wrote_before_and_after_it(plain):
    prompt(plain, "echo run > f", ("other", "echo mine > f"), "echo again > f")
    assert not plain.review.undo().is_complete
    assert plain.read("f") == "mine\n"


def test_uncertain_paths_are_named_and_come_back(plain):
    prompt(plain, "touch run", ("uncertain", "echo mine > doubt"))
    assert plain.review.summary()["uncertain"] == ["doubt"]
    lines = revise(plain.review, "undo")
    assert lines[1:4] == [
        "  D doubt",
        "  D run",
        "May have been yours (`cake undo --redo -- PATH` brings one back): doubt",
    ]
    plain.review.redo(["doubt"])
    assert plain.sh("ls; cat doubt") == "doubt\nmine\n"
    plain.review.redo()
    assert plain.sh("ls") == "doubt\nrun\n"


def test_a_path_comes_back_from_an_earlier_undo(plain):
    prompt(plain, "touch a")
    prompt(plain, "mkdir d; touch d/b d/c")
    plain.review.undo()
    plain.review.undo()
    with pytest.raises(CakeError, match="no undo took anything at typo"):
        plain.review.redo(["a", "typo"])
    plain.review.redo(["d/b"])
    assert plain.sh("find * -type f") == "d/b\n"
    plain.review.redo(["a", "d"])
    assert plain.sh("find * -type f | sort") == "a\nd/b\nd/c\n"


MARKED = "<<<<<<< yours\nmine\n=======\ntaken\n>>>>>>> brought back\n"


@pytest.mark.parametrize(
    ("run", "since", "expected"),
    [
        ("sed -i 1d f", "echo mine >> f", {"f": "2\n3\nmine\n"}),
        ("echo taken >> f", "echo mine >> f", {"f": "1\n2\n3\n" + MARKED}),
        ("echo taken > g", "printf mine > g", {"g": MARKED}),
        ("echo taken > f", "rm f", {"f": "taken\n"}),
        ("printf 'a\\0' > f", "echo mine > f", {"f": "a\0", "f.newer": "mine\n"}),
        ("echo taken > g", "mkdir g; echo mine > g/h", {"g.redone": "taken\n", "g/h": "mine\n"}),
    ],
)
def test_a_path_comes_back_without_losing_a_newer_edit_of_it(plain, run, since, expected):
    plain.sh("seq 3 > f")
    prompt(plain, run)
    [path] = plain.statuses()
    plain.review.undo()
    plain.sh(since)
    assert plain.review.redo([path]).is_complete
    assert {name: plain.read(name) for name in expected} == expected


def test_redoing_a_deletion_never_takes_a_newer_edit(plain):
    plain.sh("echo old > f")
    prompt(plain, "rm f")
    plain.review.undo()
    plain.sh("echo mine > f")
    assert not plain.review.redo(["f"]).is_complete
    assert plain.read("f") == "mine\n"


def test_what_was_left_stops_the_next_undo_until_it_is_mended_or_skipped(plain):
    prompt(plain, "touch earlier")
    prompt(plain, "mkdir d; echo run > d/f; touch other")
    plain.sh("echo mine > d/f")
    for _ in range(2):
        assert not plain.review.undo().is_complete
        assert plain.sh("ls") == "d\nearlier\n"
    Review(plain.project, skip=True).undo()
    assert plain.sh("ls") == "d\n"
    plain.sh("echo run > d/f")
    assert plain.review.undo().is_complete
    assert plain.sh("ls") == ""


@pytest.mark.parametrize("commands", [None, 1])
def test_a_prompt_whose_changes_seem_someone_elses_is_not_passed_over(plain, commands):
    prompt(plain, "touch earlier")
    prompt(plain, ("other", "touch mine"), label="looks")
    with pytest.raises(CakeError, match=r'"looks" seems to be someone else.s: mine'):
        revise(plain.review, "undo", commands=commands)
    assert plain.review.summary(last=True)["others"] == ["mine"]
    Review(plain.project, skip=True).undo(commands=commands)
    assert plain.sh("ls") == "mine\n"


def test_a_prompt_that_wrote_nothing_is_not_in_the_way(plain):
    prompt(plain, "touch earlier")
    prompt(plain, "true")
    prompt(plain, ("other", "touch mine"), idle=True)
    plain.review.undo()
    assert plain.sh("ls") == "mine\n"


@pytest.mark.parametrize("more", ["true", "touch other"])
def test_a_write_in_a_folder_without_a_copy_is_named_and_not_passed_over(plain, more):
    plain.sh("mkdir -p node_modules/x; touch package.json node_modules/x/f")
    prompt(plain, "touch earlier")
    step = prompt(plain, more)
    plain.sh("sleep 0.02; echo broken > node_modules/x/f")
    step._replace(before=step.before._replace(not_kept=(f"{plain.root}/node_modules",))).save()
    with pytest.raises(CakeError, match=r"copy was kept.* node_modules"):
        revise(plain.review, "undo")
    assert plain.sh("ls") == "earlier\nnode_modules\npackage.json\n"


def test_a_damaged_record_is_not_passed_over(plain):
    prompt(plain, "touch earlier")
    prompt(plain, "touch later").file.write_bytes(b"damaged")
    with pytest.raises(Stopped, match="damaged"):
        plain.review.undo()
    assert plain.sh("ls") == "earlier\nlater\n"
    Review(plain.project, skip=True).undo()
    assert plain.sh("ls") == "later\n"


def test_files_come_back_although_the_snapshot_around_them_is_damaged(rig):
    step = prompt(rig, "git rm -q README.md; git commit -qm Gone")
    listing = step.before.roots[str(rig.root)].ref
    with (history_of(rig).folder / "packs" / listing[0]).open("r+b") as pack:
        pack.seek(listing[1])
        pack.write(bytes(8))
    assert rig.review.undo().left_paths == [".git"]
    assert rig.read("README.md") == "# project\n"


def test_git_settings_go_back_key_by_key(rig):
    prompt(rig, "git config pull.rebase true", ("other", "git config core.editor mine"))
    rig.sh("git config alias.st status")
    assert rig.review.undo().is_complete
    settings = rig.sh("git config --local --list").split()
    assert {"core.editor=mine", "alias.st=status"} <= set(settings)
    assert "pull.rebase=true" not in settings


def test_nothing_is_taken_that_could_not_be_brought_back(plain, monkeypatch):
    prompt(plain, "echo run > f; echo run > g", ("uncertain", "echo mine >> f"))
    monkeypatch.setattr(Packer, "has_room", lambda _, size: size < 6)
    assert plain.review.undo().left_paths == ["f"]
    assert plain.sh("ls") == "f\n"


def sql(statement, ending="db.close()"):
    code = (
        "import os, sqlite3, sys; db = sqlite3.connect('app.db', isolation_level=None); "
        f"db.executescript('pragma journal_mode=wal; {statement}'); {ending}"
    )
    return [sys.executable, "-c", code]


def rows(rig):
    database = sqlite3.connect(rig.root / "app.db")
    found = [value for (value,) in database.execute("select * from t")]
    database.close()
    return found


@pytest.fixture
def database(plain):
    subprocess.run(sql("create table t(x)"), check=True)
    prompt(plain, subprocess.list2cmdline(sql("insert into t values (1)")) + "; touch other")
    return plain


def test_an_open_database_is_left_whole_and_undone_once_it_is_closed(database):
    holder = sql("select * from t", "print(flush=True); sys.stdin.read(); db.close()")
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        with pytest.raises(Incomplete, match=rf"open for writing: app.db .*pid {program.pid}"):
            revise(database.review, "undo")
        assert database.sh("ls") == "app.db\napp.db-shm\napp.db-wal\n"
    assert rows(database) == [1]
    assert database.review.undo().is_complete
    assert rows(database) == []


def test_a_database_is_not_put_back_under_a_newer_log(database):
    subprocess.run(sql("insert into t values (2)", "os._exit(0)"), check=True)
    assert not database.review.undo().is_complete
    assert rows(database) == [1, 2]


def test_naming_a_database_takes_its_log_too(plain):
    subprocess.run(sql("create table t(x)"), check=True)
    prompt(plain, subprocess.list2cmdline(sql("insert into t values (1)", "os._exit(0)")))
    plain.review.undo(["app.db-wal"])
    assert plain.sh("ls") == "app.db\n"
    plain.review.redo(["app.db-wal"])
    assert rows(plain) == [1]


def test_the_model_takes_back_only_its_own_calls_and_no_doubtful_path(plain):
    prompt(plain, "touch earlier")
    prompt(plain, "touch a", ("uncertain", "touch doubt"), "touch b", ("run", "touch c", "sub"))
    with pytest.raises(CakeError, match="only 3 calls"):
        taken_back(plain, 4)
    [left] = taken_back(plain, 2).left
    assert (left["kind"], left["paths"]) == ("maybe_the_users", ["doubt"])
    taken_back(plain, 1)
    with pytest.raises(CakeError, match="no call of yours"):
        taken_back(plain, 1)
    assert plain.sh("ls") == "c\ndoubt\nearlier\n"
    plain.review.undo()
    assert plain.sh("ls") == "earlier\n"


def test_an_account_names_what_no_commit_holds_but_no_moved_file(rig):
    rig.sh("echo 1 > loose; echo 2 > moves")
    step = prompt(rig, "rm loose README.md; mv moves moved; touch new; git branch topic")
    with Store(history_of(rig).folder) as store:
        account = account_of(store, step.roots, step.calls[0])
    assert (account.added, account.deleted) == (["new"], ["README.md", "loose"])
    assert (account.uncommitted, account.renamed) == (["loose"], [("moves", "moved")])
    assert account.refs == ["refs/heads/topic"]


def test_long_lists_fold_and_can_be_seen_whole(plain, user):
    make = "mkdir -p gen node_modules/x; touch gen/{1..60} node_modules/x/{1..4} package.json"
    prompt(plain, make)
    assert user.cake("undo").stderr.splitlines()[1:5] == [
        "  D gen/ (60 files)",
        "  D node_modules/ (4 files)",
        "  D package.json",
        "`cake diff --undone --name-status` has the full list.",
    ]
    listing = user.cake("diff", "--undone", "--name-status").stdout
    assert len(listing.splitlines()) == 65


@pytest.mark.parametrize("words", [["--commands"], ["--commands", "x"], ["--commands", "-1"]])
def test_a_slash_command_needs_a_number_of_commands(words):
    assert undo_arguments(["--commands", "2", "f"]) == (["f"], 2)
    with pytest.raises(CakeError, match="needs a number"):
        undo_arguments(words)


_PATHS = st.sampled_from(["a", "b", "a/a", "a/b", "b/a"])
_FORMS = ["mkdir -p {0}", "echo $RANDOM >> {0}", "rm -r {0}", "mv -T {0} {1}", "ln -s {1} {0}"]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(_FORMS), _PATHS, _PATHS), min_size=1, max_size=6))
def test_each_command_is_a_step_back_and_forth(user, operations):
    root = Path(tempfile.mkdtemp(dir=user.home))
    scripts = [f"{form.format(*paths)} || true" for form, *paths in operations]
    with Rig(root) as rig:
        rig.sh("mkdir a; echo 1 > a/b")
        trees = [rig.tree()]
        run = rig.sh
        rig.sh = lambda script: (run(script), trees.append(rig.tree()))
        prompt(rig, *scripts)
        trees = [tree for tree, _ in groupby(trees)]
        for tree in reversed(trees[:-1]):
            assert rig.review.undo(commands=1).is_complete
            assert rig.tree() == tree
        for tree in trees[1:]:
            rig.review.redo()
            assert rig.tree() == tree
