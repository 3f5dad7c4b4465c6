"""Connects to MCP servers and offers their tools to the model."""

import asyncio
import hashlib
import json
import os
from base64 import b64decode
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp
from typing import Any, TextIO

import httpx2
import mcp_types
import psutil
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from cake import __version__
from cake.core.gate.events import Json
from cake.core.gate.tool import CallContext, Output, Tool
from cake.core.trust.config import TrustedConfig
from cake.core.trust.programs import McpServer, neutral_folder
from cake.errors import ToolError
from cake.extensions.runner import blame_guards, dying_with_cake, guard_variables
from cake.providers.scaling import MAX_IMAGES, BadImage, prepare
from cake.store.images import Image
from cake.text import identifier, one_line
from cake.tools.outputs import OutputStore, readable

MAX_TOOLS = 200
MAX_OUTPUT_BYTES = 50_000
MAX_DESCRIPTION_LENGTH = 4_000
_MAX_NAME_LENGTH = 64


class McpConnection:
    """One server, held by a task of its own: the SDK must be entered and left in the same one."""

    def __init__(self, server: McpServer, trusted: TrustedConfig, outputs: OutputStore) -> None:
        self.server = server
        self.outputs = outputs
        self._folder: Path | None = None
        self.tools: list[mcp_types.Tool] = []
        self.problem = f"it did not answer within {server.startup_timeout:g} s"
        self._trusted = trusted
        self._client: Client | None = None
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._hold())

    async def opened(self) -> bool:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), self.server.startup_timeout)
        if not self._settled.is_set():
            self._task.cancel()
        return self._client is not None

    async def call(self, name: str, arguments: Json) -> mcp_types.CallToolResult:
        who = f"the MCP server {self.server.name!r}"
        if self._client is None:
            raise ToolError(f"{who} has stopped: {self.problem}")
        try:
            async with asyncio.timeout(self.server.timeout):
                return await self._client.call_tool(name, arguments)
        except TimeoutError as error:
            raise ToolError(f"{who} did not answer within {self.server.timeout:g} s") from error
        except Exception as error:
            raise ToolError(f"{who} failed: {self._explain(error)}") from error

    def where_files_are(self) -> str:
        """A server names the files that it wrote by paths from its own folder."""
        with suppress(OSError):
            if self._folder and any(self._folder.iterdir()):
                return f"\n[This server's relative paths start at {self._folder}]"
        return ""

    async def aclose(self) -> None:
        self._closing.set()
        # A second cancellation would break off the SDK's shutdown and leave the server running.
        if not self._settled.is_set() and not self._task.cancelling():
            self._task.cancel()
        await asyncio.wait([self._task], timeout=10)

    async def _hold(self) -> None:
        # A file, so that the server cannot write to the user's terminal.
        with TemporaryFile("a+", errors="replace") as log:
            try:
                async with AsyncExitStack() as stack:
                    transport = self._stdio(log) if self.server.argv else await self._http(stack)
                    about = mcp_types.Implementation(name="cake", version=__version__)
                    client = await stack.enter_async_context(Client(transport, client_info=about))
                    await self._list_tools(client)
                    self._client = client
                    self._settled.set()
                    await self._closing.wait()
            except Exception as error:
                size = os.fstat(log.fileno()).st_size
                said = os.pread(log.fileno(), 300, max(0, size - 300)).decode(errors="replace")
                self.problem = self._explain(error, *said.strip().splitlines()[-1:])
                if self.server.argv and (why := blame_guards(self.problem, self._trusted)):
                    self.problem += f" ({why})"
            finally:
                self._client = None
                self._settled.set()

    @asynccontextmanager
    async def _stdio(self, log: TextIO) -> AsyncIterator[Any]:
        server = self.server
        self._trusted.recheck(server.command_line, server.cwd, from_project=server.from_project)
        env = guard_variables(self._trusted) | {"LANG": os.environ.get("LANG", "C.UTF-8")}
        env |= {name: server.expand(value) for name, value in server.env.items()}
        command, *args = (server.expand(word) for word in server.argv)
        with ExitStack() as stack:
            cwd = server.cwd
            if cwd == neutral_folder():
                # Commands can read it and not write it. It is new at each start, since a server's
                # own tools could be made to save an .npmrc there for the next launcher.
                cwd = self._folder = Path(mkdtemp("", f"{server.name}-", self.outputs.folder))
                stack.callback(_remove_if_empty, cwd)
            program = StdioServerParameters(command=command, args=args, env=env, cwd=cwd)
            async with stdio_client(program, log) as streams:
                if pid := _child_logging_to(log):
                    stack.enter_context(dying_with_cake(pid))
                yield streams

    async def _http(self, stack: AsyncExitStack) -> Any:
        server = self.server
        headers = {name: server.expand(value).strip() for name, value in server.headers.items()}
        http = httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(10, read=None))
        await stack.enter_async_context(http)
        url = server.expand(server.url)
        return streamable_http_client(url, http_client=http, keep_open_on_network_error=True)

    async def _list_tools(self, client: Client) -> None:
        cursor = None
        while True:
            page = await client.list_tools(cursor=cursor)
            self.tools += page.tools
            if len(self.tools) > MAX_TOOLS:
                raise ValueError(f"it offers more than the limit of {MAX_TOOLS} tools")
            if not (cursor := page.next_cursor):
                return

    def _explain(self, error: BaseException, *more: str) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = str(error) or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        text = ": ".join([cause, *more])
        return one_line(self.server.hide_secrets(text), 600)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _child_logging_to(log: TextIO) -> int | None:
    """The SDK does not say which process it started."""
    for child in psutil.Process().children():
        with suppress(OSError):
            if os.path.samestat(os.stat(f"/proc/{child.pid}/fd/2"), os.fstat(log.fileno())):
                return child.pid
    return None


