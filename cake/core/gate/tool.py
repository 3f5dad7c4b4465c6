"""What a tool is. Only the gate calls one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from cake.core.gate.events import FileEdit, Refusal
from cake.core.masking.secrets import ProjectSecrets
from cake.core.sandbox.interface import AskUser
from cake.store.images import Image

Args = TypeVar("Args")
Category = Literal["shell", "fs_read", "fs_write", "network", "memory", "agent", "toolbox", "mcp"]


class JudgedCommand(NamedTuple):
    """What the judge must rule on before a call runs."""

    command: str
    reason: str | None = None
    hosts: tuple[str, ...] = ()


class CallContext(NamedTuple):
    call_id: str
    hosts: tuple[str, ...]
    """The hosts that were granted, which may be fewer than the call asked for."""
    on_output: Callable[[str], None]
    seen: Mapping[str, str] = MappingProxyType({})
    """A digest of each file as this caller last saw it, by real path."""
    caller: str = ""
    """The id of the session or the subagent."""
    tools: Container[str] = ()
    """The names of those that the caller has."""
    secrets: ProjectSecrets = ProjectSecrets()
    """The gate masks each result. A tool that cuts text must mask it first."""
    ask: AskUser | None = None


class Output(NamedTuple):
    text: str
    """What the model reads."""
    summary: str = ""
    """A few words for the user, such as `exit 0` or `87 lines`."""
    is_error: bool = False
    diff: str = ""
    exit_code: int | None = None
    refused_hosts: Sequence[str] = ()
    hosts_opened: bool = False
    """Set by the gate when the user has since allowed those, so that a repeat gets further."""
    refusal: Refusal | None = None
    """Set by the gate when the call never ran."""
    cause: str = ""
    """Set by the gate: why the call failed or never ran, without the advice meant for the model."""
    seen: dict[str, str | None] | None = None
    """What this result changes in `CallContext.seen`."""
    images: tuple[Image, ...] = ()
    """Shown with `text`, which names them. Nothing masks them."""
    edit: FileEdit | None = None


class Tool(ABC, Generic[Args]):
    name: str
    description: str
    parameters: dict[str, Any]
    category: Category
    # A tool that declares nothing gets the least: no read-only runs and no overlapping.
    usable_read_only = False
    writes = True
    """May change the workspace, so the call waits for the snapshot."""
    concurrent = False
    """May overlap with its concurrent neighbours in one reply."""
    where: Literal["sandbox", "host"] = "sandbox"
    masked = True
    """False if a person or a program made the call, and gets the output directly."""
    restored: tuple[str, ...] = ()
    """The arguments in which it turns placeholders back. In any other, one is refused."""

    @abstractmethod
    def parse(self, arguments: dict[str, Any]) -> Args:
        """Raises `ToolError` saying what is wrong with the arguments."""

    @abstractmethod
    def describe(self, args: Args) -> str:
        """The call's subject for the user: the command, the path, the pattern."""

    def as_used(self, arguments: dict[str, Any], args: Args) -> dict[str, Any]:
        """`arguments` with what `parse` repaired, so that a hook rules on what will happen."""
        return arguments

    def to_judge(self, args: Args) -> JudgedCommand | None:
        """What the judge must allow before the call runs, if anything."""
        return None

    @abstractmethod
    async def run(self, args: Args, call: CallContext) -> Output:
        """Raises `ToolError` or `OSError` for a failure that the model should hear of."""

    async def conclude(self, output: Output, call: CallContext) -> Output:
        """Follows `run`, once what the call wrote has been recorded."""
        return output
