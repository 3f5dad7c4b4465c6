"""What slash commands mean in every front end: the built-in ones, and the user's Markdown files."""

import os
import re
from collections.abc import Container, Iterable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from cake.agent.handle import Handle
from cake.errors import CakeError
from cake.text import one_line, plural

# A second slash makes it a path, as in "/etc/hosts is wrong".
_COMMAND = re.compile(r"/([^\s/]+)(?:\s+(.*))?", re.DOTALL)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n([\w-]+:.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_JOB_LINES = 40


class SlashCommand(NamedTuple):
    meaning: str
    argument: str = ""
    while_busy: bool = False

    def check_use(self, name: str, argument: str, *, busy: bool, busy_advice: str = "") -> None:
        if argument and not self.argument:
            raise CakeError(f"/{name} takes no argument")
        if busy and not self.while_busy:
            raise CakeError(f"/{name} has to wait for the running task{busy_advice}")


BUILT_IN = {
    "help": SlashCommand("List commands and keys", while_busy=True),
    "diff": SlashCommand("Show what this session changed", "[PATH…]", while_busy=True),
    "overlay": SlashCommand("List the changed paths", while_busy=True),
    "apply": SlashCommand("Bring staged changes into the project", "[PATH…]"),
    "discard": SlashCommand("Drop staged changes", "[PATH…]"),
    "undo": SlashCommand("Revert the latest prompt, or N writing calls", "[--commands N] [PATH…]"),
    "redo": SlashCommand("Take back the latest undo", "[PATH…]"),
    "rewind": SlashCommand("Go back in the files, the conversation or both"),
    "plan": SlashCommand("Enter or leave read-only plan mode", "[PROMPT]"),
    "accept": SlashCommand("Leave plan mode and carry out the plan"),
    "new": SlashCommand("Start a new session"),
    "sessions": SlashCommand("Move to another session", "[ID]"),
    "fork": SlashCommand("Go on in a copy of this session", "[PROMPT]"),
    "model": SlashCommand("Change the model", "[NAME]"),
    "until": SlashCommand("Set a check for later tasks", "CMD | off", while_busy=True),
    "compact": SlashCommand("Summarise old turns to make room"),
    "jobs": SlashCommand("List jobs, or show or stop one", "[stop] [ID]", while_busy=True),
    "cost": SlashCommand("Show what this session has cost", while_busy=True),
    "rules": SlashCommand("List or revoke remembered approvals"),
    "skills": SlashCommand("List the skills on offer", while_busy=True),
    "mcp": SlashCommand("List MCP and toolbox tools", while_busy=True),
    "thinking": SlashCommand("Show or hide the model's thinking", while_busy=True),
    "theme": SlashCommand("List themes, or choose one", "[NAME]", while_busy=True),
    "quit": SlashCommand("Leave", while_busy=True),
}
NO_PLAN = "there is no plan to accept; /plan PROMPT asks for one"
NOTHING_TO_DISCARD = "nothing is staged; /undo reverts what is already in the project"
NO_MOMENT = "there is no earlier prompt to go back to"
NO_SKILLS = "No skills are on offer."
NO_EXTENSION_TOOLS = "There are no MCP or toolbox tools."
NO_RULES = "No approvals are remembered."
TOO_LITTLE_TO_COMPACT = "There is too little to compact."


def parse(line: str) -> tuple[str, str]:
    """A slash command's name and argument. The name is empty for an ordinary prompt."""
    found = _COMMAND.fullmatch(line)
    return (found[1], found[2] or "") if found else ("", line)


def expand(markdown: str, argument: str) -> str:
    header = _FRONT_MATTER.match(markdown)
    body = markdown[header.end() if header else 0 :].strip()
    if "$ARGUMENTS" in body:
        return body.replace("$ARGUMENTS", argument).strip()
    return f"{body}\n\n{argument}".strip()


def own_meanings(own: Mapping[str, str], built_in: Container[str]) -> dict[str, str]:
    """A file cannot take the name of a built-in command, such as /undo."""
    return {name: _meaning(text) for name, text in own.items() if name not in built_in}


def _meaning(markdown: str) -> str:
    header = _FRONT_MATTER.match(markdown)
    stated = header and re.search(r"^description:(.*)", header[1], re.MULTILINE)
    return stated[1].strip(" \"'") if stated else expand(markdown, "…").partition("\n")[0]


def prompt_for(line: str, own: Mapping[str, str], built_in: Iterable[str]) -> str:
    """What the model gets for a line that is no built-in command."""
    name, argument = parse(line)
    if not name:
        return line
    if name not in own:
        close = get_close_matches(name, [*built_in, *own], 1)
        way_out = f"did you mean /{close[0]}?" if close else "/help lists them"
        raise CakeError(f"there is no command /{one_line(name, 40)}; {way_out}")
    if not (prompt := expand(own[name], argument)):
        raise CakeError(f"{name}.md is empty; write the prompt in it")
    return prompt


def resolved_paths(words: Iterable[str], cwd: str) -> list[str]:
    """Plain paths are as `/overlay` lists them; an `@path` is as it was completed."""
    return [os.path.join(cwd, word[1:]) if word.startswith("@") else word for word in words]


def discard_question(pending: int, paths: Iterable[str]) -> str:
    what = one_line(", ".join(paths), 200) or plural(pending, "staged change")
    return f"Discard {what}? It cannot be undone."


def until_check(command: str) -> tuple[str, str]:
    """The check that `/until` sets, which is empty for none, and a sentence that says so."""
    if not command:
        raise CakeError("/until needs a command, as in `/until make test`, or `off`")
    # As on the command line, it may come in quotes.
    quoted = re.fullmatch(r"'([^']*)'|\"([^\"]*)\"", command)
    check = command[1:-1] if quoted else command
    if command == "off":
        check = ""
    rule = f"go on until `{one_line(check)}` passes" if check else "have no check"
    return check, f"From the next prompt, tasks {rule}."


async def job_lines(handle: Handle, argument: str) -> list[str]:
    """Carries out `/jobs`."""
    if not (found := re.fullmatch(r"(stop)?\s*([0-9]{1,9})?", argument.strip())):
        raise CakeError("use /jobs, /jobs ID or /jobs stop ID")
    number = int(found[2]) if found[2] else None
    if found[1] or number is None:
        lines = await handle.jobs("stop" if found[1] else "list", number)
    else:
        lines = (await handle.jobs("output", number))[-_JOB_LINES:]
    return [one_line(line.expandtabs(4), 500) for line in lines]
