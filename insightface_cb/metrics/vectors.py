"""Small operations on sets of vectors."""

import numpy as np

from insightface_cb.errors import UserError

_BLOCK = 1 << 14


def check_features(features: np.ndarray, source: object) -> None:
    """Refuse anything but a matrix of finite vectors that have a length."""
    if features.ndim != 2 or features.dtype.kind not in "fiu" or 0 in features.shape:
        raise UserError(f"{source} holds {features.dtype} of shape {features.shape}. Give N × d numbers.")
    for start in range(0, len(features), _BLOCK):
        block = np.asarray(features[start : start + _BLOCK], np.float32)
        lengths = np.einsum("ij,ij->i", block, block)
        unusable = ~np.isfinite(lengths) | (lengths == 0)
        if unusable.any():
            row = int(unusable.argmax())
            what = "has length zero" if lengths[row] == 0 else "holds NaN or infinity"
            raise UserError(f"{source}, row {start + row} (counting from 0): the vector {what}. Remove or replace it.")


def unit(vectors: np.ndarray) -> np.ndarray:
    """Rows scaled to length 1, as float32. A row of zeros stays so."""
    vectors = np.ascontiguousarray(vectors, np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.where(lengths > 0, lengths, 1)[:, None]


def group_sums(
    features: np.ndarray, groups: np.ndarray, count: int, weights: np.ndarray | None = None, *, normalise: bool = False
) -> np.ndarray:
    """(count, d): each group's weighted sum of rows, of unit rows with `normalise`. It reads a block at a time."""
    from scipy import sparse

    sums = np.zeros((count, features.shape[1]), np.float32)
    for start in range(0, len(features), _BLOCK):
        span = slice(start, start + _BLOCK)
        block = unit(features[span]) if normalise else np.asarray(features[span], np.float32)
        present, rows = np.unique(groups[span], return_inverse=True)
        values = np.ones(len(block), np.float32) if weights is None else weights[span].astype(np.float32)
        sums[present] += sparse.csr_matrix((values, (rows, np.arange(len(block))))) @ block
    return sums
