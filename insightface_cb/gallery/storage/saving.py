"""A gallery in memory -> the command's folder."""

from pathlib import Path

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError, option
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.resampling import Resampling
from insightface_cb.gallery.storage import replacing
from insightface_cb.gallery.storage.folder import KIND, Origin, Sources, read_meta, write_thresholds
from insightface_cb.gallery.storage.writing import write_gallery, write_sources
from insightface_cb.system import outputs


def _sources(gallery: Gallery) -> Sources:
    """With the paths and stamps of the photos that came from a folder."""
    count = len(gallery.sources)
    paths = np.full(count, "", object)
    stamps = np.zeros((count, 2), np.int64)
    origin = gallery.origin
    if origin and origin.sources:
        rows = np.arange(count) if origin.rows is None else origin.rows
        known = rows >= 0
        paths[known] = origin.sources.manifest.paths_at(rows[known]).to_pylist()
        stamps[known] = origin.sources.stamps[rows[known]]
    names = np.array([str(name) for name in gallery.names], object)
    manifest = Manifest.from_rows(zip(names[gallery.source_labels], paths, strict=True), Path())
    if len(manifest.names) < len(names) or "" in manifest.names:
        raise UserError(
            "The gallery cannot be saved: an identity is empty, or two differ only in spaces or in how accents are "
            "encoded. Give each person one name."
        )
    return Sources(gallery.sources, manifest, stamps, gallery.model)


def _check_nothing_lost(gallery: Gallery, folder: Path, sources: Sources) -> None:
    meta = read_meta(folder)
    origin = gallery.origin
    if not meta or (origin and origin.revision == meta["revision"]):
        return
    if origin and origin.folder == folder.resolve():
        raise UserError(
            f"{folder} has changed since this gallery was loaded or saved, and saving would undo that. "
            f"Load it again and repeat your changes, or give {option('discard_changes', True)}."
        )
    replacing.check_nothing_undone(folder, sources.manifest, sources.features)


def save_gallery(gallery: Gallery, folder: Path, discard_changes: bool) -> Origin:
    sources = _sources(gallery)
    everything = np.arange(len(sources))
    labels = sources.manifest.labels
    was = np.empty(len(gallery.names), np.int64)  # a folder may order the names differently
    was[labels] = gallery.source_labels
    earlier = gallery.carried_over(everything, 0, was)
    integer_names = all(type(name) is int for name in gallery.names)
    outputs.recover(folder)
    with outputs.output_folder(folder, KIND) as stage:
        if not discard_changes:
            _check_nothing_lost(gallery, folder, sources)
        sources = write_sources(stage, [(sources, everything)], gallery.model)
        work = Resampling(sources.features, labels, gallery.sampling, gallery.scale, earlier)
        revision = write_gallery(stage, sources, work, gallery.edited, integer_names).revision
        if gallery.thresholds:
            write_thresholds(stage, revision, gallery.thresholds)
    return Origin(folder.resolve(), revision, sources)
