"""Vectors in a `.npy` file, which may be larger than the memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from insightface_cb.errors import UserError


def map_features(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is not a whole .npy file of numbers ({error}). Write it again.") from None


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    """It takes 128 bytes, whatever the shape."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})


def write_features(path: Path, width: int, blocks: Iterable[np.ndarray]) -> None:
    """The blocks one above the other. NumPy's own writer needs them all at once, and can miss a full disk."""
    rows = 0
    with path.open("wb") as file:
        _write_header(file, rows, width)
        for block in blocks:
            file.write(np.ascontiguousarray(block, "<f4").data)
            rows += len(block)
        _write_header(file, rows, width)
