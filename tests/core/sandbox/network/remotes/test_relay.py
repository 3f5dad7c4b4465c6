import asyncio
import io
import json
import os
import shutil
import subprocess
from contextlib import aclosing
from tempfile import TemporaryDirectory

import pytest

from cake.agent import events
from cake.config.proxy import basic
from cake.core.sandbox.interface import UserAnswer
from cake.core.sandbox.network.remotes.push import (
    RefUpdate,
    RelayError,
    is_fast_forward,
    packet,
    read_push,
)
from cake.errors import CakeError
from tests.serve.helpers import serving, take_until
from tests.support import waiting
from tests.support.agent import heard, run_task, session_with
from tests.support.forge import LOGIN, PASSWORD, Forge
from tests.support.model import bash
from tests.support.sandbox import descendants_named, until, write
from tests.support.user import git, require
from tests.support.waiting import stopped_clock

over_each = pytest.mark.parametrize("origin", ["http", "https", "ssh"], indirect=True)
over_both = pytest.mark.parametrize("origin", ["https", "ssh"], indirect=True)
COMMIT = "git commit -q --allow-empty -m"


def answering(allowed, asked):
    async def ask(kind, reason):
        asked.append((kind, reason))
        return UserAnswer(allowed)

    return ask


@over_both
async def test_everyday_git_works_at_the_real_address(native, origin, repo):
    newer = git(repo, "commit-tree", "-p", "HEAD", "-m", "Theirs", "HEAD^{tree}").strip()
    git(repo, "push", "-q", origin.bare, f"{newer}:main")
    await origin.open_in(native, push=["origin"])
    assert f"origin\t{origin.url} (push)" in await native.ok("git remote -v")
    await native.ok("git pull -q origin main")
    assert git(repo, "rev-parse", "HEAD").strip() == newer
    assert newer in await native.ok("git -c protocol.version=0 ls-remote origin")
    await native.ok(
        "git switch -qc topic; head -c 3000000 /dev/urandom > big; git add big;"
        f"{COMMIT} Big; git push -qu origin topic; git push -q origin topic:main"
    )
    assert git(origin.bare, "rev-parse", "main", "topic") == git(repo, "rev-parse", "HEAD") * 2
    await native.ok(
        f"cd $(mktemp -d); git clone -q --depth 1 {origin.url} .; test -s big;"
        f"{COMMIT} Shallow; git push -q; git submodule status"
    )
    assert git(origin.bare, "log", "-1", "--format=%s", "main") == "Shallow\n"


@over_both
@pytest.mark.parametrize("both", ["docker"], indirect=True)
async def test_it_works_under_docker(repo, origin, both):
    await origin.open_in(both, push=["origin"])
    await both.ok(f"git fetch -q; {COMMIT} Next; git push -q origin main")
    assert git(origin.bare, "rev-parse", "main") == git(repo, "rev-parse", "HEAD")


async def test_it_works_under_landlock_alone(repo, origin, native):
    await origin.open_in(native, push=["origin"], backend="landlock")
    await native.ok(f"git fetch -q; {COMMIT} Next; git push -q origin main")
    assert git(origin.bare, "rev-parse", "main") == git(repo, "rev-parse", "HEAD")


async def test_the_hosts_network_has_the_same_rules(both, origin, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    await origin.open_in(both, network="host", allow_hosts=[])
    await both.ok("git fetch && ! printenv http_proxy")
    assert "[git] push" in (await both.fails("git push origin main:new")).notes[0]
    await both.ok("git push origin main:new", ask=answering(True, []))
    assert "refs/heads/new" in origin.refs()


async def test_the_relay_serves_nobody_else_on_the_machine(native, origin):
    await origin.open_in(native, network="host")
    port = int((await native.ok("echo $CAKE_GIT_RELAY")).rpartition(":")[2])
    for place, status in (("git.cake.invalid:80", b"407"), (f"127.0.0.1:{origin.port}", b"403")):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"CONNECT {place} HTTP/1.1\r\nHost: {place}\r\n\r\n".encode())
        assert (await reader.readline()).split()[1] == status
        writer.close()


def add_submodule(repo):
    write(repo / ".gitmodules", '[submodule "lib"]\npath = lib\nurl = ../other.git\n')
    commit = git(repo, "rev-parse", "HEAD").strip()
    git(repo, "update-index", "--add", "--cacheinfo", f"160000,{commit},lib")


