import os

import pytest

from cake.core.changes.results import Conflict
from cake.core.changes.tracker import has_pending
from cake.presentation.changes import revise, summary_lines
from tests.core.changes.rig import Rig, sh

COMMIT = "echo {0} > {0}; git add {0}; git commit -qm {0}"
REFRESH = "touch -d '{} days ago' README.md; git status >/dev/null"


def subjects(rig, revision="HEAD"):
    rig.sh("git fsck --no-dangling")
    return rig.sh(f"git log --format=%s {revision}").split()


@pytest.mark.parametrize("run", ["direct", "staged"])
@pytest.mark.parametrize("then", ["", "; git gc -q"])
def test_commits_show_as_commits(rig, run, then):
    getattr(rig, run)(f"{COMMIT.format('one')}; git switch -qc topic; {COMMIT.format('two')}{then}")
    summary = rig.review.summary()
    assert [commit["subject"] for commit in summary["commits"]] == ["two", "one"]
    assert [file["path"] for file in summary["files"]] == ["one", "two"]
    assert [ref["name"] for ref in summary["refs"]] == [
        "HEAD",
        "refs/heads/main",
        "refs/heads/topic",
    ]


@pytest.mark.parametrize("run", ["direct", "staged"])
def test_a_refreshed_index_is_no_change(rig, run):
    assert summary_lines(getattr(rig, run)(REFRESH.format(1))) == []
    assert not has_pending(rig.project, rig.session)


def test_the_users_refreshed_index_is_no_conflict(rig):
    rig.staged(COMMIT.format("run"))
    rig.sh(REFRESH.format(1))
    rig.review.apply()
    assert (subjects(rig), rig.sh("git status -s")) == (["run", "Start"], "")
    rig.sh(REFRESH.format(2))
    rig.review.undo()
    assert (subjects(rig), rig.sh("git status -s")) == (["Start"], "")


def test_the_runs_refreshed_index_does_not_touch_the_users_commit(rig):
    rig.staged(REFRESH.format(1) + "; echo 1 > run")
    rig.sh(COMMIT.format("mine"))
    rig.review.apply()
    assert (subjects(rig), rig.sh("git status -s")) == (["mine", "Start"], "?? run\n")


@pytest.mark.parametrize("version", [2, 4])
def test_what_each_side_staged_is_merged(rig, version):
    rig.sh(f"git update-index --index-version {version}")
    rig.staged(f"git rm -q README.md; {COMMIT.format('run')}")
    rig.sh("echo 1 | tee mine mine-too; git add mine; git add -N mine-too")
    rig.review.apply()
    assert rig.sh("git status -s") == "A  mine\n A mine-too\n"


@pytest.mark.parametrize("pack", ["true", "git pack-refs --all"])
def test_the_users_commit_is_never_overwritten(rig, pack):
    rig.sh(pack)
    rig.staged(COMMIT.format("run"), session="s")
    rig.sh(f"{COMMIT.format('mine')}; {pack}")
    rig.staged("touch later", session="s")
    with pytest.raises(Conflict) as caught:
        rig.review.apply()
    assert caught.value.paths == [".git/refs/heads/main"]
    assert subjects(rig) == ["mine", "Start"]


def test_undo_keeps_the_objects_that_the_users_branch_needs(rig):
    rig.direct(COMMIT.format("run"))
    rig.sh("git branch mine")
    rig.review.undo()
    assert (subjects(rig), subjects(rig, "mine")) == (["Start"], ["run", "Start"])


def test_a_hard_reset_and_commits_are_undone_byte_for_byte_but_for_objects(rig):
    rig.sh("echo dirty >> README.md")
    before = rig.tree()
    rig.direct(f"git reset -q --hard; {COMMIT.format('one')}", COMMIT.format("two") + "; git gc -q")
    rig.review.undo()
    rig.review.undo()
    after = rig.tree()
    assert {path: after.get(path) for path in before} == before
    assert all(path.startswith(".git/objects/") for path in after.keys() - before.keys())


