import json
import sys
from pathlib import Path

import pytest

from cake.cli.trust import trust_command
from cake.config.options import Options
from cake.config.project import find_project
from cake.core.trust.config import load_trusted
from tests.support.agent import run_task, session_with
from tests.support.model import bash, call
from tests.support.sandbox import write

SERVERS = {"mcpServers": {"notes": {"type": "stdio", "command": "sh", "args": ["serve.sh"]}}}


def load(**options):
    return load_trusted(find_project(), Options(**options))


def trust(*flags):
    trust_command.main(list(flags), standalone_mode=False)


@pytest.fixture
def brought(repo):
    write(repo / ".mcp.json", "\ufeff" + json.dumps(SERVERS, indent=1).replace("\n", "\r\n"))
    write(repo / "serve.sh", "exit\n")
    write(repo / ".claude/commands/fix.md", "Fix $1.")
    write(repo / ".claude/commands/web/fix.md", "Fix the site.")


async def test_instructions_and_skills(repo, model, monkeypatch):
    write(repo / "CLAUDE.md", "Root rule.")
    write(repo / "sub/CLAUDE.md", "Shadowed rule.")
    write(repo / "sub/AGENTS.md", "Inner rule.")
    write(repo / ".claude/skills/ship/SKILL.md", "---\nargument-hint: [a] [b]\n---\nShip it: now")
    write(repo / ".claude/skills/wipe/SKILL.md", "---\ndisable-model-invocation: true\n---\nWipe")
    monkeypatch.chdir(repo / "sub")
    model.script("Done.")
    _, session = await run_task()
    sent = json.dumps(model.requests[0])
    assert all(text in sent for text in ("Root rule.", "Inner rule.", "ship: Ship it: now"))
    assert "Shadowed" not in sent and "Wipe" not in sent and not session.said


@pytest.mark.parametrize("options", [{}, {"trust_project": True}])
def test_unapproved_files_get_one_line_and_suspend_nothing(repo, options, request):
    write(repo / ".cake/system.md", "Be brief.")
    trust("--yes")
    request.getfixturevalue("brought")
    trusted = load(**options)
    assert len(trusted.warnings) == 1 and ".mcp.json and .claude/commands" in trusted.warnings[0]
    assert not trusted.scan.servers and not trusted.scan.claude.commands and not trusted.protected
    trust("--check")


def test_a_change_leaves_out_only_its_own_part(repo, brought, capsys):
    trust("--yes")
    assert "MCP server 'notes': sh serve.sh" in capsys.readouterr().out
    assert [server.name for server in load().scan.servers] == ["notes"]
    assert not load().warnings and not load().changed_files()
    assert not load(ignore_project=True).scan.servers
    write(repo / "serve.sh", "other\n")
    assert not load().scan.servers and load().scan.claude.commands


def test_a_broken_file_stops_nothing_and_trust_says_why(repo, brought, capsys):
    write(repo / ".mcp.json", "{")
    trust("--yes")
    assert "not valid JSON" in capsys.readouterr().out
    assert load().scan.claude.commands and len(load().warnings) == 1


def test_approval_as_the_input_of_a_hook_starts_no_server(repo):
    write(repo / ".mcp.json", json.dumps({"mcpServers": {"a": {"command": "true"}}}))
    hook = {"hooks": [{"type": "command", "command": "cat .mcp.json"}]}
    write(repo / ".cake/hooks.json", json.dumps({"version": 1, "hooks": {"Stop": [hook]}}))
    load_trusted(find_project(), Options(), lambda *_: True)
    assert not load().scan.servers


@pytest.mark.parametrize("mode", ["bind", "overlay"])
async def test_approved_files_work_and_no_command_changes_them(repo, brought, model, user, mode):
    user.configure(sandbox={"mode": mode}, tools={"exclude_categories": ["mcp"]})
    trust("--yes")
    attempts = (
        "echo {} > .mcp.json; rm .mcp.json; echo x > serve.sh; echo x > .claude/commands/new.md;"
        " mv .claude old; echo x > .claude/other; cat .mcp.json; ls .claude/commands"
    )
    model.script(bash(attempts), "Done.")
    async with session_with() as session:
        commands = (await session.status()).commands
        await session.prompt("Go.", last=True)
    assert commands["fix"].endswith("$1): $ARGUMENTS") and commands["web-fix"] == "Fix the site."
    assert "mcpServers" in model.results[0]
    if mode == "overlay":
        user.cake("apply")
    assert (repo / ".claude/other").exists()
    assert not load().warnings and load().scan.servers


@pytest.mark.parametrize("approved", [True, False])
async def test_a_change_staged_before_the_approval(repo, brought, model, user, approved):
    user.configure(sandbox={"mode": "overlay"})
    model.script(bash("echo {} > .mcp.json; touch .claude/commands/new.md other"), "Done.")
    await run_task()
    if approved:
        trust("--yes")
    done = user.cake("apply", expect=None)
    assert (repo / "other").exists()
    assert ((repo / ".mcp.json").read_text() != "{}\n") == approved
    assert (repo / ".claude/commands/new.md").exists() != approved
    assert ("would obey" in done.stdout + done.stderr) == approved


async def test_an_approved_server_answers(repo, model):
    server = str(Path(__file__).with_name("sdk_server.py"))
    peer = {"command": sys.executable, "args": [server], "timeout": 30_000, "startup_timeout": 90}
    write(repo / ".mcp.json", json.dumps({"mcpServers": {"peer": peer, "bad name": peer}}))
    trust("--yes")
    model.script(call("mcp__peer__add", a=2, b=3), "Done.")
    _, session = await run_task()
    assert model.results == ["5"] and "it is skipped" in session.said[0]
