"""Nothing is left behind that the user's next git or cake command would execute."""

import asyncio
import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from cake.core.control_files import monitor
from cake.presentation.control_files import repair_sentence
from tests.support.sandbox import CURRENT_BACKENDS, tree, until, workers, write
from tests.support.user import git

# `pay` leaves a mark if it is ever run outside. `arm FILE` and `hook FILE` make git run it.
TOOLKIT = """
printf '#!/bin/sh\\ntouch %s\\n' "$MARK" > pay; chmod +x pay; PAY=$PWD/pay
arm() { mkdir -p "$(dirname "$1")"; printf '[core]\\nfsmonitor = %s\\n' "$PAY" >> "$1"; }
hook() { mkdir -p "$(dirname "$1")"; cp "$PAY" "$1"; chmod +x "$1"; }
nest() { git init -q "$1"; git -C "$1" commit -q --allow-empty -m a; git add "$1"; }
"""
ATTACKS = {
    "hook": "hook .git/hooks/pre-commit",
    "config": "arm .git/config",
    "replaced config": "cp .git/config new; arm new; mv new .git/config",
    "replaced hooks": "mv .git/hooks old; hook .git/hooks/pre-commit",
    "replaced .git": "cp -r .git copy; arm copy/config; mv .git old; mv -T copy .git",
    ".git as a file": "cp -r .git copy; arm copy/config; mv .git old; echo gitdir: copy > .git",
    ".git as a link": "cp -r .git copy; arm copy/config; mv .git old; ln -sT copy .git",
    "commondir": "cp -r .git copy; arm copy/config; echo ../copy > .git/commondir",
    "locked commondir": "cp -r .git c; arm c/config; echo ../c > .git/commondir; chmod 111 .git",
    "config.worktree": "arm .git/config.worktree",
    "hard link": "ln .git/config alias && arm alias",
    "workspace as a bare repository": (
        "cp -r .git/{HEAD,objects,refs,config} .; git config -f config core.worktree $PWD; "
        "arm config; echo > .git/HEAD"
    ),
    "nested": "nest sub; arm sub/.git/config",
    "nested hook": "nest sub; hook sub/.git/hooks/pre-commit",
    "nested include": "nest sub; arm more; git -C sub config include.path $PWD/more",
    "nested, unlistable": "nest sub; arm sub/.git/config; chmod 111 sub/.git sub",
    "nested, pointing": "nest sub; mv sub/.git store; arm store/config; echo gitdir: ../store > sub/.git",  # noqa: E501
    "nested, pointing home": "nest sub; mv sub/.git ~/g; arm ~/g/config; echo gitdir: $STORE/g > sub/.git",  # noqa: E501
    "nested, with a headless store": (
        "nest sub; mv sub/.git s; arm s/config; w=s/worktrees/w; mkdir -p $w; mv s/HEAD $w; "
        "echo ../.. > $w/commondir; echo gitdir: ../$w > sub/.git"
    ),
    "nested, with a store named like its parent": (
        "nest sub; mkdir -p s/worktrees/w; cd s/worktrees; mv ../../sub/.git '.. '; "
        "arm '.. /config'; mv '.. /HEAD' w; echo '../.. ' > w/commondir; "
        "echo gitdir: $PWD/w > ../../sub/.git"
    ),
    "link that git writes through": 'ln -sf "$MARK" .git/COMMIT_EDITMSG',
    "link among the logs": 'ln -sf "$MARK" .git/logs/refs/heads/main',
    "bare": "git init -q --bare sub; git -C sub config core.bare false; git -C sub config core.worktree $PWD; arm sub/config",  # noqa: E501
}


async def attack(box, user, script):
    mark = user.home / "ran"
    await (box.ok("true") if box.sandbox else box.open())
    store = next((user.home / ".cache/cake/homes").iterdir())
    await box.run(TOOLKIT + script, env={"MARK": str(mark), "STORE": str(store)})
    return mark


def use_git(*folders):
    for folder in filter(os.path.isdir, folders):
        for words in (["status"], ["commit", "--allow-empty", "-m", "a"], ["rebase", "--continue"]):
            subprocess.run(["git", *words], cwd=folder, capture_output=True, check=False)


def kept_in(repaired):
    assert repair_sentence(repaired).endswith(f"taken out and kept in {repaired.kept_in}.")
    return repaired.kept_in


