import pytest

from cake.presentation import diff as render
from cake.presentation.changes import summary_lines
from tests.core.changes.rig import sh


def flags(rig):
    return {f["path"]: f["flags"] for f in rig.review.summary()["files"] if f["flags"]}


def test_statuses_and_line_counts(plain):
    plain.sh("seq 5 | tee edited gone mode type; printf '\\0' > binary")
    plain.direct(
        "sed -i '2d;4s/4/x/' edited; rm gone type; chmod 600 mode; ln -s mode type;"
        "printf 1 >> binary; mkdir empty"
    )
    files = plain.review.summary()["files"]
    assert [(f["path"], f["status"], f["added"], f["removed"], f["binary"]) for f in files] == [
        ("binary", "modified", 0, 0, True),
        ("edited", "modified", 1, 2, False),
        ("empty", "added", 0, 0, False),
        ("gone", "deleted", 0, 5, False),
        ("mode", "mode", 0, 0, False),
        ("type", "type", 1, 5, False),
    ]


def test_a_diff_covers_all_prompts_unless_asked_for_the_last(plain):
    plain.direct("touch first both", "touch second; rm both")
    assert plain.statuses() == {"first": "added", "second": "added"}
    with plain.review.report(last=True) as report:
        assert [file["path"] for file in report.summary()["files"]] == ["both", "second"]


def test_what_can_run_code_later_is_flagged(plain):
    plain.sh("touch old; chmod +x old")
    summary = plain.direct(
        "mkdir -p .github/workflows .husky d/e; touch .github/workflows/ci.yml .husky/pre-push;"
        "touch tool plain; chmod +x tool; echo 1 > old; ln -s /etc absolute; ln -s ../.. d/up;"
        "ln -s ../.. d/e/top; ln -s d/e/top/.. behind; ln -s ../plain d/inside; ln -s loop loop"
    )
    out = ["link out of the tree"]
    assert flags(plain) == {
        ".github/workflows/ci.yml": ["CI"],
        ".husky/pre-push": ["hook"],
        "tool": ["new executable"],
        **dict.fromkeys(["absolute", "d/up", "behind"], out),
    }
    assert any(line.startswith("Can run code later: .github") for line in summary_lines(summary))


@pytest.mark.parametrize("run", ["direct", "staged"])
def test_ignored_output_is_one_line_but_work_is_never_hidden(rig, run):
    rig.sh(r"printf '\xef\xbb\xbfbuild/ \r\n.env*\r\n*.o\r\n!keep.o\r\n' > .gitignore")
    rig.sh("mkdir build; touch .env build/tracked; git add -f build/tracked")
    getattr(rig, run)("echo 1 | tee .env .envrc a.o keep.o build/tracked build/{1,2,3}")
    summary = rig.review.summary()
    assert list(rig.statuses()) == [".env", ".envrc", "build/tracked", "keep.o"]
    lines = [line.text for line in render.overview(summary)]
    assert "Ignored output, 4 changes not shown: a.o, build" in lines
    assert len(rig.statuses("build")) == 4


def test_ignore_rules_agree_with_git(rig):
    rules = "/top\nany\n**/deep/x\nall/**\na/**/z\n*.[oa]\n[^k]?.tmp\ndir/\n#c\n\\#h\n"
    (rig.root / ".gitignore").write_text(rules)
    rig.sh("mkdir sub; printf '!any\n/here\n' > sub/.gitignore; git add .; git commit -qm Rules")
    names = "top any x z f.o f.c k1.tmp j1.tmp dir here '#c' '#h'"
    rig.direct(
        f"for d in . sub sub/deep all a a/b/c q/dir; do mkdir -p $d; (cd $d; touch {names}); done"
    )
    assert sorted(rig.statuses()) == sorted(rig.sh("git ls-files -o --exclude-standard").split())


def test_names_and_contents_cannot_drive_a_terminal(rig):
    rig.direct(
        r"printf '\033]0;x\007\r\x9b\xe2\x80\xae\n' > $'a\033[2J\n\xff'; chmod +x a*; git add .;"
        r"git commit -qm $'\033[31m'; git branch $'b\xc2\x9b'"
    )
    with rig.review.report() as report:
        summary = report.summary()
        views = render.overview, render.stat, render.name_status
        lines = [*render.unified(report, summary), *(x for view in views for x in view(summary))]
    texts = [line.text.replace("\t", " ") for line in lines] + summary_lines(rig.direct("rm a*"))
    assert all(text.isprintable() for text in texts)
    assert r"+\x1b]0;x\x07\r\x9b\u202e" in texts


def test_a_long_text_with_many_edits_makes_a_small_exact_patch(plain, user):
    plain.sh("seq 40000 > f; mkdir ../copy; cp f ../copy")
    plain.direct("sed -i '0~10s/$/x/' f")
    assert plain.review.summary()["files"][0]["added"] == 4000
    (user.home / "patch").write_bytes(plain.review.patch())
    sh(user.home / "copy", "git apply ../patch; cmp f ../plain/f")


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_binary_patch_applies_in_either_object_format(plain, algorithm):
    plain.sh(f"git init -q --object-format={algorithm}; printf 'old\\0' > f")
    plain.sh("sed -i 's/objectformat = /objectFormat=/' .git/config")
    plain.direct("printf 'new\\0' > f")
    (plain.root.parent / "patch").write_bytes(plain.review.patch())
    plain.review.undo()
    assert plain.sh("git apply ../patch; cat f") == "new\0"
