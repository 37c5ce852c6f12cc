"""Our own method, for one identity: a mean of length 1, in which a photo counts as far as it fits the folder's core.

Every limit is relative to the gallery's `Scale`. They were chosen on half of the people of CFP and LFW.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from insightface_cb.gallery.scale import Scale

# As shares of `Scale.own`:
_AGREE = 0.6  # two photos this similar start a core
_CORE = 0.8  # a photo that fits this well joins it
_COHERENT = 0.65  # a core whose photos are less similar is nobody

_APART = 0.25  # two cores are two people if their similarity is below this share of that within them
_HEDGE = 1.5  # a second person's weight is their number of photos, over the first one's, to this power
_SEEDS = 256
_BLOCK = 1024


class Verdict(IntEnum):
    """These numbers are stored in galleries."""

    FITS = 0
    UNSURE = 1  # no two photos of the folder agree, so none can be called the wrong one
    COPY = 2
    SECOND_PERSON = 3
    WRONG = 4


REASONS = {
    Verdict.COPY: "a near-copy of a photo that is kept",
    Verdict.SECOND_PERSON: "shows a second person in this folder",
    Verdict.WRONG: "unlike the folder's other photos",
}


@dataclass(frozen=True)
class Judged:
    """One identity. All but `centre` go with its photos."""

    centre: np.ndarray
    verdicts: np.ndarray
    fits: np.ndarray  # to the folder's core
    originals: np.ndarray  # the position of the photo that each is a near-copy of, or else its own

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
    return second if between < _APART * np.sqrt(within.prod()) else None


def _rising(stds: np.ndarray) -> np.ndarray:
    """A sigmoid, from 0.12 at −1 to 0.88 at 1."""
    return 0.5 + 0.5 * np.tanh(stds)


def _length_one(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-30)


def _weighted_mean(vectors: np.ndarray, fits: np.ndarray, scale: Scale) -> np.ndarray:
    """Where even the best photo fits poorly, the core may be chance, and the weights level out."""
    above = (fits - scale.cut) / scale.std
    doubt = _rising(2 - above.max())
    return _length_one((_rising(above - 0.5) + doubt) @ vectors)


# The centre, the verdicts and the fits.
_Judgement = tuple[np.ndarray, np.ndarray, np.ndarray]


def _one_person(vectors: np.ndarray, fits: np.ndarray, scale: Scale) -> _Judgement:
    members = fits >= scale.cut
    if members.sum() > 1:  # a profile that is unlike the core may be like the other profiles
        fits = np.maximum(fits, scale.fits(vectors, members))
    return _weighted_mean(vectors, fits, scale), np.where(fits < scale.cut, Verdict.WRONG, Verdict.FITS), fits


def _two_people(vectors: np.ndarray, fits: np.ndarray, scale: Scale) -> _Judgement:
    """`fits` has a row for each. The one with more photos is kept.

    The closer the numbers, the likelier it is that the other owns the folder, and the more the centre leans to them.
    """
    sides = fits.argmax(axis=0)
    neither = fits.max(axis=0) < scale.cut
    counts = np.bincount(sides[~neither], minlength=2)
    larger = counts.argmax()
    verdicts = np.where(sides == larger, Verdict.FITS, Verdict.SECOND_PERSON)
    verdicts[neither] = Verdict.WRONG
    weights = (counts / counts.max()) ** _HEDGE
    centre = np.zeros(vectors.shape[1])
    for side in np.flatnonzero(counts):
        mine = sides == side
        centre += weights[side] * _weighted_mean(vectors[mine], fits[side, mine], scale)
    return _length_one(centre), verdicts, fits[larger]


def _judge_distinct(vectors: np.ndarray, scale: Scale) -> _Judgement:
    """Two or more photos, with no near-copies."""
    core = _core(vectors, scale)
    fits = scale.fits(vectors, core)
    if fits.max() < scale.cut:
        return _length_one(vectors.sum(axis=0)), np.full(len(vectors), Verdict.UNSURE), fits
    second = _second_core(vectors, core, scale)
    if second is None:
        return _one_person(vectors, fits, scale)
    return _two_people(vectors, np.stack([fits, scale.fits(vectors, second)]), scale)


def judge(vectors: np.ndarray, scale: Scale) -> Judged:
    """Weigh one identity's unit vectors. At least one of them is kept."""
    if len(vectors) == 1:
        return Judged(vectors[0], np.zeros(1, np.int64), np.ones(1, np.float32), np.zeros(1, np.int64))
    originals = _originals(vectors, scale)
    distinct, places = np.unique(originals, return_inverse=True)
    if len(distinct) == 1:
        centre, verdicts, fits = _length_one(vectors.sum(axis=0)), np.zeros(1, np.int64), np.ones(1, np.float32)
    else:
        centre, verdicts, fits = _judge_distinct(vectors[distinct], scale)
    verdicts = verdicts[places]
    verdicts[(originals != np.arange(len(vectors))) & (verdicts <= Verdict.UNSURE)] = Verdict.COPY
    if not centre.any():  # photos that cancel out
        centre = vectors[0]
    return Judged(centre.astype(np.float32), verdicts, fits[places], originals)
