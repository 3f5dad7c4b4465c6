"""Every key of settings.toml, with its default. `load.py` merges the files into a `Settings`."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
)

from cake.config.options import Access, Backend, Effort, Mode, Network
from cake.errors import SetupError


def _refuse_empty(value: object) -> object:
    """An empty path would mean the folder that the file is in."""
    if value == "":
        raise ValueError("a path should have at least 1 character")
    return value


def _check_hide(pattern: str) -> str:
    if pattern.startswith("!"):
        raise ValueError("a pattern cannot start with '!', since the list only ever hides more")
    if not pattern.strip("./") or "\n" in pattern or ".." in pattern.split("/"):
        raise ValueError("a pattern should name a path in the project, or start with ~/ or /")
    return pattern


def _join_words(value: object) -> object:
    return shlex.join(map(str, value)) if isinstance(value, list) else value


def _check_variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError("should be the name of a variable, such as GH_TOKEN, without $")
    return name


Positive = Annotated[StrictInt, Field(gt=0)]
_UNLIMITED = BeforeValidator(lambda value: None if value == "unlimited" else value)
Limit = Annotated[Positive | None, _UNLIMITED]
Price = Annotated[StrictFloat, Field(ge=0)]
CostLimit = Annotated[Annotated[StrictFloat, Field(gt=0)] | None, _UNLIMITED]
AtLeastOne = Annotated[StrictFloat, AfterValidator(lambda value: max(value, 1.0))]
NonEmptyPath = Annotated[Path, BeforeValidator(_refuse_empty)]
CommandLine = Annotated[str, Field(min_length=1, max_length=16_000), BeforeValidator(_join_words)]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")]
Quantity = Annotated[str, Field(coerce_numbers_to_str=True)]


class Section(BaseModel):
    """One table of settings.toml."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def subsections(cls) -> "dict[str, type[Section]]":
        kinds = {key: type(field.default) for key, field in cls.model_fields.items()}
        return {key: kind for key, kind in kinds.items() if issubclass(kind, Section)}


class ModelSettings(Section):
    name: Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]
    model: Annotated[str, Field(min_length=1)]
    base_url: str = ""
    """Empty only for the embedded model."""
    api_key_env: str | None = None
    api_key_command: CommandLine | None = None
    api_type: Literal["chat_completions", "responses", "anthropic"] = "chat_completions"
    provider: str | None = None
    provider_headers: dict[str, str] = {}
    providers: tuple[str, ...] = ()
    context_window: Positive | None = None
    max_output_tokens: Positive | None = None
    temperature: Annotated[StrictFloat, Field(ge=0, le=2)] | None = None
    top_p: Annotated[StrictFloat, Field(ge=0, le=1)] | None = None
    stop: tuple[str, ...] = ()
    seed: StrictInt | None = None
    frequency_penalty: StrictFloat | None = None
    presence_penalty: StrictFloat | None = None
    tool_choice: Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: StrictBool | None = None
    response_format: dict[str, Any] | None = None
    prompt_caching: StrictBool = True
    reasoning_effort: Effort | None = None
    reasoning_summary: str | None = None
    reasoning_max_tokens: Positive | None = None
    reasoning_enabled: StrictBool | None = None
    reasoning_exclude: StrictBool | None = None
    price_input: Price | None = None
    """Prices are in US dollars for a million tokens."""
    price_output: Price | None = None
    price_cache_read: Price | None = None
    price_cache_write: Price | None = None


class JudgeSettings(Section):
    enabled: StrictBool = True
    model: str | None = None
    fast_model: str | None = None
    timeout_secs: AtLeastOne = 30
    retry_budget_secs: Annotated[StrictFloat, Field(ge=0)] = 15
    rubric_file: NonEmptyPath | None = None
    allowlist: tuple[str, ...] = ()


class BashSettings(Section):
    judge: JudgeSettings = JudgeSettings()


class ToolSettings(Section):
    bash: BashSettings = BashSettings()
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    include_categories: tuple[str, ...] | None = None
    exclude_categories: tuple[str, ...] = ()


