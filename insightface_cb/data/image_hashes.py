"""Short hashes by which an image is recognised after it was encoded again, resized or mirrored.

A hash is the signs of 128 DCT coefficients of the image in grey. They are of middle frequencies: aligned faces share
the low ones, and JPEG changes the high ones.
"""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, product
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.data.crops import Crop, Cropper
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.packing import decode_crop
from insightface_cb.data.reader import ImageReader, ShardReader
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import images
from insightface_cb.metrics.labels import rank_in_sorted, rows_by_label
from insightface_cb.system.buffers import Spool
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import Progress
from insightface_cb.system.threads import in_threads

VERSION = 1  # of what a hash means
BYTES = 16
TOLERANCE = 8  # the most bits in which two hashes of one image differ
_SIDE = 28
_BY_FREQUENCY = sorted(product(range(_SIDE), repeat=2), key=lambda place: place[0] ** 2 + place[1] ** 2)
_VERTICAL, _HORIZONTAL = np.array(_BY_FREQUENCY[80 : 80 + 8 * BYTES]).T
_MIRROR = np.packbits(_HORIZONTAL % 2)  # the bits that mirroring turns over
_ROUNDING = 1e-3  # a smaller coefficient is zero
_BATCH = 256
_BLOCK = 1 << 18


def blank_hashes(count: int) -> np.ndarray:
    """Zeros stand for an image that is blank or unusable. They match nothing."""
    return np.zeros((count, BYTES), np.uint8)


def image_hash(pixels: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY).astype(np.float32)
    coefficients = cv2.dct(cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA))
    return np.packbits(coefficients[_VERTICAL, _HORIZONTAL] > _ROUNDING)


def hash_images(reader: ImageReader, *, crops_only: bool = False) -> np.ndarray:
    """A hash for each row, of the image as it is stored. `crops_only` refuses one that is damaged or no crop."""
    hashes = blank_hashes(len(reader.manifest))

    def hash_batch(start: int) -> int:
        rows = range(start, min(start + _BATCH, len(hashes)))
        for row in rows:
            with suppress(images.BadImage):  # whoever uses the image reports it
                data = reader.read(row)
                hashes[row] = image_hash(decode_crop(reader, row, data) if crops_only else images.decode(data))
        return len(rows)

    progress = Progress("hashing images", len(hashes))
    for done in in_threads(hash_batch, range(0, len(hashes), _BATCH), cores()):
        progress.advance(done)
    return hashes


class HashingCropper(Cropper):
    """Keeps in `hashes` the hash of each crop that it makes."""

    def __init__(self, manifest: Manifest, detector: Detector, reader: ImageReader | None = None) -> None:
        super().__init__(manifest, detector, reader)
        self.hashes = blank_hashes(len(manifest))

    def batches(self, rows: np.ndarray) -> Iterator[list[Crop]]:
        for crops in super().batches(rows):
            for crop in crops:
                self.hashes[crop.row] = image_hash(crop.pixels)
            yield crops


def hash_crops(manifest: Manifest, detector: Detector) -> np.ndarray:
    """A hash for each row, of the aligned crop that a training would see."""
    progress = Progress("hashing crops", len(manifest))

    def hash_all(reader: ImageReader) -> np.ndarray:
        cropper = HashingCropper(reader.manifest, detector, reader)
        for crops in cropper.batches(np.arange(len(reader.manifest))):
            progress.advance(len(crops))
        return cropper.hashes

    reader = ImageReader(manifest)
    if not reader.shards:
        return hash_all(reader)
    hashes = blank_hashes(len(manifest))
    for rows in rows_by_label(reader.shard_of):
        with Spool(Path(tempfile.gettempdir()), len(rows)) as spool:
            hashes[rows] = hash_all(ShardReader(manifest.take(rows), spool))
    return hashes


def _keys(hashes: np.ndarray, pieces: tuple[int, int]) -> np.ndarray:
    """Two of each hash's eight 16-bit pieces, as one number."""
    columns = hashes.view("<u2")
    return columns[:, pieces[0]].astype(np.uint32) << 16 | columns[:, pieces[1]]


def _close_pairs(few: np.ndarray, many: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Rows of `few` and of `many` whose hashes are within the tolerance, some more than once.

    Six differing bits leave two of the eight pieces equal, so only hashes that agree in two pieces are compared.
    That misses one pair in fifty of those that differ in seven bits, and one in fifteen at eight.
    """
    bits = min(len(few).bit_length() + 7, 27)
    for pieces in combinations(range(BYTES // 2), 2):
        order = np.argsort(_keys(few, pieces))
        ascending = _keys(few, pieces)[order]
        occurs = np.zeros(1 << bits, bool)  # by a key's first bits: far quicker than searching for every key
        occurs[ascending >> (32 - bits)] = True
        for start in range(0, len(many), _BLOCK):
            keys = _keys(many[start : start + _BLOCK], pieces)
            rows = np.flatnonzero(occurs[keys >> (32 - bits)])
            first = np.searchsorted(ascending, keys[rows], "left")
            counts = np.searchsorted(ascending, keys[rows], "right") - first
            in_many = start + np.repeat(rows, counts)
            in_few = order[np.repeat(first, counts) + rank_in_sorted(in_many)]
            close = np.unpackbits(few[in_few] ^ many[in_many], axis=1).sum(axis=1) <= TOLERANCE
            close &= many[in_many].any(axis=1)
            yield in_few[close], in_many[close]


def shared_images(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each hash of `first` whether its image is in `second`, as it is or mirrored, and the other way round."""
    if len(first) > len(second):
        in_first, in_second = shared_images(second, first)
        return in_second, in_first
    usable = first.any(axis=1)
    distinct, copies = np.unique(first[usable], axis=0, return_inverse=True)
    found = np.zeros(len(distinct), bool)
    in_first = np.zeros(len(second), bool)
    if len(distinct):
        for ours, theirs in _close_pairs(np.concatenate([distinct, distinct ^ _MIRROR]), second):
            found[ours % len(distinct)] = True
            in_first[theirs] = True
    in_second = np.zeros(len(first), bool)
    in_second[usable] = found[copies.ravel()]
    return in_second, in_first
