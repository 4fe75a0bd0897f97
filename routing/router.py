"""Turns batches, in the order they are handed over, into the journal's entries."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from routing.clock import Backlog, ClockState, StreamClock
from routing.entry import Entry, Progress
from routing.horizons import CLOSED, Floors, TimeRules
from routing.records import Batch, empty_batch
from routing.sides import SideHorizon
from routing.times import NEVER


class Parcel(NamedTuple):
    """A batch from one input partition."""

    partition: str
    batch: Batch
    #: What the partition has left after it.
    backlog: Backlog
    #: What the source needs to read on after it.
    position: Any = None
    #: The side input that it is of, if any.
    side: str | None = None


def no_progress() -> Progress:
    return Progress(0, 0, ClockState(), Floors(), {}, {})


class Router:
    def __init__(self, progress: Progress, rules: TimeRules, side_lateness: Mapping[str, int]) -> None:
        self.progress, self._rules, self._side_lateness = progress, rules, side_lateness
        self.clock = StreamClock(progress.clock, rules.max_future)
        self._sides = {name: progress.sides.get(name, SideHorizon()) for name in side_lateness}
        self._swept: object = None

    def take(self, parcel: Parcel, now: int, *, sweep: bool) -> Entry:
        self.clock.run_on(now)
        if parcel.side:  # Its rows may lie in the future, so they move no clock.
            self._sides[parcel.side] = self._side_horizons()[parcel.side].after(parcel.batch, now)
        else:
            self.clock.read(parcel.partition, parcel.batch, now)
        self.clock.report(parcel.partition, parcel.backlog)
        self.clock.tick(now)
        moved = {} if parcel.position is None else {parcel.partition: parcel.position}
        return replace(self._entry(parcel.batch, now, self._floors(), moved, sweep), side=parcel.side)

    def tick(self, now: int) -> Entry | None:
        """A sweep, unless nothing has happened since the last."""
        self.clock.run_on(now)
        self.clock.tick(now)
        floors = self._floors()
        return (
            None
            if (floors, self._side_horizons()) == self._swept
            else self._entry(empty_batch(), now, floors, {}, True)
        )

    def restate(self, now: int) -> Entry:
        return replace(self._entry(empty_batch(), now, self.progress.floors, {}, True), restate=True)

    def close(self, now: int) -> Entry:
        """The end of all input."""
        self._sides = dict.fromkeys(self._sides, SideHorizon(NEVER))
        return self._entry(empty_batch(), now, CLOSED, {}, True)

    def _floors(self) -> Floors:
        return self.progress.floors.raised(self.clock.time, self._rules)

    def _side_horizons(self) -> dict[str, SideHorizon]:
        time, lateness = self.clock.time, self._side_lateness
        return {name: horizon.raised(time, lateness[name], self._rules) for name, horizon in self._sides.items()}

    def _entry(self, batch: Batch, now: int, floors: Floors, moved: dict[str, Any], sweep: bool) -> Entry:
        before, self._sides = self.progress, self._side_horizons()
        counts, positions = (before.entry + 1, before.arrivals + len(batch)), before.positions | moved
        self.progress = Progress(*counts, self.clock.state(), floors, positions, dict(self._sides))
        self._swept = (floors, self.progress.sides) if sweep else None
        return Entry(batch, now, self._rules, before.floors, self.progress, sweep)
