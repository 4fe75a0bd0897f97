"""GPX, as JSON Lines: a line for each point of its tracks."""

from collections.abc import Iterator
from typing import IO
from xml.etree import ElementTree

import orjson

from routing.errors import InputError

_VALUES = {"time": "time", "speed": "speed", "ele": "elevation"}


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def gpx_lines(name: str, file: IO[bytes]) -> Iterator[bytes]:
    found = False
    try:
        for _, element in ElementTree.iterparse(file):
            if _tag(element) == "trkpt":
                inside = {
                    _VALUES[_tag(own)]: (own.text or "").strip() for own in element.iter() if _tag(own) in _VALUES
                }
                yield (
                    orjson.dumps({"time": None, "lat": element.get("lat"), "lon": element.get("lon")} | inside) + b"\n"
                )
                found = True
            if _tag(element) in ("trkpt", "trkseg", "wpt", "rte"):
                element.clear()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{name} is not valid GPX: {error}.") from None
    if not found:
        raise InputError(f"{name} has no track points. Waypoints and routes are not fixes.")
