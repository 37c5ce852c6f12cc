"""The `gallery` commands that build, change and search a folder."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typing_extensions import Unpack

from insightface_cb.commands.arguments import Fpir, OptionalModel
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError, option, some
from insightface_cb.options import COUNT, INPUT, PATH, SWITCH, Bounds, OneOf, Option, checked, listed, taken
from insightface_cb.specs import (
    ALL_GALLERY_METHODS,
    DEFAULT_FPIR,
    DEFAULT_GALLERY_METHOD,
    ManifestOptions,
    SamplingOptions,
)
from insightface_cb.system.files import AnyPath, as_path

if TYPE_CHECKING:
    from insightface_cb.gallery.calibration import Calibration
    from insightface_cb.gallery.changes import Change
    from insightface_cb.gallery.gallery import Gallery
    from insightface_cb.gallery.probes import Identification, ProbeAnswer
    from insightface_cb.gallery.store.export import ExportedGallery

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


def _opened(gallery: AnyPath) -> "Gallery":
    from insightface_cb.gallery.gallery import Gallery

    return Gallery.open(gallery, create=False)


def _told(folder: Path, change: "Change", done: str = "") -> Answer:
    size = (
        f"{folder}: {change.identities:,} identities, {change.vectors:,} vectors from {change.sources:,} "
        f"by the method {change.method}; {change.pruned:,} pruned"
    )
    if change.pruned and (folder / "pruned.csv").exists():
        size += f", listed in {folder / 'pruned.csv'}"
    lines = [done, size, change.left_out()]
    if change.failed or change.held_back:
        lines.append(f"{folder / 'failed.csv'} lists what was not enrolled.")
    if change.contested:
        lines.append(
            f"No person has most of the photos of {some(change.contested, 5)}, so a match is `contested` and gets no "
            "name. Decide on the page that `insightface-cb audit` makes, or remove the wrong photos."
        )
    if change.same_person:
        pairs = some((f"{first} = {second}" for first, second in change.same_person), 5)
        lines.append(f"Probably one person under two names: {pairs}. `insightface-cb audit` shows their faces.")
    for each in change.still_shown or ():
        where = f"under the name {each.other}" if each.path is None else f"in a photo of {each.other}: {each.path}"
        lines.append(f"{each.identity} probably still shows {where}")
    return asdict(change), "\n".join(filter(None, lines))


def _told_of_new_faces(folder: Path, change: "Change", done: str = "") -> Answer:
    value, text = _told(folder, change, done)
    if change.same_person is None:
        text += "\nAmong so many people, only `insightface-cb audit` looks for one person under two names."
    return value, text


@checked
def build_gallery(
    source: Annotated[AnyPath, Option("embeddings, or photos with `model`", INPUT)],
    out: GalleryFolder,
    *,
    model: OptionalModel = None,
    method: Method = None,
    images: Images = None,
    discard_changes: Annotated[bool, Option("replace `out`, whatever that loses", SWITCH)] = False,
    **options: Unpack[_BuildOptions],
) -> "Change":
    """Write a gallery of an embeddings folder, or of photos under `model`."""
    from insightface_cb.gallery.enrolment import FaceSource, build
    from insightface_cb.gallery.methods.sampling import Sampling

    sampling = Sampling.chosen(method, **taken(SamplingOptions, options))
    faces = FaceSource(as_path(source), model, as_path(images) if images else None, taken(ManifestOptions, options))
    return build(faces, as_path(out), sampling, discard_changes)


@command(
    build_gallery, "gallery build", "sample a gallery from embeddings, or from photos with --model", "vectors gallery"
)
def _build(call: Call["Change"]) -> Answer:
    return _told_of_new_faces(call["out"], call())


@checked
def add_to_gallery(
    gallery: GalleryFolder,
    source: Annotated[
        AnyPath, Option("embeddings or, with `model`, a photo, one person's folder or a folder of people", INPUT)
    ],
    *,
    model: OptionalModel = None,
    identity: Annotated[str | None, Option("all the photos are this person's", metavar="NAME")] = None,
    flat: Annotated[bool, Option("each file is one person, named as the file", SWITCH, excludes="identity")] = False,
    images: Images = None,
    confirm: Annotated[bool, Option("enrol photos that do not look like the person of their name", SWITCH)] = False,
    sync: Annotated[bool, Option("also remove what came from `source` and has left it", SWITCH)] = False,
    **reading: Unpack[ManifestOptions],
) -> "Change":
    """Add people or photos. What the owner removed, moved or renamed stays so."""
    from insightface_cb.gallery.enrolment import FaceSource, arrivals

    opened = _opened(gallery)
    faces = FaceSource(as_path(source), model, as_path(images) if images else None, reading)
    return opened.add_photos(arrivals(faces, opened, identity, flat), confirm=confirm, sync=sync)


@command(add_to_gallery, "gallery add", "add people or photos", "gallery Ada.jpg --model model")
def _add(call: Call["Change"]) -> Answer:
    change = call()
    done = f"{change.added:,} added, in place of {change.replaced:,} earlier vectors"
    if call["sync"]:
        done += f"; {change.removed:,} removed, as they have left the source"
    return _told_of_new_faces(call["gallery"], change, done)


@checked
def remove_from_gallery(
    gallery: GalleryFolder,
    identities: Annotated[str | Sequence[str], Option("people to remove", metavar="IDENTITY", many="repeated")] = (),
    *,
    photos: Annotated[
        Sequence[AnyPath], Option("one photo, by its path", metavar="PATH", flags=("--photo",), many="repeated")
    ] = (),
    of: Annotated[str | None, Option("whose photo, where several people's have that path", metavar="IDENTITY")] = None,
) -> "Change":
    """Remove people, and single photos. `still_shown` lists where else those people probably are."""
    if not (identities or photos):
        raise UserError(f"Name the identities to remove, or give {option('photos', flag='--photo')}.")
    return _opened(gallery).remove(identities, photos=listed(photos), of=of, compare=True)


@command(remove_from_gallery, "gallery remove", "remove people or photos", "gallery Ada")
def _remove(call: Call["Change"]) -> Answer:
    change = call()
    return _told(call["gallery"], change, f"{change.removed:,} source vectors removed")


@checked
def rename_in_gallery(
    gallery: GalleryFolder,
    old: Annotated[str, Option("an enrolled name")],
    new: Annotated[str, Option("a name that nobody has")],
) -> "Change":
    """Give a person another name."""
    return _opened(gallery).rename(old, new)


@command(rename_in_gallery, "gallery rename", "give a person another name", "gallery Ada 'Ada Lovelace'")
def _rename(call: Call["Change"]) -> Answer:
    return _told(call["gallery"], call())


@checked
def merge_in_gallery(
    gallery: GalleryFolder,
    keep: Annotated[str, Option("the name that stays")],
    others: Annotated[str | Sequence[str], Option("that person's other names", metavar="OTHER", many="repeated")] = (),
) -> "Change":
    """Make one identity of several, whatever the model says."""
    if not others:
        raise UserError(f"Name the other identities that are {keep}.")
    return _opened(gallery).merge(keep, others)


@command(merge_in_gallery, "gallery merge", "make one identity of several", "gallery Ada A_Lovelace")
def _merge(call: Call["Change"]) -> Answer:
    change = call()
    return _told(call["gallery"], change, f"{change.moved:,} photos moved")


@checked
def apply_to_gallery(
    gallery: GalleryFolder,
    file: Annotated[AnyPath, Option("rows of action,identity,path,to, as audit.html saves them", INPUT)],
) -> "Change":
    """Drop, keep, move and merge as a decisions file says."""
    return _opened(gallery).apply(file)


@command(apply_to_gallery, "gallery apply", "drop, keep, move and merge as a file says", "gallery decisions.csv")
def _apply(call: Call["Change"]) -> Answer:
    change = call()
    return _told(call["gallery"], change, f"{change.removed:,} photos dropped, {change.moved:,} moved")


@checked
def resample_gallery(gallery: GalleryFolder, *, method: Method = None, **options: Unpack[SamplingOptions]) -> "Change":
    """Sample a gallery's own sources again, by another method."""
    return _opened(gallery).resample(method, **options)


