"""Finds the hooks, MCP servers and toolbox programs that the user or the project has set up.

The user's files are read from disk, and the project's from the bytes that trust has read.
"""

import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cake.config.layers import absolute
from cake.config.options import EditorOptions, Options
from cake.config.paths import cache_dir, config_dir
from cake.core.trust.files import TrustedFiles
from cake.errors import SetupError
from cake.text import decode_typed, read_typed

MAX_COMMAND_LENGTH = 16_000

_Text = Annotated[str, Field(description="a string")]
_Texts = Annotated[dict[str, str], Field(description="an object of strings")]
_MAX_SECONDS = 3600
_Seconds = Annotated[
    float, Field(ge=1, le=_MAX_SECONDS, description=f"a number of seconds from 1 to {_MAX_SECONDS}")
]
MATCHED_EVENTS = (
    "SessionStart",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
    "PermissionRequest",
)
EVENTS = (*MATCHED_EVENTS, "UserPromptSubmit", "Stop", "ErrorOccurred", "SessionEnd")
_MEANT_AS_EVENT = re.compile(r"(?i)(pre|post).?tool|session|user.?prompt|stop|error|permission")
DEFAULT_TIMEOUT, MAX_TIMEOUT = 60, 600
MAX_HOOKS = 200
_MATCHABLE = "Bash Read Edit Write Grep Glob Fetch Agent Remember startup resume fork"
_SPELLINGS = {name.lower(): name for name in _MATCHABLE.split()}
MAX_SERVERS = 50
_HERE = ("PWD", "CLAUDE_PROJECT_DIR")
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class _Entry(BaseModel):
    """An object in a file. A field's description says, for errors, what it must be."""

    model_config = ConfigDict(strict=True, defer_build=True)


class _HookGroup(_Entry):
    matcher: str | None = Field(None, description="a string")
    hooks: list[Any] = Field(description="a list")


class _HooksFile(_Entry):
    json_schema: Any = Field(None, alias="$schema")
    version: Any = None
    hooks: dict[str, Any] = Field({}, description="an object with a key for each event")


class _HookEntry(_Entry):
    type: Literal["command"] = Field(description='"command"')
    command: str = Field(
        pattern=r"\S",
        max_length=MAX_COMMAND_LENGTH,
        description=f"a string of 1 to {MAX_COMMAND_LENGTH:,} characters",
    )
    timeout: int | float | None = Field(None, description="a number of seconds")
    fail_closed: bool | None = Field(None, description="true or false")
    sandboxed: bool | None = Field(None, description="true or false")
    status_message: str | None = Field(None, description="a string")


class _ServerEntry(_Entry):
    type: _Text = ""
    command: _Text = ""
    args: list[str] = Field([], description="a list of strings")
    env: _Texts = {}
    cwd: _Text = ""
    url: _Text = ""
    headers: _Texts = {}
    timeout: _Seconds = 60
    startup_timeout: _Seconds = 20
    disabled: bool = Field(False, description="true or false")


_E = TypeVar("_E", bound=_Entry)


class _JsonFile(NamedTuple):
    path: Path
    from_project: bool
    document: Any
    warnings: list[str]

    def read(self, model: type[_E], value: object, place: str) -> _E:
        if not isinstance(value, dict):
            raise self.error(f"{place} must be an object")
        known = {field.alias or name: field for name, field in model.model_fields.items()}
        for key in value:
            if key not in known:
                self.warn(f"unknown key {key!r} in {place}; ignored")
        try:
            return model.model_validate(value)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            raise self.error(f'"{key}" in {place} must be {known[key].description}') from None

    def warn(self, problem: str) -> None:
        self.warnings.append(f"{self.path}: {problem}")

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self.path}: {problem}")


def _json_files(files: TrustedFiles, warnings: list[str], *names: str) -> Iterator[_JsonFile]:
    """The user's file of the first name, then the project's of each."""
    if os.path.lexists(path := config_dir() / names[0]):
        yield _JsonFile(path, False, _parse(read_typed(path), path), warnings)
    for each in names:
        if entry := files.cake_files.get(each):
            path = files.project.cake_dir / each
            yield _JsonFile(path, True, _parse(decode_typed(entry.data, path), path), warnings)


def candidates(folder: Path) -> list[Path]:
    """The files in a folder that could be programs, in name order."""
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SetupError(f"cannot list {folder}: {error.strerror}") from error
    paths = (folder / name for name in names if _may_be_program(name))
    return [path for path in paths if os.path.isfile(path)]


def _may_be_program(name: str) -> bool:
    return not name.startswith(".") and not name.lower().endswith((".md", ".txt", "~"))


def toolbox_folders(cwd: Path, options: Options) -> list[Path]:
    listed = os.environ.get("CAKE_TOOLBOX")
    named = [config_dir() / "tools"] if listed is None else filter(None, listed.split(os.pathsep))
    return [cwd / os.path.expanduser(folder) for folder in (*named, *options.toolbox)]