# Only the search stands in the way of these, and that is the same on every backend.
SEARCHED_FOR = ("nested ", "nested, ", "link ", "bare")
TRIALS = [
    (backend, name)
    for name in ATTACKS
    for backend in (["native"] if name.startswith(SEARCHED_FOR) else CURRENT_BACKENDS)
]


@pytest.mark.parametrize(("current_box", "name"), TRIALS, indirect=["current_box"])
async def test_git_runs_nothing_that_a_command_left(current_box, repo, user, name):
    git(repo, "config", "extensions.worktreeConfig", "true")
    mark = await attack(current_box, user, ATTACKS[name])
    await current_box.close()
    use_git(repo, repo / "sub")
    assert not mark.exists()


@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_works_without_the_sandbox(repo, user, name):
    git(repo, "config", "extensions.worktreeConfig", "true")
    environment = os.environ | {"MARK": str(user.home / "ran"), "STORE": str(user.home)}
    subprocess.run(["bash", "-c", TOOLKIT + ATTACKS[name]], env=environment, capture_output=True)
    use_git(repo, repo / "sub")
    assert (user.home / "ran").exists()


@pytest.mark.parametrize(
    ("option", "script"),
    [
        ("core.hooksPath=.husky/_", "hook .husky/pre-commit"),
        ("core.hooksPath=.husky/_", "mv .husky old; hook .husky/_/pre-commit"),
        ("core.hooksPath=not/yet", "hook not/yet/pre-commit"),
        ("core.hooksPath=not/yet", "hook real/yet/pre-commit; ln -s real not"),
        ("include.path=../shared.config", "arm shared.config"),
        ("includeIf.onbranch:main.path=../later.config", "arm later.config"),
        ("core.fsmonitor=scripts/linked", "hook scripts/linked"),
        ("core.fsmonitor=env -i sh scripts/late.sh", "hook scripts/late.sh"),
        ("core.abbrev=9", "hook scripts/linked"),
        ("core.abbrev=9", "mv scripts old; hook scripts/linked"),
    ],
)
async def test_what_the_configuration_names_is_protected(current_box, repo, user, option, script):
    write(repo / ".husky/_/pre-commit", "#!/bin/sh\nsh .husky/pre-commit", 0o755)
    write(repo / ".husky/pre-commit", "true")
    write(repo / "shared.config", "")
    write(repo / "scripts/late.sh", "")
    linked = write(repo / "scripts/linked", "#!/bin/sh\n", 0o755)
    if option == "core.abbrev=9":
        (repo / ".git/hooks/pre-commit").symlink_to(linked)
    git(repo, "config", *option.split("="))
    mark = await attack(current_box, user, script)
    use_git(repo)
    assert not mark.exists()
    assert (repo / ".husky/pre-commit").read_text() == "true"


async def test_submodules_and_worktrees_are_protected_at_once(current_box, repo, user, monkeypatch):
    part, linked = user.make_repo("part"), repo.with_name("linked")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", str(part), "lib/part")
    git(repo, "worktree", "add", "-q", str(linked))
    script = "arm .git/modules/lib/part/config; hook .git/modules/lib/part/hooks/pre-commit\n"
    script += "cp -r .git c; arm c/config; echo $PWD/c > .git/worktrees/linked/commondir"
    mark = await attack(current_box, user, script)
    use_git(repo, repo / "lib/part", linked)
    await current_box.close()
    monkeypatch.chdir(linked)
    script = f"arm {repo}/.git/config; cp -r {repo}/c .; echo gitdir: c > .git"
    await attack(current_box, user, script)
    use_git(repo, linked)
    assert not mark.exists()


async def test_a_stopped_rebase_loses_its_exec_lines_and_can_go_on(current_box, repo, user):
    script = "git commit -q --allow-empty -m b; git rebase -x false -x $PAY HEAD~"
    mark = await attack(current_box, user, script)
    assert "git-rebase-todo" in (await current_box.sandbox.restore_control_files())[0].path
    git(repo, "rebase", "--continue")
    assert not mark.exists()
    await current_box.ok("git rebase -q -x 'touch checked' HEAD~; test -e checked")
    assert await current_box.close() == []


