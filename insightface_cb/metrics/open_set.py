"""Open-set identification: some probes have no mate in the gallery, and must be answered "unknown"."""

from dataclasses import dataclass

import numpy as np

from insightface_cb.metrics.verification import allowed_errors


def threshold_at(non_mate_distances: np.ndarray, fpir: float) -> float | None:
    """The largest threshold whose FPIR is at most `fpir`, where a probe is accepted strictly below it.

    None if there are too few non-mates to resolve that rate.
    """
    allowed = allowed_errors(fpir, len(non_mate_distances))
    if allowed is None:
        return None
    return float(np.partition(non_mate_distances, allowed)[allowed]) if allowed < len(non_mate_distances) else np.inf


@dataclass(frozen=True)
class OpenSet:
    """Each probe's distance to its nearest gallery vector and, for the mates, whether that is the right person."""

    mate_distances: np.ndarray
    mate_correct: np.ndarray
    non_mate_distances: np.ndarray

    def at(self, fpir: float) -> dict[str, float] | None:
        """A mate is missed if it is rejected or misnamed. An accepted wrong name is also a false positive."""
        threshold = threshold_at(self.non_mate_distances, fpir)
        if threshold is None:
            return None
        accepted, intruders = self.mate_distances < threshold, int((self.non_mate_distances < threshold).sum())
        found = int((accepted & self.mate_correct).sum())
        return {
            "threshold": threshold,
            "fpir": intruders / len(self.non_mate_distances),
            "fnir": 1 - found / len(accepted),
            "recall": found / len(accepted),
            "precision": found / max(int(accepted.sum()) + intruders, 1),
        }

    def fnir(self, fpir: float) -> float | None:
        point = self.at(fpir)
        return None if point is None else point["fnir"]
