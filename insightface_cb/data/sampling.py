"""Choosing a subset: a pure function of a manifest, a description and a seed.

Chance comes from hashes of the seed and each identity's name. So the choice is the same on every machine, with every
NumPy and in every row order, and leaving a person or an image out of a balanced subset changes nothing else.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from insightface_cb.data.diversity import Diverse
from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError, option
from insightface_cb.metrics.labels import rank_in_sorted
from insightface_cb.options import check_fields, checked
from insightface_cb.specs import Balanced, LongTail, RandomImages, Seed, Subset

_BLOCK = 1 << 20  # images whose paths are sorted at once


class Shortage(UserError):
    """The corpus cannot supply a subset."""


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a one-to-one scramble of uint64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def random_keys(names: list[str], seed: int) -> np.ndarray:
    """A uint64 for each name. Lower ones are sampled first."""
    hashes = (hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest() for name in names)
    return np.frombuffer(b"".join(hashes), "<u8")


def _image_keys(identity_keys: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For ascending labels, each image's random key and its place among its identity's."""
    places = rank_in_sorted(labels)
    return _mix(identity_keys[labels] + places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)), places


def breadth_for(images: int, depth: int) -> int:
    """The nearest breadth, as in the paper: 500,000 images at depth 12 are 41,667 identities."""
    return max(1, round(images / depth))


def eligible(counts: np.ndarray, depth: int, min_images: int) -> np.ndarray:
    """The paper's n: strictly more than `min_images` images, and at least the depth asked for."""
    return (counts > min_images) & (counts >= depth)


def _balanced(counts: np.ndarray, order: np.ndarray, subset: Balanced) -> np.ndarray:
    if subset.depth and subset.max_depth:
        raise UserError(f"Give {option('depth')} or {option('max_depth')}, not both.")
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
    if subset.max_depth:
        quotas = np.minimum(quotas, subset.max_depth)
    return quotas


def _long_tail(counts: np.ndarray, order: np.ndarray, subset: LongTail) -> np.ndarray:
    """Largest quota first, each at random among the identities that can fill it.

    Every identity can fill its Uniform share too, so that the two sets hold the same people.
    """
    wanted = np.array(subset.quotas)
    share, extra = divmod(int(wanted.sum()), len(wanted))
    least = share + (extra > 0)
    free = order[eligible(counts[order], least, subset.min_images)]
    if len(free) < len(wanted):
        raise Shortage(
            f"{len(wanted):,} identities with at least {max(least, subset.min_images + 1)} images were asked for, but "
            f"only {len(free):,} have so many. Ask for fewer identities or images, or lower {option('min_images')}."
        )
    quotas = np.zeros_like(counts)
    rank = np.argsort(order).astype(np.uint64)
    placed = 0
    for quota, many in zip(*(values[::-1] for values in np.unique(wanted, return_counts=True)), strict=True):
        # Fresh random keys for each quota, or those passed over for a large one would come first for the small ones.
        able = free[counts[free] >= quota]
        if len(able) < many:
            best = counts[free][counts[free] < quota].max()
            raise Shortage(
                f"The long tail needs {placed + many:,} identities with at least {quota:,} images, and only "
                f"{placed + len(able):,} have so many: the next has {best:,}, {quota - best:,} too few. "
                "Ask for fewer images, or spread them over more identities."
            )
        chosen = able[np.argsort(_mix(rank[able] + np.uint64(int(quota) << 32)))[:many]]
        quotas[chosen] = quota
        placed += many
        free = free[quotas[free] == 0]
    if subset.uniform:
        chosen = order[quotas[order] > 0]
        quotas[chosen] = share + (np.arange(len(chosen)) < extra)
    return quotas


def _capped(counts: np.ndarray, subset: RandomImages) -> np.ndarray:
    """How many images each identity offers."""
    if subset.images < 1:
        raise UserError(f"{option('images', subset.images)} asks for nothing. Give 1 or more.")
    offered = np.where(counts > subset.min_images, counts, 0).clip(max=subset.max_depth or counts.max())
    if offered.sum() < subset.images:
        limits = [option(name, getattr(subset, name)) for name in ("max_depth", "min_images") if getattr(subset, name)]
        within = f" with {' and '.join(limits)}" if limits else ""
        raise Shortage(
            f"{subset.images:,} images were asked for, but there are only {offered.sum():,}{within}. Ask for fewer."
        )
    return offered


