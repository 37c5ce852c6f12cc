"""1:1 verification: LFW's 10-fold accuracy, thresholds, the EER, and the true accept rate at a false accept rate."""

from dataclasses import dataclass

import numpy as np

from insightface_cb.errors import UserError

FOLDS = 10
_TOO_MANY_FOR_CHANCE = 30  # pairs of one kind in a row
THRESHOLDS = np.arange(0, 4, 0.01)


@dataclass(frozen=True)
class TenFold:
    correct: np.ndarray  # for each pair, under the threshold chosen without its fold
    by_fold: np.ndarray  # each fold's accuracy, 0…1

    @property
    def accuracy(self) -> float:
        return float(100 * self.by_fold.mean())

    @property
    def std(self) -> float:
        return float(100 * self.by_fold.std())


def assign_folds(same: np.ndarray) -> np.ndarray:
    """Ten consecutive folds. A list in blocks of one kind, like CALFW's, is cut within each kind instead.

    A fold of one kind would be scored at a threshold that leans towards the other.
    """

    def consecutive(count: int) -> np.ndarray:
        return np.repeat(np.arange(FOLDS), count // FOLDS + (np.arange(FOLDS) < count % FOLDS))

    same = np.asarray(same, bool)
    folds = consecutive(len(same))
    sizes = np.bincount(folds, minlength=FOLDS)
    matches = np.bincount(folds, same, FOLDS)
    one_kind = (matches == 0) | (matches == sizes)
    in_blocks = np.count_nonzero(same[1:] != same[:-1]) == 1 or (one_kind & (sizes >= _TOO_MANY_FOR_CHANCE)).any()
    if in_blocks and FOLDS <= same.sum() <= len(same) - FOLDS:
        for kind in (same, ~same):
            folds[kind] = consecutive(int(kind.sum()))
    return folds


def check_pairs(same: np.ndarray, source: object = "The list") -> None:
    if len(same) and (same.all() or not same.any()):
        kind = "same-person" if same.all() else "different-person"
        raise UserError(f"{source} has only one kind of pair: all {len(same):,} are {kind} pairs. Give both kinds.")
    if len(same) < FOLDS:
        raise UserError(f"{source} has {len(same)} pairs, too few for {FOLDS} folds. Give at least {FOLDS}.")


def ten_fold(distances: np.ndarray, same: np.ndarray) -> TenFold:
    """InsightFace's protocol on squared distances between unit vectors.

    A pair is "same" strictly below the threshold. Each fold takes the most accurate of 0, 0.01 … 3.99 on the other
    nine, and the smallest on a tie.
    """
    same = np.asarray(same, bool)
    check_pairs(same)
    if not np.isfinite(distances).all():
        raise UserError(
            f"The distance of pair {np.argmin(np.isfinite(distances)) + 1} is not finite. Check the vectors."
        )
    folds = assign_folds(same)
    width = len(THRESHOLDS) + 1
    accepted_from = np.searchsorted(THRESHOLDS, distances, side="right")
    gains = np.bincount(folds * width + accepted_from, np.where(same, 1, -1), FOLDS * width)
    gains = gains.reshape(FOLDS, width).cumsum(axis=1)[:, :-1]  # right answers, less those at "reject everything"
    best = (gains.sum(axis=0) - gains).argmax(axis=1)
    correct = (accepted_from <= best[folds]) == same
    return TenFold(correct, np.bincount(folds, correct) / np.bincount(folds))


def allowed_errors(rate: float, trials: int) -> int | None:
    """How many false accepts keep to `rate`. None if the trials are too few to resolve it: even one would pass it."""
    return int(rate * trials + 1e-9) or None


def threshold_at_far(impostor: np.ndarray, far: float) -> float | None:
    """The lowest score that at most a share `far` of the impostors lie strictly above. None if they are too few."""
    allowed = allowed_errors(far, len(impostor))
    return None if allowed is None else float(np.sort(impostor)[-1 - allowed])


def _accepted(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """How many of `scores` lie strictly above each threshold."""
    return len(scores) - np.searchsorted(np.sort(scores), thresholds, side="right")


def best_threshold(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """The cosine that gets most pairs right, if "same" is strictly above it.

    It lies halfway between two neighbouring cosines. Of equally accurate ones, the highest is taken.
    """
    scores = np.unique(np.concatenate([genuine, impostor]))[::-1]
    thresholds = np.concatenate([scores[:1], (scores[:-1] + scores[1:]) / 2, scores[-1:] - 0.01])
    return float(thresholds[np.argmax(_accepted(genuine, thresholds) - _accepted(impostor, thresholds))])


def roc_points(genuine: np.ndarray, impostor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The FAR and the TAR at every threshold, as shares, from (0, 0) to (1, 1)."""
    thresholds = np.unique(np.concatenate([genuine, impostor, [-np.inf]]))[::-1]
    return _accepted(impostor, thresholds) / len(impostor), _accepted(genuine, thresholds) / len(genuine)


def equal_error_rate(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """In percent: the rate at which the ROC, with its points joined by lines, has as many false accepts as rejects."""
    far, tar = roc_points(genuine, impostor)
    return float(100 * np.interp(1, far + tar, far))


@dataclass(frozen=True)
class Roc:
    """For each genuine pair, how many impostor pairs score at least as high. A tie counts against the genuine pair."""

    false_accepts: np.ndarray
    impostors: int
    max_far: float = 1.0  # the counts are exact up to this rate

    @classmethod
    def from_scores(cls, genuine: np.ndarray, impostor: np.ndarray) -> "Roc":
        return cls(len(impostor) - np.searchsorted(np.sort(impostor), genuine, side="left"), len(impostor))

    def accepted(self, far: float) -> np.ndarray | None:
        """Which genuine pairs pass the loosest threshold whose FAR is at most `far`. Never interpolated."""
        allowed = allowed_errors(far, self.impostors)
        return None if allowed is None or far > self.max_far else self.false_accepts <= allowed

    def tar(self, far: float) -> float | None:
        accepted = self.accepted(far)
        return None if accepted is None else float(100 * accepted.mean())

    def curve(self) -> np.ndarray:
        """Rows of (FAR, TAR in %), over the rates that the data resolve."""
        points = [(far, self.tar(far)) for far in np.logspace(-8, 0, 65).tolist()]
        return np.array([point for point in points if point[1] is not None]).reshape(-1, 2)
