"""What undo and redo do to a repository that the user works in too."""

import pytest

from tests.core.changes.git.turns import PRUNE, commit, during, run, state, user
from tests.core.changes.test_git import subjects

STASH = "echo {0} >> README.md; git stash -qm {0}"
SUBMODULE = "git -c protocol.file.allow=always submodule add -q"
NO_LOGS = "git config core.logAllRefUpdates 0; rm -r .git/logs"
CLEAN = ["main Start", "## main"]


def stashes(rig):
    state(rig)
    return [line.split()[-1] for line in rig.sh("git stash list").splitlines()]


@pytest.mark.parametrize(
    ("logs", "pack"), [("true", "true"), ("true", "git gc -q"), (NO_LOGS, "git pack-refs --all")]
)
def test_only_the_runs_refs_go_back(rig, logs, pack):
    rig.sh(f"{logs}; git branch old; {pack}")
    during(
        rig,
        user(f"{commit('mine')}; git tag v1"),
        run(f"{commit('theirs')}; git branch made; git branch -qD old"),
        user(f"{pack}; git branch also main~; echo 1 > staged; git add staged"),
    )
    rig.sh(pack)
    after = state(rig)
    rig.review.undo()
    assert state(rig) == ["also mine", "main mine", "old Start", "v1 mine", "## main", "A  staged"]
    rig.sh(PRUNE)
    rig.review.redo()
    assert state(rig) == after


@pytest.mark.parametrize("switch", ["true", "git switch -qc topic"])
def test_a_branch_that_the_user_built_on_stays_and_is_named(rig, switch):
    during(rig, run(f"{switch}; {commit('theirs')}"))
    rig.sh(commit("mine"))
    log = rig.sh("git reflog")
    done = rig.review.undo()
    assert subjects(rig) == ["mine", "theirs", "Start"]
    assert "refs/heads/" in str(done)
    assert (rig.sh("git status -s"), rig.sh("git reflog")) == (" D theirs\n", log)


def test_a_commit_on_top_of_the_users_goes_and_one_below_it_stays(rig):
    during(rig, run(commit("one")), user(commit("mine")), run(commit("two")))
    rig.review.undo()
    assert subjects(rig) == ["mine", "one", "Start"]
    assert rig.sh("git log -g --format=%s main; git status -s") == "mine\none\nStart\n D one\n"


def test_what_the_run_staged_and_the_user_committed_is_not_unstaged(rig):
    during(rig, run("touch a b; git add a b"))
    rig.sh("git commit -qm mine a")
    rig.review.undo()
    assert state(rig) == ["main mine", "## main", " D a"]


@pytest.mark.parametrize(
    ("script", "after"),
    [
        (STASH.format("theirs"), "late during theirs b a"),
        ("git stash drop -q", "late during a"),
        ("git stash drop -q 1", "late during b"),
        ("git stash clear", "late during"),
    ],
)
def test_the_stash_is_a_stack(rig, script, after):
    rig.sh(f"{STASH.format('a')}; {STASH.format('b')}")
    during(rig, run(script), user(STASH.format("during")))
    rig.sh(f"{STASH.format('late')}; git gc -q --prune=now")
    rig.review.undo()
    assert stashes(rig) == ["late", "during", "b", "a"]
    rig.sh("git gc -q --prune=now")
    rig.review.redo()
    assert stashes(rig) == after.split()


@pytest.mark.parametrize(
    ("who", "before"), [(run, "true"), (user, "git gc -q; git multi-pack-index write")]
)
def test_pruned_objects_come_back(rig, who, before):
    rig.sh(f"{commit('one')}; git tag -am Tag v1; echo 1 > new; git add new; {before}")
    wanted = state(rig)
    during(rig, run("git tag -d v1; git reset -q --hard HEAD~"), who("git gc -q --prune=now"))
    rig.sh(f"{PRUNE}; git repack -qadb --write-midx")
    rig.review.undo()
    assert state(rig) == wanted


def test_no_object_is_removed(rig):
    during(rig, run(f"{commit('theirs')}; git gc -q"))
    theirs = rig.sh("git rev-parse HEAD")
    rig.review.undo()
    assert (state(rig), rig.sh(f"git cat-file -t {theirs}")) == (CLEAN, "commit\n")


