"""Plan mode: the sandbox is read-only until the user says otherwise. No tool can end it."""

from cake.agent.events import Emit, PlanMode, Said
from cake.agent.sandbox import TrackedSandbox
from cake.errors import CakeError

INSTRUCTIONS = """\
# Plan mode
The user wants a plan before anything changes. The project is read-only until they accept it, \
and only they can end that, so do not try to write, or ask for another sandbox. Investigate, then \
answer with the plan: what you will change and where, how you will check it, and what they must \
decide."""

ACCEPTED = "I accept the plan. Carry it out."


def announce(planning: bool, emit: Emit) -> None:
    emit(PlanMode(planning))
    if not planning:
        emit(Said("developer", "The user has ended plan mode; its instructions no longer apply."))


async def rebuild(sandbox: TrackedSandbox, planning: bool) -> None:
    """The kernel's rules cannot be loosened, so either way the sandbox is built anew."""
    if planning and await sandbox.pending_changes():
        raise CakeError(
            "a read-only sandbox cannot show this session's staged changes; apply or discard them"
            " first, or plan in a new session"
        )
    await sandbox.lower()
    sandbox.planning = planning
    try:
        await sandbox.open()
    except CakeError:
        sandbox.planning = not planning
        await sandbox.open()
        raise
