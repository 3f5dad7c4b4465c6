"""Offers the user's executables to the model as `tb__` tools, as they describe themselves."""

import json
import logging
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cake.config.project import Project
from cake.core.concurrency import together
from cake.core.gate.events import Json
from cake.core.gate.tool import CallContext, Output, Tool
from cake.core.sandbox.interface import Command
from cake.core.trust.config import Reread
from cake.core.trust.files import MAX_BYTES
from cake.errors import ToolError
from cake.extensions.runner import Program, Runner
from cake.text import one_line
from cake.tools.outputs import readable

DEFAULT_TIMEOUT, MAX_TIMEOUT = 60, 86_400
_TYPES = ("string", "number", "integer", "boolean")
MAX_TOOLS = 100
DESCRIBE_SECONDS = 10
MAX_DESCRIBE_BYTES = 64 << 10
MAX_OUTPUT_BYTES = 50_000


class Description(NamedTuple):
    name: str
    text: str
    parameters: dict[str, Any]
    takes_json: bool
    timeout: int = DEFAULT_TIMEOUT
    sandboxed: bool = False


def parse_description(output: str) -> Description:
    """Raises `ValueError` saying what is wrong."""
    try:
        document = json.loads(output)
        json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        if output.lstrip().startswith("{"):
            raise ValueError(f"its description is not valid JSON: {error}") from error
        description = _from_text(output)
    else:
        description = _from_json(document)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,60}", description.name):
        raise ValueError("it needs a name of 1 to 60 letters, digits, _ and -")
    return description


def _from_json(document: object) -> Description:
    if not isinstance(document, dict):
        raise ValueError("its description must be a JSON object")
    fields = {key: value for key, value in document.items() if value is not None}
    name, text = fields.get("name", ""), fields.get("description", "")
    timeout, sandboxed = fields.get("timeout", DEFAULT_TIMEOUT), fields.get("sandboxed", False)
    if not isinstance(name, str) or not isinstance(text, str):
        raise ValueError('"name" and "description" must be strings')
    if type(timeout) is not int or timeout < 1:
        raise ValueError('"timeout" must be a whole number of seconds above 0')
    if not isinstance(sandboxed, bool):
        raise ValueError('"sandboxed" must be true or false')
    if "inputSchema" in fields:
        parameters = _checked_schema(fields["inputSchema"])
    else:
        parameters = _schema(fields.get("args", {}))
    return Description(name, text, parameters, True, min(timeout, MAX_TIMEOUT), sandboxed)


def _from_text(output: str) -> Description:
    name, sandboxed, lines = "", False, []
    arguments: dict[str, list[str]] = {}
    for line in filter(str.strip, output.split("\n")):
        key, colon, value = (part.strip() for part in line.partition(":"))
        if not colon or not key:
            raise ValueError(f"the line {line[:80]!r} of its description is not `key: value`")
        if key == "name":
            name = value
        elif key == "description":
            lines.append(value)
        elif key == "sandboxed" and value in ("true", "false"):
            sandboxed = value == "true"
        elif key in arguments:
            raise ValueError(f"it describes the parameter {key!r} twice")
        else:
            arguments[key] = [*value.split(None, 1), "", ""][:2]
    return Description(name, "\n".join(lines), _schema(arguments), False, sandboxed=sandboxed)


def _schema(arguments: object) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise ValueError('"args" must be an object')
    properties, required = {}, []
    for name, pair in arguments.items():
        if not isinstance(pair, list) or [type(part) for part in pair] != [str, str]:
            raise ValueError(f'the parameter {name!r} must be ["type", "description"]')
        if (kind := pair[0].removesuffix("?")) not in _TYPES:
            raise ValueError(f"the type of {name!r} must be one of {', '.join(_TYPES)}")
        properties[name] = {"type": kind, "description": pair[1]}
        required += [name] if kind == pair[0] else []
    return {"type": "object", "properties": properties, "required": required}


def _checked_schema(schema: object) -> dict[str, Any]:
    from jsonschema import Draft202012Validator, SchemaError

    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError('"inputSchema" must describe an object')
    try:
        Draft202012Validator.check_schema(schema)
    except (SchemaError, RecursionError) as error:
        problem = error.message if isinstance(error, SchemaError) else "it is nested too deeply"
        raise ValueError(f'"inputSchema" is not a valid schema: {problem}') from error
    return {"type": "object"} | schema


