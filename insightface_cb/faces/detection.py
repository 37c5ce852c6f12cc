"""The face detectors that commands use."""

from collections.abc import Callable, Sequence

import numpy as np

from insightface_cb.faces.alignment import TEMPLATE, Face
from insightface_cb.faces.crop_check import are_aligned, is_blank
from insightface_cb.faces.search import search
from insightface_cb.specs import CROP

# RGB photos -> for each, its faces with the subject first.
Detector = Callable[[Sequence[np.ndarray]], list[list[Face]]]


def detect(photos: Sequence[np.ndarray]) -> list[list[Face]]:
    """Each photo's subject alone, which is much faster to find than all its faces."""
    return [faces[:1] for faces in search(photos, every=False)]


def detect_all(photos: Sequence[np.ndarray]) -> list[list[Face]]:
    """Each photo's faces, the subject first."""
    return search(photos, every=True)


def find_faces(photo: np.ndarray) -> list[Face]:
    """Every face of an (H, W, 3) uint8 RGB image, the subject first. An aligned crop is its own one face."""
    if photo.shape[:2] == (CROP, CROP) and not is_blank(photo) and are_aligned([photo])[0]:
        return [Face((0, 0, CROP, CROP), TEMPLATE, 1.0)]
    return detect_all([photo])[0]
