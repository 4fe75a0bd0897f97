"""The actor that owns a shard: a task with a bounded mailbox, whose work runs off the loop."""

import asyncio
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor
from typing import Any, Generic, NamedTuple, TypeVar

from actors.shard import Shard

_T = TypeVar("_T")
MAILBOX_SIZE, _REPLIES = 3, 2


class Reply(NamedTuple, Generic[_T]):
    value: _T
    last: bool


#: Work that replies with all that it yields, and then with what it returns.
Work = Callable[[Shard], Generator[_T, None, _T]]


def _advance(replies: Generator[_T, None, _T]) -> Reply[_T]:
    try:
        return Reply(next(replies), False)
    except StopIteration as end:
        return Reply(end.value, True)


class _Message(NamedTuple):
    work: Work[Any]
    replies: asyncio.Queue[Reply[Any]]
    light: bool


class Actor:
    """Messages are handled whole, in the order sent. Any error ends `run`: a shard is never half right.

    The actors share the `workers`. *Light* work is nearly all Python, and would only fight for the GIL there, so
    they take turns with it on one `light` thread.
    """

    def __init__(self, build: Callable[[], Shard], workers: Executor, light: Executor) -> None:
        self._build, self._workers, self._light = build, workers, light
        self._mailbox: asyncio.Queue[_Message] = asyncio.Queue(MAILBOX_SIZE)

    @property
    def waiting(self) -> int:
        return self._mailbox.qsize()

    async def run(self) -> None:
        """Runs until cancelled. The work in hand goes on until its executor is shut down."""
        loop = asyncio.get_running_loop()
        shard = await loop.run_in_executor(self._workers, self._build)
        while True:
            work, replies, light = await self._mailbox.get()
            started, last = work(shard), False
            while not last:
                reply = await loop.run_in_executor(self._light if light else self._workers, _advance, started)
                await replies.put(reply)
                last = reply.last

    async def tell(self, work: Work[_T], *, light: bool = False) -> asyncio.Queue[Reply[_T]]:
        """Waits for room in the mailbox. The actor in turn waits for its replies to be taken."""
        replies: asyncio.Queue[Reply[_T]] = asyncio.Queue(_REPLIES)
        await self._mailbox.put(_Message(work, replies, light))
        return replies

    async def send(self, function: Callable[[Shard], _T]) -> asyncio.Queue[Reply[_T]]:
        """`tell`, for work with one reply."""

        def work(shard: Shard) -> Generator[_T, None, _T]:
            yield from ()
            return function(shard)

        return await self.tell(work)

    async def ask(self, function: Callable[[Shard], _T]) -> _T:
        return (await (await self.send(function)).get()).value

    async def interleave(self, start: Callable[[Shard], Iterator[None]]) -> int:
        """Runs a long job one slice a message, so that steps go on between. Returns the number of slices."""
        slices, count = await self.ask(start), 0
        while await self.ask(lambda _: next(slices, True)) is None:
            count += 1
        return count
