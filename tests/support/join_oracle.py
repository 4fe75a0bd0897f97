"""Interval joins in SQL, and the rules for a side input's rows, one at a time."""

import math
import sqlite3

from tests.support.rows import micros

HOWS = ("inner", "left", "right", "outer")
_SQL = {"inner": "JOIN", "left": "LEFT JOIN", "right": "RIGHT JOIN", "outer": "FULL JOIN"}


def sql_join(how, left, right, lower, upper):
    """Rows are (key, time, label). Gives sorted (time, left label, right time, right label)."""
    database = sqlite3.connect(":memory:")
    for name, rows in (("l", left), ("r", right)):
        database.execute(f"CREATE TABLE {name} (key, time, label)")
        database.executemany(f"INSERT INTO {name} VALUES (?, ?, ?)", rows)
    query = f"""
        SELECT coalesce(l.time, r.time), l.label, r.time, r.label
        FROM l {_SQL[how]} r ON l.key = r.key AND r.time - l.time BETWEEN ? AND ?
    """
    return sorted(database.execute(query, (lower, upper)), key=repr)


def joined(rows, left_label, right_label):
    """A join's rows, as `sql_join` gives them."""
    return sorted(
        (
            (
                micros(row["time"]),
                None if row["seq"] is None else left_label(row),
                *((micros(row["right_time"]), right_label(row["right"])) if row["right"] else (None, None)),
            )
            for row in rows
        ),
        key=repr,
    )


class SideOracle:
    def __init__(self, lateness, max_hold):
        self.rows, self._lags = {}, (lateness, max(lateness, max_hold))
        self._promised, self._declares = -math.inf, False

    def horizon(self, clock):
        return max(self._promised, clock - self._lags[self._declares])

    def judge(self, record, clock, now):
        if "horizon" in record:
            self._promised, self._declares = max(self.horizon(clock), min(record["horizon"], now)), True
            return "accepted"
        key = record["tag"], record["time"]
        if record["time"] < self.horizon(clock):
            return "late"
        verdict, self.rows[key] = "duplicate" if self.rows.get(key) == record["note"] else "accepted", record["note"]
        return verdict
