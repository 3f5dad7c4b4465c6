"""Bind mode and apply keep the same files."""

import os

import pytest

from cake.config.project import find_project
from cake.config.settings import Settings
from cake.core.control_files.approved import ApprovedState
from cake.core.control_files.git_config import HostGit, config_text
from cake.core.sandbox.policy import build_policy
from tests.core.changes.rig import Rig, sh
from tests.support.user import git

USERS = """
git config core.hooksPath '.ho#oks'; git config include.path ../included
git config --global include.path ~/more; git config -f ~/more include.path $PWD/deeper
git init -q --template= mine; git -C mine config alias.mine '!true'
git init -q --template= --bare mine.git
git init -q --template= hooked; git -C hooked config core.hooksPath checks
"""
# Each case runs in a folder of its own, where `sub` is a new repository.
CONFIG, SET = "sub/.git/config", "git -C sub config"
KEPT = {
    "hash in a URL": (f"{SET} remote.o.url 'https://a.test/b#c'", CONFIG),
    "quotes and escapes": (f"""{SET} 'branch.a"b.description' $'x\\\\y\\n"z"'""", CONFIG),
    "comment": (f"echo '# a' >> {CONFIG}", CONFIG),
    "CRLF and a BOM": (rf"printf '\xef\xbb\xbf[core]\r\nbare\r\n' > {CONFIG}", CONFIG),
    "continued value": (rf"printf '[user]\nname = a\\\n[core] pager = x\n' >> {CONFIG}", CONFIG),
    "work tree inside": (f"{SET} core.worktree ./..", CONFIG),
    "worktree's settings": (f"{SET} -f .git/config.worktree index.sparse 1", f"{CONFIG}.worktree"),
    "alternates inside": (
        "echo ../../../other > sub/.git/objects/info/alternates",
        "sub/.git/objects/info/alternates",
    ),
    "sample hook": ("put sub/.git/hooks/a.sample", "sub/.git/hooks/a.sample"),
    "rebase": ("put sub/.git/rebase-merge/strategy ort", "sub/.git/rebase-merge/strategy"),
    "pointer": ("put a/.git 'gitdir: ../sub/.git/modules/a'", "a/.git"),
    "branch named config": (
        "put sub/.git/refs/remotes/o/HEAD 'ref: a'; put sub/.git/refs/remotes/o/config",
        "sub/.git/refs/remotes/o/config",
    ),
    "link in a work tree": ("git init -q --bare b; mkdir b/w; ln -s a b/w/link", "b/w/link"),
    "user's own options": ("git -C ../mine config user.name Bo", "../mine/.git/config"),
    "user's bare HEAD": ("git -C ../mine.git symbolic-ref HEAD refs/heads/b", "../mine.git/HEAD"),
}
REFUSED = {
    "program": (f"{SET} core.pager x", CONFIG),
    "program after a heading": (f"echo '[core] pager = x' >> {CONFIG}", CONFIG),
    "program after a comment": (rf"printf '[core]\n# a\\\npager = x\n' >> {CONFIG}", CONFIG),
    "quoted helper": (f"""echo '[remote "o"] url = "ex"t::x' >> {CONFIG}""", CONFIG),
    "include": (f"{SET} include.path ../a", CONFIG),
    "broken settings": (f"echo '[core' >> {CONFIG}", CONFIG),
    "work tree outside": (f"{SET} core.worktree /", CONFIG),
    "work tree behind a link": (f"ln -s / sub/out; {SET} core.worktree ../out/..", CONFIG),
    "alternates outside": (
        "echo /a > sub/.git/objects/info/alternates",
        "sub/.git/objects/info/alternates",
    ),
    "hook": ("put sub/.git/hooks/pre-commit", "sub/.git/hooks/pre-commit"),
    "script in a hook's folder": (
        "put sub/.git/hooks/pre-commit.d/HEAD 'sh a'",
        "sub/.git/hooks/pre-commit.d/HEAD",
    ),
    "remote with a harmless name": (
        "put sub/.git/remotes/alternates 'URL: ext::a'",
        "sub/.git/remotes/alternates",
    ),
    "user's hooks moved": ("git -C ../hooked config core.worktree ../a", "../hooked/.git/config"),
    "unchecked common folder": (
        "put sub/.git/modules/worktrees/a/commondir ../..",
        "sub/.git/modules/worktrees/a/commondir",
    ),
    "link that fsck writes through": (
        "mkdir sub/.git/lost-found; ln -s /a sub/.git/lost-found/other",
        "sub/.git/lost-found/other",
    ),
    "exec line": (
        "put sub/.git/rebase-merge/git-rebase-todo 'exec a'",
        "sub/.git/rebase-merge/git-rebase-todo",
    ),
    "link that git writes through": ("ln -s /a sub/.git/COMMIT_EDITMSG", "sub/.git/COMMIT_EDITMSG"),
    "pointer outside": ("put a/.git 'gitdir: /a/.git'", "a/.git"),
    "bare": ("git init -q --bare b; git -C b config core.pager x", "b/config"),
    "bare in another": (
        "git init -q --bare sub/.git/b; put sub/.git/b/hooks/a",
        "sub/.git/b/hooks/a",
    ),
    "bare without a HEAD": ("mkdir -p b/{objects,refs,worktrees}; put b/hooks/a", "b/hooks/a"),
    "cake's settings": ("put .cake/settings.toml", ".cake/settings.toml"),
    "hook folder in quotes": ("put '../.ho#oks/pre-commit'", "../.ho#oks/pre-commit"),
    "included file": ("put ../included", "../included"),
    "file that an included one includes": ("put ../deeper", "../deeper"),
}
CASES = dict(enumerate((KEPT | REFUSED).items()))


