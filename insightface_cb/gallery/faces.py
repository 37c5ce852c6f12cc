"""Photos -> the vectors and boxes of their faces, under the gallery's own model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from insightface_cb.data.crops import NO_FACE, Cropper
from insightface_cb.errors import UserError
from insightface_cb.faces import crop_check, detection
from insightface_cb.faces.alignment import Face
from insightface_cb.formats import images
from insightface_cb.gallery.contents import Photos, stacked
from insightface_cb.gallery.snapshot import Box
from insightface_cb.metrics.vectors import check_features
from insightface_cb.models.embeddings import Embedder
from insightface_cb.specs import CROP
from insightface_cb.system.progress import Progress

_BATCH = 32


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


def faces_in_photo(photo: np.ndarray | bytes, embedder: Embedder) -> tuple[np.ndarray, list[Box]]:
    """A vector and a box for each face, the subject first."""
    pixels = _pixels(photo)
    faces = detection.find_faces(pixels)
    return stacked(_embedded([face.crop(pixels) for face in faces], embedder)), [_box(face) for face in faces]


def subject_of(photo: np.ndarray | bytes, identity: object, embedder: Embedder) -> Photos:
    """A photo's main face, to enrol. An aligned crop is taken as it is, as it would be from a file."""
    pixels = _pixels(photo)
    is_crop = pixels.shape[:2] == (CROP, CROP) and not crop_check.is_blank(pixels)
    crops = [pixels] if is_crop and crop_check.are_aligned([pixels]).all() else []
    crops = crops or [face.crop(pixels) for face in detection.detect([pixels])[0]]
    if not crops:
        raise UserError(f"The photo cannot be enrolled: {NO_FACE}. Give one that shows a face.")
    return replace(Photos.of_arrays(embedder(crops[0][None]), [identity]), model=embedder.fingerprint)


@dataclass(frozen=True)
class FoundFaces:
    """`features[i]` is a face at `boxes[i]` in the photo `rows[i]`. An image that was a crop already has no box."""

    features: np.ndarray
    rows: list[int]
    boxes: list[Box | None]
    counts: np.ndarray  # of the faces in each photo, embedded or not


def faces_in_files(cropper: Cropper, embedder: Embedder, *, all_faces: bool = False) -> FoundFaces:
    """Each photo's subject, or all its faces. The photos that give none are then in `cropper.failed`."""
    total = len(cropper.manifest)
    progress = Progress("embedding", total)
    counts = np.zeros(total, int)
    rows: list[int] = []
    boxes: list[Box | None] = []

    def vectors() -> Iterator[np.ndarray]:
        for batch in cropper.batches(np.arange(total)):
            chosen = []
            for crop in batch:
                if all_faces or not counts[crop.row]:
                    chosen.append(crop)
                counts[crop.row] += 1
            yield from _embedded([crop.pixels for crop in chosen], embedder)
            rows.extend(crop.row for crop in chosen)
            boxes.extend(_box(crop.face) if crop.face else None for crop in chosen)
            progress.advance(len({crop.row for crop in batch}))

    features = stacked(vectors())
    if rows:
        check_features(features, "the model's output")
    return FoundFaces(features, rows, boxes, counts)
