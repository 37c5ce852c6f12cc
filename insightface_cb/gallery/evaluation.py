"""Open-set evaluation of sampling methods over seeded splits, and the choice of one on held-out identities."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.gallery.methods.sampling import Sampling, labelled, sample_identities
from insightface_cb.gallery.search import half_squares, nearest
from insightface_cb.gallery.splits import Split, split
from insightface_cb.metrics.open_set import OpenSet
from insightface_cb.metrics.vectors import unit
from insightface_cb.options import COUNT, RATE
from insightface_cb.specs import ALL_GALLERY_METHODS, DEFAULT_FPIR, DEFAULT_GALLERY_METHOD, GALLERY_SPLITS
from insightface_cb.system.progress import Progress

FPIRS = (0.001, 0.005, 0.01, 0.05, 0.1)
CURVE = tuple(np.logspace(-4, 0, 41)[:-1].tolist())
BANDWIDTHS, RADII, RATIOS = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1), (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.2), (0.2, 0.6, 1.0)
_TUNING_ROWS = 40_000
_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class TrialScores:
    """One sampling on one split. None stands for an FPIR that the non-mates are too few to resolve."""

    fnir: dict[str, float | None]  # by FPIR
    precision: float | None
    recall: float | None
    vectors_per_identity: float
    search_microseconds: float  # for one probe, when many are searched together
    curve: list[float | None]  # FNIR at each FPIR of CURVE


@dataclass(frozen=True, kw_only=True)
class MethodScores(Sampling):
    """A setting, and its means over the splits. None is a rate that the probes are too few to resolve."""

    fpir: float
    fnir: float | None
    fnir_std: float | None
    precision: float | None
    recall: float | None
    vectors_per_identity: float
    search_microseconds: float
    fnir_at_fpir: dict[str, float | None]
    curve: list[list[float]]  # of FPIR and FNIR


@dataclass(frozen=True)
class MethodComparison:
    splits: int
    methods: list[MethodScores]


@dataclass(frozen=True, kw_only=True)
class Tuning(Sampling):
    """The best of so many `candidates` on some identities, and how it does on others."""

    fnir: float | None
    tuning_fnir: float
    tuning_identities: int
    reporting_identities: int
    candidates: int
    held_out: list[MethodScores]  # the best setting first


@dataclass(frozen=True)
class _Extended:
    """The rows of two arrays as if they were one, as the first may be too large to copy."""

    features: np.ndarray
    more: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        beyond = rows >= len(self.features)
        vectors = np.asarray(self.features[np.where(beyond, 0, rows)], np.float32)
        vectors[beyond] = self.more[rows[beyond] - len(self.features)]
        return vectors


class Trial:
    """A split, on which samplings are tried. Mean shift runs once for each bandwidth."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, chosen: Split) -> None:
        self.features, self.labels, self.split = features, labels, chosen
        self._clusters: dict[float, np.ndarray] = {}

    def _gallery(self, sampling: Sampling) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The vectors, their labels, and which are of a contested identity."""
        rows, told = self.split.gallery, self.split.gallery_labels
        features: Any = self.features if self.split.made is None else _Extended(self.features, self.split.made)
        known = self._clusters.get(sampling.bandwidth)
        sampled = list(sample_identities(features, rows, told, sampling, known))
        if sampling.prunes and known is None:
            found = np.concatenate([one.clusters[np.argsort(one.rows)] for one in sampled])
            self._clusters[sampling.bandwidth] = found[np.argsort(np.lexsort((rows, told)))]
        counts = [len(one.vectors) for one in sampled]
        labels = np.repeat([one.label for one in sampled], counts)
        contested = np.repeat([one.contested for one in sampled], counts)
        return np.concatenate([one.vectors for one in sampled]), labels, contested

    def run(self, sampling: Sampling, fpir: float = DEFAULT_FPIR) -> TrialScores:
        vectors, labels, contested = self._gallery(sampling)
        probes = np.concatenate([self.split.mates, self.split.non_mates])
        mates = len(self.split.mates)
        halves = half_squares(vectors)
        found = []
        seconds = 0.0
        for start in range(0, len(probes), _AT_ONCE):
            block = unit(self.features[probes[start : start + _AT_ONCE]])
            started = time.perf_counter()
            found.append(nearest(vectors, block, halves))
            seconds += time.perf_counter() - started
        rows, distances = map(np.concatenate, zip(*found, strict=True))
        distances[contested[rows]] = np.inf  # no threshold gives these a name
        scores = OpenSet(distances[:mates], labels[rows[:mates]] == self.labels[self.split.mates], distances[mates:])
        point = scores.at(fpir) or {}
        return TrialScores(
            {f"{rate:g}": scores.fnir(rate) for rate in sorted({*FPIRS, fpir})},
            point.get("precision"),
            point.get("recall"),
            len(vectors) / len(np.unique(labels)),
            1e6 * seconds / len(probes),
            [scores.fnir(rate) for rate in CURVE],
        )


def _mean_of(values: Sequence[float | None]) -> float | None:
    """A mean over splits, which needs every split to have resolved its value."""
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if len(known) == len(values) else None


def _summary(sampling: Sampling, trials: Sequence[TrialScores], fpir: float) -> dict[str, Any]:
    fnirs = [trial.fnir[f"{fpir:g}"] for trial in trials]
    curve = [(rate, _mean_of([trial.curve[at] for trial in trials])) for at, rate in enumerate(CURVE)]
    names = ("precision", "recall", "vectors_per_identity", "search_microseconds")
    return {
        **asdict(sampling),
        "fpir": fpir,
        "fnir": _mean_of(fnirs),
        "fnir_std": None if None in fnirs else float(np.std(np.array(fnirs))),
        **{name: _mean_of([getattr(trial, name) for trial in trials]) for name in names},
        "fnir_at_fpir": {rate: _mean_of([trial.fnir[rate] for trial in trials]) for rate in trials[0].fnir},
        "curve": [[rate, fnir] for rate, fnir in curve if fnir is not None],
    }


def _compare(
    features: np.ndarray, labels: np.ndarray, splits: Sequence[Split], samplings: Sequence[Sampling], fpir: float
) -> list[dict[str, Any]]:
    trials: list[list[TrialScores]] = [[] for _ in samplings]
    progress = Progress("evaluating", len(splits) * len(samplings), unit="galleries")
    for chosen in splits:
        trial = Trial(features, labels, chosen)
        for sampling, mine in zip(samplings, trials, strict=True):
            mine.append(trial.run(sampling, fpir))
            progress.advance(1)
    return [_summary(sampling, mine, fpir) for sampling, mine in zip(samplings, trials, strict=True)]


def _check(fpir: float, splits: int = GALLERY_SPLITS) -> None:
    for name, value, bounds in (("fpir", fpir, RATE), ("splits", splits, COUNT)):
        if bounds.accept(value) is None:
            raise UserError(f"{option(name, value)} is not {bounds}.")


def evaluate(
    features: np.ndarray,
    identities: Sequence[Any] | np.ndarray,
    samplings: Sequence[Sampling] = tuple(map(Sampling, ALL_GALLERY_METHODS)),
    *,
    fpir: float = DEFAULT_FPIR,
    min_images: int | None = None,
    splits: int = GALLERY_SPLITS,
) -> list[dict[str, Any]]:
    """For each sampling, its means over the seeded splits."""
    _check(fpir, splits)
    features, _, labels = labelled(features, identities)
    return _compare(features, labels, [split(labels, seed, min_images) for seed in range(splits)], samplings, fpir)


def candidates() -> list[Sampling]:
    """What `tune` tries: the default, and then the paper's methods, simplest first."""
    prunings = [(bandwidth, ratio) for bandwidth in BANDWIDTHS for ratio in RATIOS]
    return [
        *map(Sampling, (DEFAULT_GALLERY_METHOD, "sgl", "raw")),
        *(Sampling(method, b, prune_ratio=ratio) for method in ("prunsgl", "prunraw") for b, ratio in prunings),
        *(Sampling("gen", radius=radius) for radius in RADII),
        *(Sampling("prungen", b, radius, ratio) for b, ratio in prunings for radius in RADII),
    ]


