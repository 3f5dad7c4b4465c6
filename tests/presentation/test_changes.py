import json
from typing import get_args

import pytest

from cake.core.changes.results import Conflict, NoteKind, Summary, note
from cake.presentation.changes import Incomplete, changes_json, note_lines, revise, summary_lines
from tests.core.changes.rig import Rig


@pytest.fixture
def rig(repo):
    with Rig(repo) as made:
        yield made


def test_a_summary_is_small_and_reads_the_same_after_a_trip_through_json(rig):
    rig.sh("touch $'\\xff' $'\\e' f{001..500}")
    summary = rig.direct("rm $'\\xff' $'\\e' f*; touch $'\\xfe'; chmod +x $'\\xfe'; git tag v1")
    sent = json.dumps(summary._asdict(), ensure_ascii=False).encode()
    assert len(sent) < 1000
    assert json.loads(sent) == summary._asdict()
    assert summary_lines(Summary(**json.loads(sent)), slash=True) == [
        "Changed: 1 added, 502 deleted, repository .git updated.",
        "Deleted 502 files that no commit holds: \\x1b, "
        + ", ".join(f"f00{number}" for number in range(1, 10))
        + " and 492 more",
        "Can run code later: \\udcfe",
        "Next: /diff, /undo",
    ]


@pytest.mark.parametrize(("ref", "is_said"), [("remotes/origin/fix", True), ("heads/fix", False)])
def test_undo_says_that_a_push_stays(rig, ref, is_said):
    rig.direct(f"git update-ref refs/{ref} HEAD")
    assert any("was pushed" in line for line in revise(rig.review, "undo")) == is_said


@pytest.mark.parametrize("slash", [False, True])
def test_advice_names_the_commands_that_work_where_it_is_read(rig, slash):
    summary = rig.staged("echo run > f; echo run > g")
    rig.sh("echo mine > f")
    diff, apply, discard, undo = (
        f"/{name}" if slash else f"cake {name} {rig.session[:8]}"
        for name in ("diff", "apply", "discard", "undo")
    )
    path, redo = ("PATH", "/redo") if slash else ("-- PATH", "cake undo --redo")
    assert summary_lines(summary, slash=slash)[-1] == f"Next: {diff}, {apply} or {discard}"
    with pytest.raises(Conflict, match=f"`{diff}`.*`{discard} {path}`"):
        revise(rig.review, "apply", slash=slash)
    assert revise(rig.review, "discard", ["f"], slash=slash) == ["Discarded: 1 added."]
    applied = revise(rig.review, "apply", slash=slash)
    assert applied == ["Applied: 1 added.", "  A g", f"`{undo}` takes it back."]
    rig.sh("echo mine > g")
    with pytest.raises(Incomplete, match="`/rewind`" if slash else "`cake undo --skip`"):
        revise(rig.review, "undo", slash=slash)
    rig.sh("echo run > g")
    one_path = f"{redo} {path}"
    assert revise(rig.review, "undo", slash=slash) == [
        'Undid "cake apply": 1 deleted.',
        "  D g",
        f"`{redo}` takes this back, and `{one_path}` one path.",
    ]
    rig.sh("echo mine > g")
    with pytest.raises(Incomplete, match=f'(?s)Could not redo "cake apply".*`{one_path}`'):
        revise(rig.review, "redo", slash=slash)
    rig.sh("rm g")
    assert revise(rig.review, "redo", slash=slash) == ['Redid "cake apply": 1 added.', "  A g"]


def test_a_prompt_that_looks_like_advice_is_quoted_as_it_was(rig):
    rig.direct("touch f # cake undo 3f2a9c1e")
    assert "cake undo 3f2a9c1e" in revise(rig.review, "undo", slash=True)[0]


def test_the_notes_of_the_json_are_sentences(rig):
    rig.killed("touch f")
    assert changes_json(rig.review)["notes"] == [
        "The run was cut short, so this may include changes made just after it.",
        "May be yours, and undo would take them (`cake undo --redo -- PATH` brings one back): f",
    ]


@pytest.mark.parametrize("kind", get_args(NoteKind))
def test_every_note_has_words_that_cannot_drive_a_terminal(kind):
    [line] = note_lines([note(kind, "\x1b[2J{0}", "a\nb")])
    assert line.isprintable()
