"""How alike a model makes strangers, and two photos of one person, as measured on the gallery itself."""

import math
from dataclasses import dataclass

import numpy as np

from insightface_cb.gallery.strangers import similarity, usual_and_std
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit

_PEOPLE, _PHOTOS = 600, 12  # the sample
_STRANGER_PHOTOS = 1200
_USUAL_OWN = 0.65  # of ArcFace-like models; only for a gallery that has no two photos of anyone
_COPY_DISTANCE = 0.07  # as a share of the strangers'
_SAME_FILE = 1 - 1e-5
_LEAST_APART = 0.5  # in STDs
_TAIL_REACH = 1.3


@dataclass(frozen=True)
class Scale:
    """All but the first are similarities: cosines, moved and stretched so that strangers are at 0 and a copy at 1."""

    strangers: float  # the usual cosine between two people's photos
    std: float  # of the similarity between two people's photos
    own: float  # the usual similarity between two photos of one person
    cut: float  # a photo whose fit to its identity is below this is taken for someone else
    apart: float = 0.0  # an identity's only two photos are taken for two people if their similarity is below this

    def similarity(self, cosines: np.ndarray) -> np.ndarray:
        return similarity(cosines, self.strangers)

    def fits(self, vectors: np.ndarray, members: np.ndarray) -> np.ndarray:
        """Each unit vector's similarity to the centre of the `members`, a mask, with the vector itself left out."""
        weights = members.astype(np.float32)
        count = weights.sum()
        sums = count * self.similarity(vectors @ (weights @ vectors) / count)
        squared_lengths = weights @ sums - weights * (2 * sums - 1)
        return (sums - weights) / np.sqrt(np.maximum(squared_lengths, max(count, 2) - weights))

    @property
    def copy(self) -> float:
        """The similarity from which two photos are near-copies: four times closer than one person's usually are."""
        return 1 - max(min(_COPY_DISTANCE, (1 - self.own) / 4), 1e-4)


def canonical_order(vectors: np.ndarray) -> np.ndarray:
    """By their bytes, so that the order in which vectors arrived cannot change a sum or a tie."""
    return np.argsort(vectors.view(f"V{vectors.shape[1] * vectors.itemsize}").ravel(), kind="stable")


def _spread_over(identities: list[np.ndarray]) -> list[np.ndarray]:
    return identities[:: len(identities) // _PEOPLE + 1]


def _some_photos(features: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Copies of one file count once."""
    vectors = unit(features[rows])
    photos = vectors[canonical_order(vectors)[:_PHOTOS]]
    return photos[~np.tril(photos @ photos.T > _SAME_FILE, -1).any(axis=1)]


def _stranger_cosines(people: list[np.ndarray]) -> np.ndarray:
    people = [photos[: _STRANGER_PHOTOS // len(people)] for photos in people]
    owners = np.repeat(np.arange(len(people)), [len(photos) for photos in people])
    vectors = np.concatenate(people)
    return (vectors @ vectors.T)[owners[:, None] < owners]


def _own_cosine(photos: np.ndarray) -> float:
    """The median for the photo that is most like the others, so that wrong photos do not lower it."""
    cosines = photos @ photos.T
    best = cosines.sum(axis=1).argmax()
    return float(np.median(np.delete(cosines[best], best)))


def _strangers(people: list[np.ndarray], own_cosine: float | None) -> tuple[float, float]:
    """`Scale.strangers` and `Scale.std`. With no second person to go by, those of random directions."""
    random_std = people[0].shape[1] ** -0.5
    if len(people) == 1:
        return 0.0, random_std
    middle, std = usual_and_std(_stranger_cosines(people))
    room = max(1 - middle, 1e-6)
    if len(people) <= 3 and own_cosine is not None and room < 1.3 * (1 - own_cosine):  # one person, several names
        return 0.0, random_std
    std = max(std, random_std)
    standard_error = std / math.sqrt(math.comb(len(people), 2))
    return middle - room * standard_error, std


def _cut(fits: np.ndarray, std: float) -> float:
    """Two STDs, which one stranger in forty reaches.

    It is higher where nearly all right photos fit far better, and lower for a model so weak that many fit no better.
    """
    cut = 2 * std
    right = fits[fits > cut]
    if len(right) >= 100:
        cut = max(cut, float(np.quantile(right, 0.02)) / 2)
    return min(cut, float(np.quantile(fits, 0.75)) - 2 * std)


def _apart(pairs: np.ndarray, std: float, cut: float) -> float:
    """Below the tail of the similarities within identities, going by those that are too high for chance.

    Under a weak model those are not the typical ones, so it falls twice as far as the cut.
    """
    apart = _LEAST_APART * std
    right = pairs[pairs > 2 * std]
    if len(right) >= 20:
        low, middle = np.quantile(right, (0.1, 0.5)).tolist()
        apart = max(apart, low - _TAIL_REACH * (middle - low))
    return min(apart, cut - max(2 * std - cut, 0))


def measure_scale(features: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> Scale:
    """From a bounded sample of `features[rows]`, whose identities are `labels`. The order of the rows plays no part.

    Where the people are too few to tell, it errs towards taking photos for the same person.
    """
    identities = rows_by_label(labels)
    people = [_some_photos(features, rows[mine]) for mine in _spread_over(identities)]
    several = _spread_over([mine for mine in identities if len(mine) > 1])
    deep = [_some_photos(features, rows[mine]) for mine in several]
    deep = [photos for photos in deep if len(photos) > 1]
    own_cosine = float(np.median([_own_cosine(photos) for photos in deep])) if deep else None
    strangers, std = _strangers(people, own_cosine)
    scale = Scale(strangers, std, _USUAL_OWN, 2 * std, _LEAST_APART * std)
    if own_cosine is None:
        return scale
    fits = np.concatenate([scale.fits(photos, np.ones(len(photos), bool)) for photos in deep])
    own = float(similarity(np.array(own_cosine), strangers))
    cut = _cut(fits, std)
    pairs = np.concatenate([(photos @ photos.T)[np.triu_indices(len(photos), 1)] for photos in deep])
    return Scale(strangers, std, max(own, 0.0), cut, _apart(scale.similarity(pairs), std, cut))


def still_fits(stored: Scale, now: Scale) -> bool:
    """Whether a gallery may keep its `stored` scale, so that only the people who changed need sampling again."""
    moves = ((now.strangers - stored.strangers) / (1 - stored.strangers), now.own - stored.own, now.cut - stored.cut)
    return (
        max(map(abs, moves)) < stored.std / 3
        and abs(now.std - stored.std) < stored.std / 8
        and abs(now.apart - stored.apart) < stored.std / 2
    )
