"""The index and the labels of a RecordIO pack, with or without InsightFace's header, checked against each other."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.formats.recordio import MAX_LABEL, RecordFile
from insightface_cb.formats.text import exactly, integer, read_integers, read_rows
from insightface_cb.system.digests import stamp
from insightface_cb.system.files import atomic_file, digest, locked
from insightface_cb.system.progress import Progress

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Pack:
    file: RecordFile
    keys: np.ndarray  # ascending
    offsets: np.ndarray

    def offsets_of(self, keys: np.ndarray) -> np.ndarray:
        at = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        absent = keys[self.keys[at] != keys]
        if len(absent):
            raise self.file.damaged(absent[0], "the pack has no such record. The manifest belongs to another pack")
        return self.offsets[at]


def _stamps(path: Path) -> tuple[tuple[int, ...], ...]:
    return tuple(map(stamp, (path, path.with_suffix(".idx"), path.with_name("property"))))


def open_pack(path: Path) -> Pack:
    return _open_pack(path.absolute(), _stamps(path))


@lru_cache(maxsize=4)
def _open_pack(path: Path, _stamps: object) -> Pack:
    file, index = RecordFile(path), path.with_suffix(".idx")
    if not file.size:
        raise UserError(f"{path} is empty. Copy it again.")
    if index.exists():
        table = read_integers(index, "a key and a byte offset", 2)
        if not len(table):
            raise UserError(f"{index} is empty. Remove it to read the pack without an index.")
    else:
        table = np.fromiter(file.walk(), np.dtype((np.int64, 2)))
        if len(np.unique(table[:, 0])) < len(table):  # its writer did not number the records
            table[:, 0] = np.arange(len(table))
    table = table[np.argsort(table[:, 0], kind="stable")]
    twice = np.flatnonzero(np.diff(table[:, 0]) == 0)
    if len(twice):
        raise UserError(f"{index} lists key {table[twice[0], 0]} twice. Remove it to read the pack without an index.")
    return Pack(file, table[:, 0].copy(), table[:, 1].copy())


def _declared_classes(path: Path) -> int | None:
    def parse(fields: list[str]) -> int | None:
        return integer(exactly(fields, 3)[0])

    return next(read_rows(path, "classes,height,width", parse), None) if path.is_file() else None


def read_labels(path: Path, cache: Path | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The key and the class of every image. They take a visit to every record, so a `cache` folder can keep them."""
    if cache is None:
        return _scan(open_pack(path))
    file = cache / f"{digest([str(path.resolve()), _stamps(path)])}.npy"
    with locked(file):
        if not file.exists():
            table = np.stack(_scan(open_pack(path)))
            with atomic_file(file) as handle:
                np.save(handle, table)
    keys, labels = np.load(file)
    return keys, labels


def _scan(pack: Pack) -> tuple[np.ndarray, np.ndarray]:
    """Identity ranges are ignored: float32 rounds them above 2^24, as in Glint360K. Each image's own label is exact."""
    file, count = pack.file, len(pack.keys)
    labels, has_image = np.empty(count, np.float32), np.empty(count, bool)
    in_file_order = np.argsort(pack.offsets, kind="stable")
    progress = Progress(f"reading {file.path}", count, unit="records")
    expected = 0  # the offset at which the next record should start
    skipped = None  # the key of the first that does not
    for start in range(0, count, _CHUNK):
        rows = in_file_order[start : start + _CHUNK]
        offsets, keys = pack.offsets[rows], pack.keys[rows]
        labels[rows], has_image[rows], ends = file.peek_many(offsets, keys)
        after_a_gap = keys[offsets != np.append(expected, ends[:-1])]
        if skipped is None and len(after_a_gap):
            skipped = after_a_gap[0]
        expected = ends[-1]
        progress.advance(len(rows))
    if skipped is not None or expected < file.size:
        raise file.damaged(
            pack.keys[in_file_order[-1]] if skipped is None else skipped,
            "the .idx leaves out records next to this one, so it is cut or belongs to another pack. "
            "Remove it to read the pack without an index",
        )
    keys = pack.keys[has_image]
    if not len(keys):
        raise UserError(f"{file.path} holds no images. Give a pack of face images.")
    _check_complete(pack, labels, has_image)
    return keys, _classes(pack, keys, labels[has_image])


def _check_complete(pack: Pack, labels: np.ndarray, has_image: np.ndarray) -> None:
    last = pack.keys[has_image][-1]
    hollow = pack.keys[~has_image & (pack.keys > 0) & (pack.keys < last)]
    if len(hollow):
        raise pack.file.damaged(hollow[0], "the record lies among the images and holds none. Make the pack again")
    has_header = pack.keys[0] == 0 and not has_image[0]
    # The header gives the last image's key + 1, in float32.
    if has_header and np.float32(last + 1) < labels[0] and not (pack.keys > last).any():
        raise pack.file.damaged(
            last, f"the pack ends here, but its header lists {labels[0] - 1:,.0f} images. Copy it again"
        )


def _classes(pack: Pack, keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    def refuse(wrong: np.ndarray, why: str) -> None:
        if wrong.any():
            raise pack.file.damaged(keys[wrong][0], f"its label {labels[wrong][0]:.10g} {why}")

    refuse(~(labels >= 0) | (labels != np.floor(labels)), "is no class number. Number the classes from 0")
    refuse(
        labels >= MAX_LABEL,
        f"is too large for float32 to tell from its neighbours. Number the classes from 0 to {MAX_LABEL - 1:,}",
    )
    properties = pack.file.path.with_name("property")
    # Beside several packs, the file describes train.rec.
    described = pack.file.path.name == "train.rec" or not pack.file.path.with_name("train.rec").exists()
    classes = _declared_classes(properties) if described else None
    if classes is not None:
        refuse(
            labels >= classes,
            f"is not below the {classes:,} classes that {properties} declares. Fix or remove that file",
        )
        if labels.max() + 1 < classes and not pack.file.path.with_suffix(".idx").exists():
            raise pack.file.damaged(
                keys[-1],
                f"the pack ends after class {labels.max():.0f}, but {properties} declares {classes:,}. "
                "Copy the pack again or, if it is whole, remove that file",
            )
    return labels.astype(np.int64)
