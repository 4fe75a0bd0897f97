"""`tarry run`: the daemon behind its HTTP server."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from aiohttp import web

from checkpoints.folder import StateFolder, claim
from processor.api.guard import guard
from processor.api.routes import MAX_BODY_BYTES, Routes
from processor.daemon import Daemon, started
from processor.settings import Settings, split_address
from processor.sinks.output import Output
from routing.errors import SettingsError

_log = logging.getLogger("tarry")
_BACKLOG = 4096
#: By the time the server stops, every upload taken has its answer, so only slow clients are cut off.
_LAST_SECONDS = 2.0


@asynccontextmanager
async def _listening(settings: Settings, routes: Routes) -> AsyncIterator[str]:
    app = web.Application(middlewares=[guard(settings.token)], client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes.table())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_LAST_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *split_address(settings.listen), backlog=_BACKLOG).start()
        except OSError as error:
            raise SettingsError(f"listen: {settings.listen} cannot be used: {error.strerror}.") from None
        yield f"http://{settings.listen.rpartition(':')[0]}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def _daemon(
    settings: Settings, folder: StateFolder, others: Sequence[Output], url: str
) -> AbstractAsyncContextManager[Daemon]:
    if not settings.cluster:
        return started(settings, folder, others)
    from processor.cluster.node import joined  # Slow to import.

    return joined(settings, folder, url)


@asynccontextmanager
async def serving(settings: Settings, others: Sequence[Output] = ()) -> AsyncIterator[Daemon]:
    """The probes are answered from the start, so that a long recovery is not taken for a hang."""
    assert settings.state
    routes = Routes(settings)
    with claim(settings.state) as folder:
        async with _listening(settings, routes) as url, _daemon(settings, folder, others, url) as daemon:
            routes.daemon = daemon
            role = f"in the cluster {settings.cluster.group}" if settings.cluster else f"with {settings.shards} shards"
            _log.info("Ready on %s %s. The state is in %s.", url, role, settings.state)
            try:
                yield daemon
            finally:
                routes.daemon = None
    _log.info("Stopped.")


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    async with serving(settings):
        await stop.wait()
