"""All that `verify` says about its sets of pairs."""

from dataclasses import dataclass, field

import numpy as np

from insightface_cb.evaluation.discovery import RFW_GROUPS
from insightface_cb.evaluation.groups import GroupAccuracy, accuracy_by_group
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.metrics import verification

FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


@dataclass(frozen=True)
class PairScores:
    """Rates are in percent, and FARs are shares. A threshold is a cosine: a pair is "same" strictly above it."""

    accuracy: float  # the mean of ten folds
    std: float  # over the folds
    pairs: int
    threshold: float  # the most accurate on all pairs
    eer: float
    tar: dict[float, float]  # by FAR, for those that the pairs can resolve
    threshold_at_far: dict[float, float]
    groups: dict[str, GroupAccuracy]
    leakage: Leakage
    cosines: np.ndarray = field(repr=False, compare=False)  # of each pair
    same: np.ndarray = field(repr=False, compare=False)


def score_pairs(
    distances: np.ndarray, same: np.ndarray, leakage: Leakage, groups: np.ndarray | None = None
) -> PairScores:
    """From each pair's squared distance between unit vectors, and perhaps its group."""
    folds = verification.ten_fold(distances, same)
    cosines = 1 - distances / 2
    genuine, impostor = cosines[same], cosines[~same]
    thresholds = {far: verification.threshold_at_far(impostor, far) for far in FARS}
    resolved = {far: threshold for far, threshold in thresholds.items() if threshold is not None}
    return PairScores(
        accuracy=folds.accuracy,
        std=folds.std,
        pairs=len(same),
        threshold=verification.best_threshold(genuine, impostor),
        eer=verification.equal_error_rate(genuine, impostor),
        tar={far: float(100 * (genuine > threshold).mean()) for far, threshold in resolved.items()},
        threshold_at_far=resolved,
        groups={} if groups is None else accuracy_by_group(folds.correct, same, groups),
        leakage=leakage,
        cosines=cosines,
        same=same,
    )


@dataclass(frozen=True)
class VerifyResult:
    """Each set's scores, by its name. The other attributes are those of `main`, or else over all sets or None."""

    sets: dict[str, PairScores]

    @property
    def main(self) -> PairScores | None:
        """The only set. CFP's folder stands for CFP-FP, as in the paper."""
        if self.sets.keys() == {"cfp_ff", "cfp_fp"}:
            return self.sets["cfp_fp"]
        return next(iter(self.sets.values())) if len(self.sets) == 1 else None

    @property
    def accuracy(self) -> float:
        return self.main.accuracy if self.main else float(np.mean([one.accuracy for one in self.sets.values()]))

    @property
    def pairs(self) -> int:
        return self.main.pairs if self.main else sum(one.pairs for one in self.sets.values())

    @property
    def trained_on(self) -> int | None:
        """How many images of all the sets the model was trained on. None if that cannot be checked."""
        counts = [one.leakage.trained_on for one in self.sets.values() if one.leakage.trained_on is not None]
        return sum(counts) if counts else None

    @property
    def not_checked(self) -> str | None:
        """Why there may be more. It lies with the model, so it is the same for every set."""
        return next(iter(self.sets.values())).leakage.not_checked

    @property
    def threshold(self) -> float | None:
        return self.main.threshold if self.main else None

    @property
    def eer(self) -> float | None:
        return self.main.eer if self.main else None

    @property
    def tar(self) -> dict[float, float] | None:
        return self.main.tar if self.main else None

    @property
    def rfw_std(self) -> float | None:
        """The STD of the accuracy over RFW's groups, if all four are there."""
        accuracies = [self.sets[f"rfw_{group}"].accuracy for group in RFW_GROUPS if f"rfw_{group}" in self.sets]
        return float(np.std(accuracies)) if len(accuracies) == len(RFW_GROUPS) else None
