import json
import random
import stat

import pytest

from cake.errors import CakeError, SetupError
from tests.support.agent import assert_paired, run_task, session_with
from tests.support.model import bash, call


async def test_list_show_search_and_remove(user, repo, model):
    model.script(call("Agent", task="Count the plums."), "Twelve plums.", "Done.")
    _, first = await run_task("Bake a tart.\nWith care.")
    _, fork = await run_task("Now a pie.", fork=first.id[:8])
    assert "Bake a tart." in json.dumps(model.requests[-1])
    assert "pie" not in first.transcript_path.read_text()
    assert stat.S_IMODE(first.transcript_path.stat().st_mode) == 0o600

    listed = json.loads(user.cake("sessions", "list", "--json").stdout)
    assert (listed[0]["session_id"], listed[0]["first_prompt"]) == (fork.id, "Bake a tart.")
    tree = user.cake("sessions").stdout.splitlines()
    assert tree[0].startswith(first.id[:8]) and tree[1].startswith(f"  {fork.id[:8]}")
    assert "user: Now a pie." in user.cake("sessions", "show", fork.id).stdout
    assert "Twelve plums." in user.cake("sessions", "search", "TWELVE p").stdout
    user.cake("sessions", "search", "quince", expect=1)
    user.cake("sessions", "rm", first.id)
    assert list(user.data.glob("sessions/*")) == [fork.transcript_path]


async def test_a_session_has_one_writer(repo, model):
    async with session_with() as session:
        with pytest.raises(SetupError, match="open in another cake"):
            await run_task(resume=session.id)


async def test_a_session_is_not_resumed_in_another_project(user, repo, model, monkeypatch):
    _, session = await run_task()
    monkeypatch.chdir(user.make_repo("other"))
    with pytest.raises(SetupError, match="belongs to"):
        await run_task(resume=session.id)


async def test_a_newer_format_is_refused_and_left_alone(repo, model):
    _, session = await run_task()
    newer = session.transcript_path.read_text().replace('"format_version":4', '"format_version":5')
    session.transcript_path.write_text(newer)
    with pytest.raises(CakeError, match="has format 5"):
        await run_task(resume=session.id)
    assert session.transcript_path.read_text() == newer


@pytest.mark.parametrize("seed", range(8))
async def test_a_cut_or_damaged_transcript_resumes(repo, model, seed):
    model.script(["Two things.", bash("echo a"), bash("echo b")], bash("echo c"))
    _, session = await run_task()
    first, _, rest = session.transcript_path.read_bytes().partition(b"\n")
    chance = random.Random(seed)
    lines = rest[: chance.randrange(len(rest) // 3, len(rest))].split(b"\n")
    lines[chance.randrange(len(lines))] = chance.choice(
        [b"\0\xff", b'{"type":"turn_usage","session_id":"","task_id":"","turn":1,"usage":7}']
    )
    session.transcript_path.write_bytes(b"\n".join([first, *lines]))
    for task in ("After the crash.", "And again."):
        done, _ = await run_task(task, resume="latest")
        assert done.subtype == "success"
        assert_paired(model.requests[-1])
    assert "After the crash." in json.dumps(model.requests[-1])


async def test_an_overlay_follows_resume_and_is_copied_by_a_fork(repo, model):
    model.script(bash("echo one > staged"), "Done.", bash("echo two >> staged"), "Done.")
    _, first = await run_task(sandbox_mode="overlay")
    await run_task(fork=first.id)
    model.script(bash("cat staged"))
    await run_task(resume=first.id)
    assert model.results[-1].startswith("one\n[exit:0") and not (repo / "staged").exists()
    with pytest.raises(SetupError, match="staged changes"):
        await run_task(resume=first.id, sandbox_mode="bind")


async def test_a_session_without_a_task_leaves_nothing_to_continue(repo, model):
    _, first = await run_task()
    async with session_with():
        pass
    _, resumed = await run_task(resume="latest")
    assert resumed.id == first.id


async def test_a_session_is_not_resumed_from_the_project_around_its_own(repo, model, monkeypatch):
    (repo / "inner/.hg").mkdir(parents=True)
    monkeypatch.chdir(repo / "inner")
    _, session = await run_task()
    monkeypatch.chdir(repo)
    with pytest.raises(SetupError, match="belongs to"):
        await run_task(resume=session.id)


@pytest.mark.parametrize("field", ["sandbox", "model_name", "system_prompt", "git"])
async def test_a_field_of_the_wrong_type_does_not_lock_a_session(repo, model, field):
    _, session = await run_task("The first task.")
    records = map(json.loads, session.transcript_path.read_text().splitlines())
    damaged = (record | {field: 7} if field in record else record for record in records)
    session.transcript_path.write_text("".join(json.dumps(record) + "\n" for record in damaged))
    done, _ = await run_task(resume="latest")
    assert done.result == "Done." and "The first task." in json.dumps(model.requests[-1])


async def test_removing_a_session_removes_its_stored_output(user, repo, model):
    model.script(bash("seq 15000"))
    _, session = await run_task()
    assert any(session.resources.outputs.folder.iterdir())
    user.cake("sessions", "rm", session.id)
    assert not session.resources.outputs.folder.exists()


async def test_a_session_that_vanishes_does_not_break_the_listing(user, repo, model):
    _, session = await run_task()
    (user.data / "sessions/gone.jsonl").symlink_to("nowhere")
    assert (await run_task(resume="latest"))[1].id == session.id
