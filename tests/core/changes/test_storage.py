import os
import stat
import subprocess

import pytest

from cake.core.changes import progress
from cake.core.changes.review import Review
from cake.core.changes.store import prune
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.store.records import changes_dir
from cake.core.changes.tracker import forget
from cake.errors import CakeError, SetupError
from cake.presentation.changes import recover
from tests.core.changes.test_properties import killed_at
from tests.support.user import CAKE

RANDOM = "head -c 100000 /dev/urandom > f"


def stored(rig, pattern):
    return sorted((changes_dir() / rig.project.key).glob(pattern))


def pack_bytes(rig):
    return sum(min(s.st_size, s.st_blocks * 512) for s in map(os.stat, stored(rig, "packs/*")))


def test_everything_stored_is_private(plain):
    plain.direct("echo secret > .env")
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [changes_dir(), *stored(plain, "**/*")]}
    assert modes == {0o600, 0o700}


def test_old_snapshots_go_and_staged_work_stays(plain, monkeypatch):
    plain.sh("seq 10 > text")
    plain.staged("sed -i 1d text", session="staged")
    plain.direct(RANDOM, "rm f; echo mine >> text")
    monkeypatch.setattr(prune, "MAX_AGE_SECONDS", -1)
    os.utime(changes_dir() / ".pruned", (0, 0))
    prune.prune_if_due(ChangeHistory("another-project"))
    assert pack_bytes(plain) < 10_000
    assert [path.name for path in stored(plain, "sessions/*")] == ["staged"]
    plain.review.apply()
    assert plain.read("text") == plain.sh("seq 2 10; echo mine")


def test_the_oldest_steps_go_when_history_grows_too_large(plain, monkeypatch):
    monkeypatch.setattr(prune, "MAX_HISTORY_BYTES", 150_000)
    monkeypatch.setattr(prune, "FRESH_SECONDS", -1)
    plain.direct(*[RANDOM] * 6)
    assert pack_bytes(plain) < 310_000
    plain.review.undo()
    plain.review.undo()
    with pytest.raises(CakeError, match="nothing to undo"):
        plain.review.undo()


def test_a_large_loss_is_not_pruned_by_the_next_prompt(plain, monkeypatch):
    monkeypatch.setattr(prune, "MAX_HISTORY_BYTES", 50_000)
    plain.sh(RANDOM)
    plain.direct("rm f", "touch g")
    plain.review.undo(["f"])
    assert plain.sh("ls") == "f\ng\n"


def test_old_versions_of_a_large_file_do_not_stay_with_its_small_neighbours(plain, monkeypatch):
    monkeypatch.setattr(prune, "MAX_STEPS", 1)
    plain.direct(*(f"head -c 2000000 /dev/urandom > large; echo 1 > {name}" for name in "abcde"))
    prune.prune_if_due(ChangeHistory(plain.project.key), now=True)
    assert pack_bytes(plain) < 4_100_000


def test_a_run_that_fills_the_file_system_is_undone_once_its_output_is_deleted(plain, monkeypatch):
    monkeypatch.setenv("CAKE_JUDGE", "off")
    script = f"""
        mount -t tmpfs -o size=8m small .; cd $PWD; export CAKE_DATA_DIR=$PWD/data
        mkdir project; cd project; seq 50000 > work
        {CAKE} exec -- 'rm work; cat /dev/zero > large'
        cat /dev/zero > ../rest  # cake may have stopped the command while there was room.
        {CAKE} undo || ls -A
        rm large; {CAKE} undo; ls -A; tail -1 work
    """
    done = subprocess.run(["unshare", "-Urm", "sh", "-c", script], capture_output=True, text=True)
    assert "No space left on device; free some space" in done.stderr
    assert done.stdout == "large\nwork\n50000\n"


def test_forgetting_a_session_removes_what_it_deleted(plain):
    plain.sh(RANDOM)
    plain.direct("rm f")
    forget(plain.project, plain.session)
    assert pack_bytes(plain) < 10_000


def test_a_newer_format_is_refused_and_damage_is_named(plain):
    plain.direct("touch f")
    [step] = stored(plain, "sessions/*/steps/*")
    data = step.read_bytes()
    step.write_bytes(data.replace(b"changes 2", b"changes 3"))
    with pytest.raises(SetupError, match="newer cake"):
        plain.review.undo()
    step.write_bytes(data[:-1] + b"?")
    with pytest.raises(CakeError, match=f"{step} is damaged"):
        plain.review.undo()
    plain.direct("touch g")
    plain.review.undo()
    assert plain.sh("ls") == "f\n"


def test_a_damaged_overlay_can_be_discarded(plain):
    plain.staged("touch f")
    stored(plain, "sessions/*/overlay/record")[0].write_bytes(b"rubbish")
    with pytest.raises(CakeError, match="damaged"):
        plain.review.apply()
    Review(plain.project, plain.session).discard()
    assert stored(plain, "sessions/*") == []


def kill_once_committed(action):
    for step in range(100):
        assert killed_at(step, action)
        if list(changes_dir().glob("journals/*.committed")):
            return
        recover()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_recovery_keeps_what_the_user_wrote_since_the_kill(plain):
    plain.sh("echo old > f")
    plain.direct("echo run | tee f new")
    kill_once_committed(plain.review.undo)
    plain.sh("echo mine | tee f new")
    assert "changed meanwhile" in recover()[1]
    assert plain.sh("cat f new .cake-*") == "mine\nmine\nold\n"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_nothing_is_pruned_under_an_unfinished_apply(plain):
    plain.sh("echo old > f")
    plain.staged("echo run > f")
    kill_once_committed(plain.review.apply)
    prune.prune_if_due(ChangeHistory(plain.project.key), now=True)
    recover()
    plain.review.undo()
    assert plain.read("f") == "old\n"


def test_a_session_id_is_no_path(plain):
    with pytest.raises(SetupError, match="not a session id"):
        forget(plain.project, "../packs")


def test_long_operations_show_progress(plain, monkeypatch):
    monkeypatch.setattr(progress, "EVERY_SECONDS", 0)
    heard = []
    plain.sh("touch f")
    tracker = plain.tracker(progress=heard.append)
    tracker.begin("slow")
    plain.sh("rm f")
    tracker.close()
    Review(plain.project, progress=heard.append).undo()
    doing = {line.partition(":")[0] for line in heard}
    assert doing == {"Taking a snapshot", "Checking for conflicts", "Writing"}
