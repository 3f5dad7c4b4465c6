import json
import os
import signal
import threading
from itertools import count

import pexpect
import pytest

from cake.batch.results import check_place, locked
from cake.batch.source import has_uncommitted, local_commit
from cake.batch.tasks import BatchTask
from cake.batch.work import clear_work, do_task
from cake.config.options import Options
from cake.errors import SetupError
from tests.support.forge import PASSWORD, Forge
from tests.support.model import call
from tests.support.user import CAKE, git
from tests.support.waiting import wait_until

EVERY_KIND = (
    "echo more >> README.md; git rm -q old.txt; printf 'a\\0b' > new.bin; git add -A;"
    " git commit -qm Work; git mv moved.txt 'to here.txt'; ln -s README.md link; echo : > run;"
    " chmod +x run; mkdir __pycache__ build; touch __pycache__/a.pyc build/a.o;"
    " echo x > build/kept; git add -f build/kept; chmod -R u+w .git/objects; chmod 500 build"
)


def commit(repo, **files):
    for name, text in files.items():
        (repo / name).parent.mkdir(exist_ok=True)
        (repo / name).write_text(text)
    git(repo, "add", "-A")
    git(repo, "commit", "-qm", "More")
    return git(repo, "rev-parse", "HEAD").strip()


def state_of(folder):
    return {path: (path.lstat().st_ctime_ns, path.lstat().st_nlink) for path in folder.rglob("*")}


def leftovers(tasks):
    """What belongs to a task, and is still there."""
    kept = [*tasks.user.data.rglob("*"), *(tasks.user.home / ".cache/cake").glob("*/*")]
    own = (".pruned", ".expired", "placeholder-key.json")
    kept = [p for p in kept if p.name not in own and (not p.is_dir() or len(p.name) > 16)]
    return kept + list(tasks.out.glob(".cake-work"))


async def test_the_patch_holds_the_work_and_the_source_is_untouched(tasks, user, repo):
    files = {"old.txt": "old\n", "moved.txt": "moved\n", ".gitignore": "build/\n"}
    wanted = commit(repo, **files)
    git(repo, "tag", "v1")
    commit(repo, **{"README.md": "later\n"})
    (repo / "old.txt").write_text("uncommitted\n")
    tasks.write(a={"run": EVERY_KIND, "ref": "v1", "until": "test -x run"}, idle="true")
    before = state_of(repo)

    done = tasks.run()

    assert state_of(repo) == before
    assert f"uncommitted in {repo}" in done.stderr
    assert "2 of 2 passed" in done.stdout
    assert (tasks.result("a")["commit"], tasks.result("a")["check"]["passed"]) == (wanted, True)
    assert tasks.patch("idle").read_bytes() == b""
    assert "git commit" in (tasks.out / "a/transcript.jsonl").read_text()
    assert leftovers(tasks) == []
    git(repo, "checkout", "-qf", "v1")
    git(repo, "apply", "--index", tasks.patch("a"))
    assert git(repo, "status", "--porcelain", "--ignored").splitlines() == [
        "M  README.md",
        "A  build/kept",
        "A  link",
        "A  new.bin",
        "D  old.txt",
        "A  run",
        'R  moved.txt -> "to here.txt"',
    ]
    assert (repo / "new.bin").read_bytes() == b"a\0b"

    task = BatchTask(id="b", repo=f"file://{repo}", task=f"RUN {EVERY_KIND}", ref="v1")
    await do_task(task, tasks.out, Options(sandbox_backend="landlock"))
    assert tasks.patch("b").read_bytes() == tasks.patch("a").read_bytes()


def test_every_fault_is_named_before_anything_starts(tasks, user, repo):
    (user.home / "plain").mkdir()
    (repo / "inner").mkdir()
    (tasks.out / "mine").mkdir(parents=True)
    (tasks.out / "mine/notes.txt").touch()
    faults = {
        "a": ({"repo": "absent"}, "there is no folder"),
        "b": ({"repo": "plain"}, "git init"),
        "c": ({"repo": "project/inner"}, "name its top"),
        "d": ({"ref": "nope"}, "no branch, tag or commit 'nope'"),
        "e": ({"model": "nope"}, "unknown model"),
        "mine": ({}, "other files than results"),
    }
    tasks.write(fine="true", **{id: {"run": "true"} | each[0] for id, each in faults.items()})
    lines = tasks.run(expect=3).stderr.splitlines()[1:]
    for number, (line, (_, words)) in enumerate(zip(lines, faults.values(), strict=True), 2):
        assert line.startswith(f"{tasks.file}:{number}: ") and words in line
    assert tasks.begun == []


