"""Takes the shards' replies in journal order, writes them to the outputs, and then publishes the horizon.

The bytes of an output are a function of the journal and the number of shards: shards take turns, and each
cuts its replies by their number of rows alone. That is what lets an output skip what it wrote before a crash.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import orjson

from actors import lags
from actors.actor import MAILBOX_SIZE, Reply
from actors.changes import Op, Report, Size
from actors.shard import Shard
from checkpoints.disk import Data
from checkpoints.manifest import Manifest
from processor.sinks import jsonl
from processor.sinks.output import Channel, Output
from processor.sinks.rejected import rejected_rows
from processor.tally import Tally
from routing.entry import Entry
from routing.horizons import Watermark, merge
from routing.kernel import Bytes, Ints
from routing.records import Verdict
from routing.times import rfc3339

DELIVERY_ROWS = 1 << 14


@dataclass
class Delivery:
    """Some of a step's rows, encoded. The step's last delivery has its report."""

    parts: list[tuple[Channel, Data]] = field(default_factory=list)
    rows: Counter[tuple[str, Op]] = field(default_factory=Counter)
    report: Report | None = None


def deliver(shard: Shard, entry: Entry, rows: Ints, channels: Sequence[Channel]) -> Generator[Delivery, None, Delivery]:
    """A shard's step, encoded on the shard's own thread."""
    changes, delivery = shard.step(entry, rows), Delivery()
    while True:
        try:
            change = next(changes)
        except StopIteration as end:
            delivery.report = end.value
            return delivery
        if not (count := change.runs.total):
            continue
        delivery.rows[change.stream, change.op] += count
        for channel in channels:
            if channel.stream == change.stream and channel.updates == (change.op is not Op.FINAL):
                delivery.parts.append((channel, jsonl.encode(change, channel, entry.number)))
        if delivery.rows.total() >= DELIVERY_ROWS:
            yield delivery
            delivery = Delivery()


class Step(NamedTuple):
    entry: Entry
    #: For each shard, its rows of the batch and its replies.
    rows: list[Ints]
    replies: list[asyncio.Queue[Reply[Delivery]]]
    verdicts: asyncio.Future[Bytes]


class Published(NamedTuple):
    """The publisher's part of a checkpoint."""

    watermarks: list[dict[str, Watermark]]
    outputs: dict[str, int]
    counts: dict[str, list[int]]
    entities: list[int]


class Publisher:
    def __init__(self, manifest: Manifest, outputs: list[Output], thread: Executor) -> None:
        self.outputs, self._thread = outputs, thread
        self.tally = Tally(manifest.counts)
        #: For each shard. Only what the journal has made durable and the outputs have been given is here.
        self.watermarks = manifest.watermarks
        self.sizes: list[Size] = []
        self._queue: asyncio.Queue[Step | asyncio.Future[Published]] = asyncio.Queue(MAILBOX_SIZE - 1)

    def horizons(self) -> dict[str, Watermark]:
        return _merged(self.watermarks)

    async def follow(self, step: Step) -> None:
        await self._queue.put(step)

    async def barrier(self) -> asyncio.Future[Published]:
        """Resolves once every step before it is published."""
        reached: asyncio.Future[Published] = asyncio.get_running_loop().create_future()
        await self._queue.put(reached)
        return reached

    async def run(self) -> None:
        while True:
            item = await self._queue.get()
            if isinstance(item, Step):
                await self._publish(item)
            elif not item.cancelled():
                positions = {output.name: output.position for output in self.outputs}
                entities = [size.entities for size in self.sizes]
                item.set_result(Published(self.watermarks, positions, self.tally.stored(), entities))

    async def _publish(self, step: Step) -> None:
        reports: dict[int, Report] = {}
        parts: list[tuple[Channel, Data]] = []
        while len(reports) < len(step.replies):
            await self._write(parts)
            parts = []
            for shard, replies in enumerate(step.replies):
                if shard not in reports:
                    delivery = (await replies.get()).value
                    parts += delivery.parts
                    for (stream, op), count in delivery.rows.items():
                        self.tally.add_rows(stream, op, count)
                    if delivery.report:
                        reports[shard] = delivery.report
        in_order = [reports[shard] for shard in sorted(reports)]
        self.sizes = [report.size for report in in_order]
        verdicts = self._count(step, in_order)
        if len(verdicts) and verdicts.max() >= Verdict.MALFORMED:
            parts += await asyncio.get_running_loop().run_in_executor(
                self._thread, self._rejected, step.entry, verdicts
            )
        watermarks = [report.watermarks or marks for report, marks in zip(in_order, self.watermarks, strict=True)]
        await self._write(parts + self._marks(watermarks) if step.entry.sweep else parts)
        self.watermarks = watermarks
        if not step.verdicts.cancelled():
            step.verdicts.set_result(verdicts)

    def _count(self, step: Step, reports: list[Report]) -> Bytes:
        verdicts = step.entry.batch.verdicts.copy()
        counts = np.bincount(verdicts[verdicts != Verdict.PENDING], minlength=len(Verdict))
        for rows, report in zip(step.rows, reports, strict=True):
            verdicts[rows] = report.findings.verdicts[rows]
            counts += report.findings.counts
        self.tally.add("verdicts", counts.tolist())
        histograms = np.sum([report.findings.histograms for report in reports], axis=0)
        for name, histogram in zip(lags.NAMES, histograms.tolist(), strict=True):
            self.tally.add(name, histogram)
        return verdicts

    def _channels(self, stream: str) -> set[Channel]:
        return {output.channel for output in self.outputs if output.channel.stream == stream}

    def _rejected(self, entry: Entry, verdicts: Bytes) -> list[tuple[Channel, Data]]:
        lines = {channel: bytearray() for channel in self._channels("rejected")}
        heads = {channel: jsonl.row_head(channel, Op.UPSERT, entry.number) for channel in lines}
        for row in rejected_rows(entry, verdicts):
            for channel, head in heads.items():
                lines[channel] += orjson.dumps(head | row, str, orjson.OPT_APPEND_NEWLINE)
        return [(channel, memoryview(data)) for channel, data in lines.items()]

    def _marks(self, watermarks: list[dict[str, Watermark]]) -> list[tuple[Channel, Data]]:
        before = self.horizons()
        return [
            (channel, orjson.dumps(jsonl.row_head(channel, Op.HORIZON, 0) | {"time": time}) + b"\n")
            for stream, horizon in _merged(watermarks).items()
            if horizon.time > before[stream].time and (time := rfc3339(horizon.time))
            for channel in self._channels(stream)
            if channel.updates
        ]

    async def _write(self, parts: list[tuple[Channel, Data]]) -> None:
        by_channel = defaultdict(list)
        for channel, part in parts:
            by_channel[channel].append(part)

        def write() -> None:
            for output in self.outputs:
                if output.channel in by_channel:
                    output.write(by_channel[output.channel])

        if parts:
            await asyncio.get_running_loop().run_in_executor(self._thread, write)


def _merged(watermarks: list[dict[str, Watermark]]) -> dict[str, Watermark]:
    return {stream: merge(marks[stream] for marks in watermarks) for stream in watermarks[0]}
