"""A sampled gallery in memory: build it, calibrate it, and ask it who someone is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.gallery.sampling import Sampling, sample_identities
from insightface_cb.gallery.search import half_squares, nearest
from insightface_cb.metrics.open_set import threshold_at
from insightface_cb.metrics.vectors import check_features, unit

DEFAULT_FPIR = 0.01
_MIN_IDENTITIES, _MAX_PROBES = 10, 50_000
_AT_ONCE = 1 << 14


def labelled(features: np.ndarray, identities: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """Checked features, the sorted distinct identities, and each row's position among them."""
    features = np.asanyarray(features)
    check_features(features, "features")
    if len(identities) != len(features):
        raise UserError(f"There are {len(features):,} vectors and {len(identities):,} identities. Give one for each.")
    names, labels = np.unique(np.asarray(identities), return_inverse=True)
    return features, names.tolist(), labels


@dataclass
class Gallery:
    """`vectors[i]` stands for `names[labels[i]]`, with ascending labels. The sources are what it was built from."""

    names: list[Any]
    labels: np.ndarray
    vectors: np.ndarray
    sampling: Sampling
    sources: np.ndarray = field(repr=False)
    source_labels: np.ndarray = field(repr=False)
    kept: np.ndarray = field(repr=False)  # for each source vector, False if it was pruned
    thresholds: dict[float, float] = field(default_factory=dict)  # by FPIR, as far as calibrated

    @classmethod
    def build(
        cls, features: np.ndarray, identities: Sequence[Any] | np.ndarray, method: str = "prungen", **options: Any
    ) -> "Gallery":
        """From N × d features of any length and their N identities. The options are `Sampling`'s."""
        features, names, source_labels = labelled(features, identities)
        sampling, kept, parts = Sampling(method, **options), np.ones(len(features), bool), []
        for one in sample_identities(features, np.arange(len(features)), source_labels, sampling):
            kept[one.rows] = one.kept
            parts.append(one.vectors)
        labels = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        return cls(names, labels, np.concatenate(parts), sampling, features, source_labels, kept)

    @cached_property
    def _halves(self) -> np.ndarray:
        return half_squares(self.vectors)

    def search(self, probes: np.ndarray, source: object = "probes") -> tuple[np.ndarray, np.ndarray]:
        """Each probe's nearest label and its distance. `source` names the probes in an error."""
        probes = np.atleast_2d(probes)
        check_features(probes, source)
        if probes.shape[1] != self.vectors.shape[1]:
            raise UserError(
                f"The vectors of {source} have {probes.shape[1]} dimensions and the gallery's {self.vectors.shape[1]}. "
                "Embed both with one model."
            )
        blocks = (unit(probes[start : start + _AT_ONCE]) for start in range(0, len(probes), _AT_ONCE))
        rows, distances = map(
            np.concatenate, zip(*(nearest(self.vectors, b, self._halves) for b in blocks), strict=True)
        )
        return self.labels[rows], distances

    def _held_out(self, count: int) -> np.ndarray:
        """Up to `count` source rows, a round of one for each identity at a time, that pruning would keep.

        A wrongly labelled photo may show someone else who is in the gallery, and so is no stranger.
        """
        rng = np.random.default_rng(0)
        rows = np.flatnonzero(np.isin(self.source_labels, rng.permutation(len(self.names))[:count]) & self.kept)
        labels = self.source_labels[rows]
        if not self.sampling.prunes:
            rows = _rounds(rows, labels, rng)[: 20 * count]
            pruning = Sampling("prunsgl", self.sampling.bandwidth)
            sampled = sample_identities(self.sources, rows, self.source_labels[rows], pruning)
            rows = np.concatenate([one.rows[one.kept] for one in sampled])
        return _rounds(rows, self.source_labels[rows], rng)[:count]

    def calibrate(self, fpir: float = DEFAULT_FPIR) -> float:
        """The threshold that names at most the share `fpir` of strangers.

        The strangers are a bounded sample of the gallery's own people, each searched for with their identity held out.
        """
        if not 1 / _MAX_PROBES <= fpir < 1:
            raise UserError(f"The FPIR must be from {1 / _MAX_PROBES:g} to below 1. For a lower one, give --threshold.")
        if fpir not in self.thresholds:
            rows, threshold = self._held_out(min(max(5000, round(50 / fpir)), _MAX_PROBES)), None
            if len(self.names) >= _MIN_IDENTITIES:
                own = self.source_labels[rows]
                skip = np.column_stack([np.searchsorted(self.labels, own), np.searchsorted(self.labels, own + 1)])
                threshold = threshold_at(nearest(self.vectors, unit(self.sources[rows]), self._halves, skip)[1], fpir)
            if threshold is None:
                raise UserError(
                    f"There is too little to calibrate on: an FPIR of {fpir:g} needs {np.ceil(1 / fpir):,.0f} vectors "
                    f"of {_MIN_IDENTITIES} identities, and there are {len(rows):,} of {len(self.names):,}. "
                    "Give --threshold, a distance from 0 to 2."
                )
            self.thresholds[fpir] = threshold
        return self.thresholds[fpir]

    def identify(
        self, probes: np.ndarray, threshold: float | None = None, fpir: float = DEFAULT_FPIR, source: object = "probes"
    ) -> tuple[list[Any], np.ndarray]:
        """Each probe's identity, or None unless its distance is strictly below the threshold, and that distance."""
        labels, distances = self.search(probes, source)
        known = distances < (self.calibrate(fpir) if threshold is None else threshold)
        return [self.names[label] if sure else None for label, sure in zip(labels, known, strict=True)], distances

    def to_faiss(self) -> Any:
        """An exact faiss index whose ids are positions in `names`. It takes unit probes, and squares its distances."""
        import faiss

        index = faiss.IndexIDMap(faiss.IndexFlatL2(self.vectors.shape[1]))
        index.add_with_ids(np.ascontiguousarray(self.vectors), self.labels.astype(np.int64))
        return index


def _rounds(rows: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`rows` in random order, with every identity's first before any identity's second, and so on."""
    order = np.lexsort((rng.random(len(rows)), labels))
    place = np.arange(len(rows)) - np.searchsorted(labels[order], labels[order])
    return rows[order[np.lexsort((rng.random(len(rows)), place))]]
