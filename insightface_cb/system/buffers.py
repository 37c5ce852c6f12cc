"""Places for data on its way: large arrays whose memory is used again, and a temporary file."""

import math
import tempfile
import threading
import weakref
from collections import defaultdict
from pathlib import Path

import numpy as np


class Buffers:
    """The system clears fresh memory page by page, which would take a fifth of the time of reading a batch."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)

    def empty(self, *shape: int) -> np.ndarray:
        """Like `np.empty` of uint8, from any thread. Its memory comes back once no view of it is left."""
        size = math.prod(shape)
        try:
            memory = self._free[size].pop()
        except IndexError:
            memory = np.empty(size, np.uint8).data
        flat = np.frombuffer(memory, np.uint8)  # every view keeps this one alive, as its own base is no array
        weakref.finalize(flat, self._free[size].append, memory)
        return flat.reshape(shape)


class Spool:
    """Holds up to `count` of them, on the disk of `folder`. Any thread may read."""

    def __init__(self, folder: Path, count: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._places = np.zeros((count, 2), np.int64)  # offset and length; pages that stay zero take no memory
        self._lock = threading.Lock()

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __contains__(self, number: int) -> bool:
        return bool(self._places[number, 1])

    def write(self, number: int, data: bytes) -> None:
        with self._lock:
            self._places[number] = self._file.seek(0, 2), self._file.write(data)

    def read(self, number: int) -> bytes:
        offset, length = self._places[number].tolist()
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)
