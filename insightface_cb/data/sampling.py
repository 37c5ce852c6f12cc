"""Choosing a subset: a pure function of a manifest, a description and a seed.

Chance comes from hashes of the seed and each identity's name. So the choice is the same on every machine, with every
NumPy and in every row order, and leaving a person or an image out of a balanced subset changes nothing else.
"""

import hashlib
from collections.abc import Collection, Iterator

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError
from insightface_cb.specs import Balanced, LongTail, Subset

_BLOCK = 1 << 20  # images whose paths are sorted at once


class Shortage(UserError):
    """The corpus cannot supply a subset."""


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a one-to-one scramble of uint64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def lots(names: list[str], seed: int) -> np.ndarray:
    """A uint64 for each name. Lower ones are drawn first."""
    hashes = (hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(hashes), "<u8")


def eligible(counts: np.ndarray, depth: int, min_images: int) -> np.ndarray:
    """The paper's n: strictly more than `min_images` images, and at least the depth asked for."""
    return (counts > min_images) & (counts >= depth)


def _balanced(counts: np.ndarray, order: np.ndarray, subset: Balanced) -> np.ndarray:
    depth = subset.depth or 1
    able = order[eligible(counts[order], depth, subset.min_images)]
    if len(able) < (subset.breadth or 1):
        need = f"at least {depth} images" if depth > subset.min_images else f"more than {subset.min_images} images"
        asked = f"{subset.breadth:,} identities" if subset.breadth else "Identities"
        asked += f" × {subset.depth} images" if subset.depth else ""
        remedy = f"Use a breadth of {len(able):,} or less" if len(able) else f"The most that any has is {counts.max()}"
        raise Shortage(f"{asked} were asked for, but only {len(able):,} identities have {need}. {remedy}.")
    quotas = np.zeros_like(counts)
    chosen = able[: subset.breadth]
    quotas[chosen] = subset.depth or counts[chosen]
    return quotas


def _long_tail(counts: np.ndarray, order: np.ndarray, subset: LongTail) -> np.ndarray:
    """Largest quota first, each at random among the identities that can fill it.

    Every identity can fill its Uniform share too, so that the two sets hold the same people.
    """
    wanted = np.array(subset.quotas)
    share, extra = divmod(int(wanted.sum()), len(wanted))
    floor = share + (extra > 0)
    free = order[eligible(counts[order], floor, subset.min_images)]
    if len(free) < len(wanted):
        raise Shortage(
            f"{len(wanted):,} identities with at least {max(floor, subset.min_images + 1)} images were asked for, but "
            f"only {len(free):,} have so many. Ask for fewer identities or images, or lower --min-images."
        )
    quotas, placed, rank = np.zeros_like(counts), 0, np.argsort(order).astype(np.uint64)
    for quota, many in zip(*(values[::-1] for values in np.unique(wanted, return_counts=True)), strict=True):
        # Fresh lots for each quota, or those passed over for a large one would come first for the small ones.
        able = free[counts[free] >= quota]
        if len(able) < many:
            best = counts[free][counts[free] < quota].max()
            raise Shortage(
                f"The long tail needs {placed + many:,} identities with at least {quota:,} images, and only "
                f"{placed + len(able):,} have so many: the next has {best:,}, {quota - best:,} too few. "
                "Ask for fewer images, or spread them over more identities."
            )
        chosen = able[np.argsort(_mix(rank[able] + np.uint64(int(quota) << 32)))[:many]]
        quotas[chosen], placed = quota, placed + many
        free = free[quotas[free] == 0]
    if subset.uniform:
        chosen = order[quotas[order] > 0]
        quotas[chosen] = share + (np.arange(len(chosen)) < extra)
    return quotas


def _quotas(counts: np.ndarray, order: np.ndarray, subset: Subset) -> np.ndarray:
    """How many images each identity gives, when it has `counts` to give and they are drawn in `order`."""
    return _balanced(counts, order, subset) if isinstance(subset, Balanced) else _long_tail(counts, order, subset)


def check_supply(counts: np.ndarray, subset: Subset) -> None:
    """Raise Shortage if identities with `counts` images cannot supply the subset. The seed plays no part in that."""
    _quotas(counts, np.arange(len(counts)), subset)


def usable_counts(manifest: Manifest, exclude: Collection[str] = ()) -> np.ndarray:
    counts, excluded = manifest.counts(), set(exclude)
    counts[[name in excluded for name in manifest.names]] = 0
    return counts


def _blocks(manifest: Manifest, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The rows of the chosen identities in their canonical order, whole identities at a time."""
    rows = np.flatnonzero(chosen[manifest.labels])
    rows = rows[np.argsort(manifest.labels[rows], kind="stable")]
    labels = manifest.labels[rows]
    for block in np.split(rows, np.unique(np.searchsorted(labels, labels[_BLOCK::_BLOCK]))):
        if len(block):
            yield manifest.in_order(block)


def sample_rows(
    manifest: Manifest, subset: Subset, seed: int = 0, exclude: Collection[str] = (), unusable: Collection[int] = ()
) -> np.ndarray:
    """The chosen rows, grouped by identity. `exclude` names people and `unusable` rows that must not be chosen."""
    bad = np.zeros(len(manifest), bool)
    bad[list(unusable)] = True
    counts = usable_counts(manifest, exclude) - np.bincount(manifest.labels[bad], minlength=len(manifest.names))
    identity_lots = lots(manifest.names, seed)
    quotas = _quotas(counts, np.argsort(identity_lots, kind="stable"), subset)
    picked = []
    for rows in _blocks(manifest, quotas > 0):
        labels = manifest.labels[rows]
        place = np.arange(len(rows)) - np.searchsorted(labels, labels)
        image_lots = _mix(identity_lots[labels] + place.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
        drawn = np.lexsort((image_lots, bad[rows], labels))
        picked.append(rows[np.sort(drawn[place < quotas[labels]])])
    return np.concatenate(picked)


def sample(manifest: Manifest, subset: Subset, seed: int = 0, exclude: Collection[str] = ()) -> Manifest:
    return manifest.take(sample_rows(manifest, subset, seed, exclude))
