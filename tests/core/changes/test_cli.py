import json
import os
import subprocess
import sys

import pexpect
import pytest

from cake.presentation.changes import summary_lines
from tests.core.changes.rig import sh
from tests.support.model import bash
from tests.support.user import CAKE


@pytest.fixture
def judge_off(monkeypatch):
    monkeypatch.setenv("CAKE_JUDGE", "off")


def test_undo_restores_a_wiped_repository(rig, user, judge_off):
    rig.sh(
        "echo .env > .gitignore; git add .; git commit -qm Unpushed; echo 1 >> README.md;"
        "git stash -q; echo 2 >> README.md; echo KEY=1 > .env; echo notes > untracked"
    )
    before = rig.tree()
    run = user.cake("exec", "--", "find . -mindepth 1 -delete", expect=None)
    assert not (rig.root / ".git/HEAD").exists()
    assert "that no commit holds: .env" in run.stderr
    user.cake("undo")
    assert rig.tree() == before
    user.cake("undo", "--redo")
    assert not (rig.root / ".env").exists()


def test_diff_and_apply_from_a_subfolder(rig, user, judge_off, monkeypatch):
    rig.sh("mkdir sub; git clone -q . ../copy")
    monkeypatch.chdir("sub")
    script = "echo 1 | tee a b; printf '\\0' > c; git add .; git commit -qm Three"
    assert "cake apply" in user.cake("exec", "--sandbox-mode", "overlay", "--", script).stderr
    piped = user.cake("diff")
    assert "Three" in piped.stderr
    (user.home / "patch").write_text(piped.stdout)
    assert sh(user.home / "copy", "git apply ../patch; ls sub") == "a\nb\nc\n"
    session = json.loads(user.cake("diff", "--json").stdout)["session"]
    assert "put `--` before it" in user.cake("apply", ".", expect=3).stderr
    user.cake("apply", session[:6], "--", "a")
    assert user.cake("diff", "--name-status").stdout == "A\tsub/b\nA\tsub/c\n"
    rig.sh("echo mine > sub/b")
    assert "  sub/b\n" in user.cake("apply", expect=1).stderr
    user.cake("discard")
    assert rig.sh("ls sub") == "a\nb\n"


@pytest.mark.parametrize(("last", "status", "listing"), [("Done.", 0, "f\n"), (400, 1, "")])
def test_apply_on_success_needs_a_clean_finish(plain, user, model, last, status, listing):
    model.script(bash("touch f"), last)
    user.cake("--sandbox-mode", "overlay", "--apply-on-success", "make a file", expect=status)
    assert plain.sh("ls") == listing


def test_on_a_terminal_the_diff_is_coloured_and_changes_can_be_picked(rig):
    rig.staged("chmod 700 .; echo yes > a; echo no > b; git branch topic")
    shown = pexpect.run(CAKE + " diff", env=os.environ | {"PAGER": "cat"}, timeout=60)
    assert b"+yes" in shown
    child = pexpect.spawn(CAKE, ["apply", "-i"], timeout=60)
    child.expect_exact("Apply .?")
    child.sendline("y")
    child.expect_exact("\x1b[32m+yes")
    for question, answer in (("Apply a?", "y"), ("Apply b?", "n"), ("in .git?", "y")):
        child.expect_exact(question)
        child.sendline(answer)
    child.expect(pexpect.EOF)
    assert rig.sh("ls; git branch --list topic") == "README.md\na\n  topic\n"
    assert rig.statuses() == {".": "mode", "b": "added"}


def test_the_closing_line_does_nothing_when_pasted_whole(plain):
    line = summary_lines(plain.staged("touch f"))[-1].removeprefix("Next: ")
    sh(plain.root, line.replace("cake ", f"{CAKE} "), check=False)
    assert (plain.statuses(), plain.sh("ls")) == ({"f": "added"}, "")


def test_a_session_of_another_project_is_traced_there(plain, user, monkeypatch):
    plain.direct("touch f")
    monkeypatch.chdir(user.make_repo("other"))
    assert f"ran in {plain.root}" in user.cake("undo", plain.session[:8], expect=3).stderr


def test_diff_loads_no_heavy_module(rig):
    rig.direct("echo 1 >> README.md")
    done = subprocess.run(
        [sys.executable, "-X", "importtime", CAKE, "diff", "--stat"], capture_output=True, text=True
    )
    assert done.stdout == " README.md | +1 -0\n 1 path changed, +1 -0\n"
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"asyncio", "pydantic", "rich", "httpx", "subprocess"}
