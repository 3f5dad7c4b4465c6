"""What the gate reports about each call. Fields hold plain JSON."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Json = dict[str, Any]
Refusal = Literal["blocked", "unjudged"]


class ToolStarted(NamedTuple):
    call_id: str
    name: str
    subject: str
    where: str
    """`sandbox` or `host`."""


class ToolProgress(NamedTuple):
    call_id: str
    name: str
    text: str


class FileEdit(NamedTuple):
    """A whole file before and after, masked like its diff."""

    path: str
    old: bytes | None
    """None if there was no such file."""
    new: bytes


class ToolFinished(NamedTuple):
    call_id: str
    name: str
    subject: str
    where: str
    summary: str
    is_error: bool
    diff: str = ""
    exit_code: int | None = None
    refusal: Refusal | None = None
    """Set when the call never ran."""
    edit: FileEdit | None = None
    """Only for listeners in this process: no record holds it."""


class Verdict(NamedTuple):
    call_id: str
    command: str
    verdict: Literal["allow", "warn", "block", "unavailable", "bypassed"]
    latency_ms: float
    usage: Json
    code: str | None = None
    message: str | None = None
    reason: str | None = None
    hosts: list[str] | None = None
    overridden: bool = False
    remembered: bool = False
    digest: Any = None
    stage: Literal["screen", "main"] = "main"


QuestionKind = Literal["block", "unavailable", "host", "push", "remote"]
REMEMBERABLE = ("block", "host")
"""The kinds that can be allowed for the session or the project."""


class Question(NamedTuple):
    """Something only the user can allow. `Session.answer` settles it; silence denies."""

    question_id: str
    call_id: str
    kind: QuestionKind
    command: str
    reason: str
    hosts: list[str]


Decision = Literal["deny", "once", "session", "project"]


REMEMBERED = "remembered"
"""The `question_id` of an answer that a stored approval gave."""


class Answered(NamedTuple):
    question_id: str
    call_id: str
    decision: Decision
    advice: str = ""


GateEvent = ToolStarted | ToolProgress | ToolFinished | Verdict | Question | Answered
EmitGateEvent = Callable[[GateEvent], None]
