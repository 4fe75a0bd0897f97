"""The clean odometer, with one set of defaults, and `days`."""

import pytest

from tests.support.rows import fix
from tests.support.tracks import Track


def total(replay, track):
    return replay(track.fixes, streams=["latest"])["latest"][0]["total_m"]


def notes(replay, track):
    return [row.get("step_note") for row in replay(track.fixes)["points"]]


@pytest.mark.parametrize(("noise", "period", "more"), [(3, 1, {}), (3, 5, {"accuracy": 5}), (3, 60, {}), (8, 5, {})])
def test_a_parked_night_adds_next_to_nothing(replay, noise, period, more):
    assert total(replay, Track(noise, period, **more).go(8 * 3600, period=period)) < 100


@pytest.mark.parametrize(
    ("speed", "period", "noise", "winding", "start"),
    [
        (1.4, 1, 3, 3, {}),
        (1.4, 1, 0, 10, {}),
        (1.4, 5, 3, 10, {"accuracy": 5}),
        (1.4, 30, 3, 30, {}),
        (0.5, 10, 3, 1, {}),
        (1.0, 180, 5, 5, {"lon": 179.99}),
        (14, 1, 3, 5, {}),
        (250, 1, 5, 0.1, {}),
        (250, 60, 10, 1, {"lat": 70, "lon": 178}),
        (250, 900, 10, 1, {}),
    ],
)
def test_walkers_ships_and_airliners_keep_their_distance(replay, speed, period, noise, winding, start):
    track = Track(noise, **start).go(7200, speed, period, winding)
    assert total(replay, track) == pytest.approx(track.length, rel=0.03)


@pytest.mark.parametrize("speed", [0, 1.4, 20])
@pytest.mark.parametrize(("off", "count"), [(4_000_000, 1), (3000, 1), (400, 1), (4_000_000, 3), (20_000, 12)])
def test_a_jump_adds_nothing_and_the_track_goes_on(replay, speed, off, count):
    track = Track().go(600, speed, 5)
    for _ in range(count):
        track.skip(5, 5 * speed).report(off)
    track.go(600, speed, 5)
    assert track.length - 10 * count * speed - 40 < total(replay, track) < track.length + 40
    assert {"jump", "unconfirmed"} & set(notes(replay, track))


def test_a_bad_first_fix_and_a_relocation_are_recovered_from(replay):
    track = Track().go(600, 10)
    track.fixes[0] |= {"lat": 10.0}
    track.skip(10, 500_000).report().go(600, 10)
    assert total(replay, track) == pytest.approx(12_000, rel=0.02)
    assert notes(replay, track).count("relocated") == 2


def test_inaccurate_fixes_silences_and_tunnels(replay):
    track = Track(accuracy=8).go(300, 20).skip(10, 200).report(1500, accuracy=900).go(300, 20)
    stale = track.fixes[-1]
    track.fixes += [stale | {"time": stale["time"] + 10 * n} for n in range(1, 10)]
    track.skip(100, 2000).report().go(100, 20).skip(4 * 3600, 3_000_000).report().go(600)
    assert total(replay, track) == pytest.approx(track.length, rel=0.002)
    assert {"inaccurate", "gap"} <= set(notes(replay, track))


def test_a_reported_speeds_unit_does_not_matter(replay):
    totals = {total(replay, Track(3, speed=speed).go(600, 5).go(600)) for speed in (0, 5, 18, 500)}
    assert len(totals) == 1


def test_days_follow_the_zone_through_a_change_of_clocks(replay):
    times = ["03-30T22:30", "03-30T23:30", "03-31T21:30", "03-31T22:30", "06-01T00:00"]
    fixes = [fix(0, 51 + n / 100) | {"time": f"2024-{time}:00Z"} for n, time in enumerate(times)]
    days = replay(fixes, days__timezone="Europe/Brussels")["days"]
    assert [(row["date"], row["time"][5:13], row["until"][5:13], round(row["distance_m"], -2)) for row in days] == [
        ("2024-03-30", "03-29T23", "03-30T23", 0),
        ("2024-03-31", "03-30T23", "03-31T22", 2200),
        ("2024-04-01", "03-31T22", "04-01T22", 1100),
        ("2024-06-01", "05-31T22", "06-01T22", 1100),
    ]
