import pytest

from cake.config.project import find_project
from cake.errors import SetupError
from cake.store.sessions import UnknownSession, find_session, list_sessions
from tests.support.agent import run_task, session_with
from tests.support.model import call


def test_a_name_stands_for_the_id(user, model, repo):
    model.script(call("Write", path="new.txt", content="x\n"))
    user.cake("--name", "Login-fix", "first")
    assert "(Login-fix) first" in user.cake("sessions").stdout
    assert "new.txt" in user.cake("diff", "login-fix").stdout
    user.cake("--resume", "login-fix", "second")
    assert "first" in str(model.requests[-1]["messages"])


async def test_a_name_belongs_to_one_session_of_one_project(user, model, repo):
    model.script(call("Agent", task="Look."))
    _, first = await run_task(name="one")
    async with session_with(fork="one", name="two") as session:
        await session.prompt("Go.")
        await session.switch()
        await session.prompt("Go.")
    names = [info.name for info in list_sessions(find_project())]
    assert sorted(map(str, names)) == ["None", "None", "one", "two"]
    assert find_session(find_project(), "one") == first.id
    with pytest.raises(UnknownSession):
        find_session(find_project(user.make_repo("other")), "one")
    for name in ("ONE", "latest", "deadbeef", "", "a b", "../a", "a" * 65):
        with pytest.raises(SetupError, match="name"):
            await run_task(name=name)
    with pytest.raises(SetupError, match="use --fork"):
        await run_task(name="three", resume="one")
