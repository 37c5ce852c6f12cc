"""Output folders and files that never replace what someone else wrote or changed.

Every folder that we write holds a marker file, which names the folder's kind and lists our files in it.
"""

import ctypes
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from insightface_cb.errors import UserError, some
from insightface_cb.system.files import MARKER, atomic_file, flush, inherit_access, locked, read_record, write_record

LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_BLOCK = 1 << 18
_EDITED_BY_HAND = ("crops", "embeddings", "results")  # kinds that are replaced only if stamps show them unchanged


def _listing(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        prefix = os.path.relpath(parent, folder)
        for name in names + links:
            if name not in LITTER and not name.endswith(MARKER) and not (name[0] == "." and name.endswith(".partial")):
                yield name if prefix == "." else f"{prefix}/{name}"


def _checksum(path: Path) -> int:
    """Of the whole file or, for a large array or pack, which nobody edits in one spot, of 64 blocks across it."""
    size = path.stat().st_size
    blocks = range(0, size, _BLOCK)
    if path.suffix in (".npy", ".rec"):
        blocks = blocks[:: len(blocks) // 64 + 1]
    checksum = 0
    with path.open("rb") as file:
        for start in blocks:
            file.seek(start)
            checksum = zlib.crc32(file.read(_BLOCK), checksum)
    return checksum


def _stamp(path: Path) -> str:
    """What tells whether a file is still as we wrote it. Its time does not: copying a folder changes that."""
    return f"{path.stat().st_size} {_checksum(path):x}"


@dataclass(frozen=True)
class _Marker:
    """Our files in a folder, and the stamps of those that we have finished writing."""

    folder: Path
    kind: str
    names: set[str]
    stamps: dict[str, str]
    predates_stamps: bool = field(default=False, compare=False)  # release 0.1.0 wrote it

    @classmethod
    def read(cls, folder: Path, kind: str) -> "_Marker":
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file, and a folder is needed. Choose another output path.")
        record = read_record(folder / MARKER, kind)
        return cls(folder, kind, set(record.get("files", [])), record.get("stamps", {}), "stamps" not in record)

    def write(self) -> None:
        write_record(self.folder / MARKER, self.kind, {"files": sorted(self.names), "stamps": self.stamps})

    def refuse_changed(self, names: Iterable[str]) -> None:
        present = sorted(name for name in names if (self.folder / name).is_file())
        if present and self.predates_stamps and self.kind in _EDITED_BY_HAND:
            raise UserError(
                f"{self.folder} is from release 0.1.0, which kept no record that shows whether you changed its files "
                f"({some(present)}). Move them away or delete them, or choose another output folder."
            )
        changed = [name for name in present if name in self.stamps and _stamp(self.folder / name) != self.stamps[name]]
        if changed:
            raise UserError(
                f"{self.folder} holds files that were changed after we wrote them ({some(changed)}), and the changes "
                "would be lost. Move them away, or choose another output folder."
            )


def _refuse(folder: Path, kind: str, foreign: list[str]) -> None:
    if foreign:
        raise UserError(
            f"{folder} holds files that are no part of any {kind} that we wrote there ({some(sorted(foreign))}). "
            "Move them away, or choose another output folder."
        )


def check_replaceable(folder: Path, kind: str, inputs: Iterable[Path] = ()) -> None:
    """Refuse a folder whose replacement would lose anything but an earlier, unchanged output of this kind."""
    marker = _Marker.read(folder, kind)
    _refuse(folder, kind, [name for name in _listing(folder) if name not in marker.names])
    for source in inputs:
        if source.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"The output {folder} would replace its own input, {source}. Choose another output folder.")
    if folder.resolve() == Path.cwd() or os.path.ismount(folder.resolve()):
        raise UserError(f"{folder} is the current folder or a mount point. Write to a folder inside it.")
    marker.refuse_changed(marker.names)


def check_claim(folder: Path, kind: str, names: Iterable[str], beside: Iterable[Path] = ()) -> None:
    """Refuse a folder in which to write `names` would lose anything.

    A folder that we have not written to must be empty, except for the paths in `beside`.
    """
    marker = _Marker.read(folder, kind)
    wanted = set(names)
    if marker.names:
        _refuse(folder, kind, [name for name in wanted - marker.names if os.path.lexists(folder / name)])
        marker.refuse_changed(wanted)
    elif folder.exists():
        allowed = [path.resolve() for path in beside]
        entries = [entry for entry in folder.iterdir() if entry.name not in LITTER and MARKER not in entry.name]
        foreign = [entry for entry in entries if not any(path.is_relative_to(entry.resolve()) for path in allowed)]
        _refuse(folder, kind, [entry.name for entry in foreign])


def claim(folder: Path, kind: str, names: Sequence[str], beside: Iterable[Path] = ()) -> set[str]:
    """Reserve `names` in a folder that is filled file by file, and return all our names there."""
    check_claim(folder, kind, names, beside)
    marker = _Marker.read(folder, kind)
    stamps = {name: stamp for name, stamp in marker.stamps.items() if name not in names}
    claimed = _Marker(folder, kind, marker.names.union(names), stamps)
    if claimed != marker:
        folder.mkdir(parents=True, exist_ok=True)
        claimed.write()
    return claimed.names


def seal(folder: Path, kind: str, names: Iterable[str]) -> None:
    """Note that the claimed `names` are written. If one is changed from now on, it cannot be claimed again."""
    marker = _Marker.read(folder, kind)
    marker.stamps.update({name: _stamp(folder / name) for name in names})
    marker.write()


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can (Linux, on most local file systems)."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    at_cwd, exchange = -100, 2
    return rename is not None and rename(at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), exchange) == 0


