"""A shelf: the segments of one table, read as one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from checkpoints.segments import FIRST, KEY, LAST, SINCE, START, STOP, Segment, SegmentStore
from routing.kernel import Ints, Rows, blank_rows, kernel
from routing.runs import Runs, find_time
from routing.schema import Schema
from routing.times import BEGINNING


class Piece(NamedTuple):
    """What one segment has to say about some of the entities asked for."""

    which: Ints
    since: Ints
    runs: Runs


@kernel
def _locate(index: Rows, rows: Rows, keys: Ints, low: Ints, high: Ints, found: Rows) -> int:
    count = at = 0
    for i in range(len(keys)):
        if low[i] >= high[i]:
            continue
        at = find_time(index, at, len(index), keys[i])  # The key is the index's first column.
        if at == len(index):
            break
        if index[at, KEY] != keys[i] or index[at, SINCE] >= high[i]:
            continue
        start, stop = index[at, START], index[at, STOP]
        if index[at, LAST] < low[i]:
            start = stop
        elif index[at, FIRST] < low[i]:
            start = find_time(rows, start, stop, low[i])
        if index[at, FIRST] >= high[i]:
            stop = start
        elif index[at, LAST] >= high[i]:
            stop = find_time(rows, start, stop, high[i])
        high[i] = index[at, SINCE]
        found[0, count], found[1, count], found[2, count], found[3, count] = i, high[i], start, stop
        count += 1
    return count


@dataclass(frozen=True)
class Shelf:
    """Immutable, so that a checkpoint or a compaction can read it while the shard goes on."""

    store: SegmentStore
    schema: Schema
    #: Oldest first.
    segments: tuple[Segment, ...] = ()

    def adding(self, keys: Ints, since: Ints, runs: Runs) -> "Shelf":
        return replace(self, segments=(*self.segments, self.store.write(keys, since, runs)))

    def swapping(self, old: tuple[Segment, ...], new: tuple[Segment, ...]) -> "Shelf":
        """Replaces the oldest segments with their compacted form, unless the shelf has been begun afresh."""
        return replace(self, segments=new + self.segments[len(old) :]) if self.segments[: len(old)] == old else self

    def locate(self, segment: Segment, keys: Ints, low: Ints, high: Ints) -> Piece:
        """The rows in [low, high) for ascending keys. Lowers `high` to what is left for older segments."""
        index, runs = self.store.open(segment, self.schema)
        found = blank_rows(4, min(len(keys), len(index)))
        which, since, starts, stops = found[:, : _locate(index, runs.rows, keys, low, high, found)]
        return Piece(which, since, runs.spanning(starts, stops))

    def scan(self, keys: Ints, low: Ints, high: Ints) -> Iterator[Piece]:
        """`locate` in each segment that matters, newest first. The caller may lower `high` on the way."""
        reaches = list(accumulate((segment.last for segment in self.segments), max))
        earliest, latest = low.min(), high.max()
        for segment, reach in zip(reversed(self.segments), reversed(reaches), strict=True):
            if reach < earliest:
                return
            if segment.since < latest:
                yield self.locate(segment, keys, low, high)
                latest = np.max(high, where=low < high, initial=BEGINNING)
