"""The track job in Tarry and in its peers, in alternating pairs."""

import argparse
import functools
import random
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import PEERS, TRACK, check, make_fleet, paired, replay, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=["flink", "bytewax", "pathway"])
    parser.add_argument("--entities", type=int, default=10_000)
    parser.add_argument("--fixes", type=int, default=1000, help="per entity")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    print(f"{options.entities * options.fixes:,} fixes of {options.entities:,} vehicles, seed {options.seed}")
    with TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        source = make_fleet(Path(folder, "in.jsonl"), options.entities, options.fixes, options.seed)
        tarry = functools.partial(replay, source, ours, **TRACK)
        tarry()  # Compiles, if need be.
        check(source, ours, options.entities)
        for peer in options.peers:
            print(f"Against {peer}")
            subprocess.run([PEERS, "setup", peer], check=True, capture_output=True)
            paired(
                options.pairs, tarry=tarry, **{peer: functools.partial(timed, [PEERS, peer, source, theirs], theirs)}
            )
            check(source, theirs, options.entities)
        print("Two shards on two cores, against one on one")
        two = functools.partial(tarry, prefix=["taskset", "-c", "0,1"], shards=2)
        paired(options.pairs, two=two, one=functools.partial(tarry, prefix=["taskset", "-c", "0"], shards=1))


if __name__ == "__main__":
    main()
