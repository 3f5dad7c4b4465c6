import os
import pty

import pytest

from tests.support.model import block


def test_a_string_is_for_the_shell_and_several_words_are_a_vector(user, repo, model):
    done = user.cake("exec", "--", "cat; echo $((1+1)) >&2; exit 7", input="in\n", expect=7)
    assert (done.stdout, done.stderr) == ("in\n", "2\n")
    assert "piped input" in model.judged[0]["reason"]
    assert user.cake("exec", "--", "echo", "$HOME; ls").stdout == "$HOME; ls\n"
    assert model.judged[1]["command"] == "echo '$HOME; ls'"


@pytest.mark.parametrize(
    ("answer", "status", "word"), [(block(), 126, "unsafe"), (401, 125, "unavailable")]
)
def test_a_refused_command_does_not_run(user, repo, model, answer, status, word):
    model.judge = lambda asked: answer
    assert word in user.cake("exec", "--", "touch ran", expect=status).stderr
    assert not (repo / "ran").exists()


def test_a_workspace_that_cannot_be_confined_exits_125(user, model):
    assert "home" in user.cake("exec", "--", "true", cwd=user.home, expect=125).stderr


@pytest.mark.parametrize("place", ["127.0.0.1:{}", "docs.example"])
def test_a_refused_connection_is_reported_once(user, repo, model, place):
    command = f"curl -s http://{place.format(model.server_port)}; true"
    shown = user.cake("exec", "--", command).stderr
    assert shown.count("The sandbox refused") == 1 and "allow_hosts" in shown
    assert "the user" not in shown and "repeat the call" not in shown


def test_notes_speak_to_the_user_and_leave_names_alone(user, repo, model):
    user.configure(sandbox={"hide": ["the user guide.md"]})
    (repo / "the user guide.md").write_text("decoy\n")
    shown = user.cake("exec", "--", "cat 'the user guide.md'", expect=None).stderr
    assert "cake: You keep the user guide.md out of the sandbox" in shown


def test_a_timeout(user, repo, model):
    user.cake("exec", "--timeout", "0.1", "--", "sleep", "600", expect=124)


def test_output_cannot_drive_a_terminal_but_is_exact_in_a_pipe(user, repo, model):
    command = r"printf '\033[2J\377'"
    assert user.cake("exec", "--", command).stdout == "\x1b[2J\udcff"
    screen, terminal = pty.openpty()
    user.cake("exec", "--", command, stdout=terminal)
    assert os.read(screen, 100).startswith(b"\\x1b[2J")
    os.close(screen), os.close(terminal)


def test_a_command_ends_when_its_reader_does(user, repo, model):
    process = user.start("exec", "--", "yes")
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert process.wait(timeout=60) == 130


def test_a_refused_host_names_the_flag_that_asks_for_it(user, repo, model):
    assert "--host docs.example" in user.cake("exec", "--", "curl -s http://docs.example").stderr


def test_a_host_that_cannot_be_granted_is_an_error(user, repo, model):
    words = ("--host", "a.example", "--sandbox-network", "none", "--", "touch ran")
    assert "--host" in user.cake("exec", *words, expect=125).stderr
    assert not (repo / "ran").exists()
