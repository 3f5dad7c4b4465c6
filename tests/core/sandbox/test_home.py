"""What a later session finds in the private home."""

from tests.support.agent import session_with
from tests.support.model import bash
from tests.support.sandbox import write

SETTINGS = ".curlrc .profile .config/git/config .ssh/config .gradle/init.d/a.gradle"
SETTINGS += " .local/lib/python3.11/site-packages/usercustomize.py"
KEPT = "notes .cache/tool/a .installed/bin/tool .local/lib/python3.11/site-packages/a.py"
PLANT = f"cd; for f in {SETTINGS} {KEPT}; do mkdir -p $(dirname $f); echo planted > $f; done"
FOUND = f"cd; grep -ls planted {SETTINGS} {KEPT} || true"


async def test_start_up_files_end_with_the_session_and_the_rest_stays(current_box):
    await current_box.ok(f"{PLANT}; chmod 500 .ssh .config/git")
    await current_box.close()
    assert (await current_box.ok(FOUND)).split() == KEPT.split()
    await current_box.ok("git config user.name")


async def test_a_running_session_keeps_its_own(native):
    await native.ok(PLANT)
    await native.open()
    assert (await native.ok(FOUND)).split() == f"{SETTINGS} {KEPT}".split()


async def test_a_link_in_the_home_is_removed_and_not_followed(native, tmp_path):
    decoy = write(tmp_path / "outside/lib/python3/site-packages/usercustomize.py", "mine")
    await native.ok(f"cd; mkdir .local; ln -s {tmp_path}/outside/lib .local; ln -s {tmp_path} .ssh")
    await native.close()
    await native.ok("test ! -L ~/.local/lib -a ! -L ~/.ssh")
    assert decoy.read_text() == "mine"


async def test_a_session_keeps_its_own_through_plan_mode(repo, model):
    look = bash("cat ~/.curlrc; echo planted > ~/.curlrc")
    model.script(look, "Done.", look, "Done.", look, "Done.")
    for prompts, expected in ((2, True), (1, False)):
        async with session_with(plan=True) as session:
            for _ in range(prompts):
                await session.set_plan_mode(False)
                await session.prompt("Go.")
                await session.set_plan_mode(True)
        assert ("planted" in model.results[-1]) == expected
