"""Gallery folders: the `gallery` commands."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typing_extensions import Unpack

from insightface_cb.commands.arguments import Fpir, OptionalModel
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError, option, some
from insightface_cb.options import COUNT, PATH, SWITCH, Bounds, OneOf, Option, checked, listed, taken
from insightface_cb.specs import (
    ALL_GALLERY_METHODS,
    DEFAULT_FPIR,
    DEFAULT_GALLERY_METHOD,
    ManifestOptions,
    SamplingOptions,
)
from insightface_cb.system import outputs
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note

if TYPE_CHECKING:
    from insightface_cb.data.manifest import Manifest
    from insightface_cb.gallery.answers import Candidate
    from insightface_cb.gallery.faces import Box, FoundFaces
    from insightface_cb.gallery.gallery import Gallery
    from insightface_cb.gallery.storage.editing import GalleryState
    from insightface_cb.models.embedder import ModelLike
    from insightface_cb.models.embeddings import Embedder, Embeddings

GalleryFolder = Annotated[AnyPath, Option("the gallery's folder", PATH)]
Images = Annotated[AnyPath | None, Option("where the embeddings' photos are", PATH, "DIR")]
Method = Annotated[
    str | None,
    Option(
        f"default: {DEFAULT_GALLERY_METHOD}, or prungen with `bandwidth`, `radius` or `prune_ratio`",
        OneOf(ALL_GALLERY_METHODS),
    ),
]


class _BuildOptions(SamplingOptions, ManifestOptions):
    pass


def _embedder(source: Path, model: "ModelLike | None") -> "Embedder":
    from insightface_cb.models.embedder import as_embedder

    if not source.exists():
        raise UserError(f"{source} does not exist. Give an embeddings folder, or photos with {option('model')}.")
    if model is None:
        raise UserError(
            f"{source} is no embeddings folder: it has no features.npy. For photos, give {option('model')}."
        )
    return as_embedder(model)


def _embeddings(source: Path, model: "ModelLike | None", reading: ManifestOptions, labelled: bool) -> "Embeddings":
    """A `model` beside embeddings says which one made them."""
    from insightface_cb.models.embedder import as_embedder
    from insightface_cb.models.embeddings import read_embeddings

    embeddings = read_embeddings(source, labelled=labelled, **reading)
    if model is None or embeddings.model:
        return embeddings
    return replace(embeddings, model=as_embedder(model).fingerprint)


def _sized(folder: Path, state: "GalleryState") -> str:
    text = (
        f"{folder}: {state.identities:,} identities, {state.vectors:,} vectors from {state.sources:,} "
        f"by the method {state.method}; {state.pruned:,} pruned"
    )
    return f"{text}, listed in {folder / 'pruned.csv'}" if state.pruned else text


@checked
def build_gallery(
    source: Annotated[AnyPath, Option("embeddings, or photos with `model`", PATH)],
    out: Annotated[AnyPath, Option("the gallery's folder", PATH)],
    *,
    model: OptionalModel = None,
    method: Method = None,
    images: Images = None,
    discard_changes: Annotated[bool, Option("replace `out` even if add or remove changed it", SWITCH)] = False,
    **options: Unpack[_BuildOptions],
) -> "GalleryState":
    """Write a gallery of an embeddings folder, or of photos under `model`."""
    from insightface_cb.data.sources import open_source
    from insightface_cb.gallery.methods.sampling import Sampling
    from insightface_cb.gallery.storage import editing, photos, replacing
    from insightface_cb.gallery.storage.folder import KIND
    from insightface_cb.models.embeddings import is_embeddings

    source, out = as_path(source), as_path(out)
    root = as_path(images) if images else None
    reading = taken(ManifestOptions, options)
    sampling = Sampling.chosen(method, **taken(SamplingOptions, options))
    outputs.check_replaceable(out, KIND, [source])
    if is_embeddings(source):
        enrolment = photos.from_embeddings(_embeddings(source, model, reading, labelled=True), root)
    else:
        embedder = _embedder(source, model)
        listing = open_source(source, root=root, flat=True, **reading)
        if not discard_changes:  # before the long work, too
            replacing.check_nothing_undone(out, listing)
        enrolment = photos.from_photos(lambda _old: listing, embedder, source, out)
    return editing.build(out, enrolment, sampling, discard_changes)


@command(
    build_gallery, "gallery build", "sample a gallery from embeddings, or from photos with --model", "vectors gallery"
)
def _build(call: Call["GalleryState"]) -> Answer:
    from insightface_cb.gallery.storage.editing import MAX_COMPARED

    state = call()
    lines = [_sized(call["out"], state)]
    if state.same_person is None:
        lines.append(f"Among over {MAX_COMPARED:,} people, only `insightface-cb audit` looks for doubled ones.")
    elif state.same_person:
        pairs = some((f"{first} = {second}" for first, second in state.same_person), 5)
        lines.append(f"Probably one person under two names: {pairs}. `insightface-cb audit` shows their faces.")
    return asdict(state), "\n".join(lines)


@checked
def add_to_gallery(
    gallery: GalleryFolder,
    source: Annotated[
        AnyPath, Option("embeddings or, with `model`, a photo, one person's folder or a folder of people", PATH)
    ],
    *,
    model: OptionalModel = None,
    identity: Annotated[str | None, Option("all the photos are this person's", metavar="NAME")] = None,
    flat: Annotated[bool, Option("each file is one person, named as the file", SWITCH, excludes="identity")] = False,
    images: Images = None,
    **reading: Unpack[ManifestOptions],
) -> "GalleryState":
    """Add people or photos."""
    from insightface_cb.data.sources import open_source
    from insightface_cb.gallery.storage import editing, naming, photos
    from insightface_cb.models.embeddings import is_embeddings

    folder, source = as_path(gallery), as_path(source)
    root = as_path(images) if images else None
    named = identity is not None
    if is_embeddings(source):
        embeddings = _embeddings(source, model, reading, labelled=not named)
        if identity is not None:
            embeddings = replace(embeddings, manifest=naming.all_of(embeddings.manifest, identity))
        return editing.add(folder, photos.from_embeddings(embeddings, root), source)
    embedder = _embedder(source, model)
    found = open_source(source, root=root, flat=not named, unlabelled=named, any_layout=named, **reading)

    def listing(old: editing.Stored | None) -> "Manifest":
        if identity is not None:
            return naming.all_of(found, identity)
        if old and not flat and naming.are_loose(found, source):
            return naming.name_loose_photos(found, source, old.gallery, embedder)
        return found

    return editing.add(folder, photos.from_photos(listing, embedder, source, folder), source)


@command(add_to_gallery, "gallery add", "add people or photos", "gallery Ada.jpg --model model")
def _add(call: Call["GalleryState"]) -> Answer:
    state = call()
    text = f"{state.added:,} added, in place of {state.replaced:,} earlier vectors"
    return asdict(state), f"{text}\n{_sized(call['gallery'], state)}"


@checked
def remove_from_gallery(
    gallery: GalleryFolder,
    identities: Annotated[str | Sequence[str], Option("people to remove", metavar="IDENTITY", many="repeated")] = (),
    *,
    photos: Annotated[
        Sequence[AnyPath], Option("one photo, by its path", metavar="PATH", flags=("--photo",), many="repeated")
    ] = (),
    of: Annotated[str | None, Option("whose photo, where several people's have that path", metavar="IDENTITY")] = None,
) -> "GalleryState":
    """Remove people, and single photos."""
    from insightface_cb.gallery.storage import editing

    names = listed(identities)
    paths = listed(photos)
    if not (names or paths):
        raise UserError(f"Name the identities to remove, or give {option('photos', flag='--photo')}.")
    return editing.remove(as_path(gallery), names, paths, of)


@command(remove_from_gallery, "gallery remove", "remove people or photos", "gallery Ada")
def _remove(call: Call["GalleryState"]) -> Answer:
    state = call()
    return asdict(state), f"{state.removed:,} source vectors removed\n{_sized(call['gallery'], state)}"


@checked
def resample_gallery(
    gallery: GalleryFolder, *, method: Method = None, **options: Unpack[SamplingOptions]
) -> "GalleryState":
    """Sample a gallery's own sources again, by another method."""
    from insightface_cb.gallery.methods.sampling import Sampling
    from insightface_cb.gallery.storage import editing

    return editing.resample(as_path(gallery), Sampling.chosen(method, **options))


