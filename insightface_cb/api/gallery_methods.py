"""Choosing a gallery's method: `gallery evaluate` and `gallery tune`."""

from dataclasses import dataclass
from typing import Any

from insightface_cb.gallery import evaluation
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.thresholds import DEFAULT_FPIR
from insightface_cb.models.embeddings import read_embeddings
from insightface_cb.specs import ALL_GALLERY_METHODS
from insightface_cb.system.files import AnyPath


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


def evaluate_gallery(
    embeddings: AnyPath,
    *,
    method: str | None = None,
    fpir: float = DEFAULT_FPIR,
    min_images: int | None = None,
    splits: int = evaluation.SPLITS,
    identity_column: str | None = None,
    **options: Any,
) -> MethodComparison:
    """Score one method, or all, by the paper's protocol. The options are `Sampling`'s."""
    if method:
        samplings = [Sampling.chosen(method, **options)]
    else:
        samplings = [Sampling(name, **options) for name in ALL_GALLERY_METHODS]
    data = read_embeddings(embeddings, identity_column=identity_column)
    summaries = evaluation.evaluate(
        data.features, data.manifest.labels, samplings, fpir=fpir, min_images=min_images, splits=splits
    )
    return MethodComparison(splits, [MethodScores(**summary) for summary in summaries])


@dataclass(frozen=True, kw_only=True)
class Tuning(Sampling):
    """The best of so many `candidates` on some identities, and how it does on others."""

    fnir: float | None
    tuning_fnir: float
    tuning_identities: int
    reporting_identities: int
    candidates: int
    held_out: list[MethodScores]  # the best setting first


def tune_gallery(
    embeddings: AnyPath,
    *,
    fpir: float = DEFAULT_FPIR,
    min_images: int | None = None,
    identity_column: str | None = None,
) -> Tuning:
    """Choose the method and its parameters on half of the identities, and report on the other half."""
    data = read_embeddings(embeddings, identity_column=identity_column)
    best = evaluation.tune(data.features, data.manifest.labels, fpir=fpir, min_images=min_images)
    return Tuning(**{**best, "held_out": [MethodScores(**summary) for summary in best["held_out"]]})
