"""When git runs for the digest, and that sparing it never hides work from the judge."""

import asyncio
import mmap
from contextlib import asynccontextmanager

import pytest

from cake.agent.start import open_session
from cake.config.options import Options
from cake.core.judge import digest as digest_module
from cake.core.judge import refs
from tests.support.model import ALLOW, block
from tests.support.user import git


@pytest.fixture(autouse=True)
def timeless(repo, model, monkeypatch):
    """Nothing is read again for its age, so only what is heard or stamped can renew a reading."""
    monkeypatch.setattr(digest_module, "BUDGET_SECS", 60)
    monkeypatch.setattr(digest_module, "FRESH_SECS", 3600)
    monkeypatch.setattr("cake.agent.snapshots.REST_SECS", 3600)
    monkeypatch.setattr("cake.core.changes.recorder.HEARTBEAT_SECONDS", 3600)
    monkeypatch.setattr(refs, "CLOCK_TICK_NS", 0)
    git(repo, "checkout", "-qb", "topic", "--track", "main")


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(refs, "LARGE_INDEX_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("large")


class Watched:
    def __init__(self, session):
        self.session, self.sandbox = session, session.resources.sandbox
        self.digest, self.readings = self.sandbox.digest, 0
        self.digest._run = self._counted

    async def _counted(self, command):
        self.readings += 1
        return await self.sandbox.run(command)

    async def bash(self, command, **more):
        output = await self.session.call("Bash", {"command": command, **more})
        assert not (output.is_error or output.exit_code), output.text

    async def shown(self, command="git reset --hard"):
        return (await self.session.resources.judge.rule(command)).digest


@asynccontextmanager
async def watched(cwd=None, **options):
    async with open_session(Options(**options), cwd=cwd, kind="exec") as session:
        tree = Watched(session)
        await tree.bash("true")
        facts = await tree.digest.current(exact=True)
        assert [facts[key] for key in ("modified", "untracked", "unpushed")] == ["none"] * 3
        tree.readings = 0
        yield tree


async def test_commands_that_write_nothing_run_no_git(model):
    async with watched() as tree:
        for number in range(5):
            await tree.bash(f"echo {number}")
        assert (tree.readings, model.judged[-1]["repo_digest"]["state"]) == (0, "clean")


@pytest.mark.parametrize("mode", ["bind", "ephemeral"])
async def test_edits_in_a_large_tree_run_no_git(large, model, mode):
    async with watched(sandbox_mode=mode) as tree:
        await tree.session.call("Write", {"path": "new", "content": "work"})
        for number in range(3):
            await tree.bash(f"echo {number} >> README.md")
    facts = model.judged[-1]["repo_digest"]
    assert (tree.readings, facts["modified"], facts["untracked"]) == (0, "some", "some")
    assert (facts["branch"], facts["unpushed"]) == ("topic", "none")


async def test_no_block_rests_on_a_guess(large, model):
    async with watched() as tree:
        await tree.bash("touch passing && rm passing")
        model.judge = lambda asked: ALLOW if asked["repo_digest"]["state"] == "clean" else block()
        await tree.bash("git reset -q --hard && echo work >> README.md")
        ruling = await tree.session.resources.judge.rule("git reset --hard")
    assert (ruling.verdict, ruling.digest["modified"]) == ("block", "some")
    assert ruling.digest["untracked"] == "none"


async def test_an_allow_on_a_guess_holds_for_the_true_reading(large, model):
    async with watched() as tree:
        await tree.bash("touch passing && rm passing")
        assert (await tree.shown("make"))["state"] == "dirty"
        assert (await tree.digest.current(exact=True))["state"] == "clean"
        asked = len(model.judged)
        await tree.bash("true")
        await tree.shown("make")
        assert len(model.judged) == asked


async def test_a_guess_is_put_right_while_the_model_thinks(large, until, monkeypatch):
    monkeypatch.setattr(digest_module, "IDLE_SECS", 0)
    async with watched() as tree:
        tree.digest._ahead = True
        await tree.bash("touch passing && rm passing")
        await until(lambda: tree.digest.invalidate() or tree.digest._known()["state"] == "clean")


async def test_no_command_waits_for_a_reading_that_nobody_needs(large):
    async with watched() as tree:
        started = asyncio.Event()

        async def endless(command):
            started.set()
            return await tree.sandbox.run(command._replace(argv=["sleep", "600"], timeout=600))

        tree.digest._ahead, tree.digest._run = True, endless
        await tree.bash("touch new")
        await started.wait()
        tree.digest._ahead = False
        await asyncio.wait_for(tree.bash("echo next"), 60)
        assert tree.digest._refresh.done()


async def test_the_users_writes_count_at_once(any_size, repo):
    (repo / ".git/info").mkdir(exist_ok=True)
    (repo / ".git/info/exclude").write_text("notes\n")
    (repo / "notes").touch()
    async with watched() as tree:
        with open(repo / "README.md", "ab", buffering=0) as held_open:
            held_open.write(b"unsaved")
            assert (await tree.shown())["modified"] == "some"
        assert (await tree.digest.current(exact=True))["untracked"] == "none"
        (repo / ".git/info/exclude").write_text("")
        assert (await tree.shown())["untracked"] == "some"


async def test_a_file_in_a_folder_that_has_no_watch_yet_counts(any_size, repo):
    async with watched() as tree:
        with tree.sandbox._tracker.recorder._lock:  # Keeps the folder from being looked at.
            (repo / "drafts").mkdir()
            assert (await tree.digest.current(exact=True))["untracked"] == "none"
            (repo / "drafts/first").touch()
            assert (await tree.digest.current())["untracked"] == "some"


async def test_a_save_during_a_reading_counts(repo):
    async with watched() as tree:
        has_read, is_saved = asyncio.Event(), asyncio.Event()

        async def held_up(command):
            finished = await tree.sandbox.run(command)
            has_read.set()
            await is_saved.wait()
            return finished

        tree.digest._run = held_up
        (repo / "new").touch()
        earlier = asyncio.create_task(tree.digest.current())
        await has_read.wait()
        (repo / "README.md").write_text("unsaved")
        is_saved.set()
        assert (await tree.digest.current())["modified"] == "some"
        await earlier


async def test_a_deaf_watcher_vouches_for_nothing(any_size):
    async with watched() as tree:
        tree.sandbox._tracker.recorder._watcher.close()
        await tree.bash("touch new")
        assert (await tree.shown())["untracked"] == "some"


async def test_a_write_that_nobody_hears_counts_once_the_reading_is_old(any_size, repo):
    with open(repo / "README.md", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        async with watched() as tree:
            mapping[:1] = b"!"
            tree.digest._reading = tree.digest._reading._replace(time=-3600)
            assert (await tree.shown())["modified"] == "some"


@pytest.mark.parametrize("mode", ["bind", "ephemeral"])
async def test_the_branch_and_its_commits_are_never_guessed(large, mode):
    async with watched(sandbox_mode=mode) as tree:
        for command, branch, unpushed in [
            ("git commit -q --allow-empty -m Ahead", "topic", "some"),
            ("git update-ref refs/heads/main HEAD", "topic", "none"),
            ("git branch --unset-upstream", "topic", "some"),
            ("git pack-refs --all && git branch -qu main", "topic", "none"),
            ("git rev-parse HEAD~ > .git/refs/heads/main", "topic", "some"),
            ("git checkout -q main", "main", "some"),
        ]:
            await tree.bash(command)
            facts = await tree.shown()
            assert (facts["branch"], facts["unpushed"]) == (branch, unpushed), command


async def test_the_users_push_counts_in_a_worktree(large, repo, user):
    git(repo, "worktree", "add", "-qb", "side", "--track", str(user.home / "side"), "main")
    async with watched(user.home / "side") as tree:
        git(user.home / "side", "commit", "-q", "--allow-empty", "-m", "Ahead")
        assert (await tree.shown())["unpushed"] == "some"
        git(repo, "update-ref", "refs/heads/main", "side")
        assert (await tree.shown())["unpushed"] == "none"


async def test_a_repository_made_in_the_working_directory_counts(large, repo):
    (repo / "inner").mkdir()
    async with watched(repo / "inner") as tree:
        await tree.bash("git init -qb first")
        assert (await tree.shown())["branch"] == "first"
        await tree.bash("git checkout -qb second")
        assert (await tree.shown())["branch"] == "second"
