"""Noticing that the manifest of one of our embeddings folders was sorted, which gives the vectors wrong names.

Names and paths may be corrected in place. What is refused is a path that has moved to another row.
"""

import hashlib
from pathlib import Path

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError

ORDER = "order.npy"


def _path_hashes(manifest: Manifest) -> np.ndarray:
    hashes = (hashlib.blake2b(path.encode(), digest_size=8).digest() for path in manifest.iter_paths())
    return np.fromiter(hashes, "V8", len(manifest)).view("<u8")


def write_order(folder: Path, manifest: Manifest) -> None:
    np.save(folder / ORDER, _path_hashes(manifest))


def check_order(folder: Path, manifest: Manifest, written: np.ndarray) -> None:
    """`written` is the content of the folder's `order.npy`."""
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
