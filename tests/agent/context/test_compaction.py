import json
import re
from pathlib import Path

import pytest

from cake.agent import events
from cake.errors import SetupError
from cake.providers.adapter import Adapter
from tests.support.agent import assert_paired, heard, run_task, session_with
from tests.support.model import Failure, call

TASK = "Lies die Datei fünfhundertmal."


def read_page(turn):
    """Each call differs, or the model would count as stuck."""
    return call("Read", path="page.txt", end_line=1000 + turn)


def long_task(model, repo, turns, summary):
    (repo / "page.txt").write_text("some words on a line\n" * 20)
    left = iter(range(turns))

    def reply(body):
        if "tools" not in body:
            return summary
        turn = next(left, None)
        return "Fertig." if turn is None else [f"Turn {turn}", read_page(turn)]

    model.script(*[reply] * turns * 2)


def tokens(body):
    return len(json.dumps(body, separators=(",", ":"))) // 4


async def test_500_turns_fit_a_16000_token_window_and_resume(user, repo, model):
    user.use_model(model, context_window=16_000)
    long_task(model, repo, 500, "Notizen: alles gelesen.")
    done, session = await run_task(TASK)
    assert done.result == "Fertig." and done.turn_count == 501
    assert len(heard(session, events.Compacted)) >= 3
    before = model.requests[-1]["messages"]
    await run_task("Weiter.", resume="latest")
    assert model.requests[-1]["messages"][: len(before)] == before
    assert "Notizen" in json.dumps(before)
    for request in model.requests:
        assert tokens(request) < 16_000
        assert TASK in json.dumps(request, ensure_ascii=False)
        assert_paired(request)
    assert session.transcript_path.read_text().count('"function_call_output"') == 500


async def test_old_turns_are_dropped_when_the_summary_fails(user, repo, model):
    user.use_model(model, context_window=6_000)
    long_task(model, repo, 40, 400)
    done, session = await run_task(TASK)
    assert done.result == "Fertig."
    assert {event.summarised for event in heard(session, events.Compacted)} == {False}
    assert TASK in json.dumps(model.requests[-1], ensure_ascii=False)


async def test_a_small_model_writes_the_summary(user, repo, model):
    user.use_model(model, context_window=6_000)
    (agent,) = user.settings["models"]
    small = agent | {"name": "small", "model": "small-1", "context_window": 2_000}
    user.configure(models=[agent, small], compact={"model": "small"})
    long_task(model, repo, 40, "Notes.")
    await run_task()
    summaries = [request for request in model.requests if "tools" not in request]
    assert {request["model"] for request in summaries} == {"small-1"}
    assert max(map(tokens, summaries)) < 2_000


OVERFLOW = Failure(400, {"code": "context_length_exceeded", "message": "too long"})


async def test_an_overflow_error_compacts_and_goes_on(repo, model):
    (repo / "page.txt").write_text("some words on a line\n" * 150)
    model.script(*map(read_page, range(6)), OVERFLOW, "Notes.", "Done!")
    done, _ = await run_task()
    assert done.result == "Done!" and tokens(model.requests[-1]) < tokens(model.requests[-3]) * 0.7


async def test_a_task_that_cannot_fit_says_so(repo, model):
    model.script(*[OVERFLOW] * 9)
    done, _ = await run_task()
    assert "does not fit" in done.error and len(model.requests) == 1


async def test_output_too_large_for_the_window_is_stored_and_can_be_searched(user, repo, model):
    user.use_model(model, context_window=8_000)

    def search(body):
        stored = re.search(r"Read or Grep (\S+)", body["messages"][-1]["content"])[1]
        return call("Grep", pattern="^4000$", path=stored)

    model.script(call("Bash", command="seq 8000"), search)
    await run_task()
    assert "\n4000\n" not in model.results[0] and "4000" in model.results[1]


