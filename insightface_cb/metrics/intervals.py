"""Paired 95% intervals over test items and over trainings.

A measure is a list of independent strata (test sets), each a matrix of seeds × items, and its value is the sum of the
strata's means. Two measures on the same items are paired by subtracting them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

Measure = list[np.ndarray]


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


def _interval(strata: Measure) -> Interval:
    """With seeds and items as crossed random effects, and Satterthwaite's degrees of freedom."""
    per_seed = by_seed(strata)
    estimate = float(per_seed.mean())
    terms = [(_variance_over_items(stratum), stratum.shape[1] - 1) for stratum in strata if stratum.shape[1] > 1]
    over_items = bool(terms)
    over_seeds = len(per_seed) > 1
    if over_seeds:
        terms.insert(0, (per_seed.var(ddof=1) / len(per_seed), len(per_seed) - 1))
    if not terms:
        return Interval(estimate, None, None, over_items=False, over_seeds=False)
    total = sum(variance for variance, _ in terms)
    freedom = total**2 / sum(variance**2 / count for variance, count in terms) if total > 0 else 1
    half = float(special.stdtrit(freedom, 0.975) * np.sqrt(total))
    return Interval(estimate, estimate - half, estimate + half, over_items, over_seeds)


def of_measure(measure: Measure, most: float) -> Interval:
    """The interval of a quantity from 0 to `most`, which is 100 for an accuracy in percent."""
    return _interval([stratum.astype(np.float64) for stratum in measure]).within(0, most)


def paired(first: Measure, second: Measure, most: float = np.inf) -> Interval:
    """The interval of first − second, where each is from 0 to `most`."""
    differences = [one.astype(np.float64) - other for one, other in zip(first, second, strict=True)]
    return _interval(differences).within(-most, most)
