"""Writes a whole stream as Parquet, CSV or GeoJSON, by the file's suffix."""

import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from actors.operators.boxes import geohash_bounds
from checkpoints import disk

_ENDS = "start_lon", "start_lat", "end_lon", "end_lat"
_PLACED = {"lat", "lon"}, {"stb", "geohash"}, {*_ENDS}
_GROUP_ROWS = 1 << 17
#: What a spreadsheet would run as a formula. A plain number is left alone.
_FORMULA, _NUMBER = r"^\s*[=+\-@]|^[\t\r]", r"^[+-]?[0-9]+(\.[0-9]+)?$"


def write(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], *, geo: bool = False) -> None:
    """The file appears whole, or not at all. With `geo`, Parquet is GeoParquet where the rows have a place."""
    draft, groups = path.with_name(f".{path.name}.new"), _groups(schema, batches)
    if geo and path.suffix == ".parquet" and any(own <= {*schema.names} for own in _PLACED):
        schema, groups = _with_geometry(schema.empty_table()).schema, map(_with_geometry, groups)
    try:
        {".parquet": _parquet, ".csv": _csv, ".geojson": _geojson}[path.suffix](draft, schema, groups)
        disk.sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _groups(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    group, rows = [], 0
    for batch in batches:
        group.append(batch)
        if (rows := rows + len(batch)) >= _GROUP_ROWS:
            yield pa.Table.from_batches(group, schema)
            group, rows = [], 0
    if rows:
        yield pa.Table.from_batches(group, schema)


def _parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    texts = [field.name for field in schema if pa.types.is_large_string(field.type)]
    with pq.ParquetWriter(path, schema, use_dictionary=texts, write_statistics=["entity", "time"]) as writer:
        for table in tables:
            writer.write_table(table)


def _with_geometry(table: pa.Table) -> pa.Table:
    """As WKB, little-endian."""
    if "lat" in table.schema.names:
        points = np.empty(len(table), [("order", "u1"), ("type", "<u4"), ("lon", "<f8"), ("lat", "<f8")])
        points["order"], points["type"], points["lon"], points["lat"] = 1, 1, table["lon"], table["lat"]
        shapes = pa.Array.from_buffers(pa.binary(points.itemsize), len(table), [None, pa.py_buffer(points.tobytes())])
        shapes = pc.if_else(table["lat"].is_valid(), shapes.cast(pa.binary()), None)
    elif "end_lat" in table.schema.names:
        lines = zip(*(table[name].to_numpy() for name in _ENDS), strict=True)
        shapes = pa.array([struct.pack("<BII4d", 1, 2, 2, *line) for line in lines], pa.binary())
    else:
        rings = map(_ring, table["geohash"].to_pylist())
        shapes = pa.array([struct.pack("<BIII10d", 1, 3, 1, 5, *chain(*ring)) for ring in rings], pa.binary())
    columns = {"geometry": {"encoding": "WKB", "geometry_types": []}}
    geo = orjson.dumps({"version": "1.1.0", "primary_column": "geometry", "columns": columns})
    return table.append_column("geometry", shapes).replace_schema_metadata({"geo": geo})


def _ring(geohash: str) -> list[list[float]]:
    south, west, north, east = geohash_bounds(geohash)
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def _csv(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    names = _inert(pa.array(schema.names, pa.large_string())).to_pylist()

    def spelt(table: pa.Table) -> pa.Table:
        columns = (_inert(own) if pa.types.is_large_string(own.type) else own for own in table.columns)
        return _with_text_times(pa.table(list(columns), names))

    with pyarrow.csv.CSVWriter(path, spelt(schema.empty_table()).schema) as writer:
        for table in tables:
            writer.write_table(spelt(table))


def _inert(texts: pa.Array) -> pa.Array:
    runs = pc.and_not(pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER))
    return pc.if_else(runs, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def _with_text_times(table: pa.Table) -> pa.Table:
    def spelt(times: pa.Array) -> pa.Array:
        text = pc.binary_replace_slice(times.cast(pa.timestamp("us")).cast(pa.string()), 10, 11, "T")
        return pc.binary_join_element_wise(text, "Z", "")

    return pa.table(
        [spelt(own) if pa.types.is_timestamp(own.type) else own for own in table.columns], table.schema.names
    )


def _geojson(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with path.open("wb") as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        for number, table in enumerate(tables):
            rows = _with_text_times(table).to_pylist()
            features = ({"type": "Feature", "geometry": _geometry(row), "properties": row} for row in rows)
            file.write((b",\n" if number else b"\n") + b",\n".join(map(orjson.dumps, features)))
        file.write(b"\n]}\n")


def _geometry(row: dict[str, Any]) -> dict[str, Any] | None:
    if row.get("lat") is not None and row.get("lon") is not None:
        return {"type": "Point", "coordinates": [row["lon"], row["lat"]]}
    if row.get("start_lat") is not None and row.get("end_lat") is not None:
        return {
            "type": "LineString",
            "coordinates": [[row[f"{end}_lon"], row[f"{end}_lat"]] for end in ("start", "end")],
        }
    if "stb" in row and "geohash" in row:
        return {"type": "Polygon", "coordinates": [_ring(row["geohash"])]}
    return None
