"""The engine as a long-lived service: its sources and sinks, its ticks and its checkpoints."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from checkpoints.folder import StateFolder
from processor.decode.fields import FieldMaps
from processor.engine import Engine, running
from processor.plan import make_setup
from processor.settings import Settings, SinkSettings
from processor.sinks.files import RolledFiles
from processor.sinks.output import Output
from processor.sinks.stdout import Stdout
from processor.sources.follow import FollowedFile
from processor.sources.uploads import Uploads
from processor.streams import chosen_streams
from processor.waiting import set_within
from routing.times import wall_clock

TICK_SECONDS = 1.0


@dataclass(frozen=True)
class Daemon:
    settings: Settings
    engine: Engine
    uploads: Uploads
    #: The same for each side input.
    inputs: dict[str, Uploads]


def _sinks(settings: Settings, folder: StateFolder, others: Sequence[Output]) -> list[SinkSettings]:
    """Nothing is thrown away: results and rejected records that no sink keeps go to the state folder."""
    sinks = list(settings.sinks)
    fallback = SinkSettings(type="file", path=folder.path / "out")
    if not sinks and not others:
        sinks.append(fallback)
    if not any(sink.type == "file" and "rejected" in (sink.streams or chosen_streams(settings)) for sink in sinks):
        sinks.append(fallback.model_copy(update={"streams": ("rejected",)}))
    return sinks


def _outputs(settings: Settings, sinks: Sequence[SinkSettings]) -> Iterator[Output]:
    for sink in sinks:
        updates = sink.emit == "updates"
        for stream in dict.fromkeys(sink.streams or chosen_streams(settings)):
            if updates or stream != "latest":
                yield RolledFiles(sink.path, stream, updates) if sink.path else Stdout(stream, updates)


async def _keep_ticking(engine: Engine, stop: asyncio.Event) -> None:
    while not await set_within(stop, TICK_SECONDS):
        await engine.tick()


@asynccontextmanager
async def started(
    settings: Settings, folder: StateFolder, others: Sequence[Output] = (), now: Callable[[], int] = wall_clock
) -> AsyncIterator[Daemon]:
    """Recovers and runs. Leaving drains and checkpoints, and makes nothing final. A failure commits nothing."""
    outputs = [*_outputs(settings, _sinks(settings, folder, others)), *others]
    setup = make_setup(settings, (output.channel for output in outputs), provisional=True, now=now)
    fields, stop = FieldMaps(settings, setup.plan), asyncio.Event()
    async with running(setup, folder, outputs) as engine:
        uploads = {name: Uploads(own, engine, settings.clock.grace) for name, own in fields.items()}
        files = [FollowedFile(source.path, fields[source.input], engine) for source in settings.sources]
        jobs = [
            *(own.run() for own in uploads.values()),
            *(file.run(stop) for file in files),
            _keep_ticking(engine, stop),
            engine.keep_checkpointing(settings.checkpoint_every, stop),
        ]
        tasks = [engine.spawn(job) for job in jobs]
        try:
            yield Daemon(settings, engine, uploads[None], {name: own for name, own in uploads.items() if name})
            stop.set()
            for own in uploads.values():
                own.close()
            await asyncio.wait(tasks)
            await engine.checkpoint()
        finally:
            for own in uploads.values():
                own.abandon()
