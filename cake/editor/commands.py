"""Carries out the slash commands in an editor, which has no pickers: choices are arguments."""

import re
from collections.abc import Mapping
from functools import partial

from acp import schema

from cake.agent import slash
from cake.agent.plan import ACCEPTED
from cake.agent.session import Session
from cake.editor.diffs import changed_files
from cake.editor.feed import EditorFeed
from cake.errors import CakeError
from cake.presentation.changes import undo_arguments
from cake.presentation.cost import cost_lines
from cake.presentation.diff import overview, stat
from cake.text import columns, one_line, plural, split_paths

_EDITORS_OWN = ("new", "sessions", "fork", "thinking", "theme", "quit")
COMMANDS = {name: each for name, each in slash.BUILT_IN.items() if name not in _EDITORS_OWN} | {
    "help": slash.BUILT_IN["help"]._replace(meaning="List commands"),
    "rewind": slash.BUILT_IN["rewind"]._replace(argument="[N [files | conversation]]"),
    "rules": slash.BUILT_IN["rules"]._replace(argument="[revoke N]"),
}
_MAX_LINES = 200


class EditorCommands:
    def __init__(self, feed: EditorFeed) -> None:
        self.until: str | None = None
        """What `/until` has put in place of the session's check."""
        self._feed = feed

    def offered(self, own: Mapping[str, str]) -> list[schema.AvailableCommand]:
        meanings = slash.own_meanings(own, COMMANDS)
        theirs = {name: slash.SlashCommand(text, "[ARGUMENTS]") for name, text in meanings.items()}
        return [
            schema.AvailableCommand.model_validate(
                {"name": one_line(name), "description": one_line(each.meaning, 300)}
                | ({"input": {"hint": each.argument}} if each.argument else {})
            )
            for name, each in (COMMANDS | theirs).items()
        ]

    async def run(self, session: Session, line: str, *, busy: bool) -> str:
        """Returns the prompt that follows from it, if any."""
        name, argument = slash.parse(line)
        try:
            COMMANDS[name].check_use(name, argument, busy=busy)
            planning = session.resources.sandbox.planning
            if name == "plan":
                await session.set_plan_mode(bool(argument) or not planning)
                return argument
            if name == "accept":
                if not planning:
                    raise CakeError(slash.NO_PLAN)
                await session.set_plan_mode(False)
                return ACCEPTED
            lines = await self._report(session, name, argument)
        except CakeError as error:
            lines = [f"/{name}: {error}"]
        if lines[_MAX_LINES:]:
            lines[_MAX_LINES:-1] = [f"and {plural(len(lines) - _MAX_LINES - 1, 'more line')}"]
        self._feed.thread.say("\n".join(lines))
        return ""

    async def _report(self, session: Session, name: str, argument: str) -> list[str]:
        status = await session.status()
        match name:
            case "help":
                offered = self.offered(status.commands)
                return _table({f"/{each.name}": each.description for each in offered})
            case "diff" | "overlay":
                return await self._changes(session, _paths(split_paths(argument), session), name)
            case "apply" | "discard" | "undo" | "redo":
                words, commands = undo_arguments(split_paths(argument))
                if name == "discard" and not await self._may_discard(status.pending_changes, words):
                    return ["Nothing was discarded."]
                self._feed.shown.clear()
                paths = _paths(words, session)
                return await session.revise(name, paths, slash=True, commands=commands)
            case "rewind":
                self._feed.shown.clear()
                return await _rewind(session, argument)
            case "model" if argument:
                await session.use_model(argument)
                return [f"The model is {argument}."]
            case "model":
                return [f"{'*' if each == status.model else ' '} {each}" for each in status.models]
            case "until":
                self.until, sentence = slash.until_check(argument)
                return [sentence]
            case "compact":
                await session.compact()
                is_same = (await session.status()).context_tokens == status.context_tokens
                return [slash.TOO_LITTLE_TO_COMPACT if is_same else "Compacted."]
            case "jobs":
                return await slash.job_lines(session, argument)
            case "cost":
                return cost_lines(status.cost or {})
            case "rules" if argument:
                if not (found := re.fullmatch(r"revoke\s+([0-9]{1,9})", argument)):
                    raise CakeError("use /rules or /rules revoke N")
                await session.revoke(index := int(found[1]) - 1)
                return [f"Revoked: {one_line(status.rules[index], 300)}"]
            case "rules":
                numbered = {str(number): rule for number, rule in enumerate(status.rules, 1)}
                return _table(numbered) or [slash.NO_RULES]
            case "skills":
                return _table(status.skills) or [slash.NO_SKILLS]
        return _table(status.extension_tools) or [slash.NO_EXTENSION_TOOLS]

    async def _changes(self, session: Session, paths: list[str], name: str) -> list[str]:
        summary = await session.inspect(lambda review: review.summary(paths))
        if not summary["session"]:
            return ["No changes."]
        if name == "diff":
            reading = partial(changed_files, session.resources.project, paths=paths)
            self._feed.show_changes(await session.inspect(reading))
        return [line.text for line in (*overview(summary), *stat(summary))]

    async def _may_discard(self, pending: int, paths: list[str]) -> bool:
        if not pending:
            raise CakeError(slash.NOTHING_TO_DISCARD)
        return await self._feed.thread.confirm("Discard", slash.discard_question(pending, paths))


def _table(meanings: Mapping[str, str]) -> list[str]:
    rows = [(one_line(k, 64), one_line(" ".join(v.split()), 300)) for k, v in meanings.items()]
    return columns(rows, 2)


def _paths(words: list[str], session: Session) -> list[str]:
    return slash.resolved_paths(words, str(session.resources.project.cwd))


async def _rewind(session: Session, argument: str) -> list[str]:
    if not (moments := await session.moments()):
        raise CakeError(slash.NO_MOMENT)
    if not argument:
        rows = {str(n): f"{'>' if m.is_prompt else ''} {m.text}" for n, m in enumerate(moments, 1)}
        return [*_table(rows)[1 - _MAX_LINES :], "/rewind N goes back to just before one."]
    found = re.fullmatch(r"([0-9]{1,9})(?:\s+(files|conversation))?", argument)
    if not found or not 0 < int(found[1]) <= len(moments):
        raise CakeError("give a number that /rewind lists, then `files` or `conversation` for one")
    moment, only = moments[int(found[1]) - 1], found[2]
    lines = await session.rewind(
        moment.id, files=only != "conversation", conversation=only != "files"
    )
    return lines or ["No file was changed."]
