"""The track job in Tarry and in its peers, in alternating pairs."""

import functools
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import PEERS, TRACK, check, fleet_options, install_peer, make_fleet, paired, replay, timed


def main() -> None:
    parser = fleet_options(__doc__, entities=10_000, pairs=5)
    parser.add_argument("--peers", nargs="*", default=["flink", "bytewax", "pathway"])
    parser.add_argument("--fixes", type=int, default=1000, help="per entity")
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
            install_peer(peer)
            paired(
                options.pairs, tarry=tarry, **{peer: functools.partial(timed, [PEERS, peer, source, theirs], theirs)}
            )
            check(source, theirs, options.entities)
        print("Two shards on two cores, against one on one")
        two = functools.partial(tarry, prefix=["taskset", "-c", "0,1"], shards=2)
        paired(options.pairs, two=two, one=functools.partial(tarry, prefix=["taskset", "-c", "0"], shards=1))


if __name__ == "__main__":
    main()