def _random(counts: np.ndarray, keys: np.ndarray, subset: RandomImages) -> np.ndarray:
    """Every image on offer gets a random key, and an identity's quota is its share of the lowest."""
    labels = np.repeat(np.arange(len(counts), dtype=np.int32), _capped(counts, subset))
    image_keys, _ = _image_keys(_mix(keys), labels)  # other keys than those that then choose the images
    lowest = np.argpartition(image_keys, subset.images - 1)[: subset.images]
    return np.bincount(labels[lowest], minlength=len(counts))


def _quotas(counts: np.ndarray, keys: np.ndarray, subset: Subset) -> np.ndarray:
    """How many images each identity gives, when it has `counts` to give."""
    if isinstance(subset, RandomImages):
        return _random(counts, keys, subset)
    order = np.argsort(keys, kind="stable")
    if isinstance(subset, Balanced):
        return _balanced(counts, order, subset)
    return _long_tail(counts, order, subset)


def quotas_of(names: list[str], counts: np.ndarray, subset: Subset, seed: int) -> np.ndarray:
    """How many images each identity gives to a subset, without choosing them."""
    return _quotas(counts, random_keys(names, seed), subset)


def check_supply(counts: np.ndarray, subset: Subset) -> None:
    """Raise Shortage if identities with `counts` images cannot supply the subset. The seed plays no part in that."""
    if isinstance(subset, RandomImages):
        _capped(counts, subset)
    else:
        _quotas(counts, np.arange(len(counts)), subset)


def smallest_cap(counts: np.ndarray, images: int) -> int:
    """The lowest `max_depth` at which identities with `counts` images still supply `images`."""
    check_supply(counts, RandomImages(images))
    caps = range(int(counts.max()) + 1)
    return bisect_left(caps, images, key=lambda cap: int(counts.clip(max=cap).sum()))


@dataclass(frozen=True)
class BalancedShape:
    """The largest balanced subset of one depth."""

    depth: int
    identities: int
    images: int


def shapes(counts: np.ndarray) -> list[BalancedShape]:
    """One for each depth that any identity can supply."""
    at_least = np.cumsum(np.bincount(counts)[::-1])[::-1].tolist()
    return [BalancedShape(depth, at_least[depth], depth * at_least[depth]) for depth in range(1, len(at_least))]


def usable_counts(manifest: Manifest, exclude: Collection[str] = ()) -> np.ndarray:
    counts = manifest.counts()
    excluded = set(exclude)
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
    manifest: Manifest,
    subset: Subset,
    seed: int = 0,
    exclude: Collection[str] = (),
    unusable: Collection[int] = (),
    diverse: Diverse | None = None,
) -> np.ndarray:
    """The chosen rows, grouped by identity. `exclude` names people and `unusable` rows that must not be chosen.

    Each identity's images are chosen at random or, with `diverse`, to cover its variety.
    """
    bad = ~diverse.keep if diverse else np.zeros(len(manifest), bool)
    bad[list(unusable)] = True
    unusable_counts = np.bincount(manifest.labels[bad], minlength=len(manifest.names))
    counts = (usable_counts(manifest, exclude) - unusable_counts).clip(min=0)
    keys = random_keys(manifest.names, seed)
    quotas = _quotas(counts, keys, subset)
    picked = []
    for rows in _blocks(manifest, quotas > 0):
        labels = manifest.labels[rows]
        image_keys, places = _image_keys(keys, labels)
        ranked = np.lexsort((image_keys, bad[rows], labels))
        if diverse:
            for start in np.flatnonzero((places == 0) & (quotas < counts)[labels]):
                usable = ranked[start : start + counts[labels[start]]]
                quota = quotas[labels[start]]
                usable[:quota] = usable[diverse.choose(rows[usable], quota)]
        picked.append(rows[np.sort(ranked[places < quotas[labels]])])
    return np.concatenate(picked)


@checked
def sample(
    manifest: Manifest, subset: Subset, seed: Seed = 0, exclude: Collection[str] = (), diverse: Diverse | None = None
) -> Manifest:
    """The subset's images, grouped by identity, without the identities in `exclude`."""
    check_fields(subset)
    return manifest.take(sample_rows(manifest, subset, seed, exclude, diverse=diverse))
