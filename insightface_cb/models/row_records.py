"""What `embed` notes about each row of an embeddings folder, as the vectors cannot tell it later.

Its path, to notice a sorted manifest, which would give the vectors wrong names; and if the model was trained on it.
"""

import hashlib
import zipfile
from pathlib import Path

import numpy as np

from insightface_cb.data.image_hashes import shared_images
from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError
from insightface_cb.training import history

ORDER = "order.npy"
_TRAINED = "trained_rows.npz"
_NO_RECORD = "the embeddings have no record of their model's training images"


def _path_hashes(manifest: Manifest) -> np.ndarray:
    hashes = (hashlib.blake2b(path.encode(), digest_size=8).digest() for path in manifest.iter_paths())
    return np.fromiter(hashes, "V8", len(manifest)).view("<u8")


def write_order(folder: Path, manifest: Manifest) -> None:
    np.save(folder / ORDER, _path_hashes(manifest))


def check_order(folder: Path, manifest: Manifest, written: np.ndarray) -> None:
    """Refuse a path that has moved to another row; one corrected in place is fine. `written` is from `order.npy`."""
    if written.shape != (len(manifest),):  # both files were rewritten, and by a program
        return
    hashes = _path_hashes(manifest)
    changed = np.flatnonzero(hashes != written)
    moved = changed[np.isin(hashes[changed], written[changed])]
    if len(moved):
        row = int(moved[0])
        raise UserError(
            f"{folder / 'manifest.csv'} was sorted or reordered: {manifest.paths[row]} now describes vector {row}, and "
            f"was written for vector {np.argmax(written == hashes[row])}. Row i must describe vector i. Restore the "
            f"order, or embed the images again. If you reordered features.npy in the same way, delete {ORDER}."
        )


def history_of(embedder: object) -> history.History:
    """Unknown for an embedder of the user's own, which has no `files`."""
    files = getattr(embedder, "files", None)
    return history.of_model(files) if files else history.UNKNOWN


def write_trained_rows(folder: Path, embedder: object, hashes: np.ndarray) -> None:
    """`hashes` are those of the rows' crops."""
    seen = history_of(embedder)
    if seen.is_known:
        np.savez_compressed(folder / _TRAINED, trained=shared_images(hashes, seen.hashes)[0], gap=seen.gap or "")


def read_trained_rows(folder: Path, count: int) -> tuple[np.ndarray | None, str | None]:
    """For each of its `count` rows whether it was trained on, or None; and why there may be more."""
    if not ((folder / _TRAINED).is_file() and (folder / ORDER).is_file()):  # without the order, rows may have moved
        return None, _NO_RECORD
    try:
        with np.load(folder / _TRAINED) as stored:
            trained, gap = stored["trained"], str(stored["gap"])
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        raise UserError(f"{folder / _TRAINED} is damaged. Restore it, or embed the images again.") from None
    return (trained, gap or None) if len(trained) == count else (None, _NO_RECORD)
