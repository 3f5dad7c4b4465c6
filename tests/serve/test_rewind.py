"""Going back through the server, as `cake attach` does."""

import pytest

from cake.client import ServerError
from tests.serve.helpers import serving, tasks_done
from tests.support.model import bash


async def test_a_client_undoes_calls_and_rewinds(repo, model):
    model.script(*(bash(f"touch {name}") for name in ("one", "two", "three")))
    async with serving() as server:
        session = await server.client.create()
        await session.send("Make them.")
        await tasks_done(session)
        await session.revise("undo", commands=1)
        prompt, _, second = await session.moments()
        assert (prompt.text, second.text) == ("Make them.", "Bash: touch two")
        lines = await session.rewind(second.id, files=True, conversation=True)
        assert "  D two" in lines
        with pytest.raises(ServerError, match="no longer"):
            await session.rewind(second.id, files=True, conversation=True)
        await session.send("Go on.")
        await tasks_done(session, 2)
        assert [file["path"] for file in (await session.changes())["files"]] == ["one"]
    assert len(model.results) == 1
