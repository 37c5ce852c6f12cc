"""The gallery's tables, and a transaction on them.

Nothing of a removed person may stay in the file. `secure_delete` zeroes what is deleted, but when SQLite moves rows
between pages it can leave copies behind. So no row with a name, a path or a vector is ever moved: those tables are
only appended to, and a row leaves by being blanked. Indexes and corrections hold salted hashes alone.
"""

import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any, cast

import numpy as np

from insightface_cb.data.names import natural_order
from insightface_cb.errors import UserError
from insightface_cb.gallery.contents import (
    NAME_TYPES,
    STATE,
    STRANGER,
    Contents,
    Header,
    Register,
    blocks_of,
    salted,
    stacked,
)
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.scale import Scale
from insightface_cb.gallery.snapshot import Snapshot
from insightface_cb.gallery.store.sketches import Sketches
from insightface_cb.metrics.usability import Usability

VERSION = 3
_WAIT = 3600  # seconds, for another connection
_PRAGMAS = (
    "page_size = 32768",
    "secure_delete = ON",
    "cache_size = -262144",  # in KiB; readers wait for a change only once it outgrows this, or commits
)
_TABLES = (
    "CREATE TABLE properties (name TEXT PRIMARY KEY, value)",
    """CREATE TABLE identities (
        id INTEGER PRIMARY KEY,
        key INTEGER,  -- a salted hash of the name; NULL in a blanked row
        name TEXT,
        contested INTEGER,
        length REAL,  -- the mean of its kept photos' vectors, if that tells how well the model reads them
        vectors BLOB,  -- little-endian float32
        states BLOB  -- for each photo: int64 id, int32 cluster or verdict, a byte each for kept and confirmed
    )""",
    """CREATE TABLE photos (
        id INTEGER PRIMARY KEY,
        key INTEGER,  -- a salted hash of the path; NULL where there is none
        identity INTEGER,  -- its key; NULL in a blanked row
        source INTEGER,  -- a salted hash of what it was enrolled from
        size INTEGER,
        time INTEGER,
        path TEXT,
        vector BLOB
    )""",
    """CREATE TABLE corrections (
        identity INTEGER,  -- the key of a name under which photos may come again
        photo INTEGER,  -- a salted hash of one of them, or 0 for all
        target INTEGER,  -- the key of the identity that it goes to, or 0 if dropped, or 1 if that one was removed
        PRIMARY KEY (identity, photo)
    ) WITHOUT ROWID""",
)
_INDEXES = (
    "CREATE UNIQUE INDEX identities_by_key ON identities (key) WHERE key IS NOT NULL",
    "CREATE INDEX photos_by_key ON photos (key) WHERE key IS NOT NULL",
    "CREATE INDEX corrections_by_target ON corrections (target, photo)",
)
_IN_ORDER = "FROM json_each(?) AS wanted CROSS JOIN photos ON photos.id = wanted.value"  # the join keeps the order
_BLANKS_TO_SPARE = 64
_ROWS_AT_ONCE = 4000  # in a statement, during which other threads can run; SQLite takes 32,766 values


@dataclass(frozen=True, eq=False)
class Photo:
    path: str
    vector: np.ndarray
    stamp: tuple[int, int] = (0, 0)  # its file's size and time
    source: int | None = None
    number: int | None = None  # None until it is stored
    kept: bool = True
    confirmed: bool = False


@contextmanager
def _reporting(place: object) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise UserError(
            f"{place}: {error}. The gallery is as it was. Check the free space, and the right to write there."
        ) from None
    except (sqlite3.DataError, OverflowError):
        raise UserError(f"{place}: the vectors of one identity may take 1 GB at most. Keep a sample of them.") from None
    except sqlite3.DatabaseError as error:
        raise UserError(f"{place}: {error}. Restore the gallery from a copy, or build it again.") from None


def connect(uri: str, place: object, *, wait: bool = True) -> sqlite3.Connection:
    """An empty `uri` is a temporary database. `place` names it in an error.

    It keeps SQLite's rollback journal: a write-ahead log would hold on to old pages, and fails on network drives.
    """
    with _reporting(place):
        connection = sqlite3.connect(uri, _WAIT if wait else 0, isolation_level=None, check_same_thread=False, uri=True)
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise UserError(f"{place} has format version {version}, which this release cannot read. Upgrade.")
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection, place: object) -> Iterator[None]:
    with _reporting(place):
        connection.execute("BEGIN")
        try:
            yield
            connection.commit()
        finally:
            connection.rollback()


