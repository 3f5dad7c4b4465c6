"""What the store keeps, what that costs, and what it does about damage."""

import itertools
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from zlib import crc32

import pytest

from cake.core.changes import progress
from cake.core.changes.review import Review
from cake.core.changes.roots import Roots
from cake.core.changes.store import content, prune, scan
from cake.core.changes.store.content import Packer, Store
from cake.core.changes.store.history import ChangeHistory
from cake.core.changes.store.records import changes_dir
from cake.core.changes.store.snapshot import View, compare
from cake.core.changes.store.writers import open_for_writing
from cake.core.entries import Change
from cake.errors import CakeError
from cake.presentation.changes import recover
from cake.store.files import private_dir
from tests.core.changes.rig import Rig, sh, tree
from tests.core.changes.test_properties import killed_at
from tests.core.changes.test_storage import kill_once_committed, pack_bytes, stored

MB = 1 << 20
FORKS = pytest.mark.filterwarnings("ignore:.*fork")
PACKAGES = "touch package.json; mkdir -p node_modules/x; echo patched > node_modules/x/i.js"


def random_file(name, size):
    return f"head -c {size} /dev/urandom > {name};"


def snapshot(rig, **options):
    history = ChangeHistory.of(rig.project)
    with history.lock, Store(history.folder) as store:
        return history.snapshot(store, Roots.of(rig.root, [rig.root]), None, **options)


def test_a_changed_row_costs_about_what_changed(plain):
    with closing(sqlite3.connect(plain.root / "db")) as db, db:
        db.execute("create table t (a)")
        db.executemany("insert into t values (?)", ([os.urandom(1000)] for _ in range(20_000)))
    before = plain.tree()
    plain.direct("touch first")
    first = pack_bytes(plain)
    update = "import sqlite3; d = sqlite3.connect('db'); d.execute('update t set a = 1 where rowid = 9999'); d.commit()"  # noqa: E501
    plain.direct(f'{sys.executable} -c "{update}"', "echo row >> db")
    assert first > 20_000_000 and pack_bytes(plain) - first < 250_000
    assert (plain.root / "db").stat().st_nlink == 1
    for _ in range(3):
        plain.review.undo()
    assert plain.tree() == before


@pytest.mark.parametrize("size", [100_000, 3 * MB])
def test_copies_and_renames_are_stored_once(plain, size):
    plain.sh(random_file("a", size) + "cp a b")
    plain.direct("mv a c; cp b d", "mkdir e; mv b e")
    assert size < pack_bytes(plain) < size + 20_000


def test_holes_are_not_read_or_stored_and_come_back(plain):
    poke = "printf data | dd of=image bs=1 conv=notrunc status=none seek="
    plain.sh(f"truncate -s 500G image; {poke}70000; {poke}300G")
    plain.direct(f"{poke}5G", "rm image")
    plain.review.undo()
    plain.review.undo()
    found = (plain.root / "image").stat()
    assert pack_bytes(plain) < 100_000
    assert found.st_size == 500 << 30 and found.st_blocks * 512 < 50_000
    with (plain.root / "image").open("rb") as image:
        parts = [os.pread(image.fileno(), 4, at) for at in (70_000, 5 << 30, 300 << 30)]
    assert parts == [b"data", bytes(4), b"data"]


