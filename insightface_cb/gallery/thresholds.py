"""The distance below which a probe gets a name, for a target share of strangers who get one by mistake.

A gallery holds no strangers, so its own photos stand in for them, each compared with everybody but its owner. A large
gallery's threshold is counted off their distances. A small one has too few for that, so a fitted curve limits it too.
Photos of real strangers need only be counted. docs/thresholds.md has the rates that all this gives.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.gallery.methods.robust import judge
from insightface_cb.gallery.methods.sampling import Sampled, Sampling, sample_one
from insightface_cb.gallery.scale import Scale, canonical_order
from insightface_cb.gallery.search import half_squares, nearest
from insightface_cb.gallery.strangers import FEW_PEOPLE, USUAL, Strangers, fit_to_others, fit_to_own_people
from insightface_cb.metrics.labels import rank_within_label
from insightface_cb.metrics.open_set import threshold_at
from insightface_cb.metrics.vectors import check_features, group_sums, unit

_LEAST_PHOTOS, _MOST_PHOTOS = 5000, 50_000  # to hold out
_SOME_MATCHES, _ENOUGH_MATCHES = 2, 10  # people × FPIR from which counting may overrule the curve, and replaces it
_PROBES, _MOST_OF_ONE = 1000, 100  # photos that are left out in turn, and that are read of one person
_LEAST_MATCHES, _LEAST_PEOPLE = 3, 0.5  # real strangers' photos × FPIR, and their number × FPIR
_AT_ONCE = 1 << 14
_CURVE_VECTORS = 2000
_CURVE_AIM = 0.5  # of the target: aimed at all of it, the curve sometimes passed it on LFW
_NO_CHANCE = 0.001  # an FPIR
# A few people cannot show a model's tail, so they must meet the usual bar of ArcFace-like models. The size of their
# cosines tells if theirs is plainly such a model, or may be one, and gets a curve too, or is not.
_FEW_BAR = 0.47
_PLAINLY_USUAL = 0.15
_MAYBE_USUAL, _LEEWAY = 0.13, 0.16


class NoThreshold(UserError):
    """The gallery cannot tell how close strangers come."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"No safe threshold can be known: {reason}. Calibrate on real strangers with {option('strangers')}, or "
            f"give {option('threshold')}, a distance from 0 to 2, such as the one that {FEW_PEOPLE} or more people "
            "calibrate to under this model."
        )


@dataclass(frozen=True)
class SourcePhotos:
    """One identity's enrolled photos, in any order."""

    features: np.ndarray
    kept: np.ndarray
    confirmed: np.ndarray


@dataclass(frozen=True)
class SampledGallery:
    """What calibration needs of a gallery. It asks `photos_of` a label for a bounded number of people."""

    vectors: np.ndarray
    labels: np.ndarray  # of the vectors; they ascend from 0, and leave none out
    sampling: Sampling
    scale: Scale
    photos_of: Callable[[int], SourcePhotos]

    @property
    def people(self) -> int:
        return int(self.labels[-1]) + 1

    def some_people(self, count: int) -> list[int]:
        """Up to `count` labels, in a fixed random order."""
        return np.random.default_rng(0).permutation(self.people)[:count].tolist()

    def rows_of(self, labels: np.ndarray) -> np.ndarray:
        """For each label, the start and the end of its vectors."""
        return np.searchsorted(self.labels, np.column_stack([labels, labels + 1]))


def photos_needed(fpir: float) -> int:
    """How many photos to hold out, if there are that many."""
    if not 1 / _MOST_PHOTOS <= fpir < 1:
        raise UserError(
            f"{option('fpir')} must be from {1 / _MOST_PHOTOS:g} to below 1. "
            f"For a lower rate, give {option('threshold')}."
        )
    return min(max(_LEAST_PHOTOS, round(50 / fpir)), _MOST_PHOTOS)


def _check_telling(strangers: Strangers) -> None:
    if strangers.mean > 1 - 1e-6:
        raise NoThreshold("everybody in the gallery has the same vector")
    if strangers.people >= FEW_PEOPLE:
        return
    too_few = f"these {strangers.people} people are too few"
    duplicates = strangers.people * (strangers.people - 1) // 2 - strangers.pairs
    if strangers.pairs < 3 or 2 * duplicates > strangers.people:
        raise NoThreshold(f"{too_few}, as the model takes some of them for one person")
    if strangers.size > _MAYBE_USUAL + _LEEWAY / strangers.pairs**0.5:
        raise NoThreshold(
            f"{too_few}, as the model does not set them well apart (their cosines are about {strangers.size:.2f})"
        )