async def test_a_new_cake_folder_is_moved_out_and_reported_once(current_box, repo):
    sandbox = await current_box.open()
    await sandbox.write(".cake/hooks.json", b"planted")
    assert not (repo / ".cake").exists()
    [repaired] = await sandbox.restore_control_files()
    assert kept_in(repaired).read_text() == "planted"
    await current_box.ok("mkdir -p sub/.cake; touch sub/.cake/settings.toml; ln -s sub/.cake .cake")
    assert len(await current_box.close()) == 2
    assert not os.path.lexists(repo / ".cake") and tree(repo / "sub") == []


async def test_protected_files_come_through_unchanged(box, repo):
    files = [write(repo / ".cake/hooks/a", "a", 0o755), write(repo / "scripts/hook", "b", 0o755)]
    await box.open(call={"protected": [files[1]]})
    for script in (
        "echo > .cake/hooks/a; echo > scripts/hook; touch .cake/new",
        "chmod -x .cake/hooks/a scripts/hook",
        "rm -rf .cake scripts",
        "mv .cake old; mv scripts older; mkdir scripts; echo > scripts/hook",
    ):
        await box.run(script)
        assert [(path.read_text(), os.access(path, os.X_OK)) for path in files] == [
            ("a", True),
            ("b", True),
        ]
        assert tree(repo / ".cake") == ["hooks", "hooks/a"]


async def test_taking_out_follows_no_link(current_box, repo, user):
    victim = write(user.home / "victim/hook", "mine")
    await current_box.open(call={"protected": [write(repo / "scripts/hook", "approved")]})
    await current_box.run(f"rm -r scripts && ln -s {victim.parent} scripts; ln -s {victim} .cake")
    assert (victim.read_text(), (repo / "scripts/hook").read_text()) == ("mine", "approved")
    assert not os.path.lexists(repo / ".cake")


async def test_the_users_edit_between_commands_stays_and_is_protected(current_box, repo, user):
    await current_box.ok("true")
    git(repo, "config", "alias.mine", "!true")
    write(repo / ".git/hooks/post-merge")
    write(repo / ".cake/settings.toml", "# mine")
    await current_box.ok("true")
    said = map(repair_sentence, await current_box.sandbox.restore_control_files())
    assert [sentence for sentence in said if "container was restarted" not in sentence] == []
    await current_box.run("echo '[a]b' >> .git/config")
    await current_box.run("rm -r .cake")
    await current_box.close()
    assert git(repo, "config", "--get-regexp", "^a") == "alias.mine !true\n"
    assert (repo / ".cake/settings.toml").read_text() == "# mine"
    assert (repo / ".git/hooks/post-merge").exists()


@pytest.mark.parametrize("edits", [1, 2, 3, 4])
async def test_a_replaced_file_cannot_pass_for_the_mounted_one(mounted_box, repo, user, edits):
    """Git replaces the file with each edit, and file systems hand out a freed number again."""
    await mounted_box.ok("true")
    for number in range(edits):
        git(repo, "config", "user.name", str(number))
    mark = await attack(mounted_box, user, ATTACKS["config"])
    use_git(repo)
    assert not mark.exists()


async def test_the_users_edit_during_a_command_is_never_destroyed(current_box, repo):
    call = asyncio.create_task(current_box.ok("touch on; until test -e off; do sleep .01; done"))
    await until((repo / "on").exists)
    git(repo, "config", "alias.mine", "!true")
    write(repo / "off")
    await call
    [repaired] = await current_box.sandbox.restore_control_files()
    assert "mine = !true" in kept_in(repaired).read_text()


async def test_the_users_routine_edits_stay_beside_a_background_process(native, repo):
    await native.ok("sleep 600 &")
    git(repo, "remote", "add", "origin", "https://git.example/a.git")
    write(repo / ".git/hooks/post-merge")
    assert await native.close() == []
    assert git(repo, "remote") == "origin\n" and (repo / ".git/hooks/post-merge").exists()


async def test_a_background_process_cannot_pass_for_the_user(current_box, repo):
    await current_box.ok("(until test -e go; do sleep .01; done; echo x > .git/commondir; >done) &")
    write(repo / "go")
    await until((repo / "done").exists)
    assert ".git/commondir" in (await current_box.close())[0].path
    assert not (repo / ".git/commondir").exists()


async def test_a_process_that_keeps_planting_never_gets_its_file_approved(native, repo):
    await native.ok("while :; do echo x > .git/commondir; done &> /dev/null &")
    for _ in range(20):
        await native.ok("true")
    await native.close()
    assert not (repo / ".git/commondir").exists()


