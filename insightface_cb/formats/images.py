"""Encoded bytes <-> RGB pixels. Every image passes through here, so colour order is settled exactly once.

OpenCV and Pillow are imported where they are used, so that commands that read no image start sooner.
"""

import io
import re
import threading
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from insightface_cb.errors import UserError, is_out_of_memory

MAX_PIXELS = 150_000_000
MAX_FILE = 512 << 20
JPEG, PNG = b"\xff\xd8", b"\x89PNG"
_START_OF_SCAN = b"\xff\xda"
_EMPTY_SCAN = _START_OF_SCAN + b"\x00\x02"
_RESTARTS = b"\xff\xdd\x00\x04"
_END = b"\xff\xd9"
_SHORT_HEADER = 1024  # bytes; a crop's has about 620
# A scan's header, for 1 to 4 components. It ends with its first and last coefficient, and the bits that it gives.
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01.{5}|\x0a\x02.{7}|\x0c\x03.{9}|\x0e\x04.{11})", re.DOTALL)
_DAMAGE = (OSError, ValueError, EOFError, SyntaxError, RuntimeError)  # what Pillow and libheif raise
_silencing = threading.Lock()  # `catch_warnings` changes the whole process


class BadImage(UserError):
    """One image cannot be used. The message says why, and the caller says which."""


def _too_large() -> BadImage:
    return BadImage(f"it has more than the limit of {MAX_PIXELS:,} pixels")


def _header(data: bytes) -> Any:
    """The image as Pillow or libheif has opened it, with no pixel decoded yet."""
    from PIL import Image

    try:
        if _is_heif(data):
            return _open_heif(data)
        with _silencing, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM"))
    except Image.DecompressionBombError:
        raise _too_large() from None
    except BadImage:
        raise
    except _DAMAGE:
        raise BadImage("it is damaged, or not a JPEG, PNG, HEIC, BMP, WebP, TIFF or PNM image") from None


@lru_cache(256)
def _remembered_size(header: bytes) -> tuple[int, int]:
    return _header(header).size[::-1]


def size_of(data: bytes) -> tuple[int, int]:
    """Height and width from the header alone.

    Pillow takes a third as long for that as OpenCV for a whole crop. A pack's JPEGs share their header, so it is
    read once.
    """
    scan = data.find(_START_OF_SCAN, 0, _SHORT_HEADER)
    if data.startswith(JPEG) and scan > 0:
        with suppress(BadImage):  # those bytes may be a thumbnail's
            return _remembered_size(data[:scan] + _EMPTY_SCAN)
    return _header(data).size[::-1]


def _is_heif(data: bytes) -> bool:
    return data[4:8] == b"ftyp"


def _open_heif(data: bytes) -> Any:
    try:
        import pillow_heif
    except ImportError:  # some remove it, for its licence
        raise BadImage("reading HEIC needs `pip install pillow-heif`") from None
    return pillow_heif.open_heif(io.BytesIO(data))


def _decode_heif(data: bytes) -> np.ndarray | None:
    try:
        return np.array(_open_heif(data).to_pillow().convert("RGB"))
    except _DAMAGE:
        return None


def _decode_with_opencv(data: bytes) -> np.ndarray | None:
    import cv2

    try:
        return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
    except cv2.error as error:
        if is_out_of_memory(error):
            raise MemoryError from None
        return None


def _has_last_scans(data: bytes, header: Any) -> bool:
    """Whether a progressive JPEG has begun the scans that give the last bit of each of its coefficients."""
    metadata = sum(len(segment) for _name, segment in header.applist)  # a thumbnail in it has scans too
    finished = 0
    for scan in _SCAN.finditer(data, metadata):
        first, last, bits = scan[0][-3:]
        if bits & 0x0F == 0:
            finished += scan[0][4] * (last - first + 1)
    return finished == 64 * len(header.getbands())


def _decode_unfinished_jpeg(data: bytes) -> np.ndarray | None:
    """A JPEG without its end marker. It is whole if what follows it has no say in its pixels."""
    header = _header(data)
    data = data.removesuffix(b"\xff")
    if "progressive" not in header.info:
        # The decoder reads ahead. Given the marker, it would paint the rest grey.
        endings = [b"\x00" * 16, b"\xaa" * 16]
    elif _has_last_scans(data, header) and _RESTARTS not in data:  # a cut at a restart marker would not show
        endings = [_END, b"\xaa\xaa" + _END]
    else:
        return None
    first, second = (_decode_with_opencv(data + ending) for ending in endings)
    return first if first is not None and second is not None and np.array_equal(first, second) else None


def decode(data: bytes) -> np.ndarray:
    """(H, W, 3) uint8 RGB, turned upright by its EXIF tag. OpenCV refuses half a JPEG, which MXNet would accept."""
    height, width = size_of(data)
    if height * width > MAX_PIXELS:
        raise _too_large()
    try:
        pixels = _decode_heif(data) if _is_heif(data) else _decode_with_opencv(data)
        if pixels is None and data.startswith(JPEG):
            pixels = _decode_unfinished_jpeg(data)
    except MemoryError:
        raise BadImage(f"there is not enough memory for its {width:,}×{height:,} pixels") from None
    if pixels is None:
        raise BadImage("the image is cut off or damaged")
    return pixels


def encode(pixels: np.ndarray, suffix: str = ".jpg", quality: int = 95) -> bytes:
    """In the format that `suffix` names, or else as JPEG."""
    import cv2

    suffix = suffix.lower()
    stored = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if suffix == ".pgm" else cv2.COLOR_RGB2BGR)
    if suffix in (".png", ".bmp", ".webp", ".tif", ".tiff", ".pgm", ".ppm"):
        return cv2.imencode(suffix, stored)[1].tobytes()
    return cv2.imencode(".jpg", stored, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
