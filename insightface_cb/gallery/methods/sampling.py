"""The paper's six methods and ours, for one identity and for a whole gallery on all cores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
from joblib import Parallel, delayed

from insightface_cb.errors import UserError, option
from insightface_cb.gallery.methods.algorithm1 import generate
from insightface_cb.gallery.methods.pruning import mean_shift, survivors
from insightface_cb.gallery.methods.robust import REASONS, judge
from insightface_cb.gallery.scale import Scale, canonical_order, measure_scale
from insightface_cb.gallery.search import blas
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import check_features, unit
from insightface_cb.specs import ALL_GALLERY_METHODS, DEFAULT_GALLERY_METHOD
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import Progress

MAX_PER_IDENTITY = 50_000  # all but Raw and Sgl take time in the square of this
_ROWS_PER_JOB, _WORTH_PROCESSES = 8192, 100_000
T = TypeVar("T")


@dataclass(frozen=True)
class Sampling:
    """The defaults are the paper's, tuned for a 512-d ArcFace ResNet-100. `tune` finds them for another model.

    Our own method, "robust", has no use for the parameters.
    """

    method: str = "prungen"
    bandwidth: float = 0.9
    radius: float = 0.7
    prune_ratio: float = 1.0
    renormalise: bool = False  # scale means and generated vectors to length 1 afterwards, which the paper does not

    def __post_init__(self) -> None:
        if self.method not in ALL_GALLERY_METHODS:
            raise UserError(f"There is no method {self.method!r}. Choose from {', '.join(ALL_GALLERY_METHODS)}.")
        if not (0.01 <= self.bandwidth < np.inf and 0.01 <= self.radius < np.inf and 0 <= self.prune_ratio <= 1):
            raise UserError("The bandwidth and the radius must be at least 0.01, and the prune ratio from 0 to 1.")

    @classmethod
    def chosen(cls, method: str | None = None, **options: Any) -> "Sampling":
        """What a user means: our method by default, but PrunGen if one of its parameters is given."""
        parameters = [name for name in ("bandwidth", "radius", "prune_ratio") if name in options]
        if method is None:
            method = "prungen" if parameters else DEFAULT_GALLERY_METHOD
        if method == DEFAULT_GALLERY_METHOD and parameters:
            raise UserError(
                f"The method {method} has no {option(parameters[0])}. "
                f"Leave that out, or give {option('method', 'prungen')}."
            )
        return cls(method, **options)

    @property
    def robust(self) -> bool:
        return self.method == DEFAULT_GALLERY_METHOD

    @property
    def prunes(self) -> bool:
        return self.method.startswith("prun")

    @property
    def keeps_sources(self) -> bool:
        return self.method.endswith("raw")

    @property
    def generates(self) -> bool:
        return self.method.endswith("gen")

    @property
    def compares_pairs(self) -> bool:
        return self.robust or self.prunes or self.generates

    def __str__(self) -> str:
        words = [ALL_GALLERY_METHODS[self.method]]
        if self.prunes:
            words += [f"b={self.bandwidth:g}", f"pr={self.prune_ratio:g}"]
        if self.generates:
            words.append(f"r={self.radius:g}")
        return " ".join(words)


@dataclass(frozen=True)
class Sampled:
    """One identity. `clusters` and `kept` go with `rows`; under Raw and PrunRaw, `vectors` goes with the kept ones.

    Under our method, `clusters` holds each photo's `robust.Verdict`. It alone finds an identity `contested`: no
    person clearly has the most of its photos, so a probe that matches it gets no name.
    """

    label: int
    rows: np.ndarray
    clusters: np.ndarray
    kept: np.ndarray
    vectors: np.ndarray
    contested: bool = False


def labelled(features: np.ndarray, identities: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """Checked features, the sorted distinct identities, and each row's position among them."""
    features = np.asanyarray(features)
    check_features(features, "features")
    if len(identities) != len(features):
        raise UserError(f"There are {len(features):,} vectors and {len(identities):,} identities. Give one for each.")
    names, labels = np.unique(np.asarray(identities), return_inverse=True)
    return features, names.tolist(), labels


def why_dropped(sampling: Sampling, one: Sampled) -> list[str]:
    """A reason for each of `one.rows[~one.kept]`."""
    dropped = one.clusters[~one.kept]
    if sampling.robust:
        return [REASONS[verdict] for verdict in dropped.tolist()]
    sizes = np.bincount(one.clusters)
    largest = sizes.max()
    return [
        f"in a cluster of {size}; " + ("another as large is kept" if size == largest else f"the largest has {largest}")
        for size in sizes[dropped].tolist()
    ]


def _at(values: np.ndarray | None, places: np.ndarray) -> np.ndarray | None:
    return None if values is None else values[places]


@dataclass(frozen=True)
class IdentityRows:
    """One identity's rows of the features. With them go their clusters, if known, and which the owner confirmed."""

    label: int
    rows: np.ndarray
    clusters: np.ndarray | None = None
    confirmed: np.ndarray | None = None

    def read(self, features: np.ndarray) -> tuple["IdentityRows", np.ndarray]:
        """The identity in canonical order, and its unit vectors."""
        vectors = unit(features[self.rows])
        order = canonical_order(vectors)
        ordered = IdentityRows(self.label, self.rows[order], _at(self.clusters, order), _at(self.confirmed, order))
        return ordered, vectors[order]