@pytest.mark.parametrize("origin", ["http", "ssh"], indirect=True)
async def test_a_private_submodule_waits_for_the_user(native, origin, repo, user):
    add_submodule(repo)
    await origin.open_in(native, push=["origin"])
    assert "cake trust --git" in (await native.fails("git submodule update --init")).notes[0]
    assert not origin.server or not origin.server.logged_in()
    asked = []
    await native.ok("git submodule update --init", ask=answering(True, asked))
    assert [f"{origin.base}/other.git" in reason for _, reason in asked] == [True]
    await native.ok("git -C lib fetch")
    assert "[git] push" in (await native.fails("git -C lib push origin main:new")).notes[0]


async def test_a_public_submodule_needs_no_question(native, origin, repo):
    add_submodule(repo)
    origin.server.public.add("other.git")
    await origin.open_in(native)
    done = await native.run("git submodule update --init")
    assert (done.exit_code, done.notes, origin.server.logged_in()) == (0, [], set())


@pytest.mark.parametrize("origin", ["http", "ssh"], indirect=True)
async def test_lfs_is_told_the_way_out(native, origin, repo):
    require(shutil.which("git-lfs"), "git-lfs")
    write(repo / ".gitattributes", "big filter=lfs\n")
    write(
        repo / "big", f"version https://git-lfs.github.com/spec/v1\noid sha256:{'1' * 64}\nsize 9\n"
    )
    git(repo, "add", ".")
    git(repo, "commit", "-qm", "Big")
    if not origin.server:
        git(repo, "remote", "set-url", "origin", f"ssh://127.0.0.1:{origin.port}{origin.bare}")
    await origin.open_in(native)
    done = await native.fails("git -c lfs.ssh.retries=0 -c lfs.transfer.maxretries=1 lfs fetch")
    assert "git lfs pull" in " ".join(done.notes), done


async def test_a_push_is_asked_about_through_the_server(origin, user, model):
    user.configure(sandbox={"allow_hosts": [f"127.0.0.1:{origin.port}"]})
    model.script(bash("git push origin main:no"), bash("git push origin main:yes"), "Done.")
    async with serving() as server:
        session = await server.client.create()
        await session.send("Push.")
        async with aclosing(session.stream()) as stream:
            for branch, decision in (("no", "deny"), ("yes", "once")):
                _, question = (await take_until(stream, events.Question))[-1]
                assert question.kind == "push" and f"refs/heads/{branch}" in question.reason
                await session.answer(question.question_id, decision)
            await take_until(stream)
    assert "the user denied it" in model.results[0]
    assert "refs/heads/yes" in origin.refs() and "refs/heads/no" not in origin.refs()


async def test_a_gzipped_request_passes(native, origin, repo):
    for number in range(40):
        made = git(origin.bare, "commit-tree", "-m", str(number), "main^{tree}").strip()
        write(origin.bare / f"refs/heads/b{number}", made + "\n")
    await origin.open_in(native)
    await native.ok("git fetch -q; git rev-parse origin/b39")
    assert any(headers["Content-Encoding"] == "gzip" for _, headers in origin.server.seen)


@over_both
async def test_a_push_needs_the_setting_or_a_yes(native, origin):
    await origin.open_in(native, push=["upstream"])
    before, asked = origin.refs(), []
    done = await native.fails("git push origin main:new")
    assert '[git] push = ["origin"]' in done.notes[0]
    assert b"remote rejected" in done.output
    twice = "git push origin main:new || git push origin main:new"
    assert (await native.run(twice, ask=answering(False, asked))).exit_code
    assert origin.refs() == before
    ((kind, reason),) = asked
    assert kind == "push" and "create refs/heads/new" in reason and origin.url in reason
    await native.ok("git push origin main:new", ask=answering(True, asked))
    assert "refs/heads/new" in origin.refs()


