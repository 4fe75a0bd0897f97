"""Encodes rows as JSON Lines."""

import functools
import re
from typing import NamedTuple

import numpy as np
import orjson

from actors.changes import Change, Op
from processor.sinks.output import Channel
from routing.digits import EIGHT_DIGITS, ZEROS, digits, put_decimal, put_integer
from routing.kernel import Bytes, Floats, Ints, Rows, helper, kernel
from routing.machine import as_float, byte, put_byte, put_word, unsigned_divide, word
from routing.runs import prefetch_next
from routing.schema import Kind, Schema
from routing.text import NO_TEXT, NULL, RAW, HeapWriter, heap_of, length_of, new_heap, put_text, start_of
from routing.times import FIRST_TIME, SECOND, put_datetime, rfc3339

#: How every line begins. `entity` is as it is spelt there, and absent from a global mark.
ROW_HEAD = re.compile(
    rb'\{(?:"stream":"\w+",)?(?:"op":"(?P<op>\w+)",(?:"rev":\d+,)?)?(?:"entity":(?P<entity>"[^"\\]*(?:\\.[^"\\]*)*"|null))?'
)

_QUOTE, _COMMA, _CLOSE_ARRAY, _T = b'",]T'
_NULL, _END = (int.from_bytes(text, "little") for text in (b"null", b"}\n"))
_MICROS = int.from_bytes(b".\0\0\0\0\0\0Z", "little")
#: For each column: its `Kind`, whether a null is left out, its name as written, and where its `choices` begin.
_KIND, _OPTIONAL, _LABEL, _CHOICES = range(4)
_LONGEST_VALUE = len('"2013-01-01T00:00:00.000000Z"')
_SHORT_BELOW = 1e7


class _Layout(NamedTuple):
    columns: Rows
    labels: Bytes
    #: The values of the columns that have few, as written.
    choices: Ints
    #: The most bytes that a row can take, beside its head and its text.
    longest: int


@helper
def _put_short(out: Bytes, at: int, heap: Bytes, start: int, length: int) -> int:
    put_word(out, at, word(heap, start))
    put_word(out, at + 8, word(heap, start + 8))
    done = 16
    while done < length:
        put_word(out, at + done, word(heap, start + done))
        done += 8
    return at + length


@helper
def _units(value: float) -> int:
    """The size of a number in units of 10**-8 if that spells it exactly, as it does most that were read, or -1."""
    if not abs(value) < _SHORT_BELOW:
        return -1
    units = int(abs(value) * EIGHT_DIGITS + 0.5)
    return units if units / EIGHT_DIGITS == abs(value) else -1


@kernel
def _survey(rows: Rows, starts: Ints, stops: Ints, names: Ints, columns: Rows, long: Floats) -> tuple[int, int]:
    """Lists the numbers that need many digits. Returns how many, and the size of the names to be written."""
    count = size = 0
    for run in range(len(starts)):
        size += (stops[run] - starts[run]) * length_of(names[run])
        for row in range(starts[run], stops[run] if len(long) else 0):
            for column in range(len(columns)):
                value = as_float(rows[row, column])
                if columns[column, _KIND] == Kind.NUMBER.value and np.isfinite(value) and _units(value) < 0:
                    long[count] = value
                    count += 1
    return count, size


