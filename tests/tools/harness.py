"""The built-in tools on the real sandbox, called as the gate would after an allow."""

from contextlib import AsyncExitStack

import pytest

from cake.config.project import find_project
from cake.config.settings import Settings
from cake.core.gate.tool import CallContext
from cake.core.sandbox.launch import open_sandbox
from cake.tools.builtin import builtin_tools
from cake.tools.outputs import OutputStore


class Tools:
    def __init__(self, sandbox, settings, outputs, connections):
        self.outputs = outputs
        self.connections = connections
        self.heard = []
        tools = builtin_tools(sandbox, find_project(), settings, outputs, connections.append)
        self.by_name = {tool.name: tool for tool in tools}

    async def call(self, name, **arguments):
        tool = self.by_name[name]
        args = tool.parse(arguments)
        judged = tool.to_judge(args)
        context = CallContext("call_1", judged.hosts if judged else (), self.heard.append)
        return await tool.run(args, context)

    async def text(self, name, **arguments):
        return (await self.call(name, **arguments)).text

    async def bash(self, command, **arguments):
        return await self.call("Bash", command=command, **arguments)


@pytest.fixture
async def open_tools(repo):
    async with AsyncExitStack() as stack:

        async def start(**values):
            settings, outputs, connections = Settings(**values), OutputStore("session"), []
            sandbox = await open_sandbox(
                find_project(),
                settings,
                readable=[outputs.folder],
                on_connection=connections.append,
            )
            stack.push_async_callback(sandbox.aclose)
            return Tools(sandbox, settings, outputs, connections)

        yield start


@pytest.fixture
async def tools(open_tools):
    return await open_tools()
