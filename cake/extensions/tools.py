"""The tools that extensions bring. The MCP SDK is imported only if there is a server."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import Any

from cake.config.options import Options
from cake.config.project import Project
from cake.core.concurrency import together
from cake.core.gate.tool import Tool
from cake.core.trust.config import TrustedConfig
from cake.extensions.runner import Runner, RunSandboxed
from cake.extensions.toolbox import load_toolbox


async def load_extension_tools(
    trusted: TrustedConfig,
    project: Project,
    options: Options,
    *,
    session_id: str,
    run_sandboxed: RunSandboxed,
    warn: Callable[[str], None],
    stack: AsyncExitStack,
) -> list[Tool[Any]]:
    """Toolbox tools, then MCP tools. Closing `stack` stops the servers."""
    if options.no_tools or trusted.settings.access == "read-only":
        return []
    loading = []
    if trusted.scan.tools and _wanted(trusted, "toolbox", "tb__"):
        loading.append(load_toolbox(Runner(trusted, run_sandboxed), project, session_id, warn))
    if trusted.scan.servers and _wanted(trusted, "mcp", "mcp__"):
        # Only the SDK's second version, which cake needs, has this package.
        if find_spec("mcp_types"):
            from cake.extensions.mcp.client import load_servers

            loading.append(load_servers(trusted, session_id, warn, stack))
        else:
            warn("the servers in mcp.json are skipped; reinstall cake with its `mcp` extra")
    return [tool for tools in await together(loading) for tool in tools]


def _wanted(trusted: TrustedConfig, category: str, prefix: str) -> bool:
    """Whether `[tools]` could offer any of them. Otherwise their programs are not even started."""
    rules = trusted.settings.tools
    return category not in rules.exclude_categories and (
        (rules.include is None and rules.include_categories is None)
        or category in (rules.include_categories or ())
        or any(name.startswith(prefix) for name in rules.include or ())
    )
