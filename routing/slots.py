"""Entity to slot to shard. The hash and the number of slots are part of the state format."""

import numpy as np

from routing.kernel import Bytes, Ints, Rows, helper, ints, kernel
from routing.machine import unsigned_shift
from routing.records import HASH, Batch, Verdict

_SLOT_BITS = 10
SLOTS = 1 << _SLOT_BITS


@helper
def _shard_of(entity_hash: int, shards: int) -> int:
    """Each shard owns a range of slots."""
    return unsigned_shift(entity_hash, 64 - _SLOT_BITS) * shards >> _SLOT_BITS


@kernel
def _owners(hashes: Ints, shards: int, out: Ints) -> None:
    for i in range(len(hashes)):
        out[i] = _shard_of(hashes[i], shards)


@kernel
def _deal(records: Rows, verdicts: Bytes, places: Ints, order: Ints) -> None:
    """Counts each shard's records in `places` if `order` is empty, and otherwise lists them from there."""
    for row in range(len(records)):
        if verdicts[row] == Verdict.PENDING.value:
            shard = _shard_of(records[row, HASH], len(places))
            if len(order):
                order[places[shard]] = row
            places[shard] += 1


def owners(hashes: Ints, shards: int) -> Ints:
    out = np.empty(len(hashes), np.int64)
    _owners(hashes, shards, out)
    return out


def route(batch: Batch, shards: int) -> list[Ints]:
    """For each shard, its rows of the batch, in order of arrival."""
    counts = ints(shards)
    _deal(batch.records, batch.verdicts, counts, ints(0))
    stops = counts.cumsum()
    order = np.empty(stops[-1], np.int64)
    _deal(batch.records, batch.verdicts, stops - counts, order)
    return [order[stop - count : stop] for stop, count in zip(stops, counts, strict=True)]
