"""Paths, digests, locks, atomic writes, and our JSON records."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from insightface_cb.errors import UserError
from insightface_cb.system.progress import note

AnyPath = str | os.PathLike[str]  # what the library takes wherever it takes a path

MARKER = ".insightface_cb.json"  # in every folder that we write: see `outputs`


def as_path(path: AnyPath) -> Path:
    """A path as a user gave it."""
    expanded = Path(os.path.expanduser(path))
    try:
        expanded.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:  # `exists` would call it free, and `resolve` would fail
            raise UserError(
                f"{path} leads into a loop of symbolic links. Remove the link, or give another path."
            ) from None
    return expanded


def shipped(name: str) -> Path:
    """A folder that lies inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def digest(value: object) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def digest_files(paths: Iterable[Path]) -> str:
    state = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                state.update(block)
    return state.hexdigest()[:20]


def flush(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def inherit_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, permissions and access lists of the `old` one that it replaces."""
    was = old.stat()
    written = new.stat()
    with suppress(PermissionError):
        os.chown(new, -1, was.st_gid)
        os.chown(new, was.st_uid, -1)
    shutil.copystat(old, new)
    os.utime(new, ns=(written.st_atime_ns, written.st_mtime_ns))
    if new.stat().st_gid != was.st_gid:  # the rights of that group must not go to another
        new.chmod(stat.S_IMODE(was.st_mode) & ~stat.S_IRWXG)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. The caller holds a lock on it or on its folder."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        flush(partial)
        for model in (path, path.with_name(MARKER)):  # a new file in one of our folders takes after the others
            if model.exists():
                inherit_access(model, partial)
                break
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Restore it, or make it again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore it, or make it again.")
    return value


def write_record(path: Path, kind: str, fields: dict[str, Any], *, version: int = 1) -> None:
    """Write one of our JSON files, with its format and version."""
    record = {"format": f"insightface_cb/{kind}", "version": version, **fields}
    write_text(path, json.dumps(record, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_record(path: Path, kind: str | None = None, *, newest: int = 1) -> dict[str, Any]:
    """Read one of our JSON files. Empty if there is none, or if it is someone else's or of another kind.

    `newest` is the highest format version that the caller understands.
    """
    record = read_json(path) if path.is_file() else {}
    owner, _, found = str(record.get("format", "")).partition("/")
    if owner != "insightface_cb" or kind not in (None, found):
        return {}
    if record.get("version") not in range(1, newest + 1):
        raise UserError(f"{path} has format version {record.get('version')}, which this release cannot read. Upgrade.")
    return record


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold the lock of `path`. It ends with the process, however that ends, and leaves no file behind."""
    path = path.resolve()
    lock = path.with_name(f".{path.name}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise UserError(f"Another process is writing {path}. Wait for it, or use another folder.") from None
                note(f"waiting for another process that is writing {path}")
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                current = os.path.samestat(lock.stat(), os.fstat(file.fileno()))
            except FileNotFoundError:
                current = False
            if not current:  # the last holder removed the file while we waited on it
                continue
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
            return