def _bytes(vectors: np.ndarray) -> bytes:
    return np.asarray(vectors, "<f4").tobytes()


def _header(text: str) -> Header:
    fields = json.loads(text)
    fields["sampling"] = Sampling(**fields["sampling"])
    fields["scale"] = Scale(**fields["scale"]) if fields["scale"] else None
    fields["thresholds"] = {float(fpir): threshold for fpir, threshold in fields["thresholds"].items()}
    return Header(**fields)


class _StoredFeatures:
    """The photos' vectors by their numbers. The methods index it as they would an array."""

    def __init__(self, connection: sqlite3.Connection, width: int, numbers: np.ndarray | None = None) -> None:
        self.connection = connection
        self._numbers = numbers
        self.shape = (0 if numbers is None else len(numbers), width)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        numbers = rows if self._numbers is None else self._numbers[rows]
        vectors = bytearray()
        for block in blocks_of(numbers):
            for (vector,) in self.connection.execute(f"SELECT vector {_IN_ORDER}", [json.dumps(block.tolist())]):
                vectors += vector
        return np.frombuffer(vectors, "<f4").reshape(len(numbers), self.shape[1])


class Database:
    """Lives as long as its connection's transaction. Changes to `header` are stored by `write_header`."""

    def __init__(self, connection: sqlite3.Connection, header: Header | None = None) -> None:
        self.execute = connection.execute
        self.connection = connection
        self.header = header or _header(self._property("header"))

    def fill(self, contents: Contents) -> None:
        for statement in (*_TABLES, f"PRAGMA user_version = {VERSION}"):
            self.execute(statement)
        self._insert(contents)
        self._sketches.update(contents.photos.features)
        for statement in _INDEXES:
            self.execute(statement)
        if contents.check:
            self.set_usability(contents.check)
        self.write_header()

    def _insert(self, contents: Contents) -> None:
        register, snapshot = contents.photos, contents.sampled
        keys = np.array([self.key(name) for name in register.names], np.int64)
        owners = np.empty(len(register.states), np.int64)
        owners[register.states["photo"]] = keys[register.labels]
        for block in blocks_of(np.arange(len(owners))):
            span = slice(block[0], block[-1] + 1)
            paths = register.paths(block)
            stamps = np.zeros((len(block), 2), int) if contents.stamps is None else contents.stamps[span]
            features = np.ascontiguousarray(register.features[span], "<f4")
            vectors = features.view(f"V{features[0].nbytes}").ravel().tolist()
            columns = block.tolist(), self._path_keys(paths), owners[span].tolist(), repeat(self.header.source)
            rows = list(zip(*columns, *stamps.T.tolist(), paths, vectors, strict=False))
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[start : start + _ROWS_AT_ONCE]
                places = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * len(some))
                self.execute(f"INSERT INTO photos VALUES {places}", list(chain.from_iterable(some)))
        for label, name in enumerate(register.names):
            vectors = snapshot.vectors[snapshot.edges[label] : snapshot.edges[label + 1]]
            length = np.nan if snapshot.lengths is None else snapshot.lengths[label]
            self._append_identity(name, vectors, bool(snapshot.contested[label]), length, register.states_of(label))

    def key(self, content: str | bytes) -> int:
        return salted(self.header.salt, content)

    def _path_keys(self, paths: Sequence[str]) -> list[int | None]:
        """A quick hash. Paths that share one are told apart when they are read."""
        salt = int(self.header.salt[:8], 16)
        return [zlib.crc32(path.encode(errors="surrogateescape"), salt) if path else None for path in paths]

    # Properties

    def _property(self, name: str) -> Any:
        row = self.execute("SELECT value FROM properties WHERE name = ?", [name]).fetchone()
        return row[0] if row else None

    def _set_property(self, name: str, value: str | bytes | int | None) -> None:
        self.execute("INSERT OR REPLACE INTO properties VALUES (?, ?)", [name, value])

    def write_header(self) -> None:
        self._set_property("header", json.dumps(asdict(self.header)))

    def usability(self) -> Usability | None:
        content = self._property("usability")
        return Usability.from_bytes(content) if content else None

    def set_usability(self, usability: Usability) -> None:
        self._set_property("usability", usability.to_bytes())

    def strangers(self) -> np.ndarray | None:
        content = self._property("strangers")
        return np.frombuffer(content, STRANGER) if content else None

    def set_strangers(self, strangers: np.ndarray | None) -> None:
        self._set_property("strangers", None if strangers is None else strangers.tobytes())

    def remember(self, revision: str, fpir: float, threshold: float) -> None:
        """Keep a threshold of `revision`, if the gallery is still at it."""
        if revision == self.header.revision:
            self.header.thresholds[fpir] = threshold
            self.write_header()

    # Everybody

    def _matrix(self, content: bytes) -> np.ndarray:
        return np.frombuffer(content, "<f4").reshape(-1, self.header.width or 1)

    def snapshot(self) -> Snapshot:
        columns = "name, id, contested, length(vectors), length"
        listed = self.execute(f"SELECT {columns} FROM identities WHERE key IS NOT NULL")
        rows = sorted(listed, key=lambda row: natural_order(row[0]))
        names = tuple(NAME_TYPES[self.header.name_type](row[0]) for row in rows)
        counts = np.array([row[3] for row in rows], int) // (4 * (self.header.width or 1))
        query = "SELECT vectors FROM json_each(?) AS wanted CROSS JOIN identities ON identities.id = wanted.value"
        found = self.execute(query, [json.dumps([row[1] for row in rows])])
        vectors = stacked(self._matrix(content) for (content,) in found)
        contested = np.array([row[2] for row in rows], bool)
        lengths = np.array([row[4] for row in rows], float)
        return Snapshot(names, np.repeat(np.arange(len(rows)), counts), vectors, contested, lengths)

    def all_states(self) -> dict[str, np.ndarray]:
        rows = self.execute("SELECT name, states FROM identities WHERE key IS NOT NULL")
        return {name: np.frombuffer(states, STATE) for name, states in rows}

    def register(self, states: dict[str, np.ndarray] | None = None) -> Register:
        """Of everybody, or of these `states`. Its features and paths can be read only during this transaction."""
        states = self.all_states() if states is None else states
        names = sorted((name for name in states if len(states[name])), key=natural_order)
        edges = np.cumsum([0, *(len(states[name]) for name in names)])
        joined = np.frombuffer(b"".join(states[name].tobytes() for name in names), STATE)
        return Register(names, edges, joined, self.features(), self.paths)

    @cached_property
    def _sketches(self) -> Sketches:
        return Sketches(self.connection, self.header)

    def sketched(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """See `Sketches.scan`. It brings them up to date, so it writes."""
        self._sketches.update(self.features())
        return self._sketches.scan()

    def names_at(self, numbers: Iterable[int]) -> list[str]:
        query = "SELECT name FROM identities WHERE id IN (SELECT value FROM json_each(?))"
        return [name for (name,) in self.execute(query, [json.dumps(list(numbers))])]

    def some_names(self, count: int) -> list[str]:
        """Spread over the gallery, as the keys are hashes."""
        found = self.execute("SELECT name FROM identities WHERE key IS NOT NULL ORDER BY key LIMIT ?", [count])
        return [name for (name,) in found]

    # Identities

    def name_of(self, key: int) -> str | None:
        row = self.execute("SELECT name FROM identities WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def states(self, name: str) -> np.ndarray:
        """Empty for someone who is not enrolled."""
        row = self.execute("SELECT states FROM identities WHERE key = ?", [self.key(name)]).fetchone()
        return np.frombuffer(row[0] if row else b"", STATE)

    def is_contested(self, name: str) -> bool:
        row = self.execute("SELECT contested FROM identities WHERE key = ?", [self.key(name)]).fetchone()
        return bool(row and row[0])

    def _append_identity(
        self, name: str, vectors: np.ndarray, contested: bool, length: float, states: np.ndarray
    ) -> None:
        row = self.key(name), name, contested, float(length), _bytes(vectors), states.tobytes()
        self.execute("INSERT INTO identities VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)

    def _count(self, sign: int, vectors: int, states: np.ndarray) -> None:
        self.header.identities += sign
        self.header.vectors += sign * vectors
        self.header.photos += sign * len(states)
        self.header.pruned += sign * int((~states["kept"]).sum())

    def put_identity(self, name: str, vectors: np.ndarray, contested: bool, length: float, states: np.ndarray) -> None:
        self.erase_identity(name)
        self._append_identity(name, vectors, contested, length, states)
        self._count(1, len(vectors), states)

    def erase_identity(self, name: str) -> None:
        """Its row, and not its photos'."""
        key = self.key(name)
        row = self.execute("SELECT length(vectors), states, id FROM identities WHERE key = ?", [key]).fetchone()
        if row:
            self._count(-1, row[0] // (4 * (self.header.width or 1)), np.frombuffer(row[1], STATE))
            blank = "key = NULL, name = NULL, contested = NULL, length = NULL, vectors = NULL, states = NULL"
            self.execute(f"UPDATE identities SET {blank} WHERE key = ?", [key])
            self._sketches.erase(row[2])
            self.header.blank_identities += 1

    # Photos

    def features(self, numbers: np.ndarray | None = None) -> np.ndarray:
        """Indexed by the photos' numbers or, with `numbers`, by positions among those."""
        return cast(np.ndarray, _StoredFeatures(self.connection, self.header.width or 1, numbers))

    def paths(self, numbers: np.ndarray) -> list[str]:
        return [path for (path,) in self.execute(f"SELECT photos.path {_IN_ORDER}", [json.dumps(numbers.tolist())])]

    def photos(self, states: np.ndarray) -> list[Photo]:
        query = f"SELECT photos.path, vector, size, time, source {_IN_ORDER}"
        rows = self.execute(query, [json.dumps(states["photo"].tolist())])
        return [
            Photo(path, np.frombuffer(vector, "<f4"), (size, time), source, number, kept, confirmed)
            for (path, vector, size, time, source), (number, _, kept, confirmed) in zip(
                rows, states.tolist(), strict=True
            )
        ]

    def at_path(self, path: str) -> list[tuple[int, Photo]]:
        """The photos that have this path, each with the key of its identity."""
        query = "SELECT identity, path, vector, size, time, source, id FROM photos WHERE key = ?"
        return [
            (identity, Photo(path, np.frombuffer(vector, "<f4"), (size, time), source, number))
            for identity, found, vector, size, time, source, number in self.execute(query, self._path_keys([path]))
            if found == path
        ]

    def from_source(self, source: str) -> dict[int, tuple[int, str]]:
        """By number, the identity's key and the path of each photo that was enrolled from `source`, or lies in it."""
        folder = source.rstrip("/") + "/"
        query = "SELECT id, identity, path FROM photos WHERE source = ? OR substr(path, 1, ?) = ?"
        return {row[0]: row[1:] for row in self.execute(query, [self.key(source), len(folder), folder])}

    def append_photo(self, name: str, photo: Photo) -> int:
        row = *self._path_keys([photo.path]), self.key(name), photo.source, *photo.stamp, photo.path
        added = self.execute("INSERT INTO photos VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", [*row, _bytes(photo.vector)])
        return cast(int, added.lastrowid)

    def erase_photos(self, numbers: Iterable[int]) -> None:
        blank = "key = NULL, identity = NULL, source = NULL, size = NULL, time = NULL, path = NULL, vector = NULL"
        rows = [(number,) for number in numbers]
        self.connection.executemany(f"UPDATE photos SET {blank} WHERE id = ?", rows)
        self.header.blank_photos += len(rows)

    def compact(self) -> None:
        """Write a table again when most of its rows are blank. That frees, and so zeroes, all its pages."""
        if self.header.blank_identities > self.header.identities + _BLANKS_TO_SPARE:
            self._rewrite("identities", "key")
            self._rewrite("sketches", "vectors")
            self.header.blank_identities = 0
        if self.header.blank_photos > self.header.photos + _BLANKS_TO_SPARE:
            self._rewrite("photos", "identity")
            self.header.blank_photos = 0

    def _rewrite(self, table: str, column: str) -> None:
        self.execute(f"CREATE TEMP TABLE staying AS SELECT * FROM {table} WHERE {column} IS NOT NULL")
        self.execute(f"DELETE FROM {table}")
        self.execute(f"INSERT INTO {table} SELECT * FROM staying ORDER BY rowid")
        self.execute("DROP TABLE staying")


def copy_into(connection: sqlite3.Connection, view: Contents | Database, place: object) -> None:
    """Put a whole gallery in a new database."""
    with _reporting(place):
        if isinstance(view, Database):
            view.connection.backup(connection)
            return
        connection.execute("PRAGMA auto_vacuum = FULL")  # a free page could keep what a failed change wrote to it
    with transaction(connection, place):
        Database(connection, view.header).fill(view)
