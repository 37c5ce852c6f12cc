"""Trying a model on six stand-in faces, to see whether it is a recognition model at all.

A weak model must pass, so its accuracy is not judged. What is looked for is output that no embedding has, however
badly trained. The faces are ours, which makes the answer a property of the model, whatever photos the user brings.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.formats import images
from insightface_cb.specs import CROP

FEWEST_DIMENSIONS = 8
_SAME_VECTOR = 1e-4  # cosine distance
_FEW_DIRECTIONS = 3
_BEYOND_THEM = 0.005  # share of the variance
_SHIFT = 8  # pixels, down and to the right


def trial_faces() -> np.ndarray:
    """Aligned RGB crops of six people."""
    column = images.decode(Path(__file__).with_name("trial_faces.jpg").read_bytes())
    return column.reshape(-1, CROP, CROP, 3)


def not_for_recognition(model: Path, defect: str, remedy: str = "") -> UserError:
    return UserError(
        f"{model} does not tell faces apart: {defect}. "
        f"Give a face recognition model, and not one for attributes, landmarks or detection{remedy}."
    )


def _directions(vectors: np.ndarray) -> np.ndarray:
    """In float64, as the squares of a deep untrained network's numbers overflow float32."""
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _are_probabilities(vectors: np.ndarray) -> bool:
    shares = np.exp(vectors) if vectors.max() <= 0 else vectors  # a classifier may give their logarithms
    return bool(shares.min() >= 0 and np.allclose(shares.sum(axis=1), 1, atol=0.01))


def _come_in_pairs(deviations: np.ndarray) -> bool:
    """Whether each number moves with the next but one, and not so with the next: as in no, yes, no, yes, or x, y, x, y.

    An embedding's d numbers are in no order, so the two correlations differ by chance alone: by √(2 / d) at most.
    """
    columns = deviations / np.linalg.norm(deviations, axis=0).clip(min=1e-30)
    with_next = (columns[:, 1:] * columns[:, :-1]).sum(axis=0).mean()
    with_next_but_one = (columns[:, 2:] * columns[:, :-2]).sum(axis=0).mean()
    return bool(with_next_but_one - with_next > max(0.3, 6 / np.sqrt(columns.shape[1])))


def find_defect(embed: Callable[[np.ndarray], np.ndarray]) -> str | None:
    """Why the model's output cannot be an embedding of faces, or None if it can."""
    faces = trial_faces()
    vectors = embed(faces)
    if not (np.isfinite(vectors).all() and vectors.any(axis=1).all()):
        return "it gives NaN, infinity or only zeros"
    if _are_probabilities(vectors):
        return "it gives the probabilities of classes"

    directions = _directions(vectors)
    between_people = 1 - (directions @ directions.T)[~np.eye(len(faces), dtype=bool)].mean()
    if between_people < _SAME_VECTOR:
        return "it gives nearly the same vector for every face"

    deviations = directions - directions.mean(axis=0)
    variances = np.linalg.svd(deviations, compute_uv=False) ** 2
    if variances[_FEW_DIRECTIONS:].sum() < _BEYOND_THEM * variances.sum():
        return f"its {vectors.shape[1]:,} numbers measure at most {_FEW_DIRECTIONS} things, such as gender and age"
    if _come_in_pairs(deviations):
        return f"its {vectors.shape[1]:,} numbers come in pairs, like yes-or-no scores or points"

    if between_people < 0.1:  # all aligned faces have much the same landmarks
        shifted = np.pad(faces, ((0, 0), (_SHIFT, 0), (_SHIFT, 0), (0, 0)), "edge")[:, :CROP, :CROP]
        by_shifting = 1 - (_directions(embed(shifted)) * directions).sum(axis=1).mean()
        if by_shifting > 1.5 * between_people:
            return "its numbers show where a face is, more than whose it is"
    return None
