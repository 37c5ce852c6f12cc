"""Test sets: each reads its protocol, takes an embedder and calls the metrics."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np

from insightface_cb.data.contents import visible
from insightface_cb.data.reader import ImageReader
from insightface_cb.faces.crop_check import SMALLEST_SAMPLE, Kind, kind_of
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import images
from insightface_cb.formats.text import is_image
from insightface_cb.models.embeddings import Embedder
from insightface_cb.specs import CROP

# What the store keeps of a test. "curve:NAME" is rows of (x, y). Any other key is a table's column: a value for each
# test item, whose mean is the score. An empty one could not be resolved.
Scores = dict[str, np.ndarray]
_DEPTH = 6  # RFW's lists lie five folders deep
_CROWD = 200
_SAMPLE = 256


class Benchmark(Protocol):
    def fingerprint(self, cache: Path | None = None) -> str:
        """Of all that decides its scores. `cache` remembers the digests of its images from run to run."""

    def needs_alignment(self) -> bool:
        """Whether any of its images is no crop yet."""

    def hashes(self, detector: Detector, cache: Path) -> np.ndarray:
        """Of the crops that are scored, to compare with those of a training."""

    def counts(self) -> dict[str, int]:
        """Its sizes, under the names that `data_manifests/` uses."""

    def people(self) -> list[str]:
        """Who is in it, as far as its files say."""

    def prepare(self, detector: Detector, cache: Path) -> list[str]:
        """Read, check and align all that scoring needs, so that what is wrong shows before any model is trained.

        The work is kept in `cache`, for every model and for later runs. Returns what a table must say about the set.
        """

    def scores(self, embedder: Embedder, detector: Detector, cache: Path) -> Scores:
        """`cache` also keeps the embeddings that take long enough to be worth resuming."""


def needs_alignment(reader: ImageReader) -> bool:
    """Whether any of its images is no aligned crop yet, judged by a sample."""
    total = len(reader.manifest)
    if reader.manifest.landmarks is not None or reader.shards:
        return True
    sample = []
    for row in range(0, total, total // _SAMPLE + 1):
        with suppress(images.BadImage):
            pixels = images.decode(reader.read(row))
            if pixels.shape[:2] != (CROP, CROP):
                return True
            sample.append(pixels)
    few = sample[:: len(sample) // (2 * SMALLEST_SAMPLE) + 1]
    return len(few) >= SMALLEST_SAMPLE and kind_of(few) is Kind.PHOTOS


def nearby(folder: Path, depth: int = _DEPTH) -> Iterator[Path]:
    """The folders and files below `folder`, shallowest first, but for images and crowds of identity folders."""
    level = [folder]
    for _ in range(depth + 1):
        below: list[Path] = []
        for parent in level:
            entries = visible(parent) if os.access(parent, os.R_OK | os.X_OK) else []
            folders = [Path(entry.path) for entry in entries if entry.is_dir()]
            files = [entry.path for entry in entries if not (is_image(entry.name) or entry.is_dir())]
            if len(files) <= 10 * _CROWD:
                yield from map(Path, files)
            if len(folders) <= _CROWD:
                yield from folders
                below += folders
        level = below
