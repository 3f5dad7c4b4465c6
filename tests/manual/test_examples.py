"""The real command line takes each command in the manual, and the real loaders each file."""

import json
import re
import shlex
import tomllib
from itertools import takewhile
from pathlib import Path

import click
import pytest

from cake.batch.tasks import read_tasks
from cake.cli.judging.evaluation import parse_cases
from cake.cli.main import cake
from cake.config.layers import parse_settings
from cake.config.options import Options
from cake.config.overrides import override_layer
from cake.config.project import find_project
from cake.core.trust.scan import TrustScan
from cake.errors import SetupError
from cake.serve.settings import ServeSettings, load_serve_settings
from cake.tui.theme import default_styles, load_styles
from tests.manual.pages import CHECKOUT, PAGES, Example, examples, exchanges

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

RETIRED = {"cake debug models"}
"""The changelog names these, to say what replaced them."""
NUMBERS = {"N", "NUMBER", "SECONDS", "USD", "PORT"}


def shell_commands(script):
    """The arguments of each `cake` in a script, and in the scripts that it gives to `sh -c`."""
    for line in script.replace("\\\n", " ").splitlines():
        if "cake" not in line:
            continue
        lexer = shlex.shlex(re.sub(r"\b2>", ">", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words = list(lexer)
        for index, word in enumerate(words):
            if word == "cake":
                yield list(takewhile(lambda each: each.strip("|&;<>()"), words[index + 1 :]))
            elif words[index - 2 : index] == ["sh", "-c"]:
                yield from shell_commands(word)


def json_commands(value):
    """The same for the commands that another program's settings start."""
    if isinstance(value, dict):
        command = value.get("command", "")
        if "args" in value and Path(command).name == "cake":
            yield value["args"]
        elif command.startswith("cake "):
            yield from shell_commands(command)
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from json_commands(inner)


def json_values(text):
    """A block is one value, or one on each line."""
    try:
        return [json.loads(text)]
    except ValueError:
        return [json.loads(line) for line in text.splitlines()]


def commands(example):
    match example.language:
        case "sh" | "bash":
            yield from shell_commands(example.text)
        case "console":
            for command, _ in exchanges(example.text):
                yield from shell_commands(command)
        case "json":
            yield from json_commands(json_values(example.text))
        case "inline" if re.search(r"(^|[ (])cake ", example.text) and example.text not in RETIRED:
            for words in shell_commands(
                re.sub(r"(?<= )\[|\](?=[ \]]|$)|\.\.\.|…", "", example.text)
            ):
                yield ["1" if word in NUMBERS else word for word in words]


@pytest.fixture
def faults(monkeypatch):
    """Gives what the command line refuses in an example. It runs nothing and opens no file."""

    def instead_of_running(context, _, /, **values):
        # Any unknown word is a task, which would hide a command that no longer exists.
        task = values.get("task") if context.info_name == "run" else None
        if task and (len(task) > 1 or (" " not in task[0] and task[0] not in stand_ins)):
            raise SetupError(f"{task[0]} is no command")
        if settings := [each for each in values.get("overrides", ()) if each != "KEY=VALUE"]:
            override_layer(settings, [], Path.cwd())

    stand_ins = ("-", "task", "TASK", "WORD")
    monkeypatch.setattr(click.Context, "invoke", instead_of_running)
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: value)

    def find(example):
        for words in commands(example):
            try:
                cake.main(words, "cake", standalone_mode=False)
            except (click.UsageError, SetupError) as error:
                # A sentence may name a command or a flag without its argument.
                cut_short = isinstance(
                    error, click.MissingParameter | click.exceptions.NoArgsIsHelpError
                ) or "requires an argument" in str(error)
                if not (cut_short and example.language == "inline"):
                    yield f"cake {shlex.join(words)}: {error}"

    return find


@each_page
def test_each_command_line_parses(page, faults):
    assert [fault for example in examples(page) for fault in faults(example)] == []


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("inline", "cake diff [--statistics]"),
        ("inline", "cake revert"),
        ("inline", "cake sessions purge"),
        ("sh", 'git diff | cake \\\n  --sandbox-mode layer "fix it" >out'),
        ("sh", "docker run IMAGE sh -c 'true && cake exec'"),
        ("sh", 'cake --set limits.turns=3 "fix it"'),
        ("console", "$ cake undo --again\nUndid it.\n"),
        ("json", '{"servers": [{"command": "/bin/cake", "args": ["acp", "--stdio"]}]}'),
    ],
)
def test_a_command_line_that_drifted_is_noticed(faults, language, text):
    assert len(list(faults(Example(language, text, "", None)))) == 1


async def load(example, page, config):
    """Gives the block to the loader that its keys call for, and returns the warnings."""

    def save(name):
        (config / name).write_text(example.text)
        return config / name

    if example.language == "toml":
        keys = tomllib.loads(example.text).keys()
        if keys & ServeSettings.model_fields.keys():
            save("serve.toml")
            load_serve_settings()
        elif keys & default_styles().keys():
            save("theme.toml")
            load_styles("default")
        else:
            return parse_settings(example.text, page, config).warnings
        return []
    match json_values(example.text)[0]:
        case {"hooks": _} if page.name != "guard.md":  # Those are other agents' files.
            save("hooks.json")
            return TrustScan(find_project(), Options()).warnings
        case {"mcpServers": _}:
            save("mcp.json")
            return TrustScan(find_project(), Options()).warnings
        case {"repo": _} | {"task": _, "id": _}:
            await read_tasks(save("tasks.jsonl"))
        case {"expect": _}:
            parse_cases(example.text, page)
    return []


@each_page
async def test_each_settings_block_loads(page, user, monkeypatch):
    (user.home / "project").mkdir()
    monkeypatch.chdir(user.home / "project")
    for example in examples(page):
        if example.language in ("toml", "json"):
            assert await load(example, page, user.config) == [], example.text


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("toml", '[sandbox]\nallowed_hosts = ["a.example"]'),
        ("toml", "[heartbeat]\ninterval = 3"),
        ("toml", 'accent = "bold"\nfaint = "red"'),
        ("json", '{"version": 1, "hooks": {"BeforeTool": []}}'),
        ("json", '{"mcpServers": {"notes": {"command": "notes", "arguments": []}}}'),
        ("json", '{"id": "a", "repo": "a", "task": "b", "check": "true"}'),
        ("json", '{"command": "ls", "expect": "pass"}'),
    ],
)
async def test_a_settings_block_that_drifted_is_noticed(user, repo, language, text):
    with pytest.raises((SetupError, AssertionError)):
        assert await load(Example(language, text, "", None), PAGES[0], user.config) == []


def test_each_extra_that_a_page_installs_exists():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    lists = re.findall(r"cake\[([\w,]+)\]", "".join(page.read_text() for page in PAGES))
    assert (
        {"local", "acp"} <= set(",".join(lists).split(",")) <= {*project["optional-dependencies"]}
    )