@command(
    resample_gallery, "gallery resample", "change a gallery's method, and keep its people", "gallery --method robust"
)
def _resample(call: Call["GalleryState"]) -> Answer:
    state = call()
    return asdict(state), _sized(call["gallery"], state)


@dataclass(frozen=True)
class Calibration:
    """`fpir` is a target. The `threshold` that meets it is an estimate, from the photos of so many `identities`."""

    fpir: float
    threshold: float
    identities: int


def _calibrated(gallery: "Gallery", fpir: float) -> float:
    from insightface_cb.gallery.storage.folder import save_thresholds

    if fpir in gallery.thresholds or gallery.origin is None:
        return gallery.calibrate(fpir)
    threshold = gallery.calibrate(fpir)
    note(
        f"calibrated: a name needs a distance below {threshold:.4f}. The target is to name at most {100 * fpir:g}% of "
        f"strangers; the distance is an estimate from the gallery's own {len(gallery.names):,} people."
    )
    try:
        save_thresholds(gallery, gallery.origin)
    except (OSError, UserError):  # a gallery that is being changed, or is only ours to read, still answers
        note(f"The threshold could not be saved in {gallery.origin.folder}, and will be found again next time.")
    return threshold


@checked
def calibrate_gallery(gallery: GalleryFolder, *, fpir: Fpir = DEFAULT_FPIR) -> Calibration:
    """Find the threshold for a target share of strangers who get a name, and keep it in the folder."""
    from insightface_cb.gallery.storage.folder import open_gallery

    opened = open_gallery(as_path(gallery))
    return Calibration(fpir, _calibrated(opened, fpir), len(opened.names))


