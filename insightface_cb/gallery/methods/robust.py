"""Our own method, for one identity: a mean of length 1 of the photos that show its main person.

Every limit is relative to the gallery's `Scale`. They were chosen on half of the people of CFP and LFW.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from insightface_cb.gallery.scale import Scale

# As shares of `Scale.own`:
_AGREE = 0.6  # two photos this similar start a core
_CORE = 0.8  # a photo that fits this well joins it
_COHERENT = 0.65  # a core whose photos are less similar is nobody

_APART = 0.25  # two cores are two people if their similarity is below this share of that within them
_SEEDS = 256
_BLOCK = 1024
_ALONE = -1  # the group of a photo that is like no other


class Verdict(IntEnum):
    """These numbers are stored in galleries."""

    FITS = 0
    UNSURE = 1  # no two photos of the identity agree, so none can be called the wrong one
    COPY = 2
    SECOND_PERSON = 3
    WRONG = 4


REASONS = {
    Verdict.COPY: "a near-copy of a photo that is kept",
    Verdict.SECOND_PERSON: "shows a second person under this name",
    Verdict.WRONG: "unlike the identity's other photos",
}


@dataclass(frozen=True)
class Judged:
    """One identity. The arrays but `vectors` go with its photos."""

    vectors: np.ndarray  # to search it by: one, or if it is contested, one for each person who may own the name
    verdicts: np.ndarray
    fits: np.ndarray  # to the core of its main person
    originals: np.ndarray  # the position of the photo that each is a near-copy of, or else its own
    contested: bool = False

    @property
    def kept(self) -> np.ndarray:
        return self.verdicts <= Verdict.UNSURE


def _originals(vectors: np.ndarray, scale: Scale) -> np.ndarray:
    """Each photo's first near-copy among the earlier originals. A photo with none is an original."""
    originals = np.arange(len(vectors))
    is_original = np.ones(len(vectors), bool)
    least = scale.strangers + scale.copy * (1 - scale.strangers)
    for top in range(0, len(vectors), _BLOCK):
        near = vectors[top : top + _BLOCK] @ vectors[: top + _BLOCK].T >= least
        np.fill_diagonal(near[:, top:], True)
        for at in top + np.flatnonzero(near.argmax(axis=1) < top + np.arange(len(near))):
            originals[at] = (near[at - top] & is_original[: near.shape[1]]).argmax()
            is_original[at] = originals[at] == at
    return originals


def _core(vectors: np.ndarray, scale: Scale) -> np.ndarray:
    """Of two or more photos, the largest group that clearly shows one person; at least the two that agree best."""
    seeds = vectors[:_SEEDS]  # canonical order is as good as a random one
    similarities = scale.similarity(seeds @ seeds.T)
    np.fill_diagonal(similarities, -np.inf)
    agreeing = similarities >= min(_AGREE * scale.own, similarities.max())
    seed = np.where(agreeing, 2 + similarities.clip(min=-1), 0).sum(axis=1).argmax()  # mainly by their number
    core = np.zeros(len(vectors), bool)
    core[: len(seeds)] = agreeing[seed]
    core[seed] = True
    for _ in range(2):
        fits = scale.fits(vectors, core)
        core = fits >= min(_CORE * scale.own, np.partition(fits, -2)[-2])
    return core


def _within(vectors: np.ndarray, scale: Scale) -> float:
    """The mean similarity of all pairs."""
    total = vectors.sum(axis=0)
    return float(scale.similarity((total @ total - len(vectors)) / (len(vectors) * (len(vectors) - 1))))


def _second_core(vectors: np.ndarray, first: np.ndarray, scale: Scale) -> np.ndarray | None:
    """The core of the other photos, if it shows another person, and not the same one from another side."""
    if (~first).sum() < 2:
        return None
    second = np.zeros(len(vectors), bool)
    second[~first] = _core(vectors[~first], scale)
    ones, others = vectors[first], vectors[second]
    within = np.array([_within(ones, scale), _within(others, scale)])
    if within.min() <= max(_COHERENT * scale.own, 3 * scale.std):
        return None
    between = scale.similarity(ones.mean(axis=0) @ others.mean(axis=0))
    return second if between < max(_APART * np.sqrt(within.prod()), scale.apart) else None


def _rising(stds: np.ndarray) -> np.ndarray:
    """A sigmoid, from 0.12 at −1 to 0.88 at 1."""
    return 0.5 + 0.5 * np.tanh(stds)


