"""Which faces a photo holds, and which of them is its subject.

Most of MTCNN's work goes to small faces. So the search starts with large, upright ones, and widens only in the photos
where that leaves doubt: to smaller faces, to the photo turned, and last to the tiny faces of a large photo.
"""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from insightface_cb.faces.alignment import Face, misalignment
from insightface_cb.faces.mtcnn import mtcnn

_MIN_FACE = 20  # pixels
_LARGE = 1 / 5  # of the shorter side
_SMALL = 20 / 1024  # of the longer side
_TINY = 28 / 4032
# Scores. Faces that lie on their side or their head, and things that are no face, seldom reach the first.
_CERTAIN = 0.995
_PROBABLE = 0.98
_LIKELY = 0.93
_IN_PLACE = 5  # pixels of misalignment
_LONGEST_TURNED = 4096  # pixels. The smallest face that is searched then has 80, and O-Net takes 48
_TURNS = (cv2.ROTATE_90_CLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_COUNTERCLOCKWISE)


def _prominence(face: Face, photo: np.ndarray) -> float:
    """The subject has the largest `area − 2 × (distance from the centre)²`."""
    left, top, right, bottom = face.box
    height, width = photo.shape[:2]
    return float((right - left) * (bottom - top) - ((left + right - width) ** 2 + (top + bottom - height) ** 2) / 2)


def _size(photo: np.ndarray, share: float) -> float:
    return float(max(_MIN_FACE, share * max(photo.shape[:2])))


def _ranked(photos: Sequence[np.ndarray], smallest: Sequence[float]) -> list[list[Face]]:
    found = mtcnn().search(photos, smallest)
    return [
        sorted(faces, key=lambda face: -_prominence(face, photo)) for photo, faces in zip(photos, found, strict=True)
    ]


def _upright(photos: Sequence[np.ndarray], every: bool) -> list[list[Face]]:
    small = [_size(photo, _SMALL) for photo in photos]
    if every:
        return _ranked(photos, small)
    large = [max(size, _LARGE * min(photo.shape[:2])) for photo, size in zip(photos, small, strict=True)]
    found = _ranked(photos, large)

    def could_lose(at: int) -> bool:
        """No face is more prominent than its area. One of the smallest size searched may be missed, hence 1.25."""
        return not found[at] or _prominence(found[at][0], photos[at]) < (1.25 * large[at]) ** 2

    again = [at for at in range(len(photos)) if large[at] > small[at] and could_lose(at)]
    for at, faces in zip(again, _ranked([photos[at] for at in again], [small[at] for at in again]), strict=True):
        found[at] = faces or found[at]
    return found


def _trust(face: Face) -> float:
    """The face's score, unless its box is no taller than wide, as that of a face on its side is."""
    left, top, right, bottom = face.box
    return face.score if bottom - top > 1.05 * (right - left) else 0.0


def _is_confirmed(face: Face, photo: np.ndarray) -> bool:
    """Whether the face is beyond doubt, or its crop shows an aligned face that is the right way up."""
    if _trust(face) >= _CERTAIN:
        return True
    crop = face.crop(photo)
    (upright, inverted), (points, _) = mtcnn().inspect([crop, cv2.rotate(crop, cv2.ROTATE_180)])
    return bool(upright > max(_LIKELY, inverted) and misalignment(points) < _IN_PLACE)


def _turned_back(face: Face, turned: np.ndarray, quarters: int) -> Face:
    """The face where it was before the photo was turned clockwise by `quarters`."""
    points = np.vstack([np.reshape(face.box, (2, 2)) - 0.5, face.landmarks])  # a box runs along the pixels' edges
    height, width = turned.shape[:2]
    for _ in range(quarters):
        points = np.column_stack([points[:, 1], width - 1 - points[:, 0]])
        height, width = width, height
    box = np.sort(points[:2], axis=0).ravel() + 0.5
    return replace(face, box=tuple(box.tolist()), landmarks=points[2:])


def _convincing(faces: list[Face], photo: np.ndarray) -> list[Face]:
    """Those that are good enough to come from a widened search, which has many chances to find what is no face."""
    return [face for face in faces if face.score > _LIKELY and _is_confirmed(face, photo)]


def _is_better_guess(face: Face, rival: Face) -> bool:
    """Whether a turned face may replace a doubtful upright one without being confirmed itself."""
    return _trust(face) > (_PROBABLE if _trust(rival) else 0)


def _turned_sizes(photo: np.ndarray, rival: Face | None) -> list[float]:
    """The smallest face of each search in the turned photo."""
    small = _size(photo, _SMALL)
    if rival is None:
        return sorted({small, max(small, _LARGE * min(photo.shape[:2]))}, reverse=True)
    left, top, right, bottom = rival.box
    return [max(small, min(right - left, bottom - top) / 2)]  # a far smaller face must not replace a hard upright one


def _turned(photo: np.ndarray, rival: Face | None, every: bool) -> list[Face]:
    """The faces of the turn whose subject scores highest, if that is higher than the doubtful upright `rival`."""
    views = [cv2.rotate(photo, turn) for turn in _TURNS]
    for size in _turned_sizes(photo, rival):
        found = []
        for view, faces in zip(views, _ranked(views, [size] * len(views)), strict=True):
            found.append(faces if rival and faces and _is_better_guess(faces[0], rival) else _convincing(faces, view))
        scores = [faces[0].score if faces else 0 for faces in found]
        best = int(np.argmax(scores))
        if scores[best] > (_trust(rival) if rival else 0):
            all_faces = _upright([views[best]], every)[0] if every else []
            return [_turned_back(face, views[best], best + 1) for face in all_faces or found[best]]
    return []


def _scaled(face: Face, factors: np.ndarray) -> Face:
    """The face in a photo whose width and height are so many times as large."""
    box = np.reshape(face.box, (2, 2)) * factors
    return replace(face, box=tuple(box.ravel().tolist()), landmarks=(face.landmarks + 0.5) * factors - 0.5)


def _turned_smaller(photo: np.ndarray, rival: Face | None, every: bool) -> list[Face]:
    """`_turned`, on a smaller copy of a photo whose three turns would take much memory."""
    size = np.array(photo.shape[1::-1])
    if size.max() <= _LONGEST_TURNED:
        return _turned(photo, rival, every)
    smaller = -(-size * _LONGEST_TURNED // size.max())
    copy = cv2.resize(photo, smaller.tolist(), interpolation=cv2.INTER_AREA)
    faces = _turned(copy, _scaled(rival, smaller / size) if rival else None, every)
    return [_scaled(face, size / smaller) for face in faces]


def _settled(photo: np.ndarray, upright: list[Face], every: bool) -> list[Face]:
    """The photo's faces, given the upright ones that are not tiny."""
    if upright and _is_confirmed(upright[0], photo):
        return upright
    turned = _turned_smaller(photo, upright[0] if upright else None, every)
    if turned:
        return turned
    tiny = _size(photo, _TINY)
    if tiny < _size(photo, _SMALL):
        return _convincing(_ranked([photo], [tiny])[0], photo) or upright
    return upright


def search(photos: Sequence[np.ndarray], *, every: bool) -> list[list[Face]]:
    """Each photo's faces, the subject first. Without `every`, others than the subject may be missing."""
    return [_settled(photo, faces, every) for photo, faces in zip(photos, _upright(photos, every), strict=True)]
