"""Looks through every byte of a folder."""

from contextlib import suppress

import numpy as np


def traces(folder, name, lat):
    """The files that have an ID, or a latitude as text or as a float."""
    needles = name.encode(), str(lat).encode(), np.float64(lat).tobytes()
    found = []
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            found += [path.name for content in [path.read_bytes()] if any(needle in content for needle in needles)]
    return found
