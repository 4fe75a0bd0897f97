"""`tarry replay`: runs files to their end, and writes the final rows."""

import asyncio
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from actors.operators.eta import MAINTENANCE, ROUTES
from checkpoints.folder import StateFolder, claim
from processor.dashboard.report import Sample, write_report
from processor.decode.fields import FieldMap, FieldMaps
from processor.engine import Engine, running
from processor.plan import make_setup
from processor.settings import Settings
from processor.sinks.files import ResultFile
from processor.sources.files import Reader, open_reader
from processor.streams import chosen_streams
from processor.tally import Tally
from routing.clock import Backlog
from routing.errors import InputError, SettingsError
from routing.horizons import CLOSED
from routing.records import Batch, empty_batch
from routing.router import Parcel

STDIN = "-"
#: Entities are held against their horizons after about so many records. Fewer sweeps cost less, and more memory.
SWEEP_RECORDS = 1 << 17


@dataclass
class Outcome:
    tally: Tally = field(default_factory=lambda: Tally({}))
    entities: int = 0
    #: Each input's columns, and what is made of them.
    columns: dict[str, tuple[tuple[str, ...], FieldMap]] = field(default_factory=dict)
    #: False if it was stopped before the end.
    complete: bool = False


class Replay:
    """`sides` are files with the names of their side inputs. They are read first."""

    def __init__(
        self, settings: Settings, files: Sequence[str], sides: Sequence[tuple[str, str]], out: Path, form: str
    ) -> None:
        inputs = [*(file for _, file in sides), *files]
        if settings.state and STDIN in inputs:
            raise SettingsError("A replay of standard input cannot be resumed, so it cannot have a state.")
        self._settings, self.out = settings, out
        self.sizes = {name: 0 if name == STDIN else Path(name).stat().st_size for name in inputs}
        chosen = chosen_streams(settings, eta=any(name in (ROUTES.name, MAINTENANCE.name) for name, _ in sides))
        streams = dict.fromkeys([*chosen, "rejected"])
        self.outputs = [ResultFile(out, stream, form, always=stream in chosen) for stream in streams]
        for output in self.outputs:
            if output.path.exists() and any(output.path.samefile(name) for name in inputs if name != STDIN):
                raise InputError(f"{output.path} is an input, and would be written over. Choose another --out.")
        self._samples = [Sample(stream) for stream in streams if stream not in ("events", "latest", "eta", "rejected")]
        setup = make_setup(settings, (output.channel for output in self.outputs), provisional=False)
        maps = FieldMaps(settings, setup.plan)
        self._fields = dict.fromkeys(files, maps[None]) | {file: maps[name] for name, file in sides}
        if len(self._fields) < len({*sides, *files}):
            raise SettingsError("One file cannot feed two inputs.")
        shape = setup.shape | {
            "inputs": [_identity(Path(name)) for name in self.sizes if name != STDIN],
            "outputs": [output.path.name for output in self.outputs],
            "fields": settings.fields.model_dump(mode="json"),
        }
        self._setup = replace(setup, shape=shape)
        placeless = "events" in streams or settings.joins or settings.operators
        self._wanted = ("time",) if placeless else ("time", "lat", "lon")
        self._outcome = Outcome()

    async def run(self, stop: asyncio.Event, progress: Callable[[int], None]) -> Outcome:
        """`progress` is told how many bytes have been read. With a state, `stop` leaves a checkpoint to resume."""
        self._prepare()
        with self._state() as folder:
            async with running(self._setup, folder, [*self.outputs, *self._samples]) as engine:
                done = asyncio.Event()
                if self._settings.state:
                    checkpoints = engine.spawn(engine.keep_checkpointing(self._settings.checkpoint_every, done))
                await self._read_all(engine, stop, progress)
                done.set()
                if not stop.is_set():
                    await engine.finish()
                    self._outcome.complete = True
                await engine.drain()
                if self._settings.state:
                    await checkpoints
                    await engine.checkpoint()
                self._outcome.tally = engine.publisher.tally
                self._outcome.entities = sum(size.entities for size in engine.publisher.sizes)
        outcome, schemas = self._outcome, self._setup.plan.schemas
        if outcome.complete:
            for output in self.outputs:
                output.finish(schemas.get(output.name))
            write_report(self.out, self._settings.dashboard, self._samples, outcome.tally, outcome.entities, schemas)
        return outcome

    def _prepare(self) -> None:
        for name in self.sizes:
            if name != STDIN and Path(name).is_file():  # Fail before anything is written over.
                with self._reading(name):
                    pass
        self.out.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def _state(self) -> Iterator[StateFolder]:
        if self._settings.state is None:  # Rows that do not fit in memory still need a place.
            with TemporaryDirectory(prefix=".tarry-", dir=self.out) as scratch, claim(Path(scratch)) as folder:
                yield folder
            return
        with claim(self._settings.state) as folder:
            manifest = folder.read()
            if manifest and manifest.progress.floors == CLOSED:  # A finished replay has nothing to resume.
                folder.clear()
            yield folder

    @contextmanager
    def _reading(self, name: str) -> Iterator[Reader]:
        with ExitStack() as closing:
            file = cast(
                BufferedReader, sys.stdin.buffer if name == STDIN else closing.enter_context(Path(name).open("rb"))
            )
            reader = open_reader("stdin" if name == STDIN else name, file, self._fields[name], self._wanted)
            self._outcome.columns[reader.name] = reader.names, self._fields[name]
            yield reader

    async def _read_all(self, engine: Engine, stop: asyncio.Event, progress: Callable[[int], None]) -> None:
        """Each file is a partition, so that one yet to be read holds the stream clock."""
        for name in self.sizes:
            engine.router.clock.report(name, Backlog.ORDERED)
        done = unswept = 0
        for name, size in self.sizes.items():
            with self._reading(name) as reader:
                if position := engine.router.progress.positions.get(name):
                    reader.seek(position)

                def read(reader: Reader = reader) -> Batch | None:
                    return reader.read(engine.setup.now())

                batch = await engine.off_loop(read)
                while batch is not None:
                    parcel = Parcel(name, batch, Backlog.ORDERED, reader.position(), self._fields[name].input)
                    progress(done + reader.offset)
                    unswept = unswept % SWEEP_RECORDS + len(batch)
                    reading = engine.spawn(engine.off_loop(read))
                    await engine.submit(parcel, sweep=unswept >= SWEEP_RECORDS)
                    batch = await reading
                    if stop.is_set():
                        return
            done += size
            if name != next(reversed(self.sizes)):
                await engine.submit(Parcel(name, empty_batch(), Backlog.NONE))


def _identity(path: Path) -> str:
    status = path.stat()
    return f"{path}, {status.st_size} bytes, changed at {status.st_mtime_ns}"
