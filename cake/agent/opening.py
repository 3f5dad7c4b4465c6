"""Starts a session's stream: new, resumed, or forked from another."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from cake import __version__
from cake.agent import events
from cake.agent.resources import SessionResources
from cake.agent.stream import Stream
from cake.config.options import Mode, Options
from cake.config.project import Project
from cake.core.changes.tracker import has_pending
from cake.core.secrets.keys import key_values
from cake.errors import SetupError
from cake.store.sessions import FORMAT_VERSION, Record, Transcript, read_records


class Earlier:
    """A stored session that this run carries on from."""

    def __init__(self, session_id: str, project: Project) -> None:
        self.session_id = session_id
        records = list(read_records(session_id))
        self.records: list[Record] = list(filter(None, records))
        self.lost_lines = len(records) - len(self.records)
        meta = self.records[0]
        # A transcript without a workspace names only the folder that it ran in.
        home = Path(str(meta.get("workspace") or meta.get("working_directory")))
        if home != project.root and ("workspace" in meta or not home.is_relative_to(project.root)):
            raise SetupError(f"session {session_id} belongs to {home}; run cake from there")
        prompt = meta.get("system_prompt")
        self.system_prompt = prompt if isinstance(prompt, str) else None
        self.model_name, self._mode = None, None
        for record in self.records:
            match record:
                case {"type": "task_start", "sandbox": {"mode": mode}}:
                    self.model_name, self._mode = record.get("model_name"), mode
        self._pending = has_pending(project, session_id)

    def carry_on(self, options: Options) -> Options:
        """A staged session stays staged unless a flag says otherwise and nothing is pending."""
        if self._pending and options.sandbox_mode not in (None, "overlay"):
            raise SetupError(
                f"session {self.session_id} has staged changes; `cake apply` or `cake discard`"
                " them before changing --sandbox-mode"
            )
        mode: Mode | None = "overlay" if self._pending else self._mode
        if mode in ("overlay", "ephemeral") and options.sandbox_mode is None:
            return replace(options, sandbox_mode=mode)
        return options

    def replay(self, stream: Stream) -> list[events.Event]:
        """Rebuild the history. A record that is JSON but not what it claims counts as lost."""
        past = []
        for record in self.records[1:]:
            if (event := events.from_record(record)) is None:
                continue
            try:
                _checker(record["type"])(event)
                stream.history.follow(event)
                past.append(event)
            except (ValueError, LookupError, TypeError):
                self.lost_lines += 1
        return past


@cache
def _checker(record_type: str) -> Callable[[events.Event], object]:
    from pydantic import TypeAdapter

    return TypeAdapter(events.RECORD_TYPES[record_type]).validate_python


def open_transcript(resources: SessionResources, session_id: str) -> Transcript | None:
    if resources.options.no_session:
        return None
    keys = key_values(*(model.api_key_env for model in resources.settings.models))
    return Transcript(session_id, keys)


def describe_session(
    resources: SessionResources, session_id: str, kind: str, parent_id: str | None
) -> events.SessionMeta:
    return events.SessionMeta(
        FORMAT_VERSION,
        session_id,
        str(resources.project.cwd),
        workspace=str(resources.project.root),
        kind=kind,
        parent_id=parent_id,
        tools=[],
        cake_version=__version__,
    )
