"""Gallery folders: the `gallery` commands."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError, option
from insightface_cb.formats.text import write_csv
from insightface_cb.gallery.answers import Candidate
from insightface_cb.gallery.faces import Box, FoundFaces, check_model, faces_in_files
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.storage import editing, naming, photos, replacing
from insightface_cb.gallery.storage.editing import GalleryState
from insightface_cb.gallery.storage.folder import KIND, open_gallery, save_thresholds
from insightface_cb.gallery.thresholds import DEFAULT_FPIR
from insightface_cb.models import ModelLike, as_embedder
from insightface_cb.models.embeddings import Embedder, Embeddings, is_embeddings, read_embeddings
from insightface_cb.system import outputs
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note


def _embedder(source: Path, model: ModelLike | None) -> Embedder:
    if not source.exists():
        raise UserError(f"{source} does not exist. Give an embeddings folder, or photos with {option('model')}.")
    if model is None:
        raise UserError(
            f"{source} is no embeddings folder: it has no features.npy. For photos, give {option('model')}."
        )
    return as_embedder(model)


def _embeddings(source: Path, model: ModelLike | None, identity_column: str | None, labelled: bool) -> Embeddings:
    """A `model` beside embeddings says which one made them."""
    embeddings = read_embeddings(source, labelled=labelled, identity_column=identity_column)
    if model is None or embeddings.model:
        return embeddings
    return replace(embeddings, model=as_embedder(model).fingerprint)


def build_gallery(
    source: AnyPath,
    out: AnyPath,
    *,
    model: ModelLike | None = None,
    method: str | None = None,
    images: AnyPath | None = None,
    identity_column: str | None = None,
    discard_changes: bool = False,
    **options: Any,
) -> GalleryState:
    """Write a gallery of an embeddings folder, or of photos under `model`. The options are `Sampling`'s."""
    source, out = as_path(source), as_path(out)
    root = as_path(images) if images else None
    sampling = Sampling.chosen(method, **options)
    outputs.check_replaceable(out, KIND, [source])
    if is_embeddings(source):
        enrolment = photos.from_embeddings(_embeddings(source, model, identity_column, labelled=True), root)
    else:
        embedder = _embedder(source, model)
        listing = open_source(source, root=root, identity_column=identity_column, flat=True)
        if not discard_changes:  # before the long work, too
            replacing.check_nothing_undone(out, listing)
        enrolment = photos.from_photos(lambda _old: listing, embedder, source, out)
    return editing.build(out, enrolment, sampling, discard_changes)


def add_to_gallery(
    gallery: AnyPath,
    source: AnyPath,
    *,
    model: ModelLike | None = None,
    identity: str | None = None,
    flat: bool = False,
    images: AnyPath | None = None,
    identity_column: str | None = None,
) -> GalleryState:
    """Add embeddings or, under `model`, a photo, one person's folder or a folder of people.

    With `identity` all are that person's. With `flat`, each file is one person, named as the file.
    """
    folder, source = as_path(gallery), as_path(source)
    root = as_path(images) if images else None
    named = identity is not None
    if named and flat:
        raise UserError(f"Give {option('identity')} or {option('flat')}, and not both.")
    if is_embeddings(source):
        embeddings = _embeddings(source, model, identity_column, labelled=not named)
        if identity is not None:
            embeddings = replace(embeddings, manifest=naming.all_of(embeddings.manifest, identity))
        return editing.add(folder, photos.from_embeddings(embeddings, root), source)
    embedder = _embedder(source, model)
    found = open_source(
        source, root=root, identity_column=identity_column, flat=not named, unlabelled=named, any_layout=named
    )

    def listing(old: editing.Stored | None) -> Manifest:
        if identity is not None:
            return naming.all_of(found, identity)
        if old and not flat and naming.are_loose(found, source):
            return naming.name_loose_photos(found, source, old.gallery, embedder)
        return found

    return editing.add(folder, photos.from_photos(listing, embedder, source, folder), source)


def remove_from_gallery(
    gallery: AnyPath, identities: str | Sequence[str] = (), *, photos: Sequence[AnyPath] = (), of: str | None = None
) -> GalleryState:
    """Remove people, and single `photos` by their paths. `of` says whose, where several people's have one path."""
    names = [identities] if isinstance(identities, str) else [str(name) for name in identities]
    paths = [str(photos)] if isinstance(photos, str | Path) else [str(photo) for photo in photos]
    if not (names or paths):
        raise UserError(f"Name the identities to remove, or give {option('photos', flag='--photo')}.")
    return editing.remove(as_path(gallery), names, paths, of)


