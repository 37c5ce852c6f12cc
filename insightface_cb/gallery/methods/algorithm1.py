"""Sampling by generating: the paper's Algorithm 1."""

import numpy as np

_MARGIN = 1e-5  # the paper's ε, on squared distances: well above float32's rounding
_GRAM_UP_TO = 2048


def generate(vectors: np.ndarray, radius: float = 0.7) -> np.ndarray:
    """Centres of spheres of `radius` that cover one identity's unit vectors.

    They lie inside the unit sphere and must stay there: pushed back onto it, a centre could lose the vectors that it
    covers. Each is a blend of two vectors and the mean, so the loop needs only products that involve those.
    """
    points = np.asarray(vectors, np.float32)
    gram = points @ points.T if len(points) <= _GRAM_UP_TO else None
    mean = points.mean(axis=0)
    squares, with_mean = np.einsum("ij,ij->i", points, points, dtype=np.float64), (points @ mean).astype(np.float64)
    mean_square, reach = float(mean @ mean), radius**2 - _MARGIN

    def products(index: int) -> np.ndarray:
        return (points @ points[index] if gram is None else gram[index]).astype(np.float64)

    left, blends = np.ones(len(points), bool), []
    away = squares - 2 * with_mean  # orders the points by their distance from the mean
    while left.any():
        first = int(np.where(left, away, -np.inf).argmax())
        with_first = products(first)
        apart = squares + squares[first] - 2 * with_first
        apart[first] = 0
        second = int(np.where(left & (apart <= max(4 * (reach - _MARGIN), 0)), apart, -np.inf).argmax())
        with_middle = (with_first + products(second)) / 2
        middle_square = (with_middle[first] + with_middle[second]) / 2
        middle_mean = (with_mean[first] + with_mean[second]) / 2
        away = squares + middle_square - 2 * with_middle
        inliers = left & (away < reach)
        inliers[[first, second]] = True  # so that every round takes at least one point
        # A share t of the way to the mean, a point's squared distance is away + 2·slope·t + length·t².
        length = mean_square + middle_square - 2 * middle_mean
        slope = middle_mean - middle_square - with_mean + with_middle
        share = 0.0
        if length > _MARGIN:
            room = np.maximum(reach - away[inliers], 0)
            share = min(1.0, float(((np.sqrt(slope[inliers] ** 2 + length * room) - slope[inliers]) / length).min()))
        away = away + 2 * slope * share + length * share**2
        left &= ~inliers & (away >= reach + _MARGIN / 2)
        blends.append((first, second, share))
    firsts, seconds, shares = map(np.array, zip(*blends, strict=True))
    middles = (points[firsts] + points[seconds]) / 2
    return middles + shares[:, None].astype(np.float32) * (mean - middles)
