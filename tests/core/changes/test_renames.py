import pytest

from cake.core.changes.store.content import Store
from cake.presentation.changes import revise, summary_lines
from cake.presentation.diff import name_status
from tests.core.changes.rig import sh, tree

FILES = (
    "mkdir -p old/sub; seq 50 > old/a; seq 100 150 > old/sub/b; touch old/empty;"
    "printf 'x\\0y' > blob; seq 200 250 > 'a text'; seq 300 310 > unlike; ln -s blob link"
)
MOVES = (
    "mv old new; mv blob data; mv link ln; mv 'a text' é; echo more >> é; chmod +x é;"
    "rm unlike; seq 400 410 > fresh"
)


def listing(rig, *paths):
    return [line.text for line in name_status(rig.review.summary(paths))]


def test_renames_are_listed_once_and_the_patch_applies(plain, user):
    plain.sh(f"{FILES}; cp -a . ../copy")
    assert summary_lines(plain.direct(MOVES))[:2] == [
        "Changed: 1 added, 1 deleted, 6 renamed.",
        "Deleted 1 file that no commit holds: unlike",
    ]
    assert listing(plain) == [
        *("R\tblob\tdata", "A\tfresh", "R\tlink\tln", "R\told/a\tnew/a"),
        *("R\told/empty\tnew/empty", "R\told/sub/b\tnew/sub/b", "D\tunlike", "R\ta text\té"),
    ]
    assert plain.statuses("blob") == {"blob": "deleted", "data": "added"}
    patch = plain.review.patch()
    assert patch.count(b"\nrename from ") == 6
    (user.home / "patch").write_bytes(patch)
    sh(user.home / "copy", "git apply ../patch")
    assert tree(user.home / "copy") == plain.tree()
    assert "  R new/ -> old/ (3 files)" in revise(plain.review, "undo")


@pytest.mark.parametrize("name", ["old", "new"])
@pytest.mark.parametrize("staged", [False, True])
def test_either_name_takes_both_ends(plain, name, staged):
    plain.sh("mkdir -p old/sub; seq 9 | tee old/a > old/sub/b")
    if staged:
        plain.staged("mv old new; touch other")
        assert "  R old/ -> new/ (2 files)" in revise(plain.review, "apply", [name])
        assert (plain.sh("ls"), plain.statuses()) == ("new\n", {"other": "added"})
        return
    plain.direct("mv old new; touch other")
    plain.review.undo([name])
    assert plain.sh("ls . old") == ".:\nold\nother\n\nold:\na\nsub\n"
    plain.review.redo([name])
    assert plain.sh("ls . new") == ".:\nnew\nother\n\nnew:\na\nsub\n"


def test_each_file_is_read_a_fixed_number_of_times(plain, monkeypatch):
    plain.sh("for i in {100..199}; do printf 'shared\\n%s\\n' $i-{1..5} > a$i; done")
    plain.direct("for i in {100..199}; do sed 1s/s/S/ a$i > b$i; rm a$i; done")
    reads, chunks = [], Store.chunks
    monkeypatch.setattr(Store, "chunks", lambda *args: reads.append(1) or chunks(*args))
    with plain.review.report() as report:
        files = report.summary(counts=False)["files"]
    assert [file["renamed_from"] for file in files[100:]] == [f"a{i}" for i in range(100, 200)]
    assert len(reads) < 10 * 200
