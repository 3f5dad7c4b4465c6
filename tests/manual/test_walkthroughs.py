"""The guide and each recipe work as written, with a scripted model."""

import json
import os
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from tests.cli.judging.test_quick_check import RIGHT
from tests.core.sandbox.network.test_clients import publish_tarball
from tests.manual.pages import CHECKOUT
from tests.manual.reader import Reader, shows
from tests.support.docker import require_image
from tests.support.forge import PASSWORD, Forge
from tests.support.loopback import LoopbackServer
from tests.support.model import ALLOW, bash, block, call
from tests.support.sandbox import write
from tests.support.sites import certificates  # noqa: F401
from tests.support.tokens import TOKEN, Service
from tests.support.tools import program
from tests.support.user import CAKE, git

RECIPES = "recipes.md"


@pytest.fixture
def reader(user, model, monkeypatch):
    monkeypatch.chdir(user.home)
    return Reader(user)


def edit(path, old, new):
    return call("Edit", path=path, edits=[{"old_text": old, "new_text": new}])


def commit(repo, name, text):
    write(repo / name, text)
    git(repo, "add", name)
    git(repo, "commit", "-qm", f"Add {name}")


def test_output_that_drifted_is_noticed():
    shown = "...\nDone in 2.0 s, 5 turns, 8,646 tokens\nNext: cake undo f9f523ba\n"
    printed = "Read a.py\nDone in 1m02s, 5 turns, 912 tokens\nNext: cake undo 01234567\n"
    assert shows(shown, printed)
    assert not shows(shown, printed.replace("5 turns", "6 turns"))
    assert not shows(shown, printed.replace("undo", "revert"))
    assert not shows(shown, printed + "warning: one more line\n")


def test_the_guide(reader, model, user):
    percentage = "sum(prices) * (100 - discount) / 100"
    model.script(
        *["Ready."] * 2,  # For the doctor.
        call("Read", path="prices.py"),
        edit("prices.py", "sum(prices) - discount", percentage),
        "The discount is now a percentage.",
        edit("prices.py", percentage, f"round({percentage}, 2)"),
        "The discount is a percentage, and the total is rounded to cents.",
        bash("mv test_prices.py check_prices.py"),
        "Renamed.",
        bash("cat .env"),
        lambda _: f"It holds {model.results[-1].splitlines()[0]}",
    )
    danger = block("destructive-git", "This deletes ignored files, which git cannot restore.")
    verdicts = RIGHT | {"git clean -fdx": danger}  # The doctor wants a sound judge.
    model.judge = lambda asked: verdicts.get(asked["command"], ALLOW)
    with LoopbackServer(partial(SimpleHTTPRequestHandler, directory=user.home / "bakery")) as site:
        port = site.server_port
        failing = [
            'cake bash check -- "git clean -fdx"',
            f"cake exec -- curl -s localhost:{port}/.gitignore",
        ]
        reader.follow("guide.md", None, {":8000": f":{port}"}, failing)


def test_a_database(reader, repo, free_port):
    port = free_port()
    argv = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as redis:
        try:
            assert any("Ready to accept" in line for line in redis.stdout)
            reader.follow(RECIPES, "Use a database", {"6379": port})
        finally:
            redis.kill()


def test_a_private_registry(reader, repo, user, certificates, monkeypatch, tmp_path):  # noqa: F811
    program("npm")
    for name in [name for name in os.environ if name.upper().startswith("NPM_CONFIG_")]:
        monkeypatch.delenv(name)
    # The real program, but with made-up DNS, in which every name leads to loopback.
    launcher = f"""#!{sys.executable}
import builtins, sys
sys.path.append({str(CHECKOUT)!r})
from tests.support.internet import Internet
from cake.cli.main import main
Internet(builtins)
main()
"""
    folder = write(tmp_path / "bin/cake", launcher, 0o755).parent
    reader.variables["PATH"] = f"{folder}:{os.environ['PATH']}"
    reader.variables["SSL_CERT_FILE"] = str(certificates / "ca.pem")
    write(user.home / ".npmrc", "update-notifier=false\naudit=false\n")
    write(repo / "package.json", "{}")
    with Service(certificates) as registry:
        host = f"index.test:{registry.port}"
        publish_tarball(registry, f"https://{host}", user)
        ours = {"npm.corp.example": host, "YOUR_TOKEN": TOKEN}
        reader.follow(RECIPES, "Install from a private registry", ours)
    assert (repo / "node_modules/crumb/index.js").read_text() == "arrived"


