"""Stops in Tarry and in the trajectory libraries. Their rules differ, so the counts are shown and not compared."""

import argparse
import functools
import random
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import PEERS, make_fleet, paired, peer_python, replay, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=["trackintel", "movingpandas"])
    parser.add_argument("--entities", type=int, default=1000, help="of 1,000 fixes each")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    subprocess.run([PEERS, "setup", "stops"], check=True, capture_output=True)
    with TemporaryDirectory() as name:
        folder = Path(name)
        source = make_fleet(folder / "in.jsonl", options.entities, 1000, options.seed)
        tarry = functools.partial(replay, source, folder / "ours", streams=["stops"])
        tarry()  # It compiles, if need be.
        for peer in options.peers:
            job = peer_python("stops"), PEERS.with_name("stops.py"), peer, source, folder / "theirs.csv"
            paired(options.pairs, tarry=tarry, **{peer: functools.partial(timed, job, folder / "theirs")})
            ours, theirs = ((folder / own).read_text().count("\n") for own in ("ours/stops.jsonl", "theirs.csv"))
            print(f"  {ours:,} stops and {theirs - 1:,}")


if __name__ == "__main__":
    main()
