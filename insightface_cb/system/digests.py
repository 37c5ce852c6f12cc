"""Digests of large files' contents, remembered for as long as the files stay the same."""

import hashlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from insightface_cb.system.files import digest, locked, write_text
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import Progress
from insightface_cb.system.threads import in_threads

_BLOCK = 64 << 20  # bytes that one thread hashes; part of what a digest means
_CLOCK_TICK = 2 * 10**9  # nanoseconds, on the coarsest file systems
_remembered: dict[str, str] = {}


def stamp(path: Path | str) -> tuple[int, int, int, int]:
    """Size, time, inode and time of the last change; zeros if the file is missing.

    A replacement can keep the first two, as `tar x` and `cp -p` do, but not the last.
    """
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ino % 2**63, status.st_ctime_ns


def remembered(name: str, stamps: np.ndarray, compute: Callable[[], str], cache: Path | None) -> str:
    """`compute()`, or what it gave for the same `name` and the same files' `stamps`, in this process or in `cache`."""
    changed = int(stamps[..., 3].max(initial=0))
    if abs(time.time_ns() - changed) < _CLOCK_TICK:  # a second change within the tick would keep the stamps
        return compute()
    key = digest([name, hashlib.sha256(stamps.tobytes()).hexdigest()])
    if cache is None:
        if key not in _remembered:
            _remembered[key] = compute()
        return _remembered[key]
    file = cache / f"{key}.digest"
    with locked(file):
        if not file.exists():
            write_text(file, _remembered.get(key) or compute())
    _remembered[key] = file.read_text()
    return _remembered[key]


def digest_file(path: Path, cache: Path | None = None) -> str:
    """A name for a file's content, whatever its place and times. The file is hashed in blocks, on all cores."""

    def hash_block(start: int) -> bytes:
        state = hashlib.sha256()
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_BLOCK >> 20):
                state.update(file.read(1 << 20))
        return state.digest()

    def compute() -> str:
        starts = range(0, path.stat().st_size, _BLOCK)
        progress = Progress(f"hashing {path.name}", len(starts) * (_BLOCK >> 20), unit="MiB")
        state = hashlib.sha256()
        for block in in_threads(hash_block, starts, cores()):
            state.update(block)
            progress.advance(_BLOCK >> 20)
        return state.hexdigest()[:20]

    return remembered(str(path.resolve()), np.array(stamp(path), np.int64), compute, cache)


def same_model(first: str, second: str) -> bool:
    """Whether two fingerprints name one model. Those that release 0.1.0 stored say nothing of external weights."""
    without_weights = {re.sub(r"~[0-9a-f]+", "", fingerprint) for fingerprint in (first, second)}
    return first == second or (len(without_weights) == 1 and not ("~" in first and "~" in second))
