"""Describing, checking, aligning and packing data sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.data import catalogue, longtail, sampling
from insightface_cb.data.exclusions import ExcludeFile, read_exclusions
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import sampled_files
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError, option
from insightface_cb.specs import Balanced, Bounds, LongTail, RandomImages, Subset
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.outputs import check_replaceable, output_folder
from insightface_cb.system.progress import note

SELECTIONS = ("random", "diverse")


@dataclass(frozen=True)
class Stats:
    """The size of a data set. `mean` to `max` are of its images per identity."""

    identities: int
    images: int
    mean: float
    std: float
    min: int
    median: float
    max: int
    shapes: tuple[sampling.Shape, ...] = field(repr=False)  # for each depth, the largest balanced subset


@dataclass(frozen=True)
class Packed:
    path: Path
    stats: Stats
    excluded: tuple[ExcludeFile, ...]  # for each list, how many of its people were found


@dataclass(frozen=True)
class Aligned:
    path: Path
    aligned: int
    failed: int


@dataclass(frozen=True)
class Checked:
    """`counts` has the copy's sizes, for each of the set's parts that was found."""

    title: str
    counts: dict[str, dict[str, int]]


def _stats_of(manifest: Manifest) -> Stats:
    figures: dict[str, Any] = manifest.stats()
    return Stats(**figures, shapes=tuple(sampling.shapes(manifest.counts())))


def stats(source: AnyPath, *, identity_column: str | None = None) -> Stats:
    """Count a source's identities and images, and list the balanced shapes that it can supply."""
    return _stats_of(open_source(source, identity_column=identity_column))


def check(name: str, path: AnyPath) -> Checked:
    """Compare a copy of a public data set, such as "casia" or "lfw", with the sizes of its known releases."""
    from insightface_cb.evaluation.discovery import Located, find_benchmarks

    path = as_path(path)
    described = catalogue.entry(name)
    if described["use"] == "training":
        manifest = open_source(path)
        copies = {name: {"identities": len(manifest.names), "images": len(manifest)}}
    else:
        found = find_benchmarks(path) if path.is_dir() else {name: Located(name, path)}
        parts = {part: located for part, located in found.items() if part.startswith(name) and not located.own}
        copies = {part: located.open().counts() for part, located in parts.items()}
        if not copies:
            raise UserError(f"{path} holds no {described['title']}. Expected: {described['layout']}")
    for counts in copies.values():
        problem = catalogue.mismatch(name, counts)
        if problem:
            raise UserError(f"{path}: {problem} Check that the download is whole.")
    return Checked(described["title"], copies)


def align(
    source: AnyPath,
    out: AnyPath,
    *,
    landmarks: AnyPath | None = None,
    root: AnyPath | None = None,
    identity_column: str | None = None,
) -> Aligned:
    """Write a source's aligned 112×112 crops to `out`, under the same relative paths."""
    from insightface_cb.data.aligning import align_source
    from insightface_cb.faces import detection

    source, out = as_path(source), as_path(out)
    check_replaceable(out, "crops", [source])
    if out.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{out} lies inside {source}, where its crops would count as photos. Write beside it.")
    manifest = open_source(
        source, landmarks=landmarks, root=root, identity_column=identity_column, unlabelled=True, any_layout=True
    )
    aligned = align_source(manifest, out, detection.detect)
    return Aligned(out, aligned, len(manifest) - aligned)