def _set_aside(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.replaced")


def recover(folder: Path) -> None:
    """Put back a folder whose writer died between the two renames that stand in for `_exchange` on NFS."""
    folder = folder.resolve()
    if not folder.exists() and _set_aside(folder).exists():
        with locked(folder), suppress(OSError):
            _set_aside(folder).rename(folder)


def _inherit_folder_access(folder: Path, stage: Path, names: list[str]) -> None:
    """Each file takes after the one that it replaces, and a new one after the marker or the folder."""
    subfolders = {str(parent) for name in names for parent in Path(name).parents}
    for name in [*names, MARKER, *sorted(subfolders | {"."}, reverse=True)]:
        model = folder / name
        if not model.exists():
            model = folder if (stage / name).is_dir() else folder / MARKER
        if model.exists():
            inherit_access(model, stage / name)


@contextmanager
def staged(folder: Path, kind: str, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield an empty folder that becomes `folder` when the block ends well. The caller holds the folder's lock.

    Nobody else can look into it until then.
    """
    check_replaceable(folder, kind, inputs)
    folder = folder.resolve()
    private = folder.with_name(f".{folder.name}.partial")
    stage = private / folder.name
    aside = _set_aside(folder)
    shutil.rmtree(private, ignore_errors=True)  # what a killed writer left
    private.mkdir(mode=0o700, parents=True)
    stage.mkdir()
    try:
        yield stage
        names = sorted(_listing(stage))
        _Marker(stage, kind, set(names), {name: _stamp(stage / name) for name in names}).write()
        if folder.exists():
            check_replaceable(folder, kind)  # the work may have taken hours
            for name in names:  # the new copy must be on disk before the old one goes
                if "/" not in name:
                    flush(stage / name)
            _inherit_folder_access(folder, stage, names)
        if not (folder.exists() and _exchange(stage, folder)):
            if folder.exists():
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)
            stage.rename(folder)
    finally:
        if aside.exists() and not folder.exists():
            aside.rename(folder)
        shutil.rmtree(private, ignore_errors=True)
        shutil.rmtree(aside, ignore_errors=True)


@contextmanager
def output_folder(folder: Path, kind: str, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """`staged`, under the folder's lock."""
    with locked(folder), staged(folder, kind, inputs) as stage:
        yield stage


def remove_ours(folder: Path, kind: str) -> None:
    """Remove our files in a flat folder, and the folder if nothing else is in it."""
    for name in [*_Marker.read(folder, kind).names, MARKER]:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _marker_of(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}{MARKER}")


def _is_as_written(path: Path) -> bool:
    return read_record(_marker_of(path), "file").get("stamp") == _stamp(path)


def check_output(path: Path, signature: bytes) -> None:
    """Refuse to replace a file, unless it is ours and unchanged. All such files hold `signature`."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    if not (path.is_file() and signature in path.read_bytes() and _is_as_written(path)):
        raise UserError(
            f"{path} exists, and this command did not write it, or it may have been changed since. "
            "Move it away, or choose another path."
        )


def write_output(path: Path, content: bytes, signature: bytes) -> None:
    """Write one file, with a hidden marker beside it."""
    if path.is_file() and path.read_bytes() == content:
        return
    with locked(path):
        check_output(path, signature)
        with atomic_file(path.resolve()) as file:
            file.write(content)
        write_record(_marker_of(path), "file", {"stamp": _stamp(path)})
