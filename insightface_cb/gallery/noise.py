"""Ways to spoil the gallery of a split, as real galleries are spoilt. None of this is in the paper.

Every wrong photo is a non-mate's. It stops being a probe, and that person's other photos stay among the probes, so
non-mates with a single photo are left out.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.gallery.splits import Split, random_places
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit

_SPOILT_FOLDERS = 0.1
_COPIES = 10
_COPY_COSINE = 0.97  # between two near-copies
_MIXED_SIZE = 9
_MOST_CANDIDATES = 5000  # for look-alikes


@dataclass(frozen=True)
class Noise:
    """What is done to a gallery.

    random: the share `amount` of the photos are replaced by strangers'.
    look-alikes: the same, by the strangers' photos that look most like each person.
    bursts: a tenth of the folders also get ten near-copies of one stranger's photo.
    mixed: a tenth of the folders are cut to nine photos, of which the share `amount` show one stranger.

    With `depth`, every folder is first cut to that many photos.
    """

    kind: Literal["random", "look-alikes", "bursts", "mixed"] = "random"
    amount: float = 0.0
    depth: int | None = None

    def __str__(self) -> str:
        what = {
            "random": f"{self.amount:.0%} wrong labels",
            "look-alikes": f"{self.amount:.0%} look-alikes",
            "bursts": "bursts of one wrong photo",
            "mixed": f"mixed folders, {self.amount:.0%} one stranger",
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


def _some_folders(chosen: Split, rng: np.random.Generator) -> list[np.ndarray]:
    folders = rows_by_label(chosen.gallery_labels)
    count = max(1, round(_SPOILT_FOLDERS * len(folders)))
    return [folders[at] for at in rng.permutation(len(folders))[:count]]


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
    for folder in rows_by_label(clean.gallery_labels):
        mine = folder[replaced[folder]]
        likeness = candidates @ unit(features[clean.gallery[folder]]).sum(axis=0)
        gallery[mine] = np.resize(spare[np.argsort(-likeness)[: len(mine)]], len(mine))
    return replace(clean, gallery=gallery)


def _bursts(clean: Split, features: np.ndarray, spare: np.ndarray, rng: np.random.Generator) -> Split:
    """A near-copy is the photo's vector plus Gaussian noise."""
    owners = [clean.gallery_labels[folder[0]] for folder in _some_folders(clean, rng)]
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
    """The strangers with the most photos move in. Where one has too few, the folder is cut further."""
    shuffled = rng.permutation(strangers)
    albums = [shuffled[group] for group in rows_by_label(labels[shuffled])]
    albums = sorted((albums[at] for at in rng.permutation(len(albums))), key=len, reverse=True)
    gallery = clean.gallery.copy()
    enrolled = np.ones(len(gallery), bool)
    for folder, album in zip(_some_folders(clean, rng), albums, strict=False):
        slots = rng.permutation(folder)
        size = min(len(slots), _MIXED_SIZE, int((len(album) - 1) / share + 1e-9))
        wrong = round(share * size)
        gallery[slots[:wrong]] = album[:wrong]
        enrolled[slots[size:]] = False
    return _enrolling(replace(clean, gallery=gallery), enrolled)
