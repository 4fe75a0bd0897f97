"""Tracks of a known length, with a receiver's noise."""

import numpy as np
from geographiclib.geodesic import Geodesic

from tests.support.rows import fix


class Track:
    """Seconds count from `START`."""

    def __init__(self, noise=0.0, seed=0, lat=51.2, lon=4.4, **more):
        self.time, self.place, self.heading, self.length = 0, (lat, lon), 30.0, 0.0
        self._noise, self._chance, self._more, self.fixes = noise, np.random.default_rng(seed), more, []
        self.report()

    def report(self, off=0.0, **more):
        east, north = self._chance.normal(0, self._noise, 2)
        seen = Geodesic.WGS84.Direct(
            *self.place, np.degrees(np.arctan2(east, north + off)), np.hypot(east, north + off)
        )
        self.fixes.append(fix(self.time, round(seen["lat2"], 7), round(seen["lon2"], 7), **self._more | more))
        return self

    def skip(self, seconds, metres=0.0, turn=0.0):
        moved = Geodesic.WGS84.Direct(*self.place, self.heading + turn, metres)
        self.time, self.place, self.heading = self.time + seconds, (moved["lat2"], moved["lon2"]), moved["azi2"]
        self.length += metres
        return self

    def go(self, seconds, speed=0.0, period=10, winding=0.0):
        for _ in range(round(seconds / period)):
            self.skip(period, speed * period, self._chance.normal(0, winding)).report()
        return self