def test_a_lock_that_git_held_is_not_brought_back(rig):
    rig.sh("touch .git/index.lock")
    rig.direct("rm .git/index.lock; touch f")
    rig.review.undo()
    assert not (rig.root / ".git/index.lock").exists()


def test_a_linked_worktrees_git_directory_is_staged(rig, user):
    rig.sh("git worktree add -q ../linked")
    before = rig.tree()
    with Rig(user.home / "linked") as linked:
        linked.staged(COMMIT.format("run"))
        assert rig.tree() == before
        assert [commit["subject"] for commit in linked.review.summary()["commits"]] == ["run"]
        linked.review.apply()
        assert (subjects(linked), linked.sh("git status -s")) == (["run", "Start"], "")
        assert "no commit holds" not in str(summary_lines(linked.direct("rm run")))


BARE = "mkdir -p b/objects b/refs; echo 'ref: refs/heads/x' > b/HEAD"
RUNS = r"printf '[core]\n\tfsmonitor = touch ran\n'"


@pytest.mark.parametrize(
    ("run", "path"),
    [
        ("echo ../x > .git/commondir", ".git/commondir"),
        ("mkdir .cake; touch .cake/hooks.json", ".cake/hooks.json"),
        (f"git init -q sub; {RUNS} >> sub/.git/config", "sub/.git/config"),
        ("git init -q sub; git -C sub remote add o ext::sh", "sub/.git/config"),
        ("git init -q sub; git -C sub config core.worktree /", "sub/.git/config"),
        ("git init -q sub; echo '[core] pager = x' >> sub/.git/config", "sub/.git/config"),
        ("git init -q sub; touch sub/.git/hooks/pre-commit", "sub/.git/hooks/pre-commit"),
        ("mkdir sub; echo 'gitdir: ../x' > sub/.git", "sub/.git"),
        ("mkdir .git/modules; ln -s ../../x .git/modules/m", ".git/modules/m"),
        ("mkdir -p .git/modules/a/b; echo x > .git/modules/a/b/config", ".git/modules/a/b/config"),
        ("echo /x > .git/objects/info/alternates", ".git/objects/info/alternates"),
        (f"{BARE}; {RUNS} > b/config", "b/config"),
        (f"{BARE}; truncate -s 2M b/HEAD; {RUNS} > b/config", "b/config"),
        ("echo 'ref: refs/heads/x' > HEAD", "HEAD"),
        ("echo 'ref: refs/heads/x' > docs/HEAD", "docs/HEAD"),
        ("mkdir .hooks; touch .hooks/pre-commit", ".hooks/pre-commit"),
        ("touch included", "included"),
        ("mkdir .cake; touch .cake/config", ".cake/config"),
        ("git init -q sub; touch sub/.git/hooks/config", "sub/.git/hooks/config"),
        (
            "git init -q sub; ln -s / sub/out; git -C sub config core.worktree ../out",
            "sub/.git/config",
        ),
        (
            "mkdir .git/rebase-merge; echo a/b > .git/rebase-merge/strategy",
            ".git/rebase-merge/strategy",
        ),
        (
            "mkdir .git/rebase-merge; echo 'exec x' > .git/rebase-merge/git-rebase-todo",
            ".git/rebase-merge/git-rebase-todo",
        ),
    ],
)
def test_apply_carries_no_control_file(rig, run, path):
    rig.sh("git config core.hooksPath .hooks; git config include.path ../included")
    rig.sh("mkdir docs; touch docs/config")
    # Straight into the layer, as after a kill that kept the sandbox from taking anything out.
    tracker = rig.tracker("overlay")
    tracker.begin(run)
    sh(tracker.layers[0].upper, f"mkdir -p docs .git/objects/info; touch work; {run}")
    tracker.close()
    flags = {file["path"]: file["flags"] for file in rig.review.summary()["files"]}
    assert flags[path] == ["control file"]
    assert f"Left as they are, since git or cake would obey them: {path}" in revise(
        rig.review, "apply"
    )
    assert not os.path.lexists(rig.root / path)
    assert (rig.root / "work").exists()


