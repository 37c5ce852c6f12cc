"""Ways to degrade a real crop, each at several strengths, for `tools/unusable_faces.py`.

Each takes RGB values as floats, a strength and a random generator.
"""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from insightface_cb.specs import CROP

Degradation = Callable[[np.ndarray, Any, Generator], np.ndarray]

_SIZE = (CROP, CROP)
_Y, _X = np.mgrid[:CROP, :CROP].astype(np.float32)
_PARTS: dict[str, Any] = {
    "mouth": np.s_[62:],
    "eyes": np.s_[36:66],
    "top": np.s_[:70],
    "side": np.s_[:, :62],
    "all": np.s_[30:100, 22:90],
}


def blur(face: np.ndarray, sigma: float, rng: Generator) -> np.ndarray:
    return cv2.GaussianBlur(face, (0, 0), sigma)


def low_resolution(face: np.ndarray, pixels: int, rng: Generator) -> np.ndarray:
    return cv2.resize(cv2.resize(face, (pixels, pixels), interpolation=cv2.INTER_AREA), _SIZE)


def motion(face: np.ndarray, length: int, rng: Generator, degrees: float | None = None) -> np.ndarray:
    line = np.zeros((length, length), np.float32)
    line[length // 2] = 1
    turn = cv2.getRotationMatrix2D((length // 2, length // 2), rng.uniform(0, 180) if degrees is None else degrees, 1)
    kernel = cv2.warpAffine(line, turn, line.shape)
    return cv2.filter2D(face, -1, kernel / kernel.sum())


def dark(face: np.ndarray, gain: float, rng: Generator) -> np.ndarray:
    return face * gain + rng.normal(0, 2, face.shape)


def bright(face: np.ndarray, gain: float, rng: Generator) -> np.ndarray:
    return face * gain


def low_contrast(face: np.ndarray, gain: float, rng: Generator) -> np.ndarray:
    return 150 + (face - 150) * gain


def noise(face: np.ndarray, std: float, rng: Generator) -> np.ndarray:
    return face + rng.normal(0, std, face.shape)


def compression(face: np.ndarray, pixels: int, rng: Generator) -> np.ndarray:
    """A face of this size in a JPEG of quality 5."""
    small = cv2.resize(face, (pixels, pixels), interpolation=cv2.INTER_AREA).astype(np.uint8)
    content = cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 5])[1]
    return cv2.resize(cv2.imdecode(content, cv2.IMREAD_COLOR)[..., ::-1], _SIZE)


def covered(face: np.ndarray, part: str, rng: Generator) -> np.ndarray:
    face[_PARTS[part]] = rng.uniform(0, 255) + rng.normal(0, 15, 3)
    return face


def no_face(face: np.ndarray, pixels: int, rng: Generator) -> np.ndarray:
    """A corner of this size, enlarged: hair, an ear, clothes or the background."""
    top, left = rng.choice([0, CROP - pixels], 2)
    return cv2.resize(face[top : top + pixels, left : left + pixels], _SIZE)


def upside_down(face: np.ndarray, _: None, rng: Generator) -> np.ndarray:
    return face[::-1]


def pixelated(face: np.ndarray, blocks: int, rng: Generator) -> np.ndarray:
    small = cv2.resize(face, (blocks, blocks), interpolation=cv2.INTER_AREA)
    return cv2.resize(small, _SIZE, interpolation=cv2.INTER_NEAREST)


def salt_and_pepper(face: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    hit = rng.random(_SIZE) < share
    face[hit] = rng.choice([0, 255], (hit.sum(), 1))
    return face


def frosted_glass(face: np.ndarray, std: float, rng: Generator) -> np.ndarray:
    across, down = rng.normal(0, std, (2, *_SIZE)).astype(np.float32)
    return cv2.remap(face, _X + across, _Y + down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def zoom_blur(face: np.ndarray, factor: float, rng: Generator) -> np.ndarray:
    zooms = [cv2.getRotationMatrix2D((CROP / 2, CROP / 2), 0, zoom) for zoom in np.linspace(1, factor, 16)]
    return np.mean([cv2.warpAffine(face, zoom, _SIZE) for zoom in zooms], axis=0)


def bars(face: np.ndarray, width: int, rng: Generator) -> np.ndarray:
    face[:, (np.arange(CROP) + rng.integers(16)) % 16 < width] = rng.uniform(0, 80)
    return face


def glare(face: np.ndarray, radius: float, rng: Generator) -> np.ndarray:
    across, down = rng.normal(CROP / 2, 10, 2)
    return face + 300 * np.exp(-((_X - across) ** 2 + (_Y - down) ** 2) / (2 * radius**2))[..., None]


def posterised(face: np.ndarray, levels: int, rng: Generator) -> np.ndarray:
    grey = face.mean(axis=2, keepdims=True).repeat(3, axis=2)
    return np.round(grey / 255 * (levels - 1)) * 255 / (levels - 1)


def tilted(face: np.ndarray, degrees: float, rng: Generator) -> np.ndarray:
    return cv2.warpAffine(face, cv2.getRotationMatrix2D((CROP / 2, CROP / 2), degrees, 1), _SIZE)


def negative(face: np.ndarray, _: None, rng: Generator) -> np.ndarray:
    return 255 - face


def waves(face: np.ndarray, height: float, rng: Generator) -> np.ndarray:
    across, down = (height * np.sin(grid / 5 + rng.uniform(0, 2 * np.pi)) for grid in (_Y, _X))
    return cv2.remap(face, _X + across, _Y + down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def halftone(face: np.ndarray, pitch: int, rng: Generator) -> np.ndarray:
    screen = 128 + 64 * (np.cos(np.pi * _X / pitch) + np.cos(np.pi * _Y / pitch))
    return 255.0 * (face.mean(axis=2) > screen)[..., None].repeat(3, axis=2)


def ghosting(face: np.ndarray, pixels: int, rng: Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi)
    step = np.round(pixels * np.array([np.sin(angle), np.cos(angle)])).astype(int)
    return np.mean([np.roll(face, times * step, (0, 1)) for times in (-1, 0, 1)], axis=0)


def shadow(face: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi)
    along = _X * np.cos(angle) + _Y * np.sin(angle)
    return np.where((along < np.quantile(along, share))[..., None], face * 0.05, face)


def torn_rows(face: np.ndarray, std: float, rng: Generator) -> np.ndarray:
    across = rng.normal(0, std, (CROP // 4, 1)).repeat(4, axis=0).astype(np.float32)
    return cv2.remap(face, _X + across, _Y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def off_centre(face: np.ndarray, pixels: int, rng: Generator) -> np.ndarray:
    angle = rng.uniform(0, 2 * np.pi)
    return cv2.warpAffine(face, np.array([[1, 0, pixels * np.cos(angle)], [0, 1, pixels * np.sin(angle)]]), _SIZE)


def outline(face: np.ndarray, _: None, rng: Generator) -> np.ndarray:
    return 255.0 - cv2.Canny(face.astype(np.uint8), 100, 200)[..., None].repeat(3, axis=2)


def _clouds(size: float, rng: Generator) -> np.ndarray:
    """A smooth random map with an STD of 1, whose features are about `size` pixels wide."""
    clouds = cv2.GaussianBlur(rng.normal(size=_SIZE), (0, 0), size)
    return (clouds - clouds.mean()) / clouds.std()


def shot_noise(face: np.ndarray, photons: float, rng: Generator) -> np.ndarray:
    """A white pixel gets so many photons."""
    return rng.poisson(face / 255 * photons) * 255 / photons


def speckle(face: np.ndarray, std: float, rng: Generator) -> np.ndarray:
    return face * rng.normal(1, std, face.shape)


def defocus(face: np.ndarray, radius: int, rng: Generator) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))
    return cv2.filter2D(face, -1, disc / disc.sum())


def snow(face: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    flakes = cv2.dilate((rng.random(_SIZE) < share).astype(np.float32), np.ones((2, 2)))
    streaks = (3 * motion(flakes, 9, rng, degrees=rng.uniform(45, 135))).clip(0, 1)[..., None]
    return 255 - 0.85 * (255 - face) * (1 - streaks)


def frost(face: np.ndarray, cover: float, rng: Generator) -> np.ndarray:
    crystals = np.exp(-3 * abs(_clouds(1.5, rng))) + 0.5 + 0.2 * _clouds(10, rng)
    opacity = (cover * crystals).clip(0, 1)[..., None]
    return face * (1 - opacity) + np.array([220, 235, 255]) * opacity


def fog(face: np.ndarray, cover: float, rng: Generator) -> np.ndarray:
    opacity = (cover + 0.12 * _clouds(12, rng) + 0.04 * _clouds(3, rng)).clip(0, 1)[..., None]
    return face * (1 - opacity) + 210 * opacity


def spatter(face: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    mud = _clouds(2, rng)
    face[mud > np.quantile(mud, 1 - share)] = (65, 45, 20)
    return face


def saturated(face: np.ndarray, gain: float, rng: Generator) -> np.ndarray:
    grey = face.mean(axis=2, keepdims=True)
    return grey + gain * (face - grey)


IN_DESIGN: dict[Degradation, tuple[Any, ...]] = {
    blur: (2, 3, 4, 5, 8),
    low_resolution: (24, 16, 12, 8),
    motion: (11, 17, 25, 41),
    dark: (0.2, 0.1, 0.05, 0.02),
    bright: (2.5, 4, 8),
    low_contrast: (0.15, 0.05),
    noise: (25, 40, 60, 100),
    compression: (112, 56, 32),
    covered: tuple(_PARTS),
    no_face: (24, 48),
    upside_down: (None,),
    pixelated: (20, 14, 8),
    salt_and_pepper: (0.05, 0.15, 0.4),
    frosted_glass: (2, 4, 8),
    zoom_blur: (1.3, 1.6, 2.2),
    bars: (3, 6, 10),
    glare: (15, 25, 40),
    posterised: (4, 2),
    tilted: (45, 90),
    negative: (None,),
    waves: (3, 8),
    halftone: (2, 4),
    ghosting: (5, 12),
    shadow: (0.3, 0.6),
    torn_rows: (4, 12),
    off_centre: (20, 40),
    outline: (None,),
}
# These played no part in the design of the check. They are the kinds of ImageNet-C (Hendrycks and Dietterich) that the
# design had not met.
SET_ASIDE: dict[Degradation, tuple[Any, ...]] = {
    shot_noise: (25, 10, 3),
    speckle: (0.2, 0.4, 0.7),
    defocus: (4, 6, 10),
    snow: (0.01, 0.03, 0.08),
    frost: (0.3, 0.5, 0.8),
    fog: (0.5, 0.7, 0.85),
    spatter: (0.05, 0.15, 0.35),
    saturated: (3, 8, 20),
}


def degrade(faces: np.ndarray, kind: Degradation, strength: object) -> np.ndarray:
    """(N, 112, 112, 3) uint8 crops, degraded."""
    rng = np.random.default_rng(0)
    degraded = np.stack([kind(face.astype(np.float32), strength, rng) for face in faces])
    return degraded.clip(0, 255).round().astype(np.uint8)
