"""Decodes many small documents as one batch: the bodies of requests, or messages."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from processor.decode.decoder import Decoder
from processor.decode.fields import FieldMap
from processor.decode.json_scan import JsonScanner
from processor.decode.spellings import TimeReader
from routing.kernel import Ints
from routing.records import Batch, Origin
from routing.text import heap_of


class DocumentDecoder:
    def __init__(self, fields: FieldMap) -> None:
        self._scanner, self._decoder = JsonScanner(), Decoder(fields, TimeReader(fields.settings.time_format))

    def decode(self, bodies: Sequence[bytes], numbers: Ints, origin: Origin, now: int, received: Ints | None) -> Batch:
        """For each body of JSON, `numbers` has its first line or its offset, and `received` a default. Blocks."""
        sizes = np.fromiter(map(len, bodies), np.int64, len(bodies))
        ends = (sizes + 1).cumsum() - 1
        scanned = self._scanner.scan(heap_of(b"\0".join(bodies)), ends, True)
        origin = replace(origin, documents=np.column_stack((ends - sizes, numbers)))
        return self._decoder.decode(scanned, origin, now, received)
