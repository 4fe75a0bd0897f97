"""A message of the journal topic: a lane's share of a parcel, and all else that the lane may know of the world."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from checkpoints.disk import as_bytes
from checkpoints.manifest import FORMAT
from checkpoints.packing import pack, unpack
from processor.core import Hold
from routing.clock import Reading
from routing.entry import Order
from routing.errors import StateError
from routing.horizons import TimeRules
from routing.records import START, Verdict
from routing.router import Parcel, Router


class Terms(NamedTuple):
    """The settings that may differ between nodes, as they do while one after another is restarted."""

    rules: TimeRules
    side_lateness: dict[str, int]
    sources: tuple[str, ...]


class Message(NamedTuple):
    parcel: Parcel
    terms: Terms
    holds: tuple[Hold, ...]
    sweep: bool

    def encode(self) -> bytes:
        parcel = self.parcel
        own = (
            parcel.partition,
            parcel.side,
            parcel.readings,
            parcel.clocks,
            parcel.order,
            self.terms,
            self.holds,
            self.sweep,
        )
        return b"".join(map(as_bytes, pack([FORMAT, *own], parcel.batch)))

    @staticmethod
    def decode(data: bytes) -> "Message":
        (version, *fields), batch = unpack(bytearray(data))
        if version != FORMAT:
            raise StateError(f"The journal topic has state format {version}, and this Tarry reads format {FORMAT}.")
        partition, side, readings, clocks, order, (rules, *terms), holds, sweep = fields
        parcel = Parcel(
            partition,
            batch,
            side=side,
            readings=[Reading(*own) for own in readings],
            clocks=clocks,
            order=order and Order(*order),
        )
        return Message(parcel, Terms(TimeRules(*rules), *terms), tuple(Hold(*own) for own in holds), sweep)

    def prepare(self, router: Router, now: int) -> Parcel:
        """Tells the router all but the parcel. Returns that, less what an earlier message has already brought."""
        router.rules, router.side_lateness = self.terms.rules, self.terms.side_lateness
        router.clock.watch(self.terms.sources)
        for hold in self.holds:
            hold.apply(router.clock, now)
        batch, readings = self.parcel.batch, []
        seen = [router.positions.get(reading.partition, 0) for reading in self.parcel.readings]
        for reading, position in zip(self.parcel.readings, seen, strict=True):
            stale = reading.position < position
            readings.append(reading._replace(position=position, behind=None, lapped=False) if stale else reading)
        if readings and len(batch):
            offsets = batch.origin.documents[batch.origin.documents_at(batch.spans[:, START]), 1]
            again = offsets < np.repeat(seen, [reading.rows for reading in readings])
            batch = replace(batch, verdicts=np.where(again, Verdict.WRAPPER, batch.verdicts).astype(np.uint8))
        return self.parcel._replace(batch=batch, readings=readings)