def _mean(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of length 1, as a row."""
    total = (weights @ vectors).astype(np.float32)
    length = math.sqrt(total @ total)
    return total[None] / length if length else vectors[:1]  # photos may cancel out


def _weighted_mean(vectors: np.ndarray, fits: np.ndarray, members: np.ndarray, scale: Scale) -> np.ndarray:
    """Of the `members`. Where even the best photo fits poorly, the core may be chance, and the weights level out."""
    above = (fits - scale.cut) / scale.std
    doubt = _rising(2 - above[members].max())
    return _mean(vectors, (_rising(above - 0.5) + doubt) * members)


@dataclass(frozen=True)
class _Groups:
    """Whom an identity's distinct photos show. Group 0 is its main person, who has the most."""

    groups: np.ndarray
    verdicts: np.ndarray
    fits: np.ndarray  # to the main person
    own_fits: np.ndarray  # to the photo's own group
    contested: bool = False


def _none_agree(fits: np.ndarray, scale: Scale) -> _Groups:
    """Two photos of one person often fail to agree, as a profile and a frontal one do. Three seldom do."""
    contested = len(fits) > 2 or bool(fits.max() < scale.apart)
    groups = np.full(len(fits), _ALONE if contested else 0)
    return _Groups(groups, np.full(len(fits), Verdict.UNSURE), fits, fits, contested)


def _one_person(vectors: np.ndarray, fits: np.ndarray, scale: Scale) -> _Groups:
    members = fits >= scale.cut
    if members.sum() > 1:  # a profile that is unlike the core may be like the other profiles
        fits = np.maximum(fits, scale.fits(vectors, members))
    wrong = fits < scale.cut
    return _Groups(np.where(wrong, _ALONE, 0), np.where(wrong, Verdict.WRONG, Verdict.FITS), fits, fits)


def _two_people(fits: np.ndarray, scale: Scale) -> _Groups:
    """`fits` has a row for each."""
    sides, own_fits = fits.argmax(axis=0), fits.max(axis=0)
    neither = own_fits < scale.cut
    larger = np.bincount(sides[~neither], minlength=2).argmax()
    groups = np.where(neither, _ALONE, sides != larger)
    verdicts = np.select([neither, groups == 0], [Verdict.WRONG, Verdict.FITS], Verdict.SECOND_PERSON)
    return _Groups(groups, verdicts, fits[larger], own_fits)


def _without_majority(vectors: np.ndarray, found: _Groups, scale: Scale) -> _Groups:
    """The main person keeps the name only with two photos more than anybody else.

    For that, a rival need not be as clearly one person as a second core is.
    """
    groups, own_fits = found.groups.copy(), found.own_fits.copy()
    rest = np.flatnonzero(groups != 0)
    if groups.max() == 0 and len(rest) > 1:
        own_fits[rest] = scale.fits(vectors[rest], _core(vectors[rest], scale))
        groups[rest[own_fits[rest] >= scale.cut]] = 1
    lead = (groups == 0).sum() - max((groups == 1).sum(), 1)
    return replace(found, groups=groups, own_fits=own_fits, contested=True) if lead < 2 else found


def _grouped(vectors: np.ndarray, scale: Scale) -> _Groups:
    """Two or more photos, with no near-copies."""
    core = _core(vectors, scale)
    fits = scale.fits(vectors, core)
    if fits.max() < scale.cut:
        return _none_agree(fits, scale)
    second = _second_core(vectors, core, scale)
    if second is None:
        found = _one_person(vectors, fits, scale)
    else:
        found = _two_people(np.stack([fits, scale.fits(vectors, second)]), scale)
    has_majority = 2 * np.count_nonzero(found.groups == 0) > len(vectors)
    return found if has_majority else _without_majority(vectors, found, scale)


def _as_confirmed(vectors: np.ndarray, found: _Groups, confirmed: np.ndarray, scale: Scale) -> _Groups:
    """The name goes to the groups of the confirmed photos.

    A main person with twice their photos stays too, as those are then likely to be hard photos of that person.
    """
    owners = np.setdiff1d(found.groups[confirmed], [_ALONE])
    theirs = max(np.isin(found.groups, owners).sum(), 1)
    if not found.contested and (found.groups == 0).sum() >= 2 * theirs:
        owners = np.union1d(owners, [0])
    to_confirmed = scale.fits(vectors, confirmed)
    alike = (found.groups == _ALONE) & (to_confirmed >= max(_AGREE * scale.own, scale.cut))
    kept = confirmed | alike | np.isin(found.groups, owners)
    verdicts = np.select([kept, found.groups == _ALONE], [Verdict.FITS, Verdict.WRONG], Verdict.SECOND_PERSON)
    own_fits = np.select([confirmed, alike], [1, to_confirmed], found.own_fits)
    return _Groups(np.where(kept, 0, _ALONE), verdicts, found.fits, own_fits)


def _searched_by(vectors: np.ndarray, found: _Groups, scale: Scale) -> np.ndarray:
    """A contested identity gets a vector for each rival. One between them would be close to none of their photos."""
    if not found.contested:
        return _weighted_mean(vectors, found.own_fits, found.groups == 0, scale)
    groups = range(found.groups.max() + 1)
    means = [_weighted_mean(vectors, found.own_fits, found.groups == group, scale) for group in groups]
    if len(means) < 2:
        means.append(vectors[found.groups == _ALONE])
    return np.concatenate(means)


def judge(vectors: np.ndarray, scale: Scale, confirmed: np.ndarray | None = None) -> Judged:
    """Weigh one identity's unit vectors. At least one is kept, and so is each that the mask `confirmed` marks."""
    if len(vectors) == 1:
        return Judged(vectors, np.zeros(1, np.int64), np.ones(1, np.float32), np.zeros(1, np.int64))
    originals = _originals(vectors, scale)
    is_copy = originals != np.arange(len(vectors))
    if confirmed is None:
        confirmed = np.zeros(len(vectors), bool)
    if not originals.any():
        verdicts = np.where(is_copy & ~confirmed, Verdict.COPY, Verdict.FITS)
        return Judged(_mean(vectors, np.ones(len(vectors))), verdicts, np.ones(len(vectors), np.float32), originals)
    distinct = vectors[~is_copy]
    places = np.flatnonzero(~is_copy).searchsorted(originals)  # of each photo's original, among the distinct ones
    found = _grouped(distinct, scale)
    if confirmed.any():
        found = _as_confirmed(distinct, found, np.bincount(places, confirmed) > 0, scale)
    verdicts = found.verdicts[places]
    if len(distinct) < len(vectors):
        verdicts[is_copy & ~confirmed & (verdicts <= Verdict.UNSURE)] = Verdict.COPY
    return Judged(_searched_by(distinct, found, scale), verdicts, found.fits[places], originals, found.contested)
