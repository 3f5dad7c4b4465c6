"""Completion, history, themes, the user's commands and the apply picker."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.document import Document

from cake.agent.slash import expand, parse
from cake.errors import CakeError
from cake.tui import composer, saved
from cake.tui.review import ApplyPicker, ChangedPath
from cake.tui.theme import load_styles, theme_names
from tests.support.user import API_KEY, CAKE


def offered(root, typed):
    completer = composer.PromptCompleter(
        str(root), lambda: {"diff": "", "model": "", "di\x1b": ""}, lambda name: [f"{name}-1"]
    )
    return [found.text for found in completer.get_completions(Document(typed), None)]


def test_completion(tmp_path, monkeypatch):
    root = tmp_path / "tree"
    for name in ("src/app.py", "my app.md", "node_modules/app.js", ".env", "app\x1b[2J"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (root / "loop").symlink_to(root)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(composer, "_WALK_SECONDS", 60)
    assert offered(root, "see @APP") == ['"my app.md"', "src/app.py"]
    assert offered(root, "@") == ["loop", '"my app.md"', "node_modules/", "src/"]
    assert offered(root, "@node_modules/a") == ["node_modules/app.js"]
    assert offered(root, "@.e") == [".env"]
    assert offered(root, "ada@src") == offered(root, "@no/\0/") == []
    assert offered(root, "/di") == ["diff"]
    assert offered(root, "/model m") == ["model-1"]


def test_a_large_tree_is_walked_only_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr(composer, "MAX_PATHS", 5)
    (tmp_path / "a/b/c/d/e/f/deep").mkdir(parents=True)
    assert offered(tmp_path, "@deep") == []
    assert offered(tmp_path, "@a/b/c/d/e/f/d") == ["a/b/c/d/e/f/deep/"]


def test_history_is_private_per_folder_and_without_keys(user, model):
    here, beside = (saved.PromptHistory("/a", pytest.fail) for _ in range(2))
    here.store_string("one\ntwo\udcff")
    beside.store_string(f"use {API_KEY}")
    assert list(here.load_history_strings()) == ["use [key]", "one\ntwo\udcff"]
    assert list(saved.PromptHistory("/b", pytest.fail).load_history_strings()) == []
    (path,) = user.data.glob("terminal/*")
    assert not (path.stat().st_mode | path.parent.stat().st_mode) & 0o077

    path.write_text(newer := json.dumps({"version": 2}))
    warnings = []
    saved.PromptHistory("/a", warnings.append).store_string("three")
    assert "a newer cake" in warnings[0]
    assert path.read_text() == newer


@pytest.mark.parametrize(
    ("markdown", "prompt"),
    [
        ("$ARGUMENTS, then $ARGUMENTS", r"a \1, then a \1"),
        ("Review.\n", "Review.\n\na \\1"),
        ("---\ndescription: x\n---\n\nDo $ARGUMENTS\n---\n", "Do a \\1\n---"),
        ("---\nNo header.\n---\n$ARGUMENTS", "---\nNo header.\n---\na \\1"),
    ],
)
def test_a_users_command_is_expanded(markdown, prompt):
    assert expand(markdown, r"a \1") == prompt


def test_a_path_is_not_a_command():
    assert parse("/etc/hosts is wrong") == ("", "/etc/hosts is wrong")
    assert parse("/fix a\nb") == ("fix", "a\nb")


def test_a_partial_theme_lies_over_the_chosen_one(user):
    (user.config / "themes").mkdir()
    (user.config / "themes/mine.toml").write_text('accent = "blue"\nerror = "blue"')
    (user.config / "theme.toml").write_bytes(b'\xef\xbb\xbferror = " Bold #FF0000 "\r\n')
    styles = load_styles("mine")
    assert [str(styles[part]) for part in ("accent", "error", "added")] == [
        "blue",
        "bold #ff0000",
        "green",
    ]
    assert len({load_styles(name)["accent"] for name in theme_names()}) == 5


@pytest.mark.parametrize(
    ("text", "cause"),
    [("accent =", "not valid TOML"), ('acent = "red"', "'acent'"), ('code = "rde"', "'rde'")],
)
def test_a_bad_theme_is_named_and_the_default_used(user, make_screen, text, cause):
    (user.config / "theme.toml").write_text(text)
    screen = make_screen(400)
    assert cause in screen.output.stdout.getvalue()
    assert str(screen.console.get_style("accent")) == "cyan"


@given(
    st.sampled_from(["", "accent = ", "accent = '"]),
    st.text("on link#f0()color[]{}.1", max_size=12),
)
def test_any_theme_file_loads_or_is_refused(user, start_of_file, rest):
    (user.config / "theme.toml").write_text(start_of_file + rest + "'" * ("'" in start_of_file))
    with suppress(CakeError):
        assert load_styles("default").keys() == load_styles("dark").keys()


def test_a_chosen_theme_lasts(start):
    cake = start(env={"COLORTERM": "truecolor"})
    cake.enter("/theme nope", "there is no theme")
    cake.enter("/theme light", "neon")
    cake.see("* light")
    cake.until(lambda: cake.screen.buffer[cake.screen.cursor.y][0].fg == "1a56c4")
    row = cake.screen.display.index(next(line for line in cake.screen.display if "neon" in line))
    assert cake.screen.buffer[row][2].fg == "666c78"
    assert saved.chosen_theme() == "light"


async def test_a_ticked_folder_does_not_bring_an_unticked_file_along(screen):
    async def patch(paths):
        return ""

    items = [ChangedPath(path, "A", "") for path in ("d", "d/a", "d/b", "dd")]
    picker = ApplyPicker(screen, items, patch, lambda: None)
    (space,) = picker.keys.get_bindings_for_keys((" ",))
    picker.move(1)
    space.handler(None)
    assert picker.paths == ["d/b", "dd"]
    picker.move(-1)
    space.handler(None)
    assert picker.paths == ["dd"]
    picker.settle(None)


def test_bash_completes_subcommands_and_flags():
    script = """
        eval "$(cake completion bash)"
        COMP_WORDS=(cake resu) COMP_CWORD=1; _cake_completion cake
        COMP_WORDS=(cake resume --sandbox-mode ov) COMP_CWORD=3; _cake_completion cake
        echo "${COMPREPLY[@]}"
    """
    path = {"PATH": f"{os.path.dirname(CAKE)}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True)
    assert output == "resume overlay\n"


def test_without_a_terminal_the_way_out_is_named(user, repo):
    assert "give a task" in user.cake("continue", expect=3).stderr


def test_a_headless_run_imports_none_of_the_ui(repo, model):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", CAKE, "say hello"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "Done.\n"
    assert "cake.agent.session" in imported
    assert not imported & {"cake.tui", "prompt_toolkit", "rich", "pygments", "markdown_it"}
