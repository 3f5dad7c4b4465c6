import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.text import Text

from cake.agent import events
from cake.agent.handle import Status
from cake.tui.feed import Feed
from cake.tui.markdown import MarkdownStream
from cake.tui.questions import describe
from cake.tui.view import status_bar

STYLE_CODE = re.compile(r"\x1b\[[0-9;]*m")
HOSTILE = "\x1b]8;;https://x.test\x07\x1b[8m\x9b2J\r\u202e[link=https://x.test][red]:smile:"
PIECES = [*"\n\n\n`*_~|>#-[]()!\\ \t", "```", "```py\n", "|-|\n", "1. ", "word", "語", "&#x202e;"]
markdown = st.lists(st.sampled_from([*PIECES, HOSTILE, "\r\n"]), max_size=60).map("".join)


def written(screen):
    return STYLE_CODE.sub("", screen.output.stdout.getvalue())


def rendered(screen, *parts):
    stream = MarkdownStream(screen)
    return [line for part in parts for line in stream.feed(part)] + stream.finish()


def plain(lines):
    return [line.plain.rstrip() for line in lines]


def styles_of(line):
    return {line.plain[span.start : span.end]: span.style for span in line.spans}


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("## A *b*\r\n", ["A b"]),
        ("Use List<String> &amp; <b>", ["Use List<String> & <b>"]),
        ("[docs](https://a.test) <https://b.test>", ["docs (https://a.test) https://b.test"]),
        ("![cat](https://a.test/c.png)", ["cat (https://a.test/c.png)"]),
        ("10. " + "word " * 9, ["10. " + "word " * 6 + "word", "    word word"]),
        ("> - a", ["▌ • a"]),
        ("````md\n```\n**a**\n````\n**b**", ["  ```", "  **a**", "b"]),
        ("```\n\nnever closed", ["", "  never closed"]),
        ("| a | b |\n|-|-|\n| `c` | d |", ["a   b", "─────", "c   d"]),
        ("| a |\n|-|\n| b | surplus |", ["| a |", "|-|", "| b | surplus |"]),
    ],
)
def test_markdown(make_screen, source, lines):
    assert plain(rendered(make_screen(40), source)) == lines


def test_code_is_highlighted_across_lines(screen):
    first, second = rendered(screen, '```python\nreturn """\nreturn"""\n```')
    assert styles_of(first)["return"] == screen.console.get_style("keyword")
    assert styles_of(second)["return"] == screen.console.get_style("string")


@given(markdown, st.integers(1, 9), st.sampled_from([12, 80]))
def test_how_a_reply_is_cut_up_makes_no_difference(make_screen, source, size, columns):
    screen = make_screen(columns)
    stream, lines = MarkdownStream(screen), []
    for start in range(0, len(source), size):
        lines += stream.feed(source[start : start + size])
        assert len(stream.preview(5)) <= 5
    assert lines + stream.finish() == rendered(screen, source)


@pytest.mark.parametrize(
    "source", ["```py\n" + "x = 1\n" * 1000, "|a|\n|-|\n" + "|x|\n" * 1000, "x            " * 1000]
)
def test_a_long_block_is_let_go_as_it_streams_and_nothing_is_lost(screen, source):
    stream = MarkdownStream(screen)
    early = "".join(plain(stream.feed(source))).count("x")
    assert early >= 600
    assert early + "".join(plain(stream.finish())).count("x") == 1000


@given(markdown)
@example(f"```{HOSTILE}\n{HOSTILE}\n```\n[a](https://x.test)\n|{HOSTILE}|\n|-|\n&#x202e;")
def test_no_event_can_drive_the_terminal(make_screen, text):
    screen = make_screen()
    feed = Feed(screen)
    feed.toggle_thinking()
    text += HOSTILE
    for event in (
        events.Said("user", text),
        events.Streamed("thinking", text),
        events.Streamed("text", text),
        events.Streamed("retry", text),
        events.Called("1", "1", text, text),
        events.ToolStarted("1", text, text, "sandbox"),
        events.Verdict("1", text, "warn", 1, {}, message=text),
        events.ToolProgress("1", text, text),
        events.ToolFinished("1", text, text, "sandbox", text, True, text),
        events.Connected(text, 1, False, text),
        events.Notice(text),
        events.Changed([text], 1),
        events.TaskComplete("cut_off", True, 1, 1, 1, "", "", {}, error=text),
    ):
        feed.hear(event)
        screen.show(feed.live("*", 10))
    screen.show(describe(screen, events.Question("q", "1", "host", text, text, [text])))
    assert written(screen).replace("\n", "").isprintable()
    assert "\x1b[8m" not in screen.output.stdout.getvalue()
    assert "[red]:smile:" in written(screen)


