"""What the server records of work that nobody watches."""

from tests.serve.helpers import serving, tasks_done
from tests.serve.test_schedules import MINUTE, add_for_later, cli, finished
from tests.support.model import ALLOW, bash, block


async def test_a_schedule_is_held_to_its_check(user, repo, model):
    user.configure(limits={"max_checks": 1})
    first = add_for_later(until="test -e made")
    model.script(bash("touch other"), "Made it.", bash("touch made"))
    async with serving(apply_on_success=True, sandbox_mode="overlay") as server:
        for minute, outcome in enumerate(["failed: check_failed", "success"]):
            await server.scheduler.tick(first + minute * MINUTE)
            assert (await finished(server)).last_outcome == outcome
    assert (repo / "made").exists() and not (repo / "other").exists()
    assert "until `make`" in cli("add", "other", "@daily", "Fix.", "--until", "make").stdout


async def test_a_run_that_gave_up_or_was_refused_has_failed(repo, model):
    model.judge = lambda asked: block() if "refused" in asked["command"] else ALLOW
    refused = "failed: not_done, 1 call denied"
    runs = [
        ([bash("touch a"), "FAILED: there is no database."], "failed: not_done"),
        ([bash("touch a"), bash("echo refused"), "Done."], refused),
        ([bash("echo refused"), bash("ls"), "Done."], refused),
        ([bash("echo refused"), bash("touch a"), "Done."], "success, 1 call denied"),
        ([bash("ls"), "Nothing has FAILED: all is well."], "success"),
    ]
    first = add_for_later()
    async with serving() as server:
        for minute, (replies, outcome) in enumerate(runs):
            model.script(*replies)
            await server.scheduler.tick(first + minute * MINUTE)
            assert (await finished(server)).last_outcome == outcome


async def test_a_client_gives_a_check_or_leaves_a_session_unattended(user, repo, model):
    user.configure(limits={"max_checks": 1})
    model.script("Done.", "FAILED: no access.")
    async with serving() as server:
        created = await server.http.post("/v1/sessions", json={"unattended": True})
        session = await server.client.resume(created.json()["session_id"])
        await session.send("Fix it.", until="false")
        assert (await tasks_done(session))[-1].subtype == "check_failed"
        await session.send("Fix it.")
        assert (await tasks_done(session, 2))[-1].subtype == "not_done"
