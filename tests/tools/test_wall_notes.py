"""The file tools name a wall, also where they succeed."""

import pytest

from tests.support.sandbox import write


async def test_a_write_beside_the_project_is_explained(tools, user):
    assert "private home" in await tools.text("Write", path="~/plan.md", content="a")
    edits = [{"old_text": "a", "new_text": "b"}]
    assert "private home" in await tools.text("Edit", path="~/plan.md", edits=edits)
    assert not (user.home / "plan.md").exists()
    for path in ("plan.md", "/tmp/plan.md"):
        assert "sandbox" not in await tools.text("Write", path=path, content="a")


async def test_a_search_or_a_read_outside_is_explained(tools, user):
    write(user.home / "data/a.csv")
    assert "--add-dir" in await tools.text("Glob", pattern="*.csv", path="~")
    assert "--add-dir" not in await tools.text("Glob", pattern="*.csv")
    with pytest.raises(Exception, match="--add-dir"):
        await tools.call("Grep", pattern="x", path="~/data")
    with pytest.raises(OSError, match="--add-dir"):
        await tools.call("Read", path="~/data/a.csv")
