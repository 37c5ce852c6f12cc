"""A SOURCE -> the labelled vectors that a gallery takes: from an embeddings folder, or from photos and a model."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from insightface_cb.data.crops import Cropper
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.paths import anchored, with_root
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError, option
from insightface_cb.faces import detection
from insightface_cb.gallery import loose_photos
from insightface_cb.gallery.admission import check_model
from insightface_cb.gallery.changes import Change
from insightface_cb.gallery.contents import Photos, Refusal, blocks_of, stacked
from insightface_cb.gallery.duplicates import DuplicatePair, check_file_names, same_person
from insightface_cb.gallery.faces import faces_in_files
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.lookalikes import MAX_PAIRS
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.replacement import check_nothing_lost
from insightface_cb.gallery.store.database import Database
from insightface_cb.gallery.store.folder import Folder, is_gallery
from insightface_cb.models.embedder import ModelLike, as_embedder
from insightface_cb.models.embeddings import Embedder, Embeddings, is_embeddings, read_embeddings
from insightface_cb.models.usability import measure_usability
from insightface_cb.specs import ManifestOptions


@dataclass(frozen=True)
class FaceSource:
    """Embeddings, or photos with the `model` that embeds them."""

    path: Path
    model: ModelLike | None = None
    root: Path | None = None
    reading: ManifestOptions = field(default_factory=ManifestOptions)

    def embedder(self) -> Embedder:
        if self.model is None:
            raise UserError(
                f"{self.path} is no embeddings folder: it has no features.npy. For photos, give {option('model')}."
            )
        return as_embedder(self.model)

    def embeddings(self, *, labelled: bool) -> Embeddings:
        """A model beside embeddings says which one made them."""
        embeddings = read_embeddings(self.path, labelled=labelled, **self.reading)
        if self.model is None or (embeddings.model and embeddings.usability):
            return embeddings
        embedder = as_embedder(self.model)
        check_model(embedder.fingerprint, embeddings.model, self.path)
        return replace(embeddings, model=embedder.fingerprint, usability=measure_usability(embedder))

    def listing(self, *, labelled: bool) -> Manifest:
        unlabelled = not labelled
        return open_source(
            self.path, root=self.root, flat=labelled, unlabelled=unlabelled, any_layout=unlabelled, **self.reading
        )


def _photos(features: np.ndarray, manifest: Manifest, source: FaceSource) -> Photos:
    def paths(rows: np.ndarray) -> list[str]:
        return list(manifest.paths_at(rows).to_pylist())

    return Photos(features, manifest.names, manifest.labels, paths, source=str(source.path.resolve()))


def _of_embeddings(embeddings: Embeddings, source: FaceSource) -> Photos:
    photos = _photos(embeddings.features, anchored(with_root(embeddings.manifest, source.root)), source)
    return replace(photos, model=embeddings.model, usability=embeddings.usability)


def _enrolled(gallery: Gallery, manifest: Manifest, stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose file the gallery has with the same size and time, and their vectors."""
    rows: list[int] = []

    def vectors(database: Database) -> Iterator[np.ndarray]:
        for row, (path, stamp) in enumerate(zip(manifest.iter_paths(), map(tuple, stamps.tolist()), strict=True)):
            same = [photo for _, photo in database.at_path(path) if any(stamp) and photo.stamp == stamp]
            if same:
                rows.append(row)
                yield same[0].vector[None]

    with gallery.as_database() as database:
        features = stacked(vectors(database))
    return np.array(rows, int), features


def _of_photos(listing: Manifest, embedder: Embedder, source: FaceSource, gallery: Gallery | None = None) -> Photos:
    """Those that the `gallery` has are not embedded again."""
    manifest = anchored(listing)
    stamps = ImageReader(manifest).stamps()
    rows, features = _enrolled(gallery, manifest, stamps) if gallery else (np.empty(0, int), stacked([]))
    wanted = np.setdiff1d(np.arange(len(manifest)), rows)
    failed = []
    if len(wanted):
        cropper = Cropper(manifest.take(wanted) if len(rows) else manifest, detection.detect)
        found = faces_in_files(cropper, embedder)
        if not found.rows and not len(rows):
            raise cropper.error("No photo gives a face")
        if cropper.failed:
            bad = sorted(cropper.failed)
            listed = cropper.manifest.take(np.array(bad)).rows()
            failed = [Refusal(*photo, cropper.failed[row]) for photo, row in zip(listed, bad, strict=True)]
        if len(rows):
            parts = (features, found.features)
            features = stacked(part[block] for part in parts for block in blocks_of(np.arange(len(part))))
        else:
            features = found.features
        rows = np.concatenate([rows, wanted[found.rows]])
    usability = (gallery.usability() if gallery else None) or measure_usability(embedder)
    photos = _photos(features, manifest.take(rows), source)
    return replace(photos, stamps=stamps[rows], model=embedder.fingerprint, usability=usability, failed=failed)


