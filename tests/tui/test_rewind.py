"""`/rewind`, `/undo --commands` and `/redo PATH`, through the real program."""

from tests.support.model import bash
from tests.tui.terminal import DOWN, ENTER, ESC, UP


def test_rewinding_to_a_prompt_gives_its_text_back(start, model, repo):
    model.script(bash("echo 1 > one"), "Reply 1.", bash("echo 2 > two"), "Reply 2.", "Reply 3.")
    cake = start()
    cake.enter("/rewind", "no earlier prompt")
    cake.enter("make one", "Done in")
    cake.enter("make two")
    cake.see("Done in", times=2)
    cake.enter("/rewind", "Go back to just before", "▸     Bash: echo 2 > two")
    cake.send(UP, ENTER)
    cake.see('Rewind to before "make two" (1 writing call)', "▸ Files and conversation")
    cake.send(ENTER)
    cake.see("D two", 'The conversation went back to before "make two"')
    cake.until(lambda: cake.text.count("> make two") == 2)
    assert (repo / "one").exists() and not (repo / "two").exists()
    cake.enter(" again", "Reply 3.")
    said = [m["content"] for m in model.requests[-1]["messages"] if m["role"] == "user"]
    assert said[-1] == "make two again" and "make two" not in said


def test_staged_calls_go_back_one_by_one_and_a_rename_is_one_row(start, model, repo):
    model.script(bash("mv README.md NEW.md"), bash("echo 1 > one; echo 2 > two"))
    cake = start("--sandbox-mode", "overlay")
    cake.enter("go", "Done in")
    cake.enter("/undo --commands x", "--commands needs a number")
    cake.enter("/undo --commands 1", "D one", "D two")
    cake.enter("/redo two", "Redid")
    cake.enter("/rewind", "Go back to just before")
    cake.send(ESC)
    cake.until(lambda: "Go back to just before" not in cake.window)
    cake.enter("/apply", "Apply 2 of 2", "README.md -> NEW.md")
    cake.send(DOWN, " ", ENTER)
    cake.see("Applied")
    assert sorted(path.name for path in repo.iterdir()) == [".git", "NEW.md"]
