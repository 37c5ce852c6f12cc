"""MXNet's RecordIO container, without MXNet, whose readers crash on damage or pass over it.

A file is a run of parts: magic, `flag << 29 | length`, data, padding to four bytes. A record that holds the magic at
an aligned offset is cut there into several parts. Its first 24 bytes are a header: label count, label, id, id2.
"""

import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from insightface_cb.errors import UserError

Payload = bytes | memoryview

MAGIC = b"\x0a\x23\xd7\xce"
MAX_RECORD = 64 << 20
MAX_LABEL = 1 << 24  # labels are float32, which is exact up to here
_PART = struct.Struct("<4sI")
_HEADER = struct.Struct("<IfQQ")
_START = struct.Struct("<4sIIfQQ")  # both
# The same for NumPy, with the first of the labels that may follow.
_STARTS = np.dtype(
    [("magic", "S4"), ("word", "<u4"), ("count", "<u4"), ("label", "<f4"), ("ids", "V16"), ("first_label", "<f4")]
)
_PADDING = (b"", bytes(3), bytes(2), bytes(1))
_LENGTH = (1 << 29) - 1
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)


def encode(key: int, label: float | Sequence[float], payload: bytes = b"") -> bytes:
    """A record: the header, then the payload."""
    if isinstance(label, Sequence):
        return _HEADER.pack(len(label), 0, key, 0) + struct.pack(f"<{len(label)}f", *label) + payload
    return _HEADER.pack(0, label, key, 0) + payload


def write_record(file: IO[bytes], record: bytes) -> int:
    """Append a record, and return the bytes written."""
    pieces, start, at = [], 0, record.find(MAGIC)
    while at >= 0:
        if at % 4 == 0:
            pieces.append(record[start:at])
            start = at + 4
        at = record.find(MAGIC, at + 1)
    if not pieces:
        return file.write(_PART.pack(MAGIC, len(record)) + record + bytes(-len(record) % 4))
    flags = [_FIRST, *[_MIDDLE] * (len(pieces) - 1), _LAST]
    return sum(
        file.write(_PART.pack(MAGIC, flag << 29 | len(piece)) + piece + bytes(-len(piece) % 4))
        for flag, piece in zip(flags, [*pieces, record[start:]], strict=True)
    )


