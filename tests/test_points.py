"""Distances, boxes and lags."""

import random

import pygeohash
import pytest

from tests.support import reference
from tests.support.rows import fix


def test_steps_are_within_a_millimetre_of_geographiclib(replay):
    chance, fixes = random.Random(1), []
    for n in range(3000):
        lat, lon = (
            chance.choice([chance.uniform(-90, 90), 89.999, 1e-3]),
            chance.choice([chance.uniform(-180, 180), 180]),
        )
        reach = 10 ** chance.uniform(-6, 2.3)
        other = (
            max(-90, min(90, lat + chance.uniform(-reach, reach))),
            (lon + chance.uniform(-reach, reach) + 180) % 360 - 180,
        )
        fixes += [fix(0, lat, lon, f"{n:04}"), fix(1, *other, f"{n:04}")]
    steps = [row["step_m"] for row in replay(fixes)["points"][1::2]]
    assert steps == pytest.approx(list(map(reference.geodesic, fixes[::2], fixes[1::2])), abs=0.001, rel=0)


def test_cells_are_geohashes_even_on_their_edges(replay):
    chance = random.Random(2)
    places = [(90, 180), (-90, -180), (45, 0), (0, 22.5), (44.99999999999999, -1e-300)]
    places += [(chance.uniform(-90, 90), chance.uniform(-180, 180)) for _ in range(300)]
    rows = replay([fix(n, *place) for n, place in enumerate(places)], points__boxes=["STB_GH1_EVER", "STB_GH12_EVER"])
    cells = [(row["STB_GH1_EVER"][:1], row["STB_GH12_EVER"][:12]) for row in rows["points"]]
    assert cells == [(pygeohash.encode(*place, 1), pygeohash.encode(*place, 12)) for place in places]


@pytest.mark.parametrize(
    ("span", "box"),
    [
        ("1YEAR", "2024-01-01 00:00:00|2025-01-01 00:00:00"),
        ("1MONTH", "2024-12-01 00:00:00|2025-01-01 00:00:00"),
        ("1DAY", "2024-12-31 00:00:00|2025-01-01 00:00:00"),
        ("8HOURS", "2024-12-31 16:00:00|2025-01-01 00:00:00"),
        ("2MINUTES", "2024-12-31 23:44:00|2024-12-31 23:46:00"),
        ("15MIN", "2024-12-31 23:45:00|2025-01-01 00:00:00"),
        ("1SEC", "2024-12-31 23:45:00|2024-12-31 23:45:01"),
    ],
)
def test_spans(replay, span, box):
    points = {"boxes": [f"STB_GH3_{span}"], "box_prefix": "in_", "box_suffix": "_"}
    (row,) = replay([fix(0) | {"time": "2024-12-31T23:45:00Z"}], points=points)["points"]
    assert row[f"in_STB_GH3_{span}_"] == f"u15|{box}"


def test_any_field_can_be_lagged(replay):
    fixes = [fix(n, 51 + n, route=f"r{n}") for n in (2, 0, 1)]
    rows = replay(fixes, points__lag={"lat": 1, "route": 2, "time": 1, "step_m": 1})["points"]
    assert [(row["lat_lag1"], row["route_lag2"]) for row in rows] == [(None, None), (51, None), (52, "r0")]
    assert (rows[2]["time_lag1"], rows[2]["step_m_lag1"]) == (rows[1]["time"], rows[1]["step_m"])


def test_the_plain_odometer_skips_a_jump_and_counts_a_jam(replay):
    fixes = [fix(0), fix(100, 51.201), fix(110, 51.202), fix(111, 11.0), fix(120, 11.001, speed=1)]
    rows = replay(fixes, points__odometer="plain")["points"]
    assert [(round(row["total_m"]), round(row["jam_m"])) for row in rows] == [
        (0, 0),
        (111, 111),
        (223, 111),
        (223, 111),
        (333, 222),
    ]
