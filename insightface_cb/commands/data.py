"""Data sets: `stats`, `check`, `align` and `pack`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typing_extensions import Unpack

from insightface_cb.commands.arguments import Source
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError, option
from insightface_cb.options import COUNT, PATH, OneOf, Option, checked, listed
from insightface_cb.specs import (
    Balanced,
    Breadth,
    Depth,
    LongTail,
    ManifestOptions,
    MaxDepth,
    MinImages,
    RandomImages,
    Seed,
    SourceOptions,
    Subset,
)
from insightface_cb.system import outputs
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note

if TYPE_CHECKING:
    import numpy as np

    from insightface_cb.data.exclusions import ExcludeFile
    from insightface_cb.data.manifest import Manifest
    from insightface_cb.data.sampling import BalancedShape

_USUAL_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 25, 30, 40, 50, 75, 100, 200, 500, 1000)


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
    shapes: tuple["BalancedShape", ...] = field(repr=False)  # for each depth, the largest balanced subset


@dataclass(frozen=True)
class Packed:
    path: Path
    stats: Stats
    excluded: tuple["ExcludeFile", ...]  # for each list, how many of its people were found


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
    description: dict[str, Any] = field(repr=False)  # its file in data_manifests/


def _stats_of(manifest: "Manifest") -> Stats:
    from insightface_cb.data import sampling

    figures: dict[str, Any] = manifest.stats()
    return Stats(**figures, shapes=tuple(sampling.shapes(manifest.counts())))


@checked
def stats(source: Source, **reading: Unpack[ManifestOptions]) -> Stats:
    """Count a source's identities and images, and list the balanced shapes that it can supply."""
    from insightface_cb.data.sources import open_source

    return _stats_of(open_source(source, **reading))


def _summary(found: Stats) -> str:
    return (
        f"{found.identities:,} identities, {found.images:,} images; for each: mean {found.mean:.1f}, "
        f"STD {found.std:.1f}, {found.min:,} to {found.max:,}"
    )


def _shapes_table(found: Stats) -> str:
    from tabulate import tabulate

    largest = max(found.shapes, key=lambda shape: shape.images)
    shown = [shape for shape in found.shapes if shape.depth in (*_USUAL_DEPTHS, found.min, largest.depth)]
    rows = [(shape.depth, shape.identities, shape.images, f"{shape.images / found.images:.0%}") for shape in shown]
    return tabulate(rows, ("depth", "identities", "images", "of all"), intfmt=",", stralign="right")


@command(stats, "stats", "describe a data set, and its balanced subsets", "photos")
def _stats(call: Call[Stats]) -> Answer:
    found = call()
    return asdict(found), f"{_summary(found)}\n\nThe largest balanced subset at each depth:\n{_shapes_table(found)}"


@checked
def check(
    name: Annotated[str, Option("a file's name in data_manifests/, such as casia or lfw")],
    path: Annotated[AnyPath | None, Option("your copy; without it, only say where to get the set", PATH)] = None,
) -> Checked:
    """Compare a copy of a public data set with the sizes of its known releases."""
    from insightface_cb.data import catalogue

    described = catalogue.entry(name)
    if path is None:
        return Checked(described["title"], {}, described)

    from insightface_cb.data.sources import open_source
    from insightface_cb.evaluation.discovery import Located, find_benchmarks

    path = as_path(path)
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
    return Checked(described["title"], copies, described)


@command(check, "check", "check a copy of a public data set", "cbface BUPT-CBFace-12")
def _check(call: Call[Checked]) -> Answer:
    found = call()
    if call["path"] is None:
        shown = ("title", "address", "source", "terms", "layout")
        return found.description, "\n".join(f"{key}: {found.description[key]}" for key in shown)
    return found.counts, f"{call['path']} has the expected size of {found.title}."


@checked
def align(
    source: Source, out: Annotated[AnyPath, Option("for the crops", PATH)], **reading: Unpack[SourceOptions]
) -> Aligned:
    """Write a source's aligned 112×112 crops to `out`, under the same relative paths."""
    from insightface_cb.data.crops import align_source
    from insightface_cb.data.sources import open_source
    from insightface_cb.faces import detection

    source, out = as_path(source), as_path(out)
    outputs.check_replaceable(out, "crops", [source])
    if out.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{out} lies inside {source}, where its crops would count as photos. Write beside it.")
    manifest = open_source(source, unlabelled=True, any_layout=True, **reading)
    aligned = align_source(manifest, out, detection.detect)
    return Aligned(out, aligned, len(manifest) - aligned)


