"""What a gallery holds, as arrays: labelled photos, what the method made of each, and the vectors that it gave."""

import hashlib
import mmap
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

import numpy as np

from insightface_cb.data.names import canonical_name, natural_order
from insightface_cb.errors import UserError
from insightface_cb.gallery.methods.sampling import Sampled, Sampling, labelled, sample_identities
from insightface_cb.gallery.scale import Scale, measure_scale
from insightface_cb.gallery.snapshot import Snapshot
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.usability import Usability, lengths_of

# One photo: its number, its cluster or the robust method's verdict, and whether the method or the owner keeps it.
STATE = np.dtype([("photo", "<i8"), ("cluster", "<i4"), ("kept", "?"), ("confirmed", "?")])
STRANGER = np.dtype([("distance", "<f4"), ("person", "<i4")])  # one photo of a real stranger, and its nearest match
NAME_TYPES: dict[str, Callable[[str], Any]] = {"str": str, "int": int, "float": float}
BLOCK = 1 << 14  # photos that are read at once
_SAMPLED_AT_ONCE = 1 << 18
_IN_MEMORY = 1 << 26  # numbers
_NOT_TEXT = re.compile("[\ud800-\udfff]")

Paths = Callable[[np.ndarray], list[str]]  # of the photos with these numbers


def no_paths(rows: np.ndarray) -> list[str]:
    return [""] * len(rows)


def _mapped(blocks: Iterable[np.ndarray], width: int) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        file.writelines(np.ascontiguousarray(block, np.float32).data for block in blocks)
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32).reshape(-1, width)


def stacked(blocks: Iterable[np.ndarray]) -> np.ndarray:
    """A read-only float32 copy of the blocks, one above the other. A large one lies in a file that has no name."""
    blocks = iter(blocks)
    held, size = [], 0
    for block in blocks:
        held.append(block)
        size += block.size
        if size > _IN_MEMORY:
            return _mapped(chain(held, blocks), block.shape[1])
    array = np.concatenate(held, dtype=np.float32) if held else np.empty((0, 0), np.float32)
    array.flags.writeable = False
    return array


def blocks_of(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK))


def checked_name(name: object) -> str:
    """A name as the gallery keeps it."""
    text = canonical_name(name.decode() if isinstance(name, bytes) else str(name))
    if not text or _NOT_TEXT.search(text):
        raise UserError(f"The identity {name!a} is empty, or is not text. Give the person a name.")
    return text


@dataclass(frozen=True)
class Refusal:
    """A photo that was not enrolled."""

    identity: str
    path: str
    reason: str


@dataclass(frozen=True)
class Photos:
    """Labelled vectors to enrol. Row i shows `names[labels[i]]`. The names are canonical, and in natural order."""

    features: np.ndarray
    names: list[str]
    labels: np.ndarray
    paths: Paths = no_paths  # absolute, for a photo that can be found
    stamps: np.ndarray | None = None  # (N, 2): each file's size and time
    model: str | None = None  # its fingerprint
    usability: Usability | None = None
    source: str | None = None  # the absolute path that they were read from
    failed: Sequence[Refusal] = ()  # the source's other photos
    name_type: str = "str"  # as Python gave the names

    @classmethod
    def of_arrays(cls, features: np.ndarray, identities: Sequence[Any] | np.ndarray) -> "Photos":
        features, given, labels = labelled(features, identities)
        spelled = [checked_name(name) for name in given]
        names = sorted(set(spelled), key=natural_order)
        label_of = {name: label for label, name in enumerate(names)}
        labels = np.array([label_of[name] for name in spelled])[labels]
        name_type = type(given[0]).__name__
        return cls(features, names, labels, name_type=name_type if name_type in NAME_TYPES else "str")

    def usable(self, usability: Usability | None) -> "Photos":
        """With the faces that the model cannot read among the `failed`."""
        reasons = usability.reasons(self.features) if usability else {}
        if not reasons:
            return self
        bad = np.array(sorted(reasons))
        unusable = [
            Refusal(self.names[self.labels[row]], path, reasons[row])
            for row, path in zip(bad.tolist(), self.paths(bad), strict=True)
        ]
        rows = np.setdiff1d(np.arange(len(self.labels)), bad)
        if not len(rows):
            first = unusable[0]
            what = "The face is unusable" if len(bad) == 1 else f"All {len(bad):,} faces are unusable"
            where = f" ({first.path})" if first.path else ""
            raise UserError(f"{what}{where}: {first.reason}. Give a clearer photo.")
        present, labels = np.unique(self.labels[rows], return_inverse=True)
        return replace(
            self,
            features=stacked(self.features[block] for block in blocks_of(rows)),
            names=[self.names[label] for label in present],
            labels=labels,
            paths=lambda some: self.paths(rows[some]),
            stamps=None if self.stamps is None else self.stamps[rows],
            failed=[*self.failed, *unusable],
        )