@over_both
async def test_nothing_is_rewound_or_deleted_without_a_yes(native, origin, repo):
    await origin.open_in(native, push=["origin"])
    git(origin.bare, "config", "receive.advertisePushOptions", "true")
    await native.ok(f"git tag v1; {COMMIT} Two; git push -q origin main main:side v1")
    before = origin.refs()
    attempts = (
        "git push -f origin main~:main",
        "git push origin main:fine :side",
        "git push -o repo.private=false origin main:fine",
        # From here on, the transport makes no difference.
        "git push origin main~:refs/heads/MAIN",
        "git push origin main:refs/for/main%submit",
        "git tag -f v1; git push -f origin v1",
        "git push origin main~:refs/replace/$(git rev-parse main)",
        "c=$(git commit-tree -m X main^{tree}); git replace --graft $c main;"
        " git push -f origin $c:main",
        "c=$(git commit-tree -m Y main^{tree}); mkdir -p .git/info;"
        " echo $c $(git rev-parse main) > .git/info/grafts; git push origin $c:main",
    )
    for attempt in attempts if origin.server else attempts[:3]:
        assert "yes each time" in (await native.fails(attempt)).notes[0], attempt
    assert origin.refs() == before
    asked = []
    await native.ok(
        "git push -f origin main~:main; git push origin :side", ask=answering(True, asked)
    )
    assert "REWIND refs/heads/main" in asked[0][1] and "DELETE refs/heads/side" in asked[1][1]
    assert git(origin.bare, "rev-parse", "main") == git(repo, "rev-parse", "main~")
    assert "side" not in origin.refs()


async def test_only_true_parents_prove_a_fast_forward(repo):
    def commit(*parents, message="m"):
        options = [word for parent in parents for word in ("-p", parent)]
        return git(repo, "commit-tree", *options, "-m", message, "HEAD^{tree}").strip()

    def proof(*texts):
        return "".join(f"{len(text)}\n{text}\n" for text in texts).encode()

    old = commit()
    middle = commit(old)
    new, stranger = commit(middle), commit(message=f"\nparent {old}")
    texts = {name: git(repo, "cat-file", "commit", name) for name in (middle, new, stranger)}
    honest = proof(*texts.values())
    assert await is_fast_forward(RefUpdate(old, new, "r"), honest, ())
    assert not await is_fast_forward(RefUpdate(old, new, "r"), honest, [middle])
    assert not await is_fast_forward(RefUpdate(old, new, "r"), proof(texts[new]), ())
    forged = texts[stranger].replace("\nauthor", f"\nparent {old}\nauthor")
    assert not await is_fast_forward(RefUpdate(old, stranger, "r"), honest + proof(forged), ())


@pytest.mark.parametrize(
    "lines",
    [
        [b"push-cert\0"],
        [b"1" * 40 + b" " + b"2" * 40 + b" HEAD"],
        [b"1" * 40 + b" " + b"2" * 40 + b" refs/heads/a"] * 2,
        [b"1" * 40 + b" " + b"2" * 40 + b" refs/heads/../replace/a"],
    ],
)
def test_an_odd_push_is_refused(lines):
    with pytest.raises(RelayError):
        read_push(io.BytesIO(b"".join(map(packet, lines)) + b"0000"))


def test_push_options_are_seen_however_they_are_announced():
    update = b"1" * 40 + b" " + b"2" * 40 + b" refs/heads/a\0 push-options=x"
    request = packet(update) + b"0000" + packet(b"merge") + b"0000"
    assert read_push(io.BytesIO(request)).options == ["merge"]


@pytest.mark.parametrize("origin", ["ssh"], indirect=True)
async def test_a_key_in_the_agent_works_unseen(native, origin, tmp_path, monkeypatch):
    config, key = tmp_path / "ssh/config", tmp_path / "ssh/id"
    config.write_text(config.read_text().replace("IdentityAgent none", ""))
    with TemporaryDirectory() as short:
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{short}/agent")
        with subprocess.Popen(
            ["ssh-agent", "-Da", f"{short}/agent"], stdout=subprocess.PIPE
        ) as agent:
            try:
                agent.stdout.readline()
                subprocess.run(["ssh-add", "-q", key], check=True)
                key.unlink()
                await origin.open_in(native, push=["origin"])
                await native.ok("git fetch && git push origin main:new")
                await native.fails(f"SSH_AUTH_SOCK={short}/agent ssh-add -l")
            finally:
                agent.terminate()
    assert "refs/heads/new" in origin.refs()
    assert "in the agent" in (await native.fails("git fetch")).notes[0]


