"""Each wall is named when it is the cause, and only then."""

import os
import socket

import pytest

from tests.support.sandbox import write
from tests.support.user import git


async def said(box, script):
    return " ".join((await box.run(script)).notes)


async def expect(box, cases):
    """Maps each script to what its notes must hold, or to None for no note."""
    found = {script: await said(box, script) for script in cases}
    wrong = {
        script: notes
        for script, notes in found.items()
        if (cases[script] not in notes if cases[script] else notes)
    }
    assert not wrong, "\n".join(f"{script} -> {notes!r}" for script, notes in wrong.items())


async def test_a_file_that_is_not_shown(mounted_box, repo, user, tmp_path):
    for path in (user.home / "my notes.txt", user.home / "a.csv", repo.with_name("other") / "a"):
        write(path)
    write(repo / "private/a")
    (repo / "linked").symlink_to(user.home / "a.csv")
    await mounted_box.open(hide=["/private/"])
    scripts = [
        *("cat ~/a.csv", "cat ~/a.csv | head", "cat ~/a.csv 2>/dev/null || true", "ls ~", "ls .."),
        *("cat ~/'my notes.txt'", "[ -f $HOME/a.csv ] && echo yes; true", "cat ./linked"),
        *("cd ../other", "git -C ../other status", "git clone ../other copy", "ls /tmp"),
        f"cat {write(tmp_path / 'decoy')}",
        "python3 -c \"import os; print('config', os.path.expanduser('~/a.csv'), 'does not exist');"
        ' exit(1)"',
    ]
    hidden = ["cat private/a", "ls private", "grep -r x private/ || true"]
    await expect(
        mounted_box, dict.fromkeys(scripts, "--add-dir") | dict.fromkeys(hidden, "[sandbox] hide")
    )


async def test_no_note_depends_on_the_hosts_files(mounted_box, repo, user):
    decoy = user.home / "docs/decoy"
    await mounted_box.ok(f"ln -s {decoy.parent} ~/planted; ln -s {decoy.parent} planted")
    scripts = [f"cat {decoy}", "test -e ~/planted/decoy", "cat planted/decoy", f"ls {decoy}; true"]
    await mounted_box.ok("sleep 0.05")
    before = [await said(mounted_box, script) for script in scripts]
    write(decoy)
    assert [await said(mounted_box, script) for script in scripts] == before
    assert f"If {decoy} is on the user's machine" in before[0]


async def test_what_fails_outside_too_gets_no_note(current_box, repo, user):
    write(repo / "plain.sh")
    write(repo / "sub/a")
    write(repo / "old.log", f"cat: {user.home}/gone: No such file or directory\n")
    scripts = [
        *("cat missing.txt", "./plain.sh", "cat /usr/share/missing", "cd sub && cat ../missing"),
        *("cat old.log", "echo ~/a ../b", "grep /api/users README.md", "cat /etc/missing.conf"),
        "echo 'GET /api/users: 404 not found'; false",
        "echo 'ERROR: permission denied for table users'; false",
        "echo 'umount: /mnt/disk: Device or resource busy'; false",
        "echo a > locked.txt; chmod 0 locked.txt; cat locked.txt",
        "mkdir -p ~/.cache/x; echo a > ~/.cache/x/a; cat $(mktemp)",
        *("git commit -q --allow-empty -m 'see ~/x'", "git config --global user.name"),
    ]
    if current_box.backend == "landlock":
        scripts.append(f"cat {user.home}/missing")
    else:
        scripts.append("echo a > /tmp/a; cat /tmp/a")
    if current_box.backend != "docker":
        scripts += ["no-such-program", *(["touch /usr/share/new"] if os.geteuid() else [])]
    await expect(current_box, dict.fromkeys(scripts))


async def test_a_read_only_sandbox_is_not_blamed_for_a_mode(current_box, repo):
    write(repo / "plain.sh")
    await current_box.open("read-only")
    await expect(current_box, {"./plain.sh": None, "echo a > plain.sh": "workspace-write"})