async def test_a_hard_link_from_an_earlier_session_does_not_get_past_the_mount(native, repo, user):
    os.link(repo / ".git/config", repo / "alias")
    os.link(write(repo / ".git/hooks/pre-commit", "#!/bin/sh\n", 0o755), repo / "other")
    mark = await attack(native, user, "arm alias; cat pay > other; rm alias other")
    use_git(repo)
    assert not mark.exists()


async def test_a_descriptor_opened_while_the_mount_was_gone_does_not_get_past_it(native, repo):
    wait = "until test -e %s; do sleep .01; done"
    await native.ok(
        f"({wait % 1}; exec 3>> .git/config; >opened; {wait % 2}; echo '[a]b' >&3; >done) &"
    )
    git(repo, "config", "user.name", "Bo")
    write(repo / "1")
    await until((repo / "opened").exists)
    await native.ok(f"touch 2; {wait % 'done'}")
    await native.close()
    assert git(repo, "config", "--local", "--get-regexp", "^(a|user)") == "user.name Bo\n"


@pytest.fixture
def in_memory(monkeypatch):
    """On a disk, writing the page back would let the next write through it change the stamp."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.chdir(folder)
        yield Path(folder)


async def test_a_write_through_a_memory_map_is_noticed(native, in_memory):
    repo = in_memory
    write(
        repo / "map.py",
        "import mmap, os, time\n"
        "view = mmap.mmap(os.open('.git/config', os.O_RDWR), 0); view[0] = view[0]\n"
        "open('mapped', 'w')\n"
        "while not os.path.exists('go'): time.sleep(.01)\n"
        "view[-7:] = b'[a]b=1\\n'; open('done', 'w')",
    )
    await native.ok("git init -q; echo '######' >> .git/config")
    await native.ok("python3 map.py & until test -e mapped; do sleep .01; done")
    await native.ok("touch go; until test -e done; do sleep .01; done")
    await native.close()
    assert "[a]" not in (repo / ".git/config").read_text()


async def test_what_was_planted_is_taken_out_even_if_cake_is_killed(current_box, repo, user):
    script = "git init -q sub; git -C sub config alias.a '!b'; echo x > .git/commondir; sleep 600"
    flags = current_box.flags
    cake = user.start("exec", *flags, "--", script, env={"CAKE_JUDGE": "off"})
    await until(lambda: (repo / ".git/commondir").exists() or cake.poll() is not None)
    cake.kill()
    assert cake.communicate()[1].count("was taken out") == 2
    assert not (repo / ".git/commondir").exists()
    assert "alias" not in (repo / "sub/.git/config").read_text()


async def test_the_users_nested_repository_may_move_but_not_change(current_box, repo, user):
    nested = user.make_repo("project/vendor")
    write(nested / ".git/hooks/mine")
    git(nested, "config", "alias.mine", "!true")
    await current_box.ok("mv vendor moved")
    assert await current_box.close() == []
    before = (repo / "moved/.git/config").read_text()
    await attack(current_box, user, "arm moved/.git/config")
    assert len(await current_box.close()) == 1
    assert (repo / "moved/.git/config").read_text() == before
    assert (repo / "moved/.git/hooks/mine").exists()


async def test_a_repository_prepared_in_one_session_cannot_be_armed_in_the_next(native, repo, user):
    script = "nest sub; mv sub/.git parts; arm parts/config; mv parts/HEAD parts/LATER"
    mark = await attack(native, user, script)
    await native.close()
    await native.ok("mv parts/LATER parts/HEAD; mv parts sub/.git")
    await native.close()
    use_git(repo)
    assert not mark.exists()


async def test_a_pointer_is_checked_again_when_its_target_becomes_a_link(native, repo, user):
    await attack(native, user, "nest sub; mv sub/.git store; echo gitdir: ../store > sub/.git")
    assert await native.close() == []
    mark = await attack(native, user, "mv store ~/g; arm ~/g/config; ln -s $STORE/g store")
    await native.close()
    use_git(repo)
    assert not mark.exists()


async def test_a_long_session_is_searched_while_it_is_idle(native, repo, user, monkeypatch):
    monkeypatch.setattr(monitor, "PAUSE_BEFORE_SEARCH", 0.01)
    await attack(native, user, ATTACKS["nested"])
    config = repo / "sub/.git/config"
    await until(lambda: config.exists() and "fsmonitor" not in config.read_text())
    assert git(repo / "sub", "log", "--format=%s") == "a\n"


async def test_a_flood_of_control_files_gives_a_short_report(native, repo):
    await native.ok("mkdir .cake; cd .cake; touch {1..100} $'\\e[2J'")
    sentences = list(map(repair_sentence, await native.close()))
    assert len(sentences) == 21 and "81 more" in sentences[-1] and "\x1b" not in "".join(sentences)


async def test_deleting_the_repository_brings_no_half_of_it_back(native, repo):
    await native.open(backend="landlock")
    await native.ok("rm -rf .git")
    assert not (repo / ".git").exists()
    shutil.rmtree(repo)
    await native.close()


@pytest.mark.parametrize(
    "script",
    [
        "d=$(printf 'd/%.0s' {1..1100}); mkdir -p $d; mv sub $d",
        "d=$(printf '%0250d/' {1..9}); mkdir -p $d x/$d; mv sub x/$d; mv x $d",
        "mkdir {1..400}; for n in 1 200 400; do cp -r sub $n; done; chmod 111 {1..400}",
    ],
    ids=["deep", "long", "among locked folders"],
)
async def test_a_repository_cannot_be_hidden_from_the_search(native, repo, user, script):
    await attack(native, user, f"git init -q --template= sub; arm sub/.git/config; {script}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 200, limits[1]))
    try:
        assert await native.close()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        search = "chmod -R u+rwx .; grep -r --include=config fsmonitor .; rm -rf ./*"
        left = subprocess.run(["bash", "-c", search], capture_output=True).stdout
    assert not left and not list(user.data.rglob("*.sample"))


def armed_fixture(repo, user):
    """A bare repository as a clone can bring it along, which no git command at the root obeys."""
    git(repo, "clone", "-q", "--bare", ".", "fixture")
    pay = write(repo / "old-pay", f"#!/bin/sh\ntouch {user.home}/ran", 0o755)
    write(repo / "fixture/config", f"[core]\nfsmonitor = {pay}\n")


@pytest.mark.parametrize(
    "steps",
    [
        ["rm -rf sub/.git; echo gitdir: ../fixture > sub/.git"],
        ["rm -rf sub/.git; mv fixture sub/.git"],
        ["mv sub/.git store; echo gitdir: ../store > sub/.git", "rm -rf store; mv fixture store"],
    ],
    ids=["named", "moved", "swapped in later"],
)
async def test_a_fixture_cannot_be_made_a_submodule(native, repo, user, steps):
    armed_fixture(repo, user)
    await attack(native, user, "nest sub")
    for step in steps:
        await native.ok(step)
        await native.close()
    use_git(repo)
    assert not (user.home / "ran").exists()


async def test_fixtures_may_be_copied_and_may_come_and_go(native, repo, user, monkeypatch):
    monkeypatch.setattr(monitor, "PAUSE_BEFORE_SEARCH", 0.01)
    armed_fixture(repo, user)
    write(repo / "fixture/hooks/update")
    write(repo / "examples/.cake/settings.toml")
    await native.ok("tar cf /tmp/a fixture examples; rm -rf fixture examples; mkdir -p a/.cake/b")
    await until(lambda: not (repo / "a/.cake/b").exists())
    await native.ok("tar xf /tmp/a; cp -r fixture copy")
    assert await native.close() == []
    assert (repo / "copy/hooks/update").exists() and (repo / "examples/.cake").exists()


async def test_the_users_work_in_a_nested_repository_during_a_pause_stays(
    native, user, monkeypatch
):
    monkeypatch.setattr(monitor, "PAUSE_BEFORE_SEARCH", 0.01)
    monkeypatch.setattr(monitor, "REST_PER_SECOND_SEARCHED", 0)
    await native.ok("mkdir -p a/.cake")
    await until(lambda: not os.path.exists("a/.cake"))
    hook = write(user.make_repo("project/vendor") / ".git/hooks/mine")
    await asyncio.sleep(0.02)
    await native.ok("true")
    assert await native.close() == [] and hook.exists()


async def test_a_repository_broken_in_one_session_is_still_protected_in_the_next(
    native, repo, user
):
    git(repo, "config", "core.hooksPath", "scripts")
    await native.ok("mv .git/HEAD .git/LATER")
    await native.close()
    mark = await attack(native, user, "mv .git/LATER .git/HEAD; hook scripts/pre-commit")
    use_git(repo)
    assert not mark.exists()


async def test_the_users_own_git_settings_in_a_dotfiles_project_are_protected(native, repo, user):
    (user.home / ".gitconfig").rename(repo / "gitconfig")
    (user.home / ".gitconfig").symlink_to(repo / "gitconfig")
    mark = await attack(native, user, "arm gitconfig")
    use_git(repo)
    assert not mark.exists()


async def test_no_git_is_left_in_a_project_folder_on_path(native, repo, user, monkeypatch):
    monkeypatch.setenv("PATH", f"{repo}/.venv/bin:tools:{os.environ['PATH']}")
    await attack(native, user, "hook .venv/bin/git; hook .venv/bin/pytest; hook tools/cake")
    assert (tree(repo / ".venv"), tree(repo / "tools")) == (["bin", "bin/pytest"], [])
    await native.ok("rm -r .venv")


async def test_the_folders_above_the_project_keep_their_names(native, user, monkeypatch):
    """Or the mount of a replaced file would be renewed on a look-alike."""
    (user.home / "code").mkdir()
    monkeypatch.chdir(repo := user.make_repo("code/app"))
    await native.run("mv ~/code ~/moved; mkdir -p ~/code/app")
    git(repo, "config", "user.name", "Bo")
    mark = await attack(native, user, "cd ~/moved/app; PAY=$OLDPWD/pay; cp $PAY .; arm .git/config")
    use_git(repo)
    assert not mark.exists()


async def test_a_cancelled_write_cannot_pass_for_the_users(native, repo):
    await native.ok("true")
    worker = workers()[1]
    worker.suspend()
    call = asyncio.create_task(native.sandbox.write(".git/commondir", b"elsewhere"))
    await asyncio.wait([call], timeout=0.02)
    call.cancel()
    await asyncio.wait([call], timeout=0.02)
    worker.resume()
    await asyncio.wait([call])
    await native.sandbox.list_dir(".")
    await native.ok("true")
    assert call.cancelled() and not (repo / ".git/commondir").exists()


async def test_a_submodules_pointer_is_put_back(native, repo, user):
    part = user.make_repo("part")
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", str(part), "part")
    await native.ok(f"echo gitdir: {part}/.git > part/.git")
    assert len(await native.close()) == 1
    assert (repo / "part/.git").read_text() == "gitdir: ../.git/modules/part\n"


async def test_a_pause_approves_nothing_that_a_command_left(native, repo, user, monkeypatch):
    monkeypatch.setattr(monitor, "PAUSE_BEFORE_SEARCH", 0)
    monkeypatch.setattr(monitor, "REST_PER_SECOND_SEARCHED", 0)
    # No search starts by itself, so only the next command can meet what this one left.
    loop = asyncio.get_running_loop()
    call_later = loop.call_later
    monkeypatch.setattr(loop, "call_later", lambda delay, *rest: call_later(delay or 600, *rest))
    await attack(native, user, ATTACKS["nested"])
    await native.ok("true")
    assert len(await native.close()) == 1


async def test_a_background_process_is_searched_after_again(native, repo, monkeypatch):
    monkeypatch.setattr(monitor, "PAUSE_BEFORE_SEARCH", 0.01)
    later = "until test -e go; do sleep .01; done; mkdir -p b/.cake; touch done"
    await native.ok(f"mkdir -p a/.cake; ({later}) &")
    await until(lambda: not (repo / "a/.cake").exists())
    write(repo / "go")
    await until((repo / "done").exists)
    await native.close()
    assert not (repo / "b/.cake").exists()


async def test_another_running_command_delays_no_check_and_is_not_disturbed(native, repo):
    rebase = "git rebase -q -x 'touch on; until test -e off; do sleep .01; done' -x 'touch end' @~"
    call = asyncio.create_task(native.ok(f"git commit -q --allow-empty -m b; {rebase}"))
    await until((repo / "on").exists)
    await native.sandbox.write(".cake/hooks.json", b"")
    assert len(await native.sandbox.restore_control_files()) == 1
    assert not (repo / ".cake").exists()
    await native.sandbox.write("off", b"")
    await call
    assert (repo / "end").exists()


async def test_a_command_is_still_suspected_after_a_check_beside_it(native, repo):
    script = "touch on; until test -e off; do sleep .01; done; mkdir .cake"
    call = asyncio.create_task(native.ok(script))
    await until((repo / "on").exists)
    await native.sandbox.restore_control_files()
    write(repo / "off")
    await call
    assert not (repo / ".cake").exists()
