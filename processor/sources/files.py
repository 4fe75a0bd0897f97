"""Opens a file that is complete, whatever its format."""

import os
from io import BufferedReader
from typing import Any, Protocol

from processor.decode.fields import FieldMap
from processor.sources.layout import BOM, Layout, find_layout, likeliest_header, require_columns
from processor.sources.text import HEAD_BYTES, TextReader
from routing.errors import InputError
from routing.records import Batch

_PARQUET = b"PAR1"


class Reader(Protocol):
    """Every method blocks."""

    name: str
    #: The file's columns.
    names: tuple[str, ...]

    @property
    def offset(self) -> int:
        """About how many bytes have been read."""

    def read(self, now: int) -> Batch | None: ...

    def position(self) -> list[Any]:
        """What `seek` needs to go on after the last batch."""

    def seek(self, position: list[Any]) -> None: ...


def open_reader(name: str, file: BufferedReader, fields: FieldMap, wanted: tuple[str, ...]) -> Reader:
    """`wanted` are the fields without which a table is of no use."""
    head = file.read(HEAD_BYTES)
    if head.startswith(_PARQUET):
        from processor.sources.parquet import ParquetReader  # Slow to import.

        if not file.seekable():
            raise InputError("Parquet cannot be read from a pipe. Give the file's name.")
        reader = ParquetReader(name, file, os.fstat(file.fileno()).st_size, fields)
        require_columns(name, reader.names, fields, wanted, all_known=True)
        return reader
    return TextReader(name, file, head, checked_layout(name, head, fields, wanted), fields, growing=False)


def checked_layout(name: str, head: bytes, fields: FieldMap, wanted: tuple[str, ...]) -> Layout:
    if not head.removeprefix(BOM).strip():
        return Layout((), 0)
    if head[:256].count(0) > 8:
        raise InputError(f"{name} is neither Parquet nor UTF-8 text. Unpack it, or save it as UTF-8.")
    layout = find_layout(name, head, fields)
    if layout is None or layout.separator:
        require_columns(
            name, layout.names if layout else likeliest_header(head, fields), fields, wanted, all_known=True
        )
    elif layout.names and "horizon" not in fields.columns(layout.names):
        require_columns(name, layout.names, fields, ("time",), all_known=False)
    assert layout
    return layout
