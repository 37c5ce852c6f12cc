"""Sample a gallery again after a change, carrying over the people whom it did not touch."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from insightface_cb.gallery.methods.sampling import Sampled, Sampling, sample_identities
from insightface_cb.gallery.scale import Scale, canonical_order, scale_after_change
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit


@dataclass(frozen=True)
class Earlier:
    """What sampling gave before a change. The source rows of an untouched person have kept their order."""

    vectors: np.ndarray
    edges: np.ndarray  # the person with label p had the vectors from edges[p] to edges[p + 1]
    scale: Scale | None
    was: np.ndarray  # for each person now, their label then, or -1 if their photos changed
    clusters: np.ndarray  # for each source row now
    kept: np.ndarray


def untouched_labels(names: Sequence[Any], earlier_names: Sequence[Any], touched: set[Any]) -> np.ndarray:
    """`Earlier.was`."""
    was = {name: label for label, name in enumerate(earlier_names) if name not in touched}
    return np.array([was.get(name, -1) for name in names])


@dataclass(frozen=True)
class Resampling:
    """The work of sampling `features`, whose identities are `labels`."""

    features: np.ndarray
    labels: np.ndarray
    sampling: Sampling
    scale: Scale | None
    earlier: Earlier | None

    @classmethod
    def plan(
        cls, features: np.ndarray, labels: np.ndarray, sampling: Sampling, earlier: Earlier | None = None
    ) -> "Resampling":
        if not sampling.robust:
            return cls(features, labels, sampling, None, earlier)
        scale = scale_after_change(earlier.scale if earlier else None, features, labels)
        return cls(features, labels, sampling, scale, earlier if earlier and earlier.scale == scale else None)

    @property
    def stale(self) -> np.ndarray:
        """For each person, whether they must be sampled."""
        return self.earlier.was < 0 if self.earlier else np.ones(int(self.labels.max()) + 1, bool)

    def _carried(self, earlier: Earlier) -> Iterator[Sampled]:
        for label, (was, rows) in enumerate(zip(earlier.was.tolist(), rows_by_label(self.labels), strict=True)):
            if was < 0:
                continue
            if self.sampling.keeps_sources:  # the vectors go with the rows
                rows = rows[canonical_order(unit(self.features[rows]))]
            vectors = earlier.vectors[earlier.edges[was] : earlier.edges[was + 1]]
            yield Sampled(label, rows, earlier.clusters[rows], earlier.kept[rows], vectors)

    def __iter__(self) -> Iterator[Sampled]:
        """Everybody, by ascending label."""
        rows = np.flatnonzero(self.stale[self.labels])
        fresh = sample_identities(self.features, rows, self.labels[rows], self.sampling, scale=self.scale)
        carried = self._carried(self.earlier) if self.earlier else iter(())
        return iter(heapq.merge(fresh, carried, key=lambda one: one.label))
