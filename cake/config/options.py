"""What one run was asked for, by flags or by a program. `None` leaves the choice to settings."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from cake.errors import SetupError

Access = Literal["workspace-write", "read-only", "danger-full-access"]
Mode = Literal["bind", "overlay", "ephemeral"]
Backend = Literal["auto", "native", "docker", "landlock"]
Network = Literal["judged", "none", "host"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_CHOICES: dict[str, object] = {
    "sandbox": Access,
    "sandbox_mode": Mode,
    "sandbox_backend": Backend,
    "sandbox_network": Network,
    "reasoning_effort": Effort,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str | None = None
    profile: str | None = None
    max_tokens: int | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = None
    max_cost: float | None = None
    """In US dollars."""
    overrides: tuple[str, ...] = ()
    """Settings, each as `KEY=VALUE`."""

    sandbox: Access | None = None
    sandbox_mode: Mode | None = None
    sandbox_backend: Backend | None = None
    sandbox_network: Network | None = None
    sandbox_image: str | None = None
    sandbox_memory: str | None = None
    sandbox_cpus: float | None = None
    sandbox_strict: bool = False
    apply_on_success: bool = False
    add_dir: tuple[Path, ...] = ()
    plan: bool | None = None
    """`None` leaves a stored session in plan mode if it was."""

    trust_project: bool = False
    ignore_project: bool = False

    resume: str | None = None
    """A session id or a prefix of one, or `LATEST`."""
    fork: str | None = None
    name: str | None = None
    """For a new session or a fork."""
    no_session: bool = False
    worktree: str | None = None
    """A name, or the empty string for a generated one."""

    until: str | None = None
    """A command that must pass before a task counts as done."""

    system_prompt: Path | None = None
    output_schema: Path | None = None
    toolbox: tuple[Path, ...] = ()
    skills: str | None = None
    no_skills: bool = False
    no_tools: bool = False
    max_subagent_depth: int = 3

    def __post_init__(self) -> None:
        """A program's typing error, such as `read_only`, must not leave a wall down."""
        for name, kind in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *get_args(kind)):
                raise SetupError(f"{name}={value!r} is not one of {', '.join(get_args(kind))}")
        for name, kind in Options.__annotations__.items():
            if kind is bool and not isinstance(value := getattr(self, name), bool):
                raise SetupError(f"{name}={value!r} must be True or False")
        if self.until is not None and not (isinstance(self.until, str) and self.until.strip()):
            raise SetupError('--until needs a command, as in --until "make test"')
        cost = self.max_cost
        if cost is not None and not (type(cost) in (int, float) and 0 < cost < math.inf):
            raise SetupError(f"--max-cost takes a number of US dollars above 0, not {cost!r}")
        if not isinstance(self.overrides, tuple | list):
            raise SetupError("overrides takes a tuple of KEY=VALUE strings, even for one")
        for name in ("add_dir", "toolbox"):
            if not isinstance(getattr(self, name), tuple | list):
                raise SetupError(f"{name} takes a tuple of paths, even for one")


class AttemptOptions(Options):
    """Those of one of `--attempts`, which leaves nothing that another session could see."""


@dataclass(frozen=True, kw_only=True)
class EditorOptions(Options):
    mcp_servers: tuple[tuple[str, dict[str, object]], ...] = field(default=(), repr=False)
    """Names and entries as in mcp.json. They count as the user's own."""


LATEST = "latest"