@pytest.mark.parametrize("size", [0, 4097, content.SMALL_BYTES, content.SMALL_BYTES + 1, 400_001])
@pytest.mark.parametrize(
    "pattern", [b"\0", b"x", b"x" + bytes(9000), bytes(70_000) + b"x"], ids=len
)
def test_content_is_the_same_in_every_form(plain, size, pattern):
    data = (pattern * (size // len(pattern) + 1))[:size]
    (plain.root / "f").write_bytes(data)
    with Store(ChangeHistory.of(plain.project).folder) as store:
        live = store.disk.entry(str(plain.root / "f"))
        with Packer(store) as packer:
            forms = [live, live.holding(data), packer.keep(live), packer.keep(live.holding(data))]
        for form in forms:
            with (plain.root / "copy").open("wb") as copy:
                store.write_to(form, copy.fileno())
            assert store.read(form, size) == data == (plain.root / "copy").read_bytes()
            assert all(store.same(form, other) for other in forms)
            assert not store.same(form, live.holding(data[:-1] + b"y"))


def test_what_has_no_room_is_named_and_takes_none_from_the_rest(plain, monkeypatch):
    monkeypatch.setattr(content, "free_bytes", lambda _: 6 * MB - pack_bytes(plain))
    plain.sh(PACKAGES + ";" + "".join(random_file(f"node_modules/{n}", 200_000) for n in range(20)))
    plain.sh(random_file("a.img", 8 * MB) + random_file("z.ipynb", 2 * MB) + "echo 1 > z.txt")
    taken = snapshot(plain)
    assert [os.path.basename(path) for path in taken.not_kept] == ["a.img", "node_modules"]
    assert 2 * MB < pack_bytes(plain) < 2 * MB + 50_000


def test_pruning_frees_the_chunks_that_nothing_needs(plain, monkeypatch):
    monkeypatch.setattr(prune, "MAX_STEPS", 1)
    plain.sh(random_file("f", 8 * MB))
    plain.direct("truncate -s 1M f")
    before = plain.tree()
    plain.direct("echo row >> f")
    prune.prune_if_due(ChangeHistory.of(plain.project), now=True)
    assert pack_bytes(plain) < MB + 100_000
    plain.review.undo()
    assert plain.tree() == before


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(b ^ 1 for b in path.read_bytes()))


DAMAGE = pytest.mark.parametrize("damage", [overwrite, os.unlink, lambda p: os.truncate(p, 9)])


@DAMAGE
@pytest.mark.parametrize("kind", ["packs/pack-*", "packs/data-*", "packs/list-*"])
def test_damage_is_never_restored(plain, damage, kind):
    plain.sh(random_file("small", 1000) + random_file("large", MB))
    before = plain.tree()
    plain.direct(random_file("small", 1000) + random_file("large", MB))
    after = plain.tree()
    for path in stored(plain, kind):
        damage(path)
    with suppress(CakeError):
        plain.review.undo()
    now = plain.tree()
    assert now != before and now.keys() == before.keys()
    assert all(now[name] in (before[name], after[name]) for name in now)


@DAMAGE
@pytest.mark.parametrize("kind", ["packs/*", "packs/data-*", "index/*", "latest", "place"])
def test_the_next_run_takes_a_fresh_copy_of_what_was_damaged(plain, monkeypatch, damage, kind):
    monkeypatch.setattr(scan, "COARSEST_TICK_NS", 0)
    plain.sh("mkdir d;" + random_file("d/small", 1000) + random_file("d/large", MB))
    plain.direct("touch first")
    before = plain.tree()
    assert stored(plain, kind)
    for path in stored(plain, kind):
        damage(path)
    plain.direct("rm -r d")
    plain.review.undo()
    assert plain.tree() == before


def test_one_changed_byte_in_a_pack_is_enough_for_a_fresh_copy(plain, monkeypatch):
    monkeypatch.setattr(scan, "COARSEST_TICK_NS", 0)
    plain.sh("echo precious > f")
    plain.direct("touch first")
    for path in stored(plain, "packs/*"):
        path.write_bytes(path.read_bytes().replace(b"precious", b"previous"))
    plain.direct("echo previous > f")
    plain.review.undo()
    assert plain.read("f") == "precious\n"


def test_dependency_folders_come_back(plain):
    plain.sh(PACKAGES + "; mkdir -p .venv/lib; touch .venv/pyvenv.cfg; echo 1 > .venv/lib/a")
    before = plain.tree()
    plain.direct(
        "echo broken > node_modules/x/i.js; rm -r .venv; mkdir .venv; touch .venv/pyvenv.cfg"
    )
    plain.review.undo()
    assert plain.tree() == before


def test_a_quick_snapshot_puts_off_dependencies_and_large_files_only_once(plain, monkeypatch):
    monkeypatch.setattr(scan, "LARGE_BYTES", MB)
    monkeypatch.setattr(scan, "COARSEST_TICK_NS", 0)
    plain.sh(PACKAGES + "; mkdir __pycache__;" + random_file("large", 2 * MB))
    quick = snapshot(plain, quick=True)
    assert [os.path.basename(path) for path in quick.deferred] == ["large", "node_modules"]
    snapshot(plain, since=quick)
    assert not any(b"patched" in path.read_bytes() for path in stored(plain, "packs/*"))
    assert pack_bytes(plain) < 10_000
    history = ChangeHistory.of(plain.project)
    with Store(history.folder) as store:
        monkeypatch.setattr(progress, "EVERY_SECONDS", 0)
        whole = history.complete(store, quick, (heard := []).append)
        assert heard[0].startswith("Copying dependencies")
        plain.sh("echo broken > node_modules/x/i.js")
        assert View(store, whole, {}).read(f"{plain.root}/node_modules/x/i.js") == b"patched\n"
    assert whole.left_out == (f"{plain.root}/__pycache__",)
    again = snapshot(plain, quick=True)
    assert (again.deferred, again.dependencies) == ((), (f"{plain.root}/node_modules",))


def test_a_patched_snapshot_equals_a_new_one(plain):
    plain.sh("mkdir -p a/b gone; touch a/b/kept a/b/edited gone/x file")
    before = snapshot(plain)
    plain.sh("echo 1 > a/b/edited; rm -r gone file; mkdir file; touch file/new; chmod 700 a")
    names = ["a", "a/b/edited", "gone", "gone/x", "file", "file/new"]
    with Store(ChangeHistory.of(plain.project).folder) as store:
        paths = [f"{plain.root}/{name}" for name in names]
        with Packer(store) as packer:
            entries = {path: packer.keep(store.disk.entry(path)) for path in paths}
        root = str(plain.root)
        sides = scan.patched(store, before, entries).roots[root], snapshot(plain).roots[root]
        assert list(compare(store, [Change(root, *sides)])) == []


def moved(rig, name="other"):
    return Rig(rig.root.rename(rig.root.with_name(name)))


@FORKS
@pytest.mark.parametrize("how", ["direct", "killed"])
def test_undo_follows_a_moved_project(plain, how):
    plain.sh('echo old > f; ln -s "$PWD/f" link')
    before = plain.tree()
    getattr(plain, how)("echo run > f; rm link")
    other = moved(moved(plain), "third")
    other.review.undo()
    assert other.tree() == before and not plain.root.exists()


def test_staged_work_follows_a_moved_project(plain):
    plain.sh("seq 9 > f")
    plain.staged("sed -i 1d f; touch new")
    plain.sh("echo mine >> f")
    other = moved(plain)
    other.review.apply()
    assert other.sh("cat f new") == other.sh("seq 2 9; echo mine")


def test_a_copy_or_a_new_project_at_the_old_path_has_no_history(plain):
    plain.sh("echo old > f")
    plain.direct("echo run > f")
    sh(plain.root.parent, "cp -a plain copy; mv plain other; cp -a other plain")
    for name in ("copy", "plain"):
        with pytest.raises(CakeError, match="nothing to undo"):
            Rig(plain.root.with_name(name)).review.undo()
    Rig(plain.root).direct("touch new")
    Rig(plain.root.with_name("other")).review.undo()
    assert sh(plain.root.parent, "cat {copy,plain,other}/f plain/new") == "run\nrun\nold\n"


@FORKS
def test_a_kill_while_history_moves_loses_nothing(plain):
    plain.sh("mkdir plain; echo old > plain/f")
    plain.direct("echo run > plain/f")
    rig = plain
    for step in itertools.count():
        root = rig.root.rename(rig.root.with_name(f"name{step}"))
        killed = killed_at(step, lambda root=root: Rig(root))
        rig = Rig(root)
        assert rig.statuses() == {"plain/f": "modified"}
        if not killed:
            break
    rig.review.undo()
    assert step > 5 and rig.read("plain/f") == "old\n"


@FORKS
def test_an_interrupted_undo_is_finished_in_the_new_place(plain):
    plain.sh("echo old > f")
    plain.direct("echo run > f")
    kill_once_committed(plain.review.undo)
    plain.root.rename(other := plain.root.with_name("other"))
    assert recover() == []
    Rig(other)
    assert recover()[0].startswith("Finished")
    assert sh(other, "ls -A; cat f") == "f\nold\n"


@pytest.mark.parametrize("run", ["echo run >> a", "echo run > a; rm b", "sed -i 1d a"])
def test_a_restored_file_is_right_under_each_name(plain, run):
    plain.sh("seq 3 > a; ln a b; ln a ../outside")
    plain.direct(run)
    plain.review.undo()
    assert plain.sh("cat a b ../outside; ls -A") == "1\n2\n3\n" * 3 + "a\nb\n"
    assert (plain.root / "b").samefile(plain.root.with_name("outside"))


def test_neither_undo_nor_apply_writes_to_a_file_that_the_run_did_not(plain):
    plain.sh("echo old > a; echo other > ../outside")
    plain.direct("ln -f ../outside a")
    plain.review.undo()
    plain.sh("ln ../outside b")
    plain.staged("echo run >> b")
    plain.review.apply()
    assert plain.sh("cat a b ../outside") == "old\nother\nrun\nother\n"


@FORKS
@pytest.mark.parametrize("disk_full", [False, True])
def test_a_fault_at_each_step_leaves_every_name_right(plain, disk_full):
    plain.sh("mkdir ../out; echo old | tee a > c; ln a b; ln a ../out/a")
    plain.direct("echo run | tee -a a c")
    for step in itertools.count():
        killed = killed_at(step, Review(plain.project).undo, disk_full)
        recover()
        seen = {data for _, data in (plain.tree() | tree(plain.root / "../out")).values()}
        assert seen - {None} in ({b"old\n"}, {b"old\nrun\n"})
        if not killed:
            break
        if b"old\n" in seen:
            plain.review.redo()
    assert plain.sh("ls -A; cat b") == "a\nb\nc\nold\n"


@FORKS
@pytest.mark.parametrize(("since", "content"), [("true", "old\n"), ("echo mine > a", "mine\n")])
def test_a_kill_in_the_middle_of_a_write_in_place(plain, since, content):
    plain.sh("echo old > a; ln a ../outside")
    plain.direct("echo run >> a")

    def undo():
        write_to = Store.write_to

        def cut_short(store, entry, fd):
            if os.fstat(fd).st_nlink > 1:
                os.write(fd, b"ol")
                os.kill(os.getpid(), 9)
            write_to(store, entry, fd)

        Store.write_to = cut_short
        plain.review.undo()

    assert killed_at(1000, undo)
    plain.sh(since)
    recover()
    assert plain.sh("cat ../outside") == content


def test_files_that_a_program_can_write_are_found(plain):
    plain.sh("for f in read written mapped closed; do echo 1 > $f; done; ln written alias")
    script = """if True:
        import ctypes, os
        open("closed", "a").close()
        held = open("read"), open("written", "a")
        with open("mapped", "r+") as file:
            ctypes.CDLL(None).mmap(None, ctypes.c_size_t(2), 3, 1, file.fileno(), ctypes.c_long(0))
        print(flush=True)
        os.read(0, 1)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=plain.root, **pipes) as program:
        program.stdout.readline()
        found = open_for_writing([*map(str, plain.root.iterdir()), f"{plain.root}/absent"])
    assert sorted(map(os.path.basename, found)) == ["alias", "mapped", "written"]
    assert {holder.pid for holder in found.values()} == {program.pid}


@FORKS
def test_a_damaged_journal_is_named_once_and_stops_nothing(plain):
    plain.sh("echo old > f")
    plain.direct("echo run > f")
    kill_once_committed(plain.review.undo)
    overwrite(next(changes_dir().glob("journals/*")))
    assert "may be half done" in recover()[0]
    plain.review.undo()
    assert plain.read("f") == "old\n"


@pytest.mark.parametrize(("since", "content"), [("rm f", b"old\n"), ("echo new > f", None)])
def test_a_hard_link_of_format_1_serves_until_it_is_written_to(plain, since, content):
    plain.sh("echo old > f; touch -d 2020-01-01 f")
    with Store(ChangeHistory.of(plain.project).folder) as store:
        os.link(plain.root / "f", private_dir(store.folder) / "link-1")
        entry = store.disk.entry(f"{plain.root}/f")._replace(ref=("link-1", crc32(b"old\n"), 4))
        plain.sh(f"{since}; touch -d 2020-01-01 f")
        assert store.read(entry, 100) == content
