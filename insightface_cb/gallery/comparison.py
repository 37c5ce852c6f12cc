"""The results of comparing and tuning the methods."""

from dataclasses import dataclass

from insightface_cb.gallery.methods.sampling import Sampling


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
