"""Where the images of a set of pairs are, and how they are to be aligned."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.data import cfp, splitting
from insightface_cb.data.contents import visible, walk_images
from insightface_cb.data.landmark_files import with_landmarks
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.paths import with_root
from insightface_cb.data.reader import ImageReader
from insightface_cb.errors import UserError, option, some
from insightface_cb.evaluation import nearby
from insightface_cb.evaluation.pair_lists import PairList
from insightface_cb.faces.crop_check import SAMPLE, looks_aligned
from insightface_cb.formats import images, text
from insightface_cb.specs import CROP

_ALIGNED = re.compile(r"(?<!un)(?<!non.)(?<!not.)align", re.IGNORECASE)  # such as CPLFW's `aligned images`
_LANDMARK_FOLDERS = {"pairs_calfw.txt": "CA_landmarks", "pairs_cplfw.txt": "CP_landmarks"}


@dataclass(frozen=True)
class PairImages:
    reader: ImageReader  # of the distinct images
    rows: np.ndarray  # for each pair's first and second image in turn, its row there


class _BinReader(ImageReader):
    """The distinct images of a `.bin`, which repeats an image for every pair that it is in."""

    def __init__(self, path: Path, encoded: list[bytes], firsts: np.ndarray) -> None:
        self.path, self.encoded, self.firsts = path, encoded, firsts
        super().__init__(Manifest.from_rows((("", str(first)) for first in firsts), path.parent))

    def in_pack(self, rows: np.ndarray | int) -> bool:
        return True

    def where(self, row: int) -> str:
        return f"{self.path}, image {self.firsts[row]}"

    def read(self, row: int) -> bytes:
        return self.encoded[self.firsts[row]]


def _resized(data: bytes) -> np.ndarray:
    return cv2.resize(images.decode(data), (CROP, CROP), interpolation=cv2.INTER_AREA)


def _are_crops_of_another_size(encoded: list[bytes]) -> bool:
    sample = encoded[:: len(encoded) // SAMPLE + 1]
    try:
        (height, width), *others = set(map(images.size_of, encoded))
        # InsightFace's crops of 128 and 256 pixels show more around the face, so resizing would not align them.
        if others or height != width or width == CROP or width >= 256 or width == 128:
            return False
        return looks_aligned(list(map(_resized, sample)))
    except images.BadImage:  # reported, with its place, when it is cropped
        return False


class _ResizingReader(_BinReader):
    def read(self, row: int) -> bytes:
        try:
            return images.encode(_resized(super().read(row)), ".png")
        except images.BadImage:
            return super().read(row)


def images_of_bin(path: Path, encoded: list[bytes]) -> PairImages:
    seen: dict[bytes, int] = {}
    firsts, rows = np.unique([seen.setdefault(data, at) for at, data in enumerate(encoded)], return_inverse=True)
    reader = _ResizingReader if _are_crops_of_another_size(list(seen)) else _BinReader
    return PairImages(reader(path, encoded, firsts), rows)


@dataclass(frozen=True)
class _Copy:
    """A folder in which a list's paths begin."""

    folder: Path
    found: int  # how many of the images that were looked for
    holds_crops: bool

    @property
    def is_aligned(self) -> bool:
        return self.holds_crops or bool(_ALIGNED.search(self.folder.name))


def _is_crop(file: Path) -> bool:
    try:
        return images.size_of(file.read_bytes()) == (CROP, CROP)
    except images.BadImage:
        return False


