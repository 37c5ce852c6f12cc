"""A manifest's images as bytes, from files, packs or shards, and a fingerprint of them."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError
from insightface_cb.formats import webdataset
from insightface_cb.formats.images import MAX_FILE, BadImage
from insightface_cb.formats.packs import Pack, open_pack
from insightface_cb.formats.recordio import MAX_RECORD, Payload
from insightface_cb.system.buffers import Spool
from insightface_cb.system.digests import digest_file, remembered, stamp
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import Progress
from insightface_cb.system.threads import in_threads

_IN_PACK = r"(?s)^(?P<file>.*\.(?i:rec))#(?P<key>\d{1,18})$"
_IN_SHARD = r"(?s)^(?P<file>.*?\.(?i:tar|tar\.gz|tgz))#"
_HASHED_TOGETHER = 256  # files; part of what a fingerprint means


def on_disk(root: Path, path: str) -> str:
    """A list made on macOS spells accents one way, and the disk may spell them the other."""
    listed = os.path.join(root, path)
    if path.isascii():
        return listed
    others = (os.path.join(root, unicodedata.normalize(form, path)) for form in ("NFC", "NFD"))
    return next(filter(os.path.exists, (listed, *others)), listed)


def _containers(manifest: Manifest, pattern: str, among: np.ndarray) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The files that hold the rows whose paths match, each row's index among them or -1, and its key there."""
    names: dict[str, int] = {}
    indices, keys = np.full(len(manifest), -1, np.int32), np.zeros(len(manifest), np.int64)
    for start in range(0, len(manifest), 1 << 20):
        rows = np.flatnonzero(among[start : start + (1 << 20)])
        parts = pc.extract_regex(manifest.paths.slice(start, 1 << 20).combine_chunks().take(rows), pattern)
        rows = start + rows[parts.is_valid().to_numpy(zero_copy_only=False)]
        parts = parts.drop_null()
        files = parts.field("file").dictionary_encode()
        numbers = [names.setdefault(name, len(names)) for name in files.dictionary.to_pylist()]
        indices[rows] = np.array(numbers, np.int32)[files.indices.to_numpy()]
        if parts.type.num_fields > 1:
            keys[rows] = parts.field("key").cast("int64").to_numpy()
    return list(names), indices, keys


def _in_shards(manifest: Manifest, among: np.ndarray) -> tuple[list[str], np.ndarray]:
    """`_containers` for shards. A folder or a photo may be called `a.tar#1` too."""
    shards, shard_of, _ = _containers(manifest, _IN_SHARD, among)
    absent = [index for index, shard in enumerate(shards) if not os.path.isfile(manifest.root / shard)]
    if absent:
        shards, shard_of, _ = _containers(manifest, _IN_SHARD, among & ~np.isin(shard_of, absent))
    return shards, shard_of


