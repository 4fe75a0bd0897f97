"""Small ways of waiting."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

_T = TypeVar("_T")
_LONGEST = 1e9  # Seconds. The loop's timers overflow not far beyond it.


async def set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(min(seconds, _LONGEST)):
            return await event.wait()
    return event.is_set()


def ready(value: _T) -> asyncio.Future[_T]:
    future = asyncio.get_running_loop().create_future()
    future.set_result(value)
    return future


async def finish_within(seconds: float | None, tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancels those that take longer."""
    if tasks:
        for task in (await asyncio.wait(tasks, timeout=seconds))[1]:
            task.cancel()
        await asyncio.wait(tasks)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """One that raises its first failure, and not a group of them."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from failures.exceptions[0].__cause__
