"""Random changes to a training's crops, beyond the paper's mirror. None of it is in the paper.

A change is a function of a crop and a few numbers that are uniform in [0, 1), so it holds no random state.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import cv2
import numpy as np

from insightface_cb.formats import images
from insightface_cb.specs import CROP

Change = Callable[[np.ndarray, Sequence[float]], np.ndarray]

_DRAWS = 8  # for one change of one crop: one says whether it happens, and the others how
_SHIFT = 5
# Matrices that take a pixel's (R, G, B, 1) to itself, to its grey, and to the middle of the range.
_SAME = np.eye(3, 4)
_GREY = np.array([[0.299, 0.587, 0.114, 0]] * 3)
_MIDDLE = np.array([[0, 0, 0, 128.0]] * 3)


def _between(low: float, high: float, draw: float) -> float:
    return low + (high - low) * draw


def _log_between(low: float, high: float, draw: float) -> float:
    return math.exp(_between(math.log(low), math.log(high), draw))


def shift(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """Each edge moves by up to 5 pixels, as with another detector's landmarks. A rotation would take twice as long."""
    top, bottom, left, right = (int(draw * (2 * _SHIFT + 1)) for draw in draws[:4])
    padded = cv2.copyMakeBorder(pixels, _SHIFT, _SHIFT, _SHIFT, _SHIFT, cv2.BORDER_REPLICATE)
    return cv2.resize(padded[top : CROP + bottom, left : CROP + right], (CROP, CROP))


def recolour(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """Brightness, contrast and saturation change by up to 30%, 30% and 50%. One crop in eight turns grey."""
    brightness = _between(0.7, 1.3, draws[0])
    contrast = _between(0.7, 1.3, draws[1])
    saturation = 0 if draws[2] < 1 / 8 else _between(0.5, 1.5, draws[3])
    matrix = cv2.addWeighted(_SAME, saturation, _GREY, 1 - saturation, 0)
    matrix = cv2.addWeighted(matrix, brightness * contrast, _MIDDLE, brightness * (1 - contrast), 0)
    return cv2.transform(pixels, matrix)


def erase(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """A box of one colour, with sides of 16 to 48 pixels."""
    height = round(_between(16, 48, draws[0]))
    width = round(_between(16, 48, draws[1]))
    top = round(draws[2] * (CROP - height))
    left = round(draws[3] * (CROP - width))
    colour = [int(256 * draw) for draw in draws[4:7]]
    return cv2.rectangle(pixels, (left, top, width, height), colour, cv2.FILLED)


def blur(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """A box of 3 to 9 pixels each way. Where its sides differ, it looks like motion."""
    width, height = (3 + 2 * int(4 * draw) for draw in draws[:2])
    return cv2.blur(pixels, (width, height))


def lower_resolution(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """Down to a side of 12 to 90 pixels, and back."""
    side = round(_log_between(12, 90, draws[0]))
    box = round(CROP / side)
    small = cv2.resize(cv2.blur(pixels, (box, box)), (side, side))  # much like INTER_AREA, and faster
    return cv2.resize(small, (CROP, CROP))


@cache
def _noise_field() -> np.ndarray:
    """Each crop takes a window of this, as drawing its own noise would take longer than decoding it."""
    return np.random.default_rng(0).standard_normal((4 * CROP, 4 * CROP, 3), np.float32)


def add_noise(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """Gaussian, with an STD of 3 to 20 grey levels."""
    top, left = (int(3 * CROP * draw) for draw in draws[:2])
    noise = _noise_field()[top : top + CROP, left : left + CROP]
    return cv2.addWeighted(pixels, 1, noise, _between(3, 20, draws[2]), 0, dtype=cv2.CV_8U)


def compress(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """JPEG at a quality of 10 to 60."""
    return images.decode(images.encode(pixels, quality=round(_between(10, 60, draws[0]))))


# Each change with the share of the crops that get it, in the order in which they befall a real photo.
_SCENE: dict[Change, float] = {shift: 0.8, recolour: 0.8, erase: 0.25}
_CAMERA: dict[Change, float] = {blur: 0.1, lower_resolution: 0.4, add_noise: 0.1, compress: 0.1}
AUGMENTATIONS = {"none": {}, "quality": _CAMERA, "full": _SCENE | _CAMERA}


def draw(augment: str, crops: int, rng: np.random.Generator) -> np.ndarray:
    """The random numbers of so many crops, with a row for each."""
    return rng.random((crops, len(AUGMENTATIONS[augment]), _DRAWS))


def augmented(pixels: np.ndarray, augment: str, draws: np.ndarray) -> np.ndarray:
    """An RGB crop, changed as its row of `draw` says. `pixels` may be overwritten."""
    for (change, share), (whether, *how) in zip(AUGMENTATIONS[augment].items(), draws.tolist(), strict=True):
        if whether < share:
            pixels = change(pixels, how)
    return pixels