def _copies(listed: PairList, start: Path) -> list[_Copy]:
    """The fullest copies of the images at or near `start`, judged by a few of them."""
    samples = listed.images[:: len(listed.images) // 8 + 1]
    suffixes = [*text.IMAGE_SUFFIXES, *map(str.upper, text.IMAGE_SUFFIXES)]

    def file_of(image: Path) -> Path | None:
        return next(filter(Path.is_file, (Path(f"{image}{suffix}") for suffix in suffixes)), None)

    copies: dict[Path, _Copy] = {}
    for folder in [start, *filter(Path.is_dir, nearby(start, 2))]:
        files = [file for image in samples if (file := file_of(folder / image))]
        if files:  # links, or whole paths in the list, lead to one copy from several folders
            copies.setdefault(files[0].resolve(), _Copy(folder, len(files), _is_crop(files[0])))
    most = max((copy.found for copy in copies.values()), default=0)
    return [copy for copy in copies.values() if copy.found == most]


def _home(listed: PairList) -> Path:
    """Where a list's images are sought."""
    if listed.source.is_dir():  # CFP's Protocol/Split/FP
        return listed.source.resolve().parents[2]
    beside = listed.source.parent
    rfw = beside.resolve().parent.parent / "data" / beside.resolve().name
    if rfw.is_dir():
        return rfw
    if "sllfw" in listed.source.name.lower() and not _copies(listed, beside):  # it comes without LFW's images
        return beside.resolve().parent
    return beside


def _published_landmarks(listed: PairList) -> Path | None:
    """The landmarks that RFW, CALFW and CPLFW bring for their photos."""
    beside = listed.source.parent
    name = _LANDMARK_FOLDERS.get(listed.source.name.lower(), f"{beside.resolve().name}_lmk.txt")
    return beside / name if (beside / name).exists() else None


def _choose(listed: PairList, start: Path, landmarks: Path | None, *, given: bool) -> _Copy:
    """Landmarks belong to the photos that nobody has aligned. Without any, ready crops come first."""
    copies = _copies(listed, start)
    if not copies:
        return _Copy(start, 0, holds_crops=False)
    if given and copies[0].folder == start:
        return copies[0]
    crops = [copy for copy in copies if copy.holds_crops]
    photos = [copy for copy in copies if not copy.is_aligned]
    if landmarks and not photos:
        raise UserError(
            f"{copies[0].folder} holds images that were aligned already, which {landmarks} would not fit. "
            f"Leave out {option('landmarks')}, or give the images that they belong to with {option('images')}."
        )
    if landmarks or (photos and not crops and _published_landmarks(listed)):
        copies = photos
    elif crops:
        copies = crops
    if len(copies) > 1:
        raise UserError(
            f"The images of {listed.source} are in several folders, which would give different scores: "
            f"{some(copy.folder for copy in copies)}. Keep one near the list, or give `verify` {option('images')}."
        )
    return copies[0]


def _candidates(listed: PairList, folder: Path) -> list[str]:
    """The paths of the images among which the list's are, whatever their extension."""
    if not listed.leads_elsewhere:
        return list(walk_images(folder))
    parents = sorted({os.path.dirname(image) for image in listed.images})
    present = [parent for parent in parents if (folder / parent).is_dir()]
    paths = (os.path.join(parent, entry.name) for parent in present for entry in visible(folder / parent))
    return list(filter(text.is_image, paths))


def _images_of_split(listed: PairList, root: Path, moved_to: Path | None, landmarks: Path | None) -> PairImages:
    if not (moved_to or root.is_dir()):
        raise UserError(
            f"{listed.source} was made from the images in {root}, which is gone. "
            f"Give their new place with {option('images')}, or as `root` in {splitting.META}."
        )
    paths, rows = np.unique(np.array(listed.images, object), return_inverse=True)
    manifest = with_root(Manifest.from_rows((("", path) for path in paths), root), moved_to)
    if landmarks:
        return PairImages(ImageReader(with_landmarks(manifest, landmarks)), rows)
    return PairImages(ImageReader(splitting.with_stored_landmarks(manifest, listed.source)), rows)


def images_of_list(listed: PairList, folder: Path | None, landmarks: Path | None) -> PairImages:
    """They are sought in `folder`, or else near the list."""
    if listed.root:
        return _images_of_split(listed, listed.root, folder, landmarks)
    copy = _choose(listed, folder or _home(listed), landmarks, given=folder is not None)
    paths = _candidates(listed, copy.folder)
    used, rows = np.unique(listed.locate(paths, copy.folder), return_inverse=True)
    manifest = Manifest.from_rows((("", paths[at]) for at in used), copy.folder)
    if not (landmarks or copy.is_aligned):
        landmarks = _published_landmarks(listed)
    return PairImages(
        ImageReader(with_landmarks(manifest, landmarks) if landmarks else cfp.with_fiducials(manifest)), rows
    )
