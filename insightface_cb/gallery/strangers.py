"""How alike a model makes strangers: their usual cosine and its spread, and a curve for the chance of a high one.

A similarity is a cosine, moved and stretched so that the usual stranger is at 0 and a copy at 1. It stays the same when
all of a model's cosines run high.
"""

from dataclasses import dataclass

import numpy as np

from insightface_cb.metrics.vectors import unit

FEW_PEOPLE = 10
_PEOPLE, _PHOTOS = 400, 2000  # the sample
_LEAST_STD = 0.1  # that of an ArcFace-like model; a better one gets no looser threshold from the curve
_PRIOR_STD, _PRIOR_PAIRS = 0.13, 4  # counts as much as this many pairs of people
_TAIL_FREEDOM = 30  # look-alikes make the tail heavier than a normal one: that of Student's t with these degrees
_TAIL, _PAIRS_IN_TAIL = 0.01, 10
_PAIRS_FOR_TAIL = round(_PAIRS_IN_TAIL / _TAIL)
_SAME_PERSON, _SAME_PERSON_STDS = 0.37, 4.5
_QUARTILE = 0.6745  # in STDs


def similarity(cosines: np.ndarray, usual: float) -> np.ndarray:
    """Where `usual` is the strangers' cosine."""
    return (cosines - usual) / max(1 - usual, 1e-9)


def usual_and_std(cosines: np.ndarray) -> tuple[float, float]:
    """The median cosine and the similarities' STD, from the lower half: the high ones may be no strangers'."""
    low, middle = np.quantile(cosines, (0.25, 0.5), method="lower").tolist()
    return middle, (middle - low) / _QUARTILE / max(1 - middle, 1e-6)


@dataclass(frozen=True)
class Strangers:
    """The curve of a stranger's cosine with one person of a gallery."""

    mean: float  # cosine
    std: float  # of the stretched similarities
    people: int  # on whom these were measured
    pairs: int  # of those people

    @property
    def size(self) -> float:
        """About the root mean square of the cosines."""
        return float(np.hypot(self.mean, self.std))

    def chance_above(self, cosines: np.ndarray) -> np.ndarray:
        """The fewer the people, the wider the curve, as its mean and STD are then less sure."""
        from scipy.special import stdtr

        variance = (self.pairs * self.std**2 + _PRIOR_PAIRS * _PRIOR_STD**2) / (self.pairs - 1 + _PRIOR_PAIRS)
        std = max(variance**0.5, _LEAST_STD) * (1 + 1 / self.pairs) ** 0.5
        return stdtr(min(2 * self.people, _TAIL_FREEDOM), -_stretched(similarity(cosines, self.mean)) / std)


USUAL = Strangers(0, _LEAST_STD, _PEOPLE, _PAIRS_FOR_TAIL)  # under an ArcFace-like model


def _stretched(similarities: np.ndarray) -> np.ndarray:
    """Fisher's z, which makes them close to normal. Below 0 a similarity has no bound, and stays as it is."""
    return np.where(similarities > 0, np.arctanh(similarities.clip(0, 1 - 1e-12)), similarities)


def _cosines_by_person(vectors: np.ndarray, labels: np.ndarray, people: np.ndarray, photos: np.ndarray) -> np.ndarray:
    """(photos, people): the cosine with the most similar of each person's vectors."""
    starts = np.searchsorted(labels, people)
    ends = np.searchsorted(labels, people + 1)
    columns = [(unit(vectors[start:end]) @ photos.T).max(axis=0) for start, end in zip(starts, ends, strict=True)]
    return np.column_stack(columns).astype(np.float64)


def _two_people(cosines: np.ndarray, people: int) -> np.ndarray:
    """Of the cosines between pairs of so many `people`, False for those that are far too high for two people."""
    usual, std = usual_and_std(cosines)
    limit = _SAME_PERSON
    if people >= FEW_PEOPLE:
        limit = max(limit, np.tanh(_SAME_PERSON_STDS * std))
    return similarity(cosines, usual) <= limit


def _curve(cosines: np.ndarray, people: int, pairs: int) -> Strangers:
    from scipy.special import stdtrit

    mean = min(float(cosines.mean()), 1 - 1e-9)
    stretched = _stretched(similarity(cosines, mean))
    if pairs >= _PAIRS_FOR_TAIL:
        # The closest pairs show if a model's tail is thinner. They cannot show a heavier one, being often one person.
        quantiles = 1 - np.array([_TAIL, _PAIRS_IN_TAIL / pairs])
        std = (np.quantile(stretched, quantiles) / stdtrit(_TAIL_FREEDOM, quantiles)).min()
    else:
        std = np.sqrt(np.mean(stretched**2))
    return Strangers(mean, float(std), people, pairs)


def fit_to_own_people(vectors: np.ndarray, labels: np.ndarray, photos: np.ndarray, owners: np.ndarray) -> Strangers:
    """From the first of the unit `photos`, whose labels are `owners`. It takes two people or more."""
    first = np.sort(np.unique(owners, return_index=True)[1])
    people = np.sort(owners[first[:_PEOPLE]])
    rows = np.flatnonzero(np.isin(owners, people))[:_PHOTOS]
    owner = np.searchsorted(people, owners[rows])
    cosines = _cosines_by_person(vectors, labels, people, photos[rows])
    between = np.stack([cosines[owner == person].mean(axis=0) for person in range(len(people))])
    pairs = np.triu_indices(len(people), 1)
    different = np.zeros(between.shape, bool)
    different[pairs] = _two_people((between + between.T)[pairs] / 2, len(people))
    return _curve(cosines[(different | different.T)[owner]], len(people), int(different.sum()))


def fit_to_others(vectors: np.ndarray, labels: np.ndarray, others: np.ndarray) -> Strangers:
    """From a unit vector for each of some `others`, few of whom are any one person of the gallery."""
    count = int(labels[-1]) + 1
    others = others[:: len(others) // _PHOTOS + 1]
    cosines = _cosines_by_person(vectors, labels, np.arange(0, count, count // _PEOPLE + 1), others).ravel()
    cosines = cosines[_two_people(cosines, len(others))]
    return _curve(cosines, len(others), len(cosines))
