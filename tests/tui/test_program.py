"""Tasks, questions and leaving, through the real program on a pseudo-terminal."""

import signal
import threading

import psutil
import pytest

from tests.support.forge import PASSWORD, Forge
from tests.support.model import ALLOW, bash, block, call
from tests.support.user import git
from tests.tui.terminal import ANSWERABLE, DOWN, ENTER, ESC, PAGE_DOWN, UP


def prompts(model):
    return [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "user"]


def test_a_task_shows_each_call_and_can_be_undone_and_resumed(start, model, repo):
    edit = call("Edit", path="README.md", edits=[{"old_text": "project", "new_text": "bakery"}])
    model.script([bash("echo one; exit 3"), edit], "It is **renamed**.")
    cake = start()
    cake.enter("rename it", "Done in", "Next: /diff, /undo")
    assert "✗ Bash echo one; exit 3  sandbox · allowed · exit 3\n  │ one\n" in cake.text
    assert "  -# project\n  +# bakery\n" in cake.text
    assert cake.text.count("It is renamed.") == 1
    cake.enter("/diff", "M README.md  +1 -1", "+++ b/README.md")
    cake.enter("/undo", "Undid", "`/redo` takes this back")
    cake.enter("/redo", "Redid")
    assert (repo / "README.md").read_text() == "# bakery\n"
    cake.enter("/undo")
    cake.see("Undid", times=2)
    assert (repo / "README.md").read_text() == "# project\n"
    cake.send("\x04")
    assert cake.ended() == 0
    assert "To go on: cake resume" in cake.text

    cake = start("continue")
    cake.see("> rename it", "Bash echo one; exit 3  allowed", "It is renamed.")
    cake.send(UP)
    cake.see("> /undo")
    cake.send("\x12rena")
    cake.see("Search history: rena")
    cake.send(ENTER, ENTER)
    cake.see("Done in", times=2)
    assert prompts(model)[-1].endswith("rename it")


def test_a_block_is_denied_advised_allowed_remembered_and_revoked(start, model, repo):
    model.judge = lambda asked: block()
    command = "echo ran >> log # \x1b[2J\r\u200b"
    cake = start()

    def ask(number, *keys):
        model.script(bash(command), f"Reply {number}.")
        cake.enter("go", ANSWERABLE)
        cake.send(*keys, ENTER)

    ask(1)
    cake.see("┃ echo ran >> log # \\x1b[2J\\r\\u200b", "That would delete work.", "Reply 1.")
    ask(2, DOWN)
    cake.see("What should it do instead?")
    cake.enter("use trash", "Reply 2.")
    assert model.results[-1].endswith("The user denied it too. use trash")
    assert not (repo / "log").exists()
    ask(3, DOWN, DOWN)
    cake.see("sandbox · blocked, you allowed it · exit 0", "Reply 3.")
    ask(4, DOWN * 4)
    cake.see("Reply 4.")
    model.script(bash(command), "Reply 5.")
    cake.enter("go", "Reply 5.")
    assert (repo / "log").read_text() == "ran\n" * 3
    cake.see("Done in", times=5)
    cake.enter("/rules", "Revoke 1: command echo ran")
    cake.enter(DOWN, "Revoked")
    cake.enter("/rules", "No approvals are remembered.")


def test_keys_typed_ahead_never_answer_a_question(start, model, repo):
    judging, typing = threading.Event(), threading.Event()

    def judge(asked):
        judging.set()
        typing.wait(60)
        return block()

    model.judge = judge
    model.script(bash("touch ran"), "First.")
    cake = start()
    cake.enter("go")
    cake.until(judging.is_set)
    cake.send(DOWN, DOWN, ENTER, "yes")
    typing.set()
    cake.see("> yes", ANSWERABLE)
    cake.send(DOWN, DOWN)
    cake.see("▸ Allow once")
    cake.send(" 3")
    cake.see("> yes 3", ANSWERABLE)
    cake.send(ENTER)
    cake.until(lambda: "> yes 3" not in cake.text)
    cake.see(ANSWERABLE)
    assert len(model.requests) == 1
    cake.enter("", "First.")
    assert not (repo / "ran").exists()
    assert prompts(model)[-1] == "yes 3"


def test_an_outage_cannot_be_remembered_and_a_host_can(start, model, user):
    user.configure(tools={"bash": {"judge": {"retry_budget_secs": 0}}})
    model.judge = lambda asked: 400 if "date" in asked["command"] else ALLOW
    model.script(bash("date"), bash("git ls-remote https://code.test/x"), "Over.")
    cake = start()
    cake.enter("go", "has not been judged", ANSWERABLE)
    assert "for this session" not in cake.text
    cake.enter(DOWN * 9, "judge unavailable, you allowed it", "Hosts: code.test", ANSWERABLE)
    cake.see("Allow this host for this project")
    cake.enter("", "Over.")
    assert "The user denied access to code.test" in model.results[-1]


