"""A feed: rolled files in the state folder, which Tarry itself reads back.

It stands between the engine and a receiver that may be slow or gone, so that neither waits for the other.
Recovery writes the same bytes again, so a position in a feed always means the same row.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from checkpoints import disk
from checkpoints.disk import Data
from processor.sinks.files import RolledFiles
from processor.sinks.output import Channel
from routing.errors import StateError


class Feed(RolledFiles):
    """Made on the loop. `changed` is set after each write, and several feeds may share it."""

    part_bytes = 32 << 20

    def __init__(self, folder: Path, channel: Channel, changed: asyncio.Event) -> None:
        super().__init__(folder, channel.stream, channel.updates)
        self.channel, self._changed, self._loop = channel, changed, asyncio.get_running_loop()
        self._bookmark = self.folder / ".delivered"
        #: As `delivered`, for whoever must not block.
        self.released = int(self._bookmark.read_text()) if self._bookmark.exists() else None

    @property
    def waiting_bytes(self) -> int:
        return max(self.position - (self.released or 0), 0)

    def write(self, parts: Sequence[Data]) -> None:
        super().write(parts)
        self._loop.call_soon_threadsafe(self._changed.set)

    def read(self, position: int, size: int) -> bytes:
        """Whole lines from a position, about so many bytes of them. Empty at the end. Blocks."""
        if position >= (end := self.position):
            return b""
        parts = self.parts()
        if (start := max((start for start in parts if start <= position), default=None)) is not None:
            with parts[start].open("rb") as file:
                file.seek(position - start)
                data = file.read(min(size, end - position))
                if data:
                    return data if data.endswith(b"\n") else data + file.readline()
        raise StateError(f"The rows at byte {position} of {self.folder} are gone, and were never delivered.")

    def delivered(self) -> int:
        """Where its reader had got to. After a crash it may have got further. Blocks."""
        return min(self.parts(), default=self.position) if self.released is None else self.released

    def release(self, position: int) -> None:
        """Notes that all before a position is delivered, and deletes the parts that hold nothing else. Blocks."""
        if position != self.released:
            disk.replace(self._bookmark, b"%d" % position)
            self.released = position
        for path in [path for start, path in self.parts().items() if start <= position][:-1]:
            path.unlink()


class Relay(ABC):
    """A sink that passes feeds on to another system."""

    name: str
    feeds: list[Feed]

    @abstractmethod
    async def run(self, finish: asyncio.Event, sound: Callable[[], None]) -> None:
        """An attempt, as `Links` takes them. Once `finish` is set, it returns when all is delivered."""

    @abstractmethod
    def wake(self) -> None:
        """Follows the setting of `finish`."""
