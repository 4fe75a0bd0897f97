"""The engine inside an asyncio program. A late fix revises the distance that was given at first."""

import asyncio

import tarry


async def main() -> None:
    async with tarry.embed(state="tarry-state", streams=["latest"]) as engine:
        for time, lat in (("08:00", 51.20), ("08:02", 51.21), ("08:01", 51.22)):
            await engine.send({"entity": "van-1", "time": f"2024-05-01T{time}Z", "lat": lat, "lon": 4.4})
        async for row in engine.rows("latest", follow=False):
            print(row["entity"], round(row["total_m"]))


asyncio.run(main())
