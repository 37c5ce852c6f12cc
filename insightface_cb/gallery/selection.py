"""From an embeddings folder to the diverse choice of a corpus's images, without those that `audit` flags."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from insightface_cb.data.diversity import Diverse, matching_rows
from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.errors import UserError, some
from insightface_cb.gallery.methods.sampling import flagged
from insightface_cb.models.embeddings import read_embeddings


def diverse_selection(manifest: Manifest, folder: Path) -> Diverse:
    """The embeddings may hold more images than the manifest, and lack only those that gave no crop."""
    embeddings = read_embeddings(folder, labelled=False)
    rows = matching_rows(manifest, embeddings.manifest)
    embedded = rows >= 0
    missing = ~embedded
    if missing.any() and (folder / "failed.csv").is_file():
        failed = read_manifest(folder / "failed.csv", complete=False)
        missing &= matching_rows(manifest, replace(failed, root=embeddings.manifest.root)) < 0
    if missing.any():
        raise UserError(
            f"{folder} has no vector for {missing.sum():,} of the source's {len(manifest):,} images, such as "
            f"{some(manifest.paths_at(np.flatnonzero(missing)[:3]))}. Make it from this source with "
            "`insightface-cb embed`."
        )
    left_out = flagged(embeddings.features, _relabelled(embeddings.manifest, manifest, rows))
    return Diverse(embeddings.features, rows, embedded & ~left_out[rows])


def _relabelled(embedded: Manifest, manifest: Manifest, rows: np.ndarray) -> np.ndarray:
    """The vectors' labels, with the names that `manifest` gives them: it may have been corrected since."""
    label_of = {name: label for label, name in enumerate(embedded.names)}
    as_labels = np.array([label_of.setdefault(name, len(label_of)) for name in manifest.names], np.int32)
    labels = embedded.labels.copy()
    labels[rows[rows >= 0]] = as_labels[manifest.labels[rows >= 0]]
    return np.unique(labels, return_inverse=True)[1]
