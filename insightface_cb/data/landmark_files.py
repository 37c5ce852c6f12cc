"""The files that hold five-point landmarks."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from insightface_cb.data import cfp
from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError
from insightface_cb.faces.alignment import likeness
from insightface_cb.formats import text

_NAMED = [("name", *text.PATH), *[(f"pt{axis}{point}", f"{axis}{point}") for point in range(1, 6) for axis in "xy"]]
_PER_IMAGE = "_5loc_attri.txt"


def as_points(values: np.ndarray, source: Path) -> np.ndarray:
    """(N, 10) numbers as (N, 5, 2) points. They may be x1 y1 x2 y2… or x1…x5 y1…y5: only one reading makes faces."""
    readings = values.reshape(-1, 5, 2), values.reshape(-1, 2, 5).transpose(0, 2, 1)
    known = np.flatnonzero(~np.isnan(values[:, 0]))
    scores = [likeness(points[known[:: len(known) // 2000 + 1]]) for points in readings]
    if max(scores) < 0.5:
        raise UserError(f"The landmarks in {source} make no faces. Give the eyes, the nose and the mouth corners.")
    return readings[int(np.argmax(scores))].astype(np.float32)


def read_landmarks(path: Path) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The image names, the (N, 5, 2) points and the detector's scores (1 where there are none) of a landmark file."""

    def parse(fields: list[str]) -> tuple[str, list[float]]:
        named = next((index + 1 for index, field in enumerate(fields) if text.is_image(field)), 1)
        values = [text.number(field) for field in fields[named:]]
        if len(values) not in (10, 11, 14):
            raise ValueError(f"it has {len(values)} numbers")
        # Eleven numbers are RFW's label and then the points, or IJB-C's points and then a score.
        return text.canonical_path(text.unshield(" ".join(fields[:named]))), values[4:] if len(values) == 14 else values

    expected = "an image name and ten coordinates, perhaps with a box, a label or a score"
    names, flat, widths = list[str](), np.empty((1024, 11), np.float32), set()
    for name, values in text.read_rows(path, expected, parse, _NAMED):
        if len(names) == len(flat):
            flat = np.concatenate([flat, flat])
        flat[len(names), : len(values)] = values
        names.append(name)
        widths.add(len(values))
        if len(widths) > 1:
            raise UserError(f"{path}: the row of {name} has {len(values)} numbers, unlike the rows above it. Fix it.")
    if not names:
        raise UserError(f"{path} has no rows. Expected {expected}.")
    flat, scores = flat[: len(names)], np.ones(len(names), np.float32)
    if widths == {11}:
        if (abs(flat[:, 10]) <= 1).all():
            scores = flat[:, 10].copy()
        else:
            flat = flat[:, 1:]
    return names, as_points(flat[:, :10], path), scores


def _read_folder(folder: Path) -> tuple[list[str], np.ndarray]:
    """CALFW's and CPLFW's landmarks: a file of five `x y` lines for each image."""
    files = sorted(folder.rglob(f"*{_PER_IMAGE}"))
    if not files:
        raise UserError(f"{folder} has no *{_PER_IMAGE} files. Give a landmark file, or the folder that holds them.")
    points = []
    for file in files:
        points.append(list(text.read_rows(file, "x y", lambda row: [text.number(f) for f in text.exactly(row, 2)])))
        if len(points[-1]) != 5:
            raise UserError(f"{file} has {len(points[-1])} points. Five are needed.")
    return [file.name.removesuffix(_PER_IMAGE) for file in files], np.array(points, np.float32)


def with_landmarks(manifest: Manifest, path: Path) -> Manifest:
    """Attach a landmark file. Names match on as many trailing folders as both sides have, whatever the extension."""
    if path.is_dir() and path.name in cfp.FIDUCIAL_FOLDERS:
        return cfp.with_fiducials(manifest, path)
    names, points = _read_folder(path) if path.is_dir() else read_landmarks(path)[:2]
    theirs, ours = ([text.path_key(name).split("/") for name in side] for side in (names, manifest.iter_paths()))
    found = np.full(len(ours), -1)
    deepest = min(max(map(len, theirs)), max(map(len, ours)))
    for depth in range(deepest, min(deepest, 2) - 1, -1):  # never by bare name, if both sides have folders
        index: dict[str, int] = {}
        for row, parts in enumerate(theirs):
            earlier = index.setdefault(key := "/".join(parts[-depth:]), row)
            if earlier != row and (earlier < 0 or not np.array_equal(points[earlier], points[row])):
                if earlier >= 0 and theirs[earlier] == parts:
                    raise UserError(f"{path} gives {names[row]} two different sets of landmarks. Keep one.")
                index[key] = -1
        taken = set(found.tolist())
        keys = {row: "/".join(ours[row][-depth:]) for row in np.flatnonzero(found < 0).tolist()}
        # One name for images in several folders (a/0.jpg, b/0.jpg) says nothing about which is meant.
        owners = Counter(key for key, _ in {(key, "/".join(ours[row])) for row, key in keys.items()})
        for row, key in keys.items():
            if owners[key] == 1 and index.get(key, -1) not in taken:
                found[row] = index.get(key, -1)
    if not (found >= 0).any():
        raise UserError(
            f"{path} names none of the images: it has {names[0]}, and they are like {manifest.paths[0]}. "
            "Give the landmark file of this data set."
        )
    return replace(manifest, landmarks=np.where((found >= 0)[:, None, None], points[found], np.nan), landmark_file=path)
