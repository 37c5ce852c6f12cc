"""Whether to discard photos, and which model to use.

Short trainings favour small sets, whose images they see more often. So the whole corpus stands, unless a subset
clearly beats it, and does so again in a longer training.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from insightface_cb.experiments.claims import Claim
from insightface_cb.experiments.corpus.candidates import CandidateSet
from insightface_cb.experiments.corpus.held_out import CHOOSING, REPORTING
from insightface_cb.experiments.tables import Finished
from insightface_cb.metrics.intervals import paired

LONGER = 3


@dataclass(frozen=True)
class Lead:
    """How far one row is ahead of another on the reporting half, with the 95% interval."""

    points: float
    low: float
    high: float

    @classmethod
    def of(cls, finished: Finished, first: str, second: str) -> "Lead":
        ahead = finished.measure(first, REPORTING)
        behind = finished.measure(second, REPORTING)
        assert ahead and behind
        interval = paired(ahead, behind, most=100)
        assert interval.low is not None and interval.high is not None  # ten folds are ten items at least
        return cls(interval.estimate, interval.low, interval.high)

    @property
    def clear(self) -> bool:
        return self.low > 0

    def __str__(self) -> str:
        return f"{self.points:+.2f} points ({self.low:+.2f} to {self.high:+.2f})"


def best(finished: Finished, candidates: Iterable[CandidateSet]) -> CandidateSet:
    """On the choosing half, and the first of equals."""
    return max(candidates, key=lambda candidate: finished.value(candidate.name, CHOOSING) or 0)


@dataclass(frozen=True)
class Contest:
    """A subset against the whole corpus. They are picked on one half, so that their lead on the other is unbiased."""

    subset: CandidateSet
    whole: CandidateSet

    @classmethod
    def among(cls, finished: Finished, candidates: Sequence[CandidateSet]) -> "Contest":
        return cls(
            best(finished, (one for one in candidates if not one.whole)),
            best(finished, (one for one in candidates if one.whole)),
        )

    def longer(self) -> "Contest":
        subset, whole = (
            replace(one, name=f"{one.name} ({LONGER}× the steps)", length=LONGER) for one in (self.subset, self.whole)
        )
        return Contest(subset, whole)

    def lead(self, finished: Finished) -> Lead:
        return Lead.of(finished, self.subset.name, self.whole.name)

    @property
    def claim(self) -> Claim:
        names = self.subset.name, self.whole.name
        return Claim(" beats ".join(names), REPORTING, *names, primary=True)


@dataclass(frozen=True)
class Decision:
    finished: Finished
    contests: Sequence[Contest]  # the first and, if its subset clearly won, the longer one
    start: str  # the row of the model that the trainings start from
    fine_tunes: bool  # whether that is the user's model, or the untrained network

    def gain(self, candidate: CandidateSet) -> Lead:
        return Lead.of(self.finished, candidate.name, self.start)

    @property
    def discards(self) -> bool:
        has_learned = self.fine_tunes or self.gain(self.contests[-1].subset).clear
        return has_learned and all(contest.lead(self.finished).clear for contest in self.contests)

    @property
    def training(self) -> CandidateSet:
        """The advised set, at its better length."""
        sides = (contest.subset if self.discards else contest.whole for contest in self.contests)
        return best(self.finished, sides)

    @property
    def keeps_init(self) -> bool:
        return self.fine_tunes and self.gain(self.training).points <= 0

    @property
    def choice(self) -> str:
        """The row of the model to use."""
        return self.start if self.keeps_init else self.training.name
