"""The ETA job by Pathway's own interval join: python eta_pathway.py FOLDER OUT_FILE.

It runs in static mode, its fastest, with a haversine that numba has compiled.
"""

import math
import sys

import numba
import pathway as pw


class Fix(pw.Schema):
    entity: str
    time: int
    route_id: str
    lat: float
    lon: float
    dest_lat: float
    dest_lon: float


class Route(pw.Schema):
    route_id: str = pw.column_definition(primary_key=True)
    speed_kmh: float


class Maintenance(pw.Schema):
    route_id: str
    time: int
    delay_minutes: float


@numba.njit("f8(f8, f8, f8, f8)", cache=True)
def haversine(lat, lon, other_lat, other_lon):
    a, b = math.radians(lat), math.radians(other_lat)
    h = math.sin((b - a) / 2) ** 2 + math.cos(a) * math.cos(b) * math.sin(math.radians(other_lon - lon) / 2) ** 2
    return 2 * 6_371_008.8 * math.asin(math.sqrt(h))


folder, out = sys.argv[1:]
fixes, routes, works = (
    pw.io.jsonlines.read(f"{folder}/{name}.jsonl", schema=schema, mode="static")
    for name, schema in (("fixes", Fix), ("routes", Route), ("maintenance", Maintenance))
)
window = pw.temporal.interval(-1_800_000, 0)
delays = (
    fixes.interval_join(works, fixes.time, works.time, window, fixes.route_id == works.route_id)
    .select(fix=pw.left.id, minutes=pw.right.delay_minutes)
    .groupby(pw.this.fix)
    .reduce(pw.this.fix, delay_s=60 * pw.reducers.sum(pw.this.minutes))
)
distance = pw.udf(haversine.get_overload(haversine.signatures[0]), return_type=float, deterministic=True)
fixes = fixes.join_left(delays, fixes.id == delays.fix).select(*pw.left, delay_s=pw.coalesce(delays.delay_s, 0.0))
rows = fixes.select(
    *pw.this.without("dest_lat", "dest_lon"),
    distance_m=distance(fixes.lat, fixes.lon, fixes.dest_lat, fixes.dest_lon),
    speed=routes.ix_ref(fixes.route_id).speed_kmh / 3.6,
)
eta = rows.time + 1000 * (rows.distance_m / rows.speed + rows.delay_s)
pw.io.jsonlines.write(rows.with_columns(eta=eta).without("speed"), out)
pw.run(monitoring_level=pw.MonitoringLevel.NONE, default_logging=False)
