import json
import threading
from itertools import accumulate

from cake.agent import events
from cake.cli.judge import past_verdicts
from cake.config.project import find_project
from cake.store.sessions import list_sessions, session_ids
from tests.support.agent import answer_with, assert_paired, heard, run_task, session_with
from tests.support.model import bash, block, call
from tests.support.waiting import until


def tools_of(request):
    return [tool["function"]["name"] for tool in request["tools"]]


async def test_children_run_together_with_fresh_contexts(repo, model):
    both = threading.Barrier(2, timeout=20)

    def child(body):
        both.wait()
        return "Found " + body["messages"][-1]["content"][-5:]

    model.script([call("Agent", task="Find apple"), call("Agent", task="Find melon")], child, child)
    _, session = await run_task("The parent's secret task.")
    assert model.results == ["Found apple", "Found melon"]
    assert "secret task" not in json.dumps(model.requests[1:3])
    children = [info for info in list_sessions(find_project()) if info.kind == "subagent"]
    assert [child.parent_id for child in children] == [session.id] * 2


async def test_a_child_has_its_parents_judge_walls_and_tools(user, repo, model):
    user.configure(tools={"exclude": ["Grep"]})
    model.judge = lambda asked: block()
    model.script(call("Agent", task="Write."), bash("touch ran"), "Blocked.")
    done, _ = await run_task(sandbox="read-only")
    assert tools_of(model.requests[1]) == tools_of(model.requests[0])
    assert "judge block" in done.permission_denials[0]


async def test_a_child_counts_against_its_parents_limits(user, repo, model):
    user.configure(limits={"max_turns": 3})
    model.script(call("Agent", task="Loop."), *(bash("true") for _ in range(9)))
    done, _ = await run_task()
    assert done.limit == "max_turns" and len(model.requests) == 3


async def test_depth_is_bounded(repo, model):
    model.script(call("Agent", task="Go deeper."), call("Agent", task="Deeper still."))
    await run_task(max_subagent_depth=2)
    assert ["Agent" in tools_of(request) for request in model.requests[:3]] == [True, True, False]


async def test_a_failed_child_is_an_error_result(repo, model):
    model.script(call("Agent", task="Try."), 401, "Carried on.")
    done, _ = await run_task()
    assert done.result == "Carried on." and "subagent failed" in model.results[0]


async def test_delegating_does_not_reset_the_count_of_blocks(repo, model):
    model.judge = lambda asked: block()
    for n in range(9):
        model.script(call("Agent", task="Remove it."), bash(f"rm {n}"), "Blocked.")
    done, _ = await run_task()
    assert "blocked the model's commands" in done.error and len(model.judged) == 4


async def test_children_that_edit_one_file_lose_no_edit(repo, model):
    names = ["apple", "melon", "grape", "lemon"]
    (repo / "list").write_text("\n".join(names))
    together = threading.Barrier(len(names), timeout=20)

    def child(body):
        if body["messages"][-1]["role"] == "tool":
            return "Edited."
        name = body["messages"][-1]["content"][-5:]
        together.wait()
        return call("Edit", path="list", edits=[{"old_text": name, "new_text": name.upper()}])

    model.script([call("Agent", task=name) for name in names], *[child] * 8)
    await run_task()
    assert (repo / "list").read_text() == "\n".join(names).upper()


async def test_only_so_many_children_run_at_once(repo, model):
    model.script([call("Agent", task="Look.") for _ in range(20)])
    _, session = await run_task()
    steps = heard(session, (events.ToolStarted, events.ToolFinished))
    assert max(accumulate(1 if type(step) is events.ToolStarted else -1 for step in steps)) == 8
    assert len(model.results) == 20


async def test_the_log_shows_that_a_childs_blocked_command_was_approved(repo, model):
    model.judge = lambda asked: block()
    model.script(call("Agent", task="Go."), [bash("true"), bash("true")])
    async with session_with(patience=None) as session:
        answer_with(session, "session")
        await session.prompt("Go.")
    verdicts = past_verdicts(session_ids(), 10, notable=True)
    assert [verdict.get("answer") for verdict in verdicts] == ["session", "once"]


async def test_a_read_waits_for_the_child_before_it(repo, model):
    model.script([call("Agent", task="Write."), call("Read", path="new")], bash("echo hi > new"))
    await run_task()
    assert model.results[1] == "1\thi"


async def test_a_limit_that_a_child_reaches_ends_the_whole_task(user, repo, model):
    user.configure(limits={"max_tool_calls": 1})
    model.script(call("Agent", task="Look."), bash("true"))
    done, _ = await run_task()
    assert done.limit == "max_tool_calls" and len(model.requests) == 2


async def test_an_interrupt_keeps_the_answers_of_finished_children(repo, model):
    def child(body):
        return "Quick answer." if "quick" in body["messages"][-1]["content"] else bash("sleep 600")

    model.script([call("Agent", task="Be slow."), call("Agent", task="Be quick.")], child, child)
    async with session_with() as session:
        running = session.start("Go.")
        await until(lambda: heard(session, events.ToolFinished) and model.judged)
        await session.interrupt()
        await running
        await session.prompt("And?")
    assert "Quick answer." in model.results
    assert_paired(model.requests[-1])