@command(align, "align", "write aligned 112×112 crops", "photos crops")
def _align(call: Call[Aligned]) -> Answer:
    done = call()
    value = {"aligned": done.aligned, "failed": done.failed}
    return value, f"{done.aligned:,} crops are in {done.path}; {done.failed:,} images failed"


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

    def subset(self, counts: "np.ndarray") -> Subset:
        from insightface_cb.data import longtail, sampling

        if self.images is None:
            return Balanced(self.breadth, self.depth, self.min_images, self.max_depth)
        if self.depth:
            return Balanced(sampling.breadth_for(self.images, self.depth), self.depth, self.min_images)
        if not self.long_tail:
            return RandomImages(self.images, self.max_depth, self.min_images)
        breadth = self.breadth or max(1, int(sampling.eligible(counts, 1, self.min_images).sum()))
        quotas = longtail.long_tail_quotas(_reference_counts(as_path(self.long_tail)), breadth, self.images)
        return LongTail(quotas, self.min_images)


def _reference_counts(reference: Path) -> "np.ndarray":
    from insightface_cb.data import longtail

    if reference == Path("fit") and not reference.exists():
        note(f"The long tail follows {longtail.FITTED}.")
        return longtail.fitted_counts()
    return longtail.read_counts(reference)


def _check_selection(select: str, embeddings: AnyPath | None) -> None:
    if select == "diverse" and not embeddings:
        raise UserError(
            f"{option('select', select)} needs {option('embeddings')}: the source through `insightface-cb embed`."
        )
    if select == "random" and embeddings:
        raise UserError(f"{option('embeddings')} is used only with {option('select', 'diverse')}. Add that.")


@checked
def pack(
    source: Source,
    out: Annotated[AnyPath, Option("for the pack", PATH)],
    *,
    breadth: Breadth = None,
    depth: Depth = None,
    images: Annotated[
        int | None, Option("the total: with `depth` it gives the breadth; alone, at random", COUNT, "M")
    ] = None,
    max_depth: MaxDepth = None,
    min_images: MinImages = 0,
    long_tail: Annotated[
        AnyPath | None,
        Option("with `images`, in place of `depth`: a SOURCE or counts to imitate, or `fit`", PATH, "REFERENCE"),
    ] = None,
    select: Annotated[
        str,
        Option(
            "which of an identity's images; diverse, which is not in the paper, covers their variety and leaves out "
            "those that `audit` flags",
            OneOf(("random", "diverse")),
        ),
    ] = "random",
    embeddings: Annotated[AnyPath | None, Option("of `source`, from `embed`, to select diverse", PATH, "DIR")] = None,
    exclude: Annotated[
        AnyPath | Sequence[AnyPath], Option("identities to leave out", PATH, "FILE", many="repeated")
    ] = (),
    seed: Seed = 0,
    **reading: Unpack[SourceOptions],
) -> Packed:
    """Sample a source, align what is not aligned, and write a RecordIO pack to `out`. With no sizes, pack it all."""
    sizes = _Sizes(breadth, depth, images, max_depth, min_images, long_tail)
    _check_selection(select, embeddings)
    source, out = as_path(source), as_path(out)
    lists = list(map(as_path, listed(exclude)))
    outputs.check_replaceable(out, "pack", [source, *lists])

    from insightface_cb.data import sampling
    from insightface_cb.data.exclusions import read_exclusions
    from insightface_cb.data.packing import pack_subset
    from insightface_cb.data.reader import sampled_files
    from insightface_cb.data.sources import open_source
    from insightface_cb.faces import detection

    manifest = open_source(source, **reading)
    exclusion = read_exclusions(lists, manifest.names)
    for file in exclusion.files:
        note(str(file))
    subset = sizes.subset(sampling.usable_counts(manifest, exclusion.identities))
    diverse = None
    if embeddings:
        from insightface_cb.gallery.selection import diverse_selection

        diverse = diverse_selection(manifest, as_path(embeddings))
        note(f"{(~diverse.keep).sum():,} images cannot be chosen, as `audit` flags them or they gave no vector")
    with outputs.output_folder(out, "pack", sampled_files(manifest)) as stage:
        chosen = pack_subset(
            manifest, stage, subset, seed, detection.detect, exclude=exclusion.identities, diverse=diverse, final=out
        )
    return Packed(out, _stats_of(chosen), exclusion.files)


@command(
    pack, "pack", "write a class-balanced RecordIO pack", "photos balanced --breadth 41667 --depth 12 --min-images 60"
)
def _pack(call: Call[Packed]) -> Answer:
    done = call()
    return asdict(done.stats), f"{done.path}: {_summary(done.stats)}"
