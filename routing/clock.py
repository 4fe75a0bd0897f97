"""The stream clock: how far event time has got, judged from what the input partitions have read.

A partition's clock is the greatest `min(time, received)` that it has read. The stream clock is the least
clock among partitions with a backlog. When none has one, it is the greatest, and runs on with the wall
clock. It never moves back, and never passes the wall clock.

This is a pure state machine: it is told the time, and never waits.
"""

from dataclasses import dataclass, field
from enum import Enum

from routing.kernel import Bytes, Rows, kernel
from routing.records import CLOCK, RECEIVED, TIME, Batch, Verdict
from routing.text import NULL
from routing.times import BEGINNING, NEVER, SECOND

#: A longer gap between two readings of the wall clock is a stall, a suspension or a clock that was set. No
#: source was being watched in it, so it is not time spent caught up.
LONGEST_STRIDE = 3 * SECOND


class Backlog(Enum):
    NONE = "none"
    #: There is more to read, in order of arrival: the partition's own clock is the limit.
    ORDERED = "ordered"
    #: There is more to read, in no order: the stream clock stands still.
    UNORDERED = "unordered"


@dataclass
class ClockState:
    """What must survive a restart."""

    time: int = BEGINNING
    partitions: dict[str, int] = field(default_factory=dict)


@kernel
def _stamp(records: Rows, verdicts: Bytes, now: int, max_future: int, stream: int, own: int, limit: int) -> int:
    """Writes the stream clock as each record finds it, and returns the partition's clock after them."""
    for row in range(len(records)):
        records[row, CLOCK] = max(stream, min(own, limit))
        time, bound = records[row, TIME], min(records[row, RECEIVED], now)
        if verdicts[row] == Verdict.PENDING.value and time != NULL and time <= bound + max_future:
            own = max(own, min(time, bound))
    return own


class StreamClock:
    def __init__(self, state: ClockState, max_future: int) -> None:
        self.time = state.time
        self._clocks = dict(state.partitions)
        self._max_future = max_future
        self._backlogs: dict[str, Backlog] = {}
        self._holds: dict[str, int] = {}
        self._caught_up_at: int | None = None

    def state(self) -> ClockState:
        return ClockState(self.time, dict(self._clocks))

    def has_read(self, partition: str) -> bool:
        return partition in self._clocks

    def report(self, partition: str, backlog: Backlog) -> None:
        """Says what a partition has left after all that it has handed over."""
        self._backlogs[partition] = backlog

    def hold(self, reason: str, until: int) -> None:
        """Keeps the clock still until a wall time, for a backlog that cannot be seen."""
        self._holds[reason] = until

    def read(self, partition: str, batch: Batch, now: int) -> None:
        """Stamps each record with the stream clock before it. `tick` must follow."""
        limit = min((time for name, time in self._limits(now) if name != partition), default=NEVER)
        if self._backlogs.get(partition) is Backlog.UNORDERED:
            limit = BEGINNING
        own = self._clocks.get(partition, BEGINNING)
        own = _stamp(batch.records, batch.verdicts, now, self._max_future, self.time, own, limit)
        self._clocks[partition] = own
        self.time = max(self.time, min(own, limit))

    def tick(self, now: int) -> None:
        if limits := self._limits(now):
            self._caught_up_at = None
            self.time = max(self.time, min(time for _, time in limits))
            return
        self.time = max([self.time, *self._clocks.values()])
        self._caught_up_at = now

    def run_on(self, now: int) -> None:
        """Adds the time since the last `tick` if every partition was caught up then. Call it before `read`."""
        if self._caught_up_at is not None and self.time > BEGINNING and not self._limits(now):
            stride = min(now - self._caught_up_at, LONGEST_STRIDE)
            self.time = max(self.time, min(self.time + stride, now))

    def holder(self, now: int) -> str | None:
        """The partition or the reason that keeps the clock from running, if any."""
        return min(self._limits(now), key=lambda limit: limit[1], default=(None,))[0]

    def partitions(self) -> dict[str, tuple[int, Backlog]]:
        return {name: (self._clocks.get(name, BEGINNING), backlog) for name, backlog in self._backlogs.items()}

    def _limits(self, now: int) -> list[tuple[str, int]]:
        return [(reason, BEGINNING) for reason, until in self._holds.items() if now < until] + [
            (name, clock if backlog is Backlog.ORDERED else BEGINNING)
            for name, (clock, backlog) in self.partitions().items()
            if backlog is not Backlog.NONE
        ]
