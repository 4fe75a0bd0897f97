"""Checkpoints in a shared folder or S3. Nothing there is ever changed, so two owners of a lane cannot collide.

settings.json                       what the state depends on
LANE/OWNER-COUNT.json               a manifest, and the objects that hold its segments
LANE/OWNER-NUMBER.seg
LANE.json                           a copy of the last bookmark, in case Kafka has forgotten it
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import obstore
import orjson
from obstore.exceptions import BaseError
from obstore.store import LocalStore, from_url

from checkpoints import disk
from checkpoints.folder import StateFolder
from processor.links import OutageError
from routing.errors import SettingsError, StateError


class Storage:
    """Every method blocks."""

    def __init__(self, place: str, group: str) -> None:
        self.name = f"{place.rstrip('/')}/{group}"
        self._folder = None if "://" in place else Path(self.name)
        try:
            self._store = LocalStore(self._folder, mkdir=True) if self._folder else from_url(self.name)
        except (BaseError, ValueError) as error:
            raise SettingsError(f"cluster.storage: {place} cannot be used: {_first_line(error)}") from None

    def put(self, name: str, content: bytes | Path) -> None:
        with self._failures():
            obstore.put(self._store, name, content)
            if self._folder:  # Which obstore leaves to the system.
                disk.sync(self._folder / name)
                disk.sync((self._folder / name).parent)

    def get(self, name: str) -> bytes | None:
        with self._failures(), suppress(FileNotFoundError):
            return bytes(obstore.get(self._store, name).bytes())
        return None

    def names(self, prefix: str) -> set[str]:
        with self._failures():
            return {own["path"] for chunk in obstore.list(self._store, prefix) for own in chunk}

    def delete(self, names: set[str]) -> None:
        for name in names:
            with self._failures(), suppress(FileNotFoundError):
                obstore.delete(self._store, name)

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise OutageError(f"the storage at {self.name}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]


class Mirror:
    """Copies one lane's checkpoints between its owner's state folder and the storage. Every method blocks."""

    def __init__(self, storage: Storage, lane: int, folder: StateFolder) -> None:
        self._storage, self._lane, self._folder = storage, lane, folder
        self._prefix, self._uploads = f"{lane}/{secrets.token_hex(8)}", 0
        self._objects: dict[int, str] = {}
        self._stale: set[str] = set()

    def spare_bookmark(self) -> dict[str, Any]:
        return dict(orjson.loads(self._storage.get(f"{self._lane}.json") or b"{}"))

    def restore(self, name: str | None) -> None:
        """Makes the folder hold a checkpoint, or nothing. Segments that it already has are kept."""
        stored = orjson.loads(self._fetch(name)) if name else {"manifest": None, "objects": {}}
        self._objects = {int(number): own for number, own in stored["objects"].items()}
        for segment in self._folder.adopt(stored["manifest"] and stored["manifest"].encode()):
            self._folder.store.path(segment.number).write_bytes(self._fetch(self._objects[segment.number]))

    def upload(self) -> str:
        """Copies the folder's last checkpoint, and returns its name."""
        manifest, content = self._folder.export()
        # Listed before the commit, which proves that no later owner had begun by then.
        self._stale = self._storage.names(str(self._lane))
        numbers = [segment.number for segment in manifest.segments()]
        for number in (number for number in numbers if number not in self._objects):
            self._storage.put(f"{self._prefix}-{number}.seg", self._folder.store.path(number))
        self._objects = {number: self._objects.get(number, f"{self._prefix}-{number}.seg") for number in numbers}
        self._stale -= set(self._objects.values())
        self._uploads += 1
        stored = {"manifest": content.decode(), "objects": self._objects}
        self._storage.put(
            name := f"{self._prefix}-{self._uploads}.json", orjson.dumps(stored, option=orjson.OPT_NON_STR_KEYS)
        )
        return name

    def committed(self, bookmark: dict[str, Any]) -> None:
        """Follows the commit of a bookmark that names the last upload."""
        self._storage.put(f"{self._lane}.json", orjson.dumps(bookmark))
        self._storage.delete(self._stale)

    def _fetch(self, name: str) -> bytes:
        if (content := self._storage.get(name)) is None:
            raise MissingError(f"The checkpoint file {self._storage.name}/{name} is missing.")
        return content


class MissingError(StateError):
    """It is lost, unless a later owner of the lane has moved on from it."""
