import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.errors import SetupError
from cake.tools import outputs
from cake.tools.outputs import OutputStore, output_folder
from tests.support.agent import run_task
from tests.support.model import bash


def test_small_or_unlimited_output_is_untouched():
    store = OutputStore("s")
    assert store.fit("é" * 50, 100) == "é" * 50
    assert store.fit("x" * 10**6, None) == "x" * 10**6
    assert not any(store.folder.iterdir())


@given(st.text(min_size=1, max_size=30), st.integers(600, 3000))
def test_a_preview_fits_and_the_private_copy_is_whole(piece, limit):
    store, text = OutputStore("s"), piece * 3001
    preview = store.fit(text, limit)
    assert len(preview.encode()) <= limit
    path = Path(re.search(r"Read or Grep (\S+) for all of it", preview)[1])
    assert path.read_bytes() == text.replace("\0", " ").encode()
    assert path.stat().st_mode & 0o077 == store.folder.stat().st_mode & 0o077 == 0


def test_the_oldest_files_make_room(monkeypatch):
    monkeypatch.setattr(outputs, "MAX_SESSION_BYTES", 2500)
    store = OutputStore("s")
    (store.folder / "a-servers-files").mkdir()
    for age, letter in enumerate("abc"):
        os.utime(re.search(r"Grep (\S+)", store.fit(letter * 1000, 600))[1], (age, age))
    assert sorted(path.read_text()[0] for path in store.folder.glob("*.txt")) == ["b", "c"]


def test_old_folders_expire_unless_their_session_is_open():
    still_open = OutputStore("open")
    OutputStore("recent")
    OutputStore("old").fit("x" * 1000, 600)
    (still_open.folder.parent / "old/a-servers-files/pages").mkdir(parents=True)
    for name in ("open", "old", ".expired"):
        os.utime(still_open.folder.parent / name, (0, 0))
    OutputStore("new")
    assert {path.name for path in still_open.folder.parent.glob("[!.]*")} == {
        "open",
        "recent",
        "new",
    }


def test_a_failed_store_still_previews():
    store = OutputStore("s")
    store.folder.rmdir()
    assert "could not be stored" in store.fit("x" * 1000, 600)


def test_an_unusable_cache_folder_is_named(user):
    (user.home / ".cache").touch()
    with pytest.raises(SetupError, match="CAKE_DATA_DIR"):
        OutputStore("s")


@pytest.mark.parametrize("no_session", [False, True])
async def test_no_session_keeps_output_only_until_the_end(user, repo, model, no_session):
    model.script(bash("seq 100000"), bash(f"tail -n 1 {user.home}/.cache/cake/outputs/*/*.txt"))
    _, session = await run_task(no_session=no_session)
    assert model.results[1].startswith("100000")
    assert output_folder(session.id).exists() != no_session
