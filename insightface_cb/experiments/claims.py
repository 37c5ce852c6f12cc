"""A paper's claims as data, a verdict on each, and the untrained baselines that a verdict needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import mean

from insightface_cb.errors import UserError
from insightface_cb.experiments.columns import COLUMNS, RFW
from insightface_cb.experiments.results import NOT_CHECKED, JudgedClaim
from insightface_cb.experiments.tables import Finished
from insightface_cb.metrics import intervals
from insightface_cb.metrics.intervals import LEVEL, Interval, Measure

NO_VERDICT_ON_STAND_INS = "no verdict (stand-in)"
NOT_MEASURED = "not resolved (not measured)"
MOST_PRIMARY = 2  # each is wrongly supported in 2.5% of runs, so that either is in at most 5%


def _keys(side: str | Sequence[str]) -> list[str]:
    return [side] if isinstance(side, str) else list(side)


@dataclass(frozen=True)
class Claim:
    """The row `higher` has a higher `column` than `times` the row `lower`. A list of rows stands for their mean.

    A recipe stands or falls by its `primary` claims. The others are corrected for their number.
    """

    text: str
    column: str
    higher: str | Sequence[str]
    lower: str | Sequence[str]
    times: float = 1.0
    primary: bool = field(default=False, kw_only=True)

    @property
    def rows(self) -> list[str]:
        return [*_keys(self.higher), *_keys(self.lower)]


def pooled_claim(text: str, claims: Sequence[Claim]) -> Claim:
    """The primary claim that these, which are all on one column, hold on average."""
    higher = [key for claim in claims for key in _keys(claim.higher)]
    lower = [key for claim in claims for key in _keys(claim.lower)]
    return replace(claims[0], text=text, higher=higher, lower=lower, primary=True)


def fairness_claims(subject: str, balanced: str, other: str) -> list[Claim]:
    """The row `balanced` is more accurate on every group of RFW, and more even."""
    claims = [Claim(f"{subject}: more accurate on {COLUMNS[group].title}", group, balanced, other) for group in RFW]
    return [*claims, Claim(f"{subject}: lower STD", "rfw_std", other, balanced)]


def check_primary(claims: Sequence[Claim]) -> None:
    count = sum(claim.primary for claim in claims)
    if count > MOST_PRIMARY:
        raise UserError(f"The recipe has {count} primary claims. Keep {MOST_PRIMARY}, or join some with pooled_claim.")


def verdict_on(interval: Interval, *, about_training: bool) -> str:
    if interval.low is None or interval.high is None or interval.low <= 0 <= interval.high:
        return "not resolved"
    verdict = "supported" if interval.low > 0 else "contradicted"
    return f"provisionally {verdict} (one seed)" if about_training and not interval.over_seeds else verdict


def _against(interval: Interval, published: float) -> str:
    """What our difference is, beside the paper's."""
    if interval.low is None or interval.high is None:
        return ""
    if interval.high < published:
        return "smaller"
    return "larger" if interval.low > published else "compatible"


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


def _sides(claim: Claim, finished: Finished) -> tuple[Measure, Measure] | None:
    """What the claim compares, if all of its rows were measured."""
    measures = {key: measure for key in claim.rows if (measure := finished.measure(key, claim.column))}
    if measures.keys() != set(claim.rows):
        return None
    higher = intervals.pooled([measures[key] for key in _keys(claim.higher)])
    lower = intervals.pooled([measures[key] for key in _keys(claim.lower)])
    return higher, [claim.times * stratum for stratum in lower]


def paper_difference(claim: Claim, finished: Finished) -> float | None:
    numbers = {key: number for key in claim.rows if (number := finished.published(key, claim.column)) is not None}
    if numbers.keys() != set(claim.rows):
        return None
    higher = mean(numbers[key] for key in _keys(claim.higher))
    lower = mean(numbers[key] for key in _keys(claim.lower))
    return round(higher - claim.times * lower, 6)


def judge(
    claim: Claim, finished: Finished, *, repeats: str, withheld: str | None = None, level: float = LEVEL
) -> JudgedClaim:
    """`repeats` says what the seeds are: "trainings", "splits", or "" for counts, which are exact.

    `withheld` takes the verdict's place.
    """
    column = finished.column(claim.column)
    published = paper_difference(claim, finished)
    judged: JudgedClaim = {
        "claim": _text(claim, finished),
        "primary": claim.primary,
        "verdict": withheld or NOT_MEASURED,
        "difference": None,
        "low": None,
        "high": None,
        "level": level,
        "digits": column.digits,
        "unit": "points" if column.most == 100 else f"in {column.title}",
        "covers": "",
        "paper_difference": published,
        "against_paper": "",
        "seeds_needed": None,
        "overlap_not_checked": [],
    }
    sides = _sides(claim, finished)
    if not sides:
        return judged
    higher, lower = sides
    interval = intervals.paired(higher, lower, max(claim.times, 1) * column.most, level)
    judged["difference"] = interval.estimate
    judged["low"] = interval.low
    judged["high"] = interval.high
    if repeats:
        judged["verdict"] = withheld or verdict_on(interval, about_training=repeats == "trainings")
        judged["covers"] = _covered(interval, f"{len(intervals.by_seed(higher))} {repeats}")
    else:
        judged["verdict"] = withheld or ("supported" if interval.estimate > 0 else "contradicted")
        judged["covers"] = "exact"
    if published is not None and claim.times == 1:  # what is left of a multiple grows with the data, and is no effect
        judged["against_paper"] = "" if withheld else _against(interval, published)
        if interval.over_seeds and published > 0:
            judged["seeds_needed"] = intervals.seeds_needed(higher, lower, published, level) or 0
    unchecked = finished.unchecked(claim.rows, claim.column)
    if unchecked:
        judged["overlap_not_checked"] = unchecked
        judged["verdict"] += f"; {NOT_CHECKED} with {', '.join(unchecked)}"
    return judged


def judge_all(
    claims: Sequence[Claim], finished: Finished, *, repeats: str, withheld: Callable[[Claim], str | None]
) -> list[JudgedClaim]:
    """The primary claims, then the others with intervals that are corrected for how many of them were measured."""
    corrected = intervals.corrected_level(sum(not claim.primary and bool(_sides(claim, finished)) for claim in claims))
    return [
        judge(claim, finished, repeats=repeats, withheld=withheld(claim), level=LEVEL if claim.primary else corrected)
        for claim in sorted(claims, key=lambda claim: not claim.primary)
    ]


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
        return any(self._fails_in(row, column) for row in claim.rows for column in columns)

    def notes(self) -> list[str]:
        failing = [row for row in self.untrained if any(self._fails_in(row, key) for key in self._accuracies())]
        if not failing:
            return []
        return [f"Rows that do not beat their untrained network on every test set: {len(failing)}. Try more epochs."]
