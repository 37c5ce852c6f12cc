"""A gallery as files for people and for other programs. The database does not depend on any of them."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np

from insightface_cb.formats.npy import write_features
from insightface_cb.formats.text import write_csv
from insightface_cb.gallery.contents import Refusal, Register, View, blocks_of
from insightface_cb.gallery.methods.sampling import Sampled, Sampling, why_dropped
from insightface_cb.gallery.snapshot import Snapshot
from insightface_cb.metrics.vectors import unit

FAILED = "failed.csv"
LISTS = ("features.npy", "manifest.csv", "kept.csv", "pruned.csv", "contested.csv", "source/manifest.csv")
_COLUMNS = ("identity", "path")


def _pruned(register: Register, sampling: Sampling) -> Iterator[tuple[str, str, float, str]]:
    """The photos that the method left out, with their distances from the kept ones' mean; furthest first."""
    positions = np.flatnonzero(~register.states["kept"])
    distances = [np.empty(0, np.float32)]
    reasons: list[str] = []
    for label in np.unique(register.labels[positions]).tolist():
        states = register.states_of(label)
        kept = states["kept"]
        vectors = unit(register.features[states["photo"]])
        distances.append(np.linalg.norm(vectors[~kept] - vectors[kept].mean(axis=0), axis=1))
        reasons += why_dropped(sampling, Sampled(label, states["photo"], states["cluster"], kept, vectors))
    rounded = np.concatenate(distances).astype(np.float64).round(4)
    order = np.argsort(-rounded, kind="stable")
    for (identity, path), at in zip(register.rows(positions[order]), order.tolist(), strict=True):
        yield identity, path, float(rounded[at]), reasons[at]


def _contested(register: Register, snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    return register.rows(np.flatnonzero(snapshot.contested[register.labels]))


def _rows_of_vectors(register: Register, snapshot: Snapshot, sampling: Sampling) -> Iterator[tuple[str, str]]:
    if sampling.keeps_sources:
        return register.rows(np.flatnonzero(register.states["kept"]))
    return ((register.names[label], "") for label in snapshot.labels.tolist())


def write_lists(folder: Path, view: View, *, source_vectors: bool = False) -> None:
    """Write `LISTS` in a new folder. With `source_vectors`, its `source` is an embeddings folder of all photos."""
    snapshot, register, sampling = view.snapshot(), view.register(), view.header.sampling
    arrival = register.in_order_of_arrival()
    vectors = (snapshot.vectors[rows] for rows in blocks_of(np.arange(len(snapshot.vectors))))
    write_features(folder / "features.npy", snapshot.vectors.shape[1], vectors)
    write_csv(folder / "manifest.csv", _COLUMNS, _rows_of_vectors(register, snapshot, sampling))
    write_csv(folder / "kept.csv", _COLUMNS, register.rows(arrival[register.states["kept"][arrival]]))
    write_csv(folder / "pruned.csv", (*_COLUMNS, "distance", "reason"), _pruned(register, sampling))
    write_csv(folder / "contested.csv", _COLUMNS, _contested(register, snapshot))
    (folder / "source").mkdir()
    write_csv(folder / "source" / "manifest.csv", _COLUMNS, register.rows(arrival))
    if source_vectors:
        features = (register.features[numbers] for numbers in blocks_of(register.states["photo"][arrival]))
        write_features(folder / "source" / "features.npy", snapshot.vectors.shape[1], features)


def write_failed(folder: Path, failed: Sequence[Refusal]) -> None:
    if failed:
        write_csv(folder / FAILED, (*_COLUMNS, "reason"), map(astuple, failed))
