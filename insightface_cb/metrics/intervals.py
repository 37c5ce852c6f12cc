"""Paired 95% intervals over test items and over trainings.

A measure is a list of independent strata (test sets), each a matrix of seeds × items, and its value is the sum of the
strata's means. Two measures on the same items are paired by subtracting them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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


def paired(first: Measure, second: Measure) -> Interval:
    """The interval of first − second, with seeds and items as crossed random effects and Satterthwaite's freedom."""
    strata = [one.astype(np.float64) - other for one, other in zip(first, second, strict=True)]
    seeds, per_seed = len(strata[0]), by_seed(strata)
    terms = [(per_seed.var(ddof=1) / seeds, seeds - 1)] if seeds > 1 else []
    for stratum in (stratum for stratum in strata if stratum.shape[1] > 1):
        items = stratum.shape[1]
        variance = stratum.mean(axis=0).var(ddof=1) / items
        if seeds > 1:  # noise of one seed on one item shows in both margins: count it once
            residual = stratum - stratum.mean(axis=0) - stratum.mean(axis=1, keepdims=True) + stratum.mean()
            variance = max(variance - (residual**2).sum() / ((seeds - 1) * (items - 1) * seeds * items), 0)
        terms.append((variance, items - 1))
    estimate, over_items = float(per_seed.mean()), len(terms) > (seeds > 1)
    if not terms:
        return Interval(estimate, None, None, False, False)
    total = sum(variance for variance, _ in terms)
    freedom = total**2 / sum(variance**2 / count for variance, count in terms) if total > 0 else 1
    half = float(special.stdtrit(freedom, 0.975) * np.sqrt(total))
    return Interval(estimate, estimate - half, estimate + half, over_items, seeds > 1)
