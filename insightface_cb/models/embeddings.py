"""An embeddings folder: `features.npy`, `manifest.csv` and, when we wrote it, `meta.json` and our own records."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from insightface_cb.data.crops import NO_FACE, Cropper
from insightface_cb.data.image_hashes import HashingCropper
from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.errors import UserError
from insightface_cb.faces.detection import Detector
from insightface_cb.formats.npy import map_features, write_features
from insightface_cb.metrics.usability import Usability
from insightface_cb.metrics.vectors import check_features
from insightface_cb.models.row_records import ORDER, check_order, write_order, write_trained_rows
from insightface_cb.models.usability import measure_usability
from insightface_cb.specs import CROP
from insightface_cb.system.digests import digest_file
from insightface_cb.system.files import AnyPath, as_path, digest, read_record, write_record
from insightface_cb.system.progress import Progress

USABILITY = "usability.npz"
_SAVE_EVERY = 4096  # images
_BLOCK = 1 << 14


class Embedder(Protocol):
    """A face model."""

    @property
    def fingerprint(self) -> str: ...

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        """(N, 112, 112, 3) uint8 RGB -> (N, d) float32, not normalised."""


@dataclass(frozen=True)
class Embeddings:
    features: np.ndarray
    manifest: Manifest
    model: str | None = None  # the fingerprint of the model that made them, if known
    usability: Usability | None = None  # that model's check of faces, if the folder has it


def is_embeddings(folder: Path) -> bool:
    return (folder / "features.npy").is_file()


def embeddings_fingerprint(folder: Path, cache: Path | None = None) -> str:
    """A name for the content of an embeddings folder, whatever its place and times. `cache` keeps the digests."""
    return digest([digest_file(file, cache) for file in _files(folder)])


def _files(folder: Path) -> tuple[Path, Path]:
    files = folder / "features.npy", folder / "manifest.csv"
    for file in files:
        if not file.is_file():
            raise UserError(
                f"{folder} has no {file.name}. Give an embeddings folder, as `insightface-cb embed` writes."
            )
    return files


def read_embeddings(folder: AnyPath, *, labelled: bool = True, identity_column: str | None = None) -> Embeddings:
    """Open a folder with its features memory-mapped, and check every vector."""
    folder = as_path(folder)
    features_file, manifest_file = _files(folder)
    features = map_features(features_file)
    manifest = read_manifest(manifest_file, complete=False, identity_column=identity_column)
    check_features(features, features_file)
    if len(features) != len(manifest):
        raise UserError(
            f"{folder / 'manifest.csv'} has {len(manifest):,} rows, but features.npy has {len(features):,} vectors. "
            "Give one row for each vector, in the same order."
        )
    if labelled and "" in manifest.names:
        row = int(np.argmax(manifest.labels == manifest.names.index("")))
        raise UserError(f"{folder / 'manifest.csv'}: vector {row} ({manifest.paths[row]}) has no identity. Name it.")
    meta = read_record(folder / "meta.json", newest=3)  # a gallery is an embeddings folder too
    if (folder / ORDER).is_file() and meta:
        check_order(folder, manifest, map_features(folder / ORDER))
    return Embeddings(features, manifest, meta.get("model"), _read_usability(folder / USABILITY, features.shape[1]))


def _read_usability(file: Path, width: int) -> Usability | None:
    if not file.is_file():
        return None
    usability = Usability.from_bytes(file.read_bytes(), file)
    if usability.faults and usability.places.shape[1] != width:
        raise UserError(
            f"{file} is for vectors of {usability.places.shape[1]} numbers, and those in features.npy have {width}. "
            "If you replaced or projected them, delete that file."
        )
    return usability


def embed_rows(cropper: Cropper, embedder: Embedder, path: Path | None = None) -> np.ndarray:
    """A vector for every row of the cropper's manifest; zeros for the rows that end up in `cropper.failed`.

    With `path` they go to that `.npy` file, and a later call takes up where an interrupted one stopped.
    """
    total = len(cropper.manifest)
    width = embedder(np.zeros((1, CROP, CROP, 3), np.uint8)).shape[1]
    state = read_record(path.with_suffix(".json"), "progress") if path else {}
    done = state.get("done", 0)
    earlier = {int(row): why for row, why in state.get("failed", {}).items()}
    cropper.failed.update({row: why for row, why in earlier.items() if why == NO_FACE})
    again = [row for row, why in earlier.items() if why != NO_FACE]  # a file may be readable by now
    features: np.ndarray
    if path is None:
        features = np.zeros((total, width), np.float32)
    else:
        features = np.lib.format.open_memmap(path, "r+" if done else "w+", np.float32, (total, width))
        if hasattr(os, "posix_fallocate"):  # or a full disk would end the process at a write to the map
            with path.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    progress = Progress("embedding", total, done)
    spans = [np.arange(start, min(start + _SAVE_EVERY, total)) for start in range(done, total, _SAVE_EVERY)]
    if again:
        spans.insert(0, np.array(again))
    for rows in spans:
        done = max(done, int(rows.max()) + 1)
        for crops in filter(None, cropper.batches(rows)):
            vectors = embedder(np.stack([crop.pixels for crop in crops]))
            if not np.isfinite(vectors).all():
                raise UserError(f"The model gives NaN near {cropper.reader.where(crops[0].row)}. Check its weights.")
            features[[crop.row for crop in crops]] = vectors
            progress.advance(len(crops))
        if path and isinstance(features, np.memmap):
            features.flush()
            write_record(path.with_suffix(".json"), "progress", {"done": done, "failed": cropper.failed})
    return features


def embed_source(manifest: Manifest, embedder: Embedder, detector: Detector, folder: Path, final: Path) -> Embeddings:
    """Fill the empty `folder`, which will be called `final`. Photos that give no crop are left out and listed."""
    cropper, path = HashingCropper(manifest, detector), folder / "features.npy"
    features = embed_rows(cropper, embedder, path)
    path.with_suffix(".json").unlink()
    if cropper.failed:
        rows = cropper.usable()
        if not len(rows):
            raise cropper.error("No image could be used")
        path.unlink()
        blocks = (features[rows[start : start + _BLOCK]] for start in range(0, len(rows), _BLOCK))
        write_features(path, features.shape[1], blocks)
        manifest = manifest.take(rows)
        cropper.report(folder, final)
    manifest.write(folder / "manifest.csv")
    write_order(folder, manifest)
    write_trained_rows(folder, embedder, cropper.hashes[cropper.usable()])
    usability = measure_usability(embedder)
    (folder / USABILITY).write_bytes(usability.to_bytes())
    meta = {"model": embedder.fingerprint, "root": str(manifest.root.resolve()), "order": ORDER}
    write_record(folder / "meta.json", "embeddings", meta)
    return Embeddings(map_features(path), manifest, embedder.fingerprint, usability)