def salted(salt: str, content: str | bytes) -> int:
    """A 64-bit hash, which says nothing of `content` to someone who cannot guess it."""
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    return int.from_bytes(hashlib.blake2b(data, digest_size=8, key=salt.encode()).digest(), "little", signed=True)


def new_revision() -> str:
    return uuid.uuid4().hex


@dataclass
class Header:
    """What a gallery knows of itself. It holds nothing of any one person."""

    sampling: Sampling
    revision: str = field(default_factory=new_revision)  # new with every change
    salt: str = field(default_factory=lambda: os.urandom(16).hex())
    width: int | None = None
    model: str | None = None
    name_type: str = "str"
    source: int | None = None  # a salted hash of what it was built from
    edited: bool = False  # since it was built
    scale: Scale | None = None
    thresholds: dict[float, float] = field(default_factory=dict)  # by FPIR
    changed: int = 0  # identities, in all changes so far
    measured_at: int = 0  # `changed`, when the scale was measured and the thresholds were discarded
    strangers_at: tuple[int, int] | None = None  # `changed` and `identities`, when real strangers were measured
    identities: int = 0
    vectors: int = 0
    photos: int = 0
    pruned: int = 0
    blank_identities: int = 0  # rows of the database
    blank_photos: int = 0


@dataclass(frozen=True)
class Register:
    """The photos of `names[p]` have the states from `edges[p]` to `edges[p + 1]`, in the order of their vectors.

    `features` and `paths` go by the photos' numbers.
    """

    names: list[str]
    edges: np.ndarray
    states: np.ndarray
    features: np.ndarray
    paths: Paths

    @cached_property
    def labels(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.names), dtype=np.int32), np.diff(self.edges))

    def states_of(self, label: int) -> np.ndarray:
        return self.states[self.edges[label] : self.edges[label + 1]]

    def in_order_of_arrival(self) -> np.ndarray:
        """Positions in `states`."""
        return np.argsort(self.states["photo"])

    def rows(self, positions: np.ndarray) -> Iterator[tuple[str, str]]:
        """The identity and the path at each of these positions in `states`."""
        for block in blocks_of(positions):
            identities = [self.names[label] for label in self.labels[block].tolist()]
            yield from zip(identities, self.paths(self.states["photo"][block]), strict=True)

    def lengths(self, usability: Usability | None) -> np.ndarray:
        """For each name, the mean length of its kept vectors. They count only under a model with a check of faces."""
        if not (usability and usability.faults):
            return np.full(len(self.names), np.nan)
        kept = self.states["kept"]
        lengths = np.concatenate([lengths_of(self.features[block]) for block in blocks_of(self.states["photo"][kept])])
        return np.bincount(self.labels[kept], lengths) / np.bincount(self.labels[kept])

    def scale(self) -> Scale:
        return measure_scale(self.features, self.states["photo"], self.labels)


