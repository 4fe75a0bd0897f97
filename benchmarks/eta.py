"""The ETA job in Tarry and in Pathway, in alternating pairs, with every row compared."""

import functools
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.fleet import START_MS, fleet
from benchmarks.measure import PEERS, fleet_options, install_peer, paired, peer_python, replay, timed

ROUTES, WORKS = 1000, 10_000


def write_input(folder: Path, entities: int, seed: int) -> None:
    rng, names = np.random.default_rng(seed), [f"route-{n}" for n in range(ROUTES)]
    route = (pl.col("entity").str.slice(len("vehicle-")).cast(int) % ROUTES).cast(str)
    ends = {f"dest_{name}": pl.col(name).last().over("entity") for name in ("lat", "lon")}
    fixes = fleet(entities, 1000, seed).drop("speed", "received").with_columns(route_id="route-" + route, **ends)
    fixes.write_ndjson(folder / "fixes.jsonl")
    pl.DataFrame({"route_id": names, "speed_kmh": rng.uniform(20, 90, ROUTES)}).write_ndjson(folder / "routes.jsonl")
    times = START_MS + rng.choice(10_000_000, WORKS, replace=False) - 2_000_000
    works = {"route_id": rng.choice(names, WORKS), "time": times, "delay_minutes": rng.integers(1, 30, WORKS) * 1.0}
    pl.DataFrame(works).write_ndjson(folder / "maintenance.jsonl")


def compare(ours: Path, theirs: Path) -> None:
    times = pl.col("time", "eta").str.to_datetime(time_zone="UTC").dt.epoch("us") / 1000
    one = pl.read_ndjson(ours).with_columns(times).sort("entity", "time")
    # Pathway's own `time`, of the commit, takes the place of the fix's.
    other = pl.read_ndjson(theirs)
    assert len(one) == len(other)
    for name in ("distance_m", "delay_s", "eta"):
        assert (one[name].sort() - other[name].sort()).abs().max() < 0.01, name
    print(f"  {len(one):,} rows agree")


def main() -> None:
    parser = fleet_options(__doc__, entities=1000)
    options = parser.parse_args()
    install_peer("pathway")
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_input(folder, options.entities, options.seed)
        sides = [f"--input={side}={folder / side}.jsonl" for side in ("routes", "maintenance")]
        settings = {"streams": ["eta"], "points__distance": "haversine"}
        tarry = functools.partial(replay, folder / "fixes.jsonl", folder / "ours", *sides, **settings)
        job = peer_python("pathway"), PEERS.with_name("eta_pathway.py"), folder, folder / "theirs.jsonl"
        pathway = functools.partial(timed, ["env", "PATHWAY_THREADS=2", *job], folder / "theirs")
        tarry(), pathway()  # Both compile, if need be.
        compare(folder / "ours" / "eta.jsonl", folder / "theirs.jsonl")
        paired(options.pairs, tarry=tarry, pathway=pathway)


if __name__ == "__main__":
    main()
