"""All that `verify` says about its sets of pairs, also by any grouping of them, such as gender."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from insightface_cb.data.names import plain
from insightface_cb.errors import UserError
from insightface_cb.evaluation.discovery import RFW_GROUPS
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.evaluation.pairs import PairSet
from insightface_cb.formats import text
from insightface_cb.metrics import verification

_GROUP = ("group", "gender", "sex", "race", "ethnicity", "age")
_COLUMNS = [("pair", *text.IDENTITY), _GROUP]
MIXED, UNGROUPED = "(mixed)", "(no group)"


def _read(path: Path, key_of: Callable[[str], str]) -> dict[str, str]:
    """The group of each row's key. A group goes by the first of its spellings."""

    def parse(fields: list[str]) -> tuple[str, str, str]:
        name, group = map(text.unshield, text.exactly(fields, 2))
        if not name:
            raise ValueError("it does not say whose group this is")
        return name, key_of(name), group

    groups: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for name, key, typed in text.read_rows(path, "an identity or a pair's number, and its group", parse, _COLUMNS):
        spelling = unicodedata.normalize("NFKC", typed).casefold().rstrip(".")
        group = spellings.setdefault(spelling, typed) or UNGROUPED
        if groups.setdefault(key, group) != group:
            raise UserError(f"{path} puts {name} in both {groups[key]} and {group}. Keep one.")
    return groups


def _key(name: str) -> str:
    """A spreadsheet turns the identity 007 into 7, and the pair 7 into 7.0."""
    try:
        return str(text.integer(name))
    except ValueError:
        return plain(name)


def _lists_pairs(path: Path, people: set[str], count: int) -> bool:
    if text.has_header(path, _COLUMNS):
        return text.has_header(path, [("pair",), _GROUP])
    keys = _read(path, _key).keys()
    numbers = keys & set(map(str, range(1, count + 1)))
    if numbers and keys & people:
        raise UserError(f"The numbers in {path} may be people or pairs. Head it identity,group or pair,group.")
    return bool(numbers)


def _groups_of_pairs(path: Path, count: int) -> np.ndarray:
    def number(field: str) -> str:
        if not 1 <= text.integer(field) <= count:
            raise ValueError(f"the pairs count from 1 to {count:,}, so there is no pair {field}")
        return _key(field)

    groups = _read(path, number)
    return np.array([groups.get(str(pair), UNGROUPED) for pair in range(1, count + 1)], object)


def _groups_of_people(path: Path, people: list[str]) -> np.ndarray:
    groups = _read(path, _key)
    sides = np.array([groups.get(person, UNGROUPED) for person in people], object).reshape(-1, 2)
    shared = np.where(sides[:, 0] == sides[:, 1], sides[:, 0], MIXED)
    return np.where((sides == UNGROUPED).any(axis=1), UNGROUPED, shared)


def read_groups(path: Path, pairs: PairSet) -> np.ndarray:
    """Each pair's group, from rows of `identity,group` or of `pair,group`, with pairs numbered from 1."""
    people = [_key(name) for name in pairs.listed.people] if pairs.listed else []
    if _lists_pairs(path, set(people), len(pairs.same)):
        groups = _groups_of_pairs(path, len(pairs.same))
    else:
        groups = _groups_of_people(path, people)
    if (groups == UNGROUPED).all():
        raise UserError(
            f"{path} gives no pair of {pairs.path} a group. Give rows of pair,group, "
            "or of identity,group for the people that a pair list names."
        )
    return groups


@dataclass(frozen=True)
class GroupAccuracy:
    accuracy: float
    pairs: int
    same: int  # of those, the same-person pairs


def accuracy_by_group(correct: np.ndarray, same: np.ndarray, groups: np.ndarray) -> dict[str, GroupAccuracy]:
    """Under the whole set's thresholds, as a deployed system has one for everybody."""
    found = {}
    for group in sorted(set(groups)):
        mine = groups == group
        found[group] = GroupAccuracy(float(100 * correct[mine].mean()), int(mine.sum()), int(same[mine].sum()))
    return found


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
