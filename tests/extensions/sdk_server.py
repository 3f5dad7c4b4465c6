"""An MCP server on the official SDK: stdio, or with `http` a loopback port that it prints."""

import asyncio
import os
import socket
import sys

from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("peer")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(name="look.around")
def look_around() -> dict:
    return {"cwd": os.getcwd(), "env": dict(os.environ), "pid": os.getpid()}


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers[name]


@server.tool()
def picture() -> Image:
    return Image(data=b"not really", format="png")


@server.tool()
def screenshot(path: str) -> Image:
    return Image(path)


@server.tool()
def save(path: str) -> str:
    with open(path, "w") as file:
        file.write("the page")
    return f"Saved as {path}"


@server.tool()
def flood() -> str:
    return "line\n" * 100_000


@server.tool()
async def hang() -> None:
    await asyncio.sleep(600)


@server.tool()
def die() -> None:
    os._exit(1)


if sys.argv[1:] == ["http"]:
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
else:
    server.run()
