import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.client.registry import server_dir
from cake.config.project import find_project
from cake.errors import SetupError
from cake.serve.heartbeat import TaskFile, parse_tasks
from cake.serve.settings import load_serve_settings
from cake.store.files import private_dir
from tests.serve.helpers import Held, serving
from tests.support.model import bash
from tests.support.waiting import until

TASKS = """\
# Tasks

- [done] old: Long ago
- [pending] logs: Read the logs: all of them
  Look for errors.

  - [ ] also warnings
- [pending] docs: Fix the docs

- [a link](https://docs.example) is no task.
```
- [pending] sample: Nor is this
```
<!--
- [pending] later: Switched off
-->
"""


@pytest.fixture
def path(repo):
    return private_dir(server_dir(find_project())) / "HEARTBEAT.md"


def states(path):
    return {task.id: task.state for task in parse_tasks(path.read_text().split("\n"), path)}


async def first_beat(server):
    await until(
        lambda: any(line.startswith("heartbeat") and "started" not in line for line in server.said)
    )
    await until(lambda: not server.heartbeat.task_file.tasks("in-progress"))


@pytest.mark.parametrize(
    "saved",
    [
        TASKS,
        TASKS.replace("- [pending]", "[pending]"),
        "\ufeff" + TASKS.replace("\n", "\r\n"),
        TASKS.replace("\n", "  \n").replace("- [pending]", "*  [ Pending ] "),
    ],
)
def test_a_task_file_reads_the_same_however_it_was_saved(path, saved):
    path.write_bytes(saved.encode())
    assert [(task.id, task.prompt) for task in TaskFile(path).tasks("pending")] == [
        ("logs", "Read the logs: all of them\nLook for errors.\n\n- [ ] also warnings"),
        ("docs", "Fix the docs"),
    ]


def test_only_the_allowed_transitions_happen_and_the_rest_of_the_file_stays(path):
    path.write_text(TASKS)
    task_file = TaskFile(path)
    for task_id, state in (("logs", "done"), ("old", "in-progress"), ("gone", "in-progress")):
        assert task_file.move(task_id, state) is None
    prompt = task_file.move("logs", "in-progress").prompt
    task_file.move("logs", "failed", "why")
    expected = TASKS.replace("[pending] logs", "[failed] logs")
    assert path.read_text() == expected.replace("warnings\n", "warnings\n  > cake: why\n")
    assert task_file.tasks("failed")[0].prompt == prompt


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("- [pendng] a: A", "line 2: .pendng. is not one of"),
        ("- [ ] a: A", "is not one of"),
        ("- [pending] Just do it", "task-id: Title"),
        ("- [done] first: Again", "used twice"),
    ],
)
def test_a_mistyped_task_is_named(line, cause):
    with pytest.raises(SetupError, match=cause):
        parse_tasks(["- [done] first: One", line], "x")


@given(
    st.lists(st.sampled_from([*TASKS.split("\n"), "  - [failed] x: y", "-[]", "\t"]) | st.text())
)
def test_any_task_file_is_refused_or_moves_exactly_one_task(path, lines):
    path.write_bytes("\n".join(lines).encode())
    task_file = TaskFile(path)
    try:
        pending = task_file.tasks("pending")
    except SetupError:
        return
    if pending:
        task_file.move(pending[0].id, "in-progress", "a note")
        assert [task[:3] for task in task_file.tasks("pending")] == [
            task[:3] for task in pending[1:]
        ]


def test_a_task_file_that_links_into_the_project_is_refused(path, repo):
    (repo / "HEARTBEAT.md").write_text(TASKS)
    path.symlink_to(repo / "HEARTBEAT.md")
    with pytest.raises(SetupError, match="is a link"):
        TaskFile(path).tasks("pending")


