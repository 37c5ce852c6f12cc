"""Images -> aligned 112×112 crops. A crop stays as it is; a photo is aligned, and never just resized."""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, starmap
from pathlib import Path, PurePosixPath

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.names import canonical_name
from insightface_cb.data.reader import ImageReader, sampled_files
from insightface_cb.errors import UserError, option
from insightface_cb.faces import crop_check
from insightface_cb.faces.alignment import Face, warp
from insightface_cb.faces.crop_check import Kind
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import images
from insightface_cb.formats.images import BadImage
from insightface_cb.formats.text import is_housekeeping, is_image, write_csv
from insightface_cb.specs import CROP
from insightface_cb.system.hardware import cores
from insightface_cb.system.outputs import output_folder
from insightface_cb.system.progress import Progress, note
from insightface_cb.system.threads import in_threads

NO_FACE = "no face found"
_BATCH = 32
_CHECKED_ONE_BY_ONE = 256  # images of a source; a larger one is judged by a sample
_HELD_PIXELS = 16_000_000  # photos wait for the detector only while they take less than this


@dataclass(frozen=True)
class Crop:
    row: int
    pixels: np.ndarray
    original: bytes | None  # the file's bytes, if it was a crop already
    face: Face | None = None  # where the detector found it


def _crops_at(reader: ImageReader, rows: Iterable[int]) -> list[np.ndarray]:
    """Those of the rows' images that have the size of a crop."""
    found = []
    for row in rows:
        with suppress(BadImage):  # reported when its turn comes
            data = reader.read(row)
            if images.size_of(data) == (CROP, CROP):
                found.append(images.decode(data))
    return found


def _kind_of_source(reader: ImageReader) -> Kind:
    """What its 112×112 images are. In a small source, and among images of other sizes, each must speak for itself."""
    total = len(reader.manifest)
    sample = _crops_at(reader, np.linspace(0, total - 1, min(total, crop_check.SAMPLE), dtype=int).tolist())
    kind = crop_check.kind_of(sample) if len(sample) >= crop_check.SMALLEST_SAMPLE else Kind.MIXED
    if kind is Kind.CROPS and (total <= _CHECKED_ONE_BY_ONE or len(sample) < crop_check.SAMPLE / 2):
        return Kind.MIXED
    return kind


def are_all_crops(reader: ImageReader) -> bool:
    """Whether a pack of 112×112 images can be used without a `Cropper`, as that would change none of them."""
    kind = _kind_of_source(reader)
    if kind is Kind.PHOTOS or len(reader.manifest) > _CHECKED_ONE_BY_ONE:
        return kind is Kind.CROPS
    crops = _crops_at(reader, range(len(reader.manifest)))
    return not any(map(crop_check.is_blank, crops)) and bool(crop_check.are_aligned(crops).all())