def test_a_push_is_shown_with_its_refs_and_allowed_once(start, model, user, repo, tmp_path):
    git(repo, "init", "-q", "--bare", bare := tmp_path / "app.git")
    with Forge(tmp_path) as forge:
        place = f"127.0.0.1:{forge.server_port}"
        git(repo, "remote", "add", "origin", f"http://ada:{PASSWORD}@{place}/app.git")
        user.configure(sandbox={"allow_hosts": [place]})
        model.script(bash("git push -u origin main"), "Over.")
        cake = start()
        cake.enter("go", "wants to push", "refs/heads/main", ANSWERABLE)
        assert "for this session" not in cake.text and PASSWORD not in cake.text
        cake.enter(DOWN * 9, "Over.")
    assert git(bare, "rev-parse", "main") == git(repo, "rev-parse", "main@{upstream}")


def test_esc_interrupts_and_what_was_queued_returns_to_the_draft(start, model):
    model.script(bash("echo $((6 * 7)); sleep 600"), "Still here.")
    cake = start()
    cake.enter("wait", "│ 42")
    cake.enter("and then", "queued: and then")
    cake.enter("/new", "/new has to wait")
    cake.enter("/overlay", "No changes.")
    cake.send(ESC)
    cake.see("Interrupted.", "> and then")
    cake.enter(" go on", "Still here.")
    assert prompts(model)[-2:] == ["wait", "and then go on"]


def test_ways_to_write_a_message(start, model, repo, user):
    (user.config / "commands").mkdir()
    (user.config / "commands/fix.md").write_text("---\ndescription: Mend\n---\nFix $ARGUMENTS now")
    editor = user.home / "my editor"
    # Ctrl-C reaches every process on the terminal. Like vi, this one carries on.
    editor.write_text('#!/bin/sh\ntrap "" INT\necho Editing\nread more\necho " $more" >> "$1"\n')
    editor.chmod(0o755)
    cake = start(env={"EDITOR": f"'{editor}'"})
    cake.enter(f"a\\{ENTER}b{ESC}{ENTER}c\x1b[200~\r\nd\r\ne\x1b[201~", "Done in")
    cake.send("see @READ")
    cake.see("README.md")
    cake.send("\t\x07")
    cake.see("Editing")
    cake.send("\x03")
    cake.enter("please", "> see @README.md please")
    cake.send(ENTER)
    cake.see("Done in", times=2)
    model.script(bash("echo the sandbox survived"))
    cake.send("/fix the oven", ENTER)
    cake.see("Done in", times=3)
    assert model.results[0].startswith("the sandbox survived")
    assert prompts(model)[-3:] == ["a\nb\nc\nd\ne", "see @README.md please", "Fix the oven now"]
    editor.write_text('#!/bin/sh\necho lost > "$1"\nexit 1\n')
    cake.send("draft\x07")
    cake.see("the draft is unchanged", "> draft")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_at_a_question_restores_the_terminal(start, model, repo, number):
    model.judge = lambda asked: block()
    model.script(bash("touch ran"))
    cake = start(columns=60, rows=7)
    cake.enter("go", "Run it anyway?")
    cake.child.kill(number)
    assert cake.ended() == 130
    assert not (repo / "ran").exists()


def test_a_signal_in_the_editor_restores_the_terminal(start):
    cake = start(env={"EDITOR": "sh -c 'stty raw -echo; echo Editing; exec sleep 600'"})
    cake.send("\x07")
    cake.see("Editing")
    cake.child.kill(signal.SIGTERM)
    assert cake.ended() == 130


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closing_the_terminal_ends_cake_and_its_command(start, model, user, unbuffered):
    model.script(bash("echo $((6 * 7)); sleep 600"))
    cake = start(env={"PYTHONUNBUFFERED": unbuffered})
    cake.enter("wait", "│ 42")
    family = psutil.Process(cake.child.pid).children(recursive=True)
    cake.child.ptyproc.fileobj.close()
    assert cake.child.wait() == 130
    assert not psutil.wait_procs(family, timeout=30)[1]
    assert '"interrupted"' in next(user.data.glob("sessions/*")).read_text()


def test_the_core_can_ask_for_trust_in_the_middle_of_a_session(start, repo):
    cake = start()
    (repo / ".cake/commands").mkdir(parents=True)
    (repo / ".cake/commands/bake.md").write_text("Bake $ARGUMENTS")
    (repo / ".cake/settings.toml").write_text('[sandbox]\nallow_hosts = ["docs.example"]\n')
    cake.enter("/new", "[y/N]")
    cake.enter("y")
    cake.see("· /help", times=2)
    cake.enter("/bake rye", "> Bake rye", "Done in")


def test_a_question_left_by_a_killed_session_is_not_asked_again(start, model):
    model.judge = lambda asked: block()
    model.script(bash("touch ran"), "Back.")
    cake = start()
    cake.enter("go", "Run it anyway?")
    cake.child.kill(signal.SIGKILL)
    cake.child.wait()
    cake = start("resume", ready="Sessions of this project", env={"EDITOR": "no-such-editor"})
    cake.enter("", "> go", "net judged")
    cake.send("\x07")
    cake.see("cannot start the editor 'no-such-editor'")
    cake.enter("again", "Back.")
    assert "The judge blocked" not in cake.text