@kernel
def _encode(
    rows: Rows,
    starts: Ints,
    stops: Ints,
    text: Bytes,
    names: Ints,
    name_text: Bytes,
    head: Bytes,
    head_size: int,
    columns: Rows,
    labels: Bytes,
    choices: Ints,
    long: Bytes,
    out: Bytes,
) -> int:
    """Returns the size, or -1 if a number needs many digits and `long` is not a JSON array of all such."""
    at, next_long = 0, 1
    for run in range(len(starts)):
        prefetch_next(rows, starts, stops, run)
        for row in range(starts[run], stops[run]):
            at = _put_short(out, at, head, 0, head_size)
            if names[run] == NULL:
                put_word(out, at - 1, _NULL)
                at += 3
            else:
                at = _put_short(out, at, name_text, start_of(names[run]), length_of(names[run]))
                put_byte(out, at, _QUOTE)
                at += 1
            for column in range(len(columns)):
                kind, label, value = columns[column, _KIND], columns[column, _LABEL], rows[row, column]
                number = as_float(value)
                null = not np.isfinite(number) if kind >= Kind.NUMBER.value else value == NULL
                if null and columns[column, _OPTIONAL]:
                    continue
                at = _put_short(out, at, labels, start_of(label), length_of(label))
                if null:
                    put_word(out, at, _NULL)
                    at += 4
                elif kind >= Kind.NUMBER.value:
                    if kind == Kind.NUMBER.value:
                        units = _units(number)
                        whole = unsigned_divide(units, EIGHT_DIGITS)
                        fraction = units - whole * EIGHT_DIGITS
                    else:
                        units = int(abs(number) * 1000 + 0.5)
                        whole = unsigned_divide(units, 1000)
                        fraction = (units - whole * 1000) * 100_000
                    if units >= 0:
                        at = put_decimal(out, at, number < 0, whole, fraction)
                        continue
                    if not byte(long, 0):
                        return -1
                    while byte(long, next_long) not in (_COMMA, _CLOSE_ARRAY):
                        put_byte(out, at, byte(long, next_long))
                        at, next_long = at + 1, next_long + 1
                    next_long += 1
                elif kind == Kind.INTEGER.value:
                    at = put_integer(out, at, value)
                elif kind == Kind.LABEL.value:
                    at = put_text(out, at, labels, choices[columns[column, _CHOICES] + value])
                elif kind == Kind.TEXT.value and value & RAW:
                    at = put_text(out, at, text, value)
                else:
                    put_byte(out, at, _QUOTE)
                    if kind == Kind.TEXT.value:
                        at = put_text(out, at + 1, text, value)
                    else:
                        at = put_datetime(out, at + 1, value, _T)
                        micros = value - FIRST_TIME - unsigned_divide(value - FIRST_TIME, SECOND) * SECOND
                        put_word(out, at, digits(micros * 10) | ZEROS & 0x00FFFFFFFFFFFF00 | _MICROS)
                        at += 8
                    put_byte(out, at, _QUOTE)
                    at += 1
            put_word(out, at, _END)
            at += 2
    return at


@functools.lru_cache(64)
def _layout(schema: Schema, width: int) -> _Layout:
    heap, rows, choices = HeapWriter(), [], list[int]()
    for column in schema.columns[:width]:
        rows.append((column.kind, column.optional, heap.add(b",%s:" % orjson.dumps(column.name)), len(choices)))
        choices += [heap.add(orjson.dumps(label)) for label in column.labels]
    labels = heap.finish()
    return _Layout(np.array(rows, np.int64), labels, np.array(choices, np.int64), len(labels) + width * _LONGEST_VALUE)


def row_head(channel: Channel, op: Op, rev: int) -> dict[str, str | int]:
    """The members that come before a row's own."""
    head: dict[str, str | int] = {"stream": channel.stream} if channel.labelled else {}
    if channel.updates:
        head |= {"op": op.value} if op is Op.HORIZON else {"op": op.value, "rev": rev}
    return head


def global_mark(channel: Channel, horizon: int) -> bytes:
    """Empty if the horizon is no time."""
    time = rfc3339(horizon)
    return orjson.dumps(row_head(channel, Op.HORIZON, 0) | {"time": time}) + b"\n" if time else b""


def erasure_notice(channel: Channel, entity: str, now: int) -> bytes:
    """In streams of final rows too."""
    head = row_head(channel._replace(updates=False), Op.ERASE, 0)
    return orjson.dumps(head | {"op": Op.ERASE.value, "entity": entity, "time": rfc3339(now)}) + b"\n"


def encode(change: Change, channel: Channel, rev: int) -> Bytes:
    runs = change.runs
    layout = _layout(runs.schema, runs.schema.key if change.op is Op.RETRACT else len(runs.schema.shown))
    head = orjson.dumps(row_head(channel, change.op, rev) | {"entity": ""})[:-2]
    spans, count = (runs.rows, runs.starts, runs.stops), runs.total
    names_size = _survey(*spans, change.names, layout.columns, np.empty(0))[1]
    out = new_heap(count * (len(head) + layout.longest) + names_size + runs.text_size())

    def attempt(long: Bytes) -> int:
        return _encode(
            *spans, runs.text, change.names, change.name_text, heap_of(head), len(head), *layout[:3], long, out
        )

    if (size := attempt(NO_TEXT)) < 0:
        long = np.empty(count * len(layout.columns))
        long = long[: _survey(*spans, change.names, layout.columns, long)[0]]
        size = attempt(heap_of(orjson.dumps(long, option=orjson.OPT_SERIALIZE_NUMPY)))
    return out[:size]
