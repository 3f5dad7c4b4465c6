"""The bot's slash commands. Each returns its reply."""

import asyncio
import re
from typing import NamedTuple

from cake.agent.events import Decision
from cake.config.project import Project
from cake.core.changes.review import Review
from cake.core.changes.store.content import Store
from cake.core.changes.store.history import ChangeHistory
from cake.core.masking.secrets import diff_maskers
from cake.errors import CakeError
from cake.presentation import diff as render
from cake.presentation.changes import undo_arguments
from cake.serve.heartbeat import Heartbeat
from cake.serve.schedules import Schedule, Schedules, local_timezone
from cake.serve.telegram.chat import CODE_LENGTH, Chat
from cake.text import split_paths

HELP = """\
Send a task. What it changes waits for you to review it.

/diff [PATH...] shows the changes
/apply [PATH...] brings them into the project
/discard [PATH...] drops them
/undo [--commands N] [PATH...] takes back the last apply, or N commands
/redo [PATH...] takes back the last undo
/stop interrupts the task
/new starts a new session
/compact summarises this one
/cron lists the schedules
/cron add NAME MINUTE HOUR DAY MONTH WEEKDAY TASK
/cron remove NAME
/heartbeat shows its settings and tasks
/mcp lists MCP and toolbox tools
/skills lists skills"""

# In a group, Telegram adds the bot's name. A path such as /etc/hosts is no command.
_COMMAND = re.compile(r"/([A-Za-z]+)(?:_(\w+))?(?:@(\w+))?(?:\s+(.*))?", re.DOTALL)


class ChatCommands(NamedTuple):
    bot_name: str
    heartbeat: Heartbeat | None

    async def handle_message(self, chat: Chat, text: str) -> None:
        if not (found := _COMMAND.fullmatch(text.strip())):
            await chat.start(text)
            return
        name, code, addressee, rest = found.groups("")
        if addressee.lower() in ("", self.bot_name.lower()):
            chat.say(await self._reply(chat, name, f"{code} {rest}".strip()))

    async def _reply(self, chat: Chat, name: str, rest: str) -> str:
        match name.lower():
            case "start" | "help":
                return HELP
            case "new":
                await chat.leave()
                return "Your next task starts a new session."
            case "stop":
                if not ((handle := chat.session().handle) and handle.busy):
                    return "No task is running."
                await handle.interrupt()
                return ""
            case "compact":
                async with chat.pool.using(chat.session()) as handle:
                    await handle.compact()
                return "Compacted."
            case "diff":
                review = Review(chat.pool.project, chat.session().id)
                return await asyncio.to_thread(_diff, chat.pool.project, review, split_paths(rest))
            case "apply" | "discard" | "undo" | "redo" as action:
                paths, commands = undo_arguments(split_paths(rest))
                lines = await chat.pool.revise(
                    chat.session(), action, paths, slash=True, commands=commands
                )
                return "\n".join(lines)
            case "allow":
                return await _answer("once", chat, rest)
            case "deny":
                return await _answer("deny", chat, rest)
            case "cron":
                return _cron(chat, rest)
            case "heartbeat":
                return _describe_heartbeat(self.heartbeat)
            case "mcp":
                return await _names("extension_tools", "MCP or toolbox tools", chat)
            case "skills":
                return await _names("skills", "skills", chat)
        raise CakeError(f"there is no /{name}; /help lists the commands")


def _describe_heartbeat(heartbeat: Heartbeat | None) -> str:
    if heartbeat is None:
        return "The heartbeat is off. `cake serve --heartbeat` starts it."
    lines = [f"{key} = {value}" for key, value in heartbeat.settings.model_dump().items() if value]
    for state in ("in-progress", "pending", "failed", "done"):
        ids = ", ".join(task.id for task in heartbeat.task_file.tasks(state))
        lines.append(f"{state}: {ids or 'none'}")
    return "\n".join(lines)


def _diff(project: Project, review: Review, paths: list[str]) -> str:
    with review.report(paths) as report:
        if report is None:
            return "There are no changes."
        summary = report.summary(counts=False)
        with Store(ChangeHistory.of(project).folder) as store:
            maskers = diff_maskers(report.files, store)
        lines = [line.text for line in render.overview(summary)]
        for change, described in zip(report.files, summary["files"], strict=True):
            if not described["renamed_to"]:
                text = "\n".join(line.text for line in render.one_file(report, change, described))
                masker = maskers.get(change.path)
                lines.append(masker.mask_text(text) if masker else text)
        return "\n".join(lines)


async def _answer(decision: Decision, chat: Chat, rest: str) -> str:
    """The code ties an answer to the question that the user saw, not to one that came later."""
    code, _, advice = rest.partition(" ")
    if handle := chat.session().handle:
        for question in handle.permissions.open_questions:
            if question.question_id[:CODE_LENGTH] == code:
                await handle.answer(question.question_id, decision, advice.strip())
                return ""
    raise CakeError("no open question has that code; tap the command under the question")


def _cron(chat: Chat, rest: str) -> str:
    schedules = Schedules(chat.pool.project)
    nicknamed = re.match(r"\S+\s+\S+\s+@", rest)
    match rest.split(maxsplit=3 if nicknamed else 7):
        case [] | ["list"]:
            return "\n".join(each.describe() for each in schedules.all()) or "No schedules."
        case ["remove", name]:
            schedules.remove(name)
            return f"Removed {name}."
        case ["add", name, *fields, task] if len(fields) == (1 if nicknamed else 5):
            cron = " ".join(fields)
            schedule = Schedule(name=name, cron=cron, timezone=local_timezone(), prompt=task)
            # A chat whose writes are dropped must not keep any by way of a schedule.
            schedule.mode = "ephemeral" if chat.limits.mode == "ephemeral" else None
            schedule.model = chat.limits.model
            schedules.add(schedule)
            return schedule.describe()
    raise CakeError("write /cron add NAME MINUTE HOUR DAY MONTH WEEKDAY TASK, or /cron remove NAME")


async def _names(field: str, what: str, chat: Chat) -> str:
    async with chat.pool.using(await chat.session_for_work()) as handle:
        described = getattr(await handle.status(), field)
    lines = [f"{name}: {text[:200]}" for name, text in described.items()]
    return "\n".join(lines) or f"There are no {what}."