@command(
    resample_gallery, "gallery resample", "change a gallery's method, and keep its people", "gallery --method robust"
)
def _resample(call: Call["Change"]) -> Answer:
    return _told(call["gallery"], call())


@checked
def calibrate_gallery(
    gallery: GalleryFolder,
    *,
    fpir: Fpir = DEFAULT_FPIR,
    strangers: Annotated[
        AnyPath | None, Option("people who are not enrolled: embeddings, or photos with `model`", INPUT, "SOURCE")
    ] = None,
    model: OptionalModel = None,
    **reading: Unpack[ManifestOptions],
) -> "Calibration":
    """Find the threshold for a target share of strangers who get a name, and keep it in the folder."""
    opened = _opened(gallery)
    if strangers is None:
        if model is not None:
            raise UserError(f"{option('model')} is for the photos of {option('strangers')}. Give both, or neither.")
        return opened.calibration(fpir)
    from insightface_cb.gallery import enrolment

    faces = enrolment.FaceSource(as_path(strangers), model, reading=reading)
    return opened.calibration(fpir, enrolment.strangers(faces, opened))


@command(calibrate_gallery, "gallery calibrate", "find the threshold for a target FPIR", "gallery --fpir 0.01")
def _calibrate(call: Call["Calibration"]) -> Answer:
    result = call()
    basis = f"estimated from {result.identities:,} people"
    if result.strangers:
        basis = f"measured on {result.strangers:,} photos of strangers"
    lines = [f"threshold {result.threshold:.4f} for a target FPIR of {result.fpir:g}, {basis}"]
    if result.found is not None:
        lines.append(f"It should find about {result.found:.0%} of the known, in photos like the gallery's own.")
    if result.enrolled:
        pairs = some((f"{stranger} = {name}" for stranger, name in result.enrolled), 5)
        lines.append(f"Left out, as they seem to be enrolled: {pairs}")
    return asdict(result), "\n".join(lines)