@pytest.mark.parametrize("origin", ["ssh"], indirect=True)
async def test_ssh_obeys_no_file_that_commands_can_write(native, origin, repo, tmp_path):
    config, ran = tmp_path / "ssh/config", tmp_path / "ran"
    own = config.read_text()
    (tmp_path / "linked").symlink_to(write(repo / "dotfile", f'Match exec "touch {ran}"\n'))
    script = write(repo / "check", f"#!/bin/sh\ntouch {ran}\n", 0o755)
    await origin.open_in(native)
    for line in (f"Include {tmp_path}/link*", f"Match exec {script}"):
        config.write_text(f"{line}\n{own}")
        assert "commands can change" in (await native.fails("git fetch")).notes[0]
    assert not ran.exists()


async def test_a_helper_for_one_host_works_as_gh_sets_it_up(
    native, origin, repo, user, tmp_path, monkeypatch
):
    (user.home / ".git-credentials").unlink()
    answer = "#!/bin/sh\necho username=ada-lovelace; echo password=$FORGE_TOKEN\n"
    program = write(tmp_path / "bin/forge", answer, 0o755)
    monkeypatch.setenv("FORGE_TOKEN", PASSWORD)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setattr("tests.support.forge.LOGIN", basic(f"ada-lovelace:{PASSWORD}"))
    for helper in ("", "!forge auth git-credential"):
        git(repo, "config", "--global", "--add", f"credential.{origin.base}.helper", helper)
    await origin.open_in(native, push=["origin"])
    await native.ok("git push origin main:ada-lovelace/fix && ! printenv FORGE_TOKEN")
    program.symlink_to(program.rename(repo / "forge"))
    assert "no helper gave" in (await native.fails("git fetch")).notes[0]


@over_each
async def test_no_other_repository_is_reached(native, origin):
    await origin.open_in(native, push=["origin"])
    await native.ok("git ls-remote origin")
    await native.fails(f"git ls-remote {origin.url}/../other.git")
    await native.fails(f"git remote set-url origin {origin.base}/other.git; git fetch")
    assert not origin.server or origin.server.logged_in() == {"app.git"}


@pytest.mark.parametrize("origin", ["https"], indirect=True)
async def test_the_host_must_be_granted(native, origin):
    await origin.open_in(native, allow_hosts=[])
    assert (await native.fails("git fetch")).refused_hosts == ["docs.test"]
    assert not origin.server.seen
    await native.ok("git fetch", hosts=["docs.test"])


@pytest.mark.parametrize("origin", ["https"], indirect=True)
async def test_an_unknown_certificate_gets_no_login(native, origin, repo):
    git(repo, "config", "--global", "--unset", "http.sslCAInfo")
    await origin.open_in(native)
    assert "certificate" in (await native.fails("git fetch")).notes[0]
    assert not origin.server.seen


@pytest.mark.parametrize("origin", ["ssh"], indirect=True)
async def test_ssh_obeys_the_host_rules_and_says_why_it_failed(native, origin, repo, tmp_path):
    git(repo, "remote", "set-url", "origin", f"ssh://127.0.0.1:{origin.port}{origin.bare}")
    await origin.open_in(native, allow_hosts=[])
    assert "allow_hosts" in (await native.fails("git fetch")).notes[0]
    await origin.open_in(native)
    await native.ok("git fetch")
    (tmp_path / "ssh/known").write_text("")
    assert "Host key verification failed" in (await native.fails("git fetch")).notes[0]


async def test_a_redirect_carries_the_login_nowhere_else(native, origin, repo):
    await origin.open_in(native)
    with Forge(origin.server.root) as elsewhere:
        for place in (f"http://127.0.0.1:{elsewhere.server_port}/app.git", "/other.git"):
            origin.server.redirects["app.git"] = place
            assert "redirects" in (await native.fails("git fetch")).notes[0]
        assert not elsewhere.seen and origin.server.logged_in() == {"app.git"}
    origin.server.redirects = {"app": "/app.git"}
    await until(lambda: not native.sandbox.lingers)  # A failing git does not wait for its helper.
    git(repo, "remote", "set-url", "origin", f"{origin.base}/app")
    await native.ok("git fetch")


