"""Serves tools to one MCP client over stdin and stdout."""

import asyncio
import sys
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import mcp_types
from mcp.server import Server
from mcp.server.stdio import stdio_server

from cake import __version__
from cake.core.concurrency import start_in
from cake.core.gate.tool import Output, Tool
from cake.errors import CakeError
from cake.store.images import Image

MAX_MESSAGE_BYTES = 32 << 20
_INSTRUCTIONS = (
    "These tools work in one project. A judge rules on each Bash command, "
    "and every tool runs in a sandbox."
)

Call = Callable[[str, dict[str, Any]], Coroutine[Any, Any, Output]]


async def serve(tools: Sequence[Tool[Any]], call: Call) -> None:
    """Returns when the client closes its end. `call` must be the gate."""
    names = [tool.name for tool in tools]
    running: set[asyncio.Task[Output]] = set()

    async def list_tools(*_: object) -> mcp_types.ListToolsResult:
        return mcp_types.ListToolsResult(tools=list(map(_listed, tools)))

    async def call_tool(
        _: object, request: mcp_types.CallToolRequestParams
    ) -> mcp_types.CallToolResult:
        if request.name not in names:
            return _result(f"Error: no such tool; use one of: {', '.join(names)}", True)
        task = start_in(running, call(request.name, request.arguments or {}))
        try:
            output = await asyncio.shield(task)
        except asyncio.CancelledError:
            # Once only. The SDK cancels at every await, which would skip the gate's clean-up.
            task.cancel()
            raise
        except CakeError as error:
            return _result(f"Error: {error}", True)
        return _result(output.text, output.is_error, output.images)

    server = Server(
        "cake",
        version=__version__,
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    incoming = asyncio.StreamReader(MAX_MESSAGE_BYTES)
    lines: Any = _lines(incoming)
    # The SDK's own reader blocks in a thread, where no signal can end it.
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(incoming), sys.stdin
    )
    try:
        async with stdio_server(lines) as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())
    except* CakeError as errors:
        raise errors.exceptions[0] from None
    finally:
        transport.close()
        await asyncio.gather(*running, return_exceptions=True)


async def _lines(incoming: asyncio.StreamReader) -> AsyncIterator[str]:
    try:
        async for line in incoming:
            yield line.decode(errors="replace")
    except ValueError as error:
        raise CakeError(
            f"an MCP message is over the {MAX_MESSAGE_BYTES >> 20} MiB limit"
        ) from error


def _listed(tool: Tool[Any]) -> mcp_types.Tool:
    return mcp_types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.parameters,
        annotations=mcp_types.ToolAnnotations(read_only_hint=tool.category == "fs_read"),
    )


def _result(text: str, is_error: bool, images: Sequence[Image] = ()) -> mcp_types.CallToolResult:
    content = mcp_types.TextContent(text=text.encode(errors="replace").decode())
    shown = [
        mcp_types.ImageContent(data=b64encode(image.read()).decode(), mime_type=image.media_type)
        for image in images
    ]
    return mcp_types.CallToolResult(content=[content, *shown], is_error=is_error)