def test_a_fault_of_the_default_model_is_told_once_and_as_such(tasks, monkeypatch):
    monkeypatch.delenv("SCRIPTED_API_KEY")
    tasks.write(a="true", b="true")
    (line,) = tasks.run(expect=3).stderr.splitlines()[1:]
    assert "with the default model: " in line and "SCRIPTED_API_KEY" in line


def test_a_grant_that_covers_a_source_is_refused(tasks, user, repo):
    user.configure(directories=[str(repo)])
    tasks.write(a="true")
    assert "every task could change" in tasks.run(expect=3).stderr


def test_a_second_run_does_only_what_is_unfinished(tasks, user, repo):
    user.configure(limits={"max_checks": 1})
    lines = {
        "absent": {"run": "echo 1", "repo": f"file://{user.home}/later"},
        "failing": {"run": "echo 2", "until": "false"},
        "edited": "echo 3",
        "passing": "echo 4",
    }
    tasks.write(**lines)
    assert "--continue" not in tasks.run("--jobs", 1, expect=1).stderr
    assert [tasks.result(id)["status"] for id in lines] == ["error", "failed", "passed", "passed"]

    user.make_repo("later")
    (tasks.out / "edited/review.txt").touch()
    tasks.write(**lines | {"edited": "echo 5"})
    tasks.begun.clear()
    assert "3 of 4 passed, 1 failed" in tasks.run(expect=1).stdout
    assert sorted(tasks.begun) == ["echo 1", "echo 5"]
    assert (tasks.out / "edited/review.txt").exists()

    tasks.begun.clear()
    tasks.run("--retry-failed", expect=1)
    assert tasks.begun == ["echo 2"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_task_leaves_no_result_and_is_done_next_time(tasks, how):
    tasks.write(first="echo 1", second="echo 2 > new.txt")
    turns, held, release = count(1), threading.Event(), threading.Event()

    def hold(text):
        if next(turns) == 4:
            held.set()
            release.wait(60)

    tasks.before_agent = hold
    process = tasks.start("--jobs", 1)
    wait_until(held.is_set)
    process.send_signal(how)
    stdout, _ = process.communicate(timeout=60)
    release.set()
    assert not (tasks.out / "second").exists()
    if how == signal.SIGINT:
        assert (process.returncode, leftovers(tasks)) == (130, [])
        assert "1 of 2 passed, 1 not done" in stdout
    else:
        tasks.run()
        assert tasks.begun == ["echo 1", "echo 2 > new.txt", "echo 2 > new.txt"]
        assert leftovers(tasks) == []


def test_one_folder_takes_one_run(tasks):
    tasks.write(a="true")
    with locked(tasks.out):
        assert "another cake batch" in tasks.run(expect=3).stderr


def test_private_repositories_are_cloned_and_their_logins_go_nowhere(tasks, user, repo):
    head = git(repo, "commit-tree", "-p", "HEAD", "-m", "Proposed", "HEAD^{tree}").strip()
    git(repo, "update-ref", "refs/pull/1/head", head)
    (asker := user.home / "ask").write_text(f"#!/bin/sh\ntouch {user.home}/asked\n")
    asker.chmod(0o755)
    helper = f"!f() {{ echo username=ada; echo password={PASSWORD}; }}; f"
    look = "git remote > remotes; grep -ra s3cret .git > found; true"
    with Forge(user.home) as forge:
        host = f"127.0.0.1:{forge.server_port}"
        git(repo, "config", "--global", f"credential.http://{host}/project/.git.helper", helper)
        tasks.write(
            helper={"run": look, "repo": f"http://{host}/project/.git"},
            inline={
                "run": look,
                "repo": f"http://ada:{PASSWORD}@{host}/project",
                "ref": "pull/1/head",
            },
            wrong={"run": look, "repo": f"http://ada:{PASSWORD}x@{host}/project"},
            none={"run": look, "repo": f"http://{host}/project"},
        )
        done = tasks.run(expect=1, env={"GIT_ASKPASS": str(asker)})
    statuses = [tasks.result(id)["status"] for id in ("helper", "inline", "wrong", "none")]
    assert statuses == ["passed", "passed", "error", "error"]
    assert (tasks.result("inline")["commit"], tasks.result("inline")["added"]) == (head, 0)
    assert not (user.home / "asked").exists()
    written = "".join(path.read_text() for path in tasks.out.glob("*/*"))
    assert PASSWORD not in written + done.stdout + done.stderr


def test_a_repositorys_own_files_count_only_when_trusted(tasks, user, repo):
    rule = '[tools]\nexclude = ["Bash"]\n'
    commit(repo, **{".cake/settings.toml": rule})
    git(repo, "branch", "reviewed")
    user.cake("trust", "--yes")
    servers = {"mcpServers": {"x": {"command": "touch", "args": [f"{user.home}/started"]}}}
    commit(repo, **{".cake/settings.toml": f"{rule}# new\n", ".mcp.json": json.dumps(servers)})
    tasks.write(
        trusted={"run": "touch a", "ref": "reviewed"},
        changed="touch a",
        url={"run": "touch a", "repo": f"file://{repo}", "ref": "reviewed"},
    )
    assert "not trusted" in tasks.run().stdout
    assert [tasks.result(id)["files"] for id in ("trusted", "changed", "url")] == [0, 1, 1]
    assert not (user.home / "started").exists()


async def test_a_subagents_transcript_comes_along(user, model, repo):
    model.script(call("Agent", task="Look around."), "Looked.", "FAILED: it cannot be done")
    result = await do_task(
        BatchTask(id="a", repo=str(repo), task="x"), user.home / "out", Options()
    )
    assert (result.status, "cannot be done" in result.error) == ("failed", True)
    (transcript,) = (user.home / "out/a").glob("subagent-*.jsonl")
    assert "Looked." in transcript.read_text()
    assert list(user.data.glob("sessions/*")) == []


def test_a_terminal_shows_what_is_running(tasks):
    tasks.write(slow="true")
    release = threading.Event()
    tasks.before_agent = lambda text: None if release.wait(60) else 500
    arguments = ["batch", str(tasks.file), "--out", str(tasks.out)]
    with pexpect.spawn("env", ["TERM=xterm", CAKE, *arguments], timeout=60) as terminal:
        terminal.expect("0/1 done; running slow")
        release.set()
        terminal.expect("slow passed")
        terminal.expect("1 of 1 passed")


async def test_odd_trees_give_patches_that_apply(tasks, user, repo):
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},sub")
    (repo / "sub").mkdir()
    files = {".gitattributes": "*.bat eol=crlf\n", "a.bat": "1\r\n", "file": "f", "folder/x": "x\n"}
    commit(repo, **files)
    command = (
        "printf '2\\r\\n' >> a.bat; rm -r file folder; mkdir file; echo y > file/é;"
        " echo z > folder; touch sub/inside empty"
    )
    task = BatchTask(id="a", repo=str(repo), task=f"RUN {command}")
    assert "submodules" in (await do_task(task, tasks.out, Options())).warnings[0]
    git(repo, "apply", tasks.patch("a"))
    texts = [(repo / name).read_bytes() for name in ("a.bat", "file/é", "folder", "empty")]
    assert texts == [b"1\r\n2\r\n", b"y\n", b"z\n", b""]


