"""Events in words, for every front end."""

from cake.agent.events import Changed
from cake.core.changes.results import Summary
from cake.presentation.changes import summary_lines


def changed_lines(event: Changed, *, slash: bool = False) -> list[str]:
    return summary_lines(Summary(**event.summary), slash=slash) if event.summary else event.lines
