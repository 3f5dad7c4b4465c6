"""Whatever the run and the user do in turns, undo loses nothing of the user's."""

import random

import pytest

from tests.core.changes.git.turns import commit, during, state

BOTH = {
    "commit": commit("{0}") + " {0}",
    "branch": "git branch {0}",
    "tag": "git tag -am {0} {0}",
    "switch": "git switch -qc {0}",
    "stash": "echo {0} >> README.md; git stash push -qm {0} README.md",
    "stage": "echo {0} > {0}; git add {0}",
    "gc": "git gc -q --prune=now",
    "pack": "git pack-refs --all",
}
LOSSES = {
    "drop": "git stash drop -q $(git stash list --format='%gd %s' | awk '/old/ {{print $1}}') || :",
    "delete": "git branch -qD old || :",
}


@pytest.mark.parametrize("seed", [0, 2, 26])
def test_turns(rig, seed):
    chance = random.Random(seed)
    rig.sh("git branch old; echo old >> README.md; git stash -qm old")
    turns, made = [], []
    for number in range(7):
        is_run = chance.random() < 0.5 or not number
        kind = chance.choice([*BOTH, *(LOSSES if is_run else ())] if number else ["branch"])
        if kind == "drop" and any(done == "drop" for done, _, _ in made):
            continue
        name = f"{'run' if is_run else 'user'}{number}"
        turns.append(((BOTH | LOSSES)[kind].format(name), is_run))
        made.append((kind, name, is_run))
    during(rig, *turns)
    rig.sh(chance.choice(["true", BOTH["gc"]]))
    before = state(rig)
    done = rig.review.undo()
    after = state(rig)
    refs = rig.sh("git for-each-ref --format='%(refname:short)'").split()
    found = {
        "commit": rig.sh("git log --branches --format=%s").split(),
        "stash": rig.sh("git stash list --format=%s").split(),
        "stage": rig.sh("git ls-files").split(),
    }
    assert "old" in refs
    assert "old" in found["stash"]
    for kind, name, is_run in made:
        if kind in ("gc", "pack", *LOSSES):
            continue
        is_there = name in found.get(kind, refs)
        if not is_run:
            assert is_there, str((made, after))
        elif is_there and kind != "commit":
            assert not done.is_complete, str((made, after))
    rig.sh(BOTH["gc"])
    rig.review.redo()
    assert state(rig) == before, str(made)
