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
_BLACK = 4  # the highest grey level of a black border, after JPEG
_FIELD = 4 * CROP  # the side of a random picture that crops take windows of. Drawing one for each would be slow.
_SPECK = np.ones((3, 3), np.uint8)  # smaller black areas, such as pupils, are no border
_SPECK_AND_RIM = np.ones((7, 7), np.uint8)
# Matrices that take a pixel's (R, G, B, 1) to itself, to its grey, and to the middle of the range.
_SAME = np.eye(3, 4)
_GREY = np.array([[0.299, 0.587, 0.114, 0]] * 3)
_MIDDLE = np.array([[0, 0, 0, 128.0]] * 3)
_COLOUR_MAPS = np.stack([_SAME, _GREY, _MIDDLE], axis=-1)


def _between(low: float, high: float, draw: float) -> float:
    return low + (high - low) * draw


def _log_between(low: float, high: float, draw: float) -> float:
    return math.exp(_between(math.log(low), math.log(high), draw))


def _window(field: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    top = int((_FIELD - CROP) * draws[0])
    left = int((_FIELD - CROP) * draws[1])
    return field[top : top + CROP, left : left + CROP]


@cache
def _clouds() -> np.ndarray:
    """Faintly coloured blotches of three sizes."""
    rng = np.random.default_rng(0)
    field = np.full((_FIELD, _FIELD, 3), 110.0)
    for size, strength in ((56, 45), (16, 22), (4, 8)):
        cells = _FIELD // size
        blotches = rng.standard_normal((cells, cells, 1)) + 0.35 * rng.standard_normal((cells, cells, 3))
        field += strength * cv2.resize(blotches, (_FIELD, _FIELD), interpolation=cv2.INTER_CUBIC)
    return field.clip(0, 255).astype(np.uint8)


def fill_borders(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """Black areas get a random texture. Alignment leaves them where a tightly cut photo ends.

    A network that has only seen black there cannot ignore the hair and the background of other photos.
    """
    _, black = cv2.threshold(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), _BLACK, 1, cv2.THRESH_BINARY_INV)
    areas = cv2.erode(black, _SPECK)
    return cv2.copyTo(_window(_clouds(), draws), cv2.dilate(areas, _SPECK_AND_RIM), pixels)


def realign(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """As if another detector had found the face in a smaller photo. A rotation would take twice as long.

    Each edge moves by up to 5 pixels, and the crop is enlarged from a side of 40 to 112.
    """
    side = round(_between(40, CROP, draws[4]))
    top, bottom, left, right = (int(draw * (2 * _SHIFT + 1)) for draw in draws[:4])
    padded = cv2.copyMakeBorder(pixels, _SHIFT, _SHIFT, _SHIFT, _SHIFT, cv2.BORDER_REPLICATE)
    small = cv2.resize(padded[top : CROP + bottom, left : CROP + right], (side, side))
    return cv2.resize(small, (CROP, CROP))


def recolour(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """Brightness changes by up to 30%, saturation by 50% and each channel by 10%. One crop in eight turns grey.

    Contrast mostly falls, as the portraits that people collect have more of it than snapshots do.
    """
    brightness = _between(0.7, 1.3, draws[0])
    contrast = _between(0.45, 1.25, draws[1])
    saturation = 0 if draws[2] < 1 / 8 else _between(0.5, 1.5, draws[3])
    gain = brightness * contrast
    matrix = _COLOUR_MAPS @ (gain * saturation, gain * (1 - saturation), brightness - gain)
    cast = np.array([_between(0.9, 1.1, draw) for draw in draws[4:7]])
    return cv2.transform(pixels, matrix * cast[:, None])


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
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_FIELD, _FIELD, 3), np.float32)


def add_noise(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """Gaussian, with an STD of 3 to 20 grey levels."""
    return cv2.addWeighted(pixels, 1, _window(_noise(), draws), _between(3, 20, draws[2]), 0, dtype=cv2.CV_8U)


def compress(pixels: np.ndarray, draws: Sequence[float]) -> np.ndarray:
    """JPEG at a quality of 10 to 60."""
    return images.decode(images.encode(pixels, quality=round(_between(10, 60, draws[0]))))


# Each change with the share of the crops that get it, in the order in which they befall a real photo.
_SCENE: dict[Change, float] = {fill_borders: 0.6, realign: 0.8, recolour: 0.8, erase: 0.5}
_CAMERA: dict[Change, float] = {blur: 0.1, lower_resolution: 0.4, add_noise: 0.1, compress: 0.1}
_RARELY = {change: share / 10 for change, share in _CAMERA.items()}  # `realign` softens enough, at less cost
AUGMENTATIONS = {"none": {}, "quality": _CAMERA, "full": _SCENE | _RARELY}


def draw(augment: str, crops: int, rng: np.random.Generator) -> np.ndarray:
    """The random numbers of so many crops, with a row for each."""
    return rng.random((crops, len(AUGMENTATIONS[augment]), _DRAWS))


def augment_in_place(crops: list[np.ndarray], augment: str, draws: np.ndarray) -> None:
    """Change each RGB crop as its row of `draw` says. Making one change to all before the next is faster."""
    for (change, share), rows in zip(AUGMENTATIONS[augment].items(), draws.swapaxes(0, 1), strict=True):
        for at in np.flatnonzero(rows[:, 0] < share).tolist():
            crops[at] = change(crops[at], rows[at, 1:].tolist())
