"""A gallery that has no folder."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from insightface_cb.gallery.contents import Contents, Refusal
from insightface_cb.gallery.store.database import Database, connect, copy_into, transaction

_PLACE = "The gallery's temporary file"


class Memory:
    """It stays arrays until its first change. Then it is a temporary database, which spills to a file with no name."""

    def __init__(self, view: Contents | Database) -> None:
        self._lock = threading.RLock()
        self._contents = view if isinstance(view, Contents) else None
        if isinstance(view, Database):
            self._store(view)

    def _store(self, view: Contents | Database) -> None:
        connection = connect("", _PLACE)
        copy_into(connection, view, _PLACE)
        self._connection = connection
        self._contents = None

    @contextmanager
    def reading(self) -> Iterator[Contents | Database]:
        with self._lock:
            if self._contents:
                yield self._contents
            else:
                with transaction(self._connection, _PLACE):
                    yield Database(self._connection)

    @contextmanager
    def writing(self, failed: Sequence[Refusal] | None = None) -> Iterator[Database]:
        with self._lock:
            if self._contents:
                self._store(self._contents)
            with transaction(self._connection, _PLACE):
                yield Database(self._connection)

    def remember(self, revision: str, fpir: float, threshold: float) -> None:
        with self.reading() as view:
            view.remember(revision, fpir, threshold)