def run_cases(top):
    """Returns what each case wrote."""
    script = 'put() { mkdir -p "$(dirname "$1")"; echo "$2" > "$1"; }\n'
    for number, (_, (steps, _)) in CASES.items():
        script += f"(mkdir {number}; cd {number}; git init -q --template= sub; {steps})\n"
    sh(top, script)
    written = contents(top)
    assert None not in written.values()
    return written


def contents(top):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.read_bytes() if path.exists() else None

    return {name: content(top / str(number) / path) for number, (name, (_, path)) in CASES.items()}


def in_bind_mode(repo):
    state = ApprovedState(build_policy(find_project(), Settings()), mounted=False)
    state.approve(state.search())
    written = run_cases(repo)
    state.check(suspect=True)
    state.review(state.search())
    return written


def through_apply(repo):
    rig = Rig(repo)
    tracker = rig.tracker("overlay")
    tracker.begin("cases")
    # Straight into the layer, so that only apply stands in the way.
    upper = tracker.layers[0].upper
    sh(repo, f"cp -a mine mine.git hooked {upper}")
    written = run_cases(upper)
    tracker.close()
    rig.review.apply()
    return written


@pytest.mark.parametrize("mode", [in_bind_mode, through_apply])
def test_both_modes_keep_the_same_files(repo, mode):
    sh(repo, USERS)
    written = mode(repo)
    assert {name for name, now in contents(repo).items() if now == written[name]} == set(KEPT)


@pytest.mark.parametrize(
    ("users", "steps", "path"),
    [
        ("", "mkdir .git/tool; ln -s /a .git/tool/log", ".git/tool/log"),
        ("", "git config -f .git/config.worktree remote.o.url a", ".git/config.worktree"),
        ("", "echo ../../a > .git/objects/info/alternates", ".git/objects/info/alternates"),
        ("", "mkdir a; echo 'gitdir: ../b/../.git/modules/a' > a/.git", "a/.git"),
        ("git config include.path more", "touch .git/more", ".git/more"),
        ("git config core.hooksPath a/hooks", "ln -s b a", "a"),
        (
            "mkdir b; ln -s b a; git config core.hooksPath a",
            "mkdir a; touch a/pre-commit",
            "a/pre-commit",
        ),
    ],
)
def test_apply_withholds_what_git_would_obey_later(repo, users, steps, path):
    sh(repo, users)
    rig = Rig(repo)
    tracker = rig.tracker("overlay")
    tracker.begin("case")
    sh(tracker.layers[0].upper, f"mkdir -p .git/objects/info; {steps}; touch work")
    tracker.close()
    rig.review.apply()
    assert (repo / "work").exists() and not os.path.lexists(repo / path)


def test_apply_makes_no_empty_cake_folder(repo):
    rig = Rig(repo)
    rig.staged("mkdir -p sub/.cake; touch sub/work")
    rig.review.apply()
    assert os.listdir(repo / "sub") == ["work"]


def test_apply_carries_no_pointer_to_a_repository_that_could_be_swapped_later(repo):
    rig = Rig(repo)
    rig.staged("git init -q --separate-git-dir=store sub")
    rig.review.apply()
    assert (repo / "store/config").exists() and not (repo / "sub/.git").exists()


def test_options_are_read_and_written_as_git_does(repo):
    options = [('remote.a"b\\.c.url', ' x#y;"z"\\\n'), ("include.path", f"{repo}/.git/config")]
    text = config_text(options)
    assert [(each.name, each.value) for each in HostGit([repo]).parse(text.encode())] == options
    (repo / "written").write_text(text)
    assert git(repo, "config", "-f", "written", options[0][0]) == options[0][1] + "\n"
