"""The engine as a long-lived service: its sources and sinks, its ticks and its checkpoints."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from checkpoints.folder import StateFolder
from processor.core import Core, Standalone
from processor.decode.fields import FieldMaps
from processor.engine import Engine, running
from processor.links import Links
from processor.plan import make_setup
from processor.settings import Settings, SinkSettings
from processor.sinks.feed import Relay
from processor.sinks.files import RolledFiles
from processor.sinks.output import Output
from processor.sinks.stdout import Stdout
from processor.sources.follow import FollowedFile
from processor.sources.uploads import Uploads
from processor.streams import sink_streams
from processor.waiting import finish_within, set_within
from routing.times import wall_clock

if TYPE_CHECKING:
    from processor.kafka.source import KafkaSource

TICK_SECONDS = 1.0
#: How long a stop waits for each thing outside. What is not done by then is done after the next start.
PARTING_SECONDS = 5.0
#: Kafka sources pause while so many bytes of a stream wait for a Kafka sink.
_CONGESTION_BYTES = 128 << 20


@dataclass(frozen=True)
class Daemon:
    settings: Settings
    core: Core
    #: For events, under None, and for each side input.
    uploads: dict[str | None, Uploads]
    links: Links
    kafka_sources: Sequence["KafkaSource"] = ()
    relays: Sequence[Relay] = ()

    @property
    def inputs(self) -> list[str]:
        return [name for name in self.uploads if name]


def _sinks(settings: Settings, folder: StateFolder, others: Sequence[Output]) -> list[SinkSettings]:
    """Nothing is thrown away: results and rejected records that no sink keeps go to the state folder."""
    sinks = list(settings.sinks)
    fallback = SinkSettings(type="file", path=folder.path / "out")
    if not sinks and not others:
        sinks.append(fallback)
    if not any(sink.type == "file" and "rejected" in sink_streams(settings, sink) for sink in sinks):
        sinks.append(fallback.model_copy(update={"streams": ("rejected",)}))
    return sinks


def _outputs(settings: Settings, sinks: Sequence[SinkSettings]) -> Iterator[Output]:
    for sink in (sink for sink in sinks if sink.type in ("file", "stdout")):
        updates = sink.emit == "updates"
        for stream in sink_streams(settings, sink):
            yield RolledFiles(sink.path, stream, updates) if sink.path else Stdout(stream, updates)


def _relays(settings: Settings, folder: StateFolder) -> Iterator[Relay]:
    for sink in (sink for sink in settings.sinks if sink.type == "kafka"):
        from processor.kafka.sink import KafkaSink  # Slow to import.

        yield KafkaSink(sink, sink_streams(settings, sink), folder.path / "feeds")


def _kafka_sources(settings: Settings, fields: FieldMaps, core: Standalone, relays: list[Relay]) -> list["KafkaSource"]:
    if not (own := [source for source in settings.sources if source.type == "kafka"]):
        return []
    from processor.kafka.source import KafkaSource, source_name  # Slow to import.

    def congested() -> bool:
        return any(feed.waiting_bytes > _CONGESTION_BYTES for relay in relays for feed in relay.feeds)

    router = core.engine.router
    router.clock.watch([source_name(topic) for source in own for topic in source.topic])
    return [KafkaSource(one, fields[one.input], core, positions=router.positions, congested=congested) for one in own]


async def _keep_ticking(engine: Engine, stop: asyncio.Event) -> None:
    while not await set_within(stop, TICK_SECONDS):
        await engine.tick()


@asynccontextmanager
async def started(
    settings: Settings, folder: StateFolder, others: Sequence[Output] = (), now: Callable[[], int] = wall_clock
) -> AsyncIterator[Daemon]:
    """Recovers and runs. Leaving drains and checkpoints, and makes nothing final. A failure commits nothing."""
    relays = list(_relays(settings, folder))
    outputs = [*_outputs(settings, _sinks(settings, folder, others)), *others]
    outputs += [feed for relay in relays for feed in relay.feeds]
    setup = make_setup(settings, (output.channel for output in outputs), provisional=True, now=now)
    fields, links, stop, finish = FieldMaps(settings, setup.plan), Links(), asyncio.Event(), asyncio.Event()
    async with running(setup, folder, outputs) as engine:
        core = Standalone(engine)
        uploads = {name: Uploads(own, core, settings.clock.grace) for name, own in fields.items()}
        files = [FollowedFile(source.path, fields[source.input], engine) for source in settings.sources if source.path]
        topics = _kafka_sources(settings, fields, core, relays)
        jobs = [
            *(own.run() for own in uploads.values()),
            *(file.run(stop) for file in files),
            _keep_ticking(engine, stop),
            engine.keep_checkpointing(settings.checkpoint_every, stop),
        ]
        tasks = [engine.spawn(job) for job in jobs]
        readers = [engine.spawn(links.keep(own.name, functools.partial(own.read, stop))) for own in topics]
        writers = [engine.spawn(links.keep(own.name, functools.partial(own.run, finish))) for own in relays]
        try:
            yield Daemon(settings, core, uploads, links, topics, relays)
            stop.set()
            for own in uploads.values():
                own.close()
            await finish_within(PARTING_SECONDS, readers)
            await asyncio.wait(tasks)
            await engine.checkpoint()
            finish.set()
            for relay in relays:
                relay.wake()
            await finish_within(PARTING_SECONDS, writers)
        finally:
            for own in uploads.values():
                own.abandon()
