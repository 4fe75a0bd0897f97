"""Stops of 100 m and 5 minutes in a trajectory library: stops.py trackintel|movingpandas FIXES.jsonl OUT.csv"""

import sys
from datetime import timedelta

import geopandas
import pandas as pd

library, source, out = sys.argv[1:]
fixes = pd.read_json(source, lines=True, engine="pyarrow")
fixes = geopandas.GeoDataFrame(
    {
        "user_id": fixes["entity"].astype(object),
        "tracked_at": pd.to_datetime(fixes["time"].astype(int), unit="ms", utc=True),
    },
    geometry=geopandas.points_from_xy(fixes["lon"], fixes["lat"]),
    crs=4326,
)
if library == "trackintel":
    import trackintel

    _, stops = trackintel.Positionfixes(fixes).generate_staypoints(
        dist_threshold=100, time_threshold=5, include_last=True, n_jobs=2
    )
else:
    import movingpandas

    tracks = movingpandas.TrajectoryCollection(fixes, "user_id", t="tracked_at")
    stops = movingpandas.TrajectoryStopDetector(tracks, n_processes=2).get_stop_points(200, timedelta(minutes=5))
pd.DataFrame(stops).to_csv(out)