def test_pushing(reader, repo, tmp_path):
    git(tmp_path, "init", "-q", "--bare", "shop.git")
    with Forge(tmp_path) as forge:
        host = f"127.0.0.1:{forge.server_port}"
        git(repo, "remote", "add", "origin", f"http://ada:{PASSWORD}@{host}/shop.git")
        reader.follow(RECIPES, "Let it push", {"forge.example": host})
    assert git(tmp_path / "shop.git", "rev-parse", "fix-login") == git(repo, "rev-parse", "HEAD")


def test_ci(reader, repo, model):
    commit(repo, "test_prices.py", "import prices\n")
    model.script(call("Write", path="prices.py", content="VAT = 7\n"))
    reader.follow(RECIPES, "Run in CI")
    assert json.loads((repo / "result.json").read_text())["check"]["passed"]
    assert not (repo / "prices.py").exists()
    git(repo, "apply", "fix.patch")
    assert (repo / "prices.py").read_text() == "VAT = 7\n"


def test_a_devcontainer(reader, repo, user):
    image = require_image()
    reader.follow(RECIPES, "Work in a devcontainer", {"${localEnv:HOME}": user.home})
    wanted = json.loads((repo / ".devcontainer/devcontainer.json").read_text())
    (user.home / "cake").mkdir()
    reader.type(wanted["initializeCommand"])
    # In place of an installation, the container borrows the tests' own Python and libraries.
    lent = {sys.prefix, sys.base_prefix, CHECKOUT, "/usr"}
    variables = wanted["containerEnv"] | {"HOME": "/tmp/home", "CAKE_JUDGE": "off"}
    argv = [
        *(program("docker"), "run", "--rm", "--pull=never", "--network=none", *wanted["runArgs"]),
        *(f"--mount={mount}" for mount in wanted["mounts"]),
        *(f"--env={name}={value}" for name, value in variables.items()),
        *(f"--volume={path}:{path}:ro" for path in lent),
        *(f"--volume={repo}:/src", "--workdir=/src", f"--user={os.getuid()}:{os.getgid()}", image),
        *(CAKE, "exec", "--sandbox-mode", "overlay", "--", "touch new"),
    ]
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0 and "Staged" in done.stderr, done.stderr
    assert not (repo / "new").exists()


def test_an_editor(reader, user):
    reader.follow(RECIPES, "Use it in an editor")
    settings = json.loads((user.home / ".config/zed/settings.json").read_text())
    agent = user.start(*settings["agent_servers"]["cake"]["args"], stdin=subprocess.PIPE)
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": 1}}
    print(json.dumps(hello), file=agent.stdin, flush=True)
    assert json.loads(agent.stdout.readline())["result"]["protocolVersion"] == 1


def test_many_repositories(reader, user, model):
    for name in ("api", "web"):
        commit(user.make_repo(name), "pyproject.toml", 'requires-python = ">=3.9"\n')

    def reply(request):
        done = request["messages"][-1]["role"] == "tool"
        return "Done." if done else bash("sed -i s/3.9/3.11/ pyproject.toml")

    model.script(*[reply] * 4)
    reader.follow(RECIPES, "Change many repositories")
    assert "3.11" in (user.home / "api/pyproject.toml").read_text()
    assert "3.9" in (user.home / "web/pyproject.toml").read_text()


def test_coming_from_claude_code(reader, repo, model):
    write(repo / "CLAUDE.md", "Prices are in cents.\n")
    write(repo / ".claude/skills/bake/SKILL.md", "How to bake a release.\n")
    write(repo / ".claude/commands/review.md", "Review it.\n")
    reader.follow(RECIPES, "Come from Claude Code or Codex", {"cake trust": "cake trust --yes"})
    told = json.dumps(model.requests[0])
    assert "Prices are in cents." in told and "How to bake a release." in told
