"""Chooses which tools the model is offered."""

from collections.abc import Sequence
from typing import Any, get_args

from cake.config.options import Options
from cake.config.settings import Settings
from cake.core.gate.tool import Category, Tool
from cake.errors import SetupError

_BUILT_IN = ("Bash", "Read", "Edit", "Write", "Grep", "Glob", "Fetch", "Remember", "Agent")


def offered(tools: Sequence[Tool[Any]], settings: Settings, options: Options) -> list[Tool[Any]]:
    rules = settings.tools
    narrowed = rules.include is not None or rules.include_categories is not None

    def wanted(tool: Tool[Any]) -> bool:
        included = tool.name in (rules.include or ()) or tool.category in (
            rules.include_categories or ()
        )
        return (
            (tool.usable_read_only or settings.access != "read-only")
            and (included or not narrowed)
            and tool.name not in rules.exclude
            and tool.category not in rules.exclude_categories
        )

    return [] if options.no_tools else [tool for tool in tools if wanted(tool)]


def check_filters(settings: Settings) -> None:
    """A misspelt exclusion would leave the tool in, so it is an error."""
    rules = settings.tools
    # Extension tools, whose names hold a double underscore, come and go with their sources.
    names = [name for name in (*(rules.include or ()), *rules.exclude) if "__" not in name]
    categories = [*(rules.include_categories or ()), *rules.exclude_categories]
    for noun, given, known in (
        ("tool", names, _BUILT_IN),
        ("category", categories, get_args(Category)),
    ):
        if unknown := [name for name in given if name not in known]:
            raise SetupError(f"[tools] names no {noun} {unknown[0]!r}; use {', '.join(known)}")