@pytest.mark.parametrize("depth", ["--depth 1", "--depth 2", "--unshallow"])
def test_a_shallow_clone_stays_sound(rig, depth):
    rig.sh(f"{commit('one')}; {commit('two')}; git clone -q --depth 1 file://$PWD copy")
    rig.sh(f"{commit('three')}; {commit('four')}; {commit('five')}")
    during(rig, run(f"git -C copy fetch -q {depth}"))
    rig.sh("git -C copy branch mine origin/main")
    rig.review.undo()
    assert {"mine five", "origin/main two"} <= set(state(rig, "copy"))


def test_a_merge_in_progress_goes_with_whoever_began_it(rig):
    rig.sh(f"git switch -qc side; {commit('side')}; git switch -q main; {commit('one')}")
    merge = "git merge -q --no-commit side 2>&1"
    during(rig, run(merge))
    rig.review.undo()
    assert rig.sh("ls .git | sed -n /^MERGE/p; git status -s") == ""
    during(rig, run("git tag theirs"), user(merge))
    rig.review.undo()
    during(rig, run("git merge --abort; git branch -qD side"))
    rig.sh(PRUNE)
    rig.review.undo()
    rig.sh("git commit -qm Merge")
    assert sorted(subjects(rig)) == ["Merge", "Start", "one", "side"]


def test_a_branch_comes_back_where_the_run_made_a_folder(rig):
    rig.sh("git branch topic")
    during(rig, run("git branch -qD topic; git branch topic/one"))
    rig.review.undo()
    assert state(rig) == ["main Start", "topic Start", "## main"]


@pytest.mark.parametrize(
    "make",
    ["git clone -q . sub", f"{SUBMODULE} ./ sub", "git worktree add -q sub"],
    ids=["clone", "submodule", "worktree"],
)
class TestARepositoryOfTheRuns:
    def test_goes_whole_and_comes_back(self, rig, make):
        during(rig, run(f"{make}; cd sub; {commit('theirs')}"))
        after = state(rig, "sub")
        rig.sh("cd sub; touch README.md; git status; git gc -q")
        rig.review.undo()
        assert state(rig) == CLEAN
        assert rig.sh("ls -d sub .git/modules/* .git/worktrees/* || true") == ""
        rig.review.redo()
        assert state(rig, "sub") == after

    def test_stays_once_the_user_has_used_it(self, rig, make):
        during(rig, run(make))
        rig.sh(f"cd sub; {commit('mine')}")
        rig.review.undo()
        state(rig, "sub")
        assert rig.sh("git -C sub log --format=%s") == "mine\nStart\n"


@pytest.mark.parametrize("delete", ["rm -rf sub", "cd sub; rm -rf .git; git init -q"])
def test_a_deleted_repository_comes_back_whole(rig, delete):
    rig.sh(f"git clone -q . sub; cd sub; {commit('one')}; {STASH.format('a')}")
    wanted = state(rig, "sub")
    during(rig, run(delete))
    rig.review.undo()
    assert state(rig, "sub") == wanted


def test_a_branch_that_the_user_checked_out_elsewhere_stays(rig):
    during(rig, run("git branch made"))
    rig.sh("git worktree add -q ../other made")
    rig.review.undo()
    assert state(rig, "../other") == ["made Start", "main Start", "## made"]


def test_a_submodules_commit_is_undone_beside_the_users(rig):
    rig.sh(f"{SUBMODULE} ./ refs/objects; git commit -qm Add")
    inside = "cd refs/objects"
    during(rig, user(f"{inside}; {commit('mine')}"), run(f"{inside}; {commit('theirs')}"))
    rig.review.undo()
    assert state(rig, "refs/objects")[0] == "main mine"


def test_reftables_change_all_together_or_not_at_all(rig):
    """The files are laid out by hand, as git before 2.45 has no such backend."""
    add = "cd .git/reftable; echo {0} > {0}.ref; echo {0}.ref >> tables.list"
    rig.sh(f"mkdir .git/reftable; {add.format('first')}")
    listing = "cd .git/reftable; ls; cat tables.list"
    before = rig.sh(listing)
    rig.direct(add.format("theirs"))
    rig.review.undo()
    assert rig.sh(listing) == before
    rig.review.redo()
    rig.sh(add.format("mine"))
    before = rig.sh(listing)
    assert ".git/reftable" in str(rig.review.undo())
    assert rig.sh(listing) == before
