import asyncio
import json
import time
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from cake.cli.serve import schedule_command
from cake.client.registry import server_dir
from cake.config.project import find_project
from cake.core.changes.review import Review
from cake.errors import SetupError
from cake.serve.schedules import Schedule, Schedules, local_timezone
from tests.serve.helpers import Held, serving
from tests.support.model import bash, block
from tests.support.waiting import until

MINUTE = 60


def add(name="job", cron="* * * * *", **fields):
    fields = {"timezone": "UTC", "prompt": "Tidy up."} | fields
    Schedules(find_project()).add(Schedule(name=name, cron=cron, **fields))


def stored():
    return Schedules(find_project()).all()[0]


def add_for_later(**fields):
    """A schedule that only the test's own ticks fire. Returns its first time."""
    first = (time.time() // MINUTE + 60) * MINUTE
    add(settled=first - 1, **fields)
    return first


async def finished(server):
    await asyncio.gather(*server.scheduler.running.values())
    return stored()


def cli(*words):
    return CliRunner().invoke(schedule_command, words, catch_exceptions=False)


def test_add_list_and_remove(repo):
    added = cli("add", "night", " 30 3  * * MON ", "Fix\x1b[2J it", "--tz", "Asia/Tokyo")
    assert "night: 30 3 * * mon (Asia/Tokyo), next" in added.stdout
    assert "not running here" in added.stderr
    assert "03:30\n  Fix\\x1b[2J it" in cli("list").stdout
    assert json.loads(cli("list", "--json").stdout)[0]["timeout_secs"] == 3600
    with pytest.raises(SetupError, match="already"):
        cli("add", "night", "@daily", "Again")
    with pytest.raises(SetupError, match="has: night"):
        cli("remove", "day")
    with pytest.raises(SetupError, match="unknown model"):
        cli("add", "day", "@daily", "Again", "--model", "nope")
    cli("remove", "night")
    assert cli().stdout == ""


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cron": "* * * * * *"}, "number of fields"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "0 0 30 2 *"}, "bad day"),
        ({"timezone": "Mars/Olympus"}, "time zone"),
        ({"timezone": "../../etc/passwd"}, "time zone"),
        ({"timezone": "Europe"}, "time zone"),
        ({"name": "a b"}, "name"),
        ({"prompt": " "}, "needs a task"),
    ],
)
def test_bad_schedules_are_refused(repo, fields, cause):
    with pytest.raises(SetupError, match=cause):
        add(**fields)


@given(st.lists(st.text("0123456789*/,-#lwmon²", min_size=1, max_size=4), min_size=5, max_size=5))
def test_any_expression_is_refused_or_fires_in_the_future(repo, fields):
    try:
        add(cron=" ".join(fields))
    except SetupError:
        return
    assert stored().next_after(now := time.time()).timestamp() > now
    Schedules(find_project()).remove("job")


def test_a_time_fires_once_when_the_clocks_change(repo, monkeypatch):
    monkeypatch.setenv("TZ", ":Europe/Berlin")
    schedule = Schedule(name="n", cron="30 2 * * *", timezone=local_timezone(), prompt="p")

    def after(*moment):
        firing = schedule.next_after(datetime(*moment, tzinfo=UTC).timestamp())
        return f"{firing.astimezone(UTC):%d %H:%M}"

    assert after(2027, 3, 28, 0, 0) == "28 01:00"
    assert after(2027, 10, 31, 0, 0) == "31 00:30"
    assert after(2027, 10, 31, 1, 10) == "01 01:30"


def test_a_newer_or_damaged_file_is_refused_and_kept(repo):
    add()
    path = server_dir(find_project()) / "schedules.json"
    for text, cause in (('{"version": 2}', "newer cake"), ("{", "damaged"), ("[]", "damaged")):
        path.write_text(text)
        with pytest.raises(SetupError, match=cause):
            add("other")
        assert path.read_text() == text


async def test_a_run_is_staged_unasked_and_ready_to_apply(repo, model):
    model.judge = lambda asked: block() if "rm" in asked["command"] else '{"verdict": "allow"}'
    model.script(bash("rm README.md"), bash("touch made"))
    async with serving(sandbox_mode="bind") as server:
        await server.scheduler.tick(add_for_later())
        assert (await finished(server)).last_outcome == "success, 1 call denied"
        assert not (repo / "made").exists()
        assert Review(find_project()).patch() == b""
        Review(find_project(), stored().last_session).apply()
        assert "cake apply" in server.said[-1]
    assert {path.name for path in repo.iterdir()} == {".git", "README.md", "made"}


async def test_a_run_never_overlaps_itself_and_a_restart_does_not_repeat_it(repo, model):
    model.script(held := Held())
    first = add_for_later()
    async with serving() as server:
        await server.scheduler.tick(first)
        await until(held.reached.is_set)
        await server.scheduler.tick(first + MINUTE)
        assert "still running" in server.said[-1]
        path = server_dir(find_project()) / "schedules.json"
        as_if_killed = path.read_bytes()
    assert stored().last_outcome == "the server stopped"
    path.write_bytes(as_if_killed)
    assert stored().last_outcome == "running"
    async with serving() as server:
        await server.scheduler.tick(first + MINUTE + 1)
        assert (await finished(server)).last_outcome == "the server stopped"
        assert len(model.requests) == 1
        await server.scheduler.tick(first + 2 * MINUTE)
        assert (await finished(server)).last_outcome == "success"


async def test_a_firing_long_past_is_skipped(repo, model):
    add(cron="0 0 1 1 *", settled=datetime(2999, 12, 1, tzinfo=UTC).timestamp())
    async with serving() as server:
        await server.scheduler.tick(datetime(3000, 1, 1, 0, 6, tzinfo=UTC).timestamp())
        assert (await finished(server)).last_outcome == "missed"


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"timeout_secs": 1}, "failed: timed out after 1 s"),
        ({"mode": "bind"}, "could not run: this server's mode is overlay"),
        ({"model": "nope"}, "could not run: unknown model"),
    ],
)
async def test_a_run_that_hangs_or_cannot_start_says_so(repo, model, fields, outcome):
    model.script(Held())
    first = add_for_later(**fields)
    async with serving() as server:
        await server.scheduler.tick(first)
        assert (await finished(server)).last_outcome.startswith(outcome)
        assert not server.pool.open
