"""Starts the parts of a server together, and stops them in order."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import uvicorn

from cake.agent.resources import Operator
from cake.agent.start import start_session
from cake.agent.task import result_or_error
from cake.client.registry import Instance, claim, publish
from cake.config.options import Mode, Options
from cake.config.project import Project, find_project
from cake.core.concurrency import allow_descriptors
from cake.core.trust.config import load_trusted
from cake.errors import CakeError, SetupError
from cake.presentation.trust import trust_asker
from cake.serve.app import make_app
from cake.serve.heartbeat import Heartbeat
from cake.serve.limits import SessionLimits, can_stage
from cake.serve.pool import Pool, PoolLimits
from cake.serve.schedules import Scheduler
from cake.serve.settings import ServeSettings, load_serve_settings


class Server(NamedTuple):
    instance: Instance
    pool: Pool
    scheduler: Scheduler
    heartbeat: Heartbeat | None
    failure: asyncio.Future[CakeError]
    """Set when a part has stopped for good."""


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are cake's, which ends the sessions before the connections."""
        yield


@asynccontextmanager
async def open_server(
    options: Options,
    operator: Operator,
    limits: PoolLimits,
    *,
    port: int = 0,
    heartbeat: bool = False,
    telegram: bool = False,
) -> AsyncIterator[Server]:
    allow_descriptors(limits.max_sessions)
    project = find_project()
    settings = load_serve_settings() if heartbeat or telegram else ServeSettings()
    failure: asyncio.Future[CakeError] = asyncio.get_running_loop().create_future()
    async with AsyncExitStack() as stack:
        stack.enter_context(claim(project))
        listener = stack.enter_context(_listen(port))
        pool = await _open_pool(project, options, operator, limits)
        scheduler = Scheduler(pool)
        beat = Heartbeat(pool, settings.heartbeat) if heartbeat else None
        loops = [pool.close_idle_for_ever, scheduler.run_for_ever]
        loops += [beat.run_for_ever] if beat else []
        if telegram:
            from cake.serve.telegram.bot import open_bot

            bot = await stack.enter_async_context(open_bot(pool, settings.telegram, beat))
            loops.append(bot.run_for_ever)
        token = secrets.token_urlsafe(32)
        await stack.enter_async_context(_serving(pool, token, listener))
        stack.push_async_callback(pool.aclose)
        for loop in loops:
            task = asyncio.create_task(_watch(loop, failure))
            stack.push_async_callback(asyncio.wait, [task])
            stack.callback(task.cancel)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield Server(publish(project, url, token), pool, scheduler, beat, failure)


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=512)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise SetupError(f"cannot listen on port {port}: {cause}; choose another --port") from error
    # Connections inherit it. Without it each reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _open_pool(
    project: Project, options: Options, operator: Operator, limits: PoolLimits
) -> Pool:
    trusted = load_trusted(project, options, trust_asker(operator.confirm))
    settings = trusted.settings
    # Only staged sessions can work side by side, so that is the default where it can be had.
    chosen = "sandbox.mode" in trusted.origins or not can_stage(settings)
    mode: Mode = settings.sandbox.mode if chosen else "overlay"
    ceiling = SessionLimits(access=settings.access, mode=mode, network=settings.sandbox.network)
    # Every session would repeat the same warnings.
    once = operator._replace(on_warning=cache(operator.warn))

    # Whatever would refuse every session refuses the server, while somebody is there to see it.
    trial = replace(options, sandbox_mode=mode, no_session=True)
    session = await start_session(project, trial, once)
    await session.aclose()
    return Pool(project, options, ceiling, settings, limits, once)


@asynccontextmanager
async def _serving(pool: Pool, token: str, listener: socket.socket) -> AsyncIterator[None]:
    config = uvicorn.Config(
        make_app(pool, token),
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    server = _Uvicorn(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield
    finally:
        server.should_exit = True
        await task


async def _watch(loop: Callable[[], Awaitable[None]], failure: asyncio.Future[CakeError]) -> None:
    if isinstance(fault := await result_or_error(loop()), CakeError) and not failure.done():
        failure.set_result(fault)
