"""A real sandbox, with the user and their programs at work while its commands run."""

import asyncio
import random
import subprocess

import pytest

from cake import api
from cake.agent.start import open_session
from cake.core.changes import recorder
from cake.core.changes.review import Review
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.usage import counts_dirty_pages
from cake.core.changes.watch import Watcher
from cake.core.disk import Disk
from tests.core.changes.test_authors import authors
from tests.support.agent import session_with
from tests.support.docker import require_image
from tests.support.model import bash
from tests.support.waiting import wait_until

IDLE = "touch started; read -r < gate"
BUSY = "touch started; until [[ -e stop ]]; do :; done"
VIM = "mv {0} {0}~; echo mine > {0}; rm {0}~"
ATOMIC = "echo mine > .{0}.tmp; mv .{0}.tmp {0}"


MOMENTS = []


@pytest.fixture(autouse=True)
def moments(monkeypatch):
    retag = Watcher.retag
    monkeypatch.setattr(Watcher, "retag", lambda self, tag: retag(self, tag) or MOMENTS.append(tag))
    monkeypatch.setattr(recorder, "LAST_SAMPLE_SECONDS", 0.04)


def pause(idle=True):
    """Until the recorder has measured the sandbox twice, and so has judged all earlier writes."""
    MOMENTS.clear()

    def is_measured():
        pairs = [(now, m.earlier.get(pid)) for m in MOMENTS[2:] for pid, now in m.usage.items()]
        return any(then and (not idle or now.is_idle_since(then)) for now, then in pairs)

    wait_until(is_measured)


async def beside(rig, command, users, then="true", **options):
    """The user works while `command` waits."""
    rig.sh("mkfifo gate")

    def work():
        try:
            wait_until((rig.root / "started").exists)
            pause(IDLE in command)
            users() if callable(users) else rig.sh(users)
            pause(IDLE in command)
        finally:
            rig.sh("echo > gate" if IDLE in command else "touch stop")

    async with api.open_workspace(options=api.Options(**options)) as workspace:
        rig.session = workspace.session_id
        await asyncio.gather(workspace.run(f"{command}; {then}"), asyncio.to_thread(work))
    return authors(rig)


def counts(rig):
    with Disk() as disk:
        return counts_dirty_pages(disk.folder(str(rig.root)))


@pytest.mark.parametrize("backend", ["native", "docker"])
async def test_beside_a_waiting_command_all_that_the_user_does_stays(rig, model, backend):
    options = {"sandbox_image": require_image()} if backend == "docker" else {}
    rig.sh("seq 10 > f; touch gone")
    users = "echo mine >> f; rm gone; git add f; git commit -qm mine"
    found = await beside(rig, f"sed -i 1d f; {IDLE}", users, "sed -i 3d f", **options)
    assert (found["f"], found["gone"]) == ({"run", "other"}, {"other"})
    rig.review.undo()
    assert rig.read("f") == rig.sh("seq 10; echo mine") and not (rig.root / "gone").exists()
    assert rig.sh("git log -1 --format=%s") == "mine\n"


async def test_the_workers_look_for_ports_does_not_make_a_waiting_command_busy(rig, model):
    rig.sh("mkdir d; touch d/{1..40}")
    deletes = "for name in d/*; do rm $name; sleep .02; done"
    found = await beside(rig, IDLE, deletes)
    assert {author for n in range(1, 41) for author in found[f"d/{n}"]} == {"other"}


async def test_a_command_that_takes_the_workers_name_is_still_busy(rig, model):
    rig.sh("touch gone")
    command = f"ln -s /bin/bash cake-worker; exec ./cake-worker -c '{BUSY}'"
    found = await beside(rig, command, "rm gone")
    assert "other" not in found["gone"]


async def test_beside_a_busy_command_saves_stay_and_nothing_else_is_cleared(rig, model):
    rig.sh("echo old | tee plain vim atomic gone emptied")
    saves = ["echo mine > plain", VIM.format("vim"), ATOMIC.format("atomic")]
    users = ";".join([*saves, "mkdir d; echo mine > d/new; rm gone; : > emptied"])
    found = await beside(rig, f"echo run > own; {BUSY}", users)
    assert found["own"] == {"run"}
    assert "other" not in found["gone"] | found["emptied"]
    for name in ("plain", "vim", "atomic", "d/new"):
        assert ("other" in found[name]) == counts(rig), name


@pytest.mark.parametrize(
    "write",
    [
        "echo more >> f",
        "printf X | dd of=f conv=notrunc status=none",
        "truncate -s 2 f; truncate -s 9999 hole; ln f twin; mv g moved",
        "(echo child > new) & wait",
    ],
)
async def test_a_write_that_dirties_no_page_is_still_the_runs(rig, model, write):
    rig.sh("echo old | tee f g")
    async with api.open_workspace() as workspace:
        rig.session = workspace.session_id
        await workspace.run(f"echo run >> f; sleep 0.15; {write}; sleep 0.1")
    assert set().union(*authors(rig).values()) == {"run"}


