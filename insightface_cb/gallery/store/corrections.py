"""What the owner removed, dropped, moved and renamed, so that it lasts when the same photos come again.

A correction holds only salted hashes: of the name under which a photo may come, of the photo, and of where it goes.
"""

import numpy as np

from insightface_cb.gallery.store.database import Database, Photo
from insightface_cb.metrics.vectors import unit

DROPPED, REMOVED = 0, 1  # targets that are no identity's key
ALL = 0  # in place of a photo's key: whatever else comes under that name
_GRID = 64  # steps in a length of 1


class Corrections:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._execute = database.execute

    def keys_of(self, photo: Photo) -> list[int]:
        """A photo is known again by its path and size, or by its vector.

        Rounding may put a vector in the next cell of one grid, but hardly of two that are half a step apart.
        """
        scaled = unit(photo.vector[None])[0] * _GRID
        keys = [self._database.key(np.floor(scaled + shift).astype(np.int8).tobytes()) for shift in (0.25, 0.75)]
        if photo.path:
            keys.append(self._database.key(f"{photo.stamp[0]} {photo.path}"))
        return keys

    def under(self, name: str) -> dict[int, int]:
        """The target of each photo's key that may come under this name."""
        query = "SELECT photo, target FROM corrections WHERE identity = ?"
        return dict(self._execute(query, [self._database.key(name)]))

    def _send(self, name: str, keys: list[int], target: int) -> None:
        identity = self._database.key(name)
        for key in keys:
            self._execute("UPDATE corrections SET target = ? WHERE target = ? AND photo = ?", [target, identity, key])
            self._execute("INSERT OR REPLACE INTO corrections VALUES (?, ?, ?)", [identity, key, target])
            self._execute("DELETE FROM corrections WHERE identity = ? AND photo = ?", [target, key])

    def send(self, name: str, photo: Photo, to: str | None) -> None:
        """The photo was moved `to` someone else, or dropped."""
        self._send(name, self.keys_of(photo), DROPPED if to is None else self._database.key(to))

    def remove(self, name: str, photos: list[Photo]) -> None:
        """Their photos are noted too, as someone else may take the name."""
        self._execute("UPDATE corrections SET target = ? WHERE target = ?", [REMOVED, self._database.key(name)])
        self._send(name, [ALL, *(key for photo in photos for key in self.keys_of(photo))], REMOVED)

    def merge(self, name: str, to: str) -> None:
        """Call it before the photos are moved. What was taken from them stays out under the new name too."""
        identity, target = self._database.key(name), self._database.key(to)
        self._execute(
            "INSERT OR IGNORE INTO corrections SELECT ?1, photo, target FROM corrections "
            "WHERE identity = ?2 AND photo != 0 AND target != ?1",
            [target, identity],
        )
        self._execute("UPDATE corrections SET target = ? WHERE target = ?", [target, identity])
        self._send(name, [ALL], target)

    def forget(self, name: str, keys: list[int]) -> None:
        for key in keys:
            self._execute("DELETE FROM corrections WHERE identity = ? AND photo = ?", [self._database.key(name), key])