@pytest.mark.parametrize(
    "run",
    [
        "mkdir .git; printf '[remote \"origin\"]\nurl = https://x.example\n' > .git/config",
        "echo 'gitdir: x/.git/modules/m' > .git; mkdir -p x/.git/modules/m",
    ],
)
def test_the_workspaces_own_settings_are_never_ordinary(rig, run):
    tracker = rig.tracker("overlay")
    tracker.begin(run)
    sh(tracker.layers[0].upper, run)
    tracker.close()
    flags = {file["path"]: file["flags"] for file in rig.review.summary()["files"]}
    assert flags.get(".git/config", flags.get(".git")) == ["control file"]


def test_repositories_that_ordinary_git_commands_made_arrive_whole(rig):
    rig.staged(
        "git clone -q --no-hardlinks . copy; git init -q --bare bare.git; git worktree add -q tree;"
        "git -c protocol.file.allow=always -C copy submodule add -q file://$PWD module"
    )
    assert "Left as they are" not in str(revise(rig.review, "apply"))
    assert rig.sh("git -C copy remote; git -C tree branch --show-current") == "origin\ntree\n"
    assert rig.sh("git -C copy/module status -s") == ""


def test_a_control_file_goes_only_with_its_repository(rig):
    rig.sh("git init -q one; git init -q two")
    rig.staged("rm -rf one two/.git/config")
    rig.review.apply()
    assert not (rig.root / "one").exists()
    assert (rig.root / "two/.git/config").exists()


def test_settings_are_never_merged(rig):
    rig.sh("mkdir .cake; seq 9 > .cake/settings.toml")
    rig.direct("sed -i 1d .cake/settings.toml")
    rig.sh("echo mine >> .cake/settings.toml")
    assert not rig.review.undo().is_complete


def test_undo_takes_out_a_planted_hook_and_redo_does_not_bring_it_back(rig):
    hook = rig.root / ".git/hooks/pre-commit"
    rig.direct(f"touch work {hook}")
    rig.review.undo()
    assert not hook.exists()
    rig.review.redo()
    assert not hook.exists()
    assert (rig.root / "work").exists()


def test_undo_does_not_bring_back_a_hook_that_a_model_wrote(rig):
    hook = rig.root / ".git/hooks/pre-commit"
    rig.direct(f"touch {hook}", f"rm {hook}")
    rig.review.undo()
    assert not hook.exists()
    rig.killed(f"echo planted > {hook}")
    rig.direct(f"rm {hook}")
    rig.review.undo()
    assert not hook.exists()


def test_review_obeys_nothing_that_the_run_wrote(rig, user):
    secret = user.make_repo("secret")
    hidden = sh(secret, "git commit -q --allow-empty -m Secret; git rev-parse HEAD").strip()
    ran = user.home / "ran"
    summary = rig.direct(
        f"{COMMIT.format('run')}; rm README.md; echo '* diff=x' > .gitattributes;"
        f"echo {secret}/.git/objects > .git/objects/info/alternates;"
        f"echo {hidden} > .git/refs/heads/stolen;"
        f"for k in core.fsmonitor core.pager diff.x.textconv; do git config $k 'touch {ran}'; done"
    )
    assert ".git/config" in str(summary_lines(summary))
    assert [commit["subject"] for commit in rig.review.summary()["commits"]] == ["run"]
    assert b"+run" in rig.review.patch()
    rig.review.undo()
    assert "fsmonitor" not in rig.read(".git/config")
    assert not ran.exists()


@pytest.mark.parametrize("name", ["HEAD", "packed-refs", "refs/heads/main", "index"])
def test_rubbish_in_gits_files_is_reviewed_and_undone(rig, name):
    before = rig.tree()
    rubbish = r"printf 'ref: refs/a\0b\n1 refs/../../x\n2 refs/\0\n3 refs/%0300d\n' 0"
    rig.direct(f"{rubbish} > .git/{name}", "rm README.md")
    assert rig.statuses() == {"README.md": "deleted"}
    rig.review.undo()
    rig.review.undo()
    assert rig.tree() == before


