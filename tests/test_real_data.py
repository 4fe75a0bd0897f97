"""Real feeds, with no column settings, against the reference."""

import csv
import subprocess
from collections import defaultdict
from datetime import UTC, datetime
from urllib.parse import quote

import pytest

from tests.support import reference
from tests.support.processes import eventually, free_port, need, request
from tests.support.rows import by_key

#: The columns of entity, time, lat, lon and speed, and the speed's factor to m/s.
FEEDS = {
    "bus-austin.csv": ("vehicle_id", "timestamp", "latitude", "longitude", "speed", 1),
    "bus-liverpool.csv": ("vehicle_id", "timestamp", "latitude", "longitude", None, 1),
    "ais-new-york.csv": ("MMSI", "BaseDateTime", "LAT", "LON", "SOG", 1852 / 3600),
}


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def tracks(path):
    entity, time, lat, lon, speed, factor = FEEDS[path.name]
    found = defaultdict(list)
    for row in table(path):
        moment = datetime.fromisoformat(row[time])
        fix = {"time": round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)}
        fix |= {"lat": float(row[lat]), "lon": float(row[lon]), "speed": speed and float(row[speed]) * factor}
        if fix["lat"] or fix["lon"]:
            found[row[entity]].append(fix)
    return found


@pytest.mark.parametrize("name", FEEDS)
def test_replay_agrees_with_the_reference(replay, real_data, name):
    result = replay(real_data / name, points__odometer="plain")
    assert result["rejected"] == []
    assert result["points"]
    assert not list(reference.differences(tracks(real_data / name), result.out))


@pytest.fixture
def prometheus(tmp_path):
    """Gives the port that it scrapes, and a function that queries it."""
    need("prometheus")
    own, scraped = free_port(), free_port()
    config = tmp_path / "prometheus.yml"
    config.write_text(
        "global: {scrape_interval: 200ms}\n"
        f"scrape_configs: [{{job_name: tarry, static_configs: [{{targets: ['127.0.0.1:{scraped}']}}]}}]\n"
    )
    options = (
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path / 'tsdb'}",
        f"--web.listen-address=127.0.0.1:{own}",
    )

    def query(expression):
        try:
            answer = request(own, "GET", f"/api/v1/query?query={quote(expression)}")
        except ConnectionError:
            return []
        return [float(series["value"][1]) for series in answer.body["data"]["result"]] if answer.status == 200 else []

    with subprocess.Popen(["prometheus", *options], stderr=subprocess.DEVNULL) as process:
        yield scraped, query
        process.kill()


def test_the_daemon_restarted_halfway_ends_with_the_same_rows(daemon, replay, real_data, prometheus):
    (port, query), rows = prometheus, table(real_data / "bus-austin.csv")
    uploads = [rows[at : at + 500] for at in range(0, len(rows), 500)]
    daemon.start(listen=f"127.0.0.1:{port}")
    eventually(lambda: query("tarry_ready") == [1])
    for number, upload in enumerate(uploads):
        if number == len(uploads) // 2:
            daemon.stop()
            daemon.start()
        assert daemon.backfill(upload)["rejected"] == {}
    expected = replay(real_data / "bus-austin.csv")
    for stream in ("points", "hangouts", "latest"):
        assert daemon.current(stream) == by_key(stream, expected[stream])

    daemon.backfill(
        [{"entity": entity, "horizon": "2015-03-09T00:00:00Z"} for entity in {r["vehicle_id"] for r in rows}]
    )
    for stream in ("points", "hangouts"):
        assert by_key(stream, daemon.final(stream)) == by_key(stream, expected[stream])
    eventually(lambda: query('tarry_rows_total{stream="points",op="final"}') == [len(expected["points"])])
    assert query('tarry_records_total{outcome="duplicate"}') == [139]
    assert query("sum(tarry_entities)") == [158]
