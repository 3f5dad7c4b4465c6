import pytest

from cake.agent import events
from cake.config.project import find_project
from cake.errors import CakeError
from cake.store.rules import RememberedApproval, load_rules, save_rules
from tests.support.agent import answer_with, heard, run_task, session_with
from tests.support.model import bash, block, call
from tests.support.waiting import until


@pytest.fixture
def strict(model):
    model.judge = lambda asked: block()
    return model


@pytest.mark.parametrize(("decision", "questions"), [("once", 3), ("session", 2), ("project", 2)])
async def test_an_approval_covers_exactly_one_command(repo, strict, decision, questions):
    strict.script(bash("echo a >> log"), bash("echo a >> log"), bash("echo a >>  log"))
    async with session_with(patience=None) as session:
        answer_with(session, decision)
        await session.prompt("Go.")
    assert len(heard(session, events.Question)) == questions
    assert (repo / "log").read_text() == "a\n" * 3


async def test_a_project_rule_outlives_the_session_until_it_is_revoked(user, repo, strict):
    for decision, runs in (("project", 1), ("deny", 2), ("deny", 2)):
        strict.script(bash("echo a >> log"), "Done.")
        async with session_with(patience=None) as session:
            answer_with(session, decision)
            await session.prompt("Go.")
        assert (repo / "log").read_text() == "a\n" * runs
        if decision == "deny" and not heard(session, events.Question):
            assert "echo a >> log" in user.cake("rules").stdout
            user.cake("rules", "revoke", 1)
    assert heard(session, events.Question)


async def test_an_approved_command_is_still_confined(user, repo, strict):
    (user.home / "secret").write_text("hunter2")
    strict.script(bash(f"cat {user.home}/secret"))
    async with session_with(patience=None) as session:
        answer_with(session, "once")
        await session.prompt("Go.")
    assert "exit:1" in strict.results[0] and "hunter2" not in strict.results[0]


async def test_advice_reaches_the_model(repo, strict):
    strict.script(bash("touch ran"))
    async with session_with(patience=None) as session:
        answer_with(session, "deny", "Use git stash.")
        await session.prompt("Go.")
    assert "Use git stash." in strict.results[0] and not (repo / "ran").exists()


async def test_an_unanswered_question_is_a_denial(repo, strict):
    strict.script(bash("touch ran"))
    async with session_with(patience=0.01) as session:
        await session.prompt("Go.")
        (question,) = heard(session, events.Question)
        with pytest.raises(CakeError, match="no longer open"):
            session.permissions.answer(question.question_id, "once")
    assert not (repo / "ran").exists()


async def test_an_outage_cannot_be_remembered(repo, model):
    model.judge = lambda asked: 401
    model.script(bash("touch ran"))
    async with session_with(patience=None) as session:

        def listen(event):
            if isinstance(event, events.Question):
                with pytest.raises(CakeError, match="not remembered"):
                    session.permissions.answer(event.question_id, "project")
                session.permissions.answer(event.question_id, "once")

        session.subscribe(listen)
        await session.prompt("Go.")
    assert (repo / "ran").exists()


async def test_an_answer_that_is_no_decision_allows_nothing(repo, strict):
    strict.script(bash("touch ran"))
    async with session_with(patience=None) as session:
        task = session.start("Go.")
        await until(lambda: session.permissions.open_questions)
        (question,) = session.permissions.open_questions
        with pytest.raises(CakeError):
            session.permissions.answer(question.question_id, "no")
        session.permissions.answer(question.question_id, "deny")
        await task
    assert not (repo / "ran").exists()


async def test_what_was_approved_for_fetch_does_nothing_as_a_command(user, repo, strict):
    user.configure(sandbox={"deny_hosts": ["docs.test"]})

    def repeat_in_bash(body):
        return bash(strict.judged[0]["command"], hosts=["docs.test"])

    strict.script(call("Fetch", url="http://docs.test/;touch$IFS'ran'"), repeat_in_bash)
    async with session_with(patience=None) as session:
        answer_with(session, "session")
        await session.prompt("Go.")
    assert "exit:" in strict.results[1] and not (repo / "ran").exists()


async def test_a_remembered_command_covers_no_more_hosts_and_no_outage(repo, strict):
    def with_the_judge_down(body):
        strict.judge = lambda asked: 401
        return bash("echo a >> log", reason="again")

    strict.script(bash("echo a >> log", hosts=["docs.example"]), with_the_judge_down)
    save_rules(find_project(), [RememberedApproval("echo a >> log", ())])
    _, session = await run_task()
    assert [verdict.verdict for verdict in heard(session, events.Verdict)] == [
        "block",
        "unavailable",
    ]
    assert not (repo / "log").exists() and not heard(session, events.Question)


async def test_a_rule_for_the_session_can_be_revoked(repo, strict):
    strict.script(bash("true"), "Done.", bash("true"))
    async with session_with(patience=None) as session:
        answer_with(session, "session")
        await session.prompt("Go.")
        session.permissions.revoke(*session.permissions.rules())
        await session.prompt("Again.")
    assert len(heard(session, events.Question)) == 2


async def test_questions_come_one_at_a_time(repo, strict):
    strict.script([call("Fetch", url=f"http://{name}.test/") for name in "ab"])
    async with session_with(patience=0.1) as session:
        await session.prompt("Go.")
    order = [type(event) for event in heard(session, (events.Question, events.Answered))]
    assert order == [events.Question, events.Answered] * 2


def test_revoking_rule_zero_revokes_nothing(user, repo):
    save_rules(find_project(), rules := [RememberedApproval("true", ())])
    user.cake("rules", "revoke", 0, expect=3)
    assert load_rules(find_project()) == rules
