"""For each identity, its sampled vectors and its left-out photos' at a byte a number, for a quick look at everybody.

The photos' own rows are scattered over the whole file. A sketch has its identity's id, and is as personal as a vector.
"""

from collections.abc import Iterator, Sequence
from sqlite3 import Connection

import numpy as np

from insightface_cb.gallery.contents import STATE, Header
from insightface_cb.gallery.methods.robust import Verdict
from insightface_cb.metrics.labels import rows_by_label

_AT_ONCE = 256  # identities


def _rounded(vectors: np.ndarray) -> np.ndarray:
    largest = abs(vectors).max(axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    return np.rint(vectors / largest * 127).astype(np.int8)


def _joined(contents: Sequence[bytes], dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The items of all the contents, and for each the position of its content."""
    counts = [len(content) // dtype.itemsize for content in contents]
    return np.frombuffer(b"".join(contents), dtype), np.repeat(np.arange(len(contents)), counts)


class Sketches:
    def __init__(self, connection: Connection, header: Header) -> None:
        self._connection = connection
        self._header = header
        connection.execute("CREATE TABLE IF NOT EXISTS sketches (id INTEGER PRIMARY KEY, vectors BLOB)")

    def _of(self, vectors: Sequence[bytes], states: Sequence[bytes], features: np.ndarray) -> list[bytes]:
        """The sketches of some identities, from those two columns of their rows."""
        sampled, owners = _joined(vectors, np.dtype(("<f4", (features.shape[1],))))
        photos, hosts = _joined(states, STATE)
        left_out = ~photos["kept"]
        if self._header.sampling.robust:
            left_out &= photos["cluster"] != Verdict.COPY
        rounded = _rounded(np.concatenate([sampled, features[photos["photo"][left_out]]], dtype=np.float32))
        return [rounded[rows].tobytes() for rows in rows_by_label(np.concatenate([owners, hosts[left_out]]))]

    def update(self, features: np.ndarray) -> None:
        """Sketch the identities that were written since the last time. `features` goes by the photos' numbers."""
        (last,) = self._connection.execute("SELECT coalesce(max(id), 0) FROM sketches").fetchone()
        query = "SELECT id, vectors, states FROM identities WHERE id > ? AND key IS NOT NULL ORDER BY id"
        found = self._connection.execute(query, [last])
        while rows := found.fetchmany(_AT_ONCE):
            numbers, vectors, states = zip(*rows, strict=True)
            sketches = zip(numbers, self._of(vectors, states, features), strict=True)
            self._connection.executemany("INSERT INTO sketches VALUES (?, ?)", sketches)

    def erase(self, number: int) -> None:
        self._connection.execute("UPDATE sketches SET vectors = NULL WHERE id = ?", [number])

    def scan(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Unit vectors a block at a time, with the identity's id for each."""
        vector = np.dtype((np.int8, (self._header.width,)))
        found = self._connection.execute("SELECT id, vectors FROM sketches WHERE vectors IS NOT NULL")
        while rows := found.fetchmany(_AT_ONCE):
            numbers, contents = zip(*rows, strict=True)
            rounded, owners = _joined(contents, vector)
            vectors = rounded.astype(np.float32)
            # In place: with a second array the allocator returns both to the system, and the scan takes twice as long.
            vectors *= np.einsum("ij,ij->i", vectors, vectors).clip(min=1)[:, None] ** -0.5
            yield np.array(numbers)[owners], vectors
