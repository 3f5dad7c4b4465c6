"""Writes extension files and loads them the way a run does."""

import asyncio
import json
from pathlib import Path

import psutil
from hypothesis import strategies as st

from cake.config.options import Options
from cake.config.project import find_project
from cake.core.gate.tool import CallContext
from cake.core.trust.config import load_trusted
from cake.extensions.hooks import load_hooks
from cake.extensions.tools import load_extension_tools
from cake.presentation.trust import trust_asker


def write(path, content, mode=0o644):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    path.chmod(mode)
    return path


def script(path, body):
    return write(path, f"#!/bin/sh\n{body}\n", 0o755)


def hooks_json(*commands, event="PreToolUse", matcher=None, **fields):
    group = {"hooks": [{"type": "command", "command": each} | fields for each in commands]}
    return {"version": 1, "hooks": {event: [group | ({"matcher": matcher} if matcher else {})]}}


def start(**options):
    """With nobody to ask."""
    return load_trusted(find_project(), Options(**options))


def approve(**options):
    """Says yes, and returns the question."""
    asked = []
    load_trusted(
        find_project(), Options(**options), trust_asker(lambda text: asked.append(text) or True)
    )
    return "".join(asked)


def hooks_of(trusted):
    session = {"session_id": "s1", "transcript_path": None, "model": "m1"}
    return load_hooks(trusted, find_project(), **session, run_sandboxed=None)


async def before_bash(trusted, command="ls", event="PreToolUse"):
    fields = {"tool_name": "Bash", "tool_use_id": "c1", "tool_input": {"command": command}}
    return await hooks_of(trusted).fire(event, task_id="t1", match="Bash", **fields)


async def load_tools(stack, **options):
    """The tools by name, and the warnings."""
    warnings = []
    tools = await load_extension_tools(
        start(**options),
        find_project(),
        Options(**options),
        session_id="s1",
        run_sandboxed=None,
        warn=warnings.append,
        stack=stack,
    )
    return {tool.name: tool for tool in tools}, "\n".join(warnings)


async def use(tool, **arguments):
    return (await tool.run(tool.parse(arguments), CallContext("c1", (), print))).text


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def lists_pids(pid_file, count):
    return lambda: pid_file.exists() and len(pid_file.read_text().split()) == count


async def all_ended(pid_file):
    def ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    pids = pid_file.read_text().split()
    assert pids
    await until(lambda: all(map(ended, pids)))


def json_with(*words):
    """Any JSON, with `words` as its keys and as some of its strings."""
    word = st.sampled_from(words)
    return st.recursive(
        word | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(word, inner, max_size=4),
    )
