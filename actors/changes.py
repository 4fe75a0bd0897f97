"""What a shard is told to produce, and what it produces."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from actors.admission import Findings
from actors.operators.base import Operator
from actors.operators.joins import SideJoin
from routing.horizons import Watermark
from routing.kernel import Bytes, Ints
from routing.runs import Runs
from routing.schema import Column, Kind, Schema
from routing.sides import SideInput

MARK = Schema((Column("time", Kind.TIME),))
#: `latest` is the last row of these streams, which is therefore never dropped.
LATEST_OF = ("points", "eta")


@dataclass(frozen=True)
class Plan:
    #: The fields that events have beside the usual ones.
    kept: tuple[Column, ...]
    #: Each comes after those that it reads.
    operators: tuple[Operator, ...]
    sides: tuple[SideInput, ...]
    #: Every stream's columns, as they are written.
    schemas: Mapping[str, Schema]
    #: The joins that show the rows of a side input that nothing matched.
    unmatched: Mapping[str, SideJoin]
    #: The streams that someone reads as updates, and as final rows.
    updates: frozenset[str]
    finals: frozenset[str]
    #: Whether results are kept up to date, or only worked out as the horizon passes.
    provisional: bool
    #: Bytes of rows that all the shards together may hold in memory, and how many more for each entity.
    memory: int
    memory_per_entity: int
    #: For the streams that can be queried, how long their rows are kept.
    retention: Mapping[str, int]

    @property
    def streams(self) -> list[str]:
        """Those that have a horizon."""
        return ["events", *(operator.name for operator in self.operators)]

    def wanted(self, op: "Op") -> frozenset[str]:
        return self.finals if op is Op.FINAL else self.updates


class Op(Enum):
    UPSERT = "upsert"
    RETRACT = "retract"
    HORIZON = "horizon"  # Each run is one row: the entity's own horizon.
    FINAL = "final"
    ERASE = "erase"  # All of an entity's rows are gone.


class Change(NamedTuple):
    """Rows of a stream, with a name, or null, for each run. They are views: use them before asking for more."""

    stream: str
    op: Op
    runs: Runs
    names: Ints
    name_text: Bytes
    #: The entities' numbers in their shard.
    entities: Ints | None = None

    def select(self, which: slice) -> "Change":
        entities = None if self.entities is None else self.entities[which]
        return self._replace(runs=self.runs[which], names=self.names[which], entities=entities)


class Size(NamedTuple):
    entities: int
    #: Bytes of rows in memory.
    memory: int


class SideRow(NamedTuple):
    key: str
    time: int
    arrival: int
    #: As JSON.
    record: str


class Report(NamedTuple):
    """The end of a step."""

    findings: Findings
    #: Given after a sweep.
    watermarks: dict[str, Watermark] | None
    size: Size
    #: The rows that were added to a side input, where a join shows the unmatched ones.
    side_rows: list[SideRow]
