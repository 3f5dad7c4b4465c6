"""`cake exec`: judge one command and run it in the sandbox, without an agent."""

import codecs
import os
import signal
import sys
from typing import Any

import click

from cake.cli.flags import POSITIVE, judge_flags, make_options, no_session_flag, sandbox_flags
from cake.cli.launch import launch
from cake.cli.terminal import confirmer, discard_output, piped_input, report, say
from cake.config.options import Options
from cake.errors import SetupError
from cake.text import visible

TIMED_OUT, CANNOT_JUDGE_OR_CONFINE, BLOCKED = 124, 125, 126


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("words", nargs=-1, required=True, metavar="-- CMD...")
@judge_flags
@sandbox_flags
@click.option("--host", multiple=True, metavar="NAME", help="A host that the command needs.")
@click.option("--reason", help="Why, for the judge.")
@click.option("--timeout", type=POSITIVE, metavar="SECONDS")
@no_session_flag
def exec_command(
    words: tuple[str, ...],
    host: tuple[str, ...],
    reason: str | None,
    timeout: float | None,
    **flags: Any,
) -> int:
    """Judge one command and run it in the sandbox.

    One argument is a shell string; several are an argument vector. The exit status is the
    command's own, 126 if it was blocked, or 125 if cake could not judge or confine it.
    """
    try:
        options, stdin = make_options(flags), piped_input()
        return launch(lambda: _exec(options, words, stdin, host, reason, timeout))
    except BrokenPipeError:
        raise
    except Exception as error:
        report(error)
        return CANNOT_JUDGE_OR_CONFINE


async def _exec(
    options: Options,
    words: tuple[str, ...],
    stdin: bytes,
    hosts: tuple[str, ...],
    reason: str | None,
    timeout: float | None,
) -> int:
    from cake.agent.command import DirectCommand
    from cake.agent.events import Connected, Event, Verdict
    from cake.agent.resources import Operator
    from cake.agent.start import open_session
    from cake.cli.progress import announce_gaps, show_consequences
    from cake.core.sandbox.network.addresses import is_local
    from cake.core.sandbox.network.rules import RefusalNote
    from cake.presentation.verdicts import verdict_line
    from cake.presentation.wall_notes import to_the_user

    already_shown: set[str] = set()
    """The hosts whose refusal was shown as it happened."""

    def show(event: Event) -> None:
        if isinstance(event, Connected) and not event.allowed:
            already_shown.add(event.host)
        if isinstance(event, Verdict) and (event.verdict == "warn" or event.overridden):
            say(f"cake: {verdict_line(event)}", "yellow")
        show_consequences(event)

    async with open_session(options, Operator(say, confirmer()), kind="exec") as session:
        walls = session.resources.walls
        if hosts and walls["network"] == "none":
            raise SetupError("--host cannot take effect, since the sandbox's network is none")
        if hosts and walls["network"] == "judged" and not walls["judge"]:
            raise SetupError("--host needs the judge; without it, use [sandbox] allow_hosts")
        announce_gaps(walls)
        session.subscribe(show)
        command = DirectCommand(
            session,
            words[0] if len(words) == 1 else words,
            stdin=stdin,
            timeout=timeout,
            on_output=_Relay(),
        )
        output = await command.submit(hosts=hosts, reason=reason, last=True)
    if command.finished is None:
        say(f"cake: {output.cause}", "red")
        return BLOCKED if output.refusal == "blocked" else CANNOT_JUDGE_OR_CONFINE
    for note in command.finished.notes:
        if not (isinstance(note, RefusalNote) and note.host in already_shown):
            say(f"cake: {to_the_user(note)}", "yellow")
    if refused := [host for host in command.finished.refused_hosts if not is_local(host)]:
        flags = " ".join(f"--host {host}" for host in refused)
        say(f"cake: to ask the judge for access, add {flags}")
    if command.finished.timed_out:
        say(f"cake: ended the command after {timeout:g} s", "red")
        return TIMED_OUT
    return command.finished.exit_code


class _Relay:
    """A pipe or a file gets the exact bytes. A terminal gets them as text that cannot drive it."""

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {fd: decoder("replace") for fd in (1, 2) if os.isatty(fd)}

    def __call__(self, stream: int, data: bytes) -> None:
        if stream in self._decoders:
            data = visible(self._decoders[stream].decode(data).replace("\r\n", "\n")).encode()
        target = (sys.stdout if stream == 1 else sys.stderr).buffer
        try:
            target.write(data)
            target.flush()
        except BrokenPipeError:
            # Nobody is reading, as after `| head`, so end the command the way Ctrl-C would.
            discard_output(stream)
            signal.raise_signal(signal.SIGINT)
