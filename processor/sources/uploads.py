"""Records that devices push. Whatever piles up while the journal is being written becomes one batch."""

import asyncio
from collections import deque
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from processor.core import Core, Hold
from processor.decode.documents import DocumentDecoder
from processor.decode.fields import FieldMap
from processor.sinks.rejected import detail
from routing.clock import Backlog
from routing.kernel import Bytes, ints
from routing.records import REJECTIONS, START, Batch, Origin, Verdict
from routing.router import Parcel

#: Bytes of uploads that may wait, and that one batch may have.
PILE_BYTES = 32 << 20
_BATCH_BYTES, _GATHERED_BYTES = 8 << 20, 4 << 20
_ERRORS_SHOWN = 10


class FullError(Exception):
    """Not taken, and nothing is wrong with it: try again later."""


class StoppingError(Exception):
    """It may or may not have been taken: send it again after the restart."""


class Upload(NamedTuple):
    #: JSON, in any of its forms.
    body: bytes
    received: int
    backfill: bool
    receipt: asyncio.Future[dict[str, Any]]


class Uploads:
    def __init__(self, fields: FieldMap, core: Core, grace: int) -> None:
        self._core, self._grace, self._side = core, grace, fields.input
        self._partition = f"http:{self._side}" if self._side else "http"
        self._decoder = DocumentDecoder(fields)
        self._pile: deque[Upload] = deque()
        self._unanswered: deque[list[Upload]] = deque()
        self._last: asyncio.Future[Bytes] | None = None
        self.waiting_bytes = self.refused = 0
        self._arrived, self._closed = asyncio.Event(), False
        core.report(self._partition, Backlog.NONE)
        core.hold(Hold("devices may have a backlog from before the restart", grace, self._partition))

    def take(self, body: bytes, *, backfill: bool) -> asyncio.Future[dict[str, Any]]:
        """The future has the receipt, once the records are durable and their rows are written."""
        if self._closed:
            raise StoppingError
        if self._pile and self.waiting_bytes + len(body) > PILE_BYTES:
            self.note_refusal()
            raise FullError
        if backfill:
            self._hold("a backfill")
        upload = Upload(body, self._core.setup.now(), backfill, asyncio.get_running_loop().create_future())
        self._pile.append(upload)
        self.waiting_bytes += len(body)
        self._core.report(self._partition, Backlog.ORDERED)
        self._arrived.set()
        return upload.receipt

    def note_refusal(self) -> None:
        self.refused += 1
        self._hold("devices may have a backlog from refused load")

    def close(self) -> None:
        """`run` returns once all that was taken is answered."""
        self._closed = True
        self._arrived.set()

    def abandon(self) -> None:
        """Answers all that are still waiting, once the engine has stopped."""
        self._closed = True
        for upload in chain(self._pile, *self._unanswered):
            if not upload.receipt.done():
                upload.receipt.set_exception(StoppingError())

    async def run(self) -> None:
        while self._pile or not self._closed:
            await self._arrived.wait()
            self._arrived.clear()
            while self._pile:
                await self._submit(self._next_uploads())
                # A small batch costs nearly what a large one does, so more are left to gather behind this one.
                if self._last and self.waiting_bytes < _GATHERED_BYTES:
                    await asyncio.wait([self._last])
        if self._last:
            await self._last

    def _next_uploads(self) -> list[Upload]:
        uploads, size = [self._pile.popleft()], 0
        while self._pile and size < _BATCH_BYTES and self._pile[0].backfill == uploads[0].backfill:
            uploads.append(self._pile.popleft())
            size += len(uploads[-1].body)
        return uploads

    async def _submit(self, uploads: list[Upload]) -> None:
        self._unanswered.append(uploads)
        batch = await asyncio.to_thread(self._decode, uploads)
        if uploads[0].backfill:
            self._hold("a backfill")
        self.waiting_bytes -= sum(len(upload.body) for upload in uploads)
        backlog = Backlog.ORDERED if self._pile else Backlog.NONE
        verdicts = self._last = await self._core.submit(Parcel(self._partition, batch, backlog, side=self._side))

        def answer(done: asyncio.Future[Bytes]) -> None:
            if not done.cancelled():
                _answer(self._unanswered.popleft(), batch, done.result())

        verdicts.add_done_callback(answer)

    def _decode(self, uploads: list[Upload]) -> Batch:
        bodies, now = [upload.body for upload in uploads], self._core.setup.now()
        received = None if uploads[0].backfill else np.array([upload.received for upload in uploads])
        return self._decoder.decode(bodies, ints(len(bodies), 1), Origin(self._partition), now, received)

    def _hold(self, reason: str) -> None:
        self._core.hold(Hold(reason, self._grace))


def _answer(uploads: list[Upload], batch: Batch, verdicts: Bytes) -> None:
    owners = batch.origin.documents_at(batch.spans[:, START])
    counts = np.bincount(owners * len(Verdict) + verdicts, minlength=len(uploads) * len(Verdict))
    firsts = owners.searchsorted(np.arange(len(uploads) + 1)).tolist()
    for number, (upload, count) in enumerate(zip(uploads, counts.reshape(len(uploads), -1).tolist(), strict=True)):
        receipt: dict[str, Any] = {"accepted": count[Verdict.ACCEPTED], "duplicates": count[Verdict.DUPLICATE]}
        if count[Verdict.PENDING]:
            receipt["queued"] = count[Verdict.PENDING]
        receipt["rejected"] = {reason.name.lower(): count[reason] for reason in REJECTIONS if count[reason]}
        if receipt["rejected"]:
            own = verdicts[firsts[number] : firsts[number + 1]]
            rows = np.flatnonzero(own != Verdict.WRAPPER)
            receipt["errors"] = [
                {
                    "record": place,
                    "reason": Verdict(own[rows[place]]).name.lower(),
                    "detail": detail(batch, verdicts, firsts[number] + int(rows[place])),
                }
                for place in np.flatnonzero(own[rows] >= Verdict.MALFORMED)[:_ERRORS_SHOWN].tolist()
            ]
        if not upload.receipt.done():
            upload.receipt.set_result(receipt)
