"""What requests and replies hold. The OpenAPI document is made from these."""

from typing import Annotated, Any

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError, create_model

from cake.agent.events import Decision
from cake.agent.handle import Status
from cake.agent.rewind import Moment
from cake.config.options import Access, Mode, Network
from cake.serve.limits import SessionLimits
from cake.store.sessions import SessionInfo
from cake.tools.jobs import UserAction

Name = Annotated[str, Field(min_length=1)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class NewSession(Strict):
    model: Name | None = None
    access: Access | None = None
    mode: Mode | None = None
    network: Network | None = None
    name: Name | None = None
    max_cost: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    unattended: bool = False
    """Whether nobody will answer questions or read the answer."""


class ImageBody(Strict):
    name: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]
    data: Base64Bytes | None = None
    """Without it, `name` is a path, which is read through the session's sandbox."""


class PromptBody(Strict):
    content: Annotated[str, Field(pattern=r"\S", max_length=1 << 20)]
    images: list[ImageBody] = []
    until: str | None = None
    """A check in place of the server's own, or the empty string for none."""


class Answer(Strict):
    decision: Decision
    advice: str = ""


class Paths(Strict):
    paths: list[Annotated[str, Field(pattern=r"^[^\x00]+$")]] = []
    slash: bool = False
    """Whether advice in the reply names slash commands instead of shell commands."""
    commands: Annotated[int, Field(ge=1)] | None = None
    """For an undo: how many writing calls to take back, in place of a whole task."""


class Rewind(Strict):
    moment: Name
    files: bool = True
    conversation: bool = True


class JobRequest(Strict):
    action: UserAction = "list"
    id: int | None = None


class PlanChoice(Strict):
    on: bool


class ModelChoice(Strict):
    name: Name


def described(record: Any, **more: Any) -> type[BaseModel]:
    """A named tuple as the JSON object that stands for it."""
    fields: dict[str, Any] = {
        name: (hint, record._field_defaults.get(name, ...))
        for name, hint in record.__annotations__.items()
    }
    model: type[BaseModel] = create_model(record.__name__, **(more | fields))
    return model


SessionStatus = described(Status)
ListedSession = described(SessionInfo, open=(bool, ...), busy=(bool, ...))


class Sessions(BaseModel):
    sessions: list[ListedSession]  # type: ignore[valid-type]


ListedMoment = described(Moment)


class Moments(BaseModel):
    moments: list[ListedMoment]  # type: ignore[valid-type]


class About(BaseModel):
    version: str
    pid: int
    workspace: str
    ceiling: SessionLimits
    open_sessions: int


class Lines(BaseModel):
    lines: list[str]


class Problem(BaseModel):
    error: str
    exit_code: int


def first_fault(error: ValidationError) -> str:
    """Without the value, which may be a secret."""
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))
    problem = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
    return f"{place}: {problem}" if place else problem