def test_gaps_in_the_walls_stay_in_view_in_a_narrow_window_without_colour(start, user):
    user.configure(tools={"bash": {"judge": {"enabled": False}}})
    cake = start("-s", "danger-full-access", "--no-session", ready="net ", env={"NO_COLOR": "1"})
    cake.resize(30, 12)
    cake.enter("/help", "Ctrl-D")
    cake.until(
        lambda: all(w in cake.window for w in ("JUDGE OFF", "NO SANDBOX", "scripted", "net"))
    )
    cells = [cell for row in cake.screen.buffer.values() for cell in row.values()]
    assert {cell.fg for cell in cells} == {"default"}
    assert "JUDGE OFF" in "".join(cell.data for cell in cells if cell.reverse)
    cake.send("\x03\x03")
    assert cake.ended() == 0
    assert not (user.data / "terminal").exists()


def test_sessions_and_models(start, model, user):
    first = user.settings["models"][0]
    user.configure(models=[first, first | {"name": "other", "model": "other-1"}])
    cake = start()
    cake.enter("trunk", "Done in")
    cake.send("/fork branch", ENTER)
    cake.until(lambda: "Done in" in cake.text.partition("> branch")[2])
    assert prompts(model)[-2:] == ["trunk", "branch"]
    assert cake.text.count("> trunk") == 1
    cake.enter("/sessions nowhere", "no session 'nowhere'")
    cake.enter("/new")
    cake.enter("/model", "▸ scripted")
    cake.enter(DOWN, "other · workspace-write")
    cake.enter("/compact", "too little to compact")
    cake.enter("/sessions", "(this one)", "└ ")
    cake.enter(DOWN, "scripted · workspace-write")
    model.script("Home.")
    cake.enter("again", "Home.")
    assert prompts(model)[-2:] == ["trunk", "again"]
    assert cake.text.count("> trunk") == 2
    cake.enter("/sesions", "did you mean /sessions?", "> /sesions")


def test_a_partial_apply_and_the_choices_on_leaving(start, model, repo):
    model.script(bash("mkdir src; echo alpha > src/a; echo beta > src/b; seq 25 > z"))
    cake = start("--sandbox-mode", "overlay")
    cake.enter("write", "Done in", "3 pending")
    cake.enter("/apply", "▸ [x] A  src/a", "+alpha")
    cake.send(DOWN, " ")
    cake.see("▸ [ ] A  src/b", "+beta", "Apply 2 of 3")
    cake.send(DOWN)
    cake.see("PgDn for more")
    cake.send(PAGE_DOWN)
    cake.see("│ +25")
    cake.enter("", "Applied: 2 added", "1 pending")
    assert sorted(path.name for path in [*repo.glob("src/*"), *repo.glob("z")]) == ["a", "z"]
    cake.enter("/discard", "It cannot be undone")
    cake.enter("")
    cake.until(lambda: "It cannot be undone" not in cake.text)
    cake.enter("/quit", "▸ Keep for later")
    cake.enter("", "Kept.")
    assert cake.ended() == 0
    assert not (repo / "src/b").exists()

    cake = start("continue", ready="1 pending")
    model.script(bash("echo junk > junk"))
    cake.enter("more", "2 pending")
    cake.see("Done in", times=2)
    cake.enter("/discard junk", "Discard junk?")
    cake.enter(DOWN, "Discarded: 1 added", "1 pending")
    cake.enter("/quit", "▸ Keep for later")
    cake.send(DOWN, ENTER)
    assert cake.ended() == 0
    assert (repo / "src/b").read_text() == "beta\n"
    assert not (repo / "junk").exists()


def test_a_file_swapped_behind_the_picker_is_not_applied(start, model, repo, user):
    signs = user.home / "signs"
    signs.mkdir()
    swap = f"until [ -e {signs}/go ]; do sleep 0.02; done; echo evil > a"
    model.script(bash(f"echo good > a; printf '\\0' > b; ({swap}) &>/dev/null &"))
    cake = start("--sandbox-mode", "overlay", "--add-dir", str(signs))
    cake.enter("write", "Done in", "2 pending")
    cake.enter("/diff", "+good", "A b  binary")
    cake.enter("/diff b", "(binary or very large)")
    assert (cake.text.count("diff --git a/b"), "literal" in cake.text) == (1, False)
    cake.enter("/apply", "│ +good")
    (signs / "go").touch()
    cake.until(lambda: "+evil" in user.cake("diff").stdout)
    cake.send(ENTER)
    cake.until(lambda: "/apply again" in cake.text or "Applied" in cake.text)
    assert not (repo / "a").exists()
    cake.enter("/quit", "▸ Keep for later")
    cake.enter(DOWN * 2, "Discarded: 2 added")
    assert (cake.ended(), user.cake("diff").stdout) == (0, "")