def test_the_files_can_be_applied_without_the_commits(rig):
    rig.staged(COMMIT.format("run"))
    rig.sh(COMMIT.format("mine"))
    rig.review.discard([".git"])
    rig.review.apply()
    assert (subjects(rig), rig.sh("git status -s")) == (["mine", "Start"], "?? run\n")


@pytest.mark.parametrize("before", ["true", "git gc -q"])
def test_packing_refs_is_no_conflict(rig, before):
    rig.sh(f"git branch gone; {before}")
    rig.staged(f"{COMMIT.format('run')}; git branch made")
    rig.sh("git gc -q; git branch mine; git gc -q")
    for act, log, branches in [
        (rig.review.apply, ["run", "Start"], "gone made main mine"),
        (rig.review.undo, ["Start"], "gone main mine"),
        (rig.review.redo, ["run", "Start"], "gone made main mine"),
    ]:
        act()
        assert (subjects(rig), rig.sh("git status -s")) == (log, "")
        assert rig.sh("git branch --format='%(refname:short)'").split() == branches.split()


def test_refs_that_the_user_packed_since_are_undone_and_redone(rig):
    rig.direct(f"{COMMIT.format('run')}; git tag -am Tag made")
    rig.sh("git tag -am Tag other main~; git gc -q")
    rig.review.undo()
    assert (subjects(rig), rig.sh("git tag; git status -s")) == (["Start"], "other\n")
    rig.review.redo()
    assert (subjects(rig), rig.sh("git tag")) == (["run", "Start"], "made\nother\n")


@pytest.mark.parametrize(("run", "act"), [("staged", "apply"), ("direct", "undo")])
def test_the_runs_packing_does_not_conflict_with_the_users_commit(rig, run, act):
    getattr(rig, run)("git gc -q")
    rig.sh(COMMIT.format("mine"))
    getattr(rig.review, act)()
    assert (subjects(rig), rig.sh("git status -s")) == (["mine", "Start"], "")


@pytest.mark.parametrize("mine", ["git gc -q", "git branch -D old"])
def test_both_sides_may_rewrite_the_packed_refs(rig, mine):
    rig.sh("git branch old; git branch gone; git gc -q; git branch loose")
    rig.staged(f"{COMMIT.format('run')}; git update-ref -d refs/heads/gone; git gc -q")
    rig.sh(f"{mine}; git branch -f old")
    rig.review.apply()
    assert subjects(rig) == ["run", "Start"]
    assert rig.sh("git branch").split() == ["loose", "*", "main", "old"]
    rig.review.undo()
    assert subjects(rig) == ["Start"]
    assert rig.sh("git branch").split() == ["gone", "loose", "*", "main", "old"]


def test_a_branch_whose_name_the_user_made_a_folder_is_a_conflict(rig):
    rig.staged("git branch topic")
    rig.sh("git branch topic/mine")
    with pytest.raises(Conflict, match="refs/heads/topic"):
        rig.review.apply()


def test_a_packed_commit_conflicts_with_the_users_loose_one(rig):
    rig.sh("git gc -q")
    rig.staged(COMMIT.format("run") + "; git gc -q")
    rig.sh(COMMIT.format("mine"))
    with pytest.raises(Conflict, match="refs/heads/main"):
        rig.review.apply()


def test_a_new_repository_is_undone_although_the_user_looked_at_it(plain):
    plain.direct(f"git init -q; {COMMIT.format('README.md')}")
    plain.sh(REFRESH.format(1))
    plain.review.undo()
    assert plain.sh("ls -A") == ""


def test_a_submodules_commits_show_as_commits(rig, user):
    rig.sh(f"git -c protocol.file.allow=always submodule add -q {user.make_repo('lib')} sub")
    rig.staged("cd sub; git -c user.name=U -c user.email=u@x.test commit -q --allow-empty -m In")
    summary = rig.review.summary()
    assert [commit["subject"] for commit in summary["commits"]] == ["In"]
    assert [ref["repository"] for ref in summary["refs"]] == [".git/modules/sub"]