class McpTool(Tool[Json]):
    category = "mcp"
    where = "host"

    def __init__(self, connection: McpConnection, tool: mcp_types.Tool) -> None:
        self.name = _model_name(connection.server.name, tool.name)
        self.description = (tool.description or tool.title or "")[:MAX_DESCRIPTION_LENGTH]
        self.parameters = {"type": "object", "properties": {}} | tool.input_schema
        self._connection = connection
        self._own_name = tool.name

    def parse(self, arguments: Json) -> Json:
        return arguments

    def describe(self, args: Json) -> str:
        return json.dumps(args, ensure_ascii=False)

    async def run(self, args: Json, call: CallContext) -> Output:
        result = await self._connection.call(self._own_name, args)
        text, images = await asyncio.to_thread(_unpack, result, self.name)
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        data = (await call.secrets.refresh()).mask(text.encode(errors="replace"))
        text = self._connection.outputs.fit(readable(data), MAX_OUTPUT_BYTES)
        if result.is_error:
            text = text.removeprefix("Error: ")  # The gate adds its own.
            raise ToolError(text or f"{self.name} failed and gave no reason")
        return Output(text + self._connection.where_files_are(), "done", images=tuple(images))


async def load_servers(
    trusted: TrustedConfig, session_id: str, warn: Callable[[str], None], stack: AsyncExitStack
) -> list[Tool[Any]]:
    outputs = OutputStore(session_id)
    connections = [McpConnection(server, trusted, outputs) for server in trusted.scan.servers]

    @stack.push_async_callback
    async def close() -> None:
        await asyncio.gather(*(connection.aclose() for connection in connections))

    opened = await asyncio.gather(*(connection.opened() for connection in connections))
    tools: dict[str, Tool[Any]] = {}
    for connection, ready in zip(connections, opened, strict=True):
        if not ready:
            warn(f"the MCP server {connection.server.name!r} is skipped: {connection.problem}")
        for listed in connection.tools if ready else ():
            tool = McpTool(connection, listed)
            if tools.setdefault(tool.name, tool) is not tool:
                warn(f"a second MCP tool called {tool.name} is skipped")
    return list(tools.values())


def _model_name(server: str, tool: str) -> str:
    """Providers take 64 letters, digits, _ and -. A digest keeps altered names apart."""
    name = f"mcp__{server}__{tool}"
    plain = identifier(name)
    if plain == name and len(name) <= _MAX_NAME_LENGTH:
        return name
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return f"{plain[: _MAX_NAME_LENGTH - 7]}_{digest}"


def _unpack(result: mcp_types.CallToolResult, tool: str) -> tuple[str, list[Image]]:
    lines, images = [], list[Image]()
    for block in result.content:
        encoded = _image_data(block)
        if encoded is None or result.is_error or len(images) == MAX_IMAGES:
            lines.append(_as_text(block))
            continue
        try:
            images.append(prepare(f"number {len(images) + 1} of {tool}", b64decode(encoded)))
            lines.append(f"[Image: {images[-1].caption}]")
        except (BadImage, ValueError) as error:
            lines.append(f"[Image left out: {error}]")
    return "\n".join(lines), images


def _image_data(block: mcp_types.ContentBlock) -> str | None:
    match block:
        case mcp_types.ImageContent():
            return block.data
        case mcp_types.EmbeddedResource(resource=mcp_types.BlobResourceContents() as resource):
            return resource.blob if (resource.mime_type or "").startswith("image/") else None
    return None


def _as_text(block: mcp_types.ContentBlock) -> str:
    if isinstance(block, mcp_types.TextContent):
        return block.text
    if isinstance(block, mcp_types.ResourceLink):
        return f"[resource: {block.uri}]"
    if isinstance(block, mcp_types.EmbeddedResource):
        return getattr(block.resource, "text", f"[binary resource left out: {block.resource.uri}]")
    return f"[{block.mime_type} content left out]"
