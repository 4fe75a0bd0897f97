"""Rewind and revise: runs one operator over a log that can change anywhere after the horizon.

Beside the operator's rows, a stage keeps *saves*: its state after all events before some time. When the
input changes at time t, it takes the last save at or before t, folds the events from there, and replaces
the rows from the operator's horizon for t. An event in order finds the last save at the end of the log,
so appending is the same path with nothing to redo.

Saves are dense near the end of the log and sparse behind it, so a rewind folds at most a few times the
events that follow the late one, plus `_SPACING` or two.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from actors.entities import Entities
from actors.log import Cursor, Log
from actors.operators.base import Operator
from routing.kernel import Ints, ints
from routing.ordering import difference
from routing.runs import ALL, Runs, copy_runs, join
from routing.schema import Column, Kind, Schema
from routing.text import NULL
from routing.times import BEGINNING, NEVER

_SPACING = 16
_THINNING = 4
#: A save starts with its time, and with how many events have been folded since the save before it.
_SAVE = (Column("save.time", Kind.TIME), Column("save.folded", Kind.INTEGER))
_TIME, _FOLDED = range(len(_SAVE))


class Revision(NamedTuple):
    entities: Ints
    gone: Runs
    changed: Runs


class Stage:
    def __init__(
        self, operator: Operator, source: Log, entities: Entities, new_log: Callable[[str, Schema], Log]
    ) -> None:
        self.operator, self._source = operator, source
        self.output = new_log(operator.name, operator.schema)
        self._saves = new_log(f"{operator.name}.saves", Schema(_SAVE + operator.memory))
        #: The earliest change to the input that the rows do not show yet.
        self.unfolded = Cursor(f"{operator.name}.unfolded", source, entities)

    def revise(self, entities: Ints) -> Iterator[Revision]:
        """Brings the rows up to date with all the input, and says how they changed."""
        for some, changed_from, never in self.unfolded.walk(entities, ints(len(entities), NEVER), split=False):
            front = self.operator.horizon(changed_from)
            rows = self._fold(some, changed_from, never, front, rewindable=True)
            revision = Revision(some, *difference(self.output.read(some, front, never), rows))
            self.output.replace(some, front, rows)
            yield revision

    def catch_up(self, entities: Ints, horizons: Ints) -> Iterator[tuple[Ints, Ints, Runs]]:
        """Folds only input that can no longer change. Yields entities, how far they got, and their new rows."""
        for some, low, high in self.unfolded.walk(entities, horizons):
            front = self.operator.horizon(low)
            rows = self._fold(some, low, high, front, rewindable=False)
            self.output.replace(some, front, rows)
            yield some, high, rows

    def release(self, entities: Ints, horizons: Ints) -> Ints:
        """Drops the saves that no rewind can reach, and returns the time from which input is still needed."""
        base = self._saves.last_before(entities, horizons + 1).first(BEGINNING)
        self._saves.expire(entities, base)
        return base

    def _fold(self, entities: Ints, changed_from: Ints, until: Ints, front: Ints, rewindable: bool) -> Runs:
        state = self._restore(entities, changed_from)
        since = np.where(state.rows[:, _TIME] == NULL, BEGINNING, state.rows[:, _TIME])
        events = self._source.read(entities, since, until)
        # The save that was restored makes way for the new one, unless it is far enough from the one before
        # it, or that one has expired.
        folded = np.where(since == BEGINNING, 0, state.rows[:, _FOLDED])
        stays = ((folded >= _SPACING) | (since <= self._saves.kept_from[entities])) & (events.sizes > 0) & rewindable
        folded[stays] = 0

        pieces, saves, time = [], [], since
        for cut in _cuts(events) if rewindable else ():
            part, events = events.spanning(events.starts, cut), events.spanning(cut, events.stops)
            rows, state = self.operator.fold(part, state)
            time = part.last(BEGINNING - 1) + 1
            state.rows[:, _TIME], state.rows[:, _FOLDED] = time, _SPACING
            saves.append((ALL, state.spanning(state.starts, state.starts + (part.sizes > 0))))
            folded[part.sizes > 0] = 0
            state = state.copy()
            edge = np.maximum(front, self.operator.horizon(time))
            pieces.append((ALL, rows.since(front).before(edge)))
            front = edge
        rows, state = self.operator.fold(events, state)
        state.rows[:, _TIME] = np.maximum(since, events.last(BEGINNING) + 1)
        state.rows[:, _FOLDED] = folded + events.sizes
        rows = rows.since(front)
        if pieces:
            rows = join(rows.schema, len(entities), [*pieces, (ALL, rows)])
            state = join(state.schema, len(entities), [*saves, (ALL, state)])
        self._saves.replace(entities, since + stays, state)
        return rows

    def _restore(self, entities: Ints, times: Ints) -> Runs:
        """Each entity's last save at or before its time, or a row of nulls."""
        found = self._saves.last_before(entities, times + 1)
        if len(found.schema.texts):
            found = found.copy()
        rows = np.full((len(entities), found.schema.width), NULL)
        state = Runs.single(found.schema, rows, found.text)
        copy_runs(found.rows, found.starts, found.stops, rows, state.starts)
        return state


def _cuts(events: Runs) -> Iterator[Ints]:
    """Where to stop and save on the way through long runs: ever closer to their ends, between two times."""
    distances, longest = list[int](), events.sizes.max()
    while (distance := _SPACING * _THINNING ** len(distances)) + _SPACING <= longest:
        distances.append(distance)
    for distance in reversed(distances):
        yield np.where(
            events.sizes < distance + _SPACING, events.starts, events.find(events.tail(distance).first(NEVER))
        )
