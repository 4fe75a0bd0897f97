"""A week in Cairo, seen as the phone's uploads arrive: answers at once, revised for weeks, and then final."""

import asyncio
import math
from datetime import UTC, datetime, timedelta
from tempfile import TemporaryDirectory

import tarry

HOME, OFFICE, AIRPORT = (51.22, 4.40), (51.16, 4.46), (50.90, 4.48)
CAIRO, HOTEL, PYRAMIDS, RIO = (30.12, 31.41), (30.04, 31.23), (29.98, 31.13), (-22.97, -43.18)
PLACES = [{"name": "Giza", "lat": PYRAMIDS[0], "lon": PYRAMIDS[1], "purpose": "leisure", "radius_m": 1000}]
MONDAY = datetime(2019, 4, 8, tzinfo=UTC)


def at(day, hour):
    """Days count from the Monday of the flight."""
    return MONDAY + timedelta(days=day, hours=hour)


class Phone:
    def __init__(self):
        self.time, self.place, self.fixes, self.samples = at(-7, 0), HOME, [], []
        self._fix()

    def stay(self, day, hour):
        while self.time < at(day, hour):
            self.time = min(self.time + timedelta(minutes=30), at(day, hour))
            self._fix()

    def go(self, place, minutes, *, sensed=False):
        start, began = self.place, self.time
        for step in range(1, minutes + 1):
            self.time = began + timedelta(minutes=step)
            self.place = tuple(a + (b - a) * step / minutes for a, b in zip(start, place, strict=True))
            self._fix()
        for tenth in range(600 * minutes if sensed else 0):  # It brakes hard every ten minutes.
            push = -6.0 * (3000 <= tenth % 6000 < 3020) + 0.2 * math.sin(tenth)
            self.samples.append({"time": began + timedelta(seconds=tenth / 10), "ax": push, "ay": 0.0, "az": 9.81})

    def commute(self, days):
        for day in (day for day in days if at(day, 0).weekday() < 5):
            self.stay(day, 8)
            self.go(OFFICE, 15)
            self.stay(day, 17)
            self.go(HOME, 15)

    def upload(self, *, wifi=True):
        """Sensor data waits for wifi, and holds the phone's horizon meanwhile."""
        events, self.fixes = self.fixes + self.samples * wifi, []
        self.samples = [] if wifi else self.samples
        return {"entity": "jon", "events": events, "horizon": self.samples[0]["time"] if self.samples else self.time}

    def _fix(self):
        self.fixes.append({"time": self.time, "lat": self.place[0], "lon": self.place[1]})


def story(phone):
    """Yields a title after each part, and whether the phone then has wifi."""
    phone.commute(range(-7, 0))
    phone.stay(0, 15)
    yield "Monday at home", True
    phone.go(AIRPORT, 30, sensed=True)
    phone.stay(0, 17)
    yield "Monday at the airport", False
    phone.go(CAIRO, 270)
    phone.go(HOTEL, 25, sensed=True)
    phone.stay(1, 8)
    yield "Tuesday at breakfast", True
    for day in (1, 2, 3):
        phone.stay(day, 9)
        phone.go(PYRAMIDS, 20)
        phone.stay(day, 17)
        phone.go(HOTEL, 20)
    phone.stay(4, 8)
    for place, minutes in ((CAIRO, 25), (AIRPORT, 270), (HOME, 30)):
        phone.go(place, minutes)
    phone.stay(4, 20)
    yield "Friday, home again", True
    phone.commute(range(5, 21))
    phone.stay(21, 9)
    phone.go(RIO, 720)
    phone.stay(22, 18)
    yield "Three weeks later, in Rio", True
    phone.go(HOME, 720)
    phone.commute(range(24, 40))
    yield "Five weeks on", True


async def main():
    with TemporaryDirectory() as state:
        async with tarry.embed(state=state) as engine:
            await engine.send(PLACES, input="places")
            for title, wifi in story(phone := Phone()):
                await engine.send(phone.upload(wifi=wifi), backfill=True)
                trips = [row for row in await engine.current("trips") if row["time"] >= "2019-04-08T15"]
                scores, horizons = await engine.current("scores"), await engine.horizons("jon")
                journeys = [row for row in await engine.current("moments") if row["kind"] == "journey"]
                print(title)
                print("  the drive:", trips[0]["mode"] if trips else "none", end="")
                print(" - its score:", scores[0]["score"] if scores else "none")
                print("  final before: trips", horizons["trips"][:16], "- moments", horizons["moments"][:16])
                for row in journeys[:1]:
                    print(
                        "  Cairo:", row["purpose"], "by", row["purpose_from"], "-", "final" if row["final"] else "open"
                    )


if __name__ == "__main__":
    asyncio.run(main())
