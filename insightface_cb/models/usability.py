"""The places to which a model maps faces that it cannot read, found by showing it degraded faces of nobody.

docs/unusable-faces.md has the method and what it achieves.
"""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path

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
)

_STDS = 3  # above the readable faces
_LEAST_CUT = 0.33  # a cosine: under a better model, too, hard but readable faces come that close
_MOST_TAKEN_OUT = 0.6  # of the drawn look: more would leave mostly noise
_MOST_CAUTION = 0.75  # of the way from readable faces to a place's own crops

_measured: dict[int, Usability] = {}  # by the embedder's id, while it lives
_lock = threading.Lock()


def reference_crops() -> np.ndarray:
    """(N, 112, 112, 3), row by row."""
    sheet = images.decode(REFERENCE_CROPS.read_bytes())
    return sheet.reshape(-1, CROP, COLUMNS, CROP, 3).swapaxes(1, 2).reshape(-1, CROP, CROP, 3)


def _without_drawn_look(places: np.ndarray, clean: np.ndarray, level: float) -> np.ndarray:
    """Drawn faces resemble each other. Take that out of each place, until the clean ones are at `level` from it."""
    look = unit(clean.sum(axis=0, keepdims=True))
    excess = (clean @ places.T).mean(axis=0) - level
    shares = excess / max(float((clean @ look.T).mean()) - level, 1e-6)
    return unit(places - shares.clip(0, _MOST_TAKEN_OUT)[:, None] * look)


def _fit(vectors: np.ndarray) -> Usability:
    """From a model's vectors for `reference_crops()`."""
    degraded, clean = np.split(unit(np.nan_to_num(vectors, posinf=0, neginf=0)), [len(FAULTS) * COLUMNS])
    degraded = degraded.reshape(len(FAULTS), COLUMNS, -1)
    places = unit(degraded.sum(axis=1))

    # The model's scale: the usual cosine of a readable face with a place, and how much cosines vary between people.
    # The lower quartile, as the mildly degraded faces still resemble the clean ones.
    level = max(float(np.quantile((clean @ places.T).mean(axis=0), 0.25)), 0)
    std = float((clean @ clean.T)[np.triu_indices(len(clean), 1)].std())

    places = _without_drawn_look(places, clean, level)
    own = np.einsum("kcd,kd->k", degraded, places) / COLUMNS  # the cosine of each place with its own crops
    # Where all cosines run high, drawn faces tell less about real ones, so the cut moves towards the place.
    cautious = level + min(2 * level, _MOST_CAUTION) * (own - level)
    cuts = np.maximum(cautious, max(level + _STDS * std, _LEAST_CUT))
    distinct = np.flatnonzero(own > cuts)
    if 2 * len(distinct) < len(FAULTS):  # a weak model, under which good faces land anywhere
        distinct = distinct[:0]
    return Usability(places[distinct], cuts[distinct], tuple(FAULTS[row] for row in distinct))


def measure_usability(embedder: Callable[[np.ndarray], np.ndarray]) -> Usability:
    """The check for this model. It is made once for each opened embedder."""
    with _lock:
        if id(embedder) not in _measured:
            usability = _fit(embedder(reference_crops()))
            weakref.finalize(embedder, _measured.pop, id(embedder))
            _measured[id(embedder)] = usability
        return _measured[id(embedder)]
