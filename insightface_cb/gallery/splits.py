"""Who is enrolled, with which images, and who is a stranger: by the paper's protocol, and with our wrong labels."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.metrics.labels import rank_within_label, rows_by_label
from insightface_cb.metrics.vectors import unit

_SHARE = 0.8
_NOISY_IDENTITIES = 0.1
_COPIES = 10
_COPY_COSINE = 0.97  # between two near-copies
_MIXED_SIZE = 9
_MOST_CANDIDATES = 5000  # for look-alikes


@dataclass(frozen=True)
class Split:
    """Rows of a labelled set. `gallery_labels` are the labels that the gallery is told, which may be wrong."""

    gallery: np.ndarray
    gallery_labels: np.ndarray
    mates: np.ndarray
    non_mates: np.ndarray
    made: np.ndarray | None = None  # further vectors for the gallery, whose rows follow the set's last


def random_places(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's place in a random order of its identity's rows."""
    return rank_within_label(labels, rng.random(len(labels)))


def split(labels: np.ndarray, seed: int, min_images: int | None = None, among: np.ndarray | None = None) -> Split:
    """80% of the identities are mates, or else those with more than `min_images` images.

    80% of a mate's images are enrolled, at least one. Only the identities in `among` take part, if it is given.
    """
    rng = np.random.default_rng([seed, 0])
    counts = np.bincount(labels)
    people = np.flatnonzero(counts) if among is None else among
    if min_images is None:
        chosen = rng.permutation(people)[: int(_SHARE * len(people))]
    else:
        chosen = people[counts[people] > min_images]
    present, mate = np.isin(labels, people), np.isin(labels, chosen)
    enrolled = mate & (random_places(labels, rng) < np.maximum(1, (_SHARE * counts + 1e-9).astype(int))[labels])
    result = Split(
        np.flatnonzero(enrolled), labels[enrolled], np.flatnonzero(mate & ~enrolled), np.flatnonzero(present & ~mate)
    )
    if not (len(result.mates) and len(result.non_mates)):
        raise UserError(
            f"A split of these {len(people):,} identities has no {'non-mate' if len(result.mates) else 'mate'} probes: "
            f"they have {counts[people].min()} to {counts[people].max()} images each. "
            f"Give more data, or a value of {option('min_images')} that some pass and some do not."
        )
    return result


