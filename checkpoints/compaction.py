"""Keeps a shelf short, and frees the rows that were overruled or have expired."""

from dataclasses import dataclass, field

import numpy as np

from checkpoints.segments import Segment
from checkpoints.shelf import Piece, Shelf
from routing.kernel import Ints, ints
from routing.runs import join
from routing.times import BEGINNING, NEVER

#: A merge holds its result in memory, so this bounds both.
_LARGEST = 32 << 20
_SMALL = 64 << 10
_FAN_IN = 4
_RECENT = 32


@dataclass
class _Group:
    """Neighbouring segments that may become one, newest first."""

    members: list[tuple[Segment, Piece]] = field(default_factory=list)
    live: int = 0

    def admits(self, live: int) -> bool:
        """A segment joins only a group of its own order of size, so a row is rewritten a few times at most."""
        return not self.members or (live <= max(2 * self.live, _SMALL) and self.live + live <= _LARGEST)

    def settle(self, shelf: Shelf, keys: Ints) -> list[Segment]:
        segments = [segment for segment, _ in self.members]
        if len(segments) < _FAN_IN and 2 * self.live >= sum(segment.size for segment in segments):
            return segments
        present = np.unique(np.concatenate([piece.which for _, piece in self.members]))
        since, pieces = ints(len(present), NEVER), []
        for _, piece in self.members:
            places = present.searchsorted(piece.which)
            since[places] = piece.since
            pieces.append((places, piece.runs))
        runs = join(shelf.schema, len(present), pieces[::-1])
        return [shelf.store.write(keys[present], since, runs, age=segments[0].age)]


def compact(shelf: Shelf, keys: Ints, low: Ints, high: Ints, turn: int) -> tuple[Segment, ...]:
    """Segments that say what the shelf says about these entities in [low, high). Blocks, and lowers `high`.

    A long shelf is examined whole only on some turns, so that the average turn costs the same at any length.
    """
    whole = turn % (len(shelf.segments) // _RECENT + 1) == 0
    skipped = 0 if whole else len(shelf.segments) - _RECENT
    kept: list[Segment] = []
    group = _Group()
    for segment in reversed(shelf.segments[skipped:]):
        piece = shelf.locate(segment, keys, low, high)
        if not len(piece.which):
            continue
        live = segment.size * (piece.runs.total + len(piece.which)) // (segment.rows + segment.entities)
        if not group.admits(live):
            kept += group.settle(shelf, keys)
            group = _Group()
        group.members.append((segment, piece))
        group.live += live
    kept += group.settle(shelf, keys)
    return shelf.segments[:skipped] + tuple(reversed(kept))


def purge(shelf: Shelf, keys: Ints) -> tuple[Segment, ...]:
    """Segments that say the same about these entities, and hold not a byte of any other. Blocks."""
    kept = []
    for segment in shelf.segments:
        piece = shelf.locate(segment, keys, ints(len(keys), BEGINNING), ints(len(keys), NEVER))
        if len(piece.which) == segment.entities:
            kept.append(segment)
        elif len(piece.which):
            kept.append(shelf.store.write(keys[piece.which], piece.since, piece.runs.copy(), age=segment.age))
    return tuple(kept)
