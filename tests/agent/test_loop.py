import json

import pytest

from cake.agent import events
from cake.agent.answer_schema import AnswerSchema
from cake.errors import SetupError
from tests.support.agent import assert_paired, run_task, session_with
from tests.support.model import bash, call
from tests.support.user import API_KEY
from tests.support.waiting import until


async def test_max_turns_ends_the_task(user, repo, model):
    user.configure(limits={"max_turns": 2})
    model.script(*(bash("true") for _ in range(5)))
    done, _ = await run_task()
    assert (done.subtype, done.limit, done.exit_code) == ("limit_exceeded", "max_turns", 2)
    assert len(model.requests) == 2


async def test_a_batch_that_would_cross_the_call_limit_is_not_started(user, repo, model):
    user.configure(limits={"max_tool_calls": 1})
    model.script([bash("touch a"), bash("touch b")])
    done, _ = await run_task()
    assert done.limit == "max_tool_calls" and not (repo / "a").exists()
    await run_task(resume="latest")
    assert_paired(model.requests[-1])


async def test_a_run_of_empty_replies_ends(repo, model):
    model.script(*[""] * 9)
    done, _ = await run_task()
    assert "3 empty replies" in done.error and len(model.requests) == 3


async def test_an_interrupt_ends_the_command_and_keeps_the_session(repo, model):
    model.script(bash("touch started; sleep 600"), "Second answer.")
    async with session_with() as session:
        running = session.start("First.")
        await until((repo / "started").exists)
        await session.interrupt()
        assert (await running).subtype == "interrupted"
        assert (await session.prompt("Second.")).result == "Second answer."
    assert_paired(model.requests[-1])


async def test_a_key_in_the_project_stays_out_of_the_transcript(repo, model):
    (repo / ".env").write_text(f"KEY={API_KEY}\n")
    model.script(bash("cat .env"))
    _, session = await run_task()
    stored = session.transcript_path.read_text()
    assert "KEY=" in stored and API_KEY not in stored


async def test_the_default_first_request_is_under_10_kb(repo, model):
    await run_task()
    assert len(json.dumps(model.requests[0])) < 10_000


@pytest.mark.parametrize(
    ("tools", "options", "offered"),
    [
        ({"include": ["Read", "Grep"], "exclude": ["Grep"]}, {}, ["Read"]),
        (
            {"include_categories": ["fs_write"], "include": ["Bash"]},
            {},
            ["Bash", "Edit", "Write", "Undo"],
        ),
        ({"include": ["Bash", "Edit"], "exclude_categories": ["fs_write"]}, {}, ["Bash"]),
        ({}, {"no_tools": True}, []),
    ],
)
async def test_tool_filters(user, repo, model, tools, options, offered):
    user.configure(tools=tools)
    model.script(call("Glob", pattern="*"))
    await run_task(**options)
    assert [tool["function"]["name"] for tool in model.requests[0].get("tools", [])] == offered
    assert "no tool is called" in model.results[0]


async def test_a_misspelt_exclusion_is_refused(user, repo, model):
    user.configure(tools={"exclude": ["bash"]})
    with pytest.raises(SetupError, match="no tool 'bash'"):
        await run_task()


@pytest.fixture
def schema(tmp_path):
    path = tmp_path / "schema.json"
    text = json.dumps({"type": "object", "required": ["count"]}, indent=1)
    path.write_text("\ufeff" + text.replace("\n", "\r\n"))
    return path


async def test_an_answer_is_corrected_until_it_meets_the_schema(repo, model, schema):
    model.script("Three.", "{}", '```json\n{"count": 3}\n```')
    done, _ = await run_task(output_schema=schema)
    assert json.loads(done.result) == {"count": 3}


async def test_an_answer_that_never_meets_the_schema_fails(repo, model, schema):
    done, _ = await run_task(output_schema=schema)
    assert (done.subtype, done.exit_code) == ("error_output_schema", 1)


async def test_a_schema_cannot_make_cake_fetch_a_url(repo, model, schema):
    schema.write_text(json.dumps({"$ref": f"{model.url}/schema"}))
    model.script("{}")
    done, _ = await run_task(output_schema=schema)
    assert "copy that into it" in done.error


async def test_every_event_survives_its_record(repo, model):
    model.script(["Looking.", bash("echo x > y")])
    _, session = await run_task()
    for event in session.heard:
        assert events.from_record(json.loads(json.dumps(events.to_record(event)))) == event


async def test_nan_is_no_json_and_every_try_is_told_the_schema(repo, model):
    (repo / "schema.json").write_text('{"type": "number"}')
    model.script("NaN", "1")
    done, _ = await run_task(output_schema=repo / "schema.json")
    assert done.result == "1"
    assert '{"type": "number"}' in model.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("text", ["[]", "{", '{"type": 1}', '{"$schema": []}', '{"pattern": "("}'])
async def test_a_bad_schema_is_refused_before_any_request(repo, model, text):
    (repo / "schema.json").write_text(text)
    with pytest.raises(SetupError, match=r"schema\.json is not"):
        await run_task(output_schema=repo / "schema.json")


@pytest.mark.parametrize(
    ("reason", "subtype"), [("length", "cut_off"), ("content_filter", "error_during_execution")]
)
async def test_a_reply_that_was_stopped_is_no_answer(repo, model, reason, subtype):
    model.finish_reason = reason
    model.script(["Half an ans", bash("touch ran")])
    done, _ = await run_task()
    assert (done.subtype, done.exit_code) == (subtype, 1) and not (repo / "ran").exists()


def test_a_schema_reads_no_other_file(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    (tmp_path / "schema.json").write_text(json.dumps({"$ref": (tmp_path / "other.json").as_uri()}))
    with pytest.raises(SetupError, match="copy that into it"):
        AnswerSchema(tmp_path / "schema.json").fault("1")