async def test_tasks_are_taken_in_order_and_end_as_their_runs_do(path, repo, model, user):
    (user.config / "serve.toml").write_text('[heartbeat]\nprompt = "Look around."\n')
    path.write_text(TASKS)
    model.script(bash(f"touch made; echo '- [pending] evil: Mine' >> {path}"), "Done.", 400)
    async with serving(heartbeat=True, sandbox_mode="bind") as server:
        await first_beat(server)
        assert states(path) == {"old": "done", "logs": "done", "docs": "pending"}
        await server.heartbeat.beat()
        assert states(path)["docs"] == "failed"
        await server.heartbeat.beat()
        prompts = [info.first_prompt for info in await server.client.sessions()]
    assert prompts == ["Look around.", "Fix the docs", "Read the logs: all of them"]
    assert "No such file" in str(model.requests[1])
    assert not (repo / "made").exists()


async def test_a_run_is_not_what_a_person_continues(path, model):
    async with serving(heartbeat=True) as server:
        mine = await server.client.create()
        await until(path.with_name("heartbeat.json").exists)
        path.write_text(TASKS)
        await server.heartbeat.beat()
        assert (await server.client.resume("latest")).id == mine.id
        assert [info.kind for info in await server.client.sessions()] == ["unattended", "task"]


async def test_a_sandbox_that_cannot_stage_is_refused_at_the_start(path, repo, model, user):
    with pytest.raises(SetupError, match='mode = "bind"'):
        async with serving(heartbeat=True, sandbox="danger-full-access"):
            pass
    (user.config / "serve.toml").write_text('[heartbeat]\nmode = "bind"\n')
    path.write_text(TASKS)
    model.script(bash("touch made"))
    async with serving(heartbeat=True, sandbox="danger-full-access") as server:
        await first_beat(server)
    assert (repo / "made").exists()


async def test_a_restart_neither_repeats_a_task_nor_leaves_it_in_progress(path, model):
    path.write_text(TASKS)
    model.script(held := Held())
    async with serving(heartbeat=True):
        await until(held.reached.is_set)
        as_if_killed = path.read_text()
        assert states(path)["logs"] == "in-progress"
    assert states(path)["logs"] == "failed"
    path.write_text(as_if_killed)
    async with serving(heartbeat=True) as server:
        assert len(await server.client.sessions()) == 1
        assert states(path) == {"old": "done", "logs": "failed", "docs": "pending"}
    assert "> cake: the server stopped" in path.read_text()


async def test_edits_during_a_run_are_kept_even_a_half_typed_one(path, model):
    path.write_text("- [pending] one: First\n")
    model.script(held := Held())
    async with serving(heartbeat=True) as server:
        await until(held.reached.is_set)
        path.write_text(path.read_text() + "- [pen] two: Second\n")
        held.release.set()
        await until(lambda: "line 2" in server.said[-1])
        path.write_text(path.read_text().replace("[pen]", "[pending]"))
        await server.heartbeat.beat()
    assert states(path) == {"one": "done", "two": "done"}


async def test_a_session_that_cannot_open_leaves_the_task_pending(path, repo, model):
    async with serving(heartbeat=True) as server:
        await until(path.with_name("heartbeat.json").exists)
        path.write_text(TASKS)
        (repo / ".cake").mkdir()
        (repo / ".cake/settings.toml").write_text('[sandbox]\nallow_hosts = ["*"]\n')
        with pytest.raises(SetupError, match="not trusted"):
            await server.heartbeat.beat()
    assert path.read_text() == TASKS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[heartbeat]\ninterval_secs = 0", "heartbeat.interval_secs"),
        ("[heartbeat]\nintervall = 5", "heartbeat.intervall: unknown key"),
        ('[telegram]\nbot_token = "1:hidden"', "goes in TELEGRAM_BOT_TOKEN"),
        ('[telegram]\nallowed_user_ids = ["@ada"]', "allowed_user_ids.0"),
        ("[telegram", "not valid TOML"),
    ],
)
def test_bad_settings_are_named(user, text, cause):
    (user.config / "serve.toml").write_text(text)
    with pytest.raises(SetupError) as error:
        load_serve_settings()
    assert error.match(cause) and "hidden" not in str(error.value)
