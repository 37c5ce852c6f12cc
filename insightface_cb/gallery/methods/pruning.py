"""Sampling by pruning (section 2.2): cluster one identity's vectors by mean shift, and drop the small clusters."""

from collections.abc import Iterator

import numpy as np

from insightface_cb.gallery.search import nearest

_MAX_STEPS, _SETTLED = 300, 1e-3  # scikit-learn's
_AT_ONCE = 1 << 24  # distances


def _squares(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)


def _spans(rows: int, columns: int) -> Iterator[slice]:
    height = max(1, _AT_ONCE // columns)
    return (slice(top, top + height) for top in range(0, rows, height))


def _within(centres: np.ndarray, points: np.ndarray, radius: float) -> np.ndarray:
    """For each centre, a row of bits: which points lie within `radius` of it."""
    reach, half = (_squares(centres) - np.float32(radius**2)) / 2, _squares(points) / 2
    spans = _spans(len(centres), len(points))
    return np.concatenate([np.packbits(centres[span] @ points.T - half >= reach[span, None], axis=1) for span in spans])


def _modes(points: np.ndarray, bandwidth: float) -> list[tuple[int, np.ndarray]]:
    """Where the seeds settle, each place with its number of neighbours.

    Every point is a seed and all move at once. Seeds with the same neighbours have the same future, so they merge.
    """
    modes: dict[bytes, tuple[int, np.ndarray]] = {}
    centres = points
    for step in range(_MAX_STEPS + 1):
        distinct: dict[bytes, int] = {}
        group = np.array(
            [distinct.setdefault(row.tobytes(), len(distinct)) for row in _within(centres, points, bandwidth)]
        )
        keys = list(distinct)
        bits = np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1)
        means, counts = np.empty((len(keys), points.shape[1]), np.float32), np.empty(len(keys), np.float32)
        for span in _spans(len(keys), len(points)):
            members = np.unpackbits(bits[span], axis=1, count=len(points)).astype(np.float32)
            counts[span] = members.sum(axis=1)
            means[span] = members @ points / np.maximum(counts[span, None], 1)
        settled = (_squares(means[group] - centres) <= (_SETTLED * bandwidth) ** 2) | (step == _MAX_STEPS)
        modes.update({keys[at]: (int(counts[at]), means[at]) for at in set(group[settled].tolist()) if counts[at]})
        moving = np.unique(group[~settled])
        centres = means[moving[counts[moving] > 0]]
        if not len(centres):
            break
    return list(modes.values())


def mean_shift(vectors: np.ndarray, bandwidth: float) -> np.ndarray:
    """Each vector's cluster under a flat kernel, numbered as scikit-learn's `MeanShift` does: densest mode first."""
    points = np.asarray(vectors, np.float32)
    if len(points) == 1:
        return np.zeros(1, np.int64)
    modes = sorted(_modes(points, bandwidth), key=lambda mode: (mode[0], mode[1].tolist()), reverse=True)
    centres = np.array([centre for _, centre in modes])
    near, hidden, kept = _within(centres, centres, bandwidth), np.zeros(len(centres), np.uint8), []
    for at in range(len(centres)):
        if not hidden[at]:
            kept.append(at)
            hidden |= np.unpackbits(near[at], count=len(centres))
    return nearest(centres[kept], points)[0] if len(kept) > 1 else np.zeros(len(points), np.int64)


def survivors(clusters: np.ndarray, ratio: float) -> np.ndarray:
    """Which vectors are in a cluster of at least `ratio` × the largest. At 1, just one: the first of the largest."""
    sizes = np.bincount(clusters)
    return clusters == sizes.argmax() if ratio >= 1 else sizes[clusters] >= ratio * sizes.max() - 1e-9


def prune(vectors: np.ndarray, bandwidth: float = 0.9, ratio: float = 1.0) -> np.ndarray:
    """Which of one identity's unit vectors to keep."""
    return survivors(mean_shift(vectors, bandwidth), ratio)