def _parse(text: str, path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # JSON keeps the last of two equal keys, which would drop a guard without a word.
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise SetupError(f"{path} has the key {key!r} twice in one object; join the two")
            found[key] = value
        return found

    try:
        document = json.loads(text, object_pairs_hook=unique)
        # No command line or variable can carry a NUL or half a character.
        encoded = json.dumps(document, ensure_ascii=False, allow_nan=False).encode()
        if b"\\u0000" in encoded.replace(b"\\\\", b""):
            raise ValueError("it holds a NUL character")
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}") from error
    return document


class Hook(NamedTuple):
    event: str
    command_line: str
    source: Path
    from_project: bool
    cwd: Path
    fail_closed: bool
    matcher: tuple[str, ...] = ()
    """Empty matches everything."""
    timeout: float = DEFAULT_TIMEOUT
    sandboxed: bool = False
    status_message: str | None = None


def find_hooks(files: TrustedFiles, warnings: list[str]) -> list[Hook]:
    """In load order: the user's before the project's, and files before folders."""
    project = files.project
    # A project's hooks name their scripts from the folder that holds `.cake/`.
    cwd = project.cake_dir.parent
    written = _json_files(files, warnings, "hooks.json", "hooks.local.json")
    hooks = [hook for file in written for hook in _hooks_in(file, cwd)]
    own = sorted(config_dir().absolute().glob("hooks/*/"))
    dropped = [(path, False, os.access(path, os.X_OK)) for each in own for path in candidates(each)]
    for name, entry in sorted(files.cake_files.items()):
        path = project.cake_dir / name
        if name == f"hooks/{path.parent.name}/{path.name}" and _may_be_program(path.name):
            dropped.append((path, True, entry.kind == "executable"))
    for path, from_project, executable in dropped:
        event, command = path.parent.name, shlex.quote(os.fspath(path))
        if event in EVENTS and executable:
            hooks.append(Hook(event, command, path, from_project, cwd, event == "PreToolUse"))
        elif event in EVENTS:
            warnings.append(f"{path} is not executable, so it is no hook; run chmod +x on it")
        elif executable and _MEANT_AS_EVENT.match(event):
            warnings.append(f"{path} never runs, since the events are {', '.join(EVENTS)}")
    if len(hooks) > MAX_HOOKS:
        raise SetupError(f"there are {len(hooks):,} hooks; the limit is {MAX_HOOKS}")
    return sorted(hooks, key=lambda hook: hook.from_project)


def _hooks_in(file: _JsonFile, cwd: Path) -> Iterator[Hook]:
    document = file.read(_HooksFile, file.document, "the file")
    if document.version != 1 or document.version is True:
        raise file.error('this cake reads only files that declare "version": 1')
    for event, groups in document.hooks.items():
        if event not in EVENTS:
            raise file.error(f"unknown event {event!r}; the events are {', '.join(EVENTS)}")
        if not isinstance(groups, list):
            raise file.error(f"{event} must be a list")
        for number, each in enumerate(groups, 1):
            place = f"{event} entry {number}"
            group = file.read(_HookGroup, each, place)
            matcher = _matcher(file, group.matcher, event, place)
            for value in group.hooks:
                entry = file.read(_HookEntry, value, f"a hook of {place}")
                timeout = DEFAULT_TIMEOUT if entry.timeout is None else entry.timeout
                yield Hook(
                    event,
                    entry.command,
                    file.path,
                    file.from_project,
                    cwd,
                    event == "PreToolUse" if entry.fail_closed is None else entry.fail_closed,
                    matcher,
                    max(1, min(timeout, MAX_TIMEOUT)),
                    bool(entry.sandboxed),
                    entry.status_message,
                )


def _matcher(file: _JsonFile, written: str | None, event: str, place: str) -> tuple[str, ...]:
    if not written or written == "*":
        return ()
    if event not in MATCHED_EVENTS:
        raise file.error(f'{event} takes no "matcher"; remove it')
    names = tuple(filter(None, map(str.strip, written.split("|"))))
    if "*" in names:
        return ()
    for name in names:
        spelling = _SPELLINGS.get(name.lower(), name)
        if spelling != name or not re.fullmatch(r"[A-Za-z0-9_-]+", name):
            advice = "give exact names separated by |" if spelling == name else f"write {spelling}"
            file.warn(f"the matcher {name!r} in {place} never matches; {advice}")
    return names


