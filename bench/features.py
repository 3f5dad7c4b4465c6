"""Times each feature on a usual input and on ten times that: python bench/features.py [WORD...]

Words pick the rows that hold them. A ratio above 10 is a cost that grows faster than its input.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import aclosing, asynccontextmanager
from functools import cache
from pathlib import Path

import contenders
from instant_model import InstantModel, _chat, _events

from cake.agent.events import TaskComplete
from cake.api import open_workspace
from cake.client import Client
from cake.store.sessions import session_path

LINE = "The quick brown fox jumps over the lazy dog again\n"
TOOL = '#!/bin/sh\necho "name: $(basename "$0")"\n'
SKILL = "---\nname: skill{}\ndescription: Does one thing well.\n---\n" + LINE * 40


class Scripted(InstantModel):
    """Allows every command, gives `replies` in order, and then says that it is done."""

    replies = ()

    def answer(self, path, body):
        if b"repo_digest" in body[-600:]:
            return super().answer(path, body)
        self.last_body = body
        return self.replies.pop(0) if self.replies else _chat({"content": "Done."})


def calls(name, *arguments):
    functions = ({"name": name, "arguments": json.dumps(each)} for each in arguments)
    batch = [{"index": n, "id": uuid.uuid4().hex, "function": f} for n, f in enumerate(functions)]
    return _chat({"tool_calls": batch})


def bash(*lines):
    return calls("Bash", *({"command": line} for line in lines))


def commands(count):
    return [bash(f"echo {number}") for number in range(count)]


def echoes(count):
    return bash(*(f"echo {number}" for number in range(count)))


def streamed(tokens):
    kind, text = _events(*[{"choices": [{"delta": {"content": "word "}}]}] * tokens)
    return kind, text + _chat({"content": "."})[1]


def project(files):
    root = Path(tempfile.mkdtemp(dir=Path.home()))
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        if text.startswith("#!"):
            (root / name).chmod(0o755)
    subprocess.run(["git", "init", "-q", root], check=True)
    return root


@cache
def tree(files):
    root = project({f"p{n // 50}/m{n}.py": f"VALUE = {n}\n" * 40 for n in range(files)})
    time.sleep(2)  # Git and the snapshot read young files again and again.
    git = "git -c user.name=Bench -c user.email=bench@cake.test -c gc.auto=0"
    subprocess.run(f"git add -A && {git} commit -qm Start", shell=True, cwd=root, check=True)
    cake("exec", "true", cwd=root)
    return root


def cake(*words, cwd=None, replies=(), stdin="", runs=2):
    """Seconds. A short run is the noisiest, so it is the best of two."""
    argv, cwd, times = [contenders.CAKE, *words], cwd or tree(10), []
    while len(times) < runs and sum(times) < 0.6:
        model.replies, started = list(replies), time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        done = subprocess.run(argv, cwd=cwd, input=stdin.encode(), **quiet)
        times.append(time.perf_counter() - started)
        assert not done.returncode and not model.replies, (words[0], done.stderr[-2000:])
    return min(times)


def task(*replies, cwd=None, flags=()):
    seconds = cake("--trust-project", *flags, "do it", cwd=cwd, replies=replies)
    assert b'"Error: ' not in model.last_body, model.last_body[-2000:]
    return seconds


@cache
def stored(length):
    """A project, and the transcript of a session of so many commands in it."""
    root, folder = project({}), session_path("any").parent
    shutil.rmtree(folder, ignore_errors=True)
    task(bash("seq 500"), cwd=root)
    lines = next(folder.iterdir()).read_text().splitlines(keepends=True)
    first, last = (n for n, line in enumerate(lines) if '"type":"function_call' in line)
    turn = "".join(lines[first : last + 1])
    call_id = json.loads(lines[first])["call_id"]
    turns = [turn.replace(call_id, f"call_{n}") for n in range(length)]
    return root, "".join(lines[:first] + turns + lines[last + 1 :])


def recall(sessions, length, words):
    root, transcript = stored(length)
    for old in session_path("any").parent.iterdir():
        old.unlink()
    for _ in range(sessions):
        session_path(str(uuid.uuid4())).write_text(transcript)
    return cake(*words.split(), cwd=root)


def on_file(lines, tool, **arguments):
    root = project({"big.txt": LINE * lines + "end\n"})
    return task(calls(tool, {"path": "big.txt", **arguments}), cwd=root)


def on_tree(files, tool, pattern):
    return task(calls(tool, {"pattern": pattern}), cwd=tree(files))


def skills(count):
    files = {f".agents/skills/{n}/SKILL.md": SKILL.format(n) for n in range(count)}
    return task(cwd=project(files))


def hooked(hooks, files):
    scripts = {f".cake/hooks/PreToolUse/{n}": "#!/bin/sh\n" for n in range(hooks)}
    notes = {f".cake/commands/{n}.md": LINE * 40 for n in range(files)}
    return task(*commands(10), cwd=project(scripts | notes))


def toolbox(count):
    return task(cwd=project({f"t/t{n}": TOOL for n in range(count)}), flags=("--toolbox", "t"))


def guard(size):
    asked = {"cwd": str(tree(10)), "tool_name": "Bash", "tool_input": {"command": "ls;" * size}}
    return cake("guard", stdin=json.dumps(asked))


def curl(options, *replies):
    return cake("exec", f"curl -sf --noproxy '' {options}", replies=replies)


def download(megabytes):
    return curl(f"-d x {model.origin}/completions", ("text/plain", "x" * megabytes * 10**6))


def write_files(count):
    """With no program for each file, whose start would be most of the time."""
    return f'text=`seq 99`; for n in `seq {count}`; do echo "$text" >$n.txt; done'


def review(files, words, mode="bind"):
    """Times a command on what one run wrote."""
    cake("exec", "--sandbox-mode", mode, write_files(files), cwd=(root := project({})), runs=1)
    return cake(*words.split(), cwd=root, runs=1)


def undo_commands(count):
    task(*(bash(f"echo 1 >>{number}.txt") for number in range(count)), cwd=(root := project({})))
    return cake("undo", "--commands", str(count), cwd=root, runs=1)


def with_secrets(count):
    values = "".join(f"TOKEN_{number}={uuid.uuid4().hex}\n" for number in range(count))
    return task(bash("cat .env"), *commands(10), cwd=project({".env": values}))


def image(megapixels):
    from PIL import Image

    root, edge = project({}), int((megapixels * 1e6) ** 0.5)
    Image.effect_noise((edge, edge), 20).save(root / "photo.jpg")
    return task(cwd=root, flags=("--image", "photo.jpg"))


def job(megabytes):
    start = calls("Bash", {"command": f"sleep 1.1; {FLOOD.format(megabytes)}", "background": True})
    return task(start, calls("Job", {"action": "wait", "id": 1}))


def undo_tool(files):
    return task(bash(write_files(files)), calls("Undo", {}), cwd=project({}))


def attempts(count):
    flags = ("--attempts", str(count), "--until", "true")
    return task(*[calls("Write", {"path": "new", "content": "1"})] * count, flags=flags)


def batch(count):
    rows = ({"id": f"t{n}", "repo": str(tree(10)), "task": "look"} for n in range(count))
    root = project({"tasks.jsonl": "".join(json.dumps(row) + "\n" for row in rows)})
    return cake("batch", "tasks.jsonl", "--out", "results", cwd=root, runs=1)


async def api_undo(files):
    async with open_workspace(project({})) as workspace:
        await workspace.run(write_files(files))
        started = time.perf_counter()
        await workspace.undo()
        return time.perf_counter() - started


async def api(files, count, command="echo {}"):
    async with open_workspace(tree(files)) as workspace:
        started = time.perf_counter()
        for number in range(count):
            assert not (await workspace.run(command.format(number))).exit_code
        return time.perf_counter() - started


async def mcp(files):
    from mcp import Client, StdioServerParameters

    place = {"cwd": tree(files), "env": dict(os.environ)}
    server = StdioServerParameters(command=contenders.CAKE, args=["mcp", "serve"], **place)
    async with Client(server) as client:
        started = time.perf_counter()
        for number in range(10):
            for call in (("Read", {"path": "p0/m0.py"}), ("Bash", {"command": f"echo {number}"})):
                assert not (await client.call_tool(*call)).is_error
        return time.perf_counter() - started


@asynccontextmanager
async def served():
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([contenders.CAKE, "serve"], cwd=project({}), **streams) as server:
        try:
            server.stdout.readline()
            async with Client(str(server.pid)) as client:
                yield await client.create()
        finally:
            server.terminate()


async def follow(session):
    async with aclosing(session.stream()) as stream:
        async for _, event in stream:
            if isinstance(event, TaskComplete):
                assert not event.is_error, event
                return


async def remote(replies, then=None):
    """Times a task, or what comes after it."""
    async with served() as session:
        model.replies, started = list(replies), time.perf_counter()
        await session.send("do it")
        await follow(session)
        if then:
            started = time.perf_counter()
            await then(session)
        return time.perf_counter() - started


def remote_diff(files):
    write = bash(write_files(files))
    return remote([write], lambda session: asyncio.gather(session.changes(), session.patch()))


def remote_apply(files):
    return remote([bash(write_files(files))], lambda session: session.revise("apply"))


FLOOD = "yes | head -c {}MB"
HIDE = ("--set", 'sandbox.hide=["**/*.secret"]')
EDITS = [{"old_text": "end", "new_text": "end."}]
FEATURES = [
    ("exec", "CLI", 1000, "files", lambda n: cake("exec", "true", cwd=tree(n))),
    ("exec", "CLI", 10, "MB of output", lambda n: cake("exec", FLOOD.format(n))),
    ("bash check", "CLI", 1000, "files", lambda n: cake("bash", "check", "ls", cwd=tree(n))),
    ("guard", "CLI", 100, "commands in one", guard),
    ("10 runs that look", "API", 1000, "files", lambda n: api(n, 10)),
    ("10 runs that write", "API", 1000, "files", lambda n: api(n, 10, "echo {} >note")),
    ("run", "API", 20, "commands", lambda n: api(10, n)),
    ("run", "API", 5, "MB of output", lambda n: api(10, 1, FLOOD.format(n))),
    ("10 Reads, 10 commands", "MCP", 1000, "files", mcp),
    ("sessions list", "CLI", 200, "sessions", lambda n: recall(n, 10, "sessions list")),
    ("sessions search", "CLI", 200, "sessions", lambda n: recall(n, 10, "sessions search seq")),
    ("judge log", "CLI", 200, "sessions", lambda n: recall(n, 10, "judge log --notable")),
    ("--continue", "CLI", 200, "sessions", lambda n: recall(n, 10, "--continue go")),
    ("sessions show", "CLI", 200, "commands", lambda n: recall(1, n, "sessions show")),
    ("sessions search", "CLI", 200, "commands", lambda n: recall(1, n, "sessions search seq")),
    ("judge log", "CLI", 200, "commands", lambda n: recall(1, n, "judge log")),
    ("--continue", "CLI", 200, "commands", lambda n: recall(1, n, "--continue go")),
    ("--fork", "CLI", 200, "commands", lambda n: recall(1, n, "--fork latest go")),
    ("Read, at the end", "CLI", 15_000, "lines", lambda n: on_file(n, "Read", start_line=n)),
    ("Edit", "CLI", 15_000, "lines", lambda n: on_file(n, "Edit", edits=EDITS)),
    ("Grep", "CLI", 15_000, "lines", lambda n: on_file(n, "Grep", pattern="e[n]d")),
    ("Grep", "CLI", 1000, "files", lambda n: on_tree(n, "Grep", "= 7$")),
    ("Glob", "CLI", 1000, "files", lambda n: on_tree(n, "Glob", "**/m7*")),
    ("Bash", "CLI", 5, "MB of output", lambda n: task(bash(FLOOD.format(n)))),
    ("Streamed reply", "CLI", 3000, "tokens", lambda n: task(streamed(n))),
    ("Calls in one reply", "CLI", 20, "commands", lambda n: task(echoes(n))),
    ("Subagents", "CLI", 5, "subagents", lambda n: task(calls("Agent", *[{"task": "look"}] * n))),
    ("Skills", "CLI", 20, "skills", skills),
    ("Hooks on 10 commands", "CLI", 3, "hooks", lambda n: hooked(n, 0)),
    ("3 hooks on 10 commands", "CLI", 50, "files in .cake/", lambda n: hooked(3, n)),
    ("Toolbox", "CLI", 10, "tools", toolbox),
    ("Proxy", "CLI", 50, "requests", lambda n: curl(f"-d x '{model.origin}/[1-{n}]/completions'")),
    ("Proxy", "CLI", 10, "MB", download),
    ("diff", "CLI", 200, "changed files", lambda n: review(n, "diff")),
    ("undo", "CLI", 200, "changed files", lambda n: review(n, "undo")),
    ("apply", "CLI", 200, "changed files", lambda n: review(n, "apply", "overlay")),
    ("undo --commands", "CLI", 10, "commands", undo_commands),
    ("Undo tool", "CLI", 200, "changed files", undo_tool),
    ("undo", "API", 200, "changed files", api_undo),
    ("apply", "Server", 200, "changed files", remote_apply),
    ("--until", "CLI", 1000, "files", lambda n: task(cwd=tree(n), flags=("--until", "true"))),
    ("--plan", "CLI", 1000, "files", lambda n: task(*commands(10), cwd=tree(n), flags=["--plan"])),
    ("hide", "CLI", 1000, "files", lambda n: task(*commands(10), cwd=tree(n), flags=HIDE)),
    ("Masking on 11 commands", "CLI", 50, "secrets", with_secrets),
    ("--image", "CLI", 2, "megapixels", image),
    ("A job of 1.1 s", "CLI", 5, "MB of output", job),
    ("--attempts", "CLI", 3, "attempts", attempts),
    ("batch", "CLI", 5, "tasks", batch),
    ("Task", "Server", 20, "commands", lambda n: remote(commands(n))),
    ("Streamed reply", "Server", 3000, "tokens", lambda n: remote([streamed(n)])),
    ("Event backlog", "Server", 20, "commands", lambda n: remote(commands(n), follow)),
    ("Diff", "Server", 100, "files", remote_diff),
]


def milliseconds(measure, size):
    seconds = measure(size)
    return 1000 * (asyncio.run(seconds) if asyncio.iscoroutine(seconds) else seconds)


def main(words):
    print("| Feature | Interface | Usual input | Usual, ms | Ten times that, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    for name, interface, size, unit, measure in FEATURES:
        row = f"| {name} | {interface} | {size:,} {unit} |"
        if not words or any(word in row for word in words):
            usual, large = milliseconds(measure, size), milliseconds(measure, size * 10)
            print(f"{row} {usual:,.0f} | {large:,.0f} | {large / usual:.1f} |", flush=True)


if __name__ == "__main__":
    model = Scripted()
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="cake-bench-") as home:
        environment = contenders.environment(home)
        os.environ.clear()
        os.environ.update(environment)
        contenders.cake(Path(home), model.origin)
        with Path(home, ".config/cake/settings.toml").open("a") as settings:
            settings.write(f'[sandbox]\nallow_hosts = ["{model.origin.removeprefix("http://")}"]\n')
        main(sys.argv[1:])
