"""The one event stream. Front ends render it, transcripts store it, and the history follows it.

Fields hold plain JSON, so an event survives a transcript or a socket unchanged.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from cake.core.gate.events import REMEMBERED as REMEMBERED
from cake.core.gate.events import Answered as Answered
from cake.core.gate.events import Decision as Decision
from cake.core.gate.events import FileEdit, GateEvent
from cake.core.gate.events import Json as Json
from cake.core.gate.events import Question as Question
from cake.core.gate.events import QuestionKind as QuestionKind
from cake.core.gate.events import ToolFinished as ToolFinished
from cake.core.gate.events import ToolProgress as ToolProgress
from cake.core.gate.events import ToolStarted as ToolStarted
from cake.core.gate.events import Verdict as Verdict


class SessionMeta(NamedTuple):
    format_version: int
    session_id: str
    working_directory: str
    workspace: str | None = None
    kind: str = "task"
    parent_id: str | None = None
    model: str | None = None
    tools: list[str] | None = None
    cake_version: str | None = None
    system_prompt: str | None = None
    git: Json | None = None
    name: str | None = None


class TaskStart(NamedTuple):
    session_id: str
    task_id: str
    model_name: str | None = None
    sandbox: Json | None = None
    """The walls for this task: `access`, `mode`, `backend`, `network` and `judge`."""


class PromptContext(NamedTuple):
    session_id: str
    task_id: str
    content: str
    role: str = "developer"


class Said(NamedTuple):
    role: Literal["user", "assistant", "developer"]
    content: str
    opaque: Json | None = None
    images: list[Json] | None = None
    """As `ImageStore.keep` gives them."""


class Reasoned(NamedTuple):
    id: str
    summary: list[Json] | None = None
    opaque: Json | None = None


class Called(NamedTuple):
    id: str
    call_id: str
    name: str
    arguments: str
    arguments_parse_error: str | None = None
    opaque: Json | None = None


class Returned(NamedTuple):
    """A call's result, in the order of the model's calls."""

    call_id: str
    output: str
    is_error: bool = False
    seen: dict[str, str | None] | None = None
    """A digest of each file that the model now knows, or None for one that it knows is gone."""
    images: list[Json] | None = None


class Streamed(NamedTuple):
    """Part of a reply. `retry` voids the parts so far; `Said` and `Reasoned` repeat them whole."""

    kind: Literal["text", "thinking", "retry"]
    text: str


class HookRan(NamedTuple):
    fields: Json


class Connected(NamedTuple):
    host: str
    port: int
    allowed: bool
    reason: str


class Published(NamedTuple):
    """A command has started a server, which the user can open at `url`."""

    port: int
    url: str


class JobState(NamedTuple):
    """A background job has ended on its own, or is still `running` at the end of a task."""

    id: int
    command: str
    state: str


class SkillActivated(NamedTuple):
    session_id: str
    task_id: str
    name: str
    path: str


class TurnUsage(NamedTuple):
    session_id: str
    task_id: str
    turn: int
    usage: Json
    context_window: int | None = None


class Compacted(NamedTuple):
    """From here on the model sees `summary` in place of all but the last `kept` items."""

    summary: str
    kept: int
    summarised: bool


class ImagesDropped(NamedTuple):
    """From here on the model sees a note in place of all but the last `kept` images."""

    kept: int


class Rewound(NamedTuple):
    """From here on the model sees the conversation as it was before this task, or this call."""

    task_id: str
    call_id: str
    label: str


class Unsent(NamedTuple):
    """A message that came during a task, and that the model will not see."""

    content: str
    reason: str


class PlanMode(NamedTuple):
    on: bool


class Notice(NamedTuple):
    text: str


class Changed(NamedTuple):
    """The closing summary of what a task wrote."""

    lines: list[str]
    paths: int
    summary: Json | None = None
    """The fields of the `Summary` that `lines` were made from."""


Subtype = Literal[
    "success",
    "error_during_execution",
    "error_output_schema",
    "interrupted",
    "cut_off",
    "limit_exceeded",
    "check_failed",
    "stuck",
    "not_done",
]


class TaskComplete(NamedTuple):
    subtype: Subtype
    is_error: bool
    duration_ms: int
    turn_count: int
    tool_call_count: int
    session_id: str
    task_id: str
    usage: Json
    judge: Json | None = None
    """The judge's own `verdicts`, `latency_ms` and `usage`."""
    exit_code: int = 0
    result: str | None = None
    error: str | None = None
    limit: str | None = None
    permission_denials: list[str] | None = None
    changes: Json | None = None
    """The first changed `paths`, their `total`, and the `refs` that moved."""
    check: Json | None = None
    """How the `--until` check ended, and which of the changes bear on it."""
    cost: Json | None = None
    """As `Ledger` gives it. A task that asked no agent has none."""


Event = (
    SessionMeta
    | TaskStart
    | PromptContext
    | Said
    | Reasoned
    | Called
    | Returned
    | Streamed
    | GateEvent
    | HookRan
    | Connected
    | Published
    | JobState
    | SkillActivated
    | TurnUsage
    | Compacted
    | ImagesDropped
    | Rewound
    | Unsent
    | PlanMode
    | Notice
    | Changed
    | TaskComplete
)
Emit = Callable[[Event], None]

RECORD_TYPES: dict[str, type[Event]] = {
    "session_meta": SessionMeta,
    "task_start": TaskStart,
    "prompt_context": PromptContext,
    "message": Said,
    "reasoning": Reasoned,
    "function_call": Called,
    "function_call_output": Returned,
    "delta": Streamed,
    "tool_started": ToolStarted,
    "tool_progress": ToolProgress,
    "tool_finished": ToolFinished,
    "verdict": Verdict,
    "question": Question,
    "answer": Answered,
    "hook_event": HookRan,
    "connection": Connected,
    "published": Published,
    "job": JobState,
    "skill_activated": SkillActivated,
    "turn_usage": TurnUsage,
    "compaction": Compacted,
    "images_dropped": ImagesDropped,
    "rewind": Rewound,
    "unsent": Unsent,
    "plan_mode": PlanMode,
    "notice": Notice,
    "changes": Changed,
    "task_complete": TaskComplete,
}
_TYPE_NAMES = {event_type: name for name, event_type in RECORD_TYPES.items()}

TRANSIENT = (Streamed, ToolStarted, ToolProgress, ToolFinished)
"""For live display only; transcripts leave them out."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def to_record(event: Event) -> Json:
    fields = event.fields if isinstance(event, HookRan) else event._asdict()
    return {
        "type": _TYPE_NAMES[type(event)],
        "timestamp": now(),
        **{
            name: value
            for name, value in fields.items()
            if value is not None and not isinstance(value, FileEdit)
        },
    }


def from_record(record: Json) -> Event | None:
    """`None` for a record of an unknown type or with a field missing."""
    event_type = RECORD_TYPES.get(record.get("type", ""))
    if event_type is None:
        return None
    if event_type is HookRan:
        return HookRan({name: value for name, value in record.items() if name != "type"})
    try:
        return event_type(**{name: record[name] for name in event_type._fields if name in record})
    except TypeError:
        return None
