"""The real program and sandbox, with the user's git at work beside a command that writes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.core.changes.git.turns import commit, state
from tests.support.waiting import wait_until

BUSY = "until [ -e done ]; do echo $RANDOM > busy; git log >/dev/null; sleep .02; done"


@pytest.mark.parametrize("access", ["workspace-write", "danger-full-access"])
def test_the_users_git_work_survives_and_the_runs_goes(rig, user, monkeypatch, access):
    monkeypatch.setenv("CAKE_JUDGE", "off")
    script = f"git branch early; sleep .2; {BUSY}; {commit('theirs')} theirs; git tag late"
    with ThreadPoolExecutor() as pool:
        run = pool.submit(user.cake, "exec", "--sandbox", access, "--", script)
        wait_until(lambda: (rig.root / "busy").exists() or run.done())
        try:
            rig.sh(f"{commit('mine')}; git tag v1; git gc -q")
            rig.sh("git update-index --add --cacheinfo 100644,$(git rev-parse :mine),staged")
            rig.sh("git stash store $(git stash create kept); sleep .3")
        finally:
            rig.sh("touch done")
        run.result()
    user.cake("undo")
    seen = [line for line in state(rig) if not line.startswith(("stash", " D", "??"))]
    assert seen == ["main mine", "v1 mine", "On main: kept", "## main", "AD staged"]
    assert not list(user.home.rglob(".cake-git-*"))
