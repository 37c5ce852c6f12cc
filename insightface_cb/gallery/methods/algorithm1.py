"""Sampling by generating: the paper's Algorithm 1, with its names.

Every distance here is squared. A sample is a blend of two vectors and the mean, so its distances follow from theirs,
and the loop never needs the sample itself.
"""

import numpy as np

_EPSILON = 1e-5  # the paper's ε: well above float32's rounding
_GRAM_UP_TO = 2048


class _Distances:
    """From each of one identity's vectors to all of them, and from their mean."""

    def __init__(self, points: np.ndarray, mean: np.ndarray) -> None:
        self._points = points
        self._gram = points @ points.T if len(points) <= _GRAM_UP_TO else None
        self._squares = np.einsum("ij,ij->i", points, points, dtype=np.float64)
        self.from_mean = self._squares + float(mean @ mean) - 2 * (points @ mean)

    def from_vector(self, index: int) -> np.ndarray:
        products = self._points @ self._points[index] if self._gram is None else self._gram[index]
        distances: np.ndarray = self._squares + self._squares[index] - 2 * products
        distances[index] = 0
        return distances


def _from_blend(from_a: np.ndarray, from_b: np.ndarray, a_to_b: float, share: float) -> np.ndarray:
    """The distances from the point that lies `share` of the way from a to b (Stewart's theorem)."""
    return (1 - share) * from_a + share * from_b - share * (1 - share) * a_to_b


def _furthest(distances: np.ndarray, among: np.ndarray) -> int:
    return int(np.where(among, distances, -np.inf).argmax())


def _longest_move(from_a: np.ndarray, from_b: np.ndarray, a_to_b: float, reach: float) -> float:
    """The largest share of the way from a to b at which all these distances are still within `reach`."""
    if a_to_b <= _EPSILON:
        return 0.0
    slopes = (from_b - from_a - a_to_b) / 2  # a distance is from_a + 2·slope·share + a_to_b·share²
    room = np.maximum(reach - from_a, 0)
    return min(1.0, float((np.sqrt(slopes**2 + a_to_b * room) - slopes).min()) / a_to_b)


def generate(vectors: np.ndarray, radius: float = 0.7) -> np.ndarray:
    """Centres of spheres of `radius` that cover one identity's unit vectors: the paper's S.

    They lie inside the unit sphere and must stay there: pushed back onto it, a centre could lose the vectors that it
    covers.
    """
    points = np.asarray(vectors, np.float32)
    reach = radius**2 - _EPSILON
    left = np.ones(len(points), bool)  # D
    samples = []  # S
    v_init = points.mean(axis=0)
    distances = _Distances(points, v_init)
    from_init = distances.from_mean
    v_1 = _furthest(from_init, left)
    while left.any():
        from_1 = distances.from_vector(v_1)
        i_0 = left & (from_1 <= 4 * (reach - _EPSILON))  # within 2r − ε
        v_2 = _furthest(from_1, i_0)

        # v_m = mean(v_1, v_2)
        from_m = _from_blend(from_1, distances.from_vector(v_2), from_1[v_2], 0.5)
        m_to_init = float(_from_blend(from_init[v_1], from_init[v_2], from_1[v_2], 0.5))
        i_1 = left & (from_m < reach)
        i_1[[v_1, v_2]] = True  # whatever the rounding, so that every round takes a vector

        # Move v_m toward v_init while it covers I_1
        share = _longest_move(from_m[i_1], from_init[i_1], m_to_init, reach)
        from_m = _from_blend(from_m, from_init, m_to_init, share)
        samples.append((v_1, v_2, share))

        i_2 = i_1 | (from_m < reach + _EPSILON / 2)
        left &= ~i_2
        v_1 = _furthest(from_m, left)
    firsts, seconds, shares = map(np.array, zip(*samples, strict=True))
    middles = (points[firsts] + points[seconds]) / 2
    return middles + shares[:, None].astype(np.float32) * (v_init - middles)
