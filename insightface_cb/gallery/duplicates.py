"""Duplicate identities: one person under two names."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.gallery.scale import Scale, measure_scale
from insightface_cb.metrics.vectors import group_sums, unit
from insightface_cb.system.progress import Progress

_OF_EXPECTED = 0.7  # the share of one person's expected similarity that a pair must reach
_PAST_CHANCE = 1.6  # STDs beyond the likest of so many Gaussian pairs, as faces have a heavier tail
_PARTNERS = 5  # for each identity; a thousand names for one placeholder image would give half a million pairs
_TILE = 1024  # identities on each side of a matrix product


@dataclass(frozen=True)
class DuplicatePair:
    """Two labels, the lower first, and the cosine between their centres."""

    first: int
    second: int
    cosine: float


@dataclass(frozen=True)
class Centres:
    """The mean of each label's unit vectors, and how many there are. A label with none is like nobody."""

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
        least = (1 - scale.strangers) / np.maximum(self.counts, 1)  # that of a mean of strangers
        squares = np.einsum("ij,ij->i", self.means, self.means) - scale.strangers
        return np.where(self.counts > 0, np.maximum(squares, least) ** -0.5, 0).astype(np.float32)

    def reliabilities(self, scale: Scale) -> np.ndarray:
        """The expected similarity of each centre to the person's true one."""
        own = max(scale.own, 1e-3)
        return np.sqrt(own / (own + (1 - own) / np.maximum(self.counts, 1)))


def beyond_chance(comparisons: int, scale: Scale) -> float:
    """A similarity that strangers are unlikely to reach once in so many comparisons."""
    return math.tanh((math.sqrt(2 * math.log(max(comparisons, 1))) + _PAST_CHANCE) * scale.std)


def _needed(expected: np.ndarray, least: float) -> np.ndarray:
    """The similarity from which two centres show one person, given what one person's would have."""
    return np.maximum(least, _OF_EXPECTED * expected)


def similarities(ones: Centres, others: Centres, scale: Scale) -> np.ndarray:
    """Of each of `ones` to each of `others`. Strangers' is 0 on average, under any model."""
    products = ones.means @ others.means.T - np.float32(scale.strangers)
    return products * np.outer(ones.stretches(scale), others.stretches(scale))


def alike(ones: Centres, others: Centres, scale: Scale, comparisons: int) -> np.ndarray:
    """Whether each of `ones` shows the same person as each of `others`, among so many comparisons in all."""
    expected = np.outer(ones.reliabilities(scale), others.reliabilities(scale))
    return similarities(ones, others, scale) >= _needed(expected, beyond_chance(comparisons, scale))


def _partners(
    firsts: np.ndarray, seconds: np.ndarray, reliabilities: np.ndarray, top: int, least: float
) -> Iterator[tuple[int, int]]:
    """The pairs that begin with a label in the tile from `top`. A similarity is a row of `firsts` times `seconds`."""
    found: dict[int, list[tuple[float, int]]] = {}
    for left in range(top, len(seconds), _TILE):
        tile = firsts @ seconds[left : left + _TILE].T
        if left == top:
            tile[np.tri(len(firsts), dtype=bool)] = -np.inf
        for row in np.flatnonzero(tile.max(axis=1) >= least).tolist():
            expected = reliabilities[top + row] * reliabilities[left : left + _TILE]
            columns = np.flatnonzero(tile[row] >= _needed(expected, least))
            columns = columns[np.argsort(-tile[row, columns], kind="stable")[:_PARTNERS]]
            found.setdefault(top + row, []).extend(zip(-tile[row, columns], left + columns, strict=True))
    for first in sorted(found):
        for _, second in sorted(found[first])[:_PARTNERS]:
            yield first, int(second)


def duplicate_pairs(centres: Centres, scale: Scale) -> list[DuplicatePair]:
    """The pairs that are about as alike as two sets of one person's photos, the likest first."""
    count, width = centres.means.shape
    stretches, reliabilities = centres.stretches(scale), centres.reliabilities(scale)
    least = beyond_chance(math.comb(count, 2), scale)
    # One more column takes the strangers' cosine off within the product, so that nothing else visits every pair.
    stretched = np.empty((count, width + 1), np.float32)
    np.multiply(centres.means, stretches[:, None], out=stretched[:, :width])
    stretched[:, width] = stretches
    progress = Progress("comparing identities", math.comb(count, 2), unit="pairs")
    pairs = []
    for top in range(0, count, _TILE):
        firsts = stretched[top : top + _TILE].copy()
        firsts[:, width] *= -scale.strangers
        for first, second in _partners(firsts, stretched, reliabilities, top, least):
            one, other = unit(centres.means[[first, second]])
            pairs.append(DuplicatePair(first, second, float(one @ other)))
        progress.advance(math.comb(count - top, 2) - math.comb(count - top - len(firsts), 2))
    return sorted(pairs, key=lambda pair: -pair.cosine)


def same_person(
    features: np.ndarray, labels: np.ndarray, kept: np.ndarray | None = None, scale: Scale | None = None
) -> list[DuplicatePair]:
    """The pairs of labels that show one person, judged by the `kept` rows. The time is in the square of the people."""
    scale = scale or measure_scale(features, np.arange(len(labels)), labels)
    return duplicate_pairs(Centres.of(features, labels, kept), scale)


def check_file_names(pairs: Sequence[DuplicatePair], identities: int, source: object) -> None:
    """For a flat folder, in which each file's name was taken for a person's: refuse if the faces say otherwise."""
    duplicated = len({label for pair in pairs for label in (pair.first, pair.second)})
    if len(pairs) > 1 and 3 * duplicated > identities:
        raise UserError(
            f"The file names in {source} do not say who is who: {duplicated:,} of its {identities:,} photos show "
            "someone who is there under another name too. Give each person a folder, or list the photos in a CSV "
            "with the columns identity and path."
        )
