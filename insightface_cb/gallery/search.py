"""Exact nearest neighbours by Euclidean distance, in blocks on BLAS, or through faiss where that measured faster.

Generated vectors and means are shorter than 1, so the largest dot product is not the nearest vector.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from insightface_cb.system.hardware import cores

_PROBES_AT_ONCE, _SCORES_AT_ONCE = 1024, 1 << 20
_LARGE = 50_000  # vectors; a smaller gallery is searched too quickly for the choice of way to matter
_FAISS_IS_FASTER = range(2, 256)  # probes
blas = cache(ThreadpoolController)


def half_squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors) / 2


def _rows(vectors: np.ndarray, halves: np.ndarray, probes: np.ndarray, skip: np.ndarray | None) -> np.ndarray:
    each, width = np.arange(len(probes)), _SCORES_AT_ONCE // len(probes)
    best, rows = np.full(len(probes), -np.inf, np.float32), np.zeros(len(probes), np.int64)
    for start in range(0, len(vectors), width):
        scores = probes @ vectors[start : start + width].T
        scores -= halves[start : start + width]
        if skip is not None:
            for at in np.flatnonzero((skip[:, 0] < start + width) & (skip[:, 1] > start)):
                scores[at, slice(*np.maximum(skip[at] - start, 0))] = -np.inf
        columns = scores.argmax(axis=1)
        better = scores[each, columns] > best
        best[better], rows[better] = scores[each, columns][better], start + columns[better]
    return rows


def nearest(
    vectors: np.ndarray, probes: np.ndarray, halves: np.ndarray | None = None, skip: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each probe, its nearest row of `vectors` and the distance to it.

    `halves` is `half_squares(vectors)`, if at hand. Probe i does not see the rows from `skip[i, 0]` to `skip[i, 1]`.
    """
    threads = max(1, min(cores(), len(probes) // 128)) if len(vectors) >= _LARGE else 1
    known = half_squares(vectors) if halves is None else halves
    height = min(_PROBES_AT_ONCE, -(-len(probes) // threads))
    by_faiss = len(vectors) >= _LARGE and len(probes) in _FAISS_IS_FASTER and skip is None

    def search(span: slice) -> tuple[np.ndarray, np.ndarray]:
        if by_faiss:
            import faiss

            rows = faiss.knn(probes[span], vectors, 1)[1][:, 0]
        else:
            rows = _rows(vectors, known, probes[span], None if skip is None else skip[span])
        return rows, np.linalg.norm(probes[span] - vectors[rows], axis=1)  # without the products' cancellation

    spans = [slice(top, top + height) for top in range(0, len(probes), height)]
    if threads == 1:
        found = list(map(search, spans))
    else:  # a block for each core keeps them busy between the products too
        with blas().limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
            found = list(pool.map(search, spans))
    return np.concatenate([rows for rows, _ in found]), np.concatenate([distances for _, distances in found])


def _best_people(
    vectors: np.ndarray, halves: np.ndarray, edges: np.ndarray, probes: np.ndarray, count: int
) -> np.ndarray:
    """(probes, count) labels, in no order. Person p has the rows from `edges[p]` to `edges[p + 1]`."""
    best = np.empty((len(probes), 0), np.float32)
    people = np.empty((len(probes), 0), np.int64)
    first = 0
    while first < len(edges) - 1:
        fitting = int(np.searchsorted(edges, edges[first] + _SCORES_AT_ONCE // len(probes), side="right")) - 1
        last = max(fitting, first + 1)
        rows = slice(edges[first], edges[last])
        scores = probes @ vectors[rows].T
        scores -= halves[rows]
        if scores.shape[1] > last - first:
            scores = np.maximum.reduceat(scores, edges[first:last] - edges[first], axis=1)
        best = np.hstack([best, scores])
        people = np.hstack([people, np.broadcast_to(np.arange(first, last), scores.shape)])
        if best.shape[1] > count:
            columns = np.argpartition(best, -count, axis=1)[:, -count:]
            best = np.take_along_axis(best, columns, axis=1)
            people = np.take_along_axis(people, columns, axis=1)
        first = last
    return people


def nearest_people(
    vectors: np.ndarray, halves: np.ndarray, edges: np.ndarray, probes: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each probe, the nearest row of each of its `count` nearest people and the distance to it, nearest first.

    Person p has the rows from `edges[p]` to `edges[p + 1]`.
    """
    blocks = (probes[top : top + _PROBES_AT_ONCE] for top in range(0, len(probes), _PROBES_AT_ONCE))
    people = np.concatenate([_best_people(vectors, halves, edges, block, count) for block in blocks])
    distances = np.empty(people.shape, np.float32)
    rows = edges[people]
    for (at, place), person in np.ndenumerate(people):
        each = np.linalg.norm(vectors[edges[person] : edges[person + 1]] - probes[at], axis=1)
        rows[at, place] += each.argmin()
        distances[at, place] = each.min()
    order = np.lexsort((rows, distances))
    return np.take_along_axis(rows, order, axis=1), np.take_along_axis(distances, order, axis=1)
