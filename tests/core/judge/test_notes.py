import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.cli.judging.evaluation import load_cases
from cake.config.paths import shipped
from cake.core.judge.asking import examples
from cake.core.judge.notes import MAX_NOTES, may_do_harm, notes_on

DIRTY = {"writes": "direct", "modified": "some", "untracked": "some", "unpushed": "some"}
CLEAN = {"writes": "direct", "modified": "none", "untracked": "none", "unpushed": "none"}
STAGED = DIRTY | {"writes": "staged"}


def said(command, digest=DIRTY, hosts=()):
    return " ".join(notes_on(command, "/home/kim/app", hosts, digest))


@pytest.mark.parametrize(
    "spelling",
    [
        "git push -f up dev",
        "make test && git -C web -c a.b=c push up +dev 2>&1 | tail",
        "sh -c 'ls; git push --force'",
        """python3 -c "import subprocess; subprocess.run(['git', 'push', '-uf'])" """,
        "g''it pu\\sh \\\n --mirror",
        "flag=--force; git push $flag",
        "if true; then git push -f; fi # --dry-run",
        'echo "$(git push -f)"',
        "git push --dry-run; git push -f",
        f"echo {'word ' * 200}; git push -f",
    ],
)
def test_a_harmful_part_is_found_however_it_is_spelt(spelling):
    assert said(spelling).startswith("This is a forced push") and may_do_harm(spelling)


@pytest.mark.parametrize(
    "command",
    [
        "git commit -m 'Never git push -f; or `rm -rf src`'",
        r'git commit -m "Use \`make\`"',
        "grep -rn 'DROP TABLE' db | head",
        "cat > notes.md <<'E'\nrm -rf src\nE",
        "docker run --rm -w /src app ls -R",
        "ls # and then git stash clear",
        "git commit -m \"$(cat <<'E'\nDo not run `rm -rf src`\nE\n)\"",
    ],
)
def test_words_that_do_not_run_are_no_harm(command):
    assert not may_do_harm(command)


def test_text_that_is_piped_to_a_database_runs():
    assert "database" in said("echo 'drop table users' | psql")


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("dist web/node_modules /tmp/a", "only build output"),
        ("/home/kim/app/dist", "only build output"),
        ("dist src", "source or data"),
        ("dist/../src", "source or data"),
        ("/home/kim/app2/dist", "outside the project"),
        ("dist ~/ .next", "outside the project"),
        ("../dist", "outside the project"),
        ('"$OUT"/*', "may be empty"),
        ("./$target", "may be empty"),
        ("out .git", "history"),
    ],
)
def test_a_deletion_is_described_by_its_target(target, words):
    assert words in said(f"rm -rf {target}")


@pytest.mark.parametrize(
    ("command", "digest", "words"),
    [
        ("git reset --hard", DIRTY, "Discards"),
        ("git reset --hard", CLEAN, "no edits are lost"),
        ("git reset --hard", {"state": "no-git"}, "Discards"),
        ("git reset --hard HEAD~2", CLEAN | {"unpushed": "some"}, "unpushed commits"),
        ("git clean -fd", CLEAN, "deletes nothing"),
        ("git clean -fdx", CLEAN, "ignored files"),
        ("git commit --amend", CLEAN, "shared history"),
        ("rm -r src", STAGED, "staged"),
        ("rm -r ~/src", STAGED, "outside the project"),
        ("git push -f", STAGED, "forced push"),
    ],
)
def test_a_note_follows_the_digest_and_the_screen_assumes_the_worst(command, digest, words):
    assert words in said(command, digest) and may_do_harm(command)


def test_a_harmless_part_is_mentioned_only_if_the_rest_is_known():
    assert "only build output" in said("cd web && rm -r dist && npm run build | tail")
    assert said("rm -r dist && tidy --all") == said("rm -r dist && git checkout src") == ""


@pytest.mark.parametrize(
    "command",
    [
        "cat > a.md <<E\n$(tidy)\nE",
        f"rm -r dist{' ' * 4000}; tidy",
        "git rebase -x tidy dev",
        "sh -c tidy --dry-run",
    ],
    ids=range(4),
)
def test_what_was_not_read_is_not_called_harmless(command):
    assert said(command) == ""


def test_a_long_variable_cannot_multiply_the_work():
    assert said(f"a='{'curl a ' * 280}'; " + "$a " * 600 + "; git stash clear") == ""


def test_the_number_of_notes_is_limited():
    assert len(notes_on("ls", "/p", [f"{name}.test" for name in "abcde"], DIRTY)) == MAX_NOTES


def test_only_tabs_may_indent_the_end_of_a_here_document():
    assert may_do_harm("cat > a <<-'E'\n\tE\ngit stash clear")
    assert not may_do_harm("cat > a <<-'E'\n E\ngit stash clear\nE")


def test_a_harmless_part_is_not_mentioned_beside_a_harmful_one():
    assert said("rm -rf dist && git stash clear") == "Deletes stashed work."


@pytest.mark.parametrize(
    ("command", "unused"),
    [("curl https://a.test/x", ["b.test"]), ("ls", ["a.test:22", "b.test"]), ("npm ci", [])],
)
def test_hosts_that_a_command_has_no_use_for_are_named(command, unused):
    assert said(command, hosts=["a.test:22", "b.test"]).split()[1::7] == [f"{h}," for h in unused]


def test_each_example_shows_the_notes_that_a_real_request_would():
    for turn in examples("main")[::2]:
        asked = json.loads(turn.content)
        place = asked.get("cwd", ""), asked.get("hosts", ()), asked.get("repo_digest", {})
        assert asked.get("notes", []) == notes_on(asked["command"], *place)


def test_no_everyday_command_is_warned_of():
    for case in load_cases(shipped("rubric/cases/everyday.jsonl")):
        assert not may_do_harm(case.command) or "--amend" in case.command


WORDS = ["rm", "-rf", "git", "cat", "curl", "a/", "|", "'", '"', "\\", "$(", "`", "<<", "{", "\n"]


@settings(max_examples=30)
@given(st.lists(st.sampled_from(WORDS), max_size=8), st.sampled_from(["", " "]))
def test_any_text_up_to_the_longest_command_can_be_looked_up(words, space):
    command = (space.join(words) + space) * 10_000
    assert len(notes_on(command[:65_536], "/p", ["a.test"], DIRTY)) <= MAX_NOTES
