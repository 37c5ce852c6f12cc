"""A paper's claims as data, a verdict on each, and the untrained baselines that a verdict needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from insightface_cb.experiments.columns import COLUMNS, RFW
from insightface_cb.experiments.results import NOT_CHECKED, JudgedClaim
from insightface_cb.experiments.tables import Finished
from insightface_cb.metrics.intervals import Interval, by_seed, paired

NO_VERDICT_ON_STAND_INS = "no verdict (stand-in)"


@dataclass(frozen=True)
class Claim:
    """The row `higher` has a higher `column` than `times` the row `lower`."""

    text: str
    column: str
    higher: str
    lower: str
    times: float = 1.0


def fairness_claims(subject: str, balanced: str, other: str) -> list[Claim]:
    """The row `balanced` is more accurate on every group of RFW, and more even."""
    claims = [Claim(f"{subject}: more accurate on {COLUMNS[group].title}", group, balanced, other) for group in RFW]
    return [*claims, Claim(f"{subject}: lower STD", "rfw_std", other, balanced)]


def verdict_on(interval: Interval, *, about_training: bool) -> str:
    if interval.low is None or interval.high is None or interval.low <= 0 <= interval.high:
        return "not resolved"
    verdict = "supported" if interval.low > 0 else "contradicted"
    return f"provisionally {verdict} (one seed)" if about_training and not interval.over_seeds else verdict


def _text(claim: Claim, finished: Finished) -> str:
    if claim.column == "avg" and finished.present() and not finished.averages_all:
        return f"{claim.text} (on {', '.join(finished.column(key).title for key in finished.present())} only)"
    return claim.text


def _covered(interval: Interval, repeats: str) -> str:
    covered = []
    if interval.over_items:
        covered.append("test items")
    if interval.over_seeds:
        covered.append(repeats)
    return " and ".join(covered) or "none"


def judge(claim: Claim, finished: Finished, *, repeats: str, withheld: str | None = None) -> JudgedClaim:
    """`repeats` says what the seeds are: "trainings", "splits", or "" for counts, which are exact.

    `withheld` takes the verdict's place.
    """
    verdict: JudgedClaim = {
        "claim": _text(claim, finished),
        "verdict": withheld or "not resolved (not measured)",
        "difference": None,
        "low": None,
        "high": None,
        "digits": finished.column(claim.column).digits,
        "covers": "",
        "overlap_not_checked": [],
    }
    higher = finished.measure(claim.higher, claim.column)
    lower = finished.measure(claim.lower, claim.column)
    if not (higher and lower):
        return verdict
    most = max(claim.times, 1) * finished.column(claim.column).most
    interval = paired(higher, [claim.times * stratum for stratum in lower], most)
    verdict["difference"] = interval.estimate
    verdict["low"] = interval.low
    verdict["high"] = interval.high
    if repeats:
        verdict["verdict"] = withheld or verdict_on(interval, about_training=repeats == "trainings")
        verdict["covers"] = _covered(interval, f"{len(by_seed(higher))} {repeats}")
    else:
        verdict["verdict"] = withheld or ("supported" if interval.estimate > 0 else "contradicted")
        verdict["covers"] = "exact"
    unchecked = finished.unchecked([claim.higher, claim.lower], claim.column)
    if unchecked:
        verdict["overlap_not_checked"] = unchecked
        verdict["verdict"] += f"; {NOT_CHECKED} with {', '.join(unchecked)}"
    return verdict


NO_VERDICT_BELOW_BASELINE = "no verdict (not above the untrained baseline)"


@dataclass(frozen=True)
class Baselines:
    finished: Finished
    untrained: Mapping[str, Sequence[str]]  # by row, the rows of its networks untrained
    columns: Sequence[str]  # of the recipe's tables

    def _fails_in(self, row: str, column: str) -> bool:
        value = self.finished.value(row, column)
        baselines = [self.finished.value(key, column) for key in self.untrained.get(row, ())]
        return value is not None and any(baseline is not None and value <= baseline for baseline in baselines)

    def _accuracies(self, column: str | None = None) -> list[str]:
        """The accuracies that a column rests on. One with no test set, such as the loss, rests on them all."""
        every = [key for key in self.columns if self.finished.column(key).accuracy]
        if column == "avg":
            return ["avg", *self.finished.present()]
        if column is None or not self.finished.column(column).tests:
            return every
        return [column] if self.finished.column(column).accuracy else list(self.finished.column(column).tests)

    def undermine(self, claim: Claim) -> bool:
        columns = self._accuracies(claim.column)
        return any(self._fails_in(row, column) for row in (claim.higher, claim.lower) for column in columns)

    def notes(self) -> list[str]:
        failing = [row for row in self.untrained if any(self._fails_in(row, key) for key in self._accuracies())]
        if not failing:
            return []
        return [f"Rows that do not beat their untrained network on every test set: {len(failing)}. Try more epochs."]
