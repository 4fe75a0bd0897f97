"""The rows of the `rejected` stream: each refused record, with why and where it came from."""

import csv
import functools
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from processor.decode.cells import count_lines
from routing.entry import Entry
from routing.kernel import Bytes
from routing.records import ENTITY, RECEIVED, Batch, Verdict
from routing.text import NULL, read_text
from routing.times import rfc3339

_DETAILS = {
    Verdict.FUTURE: "its time or horizon is more than clock.max_future ahead of its arrival",
    Verdict.LATE: "its time is before its entity's horizon",
}


def detail(batch: Batch, verdicts: Bytes, row: int) -> str:
    return batch.faults.get(row) or _DETAILS[Verdict(verdicts[row])]


def rejected_rows(entry: Entry, verdicts: Bytes) -> Iterator[dict[str, Any]]:
    batch, now = entry.batch, rfc3339(entry.now)
    rows = np.flatnonzero(verdicts >= Verdict.MALFORMED)
    rows = rows[batch.spans[rows, 0].argsort(kind="stable")]
    lines, contents = _Lines(batch), _Contents(batch)
    for row, (start, stop, upload), (entity, received) in zip(
        rows.tolist(), batch.spans[rows].tolist(), batch.records[rows][:, [ENTITY, RECEIVED]].tolist(), strict=True
    ):
        yield {
            "entity": None if entity == NULL else orjson.Fragment(b'"%s"' % read_text(batch.text, entity)),
            "time": now,
            "id": entry.first_arrival + row,
            "reason": Verdict(verdicts[row]).name.lower(),
            "detail": detail(batch, verdicts, row),
            "source": batch.origin.source,
            "line": lines.at(start),
            "received": rfc3339(received),
            "record": batch.origin.content(row) if batch.origin.content else contents.of(start, stop, upload),
        }


class _Lines:
    """Line numbers, asked for in order of position."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._starts = [start for start, _ in batch.origin.documents]
        self._position, self._line = -1, 0

    def at(self, position: int) -> int:
        origin = self._batch.origin
        start, line = origin.documents[bisect_right(self._starts, position) - 1]
        if origin.content:
            return line + position
        if self._position < start:
            self._position, self._line = start, line
        self._line += count_lines(self._batch.text, self._position, position)
        self._position = position
        return self._line


class _Contents:
    """A record as an object that can be fed again, or else as the text that it came as."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._upload = functools.cache(self._read_upload)

    def of(self, start: int, stop: int, upload: int) -> Any:
        raw, origin = self._batch.text[start:stop].tobytes(), self._batch.origin
        try:
            if origin.separator:
                (cells,) = csv.reader([raw.decode()], delimiter=origin.separator, skipinitialspace=True, strict=True)
                named = dict(zip(origin.header, cells, strict=True))
                if len(named) == len(cells):
                    return named
            elif isinstance(record := orjson.loads(raw), dict):
                shared = {} if upload < 0 else self._upload(upload)
                # The text itself is kept where it can be, since parsing rounds very long numbers.
                one_line = b"\n" not in raw and b"\r" not in raw
                return orjson.Fragment(raw) if one_line and not shared else shared | record
        except (ValueError, csv.Error):
            pass
        return raw.decode(errors="backslashreplace")

    def _read_upload(self, row: int) -> dict[str, Any]:
        start, stop, _ = self._batch.spans[row]
        members = self._batch.text[start:stop].tobytes()
        events = self._batch.spans[self._batch.spans[:, 2] == row]
        members = members[: events[0, 0] - start] + members[events[-1, 1] - start :]
        return {name: value for name, value in orjson.loads(members).items() if name not in ("events", "horizon")}
