"""Write replaces only what the model has seen, and no tool writes over a save."""

import os

import pytest

from tests.support.agent import run_task, session_with
from tests.support.model import call

OLD = "".join(f"line {number}\n" for number in range(1, 31))
SAVED = OLD.replace("line 20\n", "mine\n")
REFUSED = "Error: Nothing was written"


@pytest.fixture
def file(repo):
    (repo / "a.txt").write_text(OLD)
    return repo / "a.txt"


def read(path="a.txt", **lines):
    return call("Read", path=path, **lines)


def write(path="a.txt", content="new\n"):
    return call("Write", path=path, content=content)


def edit(old="line 2\n", new="two\n"):
    return call("Edit", path="a.txt", edits=[{"old_text": old, "new_text": new}])


def after(action, reply):
    """The user acts while the model thinks."""
    return lambda _: [action(), reply][1]


@pytest.mark.parametrize("first", [read, edit, lambda: write(content=OLD)])
async def test_a_save_is_shown_and_kept_until_the_model_reads_it(model, file, first):
    save = lambda: file.write_text(file.read_text().replace("line 20\n", "mine\n"))  # noqa: E731
    model.script(first(), after(save, write()), write(), read(), write())
    await run_task()
    _, refused, again, reread, written = model.results
    assert refused.startswith(REFUSED) and "\n-line 20\n+mine\n" in refused
    assert again.startswith(REFUSED) and "20\tmine" in reread
    assert written.startswith("Replaced") and file.read_text() == "new\n"


async def test_what_was_never_read_or_did_not_change_may_be_written(model, file):
    model.script(write(), [edit("new", "newer"), write()], after(file.touch, write(content="x")))
    await run_task()
    assert not any(result.startswith("Error") for result in model.results)
    assert file.read_text() == "x"


async def test_every_name_of_the_file_is_guarded(model, file, repo):
    (repo / "soft").symlink_to("a.txt")
    (repo / "here").symlink_to(".")
    os.link(file, repo / "hard")
    names = ["./a.txt", str(file), "here/a.txt", "soft", "hard"]
    model.script(read(), after(lambda: file.write_text(SAVED), list(map(write, names))))
    await run_task()
    assert [result[: len(REFUSED)] for result in model.results[1:]] == [REFUSED] * len(names)
    assert file.read_text() == SAVED


async def test_an_edit_or_a_read_elsewhere_does_not_count_as_seeing_the_save(model, file):
    model.script(
        read(end_line=3),
        after(lambda: file.write_text(SAVED), [edit(), read(end_line=10), write()]),
        [read(start_line=18, end_line=22), write()],
    )
    await run_task()
    assert "other changes" in model.results[1]
    assert "+mine" in model.results[3] and "+two" not in model.results[3]
    assert model.results[5].startswith("Replaced")


async def test_reading_page_by_page_sees_a_change_that_spans_the_pages(model, file):
    pages = [read(end_line=10), read(start_line=11, end_line=20), read(start_line=21)]
    model.script(read(), after(lambda: file.write_text(OLD.upper()), [*pages, write()]))
    await run_task()
    assert model.results[-1].startswith("Replaced")


async def test_a_deleted_file_comes_back_only_on_a_second_try(model, file):
    model.script(read(), after(file.unlink, write()), write())
    await run_task()
    assert "deleted or moved" in model.results[1] and model.results[2].startswith("Created")


async def test_a_subagent_and_its_parent_have_each_seen_their_own(model, file):
    delegate = call("Agent", task="Rewrite it.")
    model.script(read(), after(lambda: file.write_text(SAVED), delegate))
    model.script(read(), write(content="child\n"), "Done.", write())
    await run_task()
    assert "+child" in model.results[-1] and file.read_text() == "child\n"


async def test_it_holds_in_a_later_prompt_after_undo_and_after_resuming(model, file):
    async with session_with() as session:
        model.script(read(), write("other.txt"), "Done.", write(), "Done.", write())
        await session.prompt("One.")
        await session.revise("undo")
        file.write_text(SAVED)
        await session.prompt("Two.")
        assert "\n-line 20\n+mine\n" in model.results[-1]
    await run_task(resume=session.id)
    assert model.results[-1].startswith(REFUSED) and "\n-new\n+line 1\n" in model.results[-1]
    assert file.read_text() == SAVED


async def test_a_save_between_the_read_and_the_write_of_an_edit_stays(model, file, monkeypatch):
    async with session_with() as session:
        sandbox, saves = session.resources.sandbox.current, [SAVED]
        real_write = sandbox.write

        async def save_first(*args, **more):
            if saves:
                file.write_text(saves.pop())
            return await real_write(*args, **more)

        monkeypatch.setattr(sandbox, "write", save_first)
        model.script(edit())
        await session.prompt("Edit.")
    assert file.read_text() == SAVED.replace("line 2\n", "two\n")