def halves(labels: np.ndarray, most_rows: int | None = None) -> list[np.ndarray]:
    """The identities in two halves of like depth: one to choose on, and one to report on."""
    counts = np.bincount(labels)
    people = np.random.default_rng(0).permutation(len(counts))
    if most_rows:
        people = people[: max(100, int(np.searchsorted(np.cumsum(counts[people]), 2 * most_rows)))]
    people = people[np.argsort(counts[people], kind="stable")]
    return [np.sort(people[0::2]), np.sort(people[1::2])]


def tune(
    features: np.ndarray,
    identities: Sequence[Any] | np.ndarray,
    *,
    fpir: float = DEFAULT_FPIR,
    min_images: int | None = None,
) -> dict[str, Any]:
    """Choose the lowest FNIR on half of the identities, and report it on the other half.

    A tie goes to the smaller gallery, then to the earlier candidate. Each half is cut to about 40,000 vectors.
    """
    _check(fpir)
    features, _, labels = labelled(features, identities)
    choosing, reporting = halves(labels, _TUNING_ROWS)
    tried = candidates()
    splits = [split(labels, seed, min_images, choosing) for seed in range(3)]
    non_mates = min(len(chosen.non_mates) for chosen in splits)
    if non_mates * fpir < 1:
        raise UserError(
            f"Half of the identities give only {non_mates:,} non-mate probes, "
            f"too few for an FPIR of {fpir:g}. Give more data, or a higher {option('fpir')}."
        )
    scores = _compare(features, labels, splits, tried, fpir)
    best = min(range(len(tried)), key=lambda at: (round(scores[at]["fnir"], 9), scores[at]["vectors_per_identity"]))
    shown = list(dict.fromkeys([tried[best], *map(Sampling, (DEFAULT_GALLERY_METHOD, "prungen", "sgl", "raw"))]))
    splits = [split(labels, seed, min_images, reporting) for seed in range(GALLERY_SPLITS)]
    held_out = _compare(features, labels, splits, shown, fpir)
    sizes = {"tuning_identities": len(choosing), "reporting_identities": len(reporting), "candidates": len(tried)}
    return {
        **asdict(tried[best]),
        "fnir": held_out[0]["fnir"],
        "tuning_fnir": scores[best]["fnir"],
        **sizes,
        "held_out": held_out,
    }