@command(calibrate_gallery, "gallery calibrate", "find the threshold for a target FPIR", "gallery --fpir 0.01")
def _calibrate(call: Call[Calibration]) -> Answer:
    found = call()
    text = f"threshold {found.threshold:.4f} for a target FPIR of {found.fpir:g}"
    return asdict(found), f"{text}, estimated from {found.identities:,} people"


@dataclass(frozen=True)
class ProbeAnswer:
    """One face of a probe, or why it gave none."""

    path: str
    identity: Any = None  # None is "unknown"
    distance: float | None = None
    candidates: tuple["Candidate", ...] = ()
    box: "Box | None" = None  # left, top, right, bottom; None for embeddings and crops
    faces: int | None = None  # in the whole photo; None for embeddings
    error: str | None = None


@dataclass(frozen=True)
class Identification:
    threshold: float
    answers: list[ProbeAnswer]  # in the probes' order, and a photo's subject before its other faces


def _answers(
    gallery: "Gallery", probes: "Manifest", found: "FoundFaces", top: int, threshold: float, source: Path
) -> list[ProbeAnswer]:
    paths = list(probes.iter_paths())
    answers = [(row, ProbeAnswer(paths[row], faces=0, error=why)) for row, why in found.failed.items()]
    ranked = gallery.rank(found.features, top, threshold=threshold, source=source) if found.rows else []
    for row, box, one in zip(found.rows, found.boxes, ranked, strict=True):
        faces = int(found.counts[row])
        answers.append((row, ProbeAnswer(paths[row], one.identity, one.distance, one.candidates, box, faces)))
    return [answer for _, answer in sorted(answers, key=lambda pair: pair[0])]


