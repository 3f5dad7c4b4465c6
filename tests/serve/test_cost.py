import json

import pytest

from tests.serve.helpers import serving, tasks_done
from tests.serve.test_schedules import add_for_later, cli, finished, stored
from tests.support.model import call


@pytest.fixture
def costly(user, model, repo):
    """Each reply costs a dollar, and asks for more."""
    user.use_model(model, price_input=0, price_output=200_000)
    model.script(*(call("Read", path="README.md") for _ in range(6)))


async def test_a_session_has_a_name_and_can_only_lower_the_limit(costly):
    async with serving(max_cost=2) as server:
        for name, asked, spent in (("low", 1, 1), ("high", 9, 2)):
            await server.client.create(name=name, max_cost=asked)
            session = await server.client.resume(name)
            await session.send("Go.")
            done = (await tasks_done(session))[-1]
            assert (done.limit, done.exit_code, done.cost["total"]) == ("max_cost", 2, spent)
            assert (await session.status()).cost["total"] == spent
        assert {info.name for info in await server.client.sessions()} == {"low", "high"}


async def test_a_schedule_has_a_limit_and_hears_of_its_timeout(costly, model, monkeypatch):
    monkeypatch.setattr("cake.agent.task._NEARLY_SPENT", 0)
    assert "at most $2.00" in cli("add", "a", "@daily", "Go", "--max-cost", "2").stdout
    limit = stored().max_cost
    cli("remove", "a")
    async with serving() as server:
        await server.scheduler.tick(add_for_later(max_cost=limit))
        assert "limit_exceeded" in (await finished(server)).last_outcome
    assert len(model.requests) == 2
    assert " seconds. Then the task is stopped" in json.dumps(model.requests[-1])
