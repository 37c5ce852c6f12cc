"""The paper's protocol: who is enrolled, with which images, and who is a stranger."""

from dataclasses import dataclass

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.metrics.labels import rank_within_label

_SHARE = 0.8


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
    rng, counts = np.random.default_rng([seed, 0]), np.bincount(labels)
    people = np.flatnonzero(counts) if among is None else among
    chosen = (
        rng.permutation(people)[: int(_SHARE * len(people))]
        if min_images is None
        else people[counts[people] > min_images]
    )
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