class ImageReader:
    """Reads row after row, in any order and from any thread."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        contained = pc.match_substring(manifest.paths, "#").to_numpy()
        pack_names, self._pack_of, self._keys = _containers(manifest, _IN_PACK, among=contained)
        self.packs = [open_pack(manifest.root / name) for name in pack_names]
        self._offsets = np.zeros(len(manifest), np.int64)
        for index, pack in enumerate(self.packs):
            mine = self._pack_of == index
            self._offsets[mine] = pack.offsets_of(self._keys[mine])
        self.shards, self.shard_of = _in_shards(manifest, among=contained & (self._pack_of < 0))
        self._loose = (self._pack_of < 0) & (self.shard_of < 0)

    def in_pack(self, rows: np.ndarray | int) -> bool:
        return bool(np.all(self._pack_of[rows] >= 0))

    def where(self, row: int) -> str:
        """The image's place, for a message."""
        if self.in_pack(row):
            return f"{self.packs[self._pack_of[row]].file.path}, key {self._keys[row]}"
        return str(self._file(row))

    def _file(self, row: int) -> Path:
        return Path(on_disk(self.manifest.root, self.manifest.paths[row].as_py()))

    def files(self) -> list[Path]:
        containers = [pack.file.path for pack in self.packs] + [self.manifest.root / name for name in self.shards]
        return containers + [self._file(row) for row in np.flatnonzero(self._loose)]

    @cached_property
    def _sizes(self) -> np.ndarray | None:
        """The bytes from each row's record to the next, where all rows are in one pack."""
        if len(self.packs) != 1 or self._pack_of.min() < 0:
            return None
        starts = np.append(np.sort(self.packs[0].offsets), self.packs[0].file.size)
        sizes = starts[np.searchsorted(starts[:-1], self._offsets, side="right")] - self._offsets
        return sizes.clip(0, MAX_RECORD + 1).astype(np.int32)

    def read_many(self, rows: np.ndarray) -> Iterator[Payload]:
        """Faster than `read` where all rows are in one pack."""
        if self._sizes is None:
            return map(self.read, rows.tolist())
        offsets, sizes, keys = (column[rows].tolist() for column in (self._offsets, self._sizes, self._keys))
        return self.packs[0].file.payloads(offsets, sizes, keys)

    def stream(self) -> Iterator[Payload]:
        """Every row in turn."""
        for start in range(0, len(self.manifest), 1 << 16):
            yield from self.read_many(np.arange(start, min(start + (1 << 16), len(self.manifest))))

    def read(self, row: int) -> bytes:
        pack = self._pack_of.item(row)
        if pack >= 0:
            return self.packs[pack].file.payload(self._offsets.item(row), self._keys.item(row))
        if self.shards and self.shard_of[row] >= 0:
            raise UserError(
                f"{self.manifest.root / self.shards[self.shard_of[row]]} is a WebDataset shard, which can only be "
                "packed. Run `insightface-cb pack` on the shards first, and give the pack."
            )
        return _read_file(self._file(row))

    def stamps(self) -> np.ndarray:
        """For each row, the size and the time of the file that holds it; zeros if that is missing."""
        of_packs = [stamp(pack.file.path)[:2] for pack in self.packs]
        stamps = np.array([*of_packs, (0, 0)], np.int64)[self._pack_of]
        stamps[self._loose] = self._loose_stamps()[:, :2]
        return stamps

    def _loose_files(self) -> Iterator[str]:
        """The files of the rows that are in no pack or shard."""
        rows = np.flatnonzero(self._loose)
        for start in range(0, len(rows), 1 << 16):
            for path in self.manifest.paths_at(rows[start : start + (1 << 16)]).to_pylist():
                yield on_disk(self.manifest.root, path)

    def _loose_stamps(self) -> np.ndarray:
        return np.fromiter(map(stamp, self._loose_files()), np.dtype((np.int64, 4)))

    def digests(self, cache: Path | None) -> Iterator[str]:
        """Digests that together cover every row's bytes."""
        for index, pack in enumerate(self.packs):
            yield _digest_records(pack, self._keys[self._pack_of == index], cache)
        for name in self.shards:
            yield digest_file(self.manifest.root / name, cache)
        stamps = self._loose_stamps()
        root = str(self.manifest.root.resolve())
        if len(stamps):
            yield remembered(root, stamps, lambda: _digest_files(self._loose_files(), len(stamps)), cache)


def _file_bytes(path: str) -> bytes:
    """Nothing for a file that cannot be read: it gives no crop, whatever it holds."""
    try:
        return _read_file(path)
    except BadImage:
        return b""


def _read_file(path: Path | str) -> bytes:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE:
                raise BadImage(f"the file is over the limit of {MAX_FILE >> 20} MiB")
            return file.read()
    except OSError as error:
        raise BadImage(f"it cannot be opened ({error.strerror})") from None


def _digest_images(images: Iterable[bytes]) -> str:
    state = hashlib.sha256()
    for data in images:
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()


