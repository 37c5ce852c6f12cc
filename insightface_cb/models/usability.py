"""What faults do to a model's vectors, found by showing it degraded and distorted faces of nobody.

docs/unusable-faces.md has the method and what it achieves.
"""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.formats import images
from insightface_cb.metrics.usability import Usability
from insightface_cb.metrics.vectors import unit
from insightface_cb.specs import CROP

# Drawn by tools/reference_crops.py: a row for each fault, then rows of clean faces.
REFERENCE_CROPS = Path(__file__).with_name("reference_crops.jpg")
COLUMNS, CLEAN_ROWS = 4, 4
FAULTS = (
    *["blurred or too small"] * 4,
    *["blurred by motion"] * 3,
    "too dark",
    "too bright",
    "noisy",
    "heavily compressed",
    *["covered"] * 3,
    "no face at all",
    "upside down",
    "blurred by motion",
)

DISTORTIONS = 4  # of each clean face
_BEND_WIDTH, _BEND_DEPTH = 7, 3.5  # in pixels
_FROM_DISTORTIONS, _FROM_PLACES = 10, 3  # directions
_STDS = 3  # above the readable faces
_LEAST_CUT = 0.33  # a cosine: under a better model, too, hard but readable faces come that close
_MOST_SPREAD = 0.3  # the STD of different people's cosines, as a share of the way from their mean to 1
_MOST_TAKEN_OUT = 0.6  # of the drawn look: more would leave mostly noise
_HIGH_LEVEL = 0.5  # above it, as under dlib, the directions cost many true matches and stop few false ones
_MOST_CAUTION = 0.75  # of the way from readable faces to a place's own crops

_measured: dict[int, Usability] = {}  # by the embedder's id, while it lives
_lock = threading.Lock()


def _distorted(face: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Bent smoothly, and alike on both sides. Adding the mirror's vector would cancel any other bend."""
    across, down = (cv2.GaussianBlur(noise, (0, 0), _BEND_WIDTH) for noise in rng.normal(size=(2, CROP, CROP)))
    moves = np.dstack([across - across[:, ::-1], down + down[:, ::-1]])
    pixels = np.dstack(np.meshgrid(np.arange(CROP), np.arange(CROP)))
    sources = (pixels + _BEND_DEPTH * moves / moves.std()).astype(np.float32)
    return cv2.remap(face, sources[..., 0], sources[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def reference_crops() -> np.ndarray:
    """(N, 112, 112, 3): the sheet row by row, and then its clean faces several times more, distorted."""
    sheet = images.decode(REFERENCE_CROPS.read_bytes())
    drawn = sheet.reshape(-1, CROP, COLUMNS, CROP, 3).swapaxes(1, 2).reshape(-1, CROP, CROP, 3)
    clean = drawn[len(FAULTS) * COLUMNS :]
    rng = np.random.default_rng(0)
    return np.stack([*drawn, *(_distorted(face, rng) for _ in range(DISTORTIONS) for face in clean)])


def _main_directions(vectors: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal rows that span as much of the vectors as so many can."""
    return np.linalg.svd(vectors, full_matrices=False)[2][:count]


def _fault_directions(places: np.ndarray, versions: np.ndarray) -> np.ndarray:
    """`versions[v, f]` is a version of clean face f."""
    moves = (versions - versions.mean(axis=0)).reshape(-1, versions.shape[2])
    both = np.vstack([_main_directions(moves, _FROM_DISTORTIONS), _main_directions(places, _FROM_PLACES)])
    return _main_directions(both, len(both))


def _without_drawn_look(places: np.ndarray, clean: np.ndarray, level: float) -> np.ndarray:
    """Drawn faces resemble each other. Take that out of each place, until the clean ones are at `level` from it."""
    look = unit(clean.sum(axis=0, keepdims=True))
    excess = (clean @ places.T).mean(axis=0) - level
    shares = excess / max(float((clean @ look.T).mean()) - level, 1e-6)
    return unit(places - shares.clip(0, _MOST_TAKEN_OUT)[:, None] * look)


def _fit(vectors: np.ndarray) -> Usability:
    """From a model's vectors for `reference_crops()`."""
    degraded, readable = np.split(unit(np.nan_to_num(vectors, posinf=0, neginf=0)), [len(FAULTS) * COLUMNS])
    degraded = degraded.reshape(len(FAULTS), COLUMNS, -1)
    versions = readable.reshape(1 + DISTORTIONS, CLEAN_ROWS * COLUMNS, -1)
    clean = versions[0]
    places = unit(degraded.sum(axis=1))

    # The model's scale: the usual cosine of a readable face with a place, and how much cosines vary between people.
    # The lower quartile, as the mildly degraded faces still resemble the clean ones.
    level = max(float(np.quantile((clean @ places.T).mean(axis=0), 0.25)), 0)
    between_people = (clean @ clean.T)[np.triu_indices(len(clean), 1)]
    std = float(between_people.std())

    places = _without_drawn_look(places, clean, level)
    own = np.einsum("kcd,kd->k", degraded, places) / COLUMNS  # the cosine of each place with its own crops
    # Where all cosines run high, drawn faces tell less about real ones, so the cut moves towards the place.
    cautious = level + min(2 * level, _MOST_CAUTION) * (own - level)
    cuts = np.maximum(cautious, max(level + _STDS * std, _LEAST_CUT))
    distinct = np.flatnonzero(own > cuts)
    # A weak model uses few dimensions, so good faces land anywhere, also near a place.
    if std > _MOST_SPREAD * (1 - between_people.mean()) or 2 * len(distinct) < len(FAULTS):
        return Usability(places[:0], cuts[:0], (), places[:0])
    faults = tuple(FAULTS[row] for row in distinct)
    directions = _fault_directions(places[distinct], versions) if level < _HIGH_LEVEL else places[:0]
    return Usability(places[distinct], cuts[distinct], faults, directions)


def measure_usability(embedder: Callable[[np.ndarray], np.ndarray]) -> Usability:
    """The check for this model. It is made once for each opened embedder."""
    with _lock:
        if id(embedder) not in _measured:
            usability = _fit(embedder(reference_crops()))
            weakref.finalize(embedder, _measured.pop, id(embedder))
            _measured[id(embedder)] = usability
        return _measured[id(embedder)]