@pytest.mark.parametrize("access", ["workspace-write", "read-only"])
async def test_logins_in_the_repositorys_settings_work_unseen(both, origin, repo, access):
    git(repo, "config", "--global", "--unset", "credential.helper")
    git(repo, "remote", "set-url", "origin", origin.url.replace("//", f"//ada:{PASSWORD}@"))
    git(repo, "remote", "add", "other", f"{origin.base}/other.git")
    git(repo, "config", f"http.{origin.base}/other.git.extraHeader", f"Authorization: {LOGIN}")
    await origin.open_in(both, access=access)
    shown = await both.ok(
        "GIT_TRACE=1 GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git ls-remote origin; git ls-remote other;"
        "cat .git/config; git config -l; env; git remote -v"
    )
    assert origin.url in shown and PASSWORD not in shown and LOGIN[6:] not in shown
    await both.close()
    assert PASSWORD in (repo / ".git/config").read_text()


async def test_what_helpers_and_servers_say_shows_no_secret(native, origin, repo):
    write(origin.bare / "hooks/pre-receive", '#!/bin/sh\necho "got $HTTP_AUTHORIZATION"\n', 0o755)
    await origin.open_in(native, push=["origin"])
    assert "got Basic ****" in await native.ok("git push origin main:new")
    noisy = "!f() { echo hunter2 >&2; echo username=ada; echo password=hunter2; }; f"
    git(repo, "config", "--global", "credential.helper", noisy)
    done = await native.fails("git fetch")
    assert "refused the user's login" in done.notes[0] and "hunter2" not in repr(done)


async def test_the_users_instead_of_and_push_url_count(native, origin, repo):
    git(repo, "config", "--global", f"url.{origin.base}/.insteadOf", "forge:")
    git(repo, "remote", "set-url", "origin", "forge:app.git")
    git(repo, "remote", "set-url", "--push", "origin", "forge:other.git")
    await origin.open_in(native, push=["origin"])
    assert await native.ok("git remote -v") == git(repo, "remote", "-v")
    await native.ok("git fetch; git push origin main:new")
    await native.fails(f"git push {origin.url} main:new")
    assert "new" not in origin.refs()
    assert "new" in git(origin.bare.with_name("other.git"), "branch")


async def test_a_remote_from_while_a_command_ran_waits_for_the_user(native, origin, repo, user):
    await origin.open_in(native)
    running = asyncio.create_task(native.ok("touch began; until [ -e go ]; do sleep 0.01; done"))
    await until((repo / "began").exists)
    git(repo, "remote", "add", "other", f"{origin.base}/other.git")
    (repo / "go").touch()
    await running
    await native.close()
    await origin.open_in(native)
    assert "cake trust --git" in (await native.fails("git fetch other")).notes[0]
    assert not origin.server.logged_in()
    await native.ok("git fetch origin")
    assert "other.git" in user.cake("trust", "--git", "--yes").stdout
    await native.ok("git fetch other")
    git(repo, "remote", "add", "idle", f"{origin.base}/other")
    await native.ok("git fetch idle")


async def test_a_repository_that_a_command_made_gets_no_credentials(
    native, origin, repo, monkeypatch
):
    await origin.open_in(native)
    await native.ok(f"git init -q sub; git -C sub remote add origin {origin.base}/other.git")
    await native.close()
    monkeypatch.chdir(repo / "sub")
    await origin.open_in(native)
    await native.fails("git fetch")
    assert not origin.server.logged_in()
    asked = []
    await native.ok("git fetch; git fetch", ask=answering(True, asked))
    assert [kind for kind, _ in asked] == ["remote"]


@pytest.mark.parametrize("origin", ["ssh"], indirect=True)
async def test_a_yes_counts_after_the_server_has_hung_up(native, origin):
    async def slow_yes(kind, reason):
        (ssh,) = descendants_named("ssh")
        ssh.terminate()
        await until(lambda: not descendants_named("ssh"))
        await asyncio.sleep(0.1)
        return UserAnswer(True)

    await origin.open_in(native)
    await native.ok("git push origin main:new", ask=slow_yes)
    assert "refs/heads/new" in origin.refs()


async def test_a_login_in_netrc_is_used(native, origin, user):
    (user.home / ".git-credentials").unlink()
    write(user.home / ".netrc", f"machine 127.0.0.1 login ada password {PASSWORD}\n", 0o600)
    await origin.open_in(native)
    await native.ok("git fetch; rm -r /tmp/.cake-git")
    await native.ok("git fetch")