@dataclass(frozen=True)
class Noise:
    """Wrong labels in the gallery of a split, as real galleries have them. None of this is in the paper.

    random: the share `amount` of the photos are replaced by strangers'.
    look-alikes: the same, by the strangers' photos that look most like each person.
    bursts: a tenth of the identities also get ten near-copies of one stranger's photo.
    mixed: a tenth of the identities are cut to nine photos, of which the share `amount` show one stranger.

    With `depth`, every identity is first cut to that many photos.

    Every wrong photo is a non-mate's. It stops being a probe, and that person's other photos stay among the probes, so
    non-mates with a single photo are left out.
    """

    kind: Literal["random", "look-alikes", "bursts", "mixed"] = "random"
    amount: float = 0.0
    depth: int | None = None

    def __str__(self) -> str:
        what = {
            "random": f"{self.amount:.0%} wrong labels",
            "look-alikes": f"{self.amount:.0%} look-alikes",
            "bursts": "bursts of one wrong photo",
            "mixed": f"mixed identities, {self.amount:.0%} one stranger",
        }[self.kind]
        return f"{what}, {self.depth} photos each" if self.depth else what

    def apply(self, clean: Split, features: np.ndarray, labels: np.ndarray, seed: int) -> Split:
        if self.depth:
            clean = _enrolling(
                clean, random_places(clean.gallery_labels, np.random.default_rng([seed, 2])) < self.depth
            )
        rng = np.random.default_rng([seed, 1])
        strangers = clean.non_mates[np.bincount(labels)[labels[clean.non_mates]] >= 2]
        if not len(strangers):
            raise UserError(
                "Wrong labels need non-mates with at least two images, and there are none. "
                f"Raise {option('min_images')}."
            )
        spare = strangers[random_places(labels[strangers], rng) < np.bincount(labels)[labels[strangers]] // 2]
        if self.kind == "random":
            noisy = _random(clean, spare, self.amount, rng)
        elif self.kind == "look-alikes":
            noisy = _look_alikes(clean, features, spare, self.amount, rng)
        elif self.kind == "bursts":
            noisy = _bursts(clean, features, spare, rng)
        else:
            noisy = _mixed(clean, labels, strangers, self.amount, rng)
        return replace(noisy, non_mates=np.setdiff1d(np.intersect1d(strangers, noisy.non_mates), noisy.gallery))


def _enrolling(chosen: Split, slots: np.ndarray) -> Split:
    return replace(chosen, gallery=chosen.gallery[slots], gallery_labels=chosen.gallery_labels[slots])


def _some_slots(chosen: Split, share: float, rng: np.random.Generator) -> np.ndarray:
    """A larger share extends a smaller one."""
    return rng.permutation(len(chosen.gallery))[: round(share * len(chosen.gallery))]


def _some_identities(chosen: Split, rng: np.random.Generator) -> list[np.ndarray]:
    identities = rows_by_label(chosen.gallery_labels)
    count = max(1, round(_NOISY_IDENTITIES * len(identities)))
    return [identities[at] for at in rng.permutation(len(identities))[:count]]


def _random(clean: Split, spare: np.ndarray, share: float, rng: np.random.Generator) -> Split:
    """Where the spare photos are too few, one fills several slots."""
    slots = _some_slots(clean, share, rng)
    gallery = clean.gallery.copy()
    gallery[slots] = np.resize(rng.permutation(spare), len(slots))
    return replace(clean, gallery=gallery)


def _look_alikes(
    clean: Split, features: np.ndarray, spare: np.ndarray, share: float, rng: np.random.Generator
) -> Split:
    slots = _some_slots(clean, share, rng)
    spare = rng.permutation(spare)[:_MOST_CANDIDATES]
    candidates = unit(features[spare])
    gallery = clean.gallery.copy()
    replaced = np.isin(np.arange(len(gallery)), slots)
    for identity in rows_by_label(clean.gallery_labels):
        mine = identity[replaced[identity]]
        likeness = candidates @ unit(features[clean.gallery[identity]]).sum(axis=0)
        gallery[mine] = np.resize(spare[np.argsort(-likeness)[: len(mine)]], len(mine))
    return replace(clean, gallery=gallery)


def _bursts(clean: Split, features: np.ndarray, spare: np.ndarray, rng: np.random.Generator) -> Split:
    """A near-copy is the photo's vector plus Gaussian noise."""
    owners = [clean.gallery_labels[identity[0]] for identity in _some_identities(clean, rng)]
    copied = np.repeat(np.resize(rng.permutation(spare), len(owners)), _COPIES)
    directions = unit(rng.standard_normal((len(copied), features.shape[1])))
    # The noise is in proportion to the distances between faces, which are short for some models.
    reach = np.sqrt(1 - np.square(unit(features[spare[:1000]]).mean(axis=0)).sum())
    return replace(
        clean,
        gallery=np.concatenate([clean.gallery, len(features) + np.arange(len(copied))]),
        gallery_labels=np.concatenate([clean.gallery_labels, np.repeat(owners, _COPIES)]),
        non_mates=np.setdiff1d(clean.non_mates, copied),
        made=unit(features[copied]) + reach * np.sqrt(1 / _COPY_COSINE - 1) * directions,
    )


def _mixed(clean: Split, labels: np.ndarray, strangers: np.ndarray, share: float, rng: np.random.Generator) -> Split:
    """The strangers with the most photos move in. Where one has too few, the identity is cut further."""
    shuffled = rng.permutation(strangers)
    by_stranger = [shuffled[group] for group in rows_by_label(labels[shuffled])]
    by_stranger = sorted((by_stranger[at] for at in rng.permutation(len(by_stranger))), key=len, reverse=True)
    gallery = clean.gallery.copy()
    enrolled = np.ones(len(gallery), bool)
    for identity, theirs in zip(_some_identities(clean, rng), by_stranger, strict=False):
        slots = rng.permutation(identity)
        size = min(len(slots), _MIXED_SIZE, int((len(theirs) - 1) / share + 1e-9))
        wrong = round(share * size)
        gallery[slots[:wrong]] = theirs[:wrong]
        enrolled[slots[size:]] = False
    return _enrolling(replace(clean, gallery=gallery), enrolled)
