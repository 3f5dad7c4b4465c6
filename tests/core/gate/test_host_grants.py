"""Who may grant a host. No test here connects to a granted one."""

from itertools import product

import pytest

from cake.agent import events
from cake.config.project import find_project
from cake.core.sandbox.client import WorkerSandbox
from cake.store.rules import RememberedApproval, save_rules
from tests.support.agent import answer_with, heard, run_task, session_with
from tests.support.model import ALLOW, bash, block


@pytest.fixture
def granted(monkeypatch):
    """The hosts with which each Bash command reached the sandbox."""
    seen, run = [], WorkerSandbox.run

    def spy(sandbox, command):
        if command.argv[0].endswith("bash"):
            seen.append(tuple(command.hosts))
        return run(sandbox, command)

    monkeypatch.setattr(WorkerSandbox, "run", spy)
    return seen


@pytest.mark.parametrize(
    ("judge", "answer", "hosts"),
    [
        ({}, ALLOW, ("docs.example",)),
        ({"enabled": False}, ALLOW, ()),
        ({"allowlist": ["true"]}, block(), ()),
    ],
)
async def test_only_a_verdict_grants(user, repo, model, granted, judge, answer, hosts):
    user.configure(tools={"bash": {"judge": judge}})
    model.judge = lambda asked: answer
    model.script(bash("true", hosts=["docs.example"]))
    await run_task()
    assert granted == [hosts]


async def test_the_embedded_model_grants_nothing(repo, model, granted, monkeypatch):
    monkeypatch.setattr("cake.agent.start.is_embedded", lambda model: True)
    model.script(bash("true", hosts=["docs.example"]))
    await run_task()
    assert granted == [()]


@pytest.mark.parametrize(
    ("judge", "opener"),
    [("hosted", "judge"), *product(["embedded", "off"], [None, "user", "list", "rule"])],
)
async def test_fetch_is_offered_only_if_a_host_can_open(
    user, repo, model, monkeypatch, judge, opener
):
    monkeypatch.setattr("cake.agent.start.is_embedded", lambda model: judge == "embedded")
    user.configure(
        tools={"bash": {"judge": {"enabled": judge != "off"}}},
        sandbox={"allow_hosts": ["docs.example"] if opener == "list" else []},
    )
    rule = (None, ("docs.example",)) if opener == "rule" else ("make", ())
    save_rules(find_project(), [RememberedApproval(*rule)])
    await run_task(patience=None if opener == "user" else 0)
    offered = [tool["function"]["name"] for tool in model.requests[0]["tools"]]
    assert "Bash" in offered
    assert ("Fetch" in offered) == (opener is not None)


async def test_a_refused_host_allowed_once_opens_for_that_command_once(repo, model, granted):
    fetch = "test -e asked || { touch asked; curl -sf http://docs.example/; }"
    model.script(bash(fetch), bash("true"), bash(fetch), bash(fetch))
    async with session_with(patience=None) as session:
        answer_with(session, "once")
        await session.prompt("Go.")
    assert heard(session, events.Question)[0].hosts == ["docs.example"]
    assert heard(session, events.Connected)[0].allowed is False
    assert '"type":"connection"' in session.transcript_path.read_text()
    assert granted == [(), (), ("docs.example",), ()]


async def test_a_check_runs_again_at_once_when_its_host_is_allowed(repo, model, granted):
    check = "test -e asked || { touch asked; curl -sf http://docs.example/; }"
    async with session_with(patience=None, until=check) as session:
        answer_with(session, "once")
        done = await session.prompt("Go.")
    assert done.check["passed"] and done.turn_count == 1
    assert granted == [(), ("docs.example",)]


async def test_a_command_that_succeeds_asks_only_for_a_host_that_it_names(user, repo, model):
    user.configure(tools={"bash": {"judge": {"enabled": False}}})
    fetch = "curl -s http://docs.example/ | cat"
    model.script(bash(fetch), bash(fetch, hosts=["docs.example"]))
    async with session_with(patience=None) as session:
        answer_with(session, "deny")
        await session.prompt("Go.")
    assert len(heard(session, events.Question)) == 1
    assert "succeeded without docs.example" in model.results[0]
    assert "denied access" in model.results[1]


async def test_a_job_keeps_its_grant_until_it_ends(repo, model):
    model.script(bash("sleep 600", hosts=["docs.example"], background=True))
    async with session_with() as session:
        await session.prompt("Go.")
        grants = session.resources.sandbox.current._proxy.grants
        assert ("docs.example",) in [grant.hosts for grant in grants.values()]
        await session.jobs("stop")
        assert not any(grant.hosts for grant in grants.values())


async def test_a_command_that_needs_two_hosts_can_be_allowed_once(repo, model, granted):
    fetch = "for h in a b; do test -e $h || { touch $h; curl -sf http://$h.test/; exit; }; done"
    model.script(*(bash(fetch) for _ in range(4)))
    async with session_with(patience=None) as session:
        answer_with(session, "once")
        await session.prompt("Go.")
    assert heard(session, events.Question)[1].hosts == ["a.test", "b.test"]
    assert granted == [(), ("a.test",), ("a.test", "b.test"), ()]


async def test_hosts_approved_with_one_command_open_for_no_other(repo, model, granted):
    save_rules(find_project(), [RememberedApproval("true", ("docs.example",))])
    model.script(bash("ls"))
    await run_task()
    assert granted == [()]


async def test_a_denied_host_stays_closed(repo, model, granted):
    fetch = "test -e asked || { touch asked; curl -sf http://docs.example/; }"
    model.script(bash(fetch), bash(fetch))
    async with session_with(patience=None) as session:
        answer_with(session, "deny")
        await session.prompt("Go.")
    assert "denied access" in model.results[0] and granted == [(), ()]


async def test_a_flood_of_refusals_is_not_all_recorded(repo, model, monkeypatch):
    monkeypatch.setattr("cake.agent.sandbox.MAX_RECORDED_REFUSALS", 3)
    model.script(bash("curl -s 'http://docs.example/[1-9]'"))
    _, session = await run_task()
    assert len(heard(session, events.Connected)) == 3
    assert ["not recorded" in notice.text for notice in heard(session, events.Notice)] == [True]
