"""Whether 112×112 images are aligned crops, or only have their size.

MTCNN misses some true crops, such as profiles. So only a face that is found out of place counts against an image.
"""

from collections.abc import Sequence
from enum import Enum

import cv2
import numpy as np

from insightface_cb.faces.alignment import misalignment
from insightface_cb.faces.mtcnn import mtcnn
from insightface_cb.faces.search import search

SAMPLE = 64  # images that speak for a set
SMALLEST_SAMPLE = 16  # with fewer, a few profiles could pass for a set of photos
_SURE = 0.9
# Misalignments in pixels. Frontal crops have about 2, profiles 4, and whole photos over 18.
_CLOSE = 5
_TYPICAL_OF_PHOTOS = 6
_FAR = 15


class Kind(Enum):
    """What a set of 112×112 images holds."""

    CROPS = "crops"  # all but a tenth at most, as in any training set from the web
    MIXED = "mixed"
    PHOTOS = "photos"


def is_blank(pixels: np.ndarray) -> bool:
    return bool(cv2.meanStdDev(pixels[::4])[1].max() < 3)


def _at_a_glance(images: Sequence[np.ndarray]) -> np.ndarray:
    """The misalignment of the face that fills each image, or NaN if none does. A sixth of the cost of a search."""
    chances, landmarks = mtcnn().inspect(images)
    return np.where(chances > _SURE, [misalignment(points) for points in landmarks], np.nan)


def _after_a_search(images: Sequence[np.ndarray], glanced: np.ndarray, close: float) -> np.ndarray:
    """Each image's misalignment, or NaN if it has no face. Those within `close` at a glance are not searched."""
    found = glanced.copy()
    doubtful = np.flatnonzero(~(glanced <= close))
    for at, faces in zip(doubtful, search([images[at] for at in doubtful], every=False), strict=True):
        is_sure = bool(faces) and faces[0].score > _SURE
        found[at] = misalignment(faces[0].landmarks) if is_sure else np.nan
    return found


def kind_of(sample: Sequence[np.ndarray]) -> Kind:
    allowed = len(sample) / 10
    glanced = _at_a_glance(sample)
    if (~(glanced <= _FAR)).sum() <= allowed and (glanced <= _CLOSE).mean() > 0.5:
        return Kind.CROPS
    found = _after_a_search(sample, glanced, _CLOSE)
    found = found[~np.isnan(found)]
    if len(found) >= SMALLEST_SAMPLE and np.median(found) > _TYPICAL_OF_PHOTOS:
        return Kind.PHOTOS
    wrong = (found > _FAR).sum() + sum(map(is_blank, sample))
    return Kind.MIXED if wrong > allowed else Kind.CROPS


def looks_aligned(sample: Sequence[np.ndarray]) -> bool:
    """Whether a set is one of aligned crops, judged by about `SAMPLE` of its 112×112 images."""
    return kind_of(sample) is Kind.CROPS


def are_aligned(images: Sequence[np.ndarray], kind: Kind = Kind.MIXED) -> np.ndarray:
    """Which of a set's 112×112 images to take as they are. Among photos, an image must show that it is a crop."""
    if kind is Kind.CROPS or not len(images):
        return np.ones(len(images), bool)
    glanced = _at_a_glance(images)
    if kind is Kind.PHOTOS:
        return _after_a_search(images, glanced, _CLOSE) <= _CLOSE
    return ~(_after_a_search(images, glanced, _FAR) > _FAR)
