import asyncio

from tests.serve.helpers import serving
from tests.support.model import bash
from tests.support.waiting import until


async def test_a_job_keeps_its_session_open_until_a_client_stops_it(repo, model):
    model.script(bash("echo begun; sleep 600", background=True), "Started.")
    async with serving(idle=0.1) as server:
        session = await server.client.create()
        await session.send("Build.")
        await until(lambda: len(model.requests) == 2 and not server.pool.known[session.id].busy)
        await asyncio.sleep(0.4)
        assert (await session.jobs())[0].startswith("1  running")
        while (await session.jobs("output", 1))[0] != "begun":
            await asyncio.sleep(0.01)
        assert "stopped by the user" in (await session.jobs("stop"))[0]
        await until(lambda: not server.pool.open)
