import json
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from acp import RequestError

from tests.editor.client import editor_with
from tests.extensions.helpers import write
from tests.support.model import bash, block, call
from tests.support.user import CAKE, require
from tests.support.waiting import wait_until

# Its second child keeps cake's stdin open, so that no end of input tells of the editor's death.
EDITOR = """
import json, subprocess, sys
cake = subprocess.Popen([sys.argv[1], "acp"], stdin=-1, stdout=-1, text=True)
holder = subprocess.Popen(["cat"], pass_fds=[cake.stdin.fileno(), cake.stdout.fileno()])
def ask(method, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    print(json.dumps(message), file=cake.stdin, flush=True)
    return next(reply for reply in map(json.loads, cake.stdout) if "id" in reply)["result"]
ask("initialize", protocolVersion=1)
server = {"name": "peer", "command": sys.executable, "args": [sys.argv[3]], "env": []}
session = ask("session/new", cwd=sys.argv[2], mcpServers=[server])["sessionId"]
ask("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "Go"}])
"""


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_everything_ends_when_the_editor_is_killed(repo, user, model):
    model.script(bash("sleep 600", background=True), bash(">started; sleep 601"))
    server = Path(__file__).parents[1] / "extensions/sdk_server.py"
    command = [sys.executable, "-c", EDITOR, CAKE, repo, server]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as editor:
        try:
            wait_until((repo / "started").exists)
            cake = next(p for p in psutil.Process(editor.pid).children() if p.name() != "cat")
            started = [cake, *cake.children(recursive=True)]
        finally:
            editor.kill()
        assert len(started) > 4
        wait_until(lambda: all(map(is_gone, started)))
    user.cake("undo")
    assert not (repo / "started").exists()


def test_stdout_is_the_protocols_alone_and_closing_stdin_ends_a_command(repo, user, model):
    noise = (
        "import os, sys; sys.addaudithook(lambda e, _: e == 'fcntl.flock' and os.write(1, b'!'))"
    )
    folder = write(user.home / "noise/sitecustomize.py", noise).parent
    cake = user.start("acp", stdin=subprocess.PIPE, env={"PYTHONPATH": str(folder)})

    def send(method, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        print(json.dumps(message), file=cake.stdin, flush=True)

    print("nonsense", file=cake.stdin)
    send("session/new", cwd=str(repo), mcpServers=[])
    assert json.loads(cake.stdout.readline())["error"]["code"] == -32700
    session = json.loads(cake.stdout.readline())["result"]["sessionId"]
    odd = call("Read", path="\ud800")
    model.script(["\udc80", odd], bash(">started; sleep 600"))
    send("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "Go"}])
    wait_until((repo / "started").exists)
    started = psutil.Process(cake.pid).children(recursive=True)
    stdout, stderr = cake.communicate(timeout=60)
    assert cake.returncode == 0 and set(stderr) == {"!"}
    for line in stdout.splitlines():
        assert json.dumps(json.loads(line), ensure_ascii=False).encode()
    wait_until(lambda: all(map(is_gone, started)))


async def test_what_is_missing_is_an_error_that_the_editor_can_show(repo, user, model):
    async with editor_with(
        env={"SCRIPTED_API_KEY": "", "DOCKER_HOST": f"unix://{user.home}/none"}
    ) as editor:
        for folder, cause in (
            (repo, "SCRIPTED_API_KEY"),
            (".", "absolute"),
            ("/no", "not a folder"),
        ):
            with pytest.raises(RequestError, match=cause):
                await editor.new(folder)
        user.use_model(model, api_key_env="HOME")
        user.configure(sandbox={"backend": "docker", "image": "cake.test/absent"})
        with pytest.raises(RequestError, match=r"(?i)docker"):
            await editor.new(repo)


def test_without_the_extra_the_first_request_is_told_so(user):
    folder = write(user.home / "bare/sitecustomize.py", "import sys; sys.modules['acp'] = None")
    request = json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize"})
    done = user.cake("acp", input=request, env={"PYTHONPATH": str(folder.parent)}, expect=3)
    assert "`acp` extra" in json.loads(done.stdout)["error"]["message"]
    assert "editor's agent settings" in user.cake("acp", expect=3).stderr


def test_the_typescript_sdk_drives_it(repo, user, model):
    require(shutil.which("npm"), "npm")
    root = subprocess.check_output(["npm", "root", "--global"], text=True).strip()
    package = Path(root, "@agentclientprotocol/sdk")
    require(package.exists(), "npm install --global @agentclientprotocol/sdk")
    entry = json.loads((package / "package.json").read_text())["exports"]["."]["import"]
    model.judge = lambda asked: block()
    model.script([bash("touch ran"), call("Write", path="a", content="text")])
    script = Path(__file__).with_name("client.mjs")
    done = subprocess.run(["node", script, package / entry, CAKE], capture_output=True, text=True)
    # The SDK checks each message against the schema, and complains on stderr.
    assert (done.returncode, done.stderr) == (0, "")
    seen = json.loads(done.stdout)
    assert (seen["stop"], seen["modes"]) == ("end_turn", ["plan", "direct", "staged"])
    assert seen["options"][0] == "reject_once" and (repo / "ran").exists()
    assert {"type": "diff", "path": f"{repo}/a", "newText": "text"} in [
        part for u in seen["updates"] if "toolCallId" in u for part in u.get("content", ())
    ]
    assert "user_message_chunk" in {update["sessionUpdate"] for update in seen["updates"]}