def resample_gallery(gallery: AnyPath, *, method: str | None = None, **options: Any) -> GalleryState:
    """Sample a gallery's own sources again, by another method. The options are `Sampling`'s."""
    return editing.resample(as_path(gallery), Sampling.chosen(method, **options))


@dataclass(frozen=True)
class Calibration:
    """`fpir` is a target. The `threshold` that meets it is an estimate, from the photos of so many `identities`."""

    fpir: float
    threshold: float
    identities: int


def _calibrated(gallery: Gallery, fpir: float) -> float:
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


def calibrate_gallery(gallery: AnyPath, *, fpir: float = DEFAULT_FPIR) -> Calibration:
    """Find the threshold for a target share of strangers who get a name, and keep it in the folder."""
    opened = open_gallery(as_path(gallery))
    return Calibration(fpir, _calibrated(opened, fpir), len(opened.names))


@dataclass(frozen=True)
class ProbeAnswer:
    """One face of a probe, or why it gave none."""

    path: str
    identity: Any = None  # None is "unknown"
    distance: float | None = None
    candidates: tuple[Candidate, ...] = ()
    box: Box | None = None  # left, top, right, bottom; None for embeddings and crops
    faces: int | None = None  # in the whole photo; None for embeddings
    error: str | None = None


@dataclass(frozen=True)
class Identification:
    threshold: float
    answers: list[ProbeAnswer]  # in the probes' order, and a photo's subject before its other faces


def _answers(
    gallery: Gallery, probes: Manifest, found: FoundFaces, top: int, threshold: float, source: Path
) -> list[ProbeAnswer]:
    paths = list(probes.iter_paths())
    answers = [(row, ProbeAnswer(paths[row], faces=0, error=why)) for row, why in found.failed.items()]
    ranked = gallery.rank(found.features, top, threshold=threshold, source=source) if found.rows else []
    for row, box, one in zip(found.rows, found.boxes, ranked, strict=True):
        faces = int(found.counts[row])
        answers.append((row, ProbeAnswer(paths[row], one.identity, one.distance, one.candidates, box, faces)))
    return [answer for _, answer in sorted(answers, key=lambda pair: pair[0])]


def identify(
    gallery: AnyPath,
    probes: AnyPath,
    *,
    model: ModelLike | None = None,
    threshold: float | None = None,
    fpir: float = DEFAULT_FPIR,
    top: int = 1,
    all_faces: bool = False,
    identity_column: str | None = None,
) -> Identification:
    """Name the probes of an embeddings folder, or photos under `model`: each one's subject, or `all_faces`."""
    opened, source = open_gallery(as_path(gallery)), as_path(probes)
    if is_embeddings(source):
        if all_faces:
            raise UserError(f"{source} holds one vector a photo. {option('all_faces', True)} needs the photos.")
        embeddings = _embeddings(source, model, identity_column, labelled=False)
        check_model(opened.model, embeddings.model, source)
        opened.check_width(embeddings.features, source)
        limit = _calibrated(opened, fpir) if threshold is None else threshold
        ranked = opened.rank(embeddings.features, top, threshold=limit, source=source)
        pairs = zip(embeddings.manifest.iter_paths(), ranked, strict=True)
        return Identification(limit, [ProbeAnswer(at, one.identity, one.distance, one.candidates) for at, one in pairs])
    embedder = _embedder(source, model)
    check_model(opened.model, embedder.fingerprint, source)
    manifest = open_source(source, unlabelled=True, any_layout=True, identity_column=identity_column)
    limit = _calibrated(opened, fpir) if threshold is None else threshold
    found = faces_in_files(manifest, embedder, all_faces=all_faces)
    return Identification(limit, _answers(opened, manifest, found, top, limit, source))


@dataclass(frozen=True)
class ExportedGallery:
    index: Path
    identities: int
    vectors: int


def export_gallery(gallery: AnyPath, out: AnyPath) -> ExportedGallery:
    """Write an exact faiss index, and the identity of each of its ids."""
    import faiss

    folder, out = as_path(gallery), as_path(out)
    opened = open_gallery(folder)
    with outputs.output_folder(out, "faiss index", [folder]) as stage:
        np.asarray(faiss.serialize_index(opened.to_faiss())).tofile(stage / "index.faiss")
        write_csv(stage / "identities.csv", ("id", "identity"), enumerate(opened.names))
    return ExportedGallery(out / "index.faiss", len(opened.names), len(opened.vectors))