def write_images(file: IO[bytes], first_key: int, labels: Sequence[int], images: Sequence[Payload]) -> list[int]:
    """Append a record for each image in one write, and return their sizes."""
    pieces: list[Payload] = []
    for key, (label, image) in enumerate(zip(labels, images, strict=True), first_key):
        pieces += _START.pack(MAGIC, _HEADER.size + len(image), 0, label, key, 0), image, _PADDING[len(image) % 4]
    joined = b"".join(pieces)
    if np.count_nonzero(np.frombuffer(joined, "<u4") == int.from_bytes(MAGIC, "little")) > len(images):
        records = (encode(first_key + at, label, bytes(images[at])) for at, label in enumerate(labels))
        return [write_record(file, record) for record in records]  # one of them has to be cut
    file.write(joined)
    return [_START.size + (len(image) + 3) // 4 * 4 for image in images]


class RecordFile:
    """Random access to a `.rec`, safe from several threads. `key` only names a record in error messages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def damaged(self, key: int, what: str) -> UserError:
        return UserError(f"{self.path}, key {key}: {what}.")

    def _part(self, start: bytes, offset: int, key: int) -> tuple[int, int]:
        cut = f"the file ends at byte {self.size:,}, before this record does. Copy it again, with its own .idx"
        if len(start) < _PART.size:
            raise self.damaged(key, cut)
        magic, word = _PART.unpack_from(start)
        if magic != MAGIC:
            raise self.damaged(
                key,
                f"no record starts at byte {offset:,}. The file is damaged, or its .idx belongs to another pack "
                "(remove the .idx to read the pack without it)",
            )
        length = word & _LENGTH
        if length > MAX_RECORD:
            raise self._too_large(key)
        if offset + _PART.size + length > self.size:
            raise self.damaged(key, cut)
        return word >> 29, length

    def _too_large(self, key: int) -> UserError:
        return self.damaged(key, f"the record is over the limit of {MAX_RECORD >> 20} MiB. Pack smaller images")

    def read(self, offset: int, key: int) -> tuple[bytes, int]:
        """The record at `offset`, and the offset of the next."""
        pieces: list[bytes] = []
        first = offset
        while True:
            flag, length = self._part(os.pread(self._descriptor, _PART.size, offset), offset, key)
            if flag not in ((_MIDDLE, _LAST) if pieces else (_WHOLE, _FIRST)):
                raise self.damaged(key, f"the part at byte {offset:,} is out of order. Copy the pack again")
            pieces.append(os.pread(self._descriptor, length, offset + _PART.size))
            offset += _PART.size + length + -length % 4
            if flag in (_WHOLE, _LAST):
                return MAGIC.join(pieces), offset
            if offset - first > MAX_RECORD:
                raise self._too_large(key)

    def _header(self, record: bytes, length: int, key: int) -> tuple[float, int, int]:
        """The first label, the id, and where the payload starts."""
        count, label, identifier, _ = _HEADER.unpack_from(record) if length >= _HEADER.size else (length, 0, 0, 0)
        start = _HEADER.size + 4 * count
        if start > length:
            raise self.damaged(key, "the record has no image header. This is not a pack of images")
        return struct.unpack_from("<f", record, _HEADER.size)[0] if count else label, identifier, start

    def payload(self, offset: int, key: int) -> bytes:
        record, _ = self.read(offset, key)
        return record[self._header(record, len(record), key)[2] :]

    def payloads(self, offsets: list[int], sizes: list[int], keys: list[int]) -> Iterator[Payload]:
        """`payload` for records of known size: one read and no copy, unless the record is unusual."""
        for offset, size, key in zip(offsets, sizes, keys, strict=True):
            data = os.pread(self._descriptor, size, offset) if _START.size <= size <= MAX_RECORD else b""
            magic, length, count = _START.unpack_from(data)[:3] if len(data) == size > 0 else (b"", 0, 0)
            start, end = _START.size + 4 * count, _PART.size + length
            yield memoryview(data)[start:end] if magic == MAGIC and start <= end <= size else self.payload(offset, key)

    def peek(self, offset: int, key: int) -> tuple[float, int, bool, int]:
        """A record's first label, its id, whether it has a payload, and the offset of the next record."""
        start = os.pread(self._descriptor, _PART.size + _HEADER.size + 4, offset)
        flag, length = self._part(start, offset, key)
        if flag == _WHOLE:
            record, end = start[_PART.size :], offset + _PART.size + length + -length % 4
        else:
            record, end = self.read(offset, key)
            length = len(record)
        label, identifier, payload = self._header(record, length, key)
        return label, identifier, payload < length, end

    def peek_many(self, offsets: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`peek` without the ids, as arrays. Only the records that are cut into parts, or damaged, go through it."""
        size = _STARTS.itemsize
        read = [os.pread(self._descriptor, size, offset).ljust(size, b"\0") for offset in offsets.tolist()]
        starts = np.frombuffer(b"".join(read), _STARTS)
        lengths = starts["word"].astype(np.int64)  # with any flag but "whole", it is over the limit
        counts = starts["count"].astype(np.int64)
        header_sizes = _HEADER.size + 4 * counts
        labels = np.where(counts > 0, starts["first_label"], starts["label"])
        has_payload = header_sizes < lengths
        ends = offsets + _PART.size + lengths + -lengths % 4
        is_plain = (starts["magic"] == MAGIC) & (header_sizes <= lengths) & (lengths <= MAX_RECORD)
        for at in np.flatnonzero(~is_plain | (ends > self.size)):
            labels[at], _, has_payload[at], ends[at] = self.peek(int(offsets[at]), int(keys[at]))
        return labels, has_payload, ends

    def walk(self) -> Iterator[tuple[int, int]]:
        """The id and offset of every record, for a pack without an index."""
        offset = count = 0
        while offset < self.size:
            _, identifier, _, end = self.peek(offset, count)
            yield identifier if identifier < 2**53 else count, offset
            offset, count = end, count + 1
