"""Fill a new gallery folder."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from insightface_cb.data.contact_sheets import contact_sheet
from insightface_cb.data.manifest import Manifest
from insightface_cb.faces import detection
from insightface_cb.formats import text
from insightface_cb.gallery.methods.sampling import Sampled, why_dropped
from insightface_cb.gallery.resampling import Resampling
from insightface_cb.gallery.storage.folder import KIND, STATE, VERSION, Sources
from insightface_cb.metrics.vectors import unit
from insightface_cb.models import row_order
from insightface_cb.models.embeddings import FeatureWriter, map_features
from insightface_cb.system import files

_SHEET = 48


@dataclass(frozen=True)
class Written:
    revision: str
    identities: int
    vectors: int
    kept: np.ndarray  # for each source vector
    resampled: int  # identities


def write_sources(stage: Path, parts: Sequence[tuple[Sources, np.ndarray]], model: str | None) -> Sources:
    """Write the chosen rows of each part, which ascend, as the new gallery's `source/features.npy`."""
    path = stage / "source" / "features.npy"
    path.parent.mkdir()
    with FeatureWriter(path, parts[0][0].features.shape[1]) as writer:
        for sources, rows in parts:
            writer.copy(sources.features, rows)
    manifests = [part.manifest if len(rows) == len(part) else part.manifest.take(rows) for part, rows in parts]
    manifest = manifests[0]
    if len(parts) > 1:
        manifest = Manifest.from_rows(chain.from_iterable(part.rows() for part in manifests), Path())
    stamps = np.concatenate([sources.stamps[rows] for sources, rows in parts])
    return Sources(map_features(path), manifest, stamps, model)


class _Dropped:
    """The photos that the method left out, with their distances from the kept ones' mean."""

    def __init__(self, work: Resampling) -> None:
        self._work = work
        self._features = np.asarray(work.features)
        self._rows = [np.empty(0, np.int64)]
        self._distances = [np.empty(0, np.float32)]
        self._reasons: list[str] = []

    def note(self, one: Sampled) -> None:
        if one.kept.all():
            return
        vectors = unit(self._features[one.rows])
        self._rows.append(one.rows[~one.kept])
        self._distances.append(np.linalg.norm(vectors[~one.kept] - vectors[one.kept].mean(axis=0), axis=1))
        self._reasons += why_dropped(self._work.sampling, one)

    def write(self, stage: Path, manifest: Manifest) -> None:
        distances = np.concatenate(self._distances).astype(np.float64).round(4)
        rows = np.concatenate(self._rows)
        order = np.lexsort((manifest.labels[rows], -distances))
        dropped = manifest.take(rows[order])

        def lines() -> Iterator[tuple[str, str, float, str]]:
            for (identity, path), at in zip(dropped.rows(), order, strict=True):
                yield identity, path, float(distances[at]), self._reasons[at]

        text.write_csv(stage / "pruned.csv", ("identity", "path", "distance", "reason"), lines())
        sheet = contact_sheet(dropped.take(np.arange(min(len(dropped), _SHEET))), 8, detection.detect)
        if sheet:
            (stage / "pruned.png").write_bytes(sheet)


def _write_manifests(stage: Path, manifest: Manifest, kept: np.ndarray) -> None:
    manifest.write(stage / "source" / "manifest.csv")
    rows = (row for row, keep in zip(manifest.rows(), kept, strict=True) if keep)
    text.write_csv(stage / "kept.csv", ("identity", "path"), rows)


def write_gallery(stage: Path, sources: Sources, work: Resampling, edited: bool | None, integer_names: bool) -> Written:
    """Fill `stage`, whose `source/features.npy` holds the sources' vectors already."""
    manifest = sources.manifest
    clusters = np.zeros(len(manifest), np.int32)
    kept = np.zeros(len(manifest), bool)
    dropped = _Dropped(work)
    origins, counts = [], []
    with FeatureWriter(stage / "features.npy", sources.features.shape[1]) as writer:
        for one in work:
            writer.write(one.vectors)
            clusters[one.rows] = one.clusters
            kept[one.rows] = one.kept
            dropped.note(one)
            counts.append(len(one.vectors))
            if work.sampling.keeps_sources:
                origins.append(one.rows[one.kept])
    if work.sampling.keeps_sources:
        manifest.take(np.concatenate(origins)).write(stage / "manifest.csv")
    else:
        names = (name for name, count in zip(manifest.names, counts, strict=True) for _ in range(count))
        text.write_csv(stage / "manifest.csv", ("identity", "path"), ((name, "") for name in names))
    _write_manifests(stage, manifest, kept)
    dropped.write(stage, manifest)
    state = np.rec.fromarrays([manifest.labels, clusters, kept, *sources.stamps.T], dtype=STATE)
    np.save(stage / "source" / "state.npy", state.view(STATE, np.ndarray))
    row_order.write_order(stage / "source", manifest)
    files.write_record(stage / "source" / "meta.json", "embeddings", {"model": sources.model, "order": row_order.ORDER})
    revision = uuid.uuid4().hex
    meta = {
        "model": sources.model,
        "sampling": asdict(work.sampling),
        "scale": asdict(work.scale) if work.scale else None,
        "edited": edited,
        "integer_names": integer_names,
        "revision": revision,
    }
    files.write_record(stage / "meta.json", KIND, meta, version=VERSION)
    return Written(revision, len(counts), sum(counts), kept, int(work.stale.sum()))