def test_the_screen_spells_out_what_a_caller_forgot_to(screen):
    screen.show([Text("\x1b[2J")])
    assert written(screen) == "\\x1b[2J\n"


def test_a_question_shows_all_of_a_long_command(make_screen):
    command = "echo" + " " * 300 + "語" * 50 + "\n" * 40 + "rm\u00a0-rf\tx"
    lines = describe(make_screen(30), events.Question("q", "1", "block", command, "Why.", []))
    assert max(line.cell_len for line in lines) < 30
    rows = "".join(line.plain for line in lines if line.plain[2:3] in ("┃", "┆"))
    shown = rows.replace("  ┆ ", "").replace("  ┃ ", "\n")
    assert shown == "\n" + command.replace("\u00a0", "\\xa0").replace("\t", "\\t")


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("curl ex\u0430mple.test", r"curl ex\u0430mple.test"),
        ("cat caf\u00e9\u03bf l\uff53", "cat caf\u00e9\\u03bf l\\uff53"),
        ("cat a\u034f\u0441", "cat a\u034f\\u0441"),
        ("cat отчёт.txt λόγος naïve READMEを更新", None),
        ("printf '\\n\u0434\u0430'", None),
    ],
)
def test_a_question_marks_only_the_words_that_mix_scripts(make_screen, command, shown):
    lines = describe(make_screen(80), events.Question("q", "1", "block", command, "Why.", []))
    assert f"  ┃ {shown or command}" in [line.plain for line in lines]


def test_thinking_waits_to_be_asked_for_and_a_reply_is_shown_once(screen):
    feed = Feed(screen)
    for event in (
        events.Streamed("thinking", "Hmm."),
        events.Streamed("text", "Yes."),
        events.Reasoned("r", [{"text": "Hmm."}]),
        events.Said("assistant", "Yes."),
        events.TurnUsage("", "", 1, {}),
        events.Said("assistant", "Unstreamed."),
        events.TurnUsage("", "", 2, {}),
    ):
        feed.hear(event)
    assert written(screen).split() == ["Yes.", "Unstreamed."]
    feed.toggle_thinking()
    assert written(screen).endswith("Thinking is shown.\n\nHmm.\n\n")


def test_live_output_shows_the_last_state_of_a_progress_bar(screen):
    feed = Feed(screen)
    feed.hear(events.ToolStarted("1", "Bash", "make", "sandbox"))
    feed.hear(events.ToolProgress("1", "Bash", "\x1b[32mok\x1b[0m\r\n10%\r90%"))
    assert plain(feed.live("*", 9)) == ["* Bash make  sandbox", "  │ ok", "  │ 90%"]


@pytest.mark.parametrize(
    ("tokens", "style"),
    [(7_999, "muted"), (8_000, "warning"), (9_499, "warning"), (9_500, "error")],
)
def test_the_share_of_the_window_changes_colour(tokens, style):
    walls = {"access": "workspace-write", "mode": "bind", "network": "judged", "judge": True}
    status = Status("id", "/", "m", [], walls, False, 0, tokens, 10_000, {}, {}, {}, [])
    (bar,) = status_bar(status, 80)
    assert styles_of(bar)[f"{tokens // 100}% of 10k"] == style


@pytest.mark.parametrize(
    ("verdict", "summary", "facts", "line"),
    [
        ("allow", "exit 0", {"exit_code": 0}, "● Bash make  sandbox · allowed · exit 0"),
        ("allow", "status 2", {"exit_code": 2}, "✗ Bash make  sandbox · allowed · status 2"),
        ("allow", "exit notes.md", {}, "● Bash make  sandbox · allowed · exit notes.md"),
        ("block", "any words", {"refusal": "blocked"}, "✗ Bash make  sandbox · blocked · not run"),
    ],
)
def test_how_a_call_ended_comes_from_its_fields(screen, verdict, summary, facts, line):
    feed = Feed(screen)
    feed.hear(events.ToolStarted("1", "Bash", "make", "sandbox"))
    feed.hear(events.Verdict("1", "make", verdict, 1, {}))
    failed = "refusal" in facts
    feed.hear(events.ToolFinished("1", "Bash", "make", "sandbox", summary, failed, **facts))
    assert written(screen) == f"{line}\n"
