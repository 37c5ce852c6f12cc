"""One person under two names."""

import math
from dataclasses import dataclass

import numpy as np

from insightface_cb.gallery.scale import Scale, measure_scale
from insightface_cb.metrics.vectors import group_sums, unit

_OF_EXPECTED = 0.7  # the share of one person's expected similarity that a pair must reach
_PAST_CHANCE = 1.6  # STDs beyond the likest of so many Gaussian pairs, as faces have a heavier tail
_PARTNERS = 5  # for each identity; a thousand folders of one placeholder image would give half a million pairs
_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Double:
    """Two labels, the lower first, and the cosine between their centres."""

    first: int
    second: int
    cosine: float


@dataclass(frozen=True)
class Centres:
    """The mean of each label's unit vectors, and how many there are."""

    means: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, labels: np.ndarray, kept: np.ndarray | None = None) -> "Centres":
        counts = np.bincount(labels, kept)
        means = group_sums(features, labels, len(counts), kept, normalise=True)
        means /= np.maximum(counts, 1)[:, None]
        return cls(means, counts)

    def stretches(self, scale: Scale) -> np.ndarray:
        """Two centres' similarity is their product, less `scale.strangers`, times the stretch of each."""
        least = (1 - scale.strangers) / np.maximum(self.counts, 1)  # that of a folder of strangers
        squares = np.einsum("ij,ij->i", self.means, self.means) - scale.strangers
        return (np.maximum(squares, least) ** -0.5).astype(np.float32)

    def reliabilities(self, scale: Scale) -> np.ndarray:
        """The expected similarity of each centre to the person's true one."""
        own = max(scale.own, 1e-3)
        return np.sqrt(own / (own + (1 - own) / np.maximum(self.counts, 1)))


def beyond_chance(comparisons: int, scale: Scale) -> float:
    """A similarity that strangers are unlikely to reach once in so many comparisons."""
    return math.tanh((math.sqrt(2 * math.log(max(comparisons, 1))) + _PAST_CHANCE) * scale.std)


def doubles(centres: Centres, scale: Scale) -> list[Double]:
    """The pairs that are about as alike as two sets of one person's photos, the likest first."""
    means, count = centres.means, len(centres.means)
    stretches, reliabilities = centres.stretches(scale), centres.reliabilities(scale)
    least = beyond_chance(math.comb(count, 2), scale)
    height = max(1, min(_SCORES_AT_ONCE // count, 1024))
    found = []
    for top in range(0, count, height):
        scores = means[top : top + height] @ means[top:].T
        scores -= np.float32(scale.strangers)
        scores *= stretches[top:]
        scores[np.tril_indices(len(scores))] = -np.inf
        for row in np.flatnonzero(scores.max(axis=1) * stretches[top : top + height] >= least):
            first = top + int(row)
            similarities = scores[row] * stretches[first]
            needed = np.maximum(least, _OF_EXPECTED * reliabilities[first] * reliabilities[top:])
            partners = np.flatnonzero(similarities >= needed)
            for second in top + partners[np.argsort(-similarities[partners], kind="stable")[:_PARTNERS]]:
                one, other = unit(means[[first, second]])
                found.append(Double(first, int(second), float(one @ other)))
    return sorted(found, key=lambda double: -double.cosine)


def same_person(
    features: np.ndarray, labels: np.ndarray, kept: np.ndarray | None = None, scale: Scale | None = None
) -> list[Double]:
    """The pairs of labels that show one person, judged by the `kept` rows. The time is in the square of the people."""
    scale = scale or measure_scale(features, np.arange(len(labels)), labels)
    return doubles(Centres.of(features, labels, kept), scale)