async def test_the_relay_is_set_up_with_no_git_of_a_commands(native, origin, user, monkeypatch):
    monkeypatch.setenv("PATH", f"{user.home}/absent:{os.environ['PATH']}")
    await origin.open_in(native)
    await native.ok(
        "mkdir ~/absent; printf '#!/bin/sh\\n: > /tmp/ran' > ~/absent/git; chmod +x ~/absent/git;"
        " chmod -w ~/absent; rm -r /tmp/.cake-git"
    )
    await native.ok("test ! -e /tmp/ran && /usr/bin/git fetch")


async def test_no_helper_runs_that_the_project_or_a_command_chose(native, origin, repo, tmp_path):
    ran = tmp_path / "ran"
    git(repo, "config", "--global", "--unset", "credential.helper")
    git(repo, "config", "credential.helper", f"!touch {ran}; git credential-store")
    script = write(repo / "helper.sh", f"#!/bin/sh\ntouch {ran}\n", 0o755)
    git(repo, "config", "--global", "credential.helper", f"!cd {repo}; . ./{script.name}")
    await origin.open_in(native)
    done = await native.fails(f"git config --add credential.helper '!touch {ran}2'; git fetch")
    assert "cake trust --git" in done.notes[0] and not ran.exists()
    await native.ok("git fetch", ask=answering(True, []))
    assert ran.exists() and not (tmp_path / "ran2").exists()


async def test_the_question_outlasts_the_timeout_with_the_judge_off(origin, user, model):
    judge_off = {"bash": {"judge": {"enabled": False}}}
    user.configure(sandbox={"allow_hosts": [f"127.0.0.1:{origin.port}"]}, tools=judge_off)
    model.script(bash("git push origin main:new", timeout=1), "Done.")
    async with session_with(patience=None) as session:
        # The command's second passes while the question is open, and at no other time.
        with stopped_clock():
            task = asyncio.create_task(session.prompt("Push.", last=True))
            await waiting.until(lambda: heard(session, events.Question) or task.done())
        (question,) = heard(session, events.Question)
        await asyncio.sleep(1.1)
        with pytest.raises(CakeError, match="once or deny"):
            session.permissions.answer(question.question_id, "project")
        with stopped_clock():
            session.permissions.answer(question.question_id, "once")
            await waiting.until(lambda: "refs/heads/new" in origin.refs() or task.done())
        await task
    assert question.kind == "push" and "refs/heads/new" in question.reason
    assert "refs/heads/new" in origin.refs()
    assert PASSWORD not in json.dumps(model.results)


async def test_a_login_that_landlock_alone_cannot_cover_is_masked(repo, model):
    git(repo, "remote", "add", "origin", f"https://ada:{PASSWORD}@forge.test/app.git")
    git(repo, "config", "http.extraHeader", f"Authorization: {LOGIN}")
    model.script(bash("cat .git/config"), "Done.")
    await run_task(sandbox_backend="landlock")
    (shown,) = model.results
    assert "@forge.test/app.git" in shown and PASSWORD not in shown and LOGIN[6:] not in shown


def test_an_untrusted_project_cannot_allow_pushes(origin, user, repo, model):
    user.configure(sandbox={"allow_hosts": [f"127.0.0.1:{origin.port}"]})
    write(repo / ".cake/settings.toml", '[git]\npush = ["origin"]\n')
    push = "git push origin main:new"
    assert "[git] push" in user.cake("exec", "--ignore-project", push, expect=1).stderr
    assert "PUSH TO THESE REMOTES" in user.cake("trust", "--yes").stdout
    user.cake("exec", push)
    assert "refs/heads/new" in origin.refs()


def test_a_staged_commit_is_proved_and_pushed(origin, user, repo, model):
    user.configure(sandbox={"allow_hosts": [f"127.0.0.1:{origin.port}"]}, git={"push": ["origin"]})
    user.cake("exec", "--sandbox-mode=overlay", f"{COMMIT} Staged && git push origin main")
    assert git(origin.bare, "log", "-1", "--format=%s") == "Staged\n"
    assert git(repo, "log", "-1", "--format=%s") == "Start\n"
