import json

from cake.tui.notify import notification
from cake.tui.shell import ShellLine, as_draft, entered
from tests.serve.helpers import Held
from tests.support.model import bash, block
from tests.tui.terminal import ANSWERABLE

SHIFT_TAB = "\x1b[Z"
FINISHED = "\x1b]9;cake: finished\a"


def test_planning_steering_and_a_command_of_ones_own(start, model, repo, user):
    (user.config / "commands").mkdir()
    (user.config / "commands/sly.md").write_text("!touch from-file")
    held = Held(bash("touch late"))
    model.script(bash("touch early"), "The plan.", held, "Did it.", "Only words.")
    cake = start(env={"CAKE_NOTIFY": "osc9"})
    cake.send(SHIFT_TAB)
    cake.see(" PLAN ", "read-only")
    cake.enter("/plan !touch from-argument", "/accept carries out")
    cake.enter("/accept", "I accept the plan")
    cake.until(held.reached.is_set)
    cake.enter("use tabs", "queued: use tabs")
    cake.enter("!touch mine; echo $((6 * 7))", "queued: !touch")
    assert not (repo / "mine").exists()
    held.release.set()
    cake.see("Did it.", "  42", "ran as you")
    assert model.requests[-1]["messages"][-1]["content"] == "use tabs"
    cake.until(lambda: cake.raw.count(FINISHED) == 2)
    cake.enter("/sly", "Only words.")
    assert "\\n42\\n" in json.dumps(model.requests[-1])
    made = {"early", "late", "mine", "from-file", "from-argument"}
    assert made & {path.name for path in repo.iterdir()} == {"late", "mine"}
    cake.until(lambda: cake.raw.count(FINISHED) == 3)


def test_a_question_rings_and_a_replayed_task_does_not(start, model):
    model.judge = lambda asked: block()
    model.script(bash("rm -r src"), "Over.")
    cake = start(env={"CAKE_NOTIFY": "bell"})
    cake.enter("go", ANSWERABLE)
    assert cake.raw.count("\a") == 1
    cake.enter("", "Over.")
    cake.until(lambda: cake.raw.count("\a") == 2)
    cake.enter("/quit")
    cake.ended()
    cake = start("continue", env={"CAKE_NOTIFY": "bell"}, ready="Over.")
    cake.enter("/overlay", "No changes.")
    assert "\a" not in cake.raw


def test_the_text_of_a_notification_is_inert(monkeypatch):
    monkeypatch.setenv("CAKE_NOTIFY", "osc9")
    written = notification("4;1\a\x1b\\\x9c\n\x1b[2J" * 50)
    assert written.startswith("\x1b]9;cake: ")
    assert written[1:-1].isprintable()


def test_a_message_never_comes_back_from_the_draft_as_a_command():
    for message in ("!rm x", " !rm x", "![logo](a.png)"):
        again = entered(as_draft(message).strip())
        assert (again, isinstance(again, ShellLine)) == (message.strip(), False)
    assert isinstance(entered(as_draft(entered("!ls"))), ShellLine)
