"""ETAs, from the worked example of an interval join, and what late side inputs do to them."""

from pathlib import Path

import pytest

from tests.support.processes import eventually
from tests.support.rows import START, fix, micros, seconds

CASE = Path(__file__).parent / "cases" / "eta"
SIDES = [part for name in ("routes", "maintenance") for part in ("--input", f"{name}={CASE / name}.csv")]
BOUND = {"route_id": "r", "dest_lat": 51.3, "dest_lon": 4.4}
ETA = {"streams": ["eta"]}


def table(name):
    header, *lines = (line.split(",") for line in (CASE / f"{name}.csv").read_text().splitlines())
    return [dict(zip(header, line, strict=True)) for line in lines]


def assert_the_example(rows):
    got = sorted((r["entity"], micros(r["time"]) // 10**6, r["distance_m"], r["delay_s"], r["eta"][:19]) for r in rows)
    assert got == [
        (r["entity"], int(r["time"]), float(r["distance_m"]), int(r["delay_s"]), r["eta_to_the_second"][:19])
        for r in table("expected")
    ]


def test_the_example_by_replay(replay):
    result = replay(CASE / "positions.csv", options=SIDES)
    assert_the_example(result["eta"])
    assert [row["eta"][:19] for row in result["latest"]] == ["2023-04-30T20:11:26", "2023-05-02T02:28:39"]
    assert "route_id" not in result["points"][0]


def test_the_example_with_the_maintenance_last(daemon):
    daemon.start()
    daemon.post(table("routes"), "/v1/inputs/routes")
    daemon.post(table("positions"))
    assert {row["delay_s"] for row in daemon.current("eta").values()} == {0}
    daemon.kill()
    daemon.start(shards=3)
    assert daemon.post(table("maintenance"), "/v1/inputs/maintenance").body["accepted"] == 3
    assert_the_example(daemon.current("eta").values())
    assert daemon.current("latest")["2",]["delay_s"] == 1800
    written = len(daemon.updates("eta"))
    for name in ("routes", "maintenance"):
        assert daemon.post(table(name), f"/v1/inputs/{name}").body["duplicates"] == 3
    assert all(row["op"] == "horizon" for row in daemon.updates("eta")[written:])
    assert "maintenance, places, routes" in daemon.post([], "/v1/inputs/roads").body["error"]


def test_a_followed_file_feeds_a_side_input(daemon):
    daemon.start(sources=[{"type": "file", "path": CASE / "routes.csv", "input": "routes"}]).post(table("positions"))
    eventually(lambda: all(row["eta"] for row in daemon.current("eta").values()))
    assert len(daemon.current("eta")) == 7


def minutes_to_go(rows):
    return [row["eta"] and round((seconds(row["eta"]) - seconds(row["time"])) / 60) for row in rows]


async def test_a_speed_holds_from_its_time(story):
    async with story.running(**ETA, lateness="1d"):
        await story.send(*(fix(second, **BOUND) for second in (0, 100, 200, 300)), fix(400, **BOUND | {"route_id": 7}))
        assert minutes_to_go(story.current("eta")) == [None] * 5
        await story.send({"route_id": "r", "speed_kmh": 60}, side="routes")
        changes = [{"route_id": "r", "speed_kmh": speed, "time": START + at} for at, speed in ((100, 30), (300, 0))]
        await story.send(*changes, {"route_id": "7", "speed_kmh": 120}, side="routes")
        assert minutes_to_go(story.current("eta")) == [11, 22, 22, None, 6]


async def test_a_later_row_with_no_time_holds_from_its_arrival(story):
    async with story.running(**ETA, lateness="1d"):
        await story.send(fix(story.now - 1, **BOUND), fix(story.now + 1, **BOUND))
        await story.send(*({"route_id": "r", "speed_kmh": speed} for speed in (60, 30)), side="routes")
        assert minutes_to_go(story.current("eta")) == [11, 22]


async def test_a_devices_horizon_cannot_outrun_the_side_inputs(story):
    async with story.running(streams=["points", "eta"]):
        await story.send(fix(0, **BOUND), {"entity": "a", "horizon": START + 30})
        assert (len(story.final("points")), story.final("eta")) == (1, [])
        await story.send({"route_id": "r", "time": START - 10, "delay_minutes": 5}, side="maintenance")
        for side in ("routes", "maintenance"):
            await story.send({"horizon": START + 1}, side=side)
        assert [row["delay_s"] for row in story.final("eta")] == [300]
        assert await story.send({"route_id": "r", "time": START, "delay_minutes": 5}, side="maintenance") == ["late"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("route,speed_kmh\nr,60\n", "no column 'route_id'"), ("route_id,speed\nr,60\n", "no column 'speed_kmh'")],
)
def test_a_side_file_that_lacks_a_column_says_so(replay, text, cause):
    result = replay([fix(0, **BOUND)], options=["--input", f"routes={replay.file(text, 'routes.csv')}"])
    assert result.status == 1
    assert cause in result.stderr


def test_a_bad_side_row_is_rejected_alone(replay):
    routes = replay.file("Title\n\nRoute ID;Speed (kmh)\nx;fast\n;50\nr;60,0\n", "routes.csv")
    result = replay([fix(0, **BOUND)], options=["--input", f"routes={routes}"])
    assert minutes_to_go(result["eta"]) == [11]
    assert [(row["input"], row["line"]) for row in result["rejected"]] == [("routes", 4), ("routes", 5)]