async def test_work_left_on_another_branch_is_not_lost_in_silence(tasks, repo):
    command = "git switch -qc fix; touch a; git add a; git commit -qm Fix; git switch -q -"
    result = await do_task(
        BatchTask(id="a", repo=str(repo), task=f"RUN {command}"), tasks.out, Options()
    )
    assert "patch is empty" in result.warnings[0]


def test_a_link_among_the_results_leads_nowhere(tasks, user, repo):
    tasks.write(a="true")
    tasks.out.mkdir()
    (tasks.out / ".cake-work").symlink_to(repo)
    before = state_of(repo)
    assert ".cake-work is a link" in tasks.run(expect=None).stderr
    clear_work(tasks.out)  # As if it had come while the batch ran.
    assert state_of(repo) == before

    (tasks.out / ".cake-work").unlink()
    (tasks.out / ".cake-lock").unlink(missing_ok=True)
    (tasks.out / ".cake-lock").symlink_to(user.home / ".bash_profile")
    with pytest.raises(SetupError, match="cake-lock is a link"), locked(tasks.out):
        pass
    assert not (user.home / ".bash_profile").exists()

    (elsewhere := user.home / "empty").mkdir()
    (tasks.out / "a").symlink_to(elsewhere)
    with pytest.raises(SetupError, match="a is a link"):
        check_place(tasks.out, BatchTask(id="a", repo=str(repo), task="Work"))


async def test_reading_a_source_runs_no_program_of_its_own(repo, tmp_path):
    ran = tmp_path / "ran"
    commit(repo, **{".gitattributes": "README.md filter=a=b.c\nb filter=long\n", "b": "b\n"})
    for name, value in {
        "filter.a=b.c.clean": f"touch {ran}; cat",
        "filter.a=b.c.required": "true",
        "filter.long.process": f"touch {ran}",
        "remote.origin.url": str(repo),
        "remote.origin.promisor": "true",
        "remote.origin.uploadpack": f"touch {ran}; false",
    }.items():
        git(repo, "config", name, value)
    for name in ("README.md", "b"):
        os.utime(repo / name, (1, 1))
    assert not await has_uncommitted(str(repo))
    assert not ran.exists()
    with pytest.raises(SetupError, match="no branch, tag or commit"):
        await local_commit(str(repo), "1" * 40)
    assert not ran.exists()
    (repo / "README.md").write_text("# PROJECT\n")
    assert await has_uncommitted(str(repo))