@dataclass(frozen=True)
class _Sizes:
    """`pack`'s arguments that describe the subset."""

    breadth: int | None
    depth: int | None
    images: int | None
    max_depth: int | None
    min_images: int
    long_tail: AnyPath | None

    def __post_init__(self) -> None:
        for name in ("breadth", "depth", "images", "max_depth", "min_images"):
            value = getattr(self, name)
            if isinstance(value, np.integer):
                value = int(value)
                object.__setattr__(self, name, value)
            bounds = Bounds(int, 0 if name == "min_images" else 1)
            if value is not None and value not in bounds:
                raise UserError(f"{option(name, value)} is not {bounds}.")
        given = [name for name in ("depth", "max_depth", "long_tail") if getattr(self, name)]
        if len(given) > 1:
            raise UserError(f"Give {option(given[0])} or {option(given[1])}, not both.")
        if self.long_tail and not self.images:
            raise UserError(f"{option('long_tail')} needs {option('images')}, the total to share out.")
        if self.images and self.breadth and not self.long_tail:
            raise UserError(
                f"Give {option('images')} or {option('breadth')}, not both. With {option('depth')}, either decides "
                "the other."
            )

    def subset(self, counts: np.ndarray) -> Subset:
        if self.images is None:
            return Balanced(self.breadth, self.depth, self.min_images, self.max_depth)
        if self.depth:
            return Balanced(sampling.breadth_for(self.images, self.depth), self.depth, self.min_images)
        if not self.long_tail:
            return RandomImages(self.images, self.max_depth, self.min_images)
        breadth = self.breadth or max(1, int(sampling.eligible(counts, 1, self.min_images).sum()))
        quotas = longtail.long_tail_quotas(_reference_counts(as_path(self.long_tail)), breadth, self.images)
        return LongTail(quotas, self.min_images)


def _reference_counts(reference: Path) -> np.ndarray:
    if reference == Path("fit") and not reference.exists():
        note(f"The long tail follows {longtail.FITTED}.")
        return longtail.fitted_counts()
    return longtail.read_counts(reference)


def _check_selection(select: str, embeddings: AnyPath | None) -> None:
    if select not in SELECTIONS:
        raise UserError(f"There is no {option('select', select)}. Choose from {', '.join(SELECTIONS)}.")
    if select == "diverse" and not embeddings:
        raise UserError(
            f"{option('select', select)} needs {option('embeddings')}: the source through `insightface-cb embed`."
        )
    if select == "random" and embeddings:
        raise UserError(f"{option('embeddings')} is used only with {option('select', 'diverse')}. Add that.")


def pack(
    source: AnyPath,
    out: AnyPath,
    *,
    breadth: int | None = None,
    depth: int | None = None,
    images: int | None = None,
    max_depth: int | None = None,
    min_images: int = 0,
    long_tail: AnyPath | None = None,
    select: str = "random",
    embeddings: AnyPath | None = None,
    exclude: AnyPath | Sequence[AnyPath] = (),
    seed: int = 0,
    landmarks: AnyPath | None = None,
    root: AnyPath | None = None,
    identity_column: str | None = None,
) -> Packed:
    """Sample a source, align what is not aligned, and write a RecordIO pack to `out`. With no sizes, pack everything.

    Args:
        breadth: the number of identities; by default all that are eligible.
        depth: the images of each; by default all.
        images: the total. With `depth` it gives the breadth, and alone it asks for so many images at random.
        max_depth: the most images of an identity. Those with fewer keep theirs.
        min_images: only identities with more images than this are eligible (the paper's n).
        long_tail: a source or a file of counts whose shape to imitate with `images` images, or "fit".
        select: "random", or "diverse" to cover each identity's variety, without the images that `audit` flags.
        embeddings: for "diverse", an embeddings folder of the source.
        exclude: files that list identities to leave out.
        landmarks, root, identity_column: as for `open_source`.
    """
    from insightface_cb.data.packing import pack_subset
    from insightface_cb.faces import detection

    sizes = _Sizes(breadth, depth, images, max_depth, min_images, long_tail)
    _check_selection(select, embeddings)
    source, out = as_path(source), as_path(out)
    lists = [as_path(file) for file in ([exclude] if isinstance(exclude, str | PathLike) else exclude)]
    check_replaceable(out, "pack", [source, *lists])
    manifest = open_source(source, landmarks=landmarks, root=root, identity_column=identity_column)
    exclusion = read_exclusions(lists, manifest.names)
    for file in exclusion.files:
        note(str(file))
    subset = sizes.subset(sampling.usable_counts(manifest, exclusion.identities))
    diverse = None
    if embeddings:
        from insightface_cb.gallery.selection import diverse_selection

        diverse = diverse_selection(manifest, as_path(embeddings))
        note(f"{(~diverse.keep).sum():,} images cannot be chosen, as `audit` flags them or they gave no vector")
    with output_folder(out, "pack", sampled_files(manifest)) as stage:
        chosen = pack_subset(
            manifest, stage, subset, seed, detection.detect, exclude=exclusion.identities, diverse=diverse, final=out
        )
    return Packed(out, _stats_of(chosen), exclusion.files)