def _fitted(strangers: Strangers, halves: np.ndarray, labels: np.ndarray, fpir: float) -> float:
    """The distance at which a stranger's chances of matching each person add up to `fpir`."""
    counts = np.bincount(labels)
    some = slice(None, None, len(labels) // _CURVE_VECTORS + 1)
    lengths = np.sqrt(2 * halves[some].astype(np.float64)).clip(min=1e-6)
    shares = 1 / counts[labels[some]]
    people = shares * len(counts) / shares.sum()  # how many each of these vectors stands for
    safe, unsafe = 0.0, 2.0
    for _ in range(30):
        distance = (safe + unsafe) / 2
        cosines = (1 + lengths**2 - distance**2) / (2 * lengths)
        below_bar = len(counts) < FEW_PEOPLE and people @ cosines / len(counts) < _FEW_BAR
        if below_bar or people @ strangers.chance_above(cosines) > fpir:
            unsafe = distance
        else:
            safe = distance
    return safe


def _beyond_chance(photos: np.ndarray, matches: np.ndarray, curve: Strangers, people: int, fpir: float) -> np.ndarray:
    """Which unit `photos` are closer to their `matches` than a stranger comes to any of so many `people`."""
    cosines = np.einsum("ij,ij->i", photos, unit(matches)).astype(np.float64)
    return people * curve.chance_above(cosines) < min(_NO_CHANCE, fpir / 10)


def _held_out(gallery: SampledGallery, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` unit photos and their owners, everybody's first before anybody's second.

    Wrong photos are left out, as they may show someone else in the gallery.
    """
    people = gallery.some_people(count)
    photos = []
    for label in people:
        source = gallery.photos_of(label)
        vectors = unit(source.features[source.kept])
        vectors = vectors[canonical_order(vectors)]
        if not (gallery.sampling.robust or gallery.sampling.prunes):
            vectors = vectors[:_MOST_OF_ONE]
            vectors = vectors[judge(vectors, gallery.scale).kept]
        photos.append(vectors[: 2 * count // len(people)].copy())
    rounds = np.concatenate([np.arange(len(mine)) for mine in photos])
    rows = np.argsort(rounds, kind="stable")[:count]
    return np.concatenate(photos)[rows], np.repeat(people, [len(mine) for mine in photos])[rows]


def estimate_threshold(gallery: SampledGallery, fpir: float) -> float:
    """The threshold for the target `fpir`, from the gallery's own people."""
    count = photos_needed(fpir)
    people = gallery.people
    if people < 3:
        raise NoThreshold(f"it takes 3 people to see how alike a model makes strangers, and the gallery has {people}")
    photos, owners = _held_out(gallery, count)
    strangers = fit_to_own_people(gallery.vectors, gallery.labels, photos, owners)
    _check_telling(strangers)
    if people < FEW_PEOPLE and strangers.size <= _PLAINLY_USUAL:
        strangers = USUAL
    halves = half_squares(gallery.vectors)
    rows, distances = nearest(gallery.vectors, photos, halves, gallery.rows_of(owners))

    # A photo that comes closer than chance allows is no stranger's: its person has two names, or its label is wrong.
    matched = _beyond_chance(photos, gallery.vectors[rows], strangers, people, fpir)
    duplicate = 2 * np.bincount(owners, matched) > np.bincount(owners)
    distances = distances[~matched & ~duplicate[owners]]
    expected = min(people, len(photos)) * fpir
    cautious = None
    if expected >= _SOME_MATCHES:
        cautious = threshold_at(distances, fpir * (1 - expected**-0.5))  # less the count's standard error
    if cautious is not None and expected >= _ENOUGH_MATCHES:
        return cautious
    threshold = _fitted(strangers, halves, gallery.labels, fpir * _CURVE_AIM)
    counted = threshold_at(distances, fpir)
    if counted is not None:
        threshold = min(threshold, counted)
    return threshold if cautious is None else max(threshold, cautious)


def _distance(gallery: SampledGallery, photo: np.ndarray, rest: Sampled) -> float:
    """From a photo to the `rest` of its person. Under our method, as if that had one more photo, as it really has."""
    if rest.contested:
        return np.inf
    if not gallery.sampling.robust:
        return float(np.linalg.norm(rest.vectors - photo, axis=1).min())
    # A photo's product with the mean of n others does not depend on n, but that mean is shorter for a larger n.
    own = max(gallery.scale.strangers + gallery.scale.own * (1 - gallery.scale.strangers), 0)
    count = int(rest.kept.sum())
    squares = own + (1 - own) / np.array([count, count + 1])
    cosine = float(rest.vectors[0] @ photo) * math.sqrt(squares[0] / squares[1])
    return math.sqrt(max(2 - 2 * cosine, 0))


def _left_out(gallery: SampledGallery, label: int, count: int) -> Iterator[tuple[np.ndarray, float]]:
    """Up to `count` right photos of a person, each with its distance from that person, sampled without it."""
    source = gallery.photos_of(label)
    vectors = unit(source.features)
    order = canonical_order(vectors)[:_MOST_OF_ONE]
    vectors, confirmed = vectors[order], source.confirmed[order]
    judged = judge(vectors, gallery.scale, confirmed)
    for at in np.flatnonzero(judged.kept)[:count]:
        others = judged.originals != judged.originals[at]  # its near-copies would find it
        if others.any():
            rest = sample_one(vectors[others], gallery.sampling, gallery.scale, confirmed[others])
            yield vectors[at].copy(), _distance(gallery, vectors[at], rest)


def share_found(gallery: SampledGallery, threshold: float) -> float | None:
    """An estimate of the share of known people's photos that get their name. None if nobody has two photos."""
    each = math.ceil(_PROBES / gallery.people)
    trials = ((label, *one) for label in gallery.some_people(_LEAST_PHOTOS) for one in _left_out(gallery, label, each))
    sample = list(islice(trials, _PROBES))
    if not sample:
        return None
    owners, probes, distances = map(np.array, zip(*sample, strict=True))
    found = distances < threshold
    if gallery.people > 1:
        found &= distances < nearest(gallery.vectors, probes, skip=gallery.rows_of(owners))[1]
    return float(found.mean())


@dataclass(frozen=True)
class StrangerDistances:
    """How near photos of real strangers come to a gallery."""

    distances: np.ndarray
    people: np.ndarray  # a number for the person in each photo
    enrolled: tuple[tuple[int, int], ...] = ()  # those left out: a photo's row, and the label that it seems to show


def distances_of_strangers(
    gallery: SampledGallery, features: np.ndarray, identities: np.ndarray | None, fpir: float
) -> StrangerDistances:
    """Without `identities`, each photo shows another person. Those who seem to be enrolled are left out."""
    photos_needed(fpir)
    check_features(features, "the strangers' features")
    if features.shape[1] != gallery.vectors.shape[1]:
        raise UserError(
            f"The strangers' vectors have {features.shape[1]} dimensions and the gallery's "
            f"{gallery.vectors.shape[1]}. Embed both with one model."
        )
    _, first_rows, people = np.unique(
        np.arange(len(features)) if identities is None else identities, return_index=True, return_inverse=True
    )
    _check_enough(people, fpir)
    halves = half_squares(gallery.vectors)
    blocks = (unit(features[start : start + _AT_ONCE]) for start in range(0, len(features), _AT_ONCE))
    distances = np.concatenate([nearest(gallery.vectors, block, halves)[1] for block in blocks])
    centres = unit(group_sums(features, people, len(first_rows), normalise=True))
    rows = nearest(gallery.vectors, centres, halves)[0]
    curve = fit_to_others(gallery.vectors, gallery.labels, centres)
    enrolled = _beyond_chance(centres, gallery.vectors[rows], curve, gallery.people, fpir)
    pairs = zip(first_rows[enrolled].tolist(), gallery.labels[rows[enrolled]].tolist(), strict=True)
    real = ~enrolled[people]
    _check_enough(people[real], fpir, int(enrolled.sum()))
    return StrangerDistances(distances[real], people[real], tuple(pairs))


def _enough(people: np.ndarray, fpir: float) -> bool:
    counts = np.unique(people, return_counts=True)[1]
    if not len(counts):
        return False
    return len(counts) * fpir + 1e-9 >= max(_LEAST_MATCHES * float(np.mean(1 / counts)), _LEAST_PEOPLE)


def _check_enough(people: np.ndarray, fpir: float, enrolled: int = 0) -> None:
    if _enough(people, fpir):
        return
    besides = f", besides {enrolled:,} people who seem to be in the gallery," if enrolled else ""
    raise UserError(
        f"{len(people):,} photos of {len(np.unique(people)):,} strangers{besides} are too few for an FPIR of {fpir:g}. "
        f"It takes {math.ceil(_LEAST_MATCHES / fpir):,} people with one photo each, or "
        f"{math.ceil(_LEAST_PEOPLE / fpir):,} with {_LEAST_MATCHES / _LEAST_PEOPLE:g} each. "
        f"Give more, or a higher {option('fpir')}."
    )


def threshold_from(strangers: StrangerDistances, fpir: float) -> float | None:
    """The largest threshold at which the share of strangers named, plus its standard error, is within `fpir`.

    Each person counts once, with the share of their photos that are named. None if they are too few for `fpir`.
    """
    if not _enough(strangers.people, fpir):
        return None
    order = np.argsort(strangers.distances, kind="stable")
    people = strangers.people[order]
    counts = np.bincount(people)
    steps = 1 / counts[people]
    named = np.cumsum(steps)
    variances = np.cumsum((2 * rank_within_label(people) + 1) * steps**2)  # each person's share, squared and summed
    within = np.count_nonzero(named + np.sqrt(variances) <= fpir * np.count_nonzero(counts))
    return float(strangers.distances[order[max(within - 1, 0)]])