@checked
def identify(
    gallery: GalleryFolder,
    probes: Annotated[AnyPath, Option("embeddings, or photos with `model`", INPUT)],
    *,
    model: OptionalModel = None,
    threshold: Annotated[float | None, Option("a distance (default: calibrated for `fpir`)", Bounds(float, 0))] = None,
    fpir: Fpir = DEFAULT_FPIR,
    top: Annotated[int, Option("also list so many of the nearest people", COUNT, "K")] = 1,
    all_faces: Annotated[bool, Option("answer for every face, and not only the subject", SWITCH)] = False,
    **reading: Unpack[ManifestOptions],
) -> "Identification":
    """Name the probes of an embeddings folder, or photos under `model`: each one's subject, or `all_faces`."""
    opened = _opened(gallery)
    from insightface_cb.gallery.enrolment import FaceSource
    from insightface_cb.gallery.probes import identify

    return identify(opened, FaceSource(as_path(probes), model, reading=reading), threshold, fpir, top, all_faces)


def _line(answer: "ProbeAnswer", call: Call["Identification"]) -> str:
    shown = {"known": str(answer.identity), "no face": "unknown"}.get(answer.status, answer.status)
    cells = [answer.path, shown, answer.error or f"{answer.distance:.4f}"]
    if answer.box and (call["all_faces"] or answer.faces != 1):
        box = ",".join(f"{edge:.0f}" for edge in answer.box)
        cells.append(f"box {box}" if call["all_faces"] else f"box {box}, one of {answer.faces} faces")
    if "top" in call.given:
        cells += [f"{candidate.identity} {candidate.distance:.4f}" for candidate in answer.candidates]
    return "\t".join(cells)


def _fields(answer: "ProbeAnswer", call: Call["Identification"]) -> dict[str, Any]:
    value = {"path": answer.path, "status": answer.status, "identity": answer.identity, "distance": answer.distance}
    if answer.faces is not None:
        value.update(box=answer.box, faces=answer.faces)
    if "top" in call.given:
        value["candidates"] = [vars(candidate) for candidate in answer.candidates]
    if answer.error:
        value["error"] = answer.error
    return value


@command(identify, "gallery identify", "name each probe, or answer unknown", "gallery probes --model model")
def _identify(call: Call["Identification"]) -> Answer:
    answers = call().answers
    return [_fields(answer, call) for answer in answers], "\n".join(_line(answer, call) for answer in answers)


@checked
def export_gallery(
    gallery: GalleryFolder,
    out: Annotated[AnyPath | None, Option("for a faiss index too (default: the lists alone, in place)", PATH)] = None,
    *,
    source_vectors: Annotated[bool, Option("also every photo's vector, in `out`/source", SWITCH)] = False,
) -> "ExportedGallery":
    """Write kept.csv and the other lists and, in `out`, an exact faiss index with the identity of each of its ids."""
    from insightface_cb.gallery.store.export import export

    return export(as_path(gallery), as_path(out) if out else None, source_vectors)


@command(export_gallery, "gallery export", "write the lists, and a faiss index", "gallery gallery-faiss")
def _export(call: Call["ExportedGallery"]) -> Answer:
    exported = call()
    lines = [f"{exported.folder} has kept.csv and the other lists"]
    if exported.index:
        lines.append(f"{exported.index} takes unit vectors, and gives squared distances and the ids in identities.csv")
    if exported.index and exported.contested:
        lines.append(f"Give no name for a match with those in contested.csv: {some(exported.contested, 5)}")
    index = str(exported.index) if exported.index else None
    return {**asdict(exported), "folder": str(exported.folder), "index": index}, "\n".join(lines)
