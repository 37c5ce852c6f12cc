"""Write a subset as a pack in InsightFace's layout, with the manifest of what was chosen."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.data.crops import Crop, Cropper, are_all_crops
from insightface_cb.data.diversity import Diverse
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader, ShardReader
from insightface_cb.data.sampling import Shortage, sample_rows
from insightface_cb.errors import UserError
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import images, recordio
from insightface_cb.formats.recordio import Payload
from insightface_cb.specs import CROP, Subset, key_of
from insightface_cb.system.buffers import Spool
from insightface_cb.system.files import write_record, write_text
from insightface_cb.system.progress import Progress

_CHUNK = 128  # images, which together fit the cache


def write_pack(folder: Path, manifest: Manifest, encoded: Iterable[Payload], details: dict[str, Any]) -> None:
    """Write `train.rec`, `train.idx`, `property` and `meta.json`. The manifest's rows are grouped by identity.

    Keys 1…N are the images, key 0 the header, and the keys from N + 1 each identity's range.
    """
    total, classes = len(manifest), len(manifest.names)
    if classes > recordio.MAX_LABEL:
        raise UserError(f"A pack's float32 labels cannot tell {classes:,} identities apart. Use a smaller breadth.")
    edges = (1 + np.concatenate([[0], np.cumsum(manifest.counts())])).tolist()

    progress = Progress("packing", total)
    stream = iter(encoded)
    offset = 0
    with (folder / "train.rec").open("wb") as file, (folder / "train.idx").open("w") as index:
        for start in range(0, total, _CHUNK):
            labels = manifest.labels[start : start + _CHUNK].tolist()
            sizes = recordio.write_images(file, start + 1, labels, list(islice(stream, len(labels))))
            *offsets, offset = accumulate(sizes, initial=offset)
            index.write("".join([f"{key}\t{at}\n" for key, at in enumerate(offsets, start + 1)]))
            progress.advance(len(labels))
        for key, span in [(0, (total + 1, total + 1 + classes)), *enumerate(pairwise(edges), total + 1)]:
            index.write(f"{key}\t{offset}\n")
            offset += recordio.write_record(file, recordio.encode(key, span))
    write_text(folder / "property", f"{classes},{CROP},{CROP}\n")
    write_record(folder / "meta.json", "pack", {"images": total, **details, "names": manifest.names})


def holds_crops(reader: ImageReader) -> bool:
    """Whether the source is a pack of aligned crops, judged by a sample; each is checked again as it is used."""
    rows = np.arange(0, len(reader.manifest), len(reader.manifest) // 16 + 1)
    if reader.manifest.landmarks is not None or not reader.in_pack(np.arange(len(reader.manifest))):
        return False
    try:
        return all(images.size_of(reader.read(row)) == (CROP, CROP) for row in rows.tolist()) and are_all_crops(reader)
    except images.BadImage:
        return False


def decode_crop(reader: ImageReader, row: int, data: bytes) -> np.ndarray:
    """The pixels of an image that must be an aligned crop."""
    try:
        pixels = images.decode(data)
    except images.BadImage as error:
        raise UserError(f"{reader.where(row)}: {error}. Copy the pack again, or make it again.") from None
    if pixels.shape[:2] != (CROP, CROP):
        raise UserError(
            f"{reader.where(row)}: the image is {pixels.shape[1]}×{pixels.shape[0]} among {CROP}×{CROP} crops. "
            "Run `insightface-cb align` on the pack first."
        )
    return pixels


def _copied(reader: ImageReader) -> Iterator[Payload]:
    """A pack's images. Decoding takes twenty times as long as copying, so only those that look odd are decoded."""
    header = b"none yet"
    for row, data in enumerate(reader.stream()):
        if bytes(data[: len(header)]) != header or data[-1] != 0xD9 or data[-2] != 0xFF:
            data = bytes(data)
            decode_crop(reader, row, data)
            frame = data.find(b"\xff\xc0\x00\x11\x08\x00\x70\x00\x70")  # a JPEG's "112×112, three channels"
            header = data[: frame + 9] if frame > 0 else header
        yield data


class _Prepared:
    """The crops of the rows that were tried. Those that are no file of their own wait on disk, in `spool`."""

    def __init__(self, cropper: Cropper, spool: Spool, folder: Path) -> None:
        self.cropper = cropper
        self.spool = spool
        self.folder = folder
        self.seen = np.zeros(len(cropper.manifest), bool)

    def _shard_batches(self, rows: np.ndarray) -> Iterator[list[Crop]]:
        part = self.cropper.manifest.take(rows)
        with Spool(self.folder, len(rows)) as fetched:
            cropper = Cropper(part, self.cropper.detector, ShardReader(part, fetched))
            for crops in cropper.batches(np.arange(len(rows))):
                yield [replace(crop, row=int(rows[crop.row])) for crop in crops]
        self.cropper.failed.update({int(rows[at]): why for at, why in cropper.failed.items()})

    def prepare(self, rows: np.ndarray) -> bool:
        """Check or align the rows that are new, and say whether all could be used."""
        rows = rows[~self.seen[rows]]
        self.seen[rows] = True
        failures = len(self.cropper.failed)
        in_shards = bool(self.cropper.reader.shards)
        progress = Progress("checking and aligning", len(rows))
        for crops in self._shard_batches(rows) if in_shards else self.cropper.batches(rows):
            for crop in crops:
                original = crop.original
                if not (original and original.startswith((images.JPEG, images.PNG)) and len(original) < 1 << 20):
                    self.spool.write(crop.row, images.encode(crop.pixels, ".png" if original else ".jpg"))
                elif in_shards:
                    self.spool.write(crop.row, original)
            progress.advance(len(crops))
        return len(self.cropper.failed) == failures

    def read(self, row: int) -> bytes:
        return self.spool.read(row) if row in self.spool else self.cropper.reader.read(row)


def pack_subset(
    manifest: Manifest,
    folder: Path,
    subset: Subset,
    seed: int,
    detector: Detector,
    *,
    exclude: Collection[str] = (),
    diverse: Diverse | None = None,
    final: Path | None = None,
    details: dict[str, Any] | None = None,
) -> Manifest:
    """Sample, align where needed and pack into the empty `folder`, which will be called `final`. Returns the choice.

    An image that cannot be used is replaced by the identity's next, and an identity that runs out by the next one.
    """
    rows = sample_rows(manifest, subset, seed, exclude, diverse=diverse)
    chosen = manifest.take(rows)
    how = {"root": str(manifest.root.resolve()), "subset": key_of(subset), "seed": seed, **(details or {})}
    if diverse:
        how["select"] = "diverse"
    reader = ImageReader(chosen)
    if holds_crops(reader):
        write_pack(folder, chosen, _copied(reader), how)
    else:
        cropper = Cropper(manifest, detector)
        with Spool(folder, len(manifest)) as spool:
            prepared = _Prepared(cropper, spool, folder)
            while not prepared.prepare(rows):
                try:
                    rows = sample_rows(manifest, subset, seed, exclude, cropper.failed, diverse)
                except Shortage as shortage:
                    raise cropper.error(f"{shortage} That is after {len(cropper.failed):,} images failed") from None
            chosen = manifest.take(rows)
            write_pack(folder, chosen, map(prepared.read, rows.tolist()), how)
        cropper.report(folder, final or folder)
    chosen.write(folder / "manifest.csv")
    return chosen
