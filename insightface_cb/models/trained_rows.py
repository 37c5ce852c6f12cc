"""Which rows of an embeddings folder their model was trained on. Vectors cannot tell later, so `embed` notes it."""

import zipfile
from pathlib import Path

import numpy as np

from insightface_cb.data.image_hashes import shared_images
from insightface_cb.errors import UserError
from insightface_cb.models.row_order import ORDER
from insightface_cb.training import history

FILE = "trained_rows.npz"
_NO_RECORD = "the embeddings have no record of their model's training images"


def history_of(embedder: object) -> history.History:
    """Unknown for an embedder of the user's own, which has no `files`."""
    files = getattr(embedder, "files", None)
    return history.of_model(files) if files else history.UNKNOWN


def write_trained_rows(folder: Path, embedder: object, hashes: np.ndarray) -> None:
    """`hashes` are those of the rows' crops."""
    seen = history_of(embedder)
    if seen.is_known:
        np.savez_compressed(folder / FILE, trained=shared_images(hashes, seen.hashes)[0], gap=seen.gap or "")


def read_trained_rows(folder: Path, count: int) -> tuple[np.ndarray | None, str | None]:
    """For each of its `count` rows whether it was trained on, or None; and why there may be more."""
    if not ((folder / FILE).is_file() and (folder / ORDER).is_file()):  # without the order, rows may have moved
        return None, _NO_RECORD
    try:
        with np.load(folder / FILE) as stored:
            trained, gap = stored["trained"], str(stored["gap"])
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        raise UserError(f"{folder / FILE} is damaged. Restore it, or embed the images again.") from None
    return (trained, gap or None) if len(trained) == count else (None, _NO_RECORD)
