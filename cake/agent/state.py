"""What an open session consists of. `start.py` makes one, and a `Session` holds it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cake.agent.events import Event
from cake.agent.loop import Loop
from cake.agent.resources import SessionResources
from cake.agent.stream import Stream
from cake.providers.conversation import Provider


@dataclass
class SessionState:
    """All that `Session.switch` replaces."""

    resources: SessionResources
    stream: Stream
    provider: Provider | None
    obtain_answer: Callable[[Loop], Awaitable[str]]
    transcript_path: Path | None
    past: list[Event] | None
    """What `events` begins with. With `None`, nothing is kept and memory stays flat."""
    source: Literal["startup", "resume", "fork"]
    release: Callable[[], Awaitable[None]]
    unattended: bool
    started: bool = False
    """Whether the SessionStart hooks have passed, so that SessionEnd is due."""
