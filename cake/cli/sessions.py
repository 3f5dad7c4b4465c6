"""`cake sessions` and `cake replay`: what is stored, and taking it away."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from shutil import rmtree

import click

from cake.agent.events import Verdict, from_record
from cake.cli.flags import json_flag, listing_group
from cake.cli.records import REPLAYED, print_record
from cake.cli.terminal import say
from cake.config.options import LATEST
from cake.config.project import Project, find_project
from cake.errors import CakeError, SetupError
from cake.presentation.verdicts import verdict_line
from cake.store import sessions as store
from cake.text import one_line, visible

sessions_command = listing_group("sessions", "List, show, search or remove sessions.")


@sessions_command.command("list")
@click.option("--all", "everywhere", is_flag=True, help="Of every project.")
@json_flag()
def list_command(everywhere: bool, as_json: bool) -> None:
    """This project's sessions, newest first, with forks and subagents under their parents."""
    found = list(store.list_sessions(None if everywhere else find_project()))
    if as_json:
        click.echo(json.dumps([info._asdict() for info in found]))
        return
    for depth, info in store.as_tree(found):
        kind = "fork" if depth and info.kind == "task" else info.kind
        kind = "attempt" if store.is_aside(info.session_id) else kind
        place = f"  [{info.workspace}]" if everywhere else ""
        line = f"{'  ' * depth}{info.session_id[:8]}  {store.local_time(info.timestamp)[:16]}"
        name = f"({info.name}) " if info.name else ""
        click.echo(one_line(f"{line}  {kind:<10}  {name}{one_line(info.first_prompt, 60)}{place}"))
    if not found:
        say("No sessions here yet.")


@sessions_command.command("show")
@click.argument("session", default=LATEST)
def show_command(session: str) -> None:
    """A session's conversation and verdicts."""
    click.echo(visible("\n".join(_lines(store.find_session(find_project(), session)))))


def _lines(session_id: str) -> Iterator[str]:
    for record in store.read_records(session_id):
        match record:
            case None:
                yield "[a damaged line]"
            case {"type": "session_meta"}:
                parent = f", from {record['parent_id']}" if record.get("parent_id") else ""
                yield f"session {session_id} in {record.get('working_directory')}{parent}"
            case {"type": "message", "role": role, "content": content}:
                yield f"\n{role}: {content}"
            case {"type": "function_call", "name": name, "arguments": arguments}:
                yield f"\n{name} {one_line(str(arguments), 400)}"
            case {"type": "verdict", "latency_ms": int() | float()}:
                if isinstance(verdict := from_record(record), Verdict):
                    yield f"  judge: {verdict_line(verdict)}"
            case {"type": "function_call_output", "output": output}:
                lines = str(output).splitlines()
                shown = lines if len(lines) <= 9 else [*lines[:4], "...", *lines[-4:]]
                yield from (f"  {one_line(line, 200)}" for line in shown)
            case {"type": "compaction"}:
                yield "\n[earlier turns left the model's context here]"
            case {"type": "task_complete", "error": error}:
                yield f"\n[{error}]"


@sessions_command.command("search")
@click.argument("text")
@json_flag()
def search_command(text: str, as_json: bool) -> int:
    """Find text in every transcript, ignoring case. Exits 1 if there is none."""
    if not text.strip():
        raise SetupError("give some text to search for")
    hits: list[dict[str, str]] = []
    for session_id in store.session_ids():
        lines = []
        with suppress(CakeError, FileNotFoundError):
            for speaker, line in store.search_session(session_id, text):
                hits.append({"session_id": session_id, "speaker": speaker, "line": line[:400]})
                lines.append(one_line(f"{session_id[:8]}  {speaker}: {line}", 160))
        if lines and not as_json:
            click.echo("\n".join(lines))
    if as_json:
        click.echo(json.dumps(hits))
    return 0 if hits else 1


@sessions_command.command("rm")
@click.argument("session", nargs=-1, required=True)
def rm_command(session: Sequence[str]) -> None:
    """Delete sessions with all that is stored for them. Staged changes must be settled first."""
    from cake.core.changes.tracker import forget
    from cake.store.images import image_folder
    from cake.tools.outputs import output_folder

    known = {info.session_id: info for info in store.list_sessions(None)}
    for session_id in [store.find_session(find_project(), name) for name in session]:
        with closing(store.Transcript(session_id)) as locked:
            if info := known.get(session_id):
                forget(Project(Path(info.working_directory), Path(info.workspace)), session_id)
            locked.path.unlink()
        store.aside_mark(session_id).unlink(missing_ok=True)
        rmtree(output_folder(session_id), ignore_errors=True)
        removed = [session_id]
        for parent in removed:
            rmtree(image_folder(parent), ignore_errors=True)
            for child in known.values():
                if child.parent_id == parent and child.kind == "subagent":
                    store.session_path(child.session_id).unlink(missing_ok=True)
                    removed.append(child.session_id)
        click.echo(f"Removed {session_id}")


@click.command("replay")
@click.argument("session", default=LATEST)
@click.option("--output-format", type=click.Choice(["text", "stream-json"]), default="text")
@click.pass_context
def replay_command(context: click.Context, session: str, output_format: str) -> int:
    """Print a stored session as it happened. Nothing runs."""
    if output_format == "text":
        context.invoke(show_command, session=session)
        return 0
    try:
        for record in filter(None, store.read_records(store.find_session(find_project(), session))):
            if record["type"] in REPLAYED:
                print_record(record)
    except (CakeError, PermissionError) as error:
        kind = _REPLAY_ERRORS.get(type(error), "permission")
        if kind == "session_not_found" and session.lower().strip("0123456789abcdef-"):
            kind = "invalid_uuid"
        status = getattr(error, "exit_code", 1)
        print_record(
            {"type": "replay_error", "kind": kind, "error": str(error), "exit_code": status}
        )
        return status
    return 0


_REPLAY_ERRORS: dict[type, str] = {
    store.UnknownSession: "session_not_found",
    store.DamagedSession: "corrupt",
    store.NewerSession: "unsupported_format",
}
