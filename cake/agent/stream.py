"""Carries one session's events to its transcript, its history and its listeners."""

from cake.agent.context.conversation import Conversation
from cake.agent.events import TRANSIENT, Emit, Event, TaskComplete, TaskStart, to_record
from cake.errors import CakeError
from cake.store.sessions import Transcript


class Stream:
    def __init__(self, session_id: str, transcript: Transcript | None) -> None:
        self.session_id = session_id
        self.transcript = transcript
        self.history = Conversation()
        self.listeners: list[Emit] = []
        self.disposable = False
        """A new session in which no task has started leaves no transcript."""
        self._failure: CakeError | None = None

    def emit(self, event: Event) -> None:
        """Never raises for a full disk, so that clean-up can still report; `check` does."""
        if self.transcript and not isinstance(event, TRANSIENT):
            try:
                self.transcript.append(to_record(event))
            except CakeError as error:
                self._failure = error
        if isinstance(event, TaskStart | TaskComplete):
            self.disposable = False
        self.history.follow(event)
        for listener in self.listeners:
            listener(event)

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
