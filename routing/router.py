"""Turns batches, in the order they are handed over, into the journal's entries."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from routing.clock import Backlog, ClockState, Reading, StreamClock
from routing.entry import Entry, Order, Progress
from routing.horizons import CLOSED, Floors, TimeRules
from routing.records import Batch, empty_batch
from routing.sides import SideHorizon
from routing.times import NEVER


class Parcel(NamedTuple):
    """A batch from one input partition or, with `readings`, from some polled ones."""

    partition: str
    batch: Batch
    #: What the partition has left after it.
    backlog: Backlog = Backlog.NONE
    #: What the source needs to read on after it.
    position: Any = None
    #: The side input that it is of, if any.
    side: str | None = None
    readings: Sequence[Reading] = ()
    #: Partitions' clocks, where the batch is only a share of what they have read.
    clocks: Mapping[str, int] = {}
    order: Order | None = None

    def parts(self) -> Iterator[tuple[str, slice]]:
        """Each partition that has rows in the batch, and which."""
        start = 0
        for name, count in [(own.partition, own.rows) for own in self.readings] or [(self.partition, len(self.batch))]:
            if count or not (self.readings or self.order):
                yield name, slice(start, start := start + count)


def no_progress(arrivals: int = 0) -> Progress:
    return Progress(0, arrivals, 0, ClockState(), Floors(), {}, {})


class Router:
    def __init__(self, progress: Progress, rules: TimeRules, side_lateness: Mapping[str, int]) -> None:
        self.progress, self.rules, self.side_lateness = progress, rules, side_lateness
        self.clock = StreamClock(progress.clock)
        #: As the next entry will have them.
        self.positions = dict(progress.positions)
        self._sides = {name: progress.sides.get(name, SideHorizon()) for name in side_lateness}
        self._swept: object = None

    def take(self, parcel: Parcel, now: int, *, sweep: bool) -> Entry:
        waits = self.note(parcel, now)
        entry = self._entry(parcel.batch, now, self._floors(), sweep or bool(parcel.order))
        return replace(entry, side=parcel.side, waits=waits, order=parcel.order)

    def note(self, parcel: Parcel, now: int) -> bool:
        """All that a parcel with no records needs. Returns whether its declared horizons have to wait."""
        clock, arrivals = self.clock, self.progress.arrivals + len(parcel.batch)
        clock.run_on(now)
        for reading in parcel.readings:
            clock.expect(reading)
        waits = bool(parcel.readings) and clock.is_split
        if parcel.side:  # Its rows may lie in the future, so they move no clock.
            self._sides[parcel.side] = self._side_horizons()[parcel.side].after(parcel.batch, now, waits * arrivals)
        else:
            for partition, rows in parcel.parts():
                clock.read(partition, parcel.batch, rows, now, self.rules.max_future)
        clock.learn(parcel.clocks)
        for reading in parcel.readings:
            clock.poll(reading, arrivals)
            self.positions[reading.partition] = reading.position
        if not parcel.readings and not parcel.order:
            clock.report(parcel.partition, parcel.backlog)
        if parcel.position is not None:
            self.positions[parcel.partition] = parcel.position
        clock.tick(now)
        return waits

    def tick(self, now: int) -> Entry | None:
        """A sweep, unless nothing has happened since the last."""
        self.clock.run_on(now)
        self.clock.tick(now)
        floors = self._floors()
        idle = (floors, self._side_horizons(), self.clock.read_through(self.progress.arrivals)) == self._swept
        return None if idle else self._entry(empty_batch(), now, floors, True)

    def restate(self, now: int) -> Entry:
        return replace(self._entry(empty_batch(), now, self.progress.floors, True), restate=True)

    def close(self, now: int) -> Entry:
        """The end of all input."""
        self._sides = dict.fromkeys(self._sides, SideHorizon(NEVER))
        return self._entry(empty_batch(), now, CLOSED, True)

    def _floors(self) -> Floors:
        return self.progress.floors.raised(self.clock.time, self.rules)

    def _side_horizons(self) -> dict[str, SideHorizon]:
        time, read_through = self.clock.time, self.clock.read_through(self.progress.arrivals)
        return {
            name: horizon.raised(time, self.side_lateness[name], self.rules, read_through)
            for name, horizon in self._sides.items()
        }

    def _entry(self, batch: Batch, now: int, floors: Floors, sweep: bool) -> Entry:
        before, self._sides = self.progress, self._side_horizons()
        arrivals = before.arrivals + len(batch)
        counts = before.entry + 1, arrivals, self.clock.read_through(arrivals)
        self.progress = Progress(*counts, self.clock.state(), floors, dict(self.positions), dict(self._sides))
        self._swept = (floors, self.progress.sides, self.progress.read_through) if sweep else None
        return Entry(batch, now, self.rules, before.floors, self.progress, sweep)
