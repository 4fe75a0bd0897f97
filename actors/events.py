"""An accepted event, as a shard stores it and operators read it."""

from enum import IntEnum

import numpy as np

from routing.kernel import Rows, helper
from routing.records import DIGEST_MASK
from routing.runs import Runs
from routing.schema import Column, Kind, Schema, columns
from routing.text import NULL, HeapWriter

#: The order of an entity's events, which is also the key of a row that stands for one fix.
ORDER = (Column("time", Kind.TIME), Column("seq", Kind.INTEGER), *columns(Kind.NUMBER, "lat", "lon"))
READINGS = columns(Kind.NUMBER, "speed", "accuracy", optional=True)

_FIXED = (*ORDER, Column("device_time", Kind.TIME), Column("clock", Kind.INTEGER), *READINGS)
TIME, SEQ, LAT, LON, DEVICE_TIME, CLOCK, SPEED, ACCURACY, KEPT = range(len(_FIXED) + 1)


class Clock(IntEnum):
    """Where an event's `time` comes from."""

    DEVICE = 0
    CORRECTED = 1
    INGRESS = 2


def event_schema(kept: tuple[str, ...]) -> Schema:
    return Schema(_FIXED + columns(Kind.TEXT, *kept), key=DEVICE_TIME + 1)


@helper
def is_fix(events: Rows, row: int, start: int) -> bool:
    """Whether an event has a position. Of fixes that correction has made equal, only the first counts."""
    if events[row, LAT] == NULL:
        return False
    for column in range(DEVICE_TIME):
        if row == start or events[row, column] != events[row - 1, column]:
            return True
    return False


def for_output(events: Runs) -> Runs:
    """Events as the `events` stream shows them: the clock by name, and a digest where there is no position."""
    events = events.copy()
    heap = HeapWriter(events.text, len(events.text))
    labels = np.array([heap.add(clock.name.lower().encode()) for clock in Clock])
    events.rows[:, CLOCK] = labels[events.rows[:, CLOCK]]
    digests = np.where(events.rows[:, LAT] == NULL, events.rows[:, LON] & DIGEST_MASK, NULL)
    shown = list(events.schema.columns)
    shown[CLOCK] = Column("clock", Kind.TEXT)
    schema = Schema((*shown, Column("digest", Kind.INTEGER, optional=True)))
    return Runs(schema, np.column_stack((events.rows, digests)), events.starts, events.stops, heap.finish())
