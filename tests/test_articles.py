"""The worked examples of the published descriptions of space-time boxes, hangouts and distances."""

import pytest

from tests.support.rows import fix, seconds


def test_a_space_time_box(replay):
    record = {"entity": "taxi", "time": "2013-01-01T00:07:00Z", "lat": 40.7580, "lon": -73.9855}
    (point,) = replay([record], points__boxes=["STB_GH6_15MINS"])["points"]
    assert point["STB_GH6_15MINS"] == "dr5ru7|2013-01-01 00:00:00|2013-01-01 00:15:00"


@pytest.mark.parametrize(("percent", "hours"), [(100, ["17"]), (50, ["16", "17"]), (0, ["16", "17"])])
def test_a_hangout_across_two_boxes(replay, percent, hours):
    fixes = [fix(0) | {"time": f"2013-01-01T{time}:00Z"} for time in ("16:58", "17:01", "17:03")]
    rule = {"density": "STB_GH7_1HOUR", "min_events": 2, "dwell": "2m", "span": True, "span_percent": percent}
    assert [row["time"][11:13] for row in replay(fixes, hangouts=rule)["hangouts"]] == hours


def test_ten_fixes_in_a_box_give_one_report_at_the_third(replay):
    (report,) = replay([fix(60 * minute) for minute in range(10)])["hangouts"]
    assert (seconds(report["time"]), seconds(report["detected_at"]), seconds(report["until"])) == (0, 120, 600)


def test_a_long_geodesic(replay):
    points = replay([fix(0, 30.68, -88.25), fix(36_000, 35.43, -82.55)])["points"]
    assert points[1]["step_m"] == pytest.approx(748_652.9147, abs=0.0005)