@checked
def identify(
    gallery: GalleryFolder,
    probes: Annotated[AnyPath, Option("embeddings, or photos with `model`", PATH)],
    *,
    model: OptionalModel = None,
    threshold: Annotated[float | None, Option("a distance (default: calibrated for `fpir`)", Bounds(float, 0))] = None,
    fpir: Fpir = DEFAULT_FPIR,
    top: Annotated[int, Option("also list so many of the nearest people", COUNT, "K")] = 1,
    all_faces: Annotated[bool, Option("answer for every face, and not only the subject", SWITCH)] = False,
    **reading: Unpack[ManifestOptions],
) -> Identification:
    """Name the probes of an embeddings folder, or photos under `model`: each one's subject, or `all_faces`."""
    from insightface_cb.data.sources import open_source
    from insightface_cb.gallery.faces import check_model, faces_in_files
    from insightface_cb.gallery.storage.folder import open_gallery
    from insightface_cb.models.embeddings import is_embeddings

    opened, source = open_gallery(as_path(gallery)), as_path(probes)
    if is_embeddings(source):
        if all_faces:
            raise UserError(f"{source} holds one vector a photo. {option('all_faces', True)} needs the photos.")
        embeddings = _embeddings(source, model, reading, labelled=False)
        check_model(opened.model, embeddings.model, source)
        opened.check_width(embeddings.features, source)
        limit = _calibrated(opened, fpir) if threshold is None else threshold
        ranked = opened.rank(embeddings.features, top, threshold=limit, source=source)
        pairs = zip(embeddings.manifest.iter_paths(), ranked, strict=True)
        return Identification(limit, [ProbeAnswer(at, one.identity, one.distance, one.candidates) for at, one in pairs])
    embedder = _embedder(source, model)
    check_model(opened.model, embedder.fingerprint, source)
    manifest = open_source(source, unlabelled=True, any_layout=True, **reading)
    limit = _calibrated(opened, fpir) if threshold is None else threshold
    found = faces_in_files(manifest, embedder, all_faces=all_faces)
    return Identification(limit, _answers(opened, manifest, found, top, limit, source))


def _line(answer: ProbeAnswer, call: Call[Identification]) -> str:
    cells = [answer.path, "unknown" if answer.identity is None else str(answer.identity)]
    cells.append(answer.error or f"{answer.distance:.4f}")
    if answer.box and (call["all_faces"] or answer.faces != 1):
        box = ",".join(f"{edge:.0f}" for edge in answer.box)
        cells.append(f"box {box}" if call["all_faces"] else f"box {box}, one of {answer.faces} faces")
    if "top" in call.given:
        cells += [f"{candidate.identity} {candidate.distance:.4f}" for candidate in answer.candidates]
    return "\t".join(cells)


def _fields(answer: ProbeAnswer, call: Call[Identification]) -> dict[str, Any]:
    value = {"path": answer.path, "identity": answer.identity, "distance": answer.distance}
    if answer.faces is not None:
        value.update(box=answer.box, faces=answer.faces)
    if "top" in call.given:
        value["candidates"] = [vars(candidate) for candidate in answer.candidates]
    if answer.error:
        value["error"] = answer.error
    return value


@command(identify, "gallery identify", "name each probe, or answer unknown", "gallery probes --model model")
def _identify(call: Call[Identification]) -> Answer:
    answers = call().answers
    return [_fields(answer, call) for answer in answers], "\n".join(_line(answer, call) for answer in answers)


@dataclass(frozen=True)
class ExportedGallery:
    index: Path
    identities: int
    vectors: int


@checked
def export_gallery(
    gallery: GalleryFolder, out: Annotated[AnyPath, Option("the folder to write", PATH)]
) -> ExportedGallery:
    """Write an exact faiss index, and the identity of each of its ids."""
    import faiss
    import numpy as np

    from insightface_cb.formats.text import write_csv
    from insightface_cb.gallery.storage.folder import open_gallery

    folder, out = as_path(gallery), as_path(out)
    opened = open_gallery(folder)
    with outputs.output_folder(out, "faiss index", [folder]) as stage:
        np.asarray(faiss.serialize_index(opened.to_faiss())).tofile(stage / "index.faiss")
        write_csv(stage / "identities.csv", ("id", "identity"), enumerate(opened.names))
    return ExportedGallery(out / "index.faiss", len(opened.names), len(opened.vectors))


@command(export_gallery, "gallery export", "write a faiss index", "gallery gallery-faiss")
def _export(call: Call[ExportedGallery]) -> Answer:
    exported = call()
    text = f"{exported.index} takes unit vectors, and returns squared distances and the ids in identities.csv"
    return {**asdict(exported), "index": str(exported.index)}, text
