"""Waiting that a stop can cut short."""

import asyncio
from contextlib import suppress

_LONGEST = 1e9  # Seconds. The loop's timers overflow not far beyond it.


async def set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(min(seconds, _LONGEST)):
            await event.wait()
    return event.is_set()