def _digest_files(files: Iterator[str], count: int) -> str:
    state = hashlib.sha256()
    progress = Progress("hashing images", count)
    chunks = iter(lambda: list(islice(files, _HASHED_TOGETHER)), [])
    for part in in_threads(lambda chunk: _digest_images(map(_file_bytes, chunk)), chunks, cores()):
        state.update(part.encode())
        progress.advance(_HASHED_TOGETHER)
    return state.hexdigest()


def _digest_records(pack: Pack, keys: np.ndarray, cache: Path | None) -> str:
    """A few records are hashed one by one, and for more it is quicker to hash the whole file."""
    offsets = pack.offsets_of(keys)
    places = hashlib.sha256(offsets.tobytes()).hexdigest()
    if len(keys) > len(pack.keys) // 20:
        return digest_file(pack.file.path, cache) + places
    images = map(pack.file.payload, offsets.tolist(), keys.tolist())
    stamps = np.array(stamp(pack.file.path), np.int64)
    return remembered(f"{pack.file.path} {places}", stamps, lambda: _digest_images(images), cache)


def sampled_files(manifest: Manifest) -> list[Path]:
    """The files behind a thousand of its rows: no output may replace them."""
    return ImageReader(manifest.take(np.arange(0, len(manifest), len(manifest) // 1000 + 1))).files()


def _hash_listing(manifest: Manifest) -> "hashlib._Hash":
    state = hashlib.sha256()
    state.update("\0".join(manifest.names).encode())
    state.update(manifest.labels.tobytes())
    for start in range(0, len(manifest), 1 << 16):
        state.update("\0".join(manifest.paths.slice(start, 1 << 16).to_pylist()).encode())
    if manifest.landmarks is not None:
        state.update(manifest.landmarks.tobytes())
    return state


def fingerprint(manifest: Manifest, cache: Path | None = None) -> str:
    """A name for a data set: its listing, its landmarks and every byte of its images, but not its place or its times.

    The images are read once in a process, or once for all with a `cache` folder, and again when a file changes.
    """
    state = _hash_listing(manifest)
    if manifest.landmark_file:  # then an image without landmarks fails, and is not given to the detector
        state.update(b"landmarks only")
    for part in ImageReader(manifest).digests(cache):
        state.update(part.encode())
    return state.hexdigest()[:20]


def version_1_fingerprint(manifest: Manifest) -> str:
    """What training folders of format version 1 store: the listing, the files' sizes, and 64 of the images."""
    reader = ImageReader(manifest)
    state = _hash_listing(manifest)
    state.update(reader.stamps()[:, :1].tobytes())
    for row in range(0, len(manifest), len(manifest) // 64 + 1):
        with suppress(BadImage):
            state.update(reader.read(row))
    return state.hexdigest()[:20]


class ShardReader(ImageReader):
    """A compressed shard can be read only from its start, so this copies all images to `spool` in one pass."""

    def __init__(self, manifest: Manifest, spool: Spool) -> None:
        super().__init__(manifest)
        if (self.shard_of < 0).any():
            raise UserError("The manifest lists images in shards beside others. List only one kind.")
        self._spool = spool
        progress = Progress("reading shards", len(manifest))
        for index, shard in enumerate(self.shards):
            rows = np.flatnonzero(self.shard_of == index)
            names = (path.removeprefix(f"{shard}#") for path in manifest.paths_at(rows).to_pylist())
            row_of = dict(zip(names, rows.tolist(), strict=True))
            for name, content in webdataset.members(manifest.root / shard, row_of.__contains__):
                if content is not None:
                    self._spool.write(row_of.pop(name), content)
                    progress.advance(1)
            if row_of:
                raise UserError(
                    f"{manifest.root / shard} does not hold {min(row_of)}. The manifest belongs to other shards."
                )

    def read(self, row: int) -> bytes:
        return self._spool.read(row)
