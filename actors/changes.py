"""What a shard is told to produce, and what it produces."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from actors.admission import Findings
from actors.operators.base import Operator
from routing.horizons import Watermark
from routing.kernel import Bytes, Ints
from routing.runs import Runs


@dataclass(frozen=True)
class Plan:
    kept: tuple[str, ...]
    operators: tuple[Operator, ...]
    #: The streams that someone reads as updates, and as final rows.
    updates: frozenset[str]
    finals: frozenset[str]
    #: Whether results are kept up to date, or only worked out as the horizon passes.
    provisional: bool
    #: Bytes of rows that all the shards together may hold in memory.
    memory: int


class Op(Enum):
    UPSERT = "upsert"
    RETRACT = "retract"
    HORIZON = "horizon"  # Each run is one row: the entity's own horizon.
    FINAL = "final"


class Change(NamedTuple):
    """Rows of a stream, with a name for each run. They are views: use them before asking for more."""

    stream: str
    op: Op
    runs: Runs
    names: Ints
    name_text: Bytes


class Size(NamedTuple):
    entities: int
    #: Bytes of rows in memory.
    memory: int


class Report(NamedTuple):
    """The end of a step."""

    findings: Findings
    #: Given after a sweep.
    watermarks: dict[str, Watermark] | None
    size: Size
