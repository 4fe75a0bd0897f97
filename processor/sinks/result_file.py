"""A replay's file for one stream."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import cast

from checkpoints.disk import Data
from processor.sinks.files import Appender
from processor.sinks.output import Channel, Output
from routing.errors import StateError
from routing.schema import Schema


class ResultFile(Output):
    """A replay's `<stream>.<form>`. Unless `always`, the file exists only if it has rows.

    Other forms than JSON Lines are made alongside, from a draft that can be cut back and added to. Rejected
    records have no fixed columns, and are JSON Lines in every form.
    """

    def __init__(self, folder: Path, stream: str, form: str, always: bool) -> None:
        form = "jsonl" if stream == "rejected" else form
        self.name, self.channel = stream, Channel(stream, updates=False, arrow=form != "jsonl")
        self.path, self._always = folder / f"{stream}.{form}", always
        self._draft = folder / f".{stream}.draft" if self.channel.arrow else self.path
        self._file: Appender | None = None
        self._conversion: Future[None] | None = None
        self._grown, self._complete = threading.Event(), cast(bool | None, None)

    def open(self, position: int | None) -> None:
        self.position = position or 0
        if not self.position:
            self.path.unlink(missing_ok=True)
            self._draft.unlink(missing_ok=True)
        if self.position or self._always:
            self._file = Appender(self._draft)
            if self._file.size < self.position:
                raise StateError(
                    f"{self.path} has lost rows since the replay stopped. Delete the state to start again."
                )
            self._file.truncate(self.position)

    def write(self, parts: Sequence[Data]) -> None:
        self._file = self._file or Appender(self._draft)
        self._file.write(parts)
        self.position = self._file.size
        self._grown.set()

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def convert(self, schema: Schema) -> None:
        """Begins to follow the draft."""
        from processor.sinks import arrow, tables  # Slow to import.

        batches = (batch for span in self._follow() for batch in arrow.read(self._draft, schema, *span))
        thread = ThreadPoolExecutor(1)
        self._conversion = thread.submit(tables.write, self.path, arrow.schema_of(schema), batches)
        thread.shutdown(wait=False)

    def finish(self, *, complete: bool) -> None:
        self._complete = complete
        self._grown.set()
        if self._conversion and complete:
            self._conversion.result()
            self._draft.unlink()
        elif self._conversion:
            self._conversion.exception()

    def _follow(self) -> Iterator[tuple[int, int]]:
        start = 0
        while self._complete is not False:
            self._grown.clear()
            last = self._complete
            yield start, (start := self.position)
            if last:
                return
            if self._complete is None:
                self._grown.wait()
        raise InterruptedError
