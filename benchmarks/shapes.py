"""Replays of other formats, settings and shapes of input, each paired with the track job and checked."""

import functools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.fleet import fleet
from benchmarks.measure import PEERS, TRACK, Run, check, fleet_options, paired, replay, timed

TIMELINE = ["points", "hangouts", "days", "stops", "trips", "scores", "moments"]


def _with_bad_lines(frame: pl.DataFrame, path: Path) -> None:
    lines = frame.select(pl.struct(pl.all()).struct.json_encode()).to_series()
    path.write_text("".join(f"{line}\n" if at % 99 else f"{line}\n{line[:40]}\n" for at, line in enumerate(lines)))


def _reordered(frame: pl.DataFrame, path: Path) -> None:
    """Each line has one of three orders."""
    frame = frame.with_columns(battery=pl.lit(87), firmware=pl.lit("2.4.1"))
    orders = [pl.struct(random.sample(frame.columns, frame.width)).struct.json_encode() for _ in range(3)]
    turn = pl.int_range(pl.len()).shuffle() % 3
    lines = frame.select(pl.when(turn == 0).then(orders[0]).when(turn == 1).then(orders[1]).otherwise(orders[2]))
    lines.write_csv(path, include_header=False, quote_style="never")


def shapes(folder: Path, entities: int, seed: int) -> Iterator[tuple[str, Callable[[], Callable[[], Run]]]]:
    """Each gives a function that writes its input, and returns the run."""
    out, usual, total = folder / "out", folder / "in.jsonl", 1000 * entities

    def made(name: str, write: Callable[[Path], object], *options: str, **settings: object) -> Callable[[], Run]:
        write(path := folder / name)
        return functools.partial(replay, path, out, *options, **TRACK | settings)

    def frame() -> pl.DataFrame:
        return pl.read_ndjson(usual)

    def spelt(path: Path) -> None:
        frame().with_columns(pl.col("time", "received").cast(pl.Datetime("ms", "UTC"))).write_ndjson(path)

    yield "csv", lambda: made("other.csv", frame().write_csv)
    yield "parquet", lambda: made("other.parquet", frame().write_parquet, "--format", "parquet")
    yield "defaults", lambda: functools.partial(replay, usual, out)
    yield "timeline", lambda: functools.partial(replay, usual, out, **TRACK | {"streams": TIMELINE})
    yield "many", lambda: made("other.jsonl", fleet(total // 10, 10, seed).write_ndjson)
    yield "long", lambda: made("other.jsonl", fleet(2, total // 2, seed).write_ndjson)
    yield (
        "shuffled",
        lambda: made("other.jsonl", frame().sample(fraction=1, shuffle=True).write_ndjson, lateness="unlimited"),
    )
    yield "bad-lines", lambda: made("other.jsonl", functools.partial(_with_bad_lines, frame()))
    yield "reordered", lambda: made("other.jsonl", functools.partial(_reordered, frame()))
    yield "text-times", lambda: made("other.jsonl", spelt)
    yield "tenth", lambda: made("other.jsonl", fleet(entities, 100, seed).write_ndjson)


def _count(out: Path) -> int:
    scan = pl.scan_parquet if (path := next(out.glob("points.*"))).suffix == ".parquet" else pl.scan_ndjson
    return scan(path).select(pl.len()).collect().item()


def main() -> None:
    parser = fleet_options(__doc__, entities=10_000)
    parser.add_argument("only", nargs="*", help="the shapes to run, or `small`; by default, all")
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        folder, total = Path(name), 1000 * options.entities
        fleet(options.entities, 1000, options.seed).write_ndjson(usual := folder / "in.jsonl")
        track = functools.partial(replay, usual, folder / "track", **TRACK)
        for shape, make in shapes(folder, options.entities, options.seed):
            if shape in (options.only or [shape]):
                paired(options.pairs, **{shape: make(), "track": track})
                assert _count(folder / "out") == total // (10 if shape == "tenth" else 1)
                if shape in ("csv", "timeline", "shuffled", "bad-lines", "reordered", "text-times"):
                    check(usual, folder / "out", options.entities)
        if "small" in (options.only or ["small"]):
            fleet(10, 100, options.seed).write_ndjson(usual)
            flink = functools.partial(timed, [PEERS, "flink", usual, folder / "out"], folder / "out")
            paired(options.pairs, small=track, flink=flink)


if __name__ == "__main__":
    main()
