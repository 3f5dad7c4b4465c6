"""Proves that no process of the sandbox ran between two moments.

A count of bytes written can be dodged, by a rename or a memory map. A turn on a processor cannot.
"""

import os
import re

_STATE = re.compile(rb"^State:\s+(\w)", re.MULTILINE)
_SWITCHES = re.compile(rb"^(?:non)?voluntary_ctxt_switches:\s+(\d+)", re.MULTILINE)
_AT_REST = (b"S", b"T", b"Z")

Turns = dict[str, list[bytes]]


def turns_taken(top: int) -> Turns | None:
    """How often each thread at or below `top` has run. None if one runs now, or cannot be seen.

    Where two results are equal, nothing ran in between. A thread's children are listed after its
    count is read, so one that starts later shows in that count.
    """
    turns: Turns = {}
    pending = [str(top)]
    try:
        for process in pending:
            for thread in os.listdir(f"/proc/{process}/task"):
                with open(f"/proc/{process}/task/{thread}/status", "rb") as file:
                    status = file.read()
                state, turns[thread] = _STATE.search(status), _SWITCHES.findall(status)
                if not state or state[1] not in _AT_REST or not turns[thread]:
                    return None
                with open(f"/proc/{process}/task/{thread}/children") as children:
                    pending += children.read().split()
    except OSError:
        return None
    return turns