class SandboxSettings(Section):
    mode: Mode = "bind"
    backend: Backend = "auto"
    network: Network = "judged"
    allow_hosts: tuple[str, ...] = ()
    deny_hosts: tuple[str, ...] = ()
    read_only: tuple[NonEmptyPath, ...] = ()
    writable: tuple[NonEmptyPath, ...] = ()
    hide: tuple[Annotated[str, AfterValidator(_check_hide)], ...] = ()
    env: tuple[str, ...] = ()
    sockets: tuple[NonEmptyPath, ...] = ()
    image: str | None = None
    memory: str | None = None
    cpus: Annotated[StrictFloat, Field(gt=0)] | None = None
    strict: StrictBool = False


class SecretSettings(Section):
    mask: StrictBool = True


class CredentialSettings(Section):
    env: Annotated[str, AfterValidator(_check_variable)]
    hosts: Annotated[tuple[str, ...], Field(min_length=1)]
    header: str = ""


class GitSettings(Section):
    push: tuple[str, ...] = ()


class Limits(Section):
    """`None` is unlimited."""

    max_turns: Limit = None
    max_tool_calls: Limit = None
    max_cost: CostLimit = None
    max_checks: Limit = 5
    check_timeout_secs: Annotated[int, Field(gt=0, le=10**6, strict=True)] = 1800
    max_memory_mb: Limit | Literal["auto"] = "auto"
    max_processes: Limit = 4096
    bash_output_max_bytes: Limit = 50_000
    bash_read_cap: Limit = None
    read_default_end_line: Limit = 200
    read_max_output_bytes: Limit = 100_000
    hook_output_limit: Limit = 65_536


class UrlPolicy(Section):
    default: Literal["allow", "deny"] = "allow"
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    allow_override: tuple[str, ...] = ()
    deny_override: tuple[str, ...] = ()


class SkillSettings(Section):
    disabled: StrictBool = False
    only: tuple[str, ...] = ()
    path: str = ""


class CompactSettings(Section):
    enabled: StrictBool = True
    model: str | None = None
    trigger_ratio: Annotated[StrictFloat, Field(gt=0, lt=1)] = 0.8


class AgentSettings(Section):
    subagent_model: str | None = None


class KubernetesSettings(Section):
    image: str | None = None
    secret: ObjectName | None = None
    namespace: ObjectName | None = None
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}
    storage_class: str | None = None
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] = "ReadWriteMany"
    claim_size: str = "10Gi"
    claim: ObjectName | None = None
    retries: Annotated[StrictInt, Field(ge=0)] = 3
    start_timeout_secs: Positive = 300
    pod: dict[str, Any] = {}


class Settings(Section):
    """The settings in force. Paths are absolute, and flags and the environment are applied."""

    default_model: str | None = None
    models: tuple[ModelSettings, ...] = ()
    directories: tuple[NonEmptyPath, ...] = ()
    system_prompt: NonEmptyPath | None = None
    tools: ToolSettings = ToolSettings()
    sandbox: SandboxSettings = SandboxSettings()
    secrets: SecretSettings = SecretSettings()
    credentials: tuple[CredentialSettings, ...] = ()
    """From the user's own file only."""
    git: GitSettings = GitSettings()
    limits: Limits = Limits()
    url_policy: UrlPolicy = UrlPolicy()
    skills: SkillSettings = SkillSettings()
    compact: CompactSettings = CompactSettings()
    agent: AgentSettings = AgentSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    access: Access = "workspace-write"
    """From `--sandbox` or `CAKE_SANDBOX` only, never from a file."""
    attempt: bool = Field(False, exclude=True)
    """From `--attempts` only."""

    @property
    def judge(self) -> JudgeSettings:
        return self.tools.bash.judge

    @property
    def key_variables(self) -> list[str]:
        """Those that hold the keys of `models`."""
        return [model.api_key_env for model in self.models if model.api_key_env]

    def with_default_model(self, name: str | None) -> "Settings":
        return self.model_copy(update={"default_model": name})

    def model_named(self, name: str) -> ModelSettings:
        for model in self.models:
            if model.name == name:
                return model
        known = ", ".join(model.name for model in self.models) or "none"
        raise SetupError(f"unknown model {name!r}; the [[models]] names are: {known}")