class Cropper:
    """Makes the crops of a manifest's rows. A photo that gives none goes in `failed`; damage in a pack is fatal."""

    def __init__(self, manifest: Manifest, detector: Detector, reader: ImageReader | None = None) -> None:
        self.manifest = manifest
        self.detector = detector
        self.reader = reader or ImageReader(manifest)
        self.failed: dict[int, str] = {}
        self._asked = 0
        self._tried = 0
        self._kind: Kind | None = None
        self._judging = threading.Lock()

    def batches(self, rows: np.ndarray) -> Iterator[list[Crop]]:
        """The crops of `rows`, in order: one for each face that the detector gives."""
        self._asked += len(rows)
        chunks = [rows[start : start + _BATCH].tolist() for start in range(0, len(rows), _BATCH)]
        for chunk, (crops, failed) in zip(chunks, in_threads(self._batch, chunks, cores()), strict=True):
            self._tried += len(chunk)
            self.failed.update(failed)
            if failed:
                self._check_few_unreadable()
            yield crops

    def _source_kind(self) -> Kind:
        with self._judging:
            if self._kind is None:
                self._kind = _kind_of_source(self.reader)
                if self._kind is Kind.PHOTOS:
                    note(f"The {CROP}×{CROP} images in {self.manifest.root} are not aligned crops. Aligning them.")
            return self._kind

    def _batch(self, rows: list[int]) -> tuple[list[Crop], dict[int, str]]:
        crops: list[Crop] = []
        failed: dict[int, str] = {}
        waiting: list[Crop] = []  # whole images, without landmarks
        for row in rows:
            try:
                pixels, data = self._decode(row)
                points = None if self.manifest.landmarks is None else self.manifest.landmarks[row]
                if points is not None and not np.isnan(points).any():
                    crops.append(Crop(row, warp(pixels, points), None))
                elif self.manifest.landmark_file:
                    failed[row] = "not in the landmark file"
                else:
                    waiting.append(Crop(row, pixels, data))
            except BadImage as error:
                failed[row] = str(error)
            if row == rows[-1] or sum(image.pixels.size for image in waiting) > 3 * _HELD_PIXELS:
                made = self._crops_of(waiting)
                crops.extend(made)
                failed.update(dict.fromkeys({image.row for image in waiting} - {crop.row for crop in made}, NO_FACE))
                waiting = []
        return sorted(crops, key=lambda crop: rows.index(crop.row)), failed

    def _crops_of(self, whole: list[Crop]) -> list[Crop]:
        """The images that are crops already, and the crops of the others' faces."""
        crops = self._aligned([image for image in whole if image.pixels.shape[:2] == (CROP, CROP)])
        done = {crop.row for crop in crops}
        photos = [image for image in whole if image.row not in done]
        if photos:
            for photo, faces in zip(photos, self.detector([photo.pixels for photo in photos]), strict=True):
                crops.extend(Crop(photo.row, face.crop(photo.pixels), None, face) for face in faces)
        return crops

    def _aligned(self, candidates: list[Crop]) -> list[Crop]:
        if not candidates:
            return []
        kind = self._source_kind()
        if kind is Kind.CROPS and self.reader.in_pack(candidates[0].row):
            return candidates  # a published set is used as it is, with its few faults
        candidates = [image for image in candidates if not crop_check.is_blank(image.pixels)]
        return list(compress(candidates, crop_check.are_aligned([image.pixels for image in candidates], kind)))

    def _decode(self, row: int) -> tuple[np.ndarray, bytes]:
        data = self.reader.read(row)
        try:
            return images.decode(data), data
        except BadImage as error:
            if self.reader.in_pack(row):
                raise UserError(f"{self.reader.where(row)}: {error}. Copy the file again, or make it again.") from None
            raise

    def _check_few_unreadable(self) -> None:
        """Many unusable files are a wrong path, a broken copy or a cut list, and going on would hide that."""
        if len(self.failed) > max(20, self._asked // 10) or len(self.failed) >= self._tried >= 1000:
            unusable = [row for row, why in self.failed.items() if why != NO_FACE]
            if len(unusable) > max(20, self._tried // 10):
                what = f"{len(unusable):,} of the first {self._tried:,} images are unreadable or lack landmarks"
                raise self.error(what, unusable[0])

    def usable(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.manifest)), list(self.failed))

    def error(self, what: str, row: int | None = None) -> UserError:
        row = min(self.failed) if row is None else row
        remedy = (
            "Give photos that show a face" if self.failed[row] == NO_FACE else "Check the files and the paths to them"
        )
        return UserError(f"{what}, such as {self.reader.where(row)}: {self.failed[row]}. {remedy}.")

    def report(self, folder: Path, final: Path) -> None:
        """List what failed in `folder`, which will be called `final`."""
        if self.failed:
            rows = sorted(self.failed)
            failed = zip(self.manifest.take(np.array(rows)).rows(), rows, strict=True)
            write_csv(folder / "failed.csv", ("identity", "path", "reason"), ((*r, self.failed[i]) for r, i in failed))
            note(
                f"{len(rows):,} images were left out, such as {self.reader.where(rows[0])} ({self.failed[rows[0]]}). "
                f"{final / 'failed.csv'} lists them."
            )


def _targets(manifest: Manifest) -> list[str]:
    """Where each crop goes. Absolute paths lose the folders above their identity's."""
    paths = list(manifest.iter_paths())
    parents = [os.path.dirname(os.path.dirname(os.path.normpath(path))) for path in paths if os.path.isabs(path)]
    shared = os.path.commonpath(parents) if len(parents) == len(paths) else None
    targets: dict[str, str] = {}
    for path in paths:
        target = os.path.relpath(path, shared) if shared else os.path.normpath(path)
        if os.path.isabs(target) or ".." in PurePosixPath(target).parts:
            raise UserError(
                f"The listed path {path} would be written outside the output folder. "
                f"Make the paths relative to one folder that holds all the images, and pass it as {option('root')}."
            )
        target = target if is_image(target) else f"{target}.jpg"
        if targets.setdefault(target, path) != path:
            raise UserError(f"{path} and {targets[target]} would both be written as {target}. List only one.")
    return list(targets)


def _folders_say_who(name: str, target: str) -> bool:
    """Whether a listing of the output folder would find this crop, and give it this name."""
    parts = target.split("/")
    if any(part.startswith(".") or is_housekeeping(part) for part in parts):
        return not name
    return not name or (len(parts) > 1 and canonical_name(parts[0]) == name)


def align_source(manifest: Manifest, out: Path, detector: Detector) -> int:
    """Write the crops under the images' relative paths, and count them. If there are none, `out` stays as it is."""
    targets = _targets(manifest)
    cropper = Cropper(manifest, detector)
    with output_folder(out, "crops", sampled_files(manifest)) as stage:
        progress = Progress("aligning", len(manifest))
        for crops in cropper.batches(np.arange(len(manifest))):
            for crop in crops:
                file = stage / targets[crop.row]
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(crop.original or images.encode(crop.pixels, file.suffix))
            progress.advance(len(crops))
        if len(cropper.failed) == len(manifest):
            raise cropper.error("No image gave a crop")
        cropper.report(stage, out)
        rows = [
            row for at, row in enumerate(zip(manifest.identities(), targets, strict=True)) if at not in cropper.failed
        ]
        if not all(starmap(_folders_say_who, rows)):
            write_csv(stage / "manifest.csv", ("identity", "path"), rows)
    return len(rows)