async def test_a_log_that_the_users_program_holds_is_not_the_runs(rig, model):
    script = "exec >> log; while read -r line; do echo $line; done"
    with subprocess.Popen(["bash", "-c", script], cwd=rig.root, stdin=subprocess.PIPE) as program:

        def log():
            program.stdin.write(b"line\n")
            program.stdin.flush()

        wait_until((rig.root / "log").exists)
        found = await beside(rig, BUSY.replace("do :", "do echo x > /dev/null"), log)
    assert found["log"] == {"other"}


async def test_between_prompts_the_user_and_a_background_process_are_told_apart(rig, model):
    rig.sh("mkfifo gate; echo old > gone")
    model.script(bash("(read -r < gate; echo late > late; sleep 60) &"), "Done.")
    async with session_with() as session:
        rig.session = session.id
        await session.prompt("Go.")
        for step in ("echo mine > mine; rm gone", "echo > gate", "true"):
            await asyncio.to_thread(pause)
            rig.sh(step)
    found = authors(rig)
    assert found["mine"] == found["gone"] == {"other"}
    assert found["late"] == {"run" if counts(rig) else "other"}


async def test_another_sessions_file_tool_is_not_the_busy_commands(rig, model):
    async def write():
        async with open_session(api.Options(), kind="exec") as other:
            await other.call("Write", {"path": "theirs", "content": ""})

    assert (await beside(rig, BUSY, lambda: asyncio.run(write())))["theirs"] == {"other"}


RUN = [
    "echo run-{n} > run-{n}",
    "sed -i '1i run-{n}' shared",
    "mkdir -p made/{n}; echo run-{n} > made/{n}/f",
    "rm -f doomed-{n}",
    "git tag run-{n}",
]
USER = [
    "echo mine-{n} > mine-{n}",
    "echo mine-{n} >> shared",
    "echo mine-{n} > .tmp; mv .tmp mine-{n}",
    "echo mine-{n} > mine-{n}; git add mine-{n}; git commit -qm mine-{n} mine-{n}",
    "echo mine-{n} > mine-{n}; git stash push -qu -m mine-{n} -- mine-{n}",
    "echo mine-{n} > mine-{n}; git gc -q",
    None,
]


@pytest.mark.parametrize("seed", range(3))
async def test_undo_after_interleaved_work_loses_nothing_of_the_users(rig, model, seed):
    chance, rounds = random.Random(seed), range(4)
    rig.sh("seq 20 > shared; echo old | tee doomed-{0..3}; git add .; git commit -qm base")
    rig.sh("mkfifo gate")
    scripts = [chance.choice(USER) for _ in rounds]

    async def second_session(n):
        async with api.open_workspace() as other:
            await other.run(f"echo mine-{n} > mine-{n}")

    def work(n):
        rig.sh(scripts[n].format(n=n)) if scripts[n] else asyncio.run(second_session(n))

    def during(n):
        wait_until((rig.root / f"run-at-{n}").exists)
        try:
            pause()
            work(n)
            pause()
        finally:
            rig.sh("echo > gate")

    threads, replies = [], []
    loop = asyncio.get_running_loop()
    for n in rounds:
        first, last = (script.format(n=n) for script in chance.sample(RUN, 2))
        overlaps = chance.random() < 0.7

        def reply(_, n=n, first=first, last=last, overlaps=overlaps):
            if not overlaps:
                work(n)
                return bash(f"{first}; {last}")
            threads.append(asyncio.run_coroutine_threadsafe(asyncio.to_thread(during, n), loop))
            return bash(f"{first}; touch run-at-{n}; read -r < gate; {last}")

        replies.append(reply)
    model.script(*replies, "Done.")
    async with session_with() as session:
        await session.prompt("Go.")
    await asyncio.gather(*map(asyncio.wrap_future, threads))
    history = ChangeHistory.of(rig.project).session(session.id)
    writes = [write for step in history.steps() for call in step.calls for write in call.writes]
    print(f"uncertain: {sum(write.author == 'uncertain' for write in writes)} of {len(writes)}")

    assert Review(rig.project, session.id).undo().is_complete
    rig.sh("git fsck --no-dangling")
    files = rig.sh("grep -rh --exclude-dir=.git -D skip -e mine- -e run- . || true; ls; git tag")
    stashed, committed = rig.sh("git stash list"), rig.sh("git log --format=%s")
    for n in rounds:
        assert f"mine-{n}" in (stashed if "stash" in (scripts[n] or "") else files)
        assert (f"mine-{n}" in committed) == ("commit" in (scripts[n] or ""))
        assert rig.read(f"doomed-{n}") == "old\n"
    assert "run-" not in files and "made" not in files
