"""Exact nearest neighbours by Euclidean distance, in blocks on BLAS.

Generated vectors and means are shorter than 1, so the largest dot product is not the nearest vector.
"""

import numpy as np

_PROBES_AT_ONCE, _SCORES_AT_ONCE = 1024, 1 << 20


def half_squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors) / 2


def nearest(
    vectors: np.ndarray, probes: np.ndarray, halves: np.ndarray | None = None, skip: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each probe, its nearest row of `vectors` and the distance to it.

    `halves` is `half_squares(vectors)`, if at hand. Probe i does not see the rows from `skip[i, 0]` to `skip[i, 1]`.
    """
    halves = half_squares(vectors) if halves is None else halves
    rows, distances = np.zeros(len(probes), np.int64), np.empty(len(probes), np.float32)
    for top in range(0, len(probes), _PROBES_AT_ONCE):
        span = slice(top, top + _PROBES_AT_ONCE)
        block, width = probes[span], _SCORES_AT_ONCE // len(probes[span])
        best, each = np.full(len(block), -np.inf, np.float32), np.arange(len(block))
        for start in range(0, len(vectors), width):
            scores = block @ vectors[start : start + width].T
            scores -= halves[start : start + width]
            if skip is not None:
                for at in np.flatnonzero((skip[span, 0] < start + width) & (skip[span, 1] > start)):
                    scores[at, slice(*np.maximum(skip[top + at] - start, 0))] = -np.inf
            columns = scores.argmax(axis=1)
            better = scores[each, columns] > best
            best[better], rows[span][better] = scores[each, columns][better], start + columns[better]
        distances[span] = np.linalg.norm(block - vectors[rows[span]], axis=1)  # without the products' cancellation
    return rows, distances
