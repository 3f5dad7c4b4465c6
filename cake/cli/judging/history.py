"""Past verdicts, read back from session transcripts."""

from collections.abc import Iterable
from datetime import UTC, datetime

from cake.store.sessions import Record, read_records, session_path


def past_verdicts(session_ids: Iterable[str], limit: int, *, notable: bool) -> list[Record]:
    """The last `limit` verdicts, oldest first. Give the most recently used session first."""
    found: list[Record] = []
    for session_id in session_ids:
        used = datetime.fromtimestamp(session_path(session_id).stat().st_mtime + 1, UTC)
        if len(found) == limit and used.isoformat() < _time(found[0]):
            break
        verdicts = [v for v in _verdicts(session_id) if not notable or v.get("verdict") != "allow"]
        # A fork starts with a copy of its parent's records.
        unique = {(_time(v), str(v.get("call_id"))): v for v in found + verdicts}
        found = sorted(unique.values(), key=_time)[-limit:]
    return found


def _time(record: Record) -> str:
    return str(record.get("timestamp"))


def _may_be_ruling(line: bytes) -> bool:
    return b'"verdict"' in line or b'"answer"' in line


def _verdicts(session_id: str) -> list[Record]:
    """Each with `answer`, where the user was asked and let the command run."""
    verdicts = []
    by_call = {}
    for record in filter(None, read_records(session_id, _may_be_ruling)):
        call_id = str(record.get("call_id"))
        if record["type"] == "verdict":
            by_call[call_id] = record | {"session_id": session_id}
            verdicts.append(by_call[call_id])
        elif record["type"] == "answer" and call_id in by_call and record.get("decision") != "deny":
            by_call[call_id]["answer"] = record.get("decision")
    return verdicts