async def test_compacting_on_request(repo, model):
    long_task(model, repo, 8, "The notes.")
    async with session_with() as session:
        await session.prompt("Read it.")
        await session.compact()
        await session.prompt("And now?")
    assert "The notes." in json.dumps(model.requests[-1])
    assert_paired(model.requests[-1])


def turns_of(model):
    return [request for request in model.requests if "tools" in request]


async def test_the_model_always_sees_the_result_it_just_asked_for(user, repo, model):
    user.use_model(model, context_window=8_000)
    long_task(model, repo, 8, "Notes.")
    (repo / "page.txt").write_text("some words on a long line of text\n" * 190)
    _, session = await run_task()
    assert heard(session, events.Compacted)
    assert {request["messages"][-1]["role"] for request in turns_of(model)[1:]} == {"tool"}


async def test_long_instructions_do_not_make_every_turn_compact(user, repo, model):
    user.use_model(model, context_window=16_000)
    (repo / "AGENTS.md").write_text("Keep to the rules of this house.\n" * 1400)
    long_task(model, repo, 12, "Notes.")
    done, session = await run_task()
    assert done.result == "Fertig." and len(heard(session, events.Compacted)) <= 3
    assert {request["messages"][-1]["role"] for request in turns_of(model)[1:]} == {"tool"}
    assert max(map(tokens, model.requests)) < 16_000


async def test_go_on_does_not_push_the_real_task_out(user, repo, model):
    user.use_model(model, context_window=6_000)
    async with session_with() as session:
        await session.prompt("Hello.")
        await session.prompt(TASK)
        long_task(model, repo, 40, 400)
        await session.prompt("Go on.")
    assert TASK in json.dumps(model.requests[-1], ensure_ascii=False)


async def test_a_task_too_long_to_keep_whole_can_be_read_back(user, repo, model):
    user.use_model(model, context_window=8_000)
    long_task(model, repo, 20, "Notes.")
    task = "".join(f"Rule {number} holds.\n" for number in range(700))
    _, session = await run_task(task)
    stored = re.search(r"Read or Grep (\S+)", heard(session, events.Compacted)[-1].summary)[1]
    assert Path(stored).read_text() == task


async def test_compacting_after_a_kill_leaves_no_result_without_its_call(repo, model):
    model.script(call("Read", path="README.md"), call("Write", path="a", content="text " * 4000))
    _, session = await run_task()
    lines = session.transcript_path.read_text().splitlines(keepends=True)
    last_call = max(n for n, line in enumerate(lines) if '"type":"function_call"' in line)
    session.transcript_path.write_text("".join(lines[: last_call + 1]))
    async with session_with(resume="latest") as session:
        session.resources.providers.windows["scripted"] = 6_000
        await session.compact()
        await session.prompt("Go on.")
    assert heard(session, events.Compacted)
    assert_paired(model.requests[-1])


async def test_a_window_that_is_reported_late_still_counts(repo, model, monkeypatch):
    async def context_window(provider):
        return 6_000 if len(model.requests) > 1 else None

    monkeypatch.setattr(Adapter, "context_window", context_window)
    long_task(model, repo, 40, "Notes.")
    await run_task()
    assert max(map(tokens, model.requests)) < 6_000


async def test_a_summariser_without_its_key_stops_the_run_before_it_starts(user, repo, model):
    (agent,) = user.settings["models"]
    small = agent | {"name": "small", "api_key_env": "ABSENT_API_KEY"}
    user.configure(models=[agent, small], compact={"model": "small"})
    with pytest.raises(SetupError, match="ABSENT_API_KEY"):
        await run_task()


async def test_overflows_that_never_end_do_not_compact_for_ever(repo, model):
    (repo / "page.txt").write_text("some words on a line\n" * 150)
    model.script(*map(read_page, range(120)))
    model.script(*[lambda body: OVERFLOW if "tools" in body else "Notes."] * 40)
    done, session = await run_task()
    assert "does not fit" in done.error and len(heard(session, events.Compacted)) == 3