class McpServer(NamedTuple):
    name: str
    source: Path
    from_project: bool
    project_folder: Path
    cwd: Path
    argv: tuple[str, ...]
    """Empty for a server that is reached by `url`."""
    env: dict[str, str]
    url: str
    headers: dict[str, str]
    timeout: float
    startup_timeout: float

    @property
    def sandboxed(self) -> bool:
        return False

    @property
    def command_line(self) -> str:
        """As it will run, for trust to find the files that it names."""
        words = [*(f"{name}={value}" for name, value in self.env.items()), *self.argv]
        return shlex.join(self.expand(word, strict=False) for word in words if self.argv)

    @property
    def summary(self) -> str:
        """As it was written, so without the values of variables."""
        if not self.argv:
            return self.url + "".join(f", with {key}: {each}" for key, each in self.headers.items())
        return shlex.join([*(f"{name}={value}" for name, value in self.env.items()), *self.argv])

    def expand(self, text: str, *, strict: bool = True) -> str:
        """Fills in `${NAME}` and `${NAME:-default}`."""

        def fill(found: re.Match[str]) -> str:
            name, default = found.groups()
            value = str(self.project_folder) if name in _HERE else os.environ.get(name) or default
            if value is None and strict:
                raise SetupError(f"{self.source} needs the variable {name}, which is not set")
            return value or ""

        return _VARIABLE.sub(fill, text)

    def hide_secrets(self, text: str) -> str:
        written = " ".join([self.url, *self.argv, *self.env.values(), *self.headers.values()])
        for name, _ in _VARIABLE.findall(written):
            if name not in (*_HERE, "HOME") and len(value := os.getenv(name, "").strip()) >= 8:
                text = text.replace(value, f"${name}")
        return text


def neutral_folder() -> Path:
    """Stands for the empty folder that each of the user's own servers starts in.

    In the project, `npx` would obey its .npmrc.
    """
    return cache_dir() / "mcp"


def find_servers(
    files: TrustedFiles,
    warnings: list[str],
    from_claude: dict[str, McpServer | None],
    options: Options,
) -> list[McpServer]:
    """Of one name, `.cake/mcp.json` wins over `.mcp.json`, that over the user's mcp.json, and that
    over what an editor passed."""
    users: dict[str, McpServer | None] = {}
    passed = _JsonFile(Path("the editor"), False, None, warnings)
    from_editor = options.mcp_servers if isinstance(options, EditorOptions) else ()
    for name, value in from_editor[:MAX_SERVERS]:
        try:
            users[name] = _server(passed, name, value, files.project.cake_dir.parent)
        except SetupError as error:
            warnings.append(f"{error}; it is skipped")
    projects = dict(from_claude)
    for file in _json_files(files, warnings, "mcp.json"):
        servers = projects if file.from_project else users
        for name, value in _server_entries(file).items():
            servers[name] = _server(file, name, value, files.project.cake_dir.parent)
    return [server for server in (users | projects).values() if server]


def claude_servers(path: Path, data: bytes, warnings: list[str]) -> dict[str, McpServer | None]:
    """Those of a `.mcp.json`. It may list some that only another agent can use."""
    file = _JsonFile(path, True, _parse(decode_typed(data, path), path), warnings)
    servers = {}
    for name, value in _server_entries(file).items():
        if isinstance(value, dict) and isinstance(timeout := value.pop("timeout", 0), int | float):
            value |= {"timeout": _from_milliseconds(timeout)} if timeout >= 1000 else {}
        try:
            servers[name] = _server(file, name, value, path.parent)
        except SetupError as error:
            warnings.append(f"{error}; it is skipped")
    return servers


def _from_milliseconds(timeout: float) -> float:
    """Claude Code and Gemini CLI count a server's `timeout` in those."""
    return min(timeout, _MAX_SECONDS * 1000) / 1000


def _server_entries(file: _JsonFile) -> dict[str, Any]:
    entries = file.document.get("mcpServers") if isinstance(file.document, dict) else None
    if not isinstance(entries, dict) or len(entries) > MAX_SERVERS:
        raise SetupError(
            f'{file.path} needs "mcpServers": an object of at most {MAX_SERVERS} servers'
        )
    return entries


def _server(file: _JsonFile, name: str, value: object, cwd: Path) -> McpServer | None:
    place = f"server {name!r}"
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name):
        raise file.error(f"{place} needs a name of at most 32 letters, digits, _ and -")
    match value:
        case {"timeout": int() | float() as timeout, **rest} if timeout > _MAX_SECONDS:
            value = rest | {"timeout": _from_milliseconds(timeout)}  # Copied from another agent.
    entry = file.read(_ServerEntry, value, place)
    if entry.disabled:
        return None
    if bool(entry.command) == bool(entry.url):
        raise file.error(f'{place} needs either "command" or "url"')
    if len(str(value)) > MAX_COMMAND_LENGTH:
        raise file.error(f"{place} is longer than {MAX_COMMAND_LENGTH:,} characters; use a script")
    if entry.type == "sse":
        file.warn(f"{place} is skipped: give its Streamable HTTP address in place of SSE")
        return None
    server = McpServer(
        name=name,
        source=file.path,
        from_project=file.from_project,
        project_folder=cwd,
        cwd=cwd if file.from_project else neutral_folder(),
        argv=(entry.command, *entry.args) if entry.command else (),
        **entry.model_dump(include={"env", "url", "headers", "timeout", "startup_timeout"}),
    )
    start = server.expand(entry.cwd, strict=False)
    return server._replace(cwd=absolute(start, cwd)) if start else server
