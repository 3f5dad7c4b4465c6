"""Carries a session's events to its transcript, history and listeners, and reads them back."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter

from cake.agent import events
from cake.agent.context.conversation import Conversation
from cake.config.options import Mode, Options
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.changes.tracker import has_pending
from cake.core.secrets.keys import key_values
from cake.errors import CakeError, SetupError
from cake.store.images import Image, ImageStore
from cake.store.sessions import Record, Transcript, read_records


class Stream:
    def __init__(self, session_id: str, transcript: Transcript | None) -> None:
        self.session_id = session_id
        self.transcript = transcript
        self.images = ImageStore(session_id)
        self.history = Conversation(self.images.find)
        self.listeners: list[events.Emit] = []
        self.disposable = False
        """A new session in which no task has started leaves no transcript."""
        self._failure: CakeError | None = None

    def emit(self, event: events.Event) -> None:
        """Never raises for a full disk, so that clean-up can still report; `check` does."""
        if self.transcript and not isinstance(event, events.TRANSIENT):
            try:
                self.transcript.append(events.to_record(event))
            except CakeError as error:
                self._failure = error
        if isinstance(event, events.TaskStart | events.TaskComplete):
            self.disposable = False
        self.history.follow(event)
        for listener in self.listeners:
            listener(event)

    def keep(self, images: Sequence[Image]) -> list[events.Json] | None:
        """Stores images for an event to name. Like `emit`, it leaves a failure to `check`."""
        try:
            return self.images.keep(images, on_disk=self.transcript is not None) or None
        except CakeError as error:
            self._failure = error
            return self.images.keep(images, on_disk=False)

    def set_context(self, task_id: str, context: str) -> None:
        # Appended, and only when it differs: rewriting the start would void caches and signatures.
        if context != self.history.context:
            self.emit(events.PromptContext(self.session_id, task_id, context))

    def check(self) -> None:
        """Stop the task if something went unrecorded."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        if self.transcript:
            if self.disposable:
                self.transcript.path.unlink(missing_ok=True)
            self.transcript.close()
            self.transcript = None


class EarlierSession:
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
        self._model_name, self._mode = None, None
        self.planning = False
        for record in self.records:
            match record:
                case {"type": "plan_mode", "on": bool(on)}:
                    self.planning = on
                case {"type": "task_start", "sandbox": {"mode": mode}}:
                    self._model_name, self._mode = record.get("model_name"), mode
        self._pending = has_pending(project, session_id)

    def carry_on(self, options: Options) -> Options:
        """A staged session stays staged unless a flag says otherwise and nothing is pending."""
        if self._pending and options.sandbox_mode not in (None, "overlay"):
            raise SetupError(
                f"session {self.session_id} has staged changes; `cake apply` or `cake discard`"
                " them before changing --sandbox-mode"
            )
        if options.plan is None:
            options = replace(options, plan=self.planning)
        mode: Mode | None = "overlay" if self._pending else self._mode
        if mode in ("overlay", "ephemeral") and options.sandbox_mode is None:
            return replace(options, sandbox_mode=mode)
        return options

    def keep_model(self, settings: Settings, options: Options) -> Settings:
        """A session keeps its model unless a flag picks another or it has left the settings."""
        names = [model.name for model in settings.models]
        if options.model or options.profile or self._model_name not in names:
            return settings
        return settings.with_default_model(self._model_name)

    def replay(self, stream: Stream) -> list[events.Event]:
        """Rebuild the history. A record that is JSON but not what it claims counts as lost."""
        stream.images.inherit(self.session_id, on_disk=stream.transcript is not None)
        past = []
        for record in self.records[1:]:
            if (event := events.from_record(record)) is None:
                continue
            try:
                _checker(record["type"])(event)
                stream.history.follow(event, _time_of(record))
                past.append(event)
            except (ValueError, LookupError, TypeError):
                self.lost_lines += 1
        return past


def _time_of(record: Record) -> int | None:
    with suppress(ValueError):
        return int(datetime.fromisoformat(str(record.get("timestamp"))).timestamp() * 1e9)
    return None


@cache
def _checker(record_type: str) -> Callable[[events.Event], object]:
    return TypeAdapter(events.RECORD_TYPES[record_type]).validate_python


def open_transcript(session_id: str, settings: Settings, options: Options) -> Transcript | None:
    if options.no_session:
        return None
    return Transcript(session_id, key_values(*settings.key_variables))
