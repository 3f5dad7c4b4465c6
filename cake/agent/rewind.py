"""The earlier moments that a session can go back to, in its files, its conversation or both."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cake.agent.context.conversation import Conversation, Mark
from cake.agent.events import Event, Rewound, Said
from cake.core.changes.results import Revised, RewindPoint
from cake.core.changes.staged.calls import StagedCall
from cake.presentation.changes import outcome_lines
from cake.text import one_line, some


class Moment(NamedTuple):
    """Just before a prompt or a writing call. Plain JSON throughout."""

    id: str
    is_prompt: bool
    text: str
    """The whole prompt, or the call's label."""
    calls: int
    """How many writing calls going back to it would take back."""


RewindableCall = RewindPoint | StagedCall


class Target(NamedTuple):
    moment: Moment
    time: int
    mark: Mark | None
    """Where the conversation is cut. None if nothing in it came later."""
    later: Sequence[RewindableCall]

    @property
    def label(self) -> str:
        return one_line(self.moment.text, 60)


def targets(history: Conversation, writing: Iterable[RewindableCall]) -> list[Target]:
    """Oldest first."""
    calls, found = sorted(writing, key=lambda call: call.time), []
    prompts = [mark for mark in history.marks if not mark.call_id]
    for mark, following in zip(prompts, [*prompts[1:], None], strict=False):
        # A task that was stopped at its start has no prompt.
        if mark.tasks < (following.tasks if following else len(history.tasks)):
            later = [call for call in calls if call.time >= mark.time]
            moment = Moment(mark.task_id, True, history.tasks[mark.tasks], len(later))
            found.append(Target(moment, mark.time, mark, later))
    for index, call in enumerate(calls):
        if call.call_id:
            moment = Moment(str(call.time), False, call.label, len(calls) - index)
            found.append(Target(moment, call.time, _mark_of(call, history.marks), calls[index:]))
    return sorted(found, key=lambda target: target.time)


def _mark_of(call: RewindableCall, marks: Sequence[Mark]) -> Mark | None:
    """A subagent's call is not in the conversation, but the call that started it ends next."""
    # Stored times are cut to the millisecond.
    later = [mark for mark in marks if mark.time >= call.time - 1_000_000]
    own = (mark for mark in later if mark.call_id == call.call_id)
    return next(own, None) or next((mark for mark in later if mark.time >= call.time), None)


def events_for(target: Target, files: Revised | None, *, conversation: bool) -> Iterator[Event]:
    """The model is told only if the files and the conversation now disagree."""
    if conversation and target.mark:
        yield Rewound(target.mark.task_id, target.mark.call_id, target.label)
    if files and not (conversation and files.is_complete):
        report = (line for part in (files, *files.earlier) for line in outcome_lines(part))
        head = f'The user rewound the files to before "{target.label}":'
        yield Said("developer", "\n".join([head, *report]))
    elif conversation and not files:
        # Without a list, changes may still have been applied, or made before a fork.
        labels = some(call.label for call in target.later)
        yield Said(
            "developer",
            "The user removed later turns from this conversation, but the files still hold what"
            + (f" these calls changed: {labels}" if labels else " they changed, if anything."),
        )
