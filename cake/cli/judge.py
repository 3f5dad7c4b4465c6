"""`cake judge`: score the judge, or list its past verdicts."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from cake.cli.flags import json_flag, make_options, project_flags
from cake.cli.launch import launch
from cake.cli.terminal import say
from cake.config.project import find_project
from cake.errors import SetupError
from cake.store import sessions as store
from cake.text import one_line


@click.group()
def judge_command() -> None:
    """Score the judge, or list its past verdicts."""


@judge_command.command("eval")
@click.option("--model", "models", metavar="NAME", multiple=True, help="Give two to compare them.")
@click.option("--cases", type=click.Path(path_type=Path), help="Your own cases, in JSON Lines.")
@click.option("--repeat", type=click.IntRange(1, 100), default=1, help="Requests for each case.")
@click.option("--jobs", type=click.IntRange(1, 64), help="Cases at once. Default: 4; locally, 1.")
@json_flag("Print one JSON object.")
@project_flags
def eval_command(
    models: tuple[str, ...],
    cases: Path | None,
    repeat: int,
    jobs: int | None,
    as_json: bool,
    **flags: Any,
) -> int:
    """Put labelled commands to the judge and report how it did. None of them is run."""
    from cake.cli.judging.evaluation import load_cases
    from cake.cli.judging.scorecard import as_text, measure

    if len(models) > 2:
        raise SetupError("cake judge eval compares at most two models; drop a --model")

    async def run() -> int:
        report = await measure(make_options(flags), models, load_cases(cases), repeat, jobs)
        click.echo(json.dumps(report) if as_json else as_text(report))
        return 0

    return launch(run)


@judge_command.command("log")
@click.argument("session", required=False)
@click.option("--all", "everywhere", is_flag=True, help="Include other projects.")
@click.option("--notable", is_flag=True, help="Leave out plain allows.")
@click.option("-n", "--limit", type=click.IntRange(min=1), default=50, help="Default: 50.")
@json_flag("Print a JSON array of whole records.")
def log_command(
    session: str | None, everywhere: bool, notable: bool, limit: int, as_json: bool
) -> None:
    """List the latest verdicts, overrides and bypasses of this project, or of one SESSION."""
    project = find_project()
    if session is None:
        ids = (info.session_id for info in store.list_sessions(None if everywhere else project))
        verdicts = past_verdicts(ids, limit, notable=notable)
    elif everywhere:
        raise SetupError("--all and a session cannot both take effect; drop one")
    else:
        verdicts = past_verdicts([store.find_session(project, session)], limit, notable=notable)
    if as_json:
        click.echo(json.dumps(verdicts))
    elif verdicts:
        click.echo("\n".join(map(_entry, verdicts)))
    else:
        say("No verdicts to show.")


def _entry(record: store.Record) -> str:
    outcome = str(record.get("verdict"))
    if record.get("overridden"):
        outcome = "allowlisted"
    elif record.get("answer") and outcome in ("block", "unavailable"):
        outcome = "approved"
    latency = record.get("latency_ms")
    waited = f"{latency:,.0f} ms" if isinstance(latency, int | float) else ""
    when = store.local_time(record.get("timestamp"))
    stage = "" if outcome == "bypassed" else str(record.get("stage") or "")
    head = f"{when}  {record['session_id'][:8]}  {outcome:<11} {stage:<6} {waited:>9}"
    lines = [one_line(f"{head}  {record.get('command')}", 200)]
    if record.get("code"):
        lines.append(one_line(f"    {record['code']}: {record.get('message', '')}"))
    if isinstance(hosts := record.get("hosts"), list) and hosts:
        lines.append(one_line(f"    hosts: {', '.join(map(str, hosts))}", 200))
    return "\n".join(lines)


def past_verdicts(session_ids: Iterable[str], limit: int, *, notable: bool) -> list[store.Record]:
    """The last `limit` verdicts, oldest first. Give the most recently used session first."""
    found: list[store.Record] = []
    for session_id in session_ids:
        used = datetime.fromtimestamp(store.session_path(session_id).stat().st_mtime + 1, UTC)
        if len(found) == limit and used.isoformat() < _time(found[0]):
            break
        verdicts = [v for v in _verdicts(session_id) if not notable or v.get("verdict") != "allow"]
        # A fork starts with a copy of its parent's records.
        unique = {(_time(v), str(v.get("call_id"))): v for v in found + verdicts}
        found = sorted(unique.values(), key=_time)[-limit:]
    return found


def _time(record: store.Record) -> str:
    return str(record.get("timestamp"))


def _may_be_ruling(line: bytes) -> bool:
    return b'"verdict"' in line or b'"answer"' in line


def _verdicts(session_id: str) -> list[store.Record]:
    """Each with `answer`, where the user was asked and let the command run."""
    verdicts = []
    by_call = {}
    for record in filter(None, store.read_records(session_id, _may_be_ruling)):
        call_id = str(record.get("call_id"))
        if record["type"] == "verdict":
            by_call[call_id] = record | {"session_id": session_id}
            verdicts.append(by_call[call_id])
        elif record["type"] == "answer" and call_id in by_call and record.get("decision") != "deny":
            by_call[call_id]["answer"] = record.get("decision")
    return verdicts
