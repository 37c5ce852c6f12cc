"""Finding the places to which a model maps faces that it cannot read."""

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

Model = Callable[[np.ndarray], np.ndarray]  # crops -> vectors

_measured: dict[int, Usability] = {}  # by the embedder's id, while it lives
_lock = threading.Lock()


def _measure(embedder: Model) -> Usability:
    faces = images.decode(Path(__file__).with_name("trial_faces.jpg").read_bytes()).reshape(-1, CROP, CROP, 3)
    blurred = unit(embedder(np.stack([cv2.GaussianBlur(face, (0, 0), 6) for face in faces])))
    place = unit(blurred.mean(axis=0, keepdims=True))
    usual = float(np.median(unit(embedder(faces)) @ place.T))
    if usual > 0.5:  # the model does not tell blurred faces from sharp ones
        return Usability(place[:0], np.zeros(0, np.float32), ())
    return Usability(place, np.array([0.5], np.float32), ("blurred",))


def measure_usability(embedder: Model) -> Usability:
    """The check for this model. It is made once for each opened embedder."""
    with _lock:
        if id(embedder) not in _measured:
            usability = _measure(embedder)
            weakref.finalize(embedder, _measured.pop, id(embedder))
            _measured[id(embedder)] = usability
        return _measured[id(embedder)]
