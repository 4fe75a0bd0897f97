"""The manifest: one checkpoint, whole. Replacing this file is what commits a checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import orjson
from pydantic import TypeAdapter

from checkpoints import disk
from checkpoints.segments import Segment
from routing.entry import Progress
from routing.errors import StateError
from routing.horizons import Watermark, merge

#: The version of everything in a state folder. Raising it needs a migration from each earlier one.
FORMAT = 1

#: A shard's segments, by table.
Tables = dict[str, tuple[Segment, ...]]
#: Begins the names of the tables that every shard has the same copy of.
SHARED = "side:"


class Erasure(NamedTuple):
    """An entity that is gone from the shards, and may still be in some files."""

    entity: str
    #: For each output, its position after the row that tells of it.
    outputs: dict[str, int]


@dataclass(frozen=True)
class Manifest:
    #: The settings that the stored state depends on, by their dotted keys.
    shape: dict[str, Any]
    progress: Progress
    shards: list[Tables]
    #: For each shard, its watermark for each stream.
    watermarks: list[dict[str, Watermark]]
    #: How many bytes of each output had been written.
    outputs: dict[str, int]
    counts: dict[str, list[int]]
    #: How many entities each shard had when it was written.
    entities: list[int]
    #: For each right or outer join, the side rows that no shard has matched.
    unmatched: dict[str, list[Any]]
    erasures: list[Erasure]

    def segments(self) -> set[Segment]:
        return {segment for tables in self.shards for segments in tables.values() for segment in segments}

    def tables(self) -> Tables:
        """The segments of all the shards together."""
        names = {name for tables in self.shards for name in tables}
        return {name: tuple(sorted({s for tables in self.shards for s in tables[name]})) for name in names}

    def rescaled(self, count: int) -> "Manifest":
        """Gives every new shard all the segments. Each reads only its own slots, and compacts the rest away."""
        least = {stream: Watermark(mark.time) for stream, mark in merge(self.watermarks).items()}
        tables = self.tables() | {name: own for name, own in self.shards[0].items() if name.startswith(SHARED)}
        return replace(self, shards=[tables] * count, watermarks=[least] * count)


_MANIFEST = TypeAdapter(Manifest)


def _checksum(checkpoint: Any) -> str:
    return f"{disk.checksum([orjson.dumps(checkpoint)]):016x}"


def write_manifest(path: Path, manifest: Manifest) -> None:
    checkpoint = _MANIFEST.dump_python(manifest, mode="json")
    disk.replace(path, orjson.dumps({"format": FORMAT, "checksum": _checksum(checkpoint), "checkpoint": checkpoint}))


def read_manifest(path: Path, content: bytes | None = None) -> Manifest:
    damaged = StateError(f"The checkpoint file {path} is damaged. Restore the state folder from a backup.")
    try:
        stored = orjson.loads(content or path.read_bytes())
        if stored["format"] != FORMAT:
            raise StateError(f"{path} has state format {stored['format']}, and this Tarry reads format {FORMAT}.")
        if stored["checksum"] != _checksum(stored["checkpoint"]):
            raise damaged
    except (orjson.JSONDecodeError, KeyError, TypeError) as error:
        raise damaged from error
    return _MANIFEST.validate_python(stored["checkpoint"])
