"""A geofence as a plain fold, and a speed check in the array form. With geofence.toml, from this folder:

tarry replay positions.csv --config geofence.toml --out results
"""

import math

import tarry


class Geofence(tarry.Fold):
    """Writes `enter` and `exit` as an entity crosses a circle. The state is whether it is inside."""

    columns = {"crossing": str, "lat": float, "lon": float}
    key = ("crossing",)

    def __init__(self, lat: float, lon: float, radius_m: float) -> None:
        self._lat, self._lon, self._radius_m = lat, lon, radius_m

    def start(self) -> bool:
        return False

    def step(self, state: bool, row: tarry.Row, out: tarry.Writer) -> bool:
        east = (row["lon"] - self._lon) * math.cos(math.radians(self._lat))
        inside = math.hypot(row["lat"] - self._lat, east) * 111_195 <= self._radius_m
        if inside != state:
            out.emit(row["time"], crossing="enter" if inside else "exit", lat=row["lat"], lon=row["lon"])
        return inside


class Speeding(tarry.Operator):
    """The points that report more than a limit, with by how much."""

    inputs = (tarry.Input("points"),)
    schema = tarry.Schema(
        (
            tarry.Column("time", tarry.Kind.TIME),
            tarry.Column("seq", tarry.Kind.INTEGER),
            tarry.Column("lat", tarry.Kind.NUMBER),
            tarry.Column("lon", tarry.Kind.NUMBER),
            tarry.Column("excess", tarry.Kind.NUMBER),
        ),
        key=4,
    )

    def __init__(self, limit: float) -> None:
        self._limit = limit

    def fold(self, work: tarry.Work) -> tuple[tarry.Runs, tarry.Runs]:
        points = work.inputs[0].copy()
        fast = points.where(points.column("speed") > self._limit)
        return tarry.Runs.from_columns(self.schema, fast, excess=fast.column("speed") - self._limit), work.state
