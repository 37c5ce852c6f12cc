"""Scoring at the size of IJB-C and MegaFace, a block at a time. Scores are products of unit vectors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from insightface_cb.metrics.vectors import group_sums, unit
from insightface_cb.metrics.verification import Roc

_SCORES_AT_ONCE = 1 << 26
_PAIRS_AT_ONCE = 1 << 20


def pool_templates(features: np.ndarray, templates: np.ndarray, media: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """A unit vector for each template 0, 1, …: the sum over its media of their images' mean, weighted by `quality`."""
    _, medium, sizes = np.unique(templates.astype(np.int64) << 32 | media, return_inverse=True, return_counts=True)
    return unit(group_sums(features, templates, templates.max() + 1, quality / sizes[medium]))


def pair_scores(vectors: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The product of each pair. IJB-C's pairs are a dense share of gallery × probes, so BLAS beats gathering them."""

    def compact(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        used = np.zeros(len(vectors), bool)
        used[rows] = True
        return vectors[used], (np.cumsum(used, dtype=np.int32) - 1)[rows]

    left, rows = compact(first)
    right, columns = compact(second)
    scores = np.empty(len(first), np.float32)
    height = max(1, _SCORES_AT_ONCE // len(right))
    for top in range(0, len(left), height):
        products = (left[top : top + height] @ right.T).ravel()
        for start in range(0, len(first), _PAIRS_AT_ONCE):
            span = slice(start, start + _PAIRS_AT_ONCE)
            inside = (rows[span] >= top) & (rows[span] < top + height)
            scores[span][inside] = products[(rows[span][inside] - top) * len(right) + columns[span][inside]]
    return scores


@dataclass(frozen=True)
class Search:
    """What each probe finds in a gallery."""

    best: np.ndarray  # its highest score
    mate: np.ndarray  # its mate's score, or -inf without one
    rank: np.ndarray  # 1 + the others that score at least as high as its mate, or 0 without one


def search_gallery(probes: np.ndarray, probe_ids: np.ndarray, gallery: np.ndarray, gallery_ids: np.ndarray) -> Search:
    parts = []
    height = max(1, _SCORES_AT_ONCE // 8 // len(gallery))
    for top in range(0, len(probes), height):
        scores = probes[top : top + height] @ gallery.T
        mated = probe_ids[top : top + height, None] == gallery_ids
        mate = np.where(mated, scores, -np.inf).max(axis=1)
        rank = (1 + ((scores >= mate[:, None]) & ~mated).sum(axis=1)) * mated.any(axis=1)
        parts.append((scores.max(axis=1), mate, rank))
    return Search(*map(np.concatenate, zip(*parts, strict=True)))


def cmc(ranks: np.ndarray, most: int) -> np.ndarray:
    """Rows of (k, % of searches with the mate at rank k or better), for k up to `most`."""
    ks = np.unique(np.round(np.geomspace(1, most, 40)))
    return np.column_stack([ks, 100 * np.searchsorted(np.sort(ranks), ks, side="right") / len(ranks)])


@dataclass(frozen=True)
class Distracted:
    """MegaFace's result for every ordered pair of two images of one person."""

    probe: np.ndarray  # the pair's first image
    rank: np.ndarray  # 1 + the distractors strictly closer than the second; any value past `max_rank` means "worse"
    max_rank: int
    roc: Roc


def _blocks(features: np.ndarray, keep: np.ndarray, height: int) -> Iterator[np.ndarray]:
    start, size = 0, 256  # small ones first: nearly all their scores have to be counted
    while start < len(features):
        yield unit(features[start : start + size][keep[start : start + size]])
        start, size = start + size, min(2 * size, height)


def among_distractors(
    probes: np.ndarray,
    people: np.ndarray,
    distractors: np.ndarray,
    keep: np.ndarray,
    *,
    max_rank: int = 1000,
    exact_false_accepts: int = 4_000_000,
    advance: Callable[[int], None] = lambda _: None,
) -> Distracted:
    """Count the kept distractors that outscore each genuine pair: its own probe's, and all probes' together.

    A count stops once it passes its limit, so that soon almost no score needs a second look.
    """
    probes = unit(probes)
    probe, mate = np.nonzero((people[:, None] == people) & ~np.eye(len(people), dtype=bool))
    genuine = (probes @ probes.T)[probe, mate]
    usable = probes.any(axis=1)
    genuine[~(usable[probe] & usable[mate])] = -1.5  # an image without a face matches nothing
    order = np.lexsort((genuine, probe))
    probe, genuine = probe[order], genuine[order]
    keyed = probe * 4.0 + genuine  # sorts by probe, then by score
    ascending = np.sort(genuine)
    first_of = np.searchsorted(probe, np.arange(len(probes)))
    closer, above = np.zeros((2, len(genuine)), np.int64)
    floors = np.full(len(probes), -2, np.float32)  # below its floor, no score changes a probe's ranks
    lowest = np.float32(-2)  # and below this, none changes the ROC
    for block in _blocks(distractors, keep, max(256, _SCORES_AT_ONCE // 4 // len(probes))):
        scores = probes @ block.T
        hits = np.flatnonzero(scores >= np.minimum(floors, lowest)[:, None])
        rows, values = hits // max(len(block), 1), scores.ravel()[hits]
        near = values >= floors[rows]
        # A score beats its probe's pairs from the first up to its own place: mark both ends, then sum.
        starts = np.bincount(first_of[rows[near]], minlength=len(keyed) + 1)
        ends = np.bincount(np.searchsorted(keyed, rows[near] * 4.0 + values[near]), minlength=len(keyed) + 1)
        closer += np.cumsum(starts - ends)[:-1]
        high = np.sort(values[values >= lowest])
        above += len(high) - np.searchsorted(high, ascending)
        floors[:] = np.inf
        np.minimum.at(floors, probe[closer < max_rank], genuine[closer < max_rank])
        lowest = ascending[above <= exact_false_accepts].min(initial=np.inf)
        advance(len(block))
    impostors = len(probes) * int(keep.sum())
    roc = Roc(above[np.searchsorted(ascending, genuine)], impostors, min(1.0, exact_false_accepts / impostors))
    return Distracted(probe, closer + 1, max_rank, roc)
