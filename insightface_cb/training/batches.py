"""What each training step sees: its images, mirrors, augmentation, dropout masks and class centres.

All of it is a function of the seed and the step. So a run resumes exactly, and the number of devices changes nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.packing import decode_crop
from insightface_cb.data.reader import ImageReader
from insightface_cb.specs import CROP, Training
from insightface_cb.system.buffers import Buffers
from insightface_cb.system.threads import in_threads
from insightface_cb.training import augmentation

DROPOUT = 0.4
_AT_ONCE = 16  # crops or masks, so that they stay in the processor's cache
_ROUNDS, _MIRROR, _DROPOUT, _CENTRES, _WITHIN_IDENTITY, _AUGMENTATION = range(6)  # streams of the seed


class _Shuffles:
    """0 to `count` − 1 in a fresh random order, round after round."""

    def __init__(self, count: int, seed: int) -> None:
        self.count = count
        self._order = lru_cache(maxsize=2)(lambda at: np.random.default_rng([seed, _ROUNDS, at]).permutation(count))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """`positions` ascend, and may span several rounds."""
        rounds, places = np.divmod(positions, self.count)
        return np.concatenate([self._order(int(one))[places[rounds == one]] for one in np.unique(rounds)])


class ImageSampler:
    """Every image once in each epoch, as in the paper."""

    def __init__(self, labels: np.ndarray, seed: int) -> None:
        self._images = _Shuffles(len(labels), seed)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        return self._images.at(positions)


class IdentitySampler:
    """Every identity once in each round. An identity gives all its images, in a random order, before it repeats one."""

    def __init__(self, labels: np.ndarray, seed: int) -> None:
        shuffled = np.random.default_rng([seed, _WITHIN_IDENTITY]).permutation(len(labels))
        self._by_identity = shuffled[np.argsort(labels[shuffled], kind="stable")]
        counts = np.bincount(labels)
        self._counts = counts[counts > 0]
        self._starts = np.cumsum(self._counts) - self._counts
        self._identities = _Shuffles(len(self._counts), seed)

    def rows(self, positions: np.ndarray) -> np.ndarray:
        identities = self._identities.at(positions)
        rounds = positions // self._identities.count
        return self._by_identity[self._starts[identities] + rounds % self._counts[identities]]


SAMPLERS: dict[str, type[ImageSampler | IdentitySampler]] = {"image": ImageSampler, "identity": IdentitySampler}


@dataclass(frozen=True)
class MicroBatch:
    images: np.ndarray  # (n, 3, 112, 112) uint8 RGB
    labels: np.ndarray  # positions in the batch's `centres`, or classes when it has none
    keep: np.ndarray  # (n, features) uint8: 0 where dropout strikes


@dataclass(frozen=True)
class Batch:
    micro_batches: list[MicroBatch]
    centres: np.ndarray | None  # the ascending classes that this step sees, when it does not see all


def centres_per_step(classes: int, batch_size: int, rate: float) -> int:
    return min(classes, batch_size + round(rate * (classes - batch_size)))


def sample_centres(labels: np.ndarray, classes: int, rate: float, rng: np.random.Generator) -> np.ndarray:
    """Partial FC: the batch's classes and at least the share `rate` of the rest, the same number at every step."""
    count = centres_per_step(classes, len(labels), rate)
    priority = rng.random(classes, np.float32)
    priority[labels] = -1
    return np.sort(np.argpartition(priority, count - 1)[:count])


class Batches:
    """The batches of a training on a pack of crops. A worker reads only the micro_batches in `mine`."""

    def __init__(self, manifest: Manifest, training: Training, features: int, mine: Sequence[int]) -> None:
        self.manifest, self.training, self.features, self.mine = manifest, training, features, mine
        self.reader = ImageReader(manifest)
        self._buffers = Buffers()
        self._sampler = SAMPLERS[training.sampler](manifest.labels, training.seed)

    def _rng(self, purpose: int, count: int) -> np.random.Generator:
        return np.random.default_rng([self.training.seed, purpose, count])

    def rows(self, step: int) -> np.ndarray:
        size = self.training.batch_size
        return self._sampler.rows(np.arange(step * size, (step + 1) * size))

    def _crop(self, row: int, data: bytes, mirrored: bool) -> np.ndarray:
        pixels = decode_crop(self.reader, row, data)
        return cv2.flip(pixels, 1, pixels) if mirrored else pixels

    def _images(self, rows: np.ndarray, mirrored: np.ndarray, draws: np.ndarray) -> np.ndarray:
        images = self._buffers.empty(len(rows), 3, CROP, CROP)
        encoded = list(zip(rows.tolist(), self.reader.read_many(rows), mirrored.tolist(), strict=True))
        for start in range(0, len(rows), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            crops = [self._crop(row, bytes(data), mirror) for row, data, mirror in encoded[part]]
            augmentation.augment_in_place(crops, self.training.augment, draws[part])
            for planes, pixels in zip(images[part], crops, strict=True):
                cv2.split(pixels, (planes[0], planes[1], planes[2]))
        return images

    def _keep(self, step: int, start: int, stop: int) -> np.ndarray:
        words = -(-self.features // 4)  # of 64 bits, for one image
        bits = np.random.PCG64([self.training.seed, _DROPOUT, step]).advance(start * words)
        keep = self._buffers.empty(stop - start, self.features)
        for at in range(0, len(keep), _AT_ONCE):
            masks = keep[at : at + _AT_ONCE]
            draws = bits.random_raw((len(masks), words)).view(np.uint16)
            np.greater_equal(draws[:, : self.features], round(DROPOUT * 65536), out=masks.view(bool))
        return keep

    def __getitem__(self, step: int) -> Batch:
        rows = self.rows(step)
        labels, centres = self.manifest.labels[rows], None
        if self.training.sample_rate < 1:
            classes = len(self.manifest.names)
            centres = sample_centres(labels, classes, self.training.sample_rate, self._rng(_CENTRES, step))
            labels = np.searchsorted(centres, labels)
        mirrored = self._rng(_MIRROR, step).random(len(rows)) < 0.5
        draws = augmentation.draw(self.training.augment, len(rows), self._rng(_AUGMENTATION, step))
        edges = np.cumsum([0, *self.training.micro_batch_sizes]).tolist()
        micro_batches = []
        for micro_batch in self.mine:
            start, stop = edges[micro_batch], edges[micro_batch + 1]
            images = self._images(rows[start:stop], mirrored[start:stop], draws[start:stop])
            micro_batches.append(MicroBatch(images, labels[start:stop], self._keep(step, start, stop)))
        return Batch(micro_batches, centres)

    def stream(self, start: int, threads: int) -> Iterator[Batch]:
        """From step `start` to the end, read ahead in the background."""
        return in_threads(self.__getitem__, range(start, self.training.steps), threads)
