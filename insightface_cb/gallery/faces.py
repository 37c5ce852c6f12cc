"""Photos -> the vectors and boxes of their faces, under the gallery's own model."""

from dataclasses import dataclass

import numpy as np

from insightface_cb.data.crops import NO_FACE, Cropper
from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError
from insightface_cb.faces import detection
from insightface_cb.faces.alignment import Face
from insightface_cb.formats import images
from insightface_cb.models.embedder import ModelLike, as_embedder
from insightface_cb.models.embeddings import Embedder
from insightface_cb.system.digests import same_model
from insightface_cb.system.progress import Progress

Box = tuple[float, float, float, float]
_BATCH = 32


def check_model(ours: str | None, theirs: str | None, source: object) -> None:
    if ours and theirs and not same_model(ours, theirs):
        raise UserError(
            f"The vectors of {source} are from model {theirs}, and the gallery's from {ours}. "
            "Use its model, with the same mirroring, input range and channels."
        )


def _box(face: Face) -> Box:
    left, top, right, bottom = (round(float(edge), 1) for edge in face.box)
    return left, top, right, bottom


def _embedded(crops: list[np.ndarray], embedder: Embedder) -> list[np.ndarray]:
    return [embedder(np.stack(crops[start : start + _BATCH])) for start in range(0, len(crops), _BATCH)]


def _pixels(photo: np.ndarray | bytes) -> np.ndarray:
    if isinstance(photo, bytes | bytearray | memoryview):
        try:
            return images.decode(bytes(photo))
        except images.BadImage as error:
            raise UserError(f"The photo cannot be used: {error}.") from None
    pixels = np.asarray(photo)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise UserError(
            f"The photo is {pixels.dtype} of shape {pixels.shape}. "
            "Give (height, width, 3) uint8 in RGB order, or the bytes of an image file."
        )
    return np.ascontiguousarray(pixels)


def faces_in_photo(photo: np.ndarray | bytes, model: ModelLike, expected: str | None) -> tuple[np.ndarray, list[Box]]:
    """A vector and a box for each face, the subject first. `expected` is the fingerprint of the gallery's model."""
    pixels = _pixels(photo)
    embedder = as_embedder(model)
    check_model(expected, embedder.fingerprint, "the photo")
    faces = detection.find_faces(pixels)
    vectors = _embedded([face.crop(pixels) for face in faces], embedder)
    return np.concatenate(vectors) if faces else np.empty(0), [_box(face) for face in faces]


@dataclass(frozen=True)
class FoundFaces:
    """`features[i]` is a face at `boxes[i]` in the photo `rows[i]`. An image that was a crop already has no box."""

    features: np.ndarray
    rows: list[int]
    boxes: list[Box | None]
    counts: np.ndarray  # of the faces in each photo, embedded or not
    failed: dict[int, str]  # why a photo gave none


def faces_in_files(manifest: Manifest, embedder: Embedder, *, all_faces: bool) -> FoundFaces:
    """Each photo's subject, or all its faces."""
    cropper = Cropper(manifest, detection.detect_all)
    progress = Progress("embedding", len(manifest))
    counts = np.zeros(len(manifest), int)
    vectors, rows, boxes = [], [], []
    for batch in cropper.batches(np.arange(len(manifest))):
        chosen = []
        for crop in batch:
            if all_faces or not counts[crop.row]:
                chosen.append(crop)
            counts[crop.row] += 1
        vectors += _embedded([crop.pixels for crop in chosen], embedder)
        rows += [crop.row for crop in chosen]
        boxes += [_box(crop.face) if crop.face else None for crop in chosen]
        progress.advance(len({crop.row for crop in batch}))
    if not rows and NO_FACE not in cropper.failed.values():
        raise cropper.error("No image could be read")
    return FoundFaces(np.concatenate(vectors) if rows else np.empty(0), rows, boxes, counts, cropper.failed)
