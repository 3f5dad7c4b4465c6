"""Hooks and tools as people write them: they run unchanged, or their failure says why not."""

import os
import sys

import pytest

from cake.config.options import Options
from cake.config.project import Project
from cake.core.trust.config import load_trusted
from cake.errors import SetupError
from tests.extensions.helpers import (
    approve,
    before_bash,
    hooks_json,
    load_tools,
    script,
    start,
    write,
)


@pytest.mark.parametrize(
    "command",
    [
        "check '*.md'",
        'case "$(cat)" in *.md|*) exit 2;; esac',
        'case "$(cat)" in README.md) echo Not README.md >&2; exit 2;; esac',
        "if grep -qE 'git push .* --force'; then echo 'See README.md' >&2; exit 2; fi",
        "jq -r .tool_input.path | grep -q -e README.md -e .env && exit 2 || true",
        "grep -Eq 'README.md|.env' 2>/dev/null",
        'jq ".size * 2"',
        '[ "$(jq -r .tool_input.path)" = .env ]',
        "QUIET=1 lint",
    ],
)
def test_patterns_messages_and_program_names_name_no_file(repo, user, command):
    for name in (".env", "2", "lint"):
        write(name, "")
    write(user.config / "hooks.json", hooks_json(command))
    assert start().protected == []


def test_what_never_runs_outside_needs_no_trust(repo, user, monkeypatch):
    script("tools/t", "true")
    write(user.config / "hooks.json", hooks_json("tools/t", sandboxed=True))
    write(user.config / "mcp.json", {"mcpServers": {"a": {"command": "lint"}}})
    (repo / "tools/lint").symlink_to("t")
    monkeypatch.setenv("PATH", f"{repo}/tools:{os.environ['PATH']}")
    assert not start(sandbox="read-only", toolbox=(repo / "tools",)).scan.files.entries


@pytest.mark.parametrize(
    "command",
    [
        "cat >>.cake/hooks.log",
        "sh -c 'cat >>events.log'",
        ".cake/hooks/keep events.log",
        ".cake/hooks/keep",
        "mkdir -p .cake/logs; cat >.cake/logs/latest.json",
        "if true; then tee -a seen; fi",
    ],
)
async def test_a_hooks_own_log_leaves_the_trust_standing(repo, command):
    script(".cake/hooks/keep", 'cat >>"${1:-$0.jsonl}"')
    write(".cake/hooks.json", hooks_json(command))
    approve()
    for trusted in [start()] * 2:
        assert (await before_bash(trusted)).blocked is None
    assert start().protected == []


@pytest.mark.parametrize(
    "plant",
    [
        lambda: script(".cake/hooks/PreToolUse/a.log", "true"),
        lambda: script("run.log", "true"),
        lambda: write(".cake/logs/run.sh", ""),
        lambda: write("rules.jsonl", ""),
        lambda: os.symlink("../README.md", ".cake/a.log"),
        lambda: os.symlink("../.bashrc", "run.log"),
    ],
)
def test_no_program_input_or_link_passes_as_a_log(repo, plant):
    write(".cake/hooks.json", hooks_json("./run.log; sh .cake/logs/run.sh rules.jsonl"))
    approve()
    plant()
    with pytest.raises(SetupError, match="is new"):
        start()


async def test_a_hook_that_writes_a_covered_file_is_told_where_logs_go(repo):
    write(".cake/hooks.json", hooks_json("date >.cake/latest"))
    trusted = start(trust_project=True)
    await before_bash(trusted)
    assert ".cake/logs/" in (await before_bash(trusted)).blocked


async def test_python_keeps_its_neighbours_wherever_the_model_cannot_write(repo, user, monkeypatch):
    write(user.home / "lib/main.py", "import helper, sitecustomize; print(sitecustomize.MINE)")
    write(user.home / "lib/helper.py", "")
    monkeypatch.setenv("PYTHONPATH", str(write(user.home / "s/sitecustomize.py", "MINE=1").parent))
    script(user.home / "wrapper", f"{sys.executable} ~/lib/main.py")
    write(
        user.config / "hooks.json", hooks_json("~/wrapper", f"cd ~/lib; {sys.executable} -m main")
    )
    runs = (await before_bash(start())).runs
    assert [(run["stdout"], run["stderr"]) for run in runs] == [("1\n", "")] * 2


@pytest.mark.parametrize(
    ("command", "cause"),
    [("lint", ".venv/bin"), (f"{sys.executable} -m checks", "No module named checks")],
)
async def test_a_closed_route_explains_itself(repo, user, monkeypatch, command, cause):
    script(".venv/bin/lint", "true")
    write("checks.py", "")
    monkeypatch.setenv("PATH", f"{repo}/.venv/bin:{os.environ['PATH']}")
    write(user.config / "hooks.json", hooks_json(command, "echo not found >&2"))
    script(user.config / "tools/t", command)
    outcome = await before_bash(start())
    for said in (outcome.blocked, (await load_tools(None))[1]):
        assert cause in said and '"sandboxed": true' in said
    assert outcome.runs[1]["stderr"] == "not found\n"


async def test_a_script_saved_with_crlf_is_told_so(repo, user):
    for path in (repo / ".cake/hooks/PreToolUse/a b", user.config / "tools/t"):
        write(path, "#!/bin/sh\r\ntrue\r\n", 0o755)
    approve()
    assert "a b has CRLF line ends" in (await before_bash(start())).blocked
    assert "t has CRLF line ends" in (await load_tools(None))[1]


def test_a_guard_in_a_misspelt_folder_is_reported(repo, user):
    for name in ("pre-tool-use/a", "PreToolCall/a", "lib/a"):
        script(user.config / "hooks" / name, "exit 2")
        script(repo / ".cake/hooks" / name, "exit 2")
    warnings = start(trust_project=True).warnings
    assert len(warnings) == 4 and all("/a never runs" in warning for warning in warnings)


def test_the_users_own_instructions_are_no_project(user, monkeypatch):
    write(user.home / ".cake/AGENTS.md", "Be brief.")
    monkeypatch.chdir(user.home)
    assert not start().project_files
    write(user.home / ".cake/hooks.json", hooks_json("true"))
    assert "hooks.json" in approve()


def test_a_worktree_says_which_guards_it_lacks(repo, user):
    write(".cake/hooks.local.json", hooks_json("exit 2"))
    (copy := user.home / "copy").mkdir()
    (warning,) = load_trusted(Project(copy, copy, repo), Options()).warnings
    assert ".cake/hooks.local.json" in warning and ".worktreeinclude" in warning
