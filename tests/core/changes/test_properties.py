"""For random file operations, apply equals a direct run, and undo equals the start."""

import errno
import itertools
import os
import shlex
import sys
from contextlib import contextmanager

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from cake.core.changes.review import Review
from cake.core.changes.tracker import has_pending
from cake.errors import CakeError
from cake.presentation.changes import recover
from tests.core.changes.rig import Rig, sh

START = r"""
mkdir -p a/a a/b b/b empty
printf 'one\ntwo\n' | tee a/a/a a/a/b a/c b/b/c c >/dev/null
printf '\0\1' > b/a; chmod 755 a/c; ln -s ../c b/c; ln -s a $'o d\n\xff'
"""
NAMES = ["a", "a", "b", "b", "c", r"$'o d\n\xff'", "'-\"é'"]
paths = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map(lambda n: "./" + "/".join(n))
texts = st.sampled_from(["", r"one\ntwo\n", r"one\nTWO\n", r"no end", r"\0\377", r"a\r\nb\r\n"])
ORDINARY = [
    "[ -p {p} ] || printf {text} > {p}",
    "[ -p {p} ] || printf {text} >> {p}",
    "rm -rf {p}",
    "mkdir -p {p}",
    "rm -rf {p}; mkdir -p {p}; printf {text} > {p}/c",
    "rm -rf {p}; printf {text} > {p}",
    "rm -rf {p}; ln -s {q} {p}",
    "[ -d {p} ] || mv -T {p} {q}",
    "[ -f {p} ] && chmod 755 {p}",
]
ODD = [
    "chmod 000 {p}",
    "chmod 555 {p}",
    "chmod 700 {p}",
    "mkfifo {p}",
    "rm -rf {p}; mkdir {p}",
    '[ -f {p} ] && t=$(stat -c %y {p}) && printf O 1<> {p} && touch -d "$t" {p}',
]


def scripts(operations):
    operation = st.builds(
        lambda form, p, q, text: form.format(p=p, q=q, text=shlex.quote(text)),
        st.sampled_from(operations),
        paths,
        paths,
        texts,
    )
    return st.lists(operation, min_size=3, max_size=12).map(
        lambda lines: "set +e; umask 022\n" + "\n".join(lines) + "\ntrue"
    )


prompts = st.lists(scripts(ORDINARY + ODD), min_size=1, max_size=3)
counter = itertools.count()
EXAMPLES = int(os.environ.get("CAKE_TEST_EXAMPLES", "15"))
# Shrinking would run the sandbox for many minutes, and the scripts are short as they are.
SEEDED = settings(max_examples=EXAMPLES, phases=[Phase.generate], report_multiple_bugs=False)


@contextmanager
def fresh(user):
    root = user.home / f"tree{next(counter)}"
    root.mkdir()
    sh(root, START)
    with Rig(root) as rig:
        yield rig


@SEEDED
@given(prompts)
def test_overlay_then_apply_equals_a_direct_run(user, prompts):
    with fresh(user) as direct, fresh(user) as rig:
        start = rig.tree()
        direct.staged(*prompts, mode="bind")
        summary = rig.staged(*prompts)
        assert rig.tree() == start
        assert bool(summary.changed) == (direct.tree() != start)
        if summary.changed:
            rig.review.apply()
            assert rig.tree() == direct.tree()
            rig.review.undo()
            assert rig.tree() == start


@SEEDED
@given(scripts(ORDINARY), st.randoms(use_true_random=False))
def test_applying_path_by_path_equals_a_direct_run(user, script, random):
    with fresh(user) as direct, fresh(user) as rig:
        direct.sh(script)
        rig.staged(script)
        while has_pending(rig.project, rig.session):
            path = random.choice(sorted(rig.statuses()))
            try:
                rig.review.apply([path])
            except CakeError as error:
                assert "name the whole folder" in str(error)
                rig.review.apply([path.partition("/")[0]])
            assert not has_pending(rig.project, rig.session) or path not in rig.statuses()
        assert rig.tree() == direct.tree()


@SEEDED
@given(prompts)
def test_a_direct_run_then_undo_equals_the_start(user, prompts):
    with fresh(user) as rig:
        trees = [rig.tree()]
        for script in prompts:
            if rig.direct(script).changed:
                trees.append(rig.tree())
            assert rig.tree() == trees[-1]
        for earlier in reversed(trees[:-1]):
            rig.review.undo()
            assert rig.tree() == earlier
        for later in trees[1:]:
            rig.review.redo()
            assert rig.tree() == later


@SEEDED
@given(scripts(ORDINARY))
def test_git_apply_turns_the_patch_into_the_same_files(user, script):
    def files(rig):
        return {path: value for path, value in rig.tree().items() if value[0][0] != "d"}

    with fresh(user) as rig, fresh(user) as copy:
        # A patch cannot say that an empty folder has gone.
        for each in (rig, copy):
            each.sh("find . -type d -empty -delete")
        rig.direct(script)
        if patch := rig.review.patch():
            (user.home / "patch").write_bytes(patch)
            copy.sh("umask 022; git apply ../patch")
        assert files(copy) == files(rig)


WRITES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod", "os.link"}


def killed_at(step, action, disk_full=False):
    """Run `action` in a child whose `step`th write kills it, or finds the disk full from then on.

    False if the action got through.
    """
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 2 if disk_full else -9)
        return status != 0
    writes = itertools.count()
    events = WRITES - {"os.remove", "os.rmdir", "os.chmod"} if disk_full else WRITES

    def watch(event, arguments):
        creates = event == "open" and arguments[2] & os.O_EXCL
        if (creates or event in events) and next(writes) >= step:
            if disk_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            os.kill(os.getpid(), 9)

    status = 1
    try:
        sys.addaudithook(watch)
        action()
        status = 0
    except CakeError as error:
        status = 2 if "No space left" in str(error) else 1
    finally:
        os._exit(status)


EVERY_KIND = """
echo new > c; rm -r a/a; echo file > a/a; rm b/a; mkdir -p b/a/in; echo x > b/a/in/x
ln -sfn elsewhere b/c; rmdir empty; chmod 555 b/a/in; chmod 700 a
"""


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("action", "disk_full"), [("apply", False), ("undo", False), ("apply", True)]
)
@settings(SEEDED, max_examples=max(EXAMPLES // 10, 2))
@given(extra=scripts(ORDINARY))
def test_a_fault_at_each_step_leaves_all_or_nothing(user, action, disk_full, extra):
    script, outcomes = EVERY_KIND + extra, set()
    with fresh(user) as direct, fresh(user) as rig:
        old = rig.tree()
        direct.staged(script, mode="bind")
        new = direct.tree()
        rig.staged(script, mode="overlay" if action == "apply" else "bind", session="first")
        if action == "undo":
            old, new = new, old
        else:
            rig.tracker("overlay", fork_of="first").close()
        for step in itertools.count():
            review = Review(rig.project, rig.session)
            killed = killed_at(step, getattr(review, action), disk_full)
            outcomes.update(note.split()[0] for note in recover())
            assert recover() == []
            if rig.tree() != old:
                assert rig.tree() == new
                if not killed:
                    break
                if action == "undo":
                    review.redo()
                else:
                    review.undo()
                    rig.tracker("overlay", fork_of="first").close()
                assert rig.tree() == old
            assert killed
    assert outcomes == ({"Finished"} if disk_full else {"Rolled", "Finished"})
