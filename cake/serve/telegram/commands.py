"""The bot's slash commands. Each returns its reply."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial

from cake.agent.events import Decision
from cake.core.changes.results import Revision
from cake.core.changes.review import Review
from cake.errors import CakeError
from cake.presentation import diff as render
from cake.serve.heartbeat import Heartbeat
from cake.serve.schedules import Schedule, Schedules, local_timezone
from cake.serve.telegram.chat import CODE_LENGTH, Chat
from cake.text import split_paths

HELP = """\
Send a task. What it changes waits for you to review it.

/diff [PATH...] shows the changes
/apply [PATH...] brings them into the project
/discard [PATH...] drops them
/undo [PATH...] takes back the last apply
/redo takes back the last undo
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


class ChatCommands:
    def __init__(self, bot_name: str, heartbeat: Heartbeat | None) -> None:
        self._bot_name = bot_name.lower()
        self._heartbeat = heartbeat
        self._table: dict[str, Callable[[Chat, str], Awaitable[str]]] = {
            "start": _help,
            "help": _help,
            "new": _new,
            "stop": _stop,
            "compact": _compact,
            "diff": _diff,
            "apply": partial(_revise, "apply"),
            "discard": partial(_revise, "discard"),
            "undo": partial(_revise, "undo"),
            "redo": partial(_revise, "redo"),
            "allow": partial(_answer, "once"),
            "deny": partial(_answer, "deny"),
            "cron": _cron,
            "heartbeat": self._describe_heartbeat,
            "mcp": partial(_names, "extension_tools", "MCP or toolbox tools"),
            "skills": partial(_names, "skills", "skills"),
        }

    async def handle_message(self, chat: Chat, text: str) -> None:
        if not (found := _COMMAND.fullmatch(text.strip())):
            await chat.start(text)
            return
        name, code, addressee, rest = found.groups("")
        if addressee.lower() not in ("", self._bot_name):
            return
        if (command := self._table.get(name.lower())) is None:
            raise CakeError(f"there is no /{name}; /help lists the commands")
        chat.say(await command(chat, f"{code} {rest}".strip()))

    async def _describe_heartbeat(self, chat: Chat, rest: str) -> str:
        if self._heartbeat is None:
            return "The heartbeat is off. `cake serve --heartbeat` starts it."
        settings, task_file = self._heartbeat.settings, self._heartbeat.task_file
        lines = [f"{key} = {value}" for key, value in settings.model_dump().items() if value]
        for state in ("in-progress", "pending", "failed", "done"):
            lines.append(
                f"{state}: {', '.join(task.id for task in task_file.tasks(state)) or 'none'}"
            )
        return "\n".join(lines)


async def _help(chat: Chat, rest: str) -> str:
    return HELP


async def _new(chat: Chat, rest: str) -> str:
    await chat.leave()
    return "Your next task starts a new session."


async def _stop(chat: Chat, rest: str) -> str:
    pooled = chat.session()
    if not (pooled.busy and pooled.handle):
        return "No task is running."
    await pooled.handle.interrupt()
    return ""


async def _compact(chat: Chat, rest: str) -> str:
    async with chat.pool.using(chat.session()) as handle:
        await handle.compact()
    return "Compacted."


async def _diff(chat: Chat, rest: str) -> str:
    review = Review(chat.pool.project, chat.session().id)

    def describe() -> str:
        with review.report(split_paths(rest)) as report:
            if report is None:
                return "There are no changes."
            summary = report.summary(counts=False)
            lines = (*render.overview(summary), *render.unified(report, summary))
            return "\n".join(line.text for line in lines)

    return await asyncio.to_thread(describe)


async def _revise(action: Revision, chat: Chat, rest: str) -> str:
    return "\n".join(await chat.pool.revise(chat.session(), action, split_paths(rest), slash=True))


async def _answer(decision: Decision, chat: Chat, rest: str) -> str:
    """The code ties an answer to the question that the user saw, not to one that came later."""
    code, _, advice = rest.partition(" ")
    if handle := chat.session().handle:
        for question in handle.permissions.open_questions:
            if question.question_id[:CODE_LENGTH] == code:
                await handle.answer(question.question_id, decision, advice.strip())
                return ""
    raise CakeError("no open question has that code; tap the command under the question")


async def _cron(chat: Chat, rest: str) -> str:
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


async def _names(field: str, what: str, chat: Chat, rest: str) -> str:
    async with chat.pool.using(await chat.session_for_work()) as handle:
        described = getattr(await handle.status(), field)
    lines = [f"{name}: {text[:200]}" for name, text in described.items()]
    return "\n".join(lines) or f"There are no {what}."
