import json

import pytest

from cake.agent import events
from cake.errors import SetupError
from tests.support.agent import heard, run_task
from tests.support.model import call


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def skill(root, name, description):
    text = f"---\nname: {name}\ndescription: {description}\n---\nBody of {name}.\n"
    return write(root / name / "SKILL.md", text)


def sent(model):
    return json.dumps(model.requests[-1]["messages"])


async def test_instructions_run_from_the_user_down_to_the_directory(user, repo, model, monkeypatch):
    places = [user.home / ".cake", user.home / ".config", repo, repo / "a", repo / "a/b"]
    for number, place in enumerate([*places, repo / "other"]):
        write(place / "AGENTS.md", f"\ufeffrule-{number}\r\n")
    monkeypatch.chdir(repo / "a/b")
    await run_task()
    positions = [sent(model).index(f"rule-{number}") for number in range(5)]
    assert positions == sorted(positions)
    assert "rule-5" not in sent(model) and "ufeff" not in sent(model)


async def test_links_in_the_project_cannot_send_the_users_files(user, repo, model):
    secret = skill(user.home / "private", "diary", "hunter2")
    (repo / "AGENTS.md").symlink_to(secret)
    (repo / ".agents").mkdir()
    (repo / ".agents/skills").symlink_to(user.home / "private")
    model.script(call("Read", path=str(secret)))
    _, session = await run_task()
    assert "hunter2" not in sent(model)
    assert any("AGENTS.md is ignored" in line for line in session.said)


async def test_the_system_prompt_is_kept_on_resume_and_instructions_are_not(user, repo, model):
    write(user.config / "system.md", "First voice.")
    await run_task()
    write(user.config / "system.md", "Second voice.")
    write(repo / "AGENTS.md", "A new rule.")
    await run_task(resume="latest")
    assert "First voice." in sent(model) and "Second voice." not in sent(model)
    assert "A new rule." in sent(model)


async def test_system_prompt_precedence(user, repo, model):
    sources = [
        lambda: write(user.config / "system.md", "voice-0"),
        lambda: user.configure(system_prompt=str(write(user.home / "p.md", "voice-1"))),
        lambda: write(repo / ".cake/system.md", "voice-2"),
    ]
    for number, add in enumerate(sources):
        add()
        await run_task(trust_project=True)
        assert model.requests[-1]["messages"][0]["content"].startswith(f"voice-{number}")
    await run_task(trust_project=True, system_prompt=write(user.home / "flag.md", "voice-3"))
    assert model.requests[-1]["messages"][0]["content"].startswith("voice-3")


async def test_skills_are_listed_by_precedence_and_read_on_demand(user, repo, model):
    skill(repo / ".agents/skills", "review", "the project's way")
    skill(user.home / ".agents/skills", "review", "the user's way")
    deploy = skill(user.home / "team", "deploy", "the team's way")
    write(repo / ".agents/skills/broken/SKILL.md", "No front matter.")
    user.configure(skills={"path": "~/team"})
    model.script(call("Read", path=str(deploy)), call("Write", path=str(deploy), content="x"))
    _, session = await run_task()
    first = json.dumps(model.requests[0])
    assert "project's way" in first and "team's way" in first
    assert "user's way" not in first and "Body of" not in first
    assert "Body of deploy." in model.results[0] and "Body of" in deploy.read_text()
    assert [event.name for event in heard(session, events.SkillActivated)] == ["deploy"]
    assert any("broken" in line and "---" in line for line in session.said)


async def test_skill_flags(repo, model):
    for name in ("one", "two"):
        skill(repo / ".agents/skills", name, f"about {name}")
    await run_task(skills="two")
    assert "about two" in sent(model) and "about one" not in sent(model)
    await run_task(no_skills=True)
    assert "about two" not in sent(model)
    with pytest.raises(SetupError, match="no skill 'three'"):
        await run_task(skills="three")


async def test_notes_reach_the_next_session_and_never_the_judge(repo, model):
    model.script(call("Remember", text="Tests need FLAVOUR=lemon."), "Noted.")
    await run_task()
    model.script(call("Bash", command="true"))
    await run_task()
    assert "FLAVOUR=lemon" in sent(model) and "lemon" not in json.dumps(model.judged)


async def test_a_skill_whose_file_is_a_link_out_of_its_folder_is_reported(user, repo, model):
    (user.home / "notes.md").write_text("---\nname: linked\ndescription: Private.\n---\n")
    (folder := user.home / ".agents/skills/linked").mkdir(parents=True)
    (folder / "SKILL.md").symlink_to(user.home / "notes.md")
    _, session = await run_task()
    assert not session.resources.skills and any("link" in line for line in session.said)


async def test_a_skill_root_that_leads_into_the_project_opens_nothing(user, repo, model):
    secret = skill(user.home / "private", "diary", "hunter2")
    (repo / "skills").mkdir()
    (repo / "skills/diary").symlink_to(secret.parent)
    (user.home / ".agents").mkdir()
    (user.home / ".agents/skills").symlink_to(repo / "skills")
    model.script(call("Read", path=str(secret)))
    await run_task()
    assert "hunter2" not in sent(model)


async def test_a_skills_description_may_hold_a_colon(repo, model):
    skill(repo / ".agents/skills", "review", "Use when: asked to review")
    await run_task()
    assert "Use when: asked to review" in sent(model)


async def test_skills_past_a_limit_are_reported(repo, model, monkeypatch):
    monkeypatch.setattr("cake.agent.context.skills.MAX_SKILLS_PER_ROOT", 2)
    for name, description in (("a", "long " * 2000), ("b", "fine"), ("c", "late")):
        skill(repo / ".agents/skills", name, description)
    _, session = await run_task()
    assert [each.name for each in session.resources.skills] == ["b"]
    assert "first 2 skills" in session.said[0] and "8,000 characters" in session.said[1]
