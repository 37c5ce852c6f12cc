"""CFP as it is downloaded: `Data/Images/<number>/<pose>/<n>.jpg`, with 30 fiducials for one half of each face."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.errors import UserError
from insightface_cb.formats import images, text
from insightface_cb.specs import CROP

FIDUCIAL_FOLDERS = ("Fiducial", "Fiducials")
_NAMES = "list_name.txt"
OWN_FILES = (*FIDUCIAL_FOLDERS, _NAMES)
_POSES = ("frontal", "profile")
_EYE, _NOSE_BRIDGE, _NOSE, _MOUTH_CORNER, _UPPER_LIP, _LOWER_LIP = slice(12, 18), 18, 21, 25, 27, 29


def data_folder(folder: Path) -> Path | None:
    """CFP's `Data`, if `folder` is that or the folder above it."""
    for data in (folder / "Data", folder):
        if (data / "Images").is_dir() and any((data / name).exists() for name in OWN_FILES):
            return data
    return None


def names_by_number(data: Path) -> dict[int, str]:
    """Who the numbered folders are. Empty for a copy without the list."""
    if not (data / _NAMES).is_file():
        return {}
    return {number: line.strip() for number, line in text.lines(data / _NAMES) if line.strip()}


def five_points(fiducials: np.ndarray, pose: str) -> np.ndarray:
    """The eyes, the nose and the mouth corners, from (30, 2) fiducials."""
    points = fiducials @ [1, 1j]
    near = np.array([points[_EYE].mean(), points[_MOUTH_CORNER]])
    bridge, lip = points[_NOSE_BRIDGE], points[_UPPER_LIP]
    if pose == "frontal":  # the other half is the mirror image in the face's middle line
        far = bridge + np.conj(near - bridge) * np.exp(2j * np.angle(lip - bridge))
    else:
        far = np.array([bridge, (lip + points[_LOWER_LIP]) / 2])
    left, right = (near, far) if near[0].real < far[0].real else (far, near)
    five = np.array([left[0], right[0], points[_NOSE], left[1], right[1]])
    return np.stack([five.real, five.imag], axis=1)


def _read_fiducials(path: Path) -> np.ndarray:
    points = list(text.read_rows(path, "x,y", lambda row: [text.number(field) for field in text.exactly(row, 2)]))
    if len(points) != 30:
        raise UserError(f"{path} has {len(points)} points, and CFP's files have 30. Unpack the download again.")
    return np.array(points)


def _fiducial_folder(image: Path) -> Path | None:
    if image.parent.name not in _POSES or len(image.parents) < 4 or image.parents[2].name != "Images":
        return None
    folders = (image.parents[3] / name for name in FIDUCIAL_FOLDERS)
    return next(filter(Path.is_dir, folders), None)


def _were_aligned(manifest: Manifest) -> bool:
    """Fiducials no longer fit photos that were replaced by their crops."""
    reader = ImageReader(manifest)
    rows = range(0, len(manifest), len(manifest) // 8 + 1)
    try:
        return all(images.size_of(reader.read(row)) == (CROP, CROP) for row in rows)
    except images.BadImage:
        return False


def with_fiducials(manifest: Manifest, folder: Path | None = None) -> Manifest:
    """Attach the fiducials in `folder`, or those beside the images. Any other data set is returned as it is."""
    root = manifest.root.resolve()
    if folder is None:
        folder = _fiducial_folder(root / manifest.paths[0].as_py())
        if folder is None or manifest.landmarks is not None or _were_aligned(manifest):
            return manifest
    landmarks = np.full((len(manifest), 5, 2), np.nan, np.float32)
    for row, path in enumerate(manifest.iter_paths()):
        file = folder / PurePosixPath(*(root / path).parts[-3:]).with_suffix(".txt")
        if file.is_file():
            landmarks[row] = five_points(_read_fiducials(file), file.parent.name)
    return replace(manifest, landmarks=landmarks, landmark_file=folder)
