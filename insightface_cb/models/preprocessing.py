"""The pixel values and the colour order that a model takes.

An ONNX file does not say, and a model that is given the wrong ones still gives vectors. So the range is tried on faces.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.models.checkpoints import is_our_training
from insightface_cb.models.graphs import OnnxGraph
from insightface_cb.models.trials import find_defect, not_for_recognition, trial_faces
from insightface_cb.specs import CHANNELS, INPUT_RANGES
from insightface_cb.system.progress import note

PIXELS, UNIT, CENTRED = INPUT_RANGES
_LEAST_MARGIN = 0.03
_CLEAR_MARGIN = 0.2


@dataclass(frozen=True)
class Preprocessing:
    input_range: str
    channels: str = "rgb"

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        """uint8 RGB crops as the model takes them."""
        if self.channels == "bgr":
            crops = crops[..., ::-1]
        if self.input_range == PIXELS:
            return crops
        values = crops.astype(np.float32)
        return values / 255 if self.input_range == UNIT else (values - 127.5) / 127.5

    def __str__(self) -> str:
        return f"{self.channels.upper()} in {self.input_range}"


Run = Callable[[Preprocessing, np.ndarray], np.ndarray]  # crops -> vectors


@dataclass(frozen=True)
class _Trial:
    """Mean cosines between faces and copies of half their brightness. In −1…1, a 0…1 model goes blind on those."""

    same: float
    different: float

    @property
    def margin(self) -> float:
        return self.same - self.different

    @property
    def is_unmoved(self) -> bool:
        """Whether the dark hardly matters, beside who is shown. So it is with a good model in its own range."""
        return self.margin >= max(_LEAST_MARGIN, 0.8 * (1 - self.different))


def _trial(run: Run, preprocessing: Preprocessing) -> _Trial:
    faces = trial_faces()
    vectors = run(preprocessing, np.concatenate([faces, faces // 2])).astype(np.float64)
    if not (np.isfinite(vectors).all() and vectors.any(axis=1).all()):
        return _Trial(1, 1)
    bright, dark = np.split(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), 2)
    cosines = bright @ dark.T
    same = np.eye(len(faces), dtype=bool)
    return _Trial(float(cosines[same].mean()), float(cosines[~same].mean()))


def guessed_range(graph: OnnxGraph) -> str:
    """0…255 if the graph scales its input, as MXNet's do, and otherwise −1…1, as PyTorch's expect."""
    return PIXELS if graph.scales_input else CENTRED


def _clear_winner(margins: dict[str, float]) -> str | None:
    """The range in which the model sees far better than in the others."""
    if max(margins.values()) < _CLEAR_MARGIN:
        return None
    # Values far too large can move any network's vectors apart. A model that wants them sees nothing in small ones.
    if margins[PIXELS] > 8 * max(margins[UNIT], margins[CENTRED]):
        return PIXELS
    if margins[UNIT] > 1.5 * max(margins[CENTRED], margins[PIXELS]):
        return UNIT
    if margins[CENTRED] > 0.85 * max(margins[UNIT], margins[PIXELS]):  # its range includes 0…1, so both may do well
        return CENTRED
    return None


def _tried_range(graph: OnnxGraph, run: Run, channels: str) -> str:
    guess = guessed_range(graph)
    first = _trial(run, Preprocessing(guess, channels))
    if first.is_unmoved:
        return guess
    others = {other: _trial(run, Preprocessing(other, channels)).margin for other in INPUT_RANGES if other != guess}
    winner = _clear_winner({guess: first.margin, **others})
    if winner:
        return winner
    # A weak model proves nothing, but its graph may, or the guess may be well ahead.
    if graph.scales_input or first.margin > max(_LEAST_MARGIN, 1.5 * max(others.values())):
        return guess
    defects = {tried: find_defect(partial(run, Preprocessing(tried, channels))) for tried in INPUT_RANGES}
    if all(defects.values()):
        raise not_for_recognition(graph.path, str(defects[guess]))
    raise UserError(
        f"{graph.path}: trying it on faces does not show which pixel values it takes, as with an untrained or a weak "
        f"model. Give {option('input_range')}: one of {', '.join(INPUT_RANGES)}. Most PyTorch exports take {CENTRED}."
    )


def _check_options(graph: OnnxGraph, input_range: str | None, channels: str | None) -> None:
    for name, value, known in (("input_range", input_range, INPUT_RANGES), ("channels", channels, CHANNELS)):
        if value is not None and value not in known:
            raise UserError(f"There is no {option(name, value)}. Choose from {', '.join(known)}.")
    if graph.only_pixels and input_range not in (None, PIXELS):
        raise UserError(
            f"{graph.path} needs no range, as its file settles that. Leave out {option('input_range', input_range)}."
        )
    if graph.only_pixels and channels == "bgr" and is_our_training(graph.path):
        raise UserError(f"{graph.path} takes RGB, whatever it started from. Leave out {option('channels', channels)}.")
    if graph.returns_norm and channels is None:
        raise UserError(
            f"{graph.path} returns a vector and its norm, like AdaFace's exports, most of which take BGR. "
            f"Give {option('channels', 'bgr')} or {option('channels', 'rgb')}."
        )


def choose_preprocessing(graph: OnnxGraph, run: Run, input_range: str | None, channels: str | None) -> Preprocessing:
    """What the user gave, and for the rest what the model shows. The colour order does not show."""
    _check_options(graph, input_range, channels)
    if graph.mark:
        return Preprocessing(input_range or graph.mark.input_range, channels or graph.mark.channels)
    order = channels or "rgb"
    if input_range or graph.only_pixels:
        return Preprocessing(input_range or PIXELS, order)
    preprocessing = Preprocessing(_tried_range(graph, run, order), order)
    message = f"{graph.path} is given {preprocessing}, after trying the range on faces."
    if channels is None:
        message += f" The colour order cannot be tried: if it takes BGR, give {option('channels', 'bgr')}."
    note(message)
    return preprocessing
