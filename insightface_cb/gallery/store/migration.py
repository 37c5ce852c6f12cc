"""Galleries of format versions 1 and 2, which are folders of arrays and lists."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.errors import UserError
from insightface_cb.formats.npy import map_features
from insightface_cb.gallery.contents import STATE, Contents, Header, Register
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.scale import Scale, canonical_order
from insightface_cb.gallery.snapshot import Snapshot
from insightface_cb.metrics.vectors import unit
from insightface_cb.system.files import read_record

_RULE = 2  # of calibration; the thresholds of an earlier one are found again


def _mismatch(folder: Path) -> UserError:
    return UserError(f"The manifests in {folder} do not match its vectors. Restore them, or build it again elsewhere.")


def _header(folder: Path, meta: dict[str, Any], width: int) -> Header:
    calibration = read_record(folder / "calibration.json", "calibration")
    is_current = (calibration.get("revision"), calibration.get("rule")) == (meta["revision"], _RULE)
    return Header(
        Sampling(**meta["sampling"]),
        revision=meta["revision"],
        width=width,
        model=meta["model"],
        name_type="int" if meta.get("integer_names") else "str",
        edited=meta.get("edited") is not False,  # version 1 kept no record
        scale=Scale(**meta["scale"]) if meta.get("scale") else None,
        thresholds={float(fpir): value for fpir, value in calibration["thresholds"].items()} if is_current else {},
    )


def _states(stored: np.ndarray, edges: np.ndarray, features: np.ndarray, sampling: Sampling) -> np.ndarray:
    rows = np.argsort(stored["label"], kind="stable")
    if sampling.keeps_sources:  # the vectors go with the rows
        for mine in np.split(rows, edges[1:-1]):
            mine[:] = mine[canonical_order(unit(features[mine]))]
    states = np.zeros(len(rows), STATE)
    states["photo"] = rows
    states["cluster"] = stored["cluster"][rows]
    states["kept"] = stored["kept"][rows]
    return states


def read_earlier(folder: Path, meta: dict[str, Any]) -> Contents:
    """The arrays are mapped. The list of photos may have millions of rows, and is read when a path is asked for."""
    vectors = np.asarray(map_features(folder / "features.npy"))
    listed = read_manifest(folder / "manifest.csv", complete=False)
    features = map_features(folder / "source" / "features.npy")
    stored = map_features(folder / "source" / "state.npy")
    counts = np.bincount(stored["label"])
    if len(listed) != len(vectors) or len(features) != len(stored) or len(counts) != len(listed.names):
        raise _mismatch(folder)
    if (np.diff(listed.labels) < 0).any():
        raise _mismatch(folder)

    @cache
    def photos() -> Manifest:
        manifest = read_manifest(folder / "source" / "manifest.csv", complete=False)
        if manifest.names != listed.names or not np.array_equal(manifest.labels, stored["label"]):
            raise _mismatch(folder)
        return manifest

    header = _header(folder, meta, vectors.shape[1])
    names = tuple(map(int, listed.names) if header.name_type == "int" else listed.names)
    snapshot = Snapshot(names, listed.labels, vectors, np.zeros(len(names), bool))
    edges = np.concatenate([[0], np.cumsum(counts)])
    states = _states(stored, edges, features, header.sampling)
    register = Register(listed.names, edges, states, features, lambda rows: photos().paths_at(rows).to_pylist())
    return Contents(header, snapshot, register, np.column_stack([stored["size"], stored["time"]]))