class ToolboxTool(Tool[Json]):
    category = "toolbox"

    def __init__(self, runner: Runner, program: Program, described: Description) -> None:
        self.name = f"tb__{described.name}"
        self.description = described.text
        self.parameters = described.parameters
        self.where = "sandbox" if described.sandboxed else "host"
        self._runner = runner
        self._program = program
        self._takes_json = described.takes_json

    def parse(self, arguments: Json) -> Json:
        from jsonschema import Draft202012Validator
        from jsonschema.exceptions import best_match
        from referencing import Registry
        from referencing.exceptions import Unresolvable

        # An empty registry, or a `$ref` would be fetched from the network.
        validator = Draft202012Validator(self.parameters, registry=Registry())
        try:
            # Models often send null for a parameter that they mean to leave out.
            if not validator.is_valid(arguments):
                arguments = {key: value for key, value in arguments.items() if value is not None}
            fault = best_match(validator.iter_errors(arguments))
        except (Unresolvable, RecursionError) as error:
            raise ToolError(f"the inputSchema of {self.name} cannot be used: {error}") from error
        if fault:
            raise ToolError(f"bad arguments at {fault.json_path}: {one_line(fault.message, 300)}")
        self._encode(arguments)
        return arguments

    def describe(self, args: Json) -> str:
        return json.dumps(args, ensure_ascii=False)

    async def run(self, args: Json, call: CallContext) -> Output:
        program = replace(self._program, stdin=self._encode(args))
        if program.sandboxed:
            program = await self._copied_into_sandbox(program)
        ran = (await self._runner.run(program)).masked(await call.secrets.refresh())
        text, stderr = readable(ran.stdout), readable(ran.stderr[:10_000]).strip()
        if stderr:
            logging.getLogger(__name__).warning("%s said: %s", self.name, stderr)
        if ran.overflowed:
            marker = f"[output cut at {MAX_OUTPUT_BYTES:,} bytes; the tool was ended]"
            return Output(f"{text}\n{marker}", "output cut")
        if ran.exit_code is None:
            raise ToolError(f"{self.name} {ran.problem}")
        if ran.exit_code:
            said = (stderr or text.strip())[:2000]
            raise ToolError(f"{self.name} exited with status {ran.exit_code}: {said}".rstrip(": "))
        return Output(text, "exit 0")

    def _encode(self, arguments: Json) -> bytes:
        if self._takes_json:
            return _compact(arguments).encode(errors="replace") + b"\n"
        lines = []
        for key, value in arguments.items():
            line = f"{key}={value if isinstance(value, str) else _compact(value)}"
            # A line break would let one argument pose as another.
            if "\n" in line or "\r" in line or "=" in key:
                raise ToolError(
                    f"{self.name} reads key=value lines, so {key!r} cannot be sent: "
                    "leave out line breaks, and = in a key"
                )
            lines.append(f"{line}\n")
        return "".join(lines).encode(errors="replace")

    async def _copied_into_sandbox(self, program: Program) -> Program:
        """The sandbox cannot see the user's own folders, so it gets a copy for one call."""
        path = Path(program.argv[0])
        if self._runner.trusted.model_can_write(path.resolve()):
            return replace(program, argv=[str(path.resolve())])
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ToolError(
                    f"{path} is over the {MAX_BYTES >> 20} MiB that a sandboxed tool may be"
                )
        # Under Landlock alone, /tmp is closed and TMPDIR names another folder.
        copy = f'"${{TMPDIR:-/tmp}}/cake-tool-{os.urandom(8).hex()}$0"'
        store = ["/bin/sh", "-c", f"umask 077 && cat >{copy} && chmod +x {copy}", path.suffix]
        stored = await self._runner.run_sandboxed(Command(store, program.timeout, stdin=content))
        if stored.exit_code:
            raise ToolError(f"cannot copy {self.name} into the sandbox: {readable(stored.output)}")
        run = f"trap 'rm -f {copy}' EXIT; {copy}"
        return replace(program, argv=["/bin/sh", "-c", run, path.suffix])


async def load_toolbox(
    runner: Runner, project: Project, session_id: str, warn: Callable[[str], None]
) -> list[Tool[Any]]:
    paths = runner.trusted.scan.tools
    if len(paths) > MAX_TOOLS:
        warn(f"the toolbox is skipped: it has {len(paths):,} programs and the limit is {MAX_TOOLS}")
        return []
    reread = cache(runner.trusted.changed_files)
    loaded = await together(_load(runner, path, project, session_id, reread) for path in paths)
    tools: dict[str, Tool[Any]] = {}
    for path, tool in zip(paths, loaded, strict=True):
        if isinstance(tool, str):
            warn(f"the toolbox program {path} is skipped: {tool}")
        else:
            tools.setdefault(tool.name, tool)
    return list(tools.values())


async def _load(
    runner: Runner, path: Path, project: Project, session_id: str, reread: Reread
) -> ToolboxTool | str:
    """The tool, or why there is none."""
    describing = Program(
        argv=[str(path)],
        command_line=shlex.quote(str(path)),
        cwd=project.cwd,
        sandboxed=False,
        timeout=DESCRIBE_SECONDS,
        max_output=MAX_DESCRIBE_BYTES,
        env={"TOOLBOX_ACTION": "describe", "AGENT": "cake"},
    )
    ran = await runner.run(describing, reread)
    if ran.exit_code != 0:
        said = one_line(readable(ran.stderr).strip()[-800:])
        return f"it {ran.problem or f'exited with status {ran.exit_code}'}: {said}".rstrip(": ")
    try:
        described = parse_description(ran.stdout.decode("utf-8-sig"))
    except ValueError as error:
        return str(error)
    thread = {"CAKE_THREAD_ID": session_id, "AGENT_THREAD_ID": session_id}
    executing = replace(
        describing,
        sandboxed=described.sandboxed,
        timeout=described.timeout,
        max_output=MAX_OUTPUT_BYTES,
        env={"TOOLBOX_ACTION": "execute", "AGENT": "cake"} | thread,
    )
    return ToolboxTool(runner, executing, described)


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
