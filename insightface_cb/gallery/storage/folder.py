"""A gallery on disk: an embeddings folder of the sampled vectors, with its sources beside it in `source/`.

Every change writes a whole new folder and swaps it in, so an interrupted one leaves the old gallery as it was.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.errors import UserError
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.scale import Scale
from insightface_cb.models.embeddings import map_features
from insightface_cb.system import files, outputs

KIND, VERSION = "gallery", 2
CALIBRATION = "calibration.json"
_RULE = 2  # of calibration; the thresholds of an earlier one are found again
# For each source vector: its identity, what the method made of it, and its photo's size and time when it was embedded.
STATE = np.dtype([("label", "<i4"), ("cluster", "<i4"), ("kept", "?"), ("size", "<i8"), ("time", "<i8")])


@dataclass(frozen=True)
class Sources:
    """Labelled vectors to build a gallery from. A photo that can be found has an absolute path."""

    features: np.ndarray
    manifest: Manifest
    stamps: np.ndarray  # (N, 2): each photo's size and time, or zeros
    model: str | None

    def __len__(self) -> int:
        return len(self.manifest)


@dataclass(frozen=True)
class Origin:
    """The folder that a gallery was read from or written to, and that revision's photos if they were asked for."""

    folder: Path
    revision: str
    sources: Sources | None = None
    rows: np.ndarray | None = None  # after changes in memory: each source's row in `sources`, or -1

    def changed(self, rows: np.ndarray, added: int) -> "Origin":
        staying = rows if self.rows is None else self.rows[rows]
        return replace(self, rows=np.concatenate([staying, np.full(added, -1)]))


def read_meta(folder: Path) -> dict[str, Any]:
    """Empty if the folder is no gallery."""
    outputs.recover(folder)
    return files.read_record(folder / "meta.json", KIND, newest=VERSION)


def _mismatch(folder: Path) -> UserError:
    return UserError(
        f"The manifests in {folder} do not match its vectors. Restore them, or build it again in a new folder. "
        "Change a gallery only by add and remove."
    )


def _thresholds(folder: Path, revision: str) -> dict[float, float]:
    record = files.read_record(folder / CALIBRATION, "calibration")
    if (record.get("revision"), record.get("rule")) != (revision, _RULE):
        return {}
    return {float(fpir): threshold for fpir, threshold in record["thresholds"].items()}


def write_thresholds(folder: Path, revision: str, thresholds: dict[float, float]) -> None:
    fields = {"revision": revision, "rule": _RULE, "thresholds": thresholds}
    files.write_record(folder / CALIBRATION, "calibration", fields)


def _read(folder: Path, meta: dict[str, Any], photos: bool) -> Gallery:
    vectors = map_features(folder / "features.npy")
    listed = read_manifest(folder / "manifest.csv", complete=False)
    features = map_features(folder / "source" / "features.npy")
    state = map_features(folder / "source" / "state.npy")
    if len(listed) != len(vectors) or len(features) != len(state) or (np.diff(listed.labels) < 0).any():
        raise _mismatch(folder)
    sources = None
    if photos:
        manifest = read_manifest(folder / "source" / "manifest.csv", complete=False)
        if manifest.names != listed.names or not np.array_equal(manifest.labels, state["label"]):
            raise _mismatch(folder)
        sources = Sources(features, manifest, np.column_stack([state["size"], state["time"]]), meta["model"])
    return Gallery(
        names=list(map(int, listed.names)) if meta.get("integer_names") else listed.names,
        labels=listed.labels,
        vectors=np.asarray(vectors),
        sampling=Sampling(**meta["sampling"]),
        sources=features,
        source_labels=np.array(state["label"]),
        kept=np.array(state["kept"]),
        clusters=np.array(state["cluster"]),
        scale=Scale(**meta["scale"]) if meta.get("scale") else None,
        thresholds=_thresholds(folder, meta["revision"]),
        model=meta["model"],
        edited=meta.get("edited"),
        origin=Origin(folder.resolve(), meta["revision"], sources),
    )


def open_gallery(folder: Path, *, photos: bool = False) -> Gallery:
    """One whole revision, without a lock. The list of `photos` may have millions of rows, and only a change needs it.

    No revision ever comes back. So if the same one is there before and after, every file that was read belongs to it.
    """
    while True:
        meta = read_meta(folder) or read_meta(folder)  # on NFS, the folder is away for a moment during a swap
        if not meta:
            raise UserError(f"{folder} is not a gallery. Make one with `insightface-cb gallery build`.")
        try:
            gallery = _read(folder, meta, photos)
        except (UserError, OSError):
            if read_meta(folder) == meta:
                raise
        else:
            if read_meta(folder) == meta:
                return gallery


def save_thresholds(gallery: Gallery, origin: Origin) -> None:
    """Keep the thresholds found so far, unless the folder has moved on. It never waits for a change in progress."""
    folder = origin.folder
    with files.locked(folder, wait=False):
        if read_meta(folder).get("revision") != origin.revision:
            return
        outputs.claim(folder, KIND, [CALIBRATION])
        write_thresholds(folder, origin.revision, {**_thresholds(folder, origin.revision), **gallery.thresholds})