async def test_a_write_that_stays_private(mounted_box, repo):
    write(repo / "setup.sh", "echo a > $HOME/report.txt; mkdir -p $HOME/.tool")
    write(repo / "npm", "#!/bin/sh\n", 0o755)
    scripts = [
        *("git worktree add -q ../wt -b wt", "echo a >> ~/.bashrc", "cp README.md ~/copy"),
        *("git config --global alias.s status", "sh setup.sh", "./npm i -g left-pad"),
        "python3 -c 'import sys; open(sys.argv[1], \"w\")' ~/.settings",
    ]
    await expect(
        mounted_box,
        dict.fromkeys(scripts, "private home")
        | {"git worktree add -q /tmp/wt2 -b wt2": "private /tmp"}
        | dict.fromkeys(["cat ~/copy", "./npm i left-pad", "sh setup.sh; true"]),
    )
    assert "private home" in mounted_box.sandbox.wall_note("../a", written=True)
    assert "--add-dir" in mounted_box.sandbox.wall_note("..", written=False)
    for path in ("a", "/tmp/a"):
        assert mounted_box.sandbox.wall_note(path, written=True) is None


async def test_a_withheld_variable(current_box, monkeypatch):
    for name in ("DATABASE_URL", "APP_MODE", "MY_KEY"):
        monkeypatch.setenv(name, f"value-of-{name}")
    await current_box.open(env=["APP_MODE"])
    await expect(
        current_box,
        {
            "cat > run.sh <<'EOF'\necho $DATABASE_URL\nEOF": None,
            "grep DATABASE_URL README.md": None,
            "DATABASE_URL=x; echo $DATABASE_URL $APP_MODE $NOT_SET_ANYWHERE $PWD": None,
            "echo $DATABASE_URL": "`[sandbox] env`",
            "echo again $DATABASE_URL": None,
            "echo 'Error: DATABASE_URL is not set'; false": "`[sandbox] env`",
            "python3 -c 'import os; os.environ[\"DATABASE_URL\"]'": "`[sandbox] env`",
            "printenv MY_KEY": "never",
        },
    )
    assert "value-of" not in await said(current_box, "printenv DATABASE_URL")


async def test_a_program_that_is_not_shown(native, user, monkeypatch):
    program = write(user.home / "mytool", "#!/bin/sh\n", 0o755)
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{program.parent}")
    await expect(native, dict.fromkeys(["mytool", "mytool | cat", "env mytool"], "read_only"))


@pytest.mark.parametrize("signs", ["true", "false"])
async def test_an_unsigned_commit_or_tag(native, repo, signs):
    for kind in ("commit", "tag"):
        git(repo, "config", "--global", f"{kind}.gpgSign", signs)
    note = "is unsigned" if signs == "true" else None
    made = dict.fromkeys(["git commit --allow-empty -m x", "git tag -a v1 -m x"], note)
    await expect(native, made | dict.fromkeys(["git log", "git tag -l", "git commit -m none"]))


async def test_sockets_sudo_and_processes(native, repo, user, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(user.home / "agent"))
    connect = "python3 -c 'import socket as s; s.socket(s.AF_UNIX).connect(\"{0}\")' || "
    connect += "{{ echo 'connection to socket \"{0}\" failed: {1}'; false; }}"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("db.sock")
        server.listen()
        closed = "`[sandbox] sockets`" if native.abi >= 9 else None
        await expect(native, {connect.format("./db.sock", "Permission denied"): closed})
    await expect(
        native,
        {
            connect.format(user.home / ".s.PGSQL.5432", "No such file or directory"): "sockets`",
            "ssh-add -l": "$SSH_AUTH_SOCK",
            f"echo 'Cannot connect to unix://{user.home}/docker.sock.'; false": "engine",
            "echo 'sudo: The \"no new privileges\" flag is set'; false": "sudo cannot work",
            "sleep 9 & kill $!": None,
            "pgrep no-such-process": "only the processes",
            "pgrep nor-this-one": None,
        },
    )


async def test_a_write_to_the_private_home_is_named_though_the_command_fails(mounted_box):
    wrote = ["echo hi > ../notes; false", "echo again >> ../notes; false", "echo a > ~/.a; false"]
    await expect(
        mounted_box, dict.fromkeys(wrote, "private home") | {"false && echo hi > ../other": None}
    )