def sample(features: np.ndarray, labels: np.ndarray, confirmed: np.ndarray | None, header: Header) -> Iterator[Sampled]:
    """What the gallery's method makes of the features, by ascending label.

    Workers open a mapped file themselves. Other features reach them as copies, so those go a part at a time.
    """
    rows = np.arange(len(labels))
    if isinstance(features, np.memmap) or (isinstance(features, np.ndarray) and len(labels) <= _SAMPLED_AT_ONCE):
        yield from sample_identities(features, rows, labels, header.sampling, scale=header.scale, confirmed=confirmed)
        return
    parts = (np.cumsum(np.bincount(labels)) // _SAMPLED_AT_ONCE)[labels]
    for part in rows_by_label(parts):
        vouched = None if confirmed is None else confirmed[part]
        for one in sample_identities(
            features[part], rows[: len(part)], labels[part], header.sampling, scale=header.scale, confirmed=vouched
        ):
            yield replace(one, rows=part[one.rows])


class View(Protocol):
    """A gallery that is being read, and does not change meanwhile."""

    @property
    def header(self) -> Header: ...

    def snapshot(self) -> Snapshot: ...

    def register(self) -> Register: ...

    def usability(self) -> Usability | None: ...

    def strangers(self) -> np.ndarray | None: ...


@dataclass
class Contents:
    """A whole gallery that is in no database: one just built, or one of an earlier release.

    Its photos are numbered from 0, with none left out.
    """

    header: Header
    sampled: Snapshot
    photos: Register
    stamps: np.ndarray | None = None
    check: Usability | None = None

    @classmethod
    def empty(cls, sampling: Sampling) -> "Contents":
        header = Header(sampling)
        nothing = stacked([])
        snapshot = Snapshot((), np.empty(0, int), nothing, np.empty(0, bool))
        return cls(header, snapshot, Register([], np.zeros(1, int), np.empty(0, STATE), nothing, no_paths))

    @classmethod
    def sampled_from(cls, photos: Photos, sampling: Sampling) -> "Contents":
        count = len(photos.labels)
        rows = np.arange(count)
        header = Header(sampling, width=photos.features.shape[1], model=photos.model, name_type=photos.name_type)
        if photos.source:
            header.source = salted(header.salt, photos.source)
        if sampling.robust:
            header.scale = measure_scale(photos.features, rows, photos.labels)
        numbers, clusters, kept, counts, contested = [], [], [], [], []

        def vectors() -> Iterator[np.ndarray]:
            for one in sample(photos.features, photos.labels, None, header):
                numbers.append(one.rows)
                clusters.append(one.clusters)
                kept.append(one.kept)
                counts.append(len(one.vectors))
                contested.append(one.contested)
                yield one.vectors

        sampled = stacked(vectors())
        states = np.zeros(count, STATE)
        states["photo"] = np.concatenate(numbers)
        states["cluster"] = np.concatenate(clusters)
        states["kept"] = np.concatenate(kept)
        edges = np.concatenate([[0], np.cumsum(np.bincount(photos.labels))])
        names = tuple(map(NAME_TYPES[header.name_type], photos.names))
        register = Register(photos.names, edges, states, photos.features, photos.paths)
        labels = np.repeat(np.arange(len(names)), counts)
        snapshot = Snapshot(names, labels, sampled, np.array(contested), register.lengths(photos.usability))
        return cls(header, snapshot, register, photos.stamps, photos.usability)

    def __post_init__(self) -> None:
        self.header.identities = len(self.sampled.names)
        self.header.vectors = len(self.sampled.vectors)
        self.header.photos = len(self.photos.states)
        self.header.pruned = int((~self.photos.states["kept"]).sum())

    def snapshot(self) -> Snapshot:
        return self.sampled

    def register(self) -> Register:
        return self.photos

    def usability(self) -> Usability | None:
        return self.check

    def strangers(self) -> None:
        return None

    def remember(self, revision: str, fpir: float, threshold: float) -> None:
        self.header.thresholds[fpir] = threshold
