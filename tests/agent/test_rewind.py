"""Going back to an earlier prompt or call, in the files, the conversation or both."""

import json

import pytest

from cake.agent import events
from cake.errors import CakeError
from tests.support.agent import assert_paired, run_task, session_with
from tests.support.model import bash, call

MODES = ["bind", "overlay", "ephemeral"]


async def two_prompts(session, model):
    model.script(bash("echo 1 > one"), "First reply.")
    model.script(["Both now.", bash("echo 2 > two"), bash("echo 3 > three")], "Second reply.")
    await session.prompt("First prompt.")
    await session.prompt("Second prompt.")


async def go_back(session, text, *, files=True, conversation=True):
    (moment,) = [each for each in await session.moments() if text in each.text]
    return await session.rewind(moment.id, files=files, conversation=conversation)


async def what_is_left(session, model):
    """The next request as text, and the files that its command finds."""
    model.script(bash("ls one two three 2>/dev/null"))
    await session.prompt("Next.")
    assert_paired(model.requests[-1])
    return json.dumps(model.requests[-2]["messages"]), model.results[-1].split("[")[0].split()


@pytest.mark.parametrize("mode", MODES)
async def test_both_go_back_to_a_call_and_then_to_a_prompt(model, repo, mode):
    async with session_with(sandbox_mode=mode) as session:
        await two_prompts(session, model)
        assert [(each.text, each.calls) for each in await session.moments()] == [
            ("First prompt.", 3),
            ("Bash: echo 1 > one", 3),
            ("Second prompt.", 2),
            ("Bash: echo 2 > two", 2),
            ("Bash: echo 3 > three", 1),
        ]
        await go_back(session, "three")
        sent, files = await what_is_left(session, model)
        assert files == ["one", "two"]
        assert "echo 2" in sent and "echo 3" not in sent and "Second reply" not in sent
        await go_back(session, "Second prompt")
        sent, files = await what_is_left(session, model)
        assert files == ["one"]
        assert "First reply" in sent and "Second" not in sent and "The user re" not in sent


async def test_the_model_is_told_when_only_one_of_the_two_goes_back(model, repo):
    async with session_with() as session:
        await two_prompts(session, model)
        await go_back(session, "three", conversation=False)
        sent, files = await what_is_left(session, model)
        assert files == ["one", "two"] and "Second reply" in sent and "rewound the files" in sent
        await go_back(session, "two", files=False)
        sent, files = await what_is_left(session, model)
        assert files == ["one", "two"] and "Both now" not in sent
        assert "still hold what these calls changed: Bash: echo 2 > two" in sent
        with pytest.raises(CakeError, match="no longer"):
            await session.rewind("gone", files=True, conversation=True)


@pytest.mark.parametrize("way", ["resume", "fork"])
async def test_a_rewind_across_a_compaction_is_replayed(model, repo, way):
    async with session_with() as session:
        await two_prompts(session, model)
        session.stream.emit(events.Compacted("A summary.", 1, True))
        await go_back(session, "Second prompt")
        live = list(session.stream.history.items)
    _, again = await run_task("Next.", **{way: session.id})
    assert again.stream.history.items[: len(live)] == live
    sent = json.dumps(model.requests[-1]["messages"])
    assert "echo 1" in sent and "A summary" not in sent and "Second" not in sent


async def test_a_resumed_session_goes_back_to_a_subagents_call(model, repo):
    delegate = call("Agent", task="Help.")
    model.script(bash("echo 1 > one"), delegate, bash("echo 2 > two"), "Helped.", "Done.")
    _, first = await run_task("First prompt.")
    async with session_with(resume=first.id) as session:
        await go_back(session, "two")
        sent, files = await what_is_left(session, model)
    assert files == ["one"] and "echo 1" in sent and "Help" not in sent