def _robustly(features: np.ndarray, identity: IdentityRows, scale: Scale) -> Sampled:
    identity, vectors = identity.read(features)
    judged = judge(vectors, scale, identity.confirmed)
    return Sampled(identity.label, identity.rows, judged.verdicts, judged.kept, judged.vectors, judged.contested)


def _as_the_paper(features: np.ndarray, identity: IdentityRows, sampling: Sampling) -> Sampled:
    identity, vectors = identity.read(features)
    if not sampling.prunes:
        clusters = np.zeros(len(vectors), np.int64)
    else:
        clusters = mean_shift(vectors, sampling.bandwidth) if identity.clusters is None else identity.clusters
    kept = survivors(clusters, sampling.prune_ratio)
    if identity.confirmed is not None:
        kept |= identity.confirmed
    vectors = vectors[kept]
    if not sampling.keeps_sources:
        vectors = generate(vectors, sampling.radius) if sampling.generates else vectors.mean(axis=0, keepdims=True)
        vectors = unit(vectors) if sampling.renormalise else vectors
    return Sampled(identity.label, identity.rows, clusters, kept, vectors)


def _work(sampling: Sampling, scale: Scale | None) -> Callable[[np.ndarray, IdentityRows], Sampled]:
    if sampling.robust and scale:
        return partial(_robustly, scale=scale)
    return partial(_as_the_paper, sampling=sampling)


def sample_one(features: np.ndarray, sampling: Sampling, scale: Scale, confirmed: np.ndarray | None = None) -> Sampled:
    """Sample the features of one identity of a gallery that has this `scale`."""
    return _work(sampling, scale)(features, IdentityRows(0, np.arange(len(features)), confirmed=confirmed))


def _job(
    work: Callable[[np.ndarray, IdentityRows], T], features: np.ndarray, identities: list[IdentityRows]
) -> list[T]:
    with blas().limit(limits=1, user_api="blas"):  # more threads would round differently, and gain nothing here
        return [work(features, identity) for identity in identities]


def map_identities(
    work: Callable[[np.ndarray, IdentityRows], T],
    features: np.ndarray,
    identities: list[IdentityRows],
    *,
    heavy: bool = True,
) -> Iterator[T]:
    """`work(features, identity)` for each identity, in order. Heavy work compares an identity's photos in pairs."""
    jobs: list[list[IdentityRows]] = [[]]
    waiting = 0
    for identity in identities:
        if heavy and len(identity.rows) > MAX_PER_IDENTITY:
            raise UserError(
                f"The identity of row {identity.rows[0]} has {len(identity.rows):,} vectors, over the limit of "
                f"{MAX_PER_IDENTITY:,}. Check the labels, or keep a sample of its vectors."
            )
        if waiting >= _ROWS_PER_JOB:
            jobs.append([])
            waiting = 0
        jobs[-1].append(identity)
        waiting += len(identity.rows)
    total = sum(len(identity.rows) for identity in identities)
    workers = cores() if heavy and total >= _WORTH_PROCESSES else 1
    progress = Progress("sampling", total, unit="vectors")
    # A round at a time, or results would pile up ahead of a slow disk. Workers open a mapped file themselves.
    with Parallel(workers, batch_size=1) as parallel:
        for start in range(0, len(jobs), 8 * workers):
            batch = jobs[start : start + 8 * workers]
            for job, done in zip(batch, parallel(delayed(_job)(work, features, job) for job in batch), strict=True):
                yield from done
                progress.advance(sum(len(identity.rows) for identity in job))


def sample_identities(
    features: np.ndarray,
    rows: np.ndarray,
    labels: np.ndarray,
    sampling: Sampling,
    clusters: np.ndarray | None = None,
    *,
    scale: Scale | None = None,
    confirmed: np.ndarray | None = None,
) -> Iterator[Sampled]:
    """Sample `features[rows]`, whose identities are `labels`, by ascending label.

    `clusters`, one for each of `rows`, is the outcome of an earlier mean shift with this bandwidth.
    `scale`, for our method, is that of the whole gallery. By default these rows are the whole gallery.
    `confirmed`, a flag for each of `rows`, marks the photos that the owner vouches for. Every method keeps them.
    """
    if not len(rows):
        return
    identities = [
        IdentityRows(int(labels[mine[0]]), rows[mine], _at(clusters, mine), _at(confirmed, mine))
        for mine in rows_by_label(labels)
    ]
    if sampling.robust and scale is None:
        scale = measure_scale(features, rows, labels)
    yield from map_identities(_work(sampling, scale), features, identities, heavy=sampling.compares_pairs)


def flagged(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which rows `audit` leaves out of its kept.csv: wrong photos, an identity's second person, and near-copies."""
    mask = np.zeros(len(labels), bool)
    for one in sample_identities(features, np.arange(len(labels)), labels, Sampling.chosen()):
        mask[one.rows] = ~one.kept
    return mask
