"""The work around a checkpoint that is done in slices, or off the shards' threads, so that input goes on."""

import asyncio
from concurrent.futures import Executor

from actors.actor import Actor
from actors.shard import Shard
from checkpoints.compaction import compact
from checkpoints.shelf import Shelf
from routing.kernel import Ints

_PASSES = 4


async def write_ahead(actors: list[Actor]) -> None:
    """Has the shards write what has changed, and then what changed meanwhile, until little is left."""

    async def passes(actor: Actor) -> None:
        for _ in range(_PASSES):
            if await actor.interleave(lambda shard: shard.tables.flush()) <= 1:
                return

    await asyncio.gather(*map(passes, actors))


async def tidy(actors: list[Actor], turn: int, threads: Executor) -> None:
    """Frees the memory of written rows, and compacts the segments. The next checkpoint deletes the old ones."""
    for actor in actors:
        await actor.interleave(lambda shard: shard.tables.evict())
        for name in await actor.ask(lambda shard: list(shard.tables.by_name())):
            await _compact(actor, name, turn, threads)


async def _compact(actor: Actor, name: str, turn: int, threads: Executor) -> None:
    def survey(shard: Shard) -> tuple[Shelf, Ints, Ints, Ints]:
        table = shard.tables.by_name()[name]
        return table.shelf, *table.extent()

    shelf, keys, low, high = await actor.ask(survey)
    segments = await asyncio.get_running_loop().run_in_executor(threads, compact, shelf, keys, low, high, turn)

    def swap(shard: Shard) -> None:
        table = shard.tables.by_name()[name]
        table.shelf = table.shelf.swapping(shelf.segments, segments)

    if segments != shelf.segments:
        await actor.ask(swap)
