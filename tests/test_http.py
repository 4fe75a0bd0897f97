"""The HTTP API of a real daemon."""

import gzip
import socket
import subprocess
import time
from datetime import UTC, datetime

import msgpack
import orjson
import pytest

from tests.support.processes import DaemonProcess, eventually, need
from tests.support.rows import START, fix, jsonl, micros


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    process = DaemonProcess(tmp_path_factory.mktemp("http")).start(lateness="36500d", clock__grace="0s")
    yield process
    process.stop()


def times_of(daemon, entity):
    return sorted(micros(key[1]) / 1e6 - START for key in daemon.current("points") if key[0] == entity)


PACKED = {"Content-Type": "application/msgpack"}
FORMS = {
    "array": lambda fixes: (fixes, {}),
    "lines": lambda fixes: (jsonl(fixes), {}),
    "blank lines and a BOM": lambda fixes: (b"\xef\xbb\xbf" + jsonl(fixes).replace(b"\n", b"\r\n\r\n"), {}),
    "indented": lambda fixes: (orjson.dumps(fixes, option=orjson.OPT_INDENT_2), {}),
    "upload": lambda fixes: ({"events": [f | {"entity": None} for f in fixes], "entity": fixes[0]["entity"]}, {}),
    "gzip": lambda fixes: (gzip.compress(jsonl(fixes)), {"Content-Encoding": "gzip"}),
    "packed array": lambda fixes: (msgpack.packb(fixes), PACKED),
    "packed series": lambda fixes: (b"".join(map(msgpack.packb, fixes)), PACKED),
    "packed times": lambda fixes: (
        msgpack.packb([f | {"time": datetime.fromtimestamp(f["time"], UTC)} for f in fixes], datetime=True),
        PACKED,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_upload(daemon, form):
    body, headers = FORMS[form]([fix(second, entity=form) for second in (5, 0, 9)])
    assert daemon.post(body, headers=headers)[:2] == (200, {"accepted": 3, "duplicates": 0, "rejected": {}})
    assert times_of(daemon, form) == [0, 5, 9]


def test_the_receipt_says_what_was_refused_and_why(daemon):
    good = fix(0, entity="receipt")
    body = jsonl([good, good, good | {"lat": 91}]) + b'{"entity": "cut\n' + jsonl([good | {"time": 2**33}])
    status, receipt, _ = daemon.post(body)
    assert (status, receipt["accepted"], receipt["duplicates"]) == (200, 1, 1)
    assert receipt["rejected"] == {"malformed": 1, "position": 1, "future": 1}
    assert [(e["record"], e["reason"]) for e in receipt["errors"]] == [(2, "position"), (3, "malformed"), (4, "future")]
    assert [row["record"] for row in daemon.final("rejected")[-3:]][:2] == [good | {"lat": 91}, '{"entity": "cut']


@pytest.mark.parametrize(
    ("body", "path", "headers", "status", "cause"),
    [
        (b"hello", "/v1/events", {}, 400, "not valid JSON"),
        (b"[" * 100_000, "/v1/events", {}, 400, "nested"),
        (b"\x92\x01", "/v1/events", PACKED, 400, "cut short"),
        (b"\x91" * 100_000, "/v1/events", PACKED, 400, "MessagePack"),
        (b"not gzip", "/v1/events", {"Content-Encoding": "gzip"}, 400, "Encoding"),
        (gzip.compress(b" " * (17 << 20)), "/v1/events", {"Content-Encoding": "gzip"}, 413, "16 MB"),
        (b"", "/v1/events", {"Content-Length": str(1 << 40)}, 413, "16 MB"),
        (b"{}", "/v1/events?backfill=perhaps", {}, 400, "true or false"),
        (b"{}", "/v1/nothing", {}, 404, "Not Found"),
        (b"{}", "/v1/events", {"Origin": "https://elsewhere.example"}, 403, "another origin"),
        (b"{}", "/v1/events", {"Sec-Fetch-Site": "cross-site"}, 403, "another origin"),
        (b"{}", "/v1/events", {"Host": "rebound.example:8080"}, 403, "Host"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(daemon, body, path, headers, status, cause):
    answer = daemon.post(body, path, headers)
    assert answer.status == status
    assert cause in str(answer.body)


def test_only_live_uploads_are_moved_to_their_arrival(daemon):
    daemon.post(fix(0, entity="live", sent=START + 10))
    daemon.backfill(fix(0, entity="old", sent=START + 10))
    assert times_of(daemon, "live") == [pytest.approx(time.time() - 10 - START, abs=60)]
    assert times_of(daemon, "old") == [0]


def test_probes_and_horizons(daemon):
    daemon.post(fix(0, entity="probe"))
    assert [daemon.get(path).status for path in ("/healthz", "/readyz")] == [200, 200]
    report = eventually(lambda: (r := daemon.get("/v1/horizons").body)["global"]["points"]["time"] and r)
    assert report["global"]["points"]["time"] == min(s["streams"]["points"]["time"] for s in report["shards"])
    assert report["global"]["hangouts"]["time"] <= report["global"]["points"]["time"]


def test_promtool_accepts_the_metrics(daemon):
    need("promtool")
    daemon.post(fix(0, entity="lagging", sent=START + 30, received=START + 3000))
    assert daemon.metric('on_device_time_seconds_bucket{le="60.0"}') >= 1
    assert daemon.metric("flight_time_seconds_sum") >= 2970
    check = subprocess.run(["promtool", "check", "metrics"], input=daemon.get("/metrics").body, text=True)
    assert check.returncode == 0


def test_a_token_guards_the_data(tmp_path):
    daemon = DaemonProcess(tmp_path).start(token="s3cret")
    try:
        for headers, status in (
            ({}, 401),
            ({"Authorization": "Bearer s3"}, 401),
            ({"Authorization": "Bearer s3cret"}, 200),
        ):
            assert daemon.post(fix(0), headers=headers).status == daemon.get("/v1/horizons", headers).status == status
        assert daemon.get("/metrics").status == 200
        with socket.create_connection(("127.0.0.1", daemon.port)) as client:
            client.sendall(b"POST /v1/events HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 401"
        assert "s3cret" not in daemon.log
    finally:
        daemon.kill()
