"""Finds entities that were in one space-time box, by SQL over the Parquet output. Needs duckdb.

python same_box.py positions.csv
"""

import subprocess
import sys
from tempfile import TemporaryDirectory

import duckdb

MEETINGS = """
    WITH visits AS (SELECT DISTINCT entity, STB_GH7_10MINS AS box FROM read_parquet(?))
    SELECT one.entity, other.entity, box
    FROM visits AS one JOIN visits AS other USING (box)
    WHERE one.entity < other.entity
    ORDER BY ALL
"""

with TemporaryDirectory() as out:
    options = ["--out", out, "--format", "parquet", "--set", "points.boxes=STB_GH7_10MINS"]
    subprocess.run(["tarry", "replay", sys.argv[1], *options], check=True, stdout=sys.stderr)
    for one, other, box in duckdb.execute(MEETINGS, [f"{out}/points.parquet"]).fetchall():
        print(f"{one} and {other} met in {box}")
