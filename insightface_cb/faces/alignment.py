"""A face's five landmarks, and its aligned 112×112 crop."""

from dataclasses import dataclass

import numpy as np

from insightface_cb.formats.images import BadImage
from insightface_cb.specs import CROP

# In the keys of stored packs and scores. Raise it when detection, the crop check or the warp changes a crop.
ALIGNMENT_VERSION = 1
# Where InsightFace's 112×112 crops have the eyes, the nose and the mouth corners, as (x, y).
TEMPLATE = np.array(
    [[38.2946, 51.6963], [73.5318, 51.5014], [56.0252, 71.7366], [41.5493, 92.3655], [70.7299, 92.2041]]
)
BAD_LANDMARKS = "its landmarks are empty or lie outside it"
_TARGET = TEMPLATE @ [1, 1j]
_CENTRED = _TARGET - _TARGET.mean()


def similarity(points: np.ndarray) -> np.ndarray:
    """The 2×3 least-squares similarity (no mirroring) that takes five (x, y) points to the template."""
    source = points.astype(np.float64) @ [1, 1j]
    centred = source - source.mean()
    factor = (centred.conj() * _CENTRED).sum() / (abs(centred) ** 2).sum()
    shift = _TARGET.mean() - factor * source.mean()
    return np.array([[factor.real, -factor.imag, shift.real], [factor.imag, factor.real, shift.imag]])


def likeness(points: np.ndarray) -> float:
    """The median share of the points' spread that a similarity of the template explains."""
    source = points.astype(np.float64) @ [1, 1j]
    centred = source - source.mean(axis=1, keepdims=True)
    spread = (abs(centred) ** 2).sum(axis=1) * (abs(_CENTRED) ** 2).sum()
    return float(np.median(abs(centred.conj() @ _CENTRED) ** 2 / np.maximum(spread, 1e-12)))


def misalignment(points: np.ndarray) -> float:
    """How far aligning by these landmarks would move a crop's face: the mean over the template, in pixels."""
    matrix = similarity(points)
    return float(np.linalg.norm(TEMPLATE @ matrix[:, :2].T + matrix[:, 2] - TEMPLATE, axis=1).mean())


def can_warp(photo: np.ndarray, points: np.ndarray) -> bool:
    height, width = photo.shape[:2]
    x, y = points.mean(axis=0)
    return bool(np.ptp(points, axis=0).max() >= 1 and 0 <= x <= width and 0 <= y <= height)


def warp(photo: np.ndarray, points: np.ndarray) -> np.ndarray:
    """InsightFace's warp: bilinear, black outside the photo."""
    import cv2

    height, width = photo.shape[:2]
    if not can_warp(photo, points):
        raise BadImage(BAD_LANDMARKS)
    matrix = similarity(points)
    scale = float(np.hypot(*matrix[0, :2]))
    if scale < 0.25:  # bilinear sampling would skip most pixels of so large a face, and keep their noise
        size = np.maximum(np.round(np.array([width, height]) * 2 * scale), 1).astype(int)
        photo = cv2.resize(photo, size.tolist(), interpolation=cv2.INTER_AREA)
        matrix = similarity((points + 0.5) * size / [width, height] - 0.5)
    return cv2.warpAffine(photo, matrix, (CROP, CROP), flags=cv2.INTER_LINEAR, borderValue=(0, 0, 0))


@dataclass(frozen=True, eq=False)
class Face:
    """Positions are in the pixels of the photo as it was given, also where the face lies on its side."""

    box: tuple[float, float, float, float]  # left, top, right, bottom
    landmarks: np.ndarray  # (5, 2): x and y of the eyes, the nose and the corners of the mouth
    score: float  # the detector's confidence, 0…1

    def crop(self, photo: np.ndarray) -> np.ndarray:
        """The aligned (112, 112, 3) crop that a model takes."""
        return warp(photo, self.landmarks)
