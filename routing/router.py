"""Turns batches, in the order they are handed over, into the journal's entries."""

from dataclasses import replace
from typing import Any, NamedTuple

from routing.clock import Backlog, ClockState, StreamClock
from routing.entry import Entry, Progress
from routing.horizons import CLOSED, Floors, TimeRules
from routing.records import Batch, empty_batch


class Parcel(NamedTuple):
    """A batch from one input partition."""

    partition: str
    batch: Batch
    #: What the partition has left after it.
    backlog: Backlog
    #: What the source needs to read on after it.
    position: Any = None


def no_progress() -> Progress:
    return Progress(0, 0, ClockState(), Floors(), {})


class Router:
    def __init__(self, progress: Progress, rules: TimeRules) -> None:
        self.progress, self._rules = progress, rules
        self.clock = StreamClock(progress.clock, rules.max_future)
        self._swept: Floors | None = None

    def take(self, parcel: Parcel, now: int, *, sweep: bool) -> Entry:
        self.clock.run_on(now)
        self.clock.read(parcel.partition, parcel.batch, now)
        self.clock.report(parcel.partition, parcel.backlog)
        self.clock.tick(now)
        moved = {} if parcel.position is None else {parcel.partition: parcel.position}
        return self._entry(parcel.batch, now, self._floors(), moved, sweep)

    def tick(self, now: int) -> Entry | None:
        """A sweep, unless nothing has happened since the last."""
        self.clock.run_on(now)
        self.clock.tick(now)
        floors = self._floors()
        return None if floors == self._swept else self._entry(empty_batch(), now, floors, {}, True)

    def restate(self, now: int) -> Entry:
        return replace(self._entry(empty_batch(), now, self.progress.floors, {}, False), restate=True)

    def close(self, now: int) -> Entry:
        """The end of all input."""
        return self._entry(empty_batch(), now, CLOSED, {}, True)

    def _floors(self) -> Floors:
        return self.progress.floors.raised(self.clock.time, self._rules)

    def _entry(self, batch: Batch, now: int, floors: Floors, moved: dict[str, Any], sweep: bool) -> Entry:
        before = self.progress
        positions = before.positions | moved
        self.progress = Progress(before.entry + 1, before.arrivals + len(batch), self.clock.state(), floors, positions)
        self._swept = floors if sweep else None
        return Entry(batch, now, self._rules, before.floors, self.progress, sweep)
