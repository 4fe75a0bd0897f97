"""A shard: the entities of a range of slots, as a deterministic function of the journal.

A step *admits* a batch's records into the event log, *revises* the provisional rows that they change, and
*settles* what the horizons have passed: it hands over final rows, and drops what nothing can need again.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from actors import events
from actors.admission import Admission, Findings
from actors.changes import Change, Op, Plan, Report, Size
from actors.inbox import Inbox, inbox_schema
from actors.log import Cursor, bounded
from actors.stage import Stage
from actors.tables import Tables
from checkpoints import manifest
from checkpoints.segments import SegmentStore
from routing.entry import Entry
from routing.horizons import CLOSED, Floors, Watermark
from routing.kernel import Ints, ints
from routing.ordering import sort
from routing.records import record_schema
from routing.runs import ALL, Runs, join
from routing.schema import Column, Kind, Schema
from routing.text import NULL
from routing.times import BEGINNING, FIRST_TIME, NEVER

_MARK = Schema((Column("time", Kind.TIME),))
#: `latest` is the last row of this stream, which is therefore kept when it is final.
_LATEST_OF = "points"


class Shard:
    """Not thread-safe: one actor owns it."""

    def __init__(self, plan: Plan, store: SegmentStore, stored: manifest.Tables, number: int, shards: int) -> None:
        self._plan = plan
        self.tables = tables = Tables(store, stored, plan.memory // shards)
        self._entities = entities = tables.entities
        self._events = tables.new_log("events", events.event_schema(plan.kept))
        self._admission = Admission(self._events, entities)
        self._stages = {op.name: Stage(op, self._events, entities, tables.new_log) for op in plan.operators}
        self._logs = logs = {"events": self._events} | {name: stage.output for name, stage in self._stages.items()}
        #: For each stream, the first row that is not final.
        self._open = {name: Cursor(f"{name}.open", log, entities) for name, log in logs.items()}
        self._remembered = Cursor("events.remembered", self._events, entities)
        if not plan.provisional:
            self._inbox = Inbox(tables.new_log("inbox", inbox_schema(record_schema(plan.kept))), entities)
        tables.load(number, shards)

    def step(self, entry: Entry, rows: Ints) -> Generator[Change, None, Report]:
        """Takes this shard's rows of an entry's batch. The step must be run to its end before anything else."""
        findings, floors = Findings(entry.batch.verdicts.copy()), entry.after.floors
        if not self._plan.provisional and entry.floors_before.undeclared == BEGINNING < floors.undeclared:
            yield from self._empty_inbox(self._entities.all(), entry, findings)
        if len(rows):
            yield from self._take(entry, rows, findings)
        if entry.restate:
            yield from self._restate(floors)
        watermarks = None
        if entry.sweep:
            yield from self._settle(self._entities.all(), floors)
            watermarks = self._watermarks(floors)
        if floors == CLOSED and "latest" in self._plan.finals:
            yield from self._all_latest(Op.FINAL)
        return Report(findings, watermarks, self.size)

    @property
    def size(self) -> Size:
        return Size(self._entities.count, self.tables.memory)

    def _take(self, entry: Entry, rows: Ints, findings: Findings) -> Iterator[Change]:
        batch, admission, floors = entry.batch, self._admission, entry.after.floors
        grouped = self._entities.group(batch.records, rows, batch.text, entry.first_arrival)
        if not self._plan.provisional and floors.undeclared == BEGINNING:
            grouped = self._inbox.put_off(entry, grouped, admission.declared[grouped.entities] == NULL)
            yield from self._empty_inbox(grouped.entities, entry, findings)
            self.tables.make_room()
        entities = grouped.entities
        declared, before = admission.declared[entities], admission.horizons(entities, entry.floors_before)
        for some, accepted in admission.judge(
            batch.records, batch.text, grouped, entry.rules, entry.floors_before, entry.now, findings
        ):
            yield from self._admit(some, accepted)
        moved = admission.declared[entities] != declared
        if moved.any():
            yield from self._settle(entities[moved], floors)
            yield from self._marks(entities[moved], before[moved], floors)

    def _empty_inbox(self, entities: Ints, entry: Entry, findings: Findings) -> Iterator[Change]:
        rules = entry.rules._replace(lateness=NEVER, max_future=NEVER)  # These records were in time when they came.
        for records, grouped, complete in self._inbox.take(entities):
            findings_of_slice = replace(findings, verdicts=np.empty(len(records.rows), np.uint8))
            for some, accepted in self._admission.judge(
                records.rows, records.text, grouped, rules, Floors(), entry.now, findings_of_slice
            ):
                yield from self._admit(some, accepted)
            if complete and entry.after.floors == CLOSED:
                yield from self._settle(grouped.entities, CLOSED)

    def _admit(self, entities: Ints, accepted: Runs) -> Iterator[Change]:
        log, first, never = self._events, sort(accepted).first(NEVER), ints(len(entities), NEVER)
        cursors = [self._open["events"], self._remembered, *(stage.unfolded for stage in self._stages.values())]
        for part, until in log.slices(entities, first, never, split=False):
            some, since, new = entities[part], first[part], accepted[part]
            later = log.read(some, since, until)
            log.replace(
                some, since, sort(join(log.schema, len(some), [(ALL, later), (ALL, new)])) if later.total else new
            )
            for cursor in cursors:
                cursor.rewind(some, since)
            if "events" in self._plan.updates:
                yield self._change("events", Op.UPSERT, some, new)
            if self._plan.provisional:
                yield from self._revise(some)
            self.tables.make_room()

    def _revise(self, entities: Ints) -> Iterator[Change]:
        for name, stage in self._stages.items():
            for some, gone, changed in stage.revise(entities):
                self._open[name].rewind(some, changed.first(NEVER))
                if name in self._plan.updates:
                    yield self._change(name, Op.RETRACT, some, gone)
                    yield self._change(name, Op.UPSERT, some, changed)
                if name == _LATEST_OF and "latest" in self._plan.updates:
                    yield self._latest(Op.UPSERT, some[changed.last(NEVER) + 1 == stage.output.end[some]])

    def _settle(self, entities: Ints, floors: Floors) -> Iterator[Change]:
        horizons = self._admission.horizons(entities, floors)
        for name, stage in self._stages.items():
            if not self._plan.provisional:
                for some, reached, rows in stage.catch_up(entities, horizons):
                    self._open[name].rewind(some, rows.first(NEVER))
                    yield from self._close(stage, some, reached)
            yield from self._close(stage, entities, horizons)
        if "events" in self._plan.finals:
            for some, low, high in self._open["events"].walk(entities, horizons):
                yield self._change("events", Op.FINAL, some, self._events.read(some, low, high))

        some, forgotten = self._remembered.due(entities, np.minimum(horizons, floors.undeclared))
        if len(some):
            horizons = self._admission.horizons(some, floors)
            needed = [stage.release(some, horizons) for stage in self._stages.values()]
            self._events.expire(some, np.min([forgotten, *needed], axis=0))
            self._remembered.advance(some, forgotten)

    def _close(self, stage: Stage, entities: Ints, horizons: Ints) -> Iterator[Change]:
        name, log = stage.operator.name, stage.output
        for some, low, high in self._open[name].walk(entities, stage.operator.horizon(horizons)):
            if name in self._plan.finals:
                yield self._change(name, Op.FINAL, some, log.read(some, low, high))
            log.expire(some, np.minimum(high, log.end[some] - (name == _LATEST_OF)))

    def _restate(self, floors: Floors) -> Iterator[Change]:
        entities = self._entities.all()
        never = ints(len(entities), NEVER)
        for name, low in self._stream_horizons(self._admission.horizons(entities, floors)).items():
            log = self._logs[name]
            for part, high in log.slices(entities, low, never, split=True) if name in self._plan.updates else ():
                rows = log.read(entities[part], low[part], high)
                yield self._change(name, Op.UPSERT, entities[part], rows)
                low[part] = high
        if "latest" in self._plan.updates:
            yield from self._all_latest(Op.UPSERT)

    def _marks(self, entities: Ints, before: Ints, floors: Floors) -> Iterator[Change]:
        after = self._stream_horizons(self._admission.horizons(entities, floors))
        for name, earlier in self._stream_horizons(before).items():
            if name in self._plan.updates:
                moved = after[name] > np.maximum(earlier, FIRST_TIME)
                yield self._change(name, Op.HORIZON, entities[moved], Runs.single(_MARK, after[name][moved, None]))

    def _watermarks(self, floors: Floors) -> dict[str, Watermark]:
        """Operators' horizons rise with their input's, so the entity furthest behind holds them all."""
        horizons = np.append(floors.undeclared, self._admission.horizons(self._entities.all(), floors))
        least = int(horizons.argmin())
        holder = self._entities.name(least - 1) if least else None
        marks = self._stream_horizons(horizons[least : least + 1])
        return {name: Watermark(int(times[0]), holder) for name, times in marks.items()}

    def _stream_horizons(self, horizons: Ints) -> dict[str, Ints]:
        return {"events": horizons} | {name: stage.operator.horizon(horizons) for name, stage in self._stages.items()}

    def _all_latest(self, op: Op) -> Iterator[Change]:
        for part in bounded(ints(self._entities.count, 1)):
            yield self._latest(op, np.arange(part.start, part.stop))

    def _latest(self, op: Op, entities: Ints) -> Change:
        rows = self._stages[_LATEST_OF].output.last_before(entities, ints(len(entities), NEVER))
        return self._change("latest", op, entities, rows)

    def _change(self, stream: str, op: Op, entities: Ints, runs: Runs) -> Change:
        if runs.schema is self._events.schema:
            runs = events.for_output(runs)
        return Change(stream, op, runs, self._entities.names[entities], self._entities.text)
