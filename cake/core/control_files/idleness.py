"""Proves that no process of the sandbox ran between two moments.

A count of bytes written can be dodged, by a rename or a memory map. A turn on a processor cannot.
"""

import os
import re

_STATE = re.compile(rb"^State:\s+(\w)", re.MULTILINE)
_SWITCHES = re.compile(rb"^(?:non)?voluntary_ctxt_switches:\s+(\d+)", re.MULTILINE)
_AT_REST = (b"S", b"T", b"Z")
_FAULTS_OF_CHILDREN = slice(8, 9)  # `cminflt`, among the fields after the name.

Turns = dict[str, list[bytes]]


def turns_taken(supervisor: int) -> Turns | None:
    """How often each thread below the worker has run. None if one runs now, or cannot be seen.

    Where two results are equal, no command ran in between. A thread's children are listed after
    its count is read, so one that starts later shows in that count. The worker wakes for timers of
    its own and writes only for a file tool, so only the work of its ended children is counted.
    """
    try:
        [worker] = _children(str(supervisor), str(supervisor))
        pending = _children(worker, worker)
        turns = {worker: _read(f"{worker}/stat").rpartition(b")")[2].split()[_FAULTS_OF_CHILDREN]}
        for process in pending:
            for thread in os.listdir(f"/proc/{process}/task"):
                status = _read(f"{process}/task/{thread}/status")
                state, turns[thread] = _STATE.search(status), _SWITCHES.findall(status)
                if not state or state[1] not in _AT_REST or not turns[thread]:
                    return None
                pending += _children(process, thread)
    except (OSError, ValueError):
        return None
    return turns


def _children(process: str, thread: str) -> list[str]:
    return _read(f"{process}/task/{thread}/children").decode().split()


def _read(name: str) -> bytes:
    with open(f"/proc/{name}", "rb") as file:
        return file.read()
