"""What each HTTP route does."""

import asyncio

import orjson
from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from processor import metrics
from processor.api.replies import RefusalError, reply, try_later
from processor.daemon import Daemon
from processor.decode.fields import unknown_input
from processor.decode.message_pack import as_json
from processor.settings import MAX_SHARDS
from processor.sources.layout import BOM
from processor.sources.uploads import FullError, StoppingError

MAX_BODY_BYTES = 16 << 20
_CLUSTER_SECONDS = 10
_FLAGS = {"true": True, "1": True, "": True, "false": False, "0": False}


async def _body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            return await request.read()
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise RefusalError(400, "The body is cut short, or does not fit its Content-Encoding.") from None
    except web.HTTPRequestEntityTooLarge:
        pass
    raise RefusalError(413, f"The body is over {MAX_BODY_BYTES >> 20} MB. Send it in parts.")


async def _upload(request: web.Request) -> bytes:
    """The body as JSON."""
    body = await _body(request)
    if "msgpack" not in request.headers.get("Content-Type", "").lower():
        return body.removeprefix(BOM)
    try:
        return as_json(body)
    except ValueError as error:
        raise RefusalError(400, f"Nothing was taken: {error}.") from None


def _is_backfill(request: web.Request) -> bool:
    value = request.query.get("backfill", "false").lower() if request.query_string else "false"
    if value not in _FLAGS:
        raise RefusalError(400, "backfill must be true or false.")
    return _FLAGS[value]


class Routes:
    def __init__(self) -> None:
        #: None while it recovers or stops.
        self.daemon: Daemon | None = None

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/events", self._events),
            web.post("/v1/inputs/{name}", self._events),
            web.get("/v1/horizons", self._horizons),
            web.put("/v1/shards", self._shards),
            web.get("/metrics", self._metrics),
            web.get("/healthz", self._health),
            web.get("/readyz", self._readiness),
        ]

    def _ready(self) -> Daemon:
        if self.daemon is None:
            raise try_later(503, "Tarry is starting or stopping.")
        return self.daemon

    async def _events(self, request: web.Request) -> web.Response:
        backfill, body = _is_backfill(request), await _upload(request)
        daemon, name = self._ready(), request.match_info.get("name")
        if name is not None and name not in daemon.inputs:
            raise RefusalError(404, unknown_input(name, daemon.inputs))
        if cause := daemon.core.refusal():
            daemon.uploads[name].note_refusal()
            raise try_later(503, f"Nothing was taken: {cause}.")
        try:
            taken = daemon.uploads[name].take(body, backfill=backfill)
            receipt = await (asyncio.wait_for(taken, _CLUSTER_SECONDS) if daemon.settings.cluster else taken)
        except TimeoutError:
            raise try_later(503, "Kafka has not confirmed it. Send this again: duplicates do no harm.") from None
        except FullError:
            raise try_later(429, "Too many uploads are waiting. Nothing was taken.") from None
        except StoppingError:
            raise try_later(503, "Tarry is stopping. Send this again: duplicates do no harm.") from None
        # Devices retry on an error, so a record that was read and refused for good is not one.
        unreadable = receipt["rejected"].keys() == {"malformed"} and not receipt["accepted"] + receipt["duplicates"]
        return reply(receipt, 202 if "queued" in receipt else 400 if unreadable else 200)

    async def _horizons(self, request: web.Request) -> web.Response:
        return reply(self._ready().core.horizon_report())

    async def _shards(self, request: web.Request) -> web.Response:
        try:
            count = orjson.loads(await _body(request))["shards"]
        except (ValueError, TypeError, KeyError):
            count = None
        if type(count) is not int or not 1 <= count <= MAX_SHARDS:
            raise RefusalError(400, f'The body must be {{"shards": N}}, with N from 1 to {MAX_SHARDS}.')
        if (engine := self._ready().core.engines().get(None)) is None:
            raise RefusalError(409, "A cluster grows by starting more nodes.")
        await engine.shielded(engine.rescale(count))
        return reply({"shards": count})

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=metrics.exposition(self.daemon), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _health(self, request: web.Request) -> web.Response:
        return reply({"status": "alive"})

    async def _readiness(self, request: web.Request) -> web.Response:
        if outages := self._ready().links.outages:
            return reply({"error": "Something that Tarry needs is down.", "outages": outages}, 503)
        return reply({"status": "ready"})