def _duplicates(photos: Photos, gallery: Gallery | None = None) -> list[DuplicatePair] | None:
    """Among the photos that a new `gallery` has kept, or among all. None where that would take too long."""
    if len(photos.names) ** 2 // 2 > MAX_PAIRS:
        return None
    if gallery is None:
        return same_person(photos.features, photos.labels)
    return same_person(photos.features, photos.labels, gallery.kept, gallery.header.scale)


def build(source: FaceSource, out: Path, sampling: Sampling, discard_changes: bool) -> Change:
    if source.path.resolve().is_relative_to(out.resolve()):
        raise UserError(f"The output {out} would replace its own input, {source.path}. Choose another output folder.")
    Folder(out).check_claim()

    def check(listing: Manifest) -> None:  # before the long work; saving checks again
        if is_gallery(out) and not discard_changes:
            with Folder(out).reading() as old:
                check_nothing_lost(out, old, str(source.path.resolve()), listing.names, listing.rows())

    named_by_files = False
    if is_embeddings(source.path):
        embeddings = source.embeddings(labelled=True)
        check(embeddings.manifest)
        photos = _of_embeddings(embeddings, source)
    else:
        embedder = source.embedder()
        listing = source.listing(labelled=True)
        check(listing)
        named_by_files = loose_photos.are_loose(listing, source.path)
        photos = _of_photos(listing, embedder, source)
    photos = photos.usable(photos.usability)
    gallery = Gallery.of_photos(photos, sampling)
    pairs = _duplicates(photos, gallery)
    if named_by_files and pairs:
        check_file_names(pairs, len(photos.names), source.path)
    gallery.save(out, discard_changes=discard_changes)
    change = Change(resampled_identities=len(photos.names), failed=list(photos.failed), contested=gallery.contested)
    change.describe(gallery.header)
    if pairs is not None:
        change.same_person = [(photos.names[pair.first], photos.names[pair.second]) for pair in pairs]
    return change


def arrivals(source: FaceSource, gallery: Gallery, identity: str | None, flat: bool) -> Photos:
    """For `add`. With `identity` all are that person's. With `flat`, each file is one person, named as the file."""
    if is_embeddings(source.path):
        embeddings = source.embeddings(labelled=identity is None)
        if identity is not None:
            embeddings = replace(embeddings, manifest=loose_photos.all_of(embeddings.manifest, identity))
        return _of_embeddings(embeddings, source)
    embedder = source.embedder()
    check_model(gallery.header.model, embedder.fingerprint, source.path)
    listing = source.listing(labelled=identity is None)
    is_unnamed = identity is None and not flat and loose_photos.are_loose(listing, source.path)
    if identity is not None:
        listing = loose_photos.all_of(listing, identity)
    elif is_unnamed:
        listing = loose_photos.name_loose_photos(listing, source.path, gallery, embedder)
    photos = _of_photos(listing, embedder, source, gallery)
    if is_unnamed and len(photos.names) > 1:
        usable = photos.usable(photos.usability)
        check_file_names(_duplicates(usable) or [], len(usable.names), source.path)
    return photos


def strangers(source: FaceSource, gallery: Gallery) -> Photos:
    """For `calibrate`. A photo with no identity shows a person of its own, who is called by its path or its row."""
    if is_embeddings(source.path):
        photos = _of_embeddings(source.embeddings(labelled=False), source)
    else:
        embedder = source.embedder()
        check_model(gallery.header.model, embedder.fingerprint, source.path)
        photos = _of_photos(source.listing(labelled=False), embedder, source, gallery)
    if "" not in photos.names:
        return photos
    rows = np.flatnonzero(photos.labels == photos.names.index(""))
    labels = photos.labels.copy()
    labels[rows] = len(photos.names) + np.arange(len(rows))
    called = (path or f"row {row}" for row, path in zip(rows, photos.paths(rows), strict=True))
    return replace(photos, names=list(chain(photos.names, called)), labels=labels)


def source_embeddings(folder: Path) -> tuple[Embeddings, np.ndarray]:
    """A gallery's photos in the order in which they came, and which of them the owner confirmed."""
    with Folder(folder).reading() as view:
        register = view.register()
        if not register.names:
            raise UserError(f"{folder} is an empty gallery. Add somebody first.")
        arrival = register.in_order_of_arrival()
        features = stacked(register.features[numbers] for numbers in blocks_of(register.states["photo"][arrival]))
        manifest = Manifest.from_rows(register.rows(arrival), folder)
        embeddings = Embeddings(features, manifest, view.header.model, view.usability())
        return embeddings, register.states["confirmed"][arrival]
