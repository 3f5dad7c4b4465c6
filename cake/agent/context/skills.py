"""Skills: folders with a SKILL.md, listed to the model by name and read on demand."""

import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from cake.agent import events
from cake.config.options import Options
from cake.config.project import Project
from cake.config.settings import Settings
from cake.core.gate.gate import parse_arguments
from cake.core.sandbox.interface import Sandbox
from cake.errors import SetupError
from cake.text import MAX_TYPED_FILE_BYTES, decode_typed

_MAX_DESCRIPTION = 1024
MAX_SKILLS_PER_ROOT = 500
_MAX_FRONT_MATTER = 8000


class Skill(NamedTuple):
    name: str
    description: str
    path: Path


def _roots(project: Project, settings: Settings, options: Options) -> list[Path]:
    """In order of precedence."""
    if settings.skills.disabled or options.no_tools:
        return []
    configured = [Path(part) for part in settings.skills.path.split(os.pathsep) if part]
    bases = (project.cwd, project.root, Path.home())
    usual = [base / ".agents/skills" for base in bases]
    claudes = [base / ".claude/skills" for base in bases]
    return list(dict.fromkeys([*usual[:2], *configured, usual[2], *claudes]))


def _outside_folders(root: Path) -> list[Path]:
    return sorted(file.parent.resolve() for file in root.glob("*/SKILL.md"))


def outside_skill_folders(project: Project, settings: Settings, options: Options) -> list[Path]:
    """The user's own skills, for the sandbox to show. A link in the project opens nothing."""
    roots = _roots(project, settings, options)
    return [
        folder
        for root in roots
        if not any(path.is_relative_to(project.root) for path in (root, root.resolve()))
        for folder in _outside_folders(root)
    ]


async def find_skills(
    sandbox: Sandbox,
    project: Project,
    settings: Settings,
    options: Options,
    warn: Callable[[str], None],
) -> list[Skill]:
    found: dict[str, Skill] = {}
    for root in _roots(project, settings, options):
        if len(folders := await _folders(sandbox, project, root)) > MAX_SKILLS_PER_ROOT:
            warn(f"only the first {MAX_SKILLS_PER_ROOT} skills in {root} are read")
        for folder in folders[:MAX_SKILLS_PER_ROOT]:
            path = folder / "SKILL.md"
            try:
                data = await sandbox.read(str(path), limit=MAX_TYPED_FILE_BYTES + 1)
                parse = _parse_claude_skill if root.parent.name == ".claude" else parse_skill
                if skill := parse(decode_typed(data, path), path):
                    found.setdefault(skill.name, skill)
            except (FileNotFoundError, NotADirectoryError):
                if os.path.islink(path):
                    warn(f"skipped {path}: link the skill's folder, not this file")
            except (OSError, SetupError) as error:
                warn(f"skipped the skill in {folder}: {error}")
    only = settings.skills.only
    if options.skills and (missing := [name for name in only if name not in found]):
        known = f"the skills here are: {', '.join(found)}" if found else "there are none here"
        raise SetupError(f"--skills names no skill {missing[0]!r}; {known}")
    return [skill for skill in found.values() if not only or skill.name in only]


async def _folders(sandbox: Sandbox, project: Project, root: Path) -> list[Path]:
    if not root.is_relative_to(project.root):
        return _outside_folders(root)
    try:
        names = await sandbox.list_dir(str(root))
    except OSError:
        return []
    return [root / name for name in sorted(names)]


def parse_skill(text: str, path: Path) -> Skill:
    import yaml

    lines = [line.rstrip() for line in text.strip().split("\n")]
    if lines[0] != "---" or "---" not in lines[1:]:
        raise SetupError("SKILL.md must start with name and description between two --- lines")
    front = "\n".join(lines[: lines.index("---", 1)])
    if len(front) > _MAX_FRONT_MATTER:
        raise SetupError(f"its front matter is over {_MAX_FRONT_MATTER:,} characters; shorten it")
    # Many skills have a colon in a bare description, which YAML allows only in a block.
    front = re.sub(r"(?m)^description: +(\w.*: .*)", r"description: >-\n \1", front)
    try:
        fields = yaml.load(front, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"its front matter is not YAML: {' '.join(str(error).split())}") from error
    values = [fields.get(key) if isinstance(fields, dict) else None for key in Skill._fields[:2]]
    if not all(value and isinstance(value, str) for value in values):
        raise SetupError("its front matter needs a name and a description")
    name, description = (" ".join(str(value).split())[:_MAX_DESCRIPTION] for value in values)
    return Skill(name, description, path)


def _parse_claude_skill(text: str, path: Path) -> Skill | None:
    """There every field is optional. None for a skill that the model is not to choose."""
    header = re.match(r"(?s)---[ \t]*\n(.*?\n)??---[ \t]*(?:\n|$)", text := text.strip())
    front, body = (header[1] or "", text[header.end() :]) if header else ("", text)
    if re.search(r"""(?mi)^disable-model-invocation: *["']?true""", front):
        return None
    # A hint such as `[file] [format]` is not YAML.
    front = re.sub(r"(?m)^argument-hint:.*\n", "", front)
    defaults = {"name": path.parent.name, "description": body.strip().partition("\n")[0]}
    for key, value in defaults.items():
        if not re.search(rf"(?m)^{key}:", front):
            front += f"{key}: {json.dumps(value[:_MAX_DESCRIPTION], ensure_ascii=False)}\n"
    return parse_skill(f"---\n{front}---", path)


def watch_skill_reads(skills: Sequence[Skill], cwd: Path, emit: events.Emit) -> events.Emit:
    """A listener that records the first time the model reads each skill."""
    unread = {str(skill.path): skill for skill in skills}
    reads: dict[str, str] = {}
    task = events.TaskStart("", "")

    def listen(event: events.Event) -> None:
        nonlocal task
        match event:
            case events.TaskStart():
                task = event
            case events.Called(name="Read", arguments_parse_error=None):
                path = str(parse_arguments(event.arguments).get("path"))
                reads[event.call_id] = os.path.normpath(cwd / path)
            case events.Returned() if event.call_id in reads:
                path = reads.pop(event.call_id)
                if not event.is_error and (skill := unread.pop(path, None)):
                    emit(events.SkillActivated(task.session_id, task.task_id, skill.name, path))

    return listen
