"""Paired intervals over test items and over trainings.

A measure is a list of independent strata (test sets), each a matrix of seeds × items, and its value is the sum of the
strata's means. Two measures on the same items are paired by subtracting them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

Measure = list[np.ndarray]
_Term = tuple[float, int]  # a part of an estimate's variance, and its degrees of freedom
LEVEL = 0.95
MOST_SEEDS = 1000  # that `seeds_needed` tries
_POWER = 0.8


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float | None  # None when there is one seed and no items, so that nothing shows the noise
    high: float | None
    over_items: bool
    over_seeds: bool

    def within(self, least: float, most: float) -> "Interval":
        """Without the values that the quantity cannot take. It covers the truth exactly as often."""
        if self.low is None or self.high is None:
            return self
        return replace(self, low=max(self.low, least), high=min(self.high, most))


def by_seed(measure: Measure) -> np.ndarray:
    return np.sum([stratum.mean(axis=1) for stratum in measure], axis=0)


def average(measures: Sequence[Measure]) -> Measure:
    return [stratum / len(measures) for measure in measures for stratum in measure]


def pooled(measures: Sequence[Measure]) -> Measure:
    """The mean of measures on the same items. Unlike `average`, it counts each item once."""
    return [np.mean(strata, axis=0, dtype=np.float64) for strata in zip(*measures, strict=True)]


def spread(measures: Sequence[Measure]) -> Measure:
    """The population STD of several measures, linear in their items around the observed values (the delta method)."""
    values = np.array([by_seed(measure) for measure in measures])
    weights = (values - values.mean(axis=0)) / np.maximum(len(measures) * values.std(axis=0), 1e-12)
    return [stratum * weight[:, None] for measure, weight in zip(measures, weights, strict=True) for stratum in measure]


def clustered(hits: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    """One item for each cluster, with the mean of `hits`: for trials that share a person, so are not independent."""
    _, cluster, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    rate = hits.mean()
    return rate + (np.bincount(cluster, hits) - rate * sizes) / sizes.mean()


def _variance_over_items(stratum: np.ndarray) -> float:
    """Of the stratum's mean. One seed's noise on one item shows over the seeds too, and is counted there."""
    seeds, items = stratum.shape
    variance = stratum.mean(axis=0).var(ddof=1) / items
    if seeds > 1:
        residual = stratum - stratum.mean(axis=0) - stratum.mean(axis=1, keepdims=True) + stratum.mean()
        variance -= (residual**2).sum() / ((seeds - 1) * (items - 1) * seeds * items)
    return float(max(variance, 0))


def _item_terms(strata: Measure) -> list[_Term]:
    return [(_variance_over_items(stratum), stratum.shape[1] - 1) for stratum in strata if stratum.shape[1] > 1]


def _errors(terms: Sequence[_Term], quantile: float) -> float:
    """The standard error times Student's quantile, with Satterthwaite's degrees of freedom."""
    total = sum(variance for variance, _ in terms)
    freedom = total**2 / sum(variance**2 / count for variance, count in terms) if total > 0 else 1
    return float(special.stdtrit(freedom, quantile) * np.sqrt(total))


def _half_width(terms: Sequence[_Term], level: float, seeds: int) -> float:
    """Satterthwaite's is too narrow where a few seeds happen to agree, which matters with two, and far in the tail.

    There each term gets its own quantile, which is Banerjee's interval and errs on the wide side.
    """
    quantile = (1 + level) / 2
    if level > LEVEL or seeds == 2:
        return float(np.linalg.norm([_errors([term], quantile) for term in terms]))
    return _errors(terms, quantile)


def _interval(strata: Measure, level: float = LEVEL) -> Interval:
    """With seeds and items as crossed random effects."""
    per_seed = by_seed(strata)
    estimate = float(per_seed.mean())
    terms = _item_terms(strata)
    over_items = bool(terms)
    over_seeds = len(per_seed) > 1
    if over_seeds:
        terms.insert(0, (per_seed.var(ddof=1) / len(per_seed), len(per_seed) - 1))
    if not terms:
        return Interval(estimate, None, None, over_items=False, over_seeds=False)
    half = _half_width(terms, level, len(per_seed))
    return Interval(estimate, estimate - half, estimate + half, over_items, over_seeds)


def of_measure(measure: Measure, most: float) -> Interval:
    """The interval of a quantity from 0 to `most`, which is 100 for an accuracy in percent."""
    return _interval([stratum.astype(np.float64) for stratum in measure]).within(0, most)


def _difference(first: Measure, second: Measure) -> Measure:
    return [one.astype(np.float64) - other for one, other in zip(first, second, strict=True)]


def paired(first: Measure, second: Measure, most: float = np.inf, level: float = LEVEL) -> Interval:
    """The interval of first − second, where each is from 0 to `most`."""
    return _interval(_difference(first, second), level).within(-most, most)


def corrected_level(count: int) -> float:
    """Bonferroni's: `count` intervals of this level all hold together as often as a single one of `LEVEL`."""
    return 1 - (1 - LEVEL) / max(count, 1)


def seeds_needed(first: Measure, second: Measure, effect: float, level: float = LEVEL) -> int | None:
    """The fewest seeds that resolve a true difference of `effect` in four runs of five, at the noise of these seeds.

    None if `MOST_SEEDS` would not. More seeds do not lessen the noise of the test items.
    """
    strata = _difference(first, second)
    over_items = _item_terms(strata)
    of_one_seed = by_seed(strata).var(ddof=1)
    for seeds in range(2, MOST_SEEDS + 1):
        terms = [(of_one_seed / seeds, seeds - 1), *over_items]
        if _half_width(terms, level, seeds) + _errors(terms, _POWER) <= effect:
            return seeds
    return None
