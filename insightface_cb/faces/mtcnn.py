"""MTCNN (Zhang, Zhang, Li and Qiao, 2016): one search for upright faces above some size."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

import cv2
import numpy as np

from insightface_cb.faces.alignment import Face, can_warp

_THRESHOLDS = {"p": 0.6, "r": 0.7, "o": 0.8}
_SIDES = {"r": 24, "o": 48}
_OUTPUT_WIDTHS = {"r": (4, 2), "o": (4, 10, 2)}
_CELL = 12  # P-Net's window, which moves by 2 pixels
_STEP = 0.709  # between the levels of the pyramid
_BATCH = 128
_BATCH_PIXELS = 100_000
_MOST_PROPOSALS = 2000  # of one photo, so that fine patterns cannot take minutes
_FACE_OF_A_CROP = np.array([4, 8, 108, 112])


def _probability(scores: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh((scores[:, 1] - scores[:, 0]) / 2)


def _moved(boxes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return boxes + offsets * np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def _squared(boxes: np.ndarray) -> np.ndarray:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    half = (boxes[:, 2:] - boxes[:, :2]).max(axis=1, keepdims=True) / 2
    corner = np.round(centres - half)
    return np.hstack([corner, corner + np.maximum(np.round(2 * half), 1)])


def _distinct(boxes: np.ndarray, scores: np.ndarray, overlap: float) -> np.ndarray:
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    kept = cv2.dnn.NMSBoxes(rectangles.tolist(), scores.tolist(), 0, overlap, top_k=4 * _MOST_PROPOSALS)
    return np.asarray(kept, int).ravel()[:_MOST_PROPOSALS]


def _outermost(boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Like `_distinct`, with overlap measured against the smaller box, so that a face hides the parts of itself."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    kept = np.empty(0, int)
    for index in np.argsort(-scores):
        common = np.minimum(boxes[kept, 2:], boxes[index, 2:]) - np.maximum(boxes[kept, :2], boxes[index, :2])
        if not (common.clip(min=0).prod(axis=1) > 0.7 * np.minimum(areas[kept], areas[index])).any():
            kept = np.append(kept, index)
    return kept


def _patch(photo: np.ndarray, box: np.ndarray, side: int) -> np.ndarray:
    left, top, right, bottom = box.astype(int).tolist()
    inside = photo[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    if inside.shape[:2] != (bottom - top, right - left):
        canvas = np.zeros((bottom - top, right - left, 3), np.uint8)
        canvas[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
        inside = canvas
    if len(inside) > 3 * side:  # averaging by a whole factor is OpenCV's fast case
        inside = cv2.resize(cv2.resize(inside, (3 * side, 3 * side)), (side, side), interpolation=cv2.INTER_AREA)
    return cv2.resize(inside, (side, side))


def _landmarks(boxes: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """(N, 5, 2) pixels, from O-Net's shares of each box."""
    corners = boxes[:, None, :2]
    return corners + marks.reshape(-1, 2, 5).transpose(0, 2, 1) * (boxes[:, None, 2:] - corners) - 1


def _resized(photo: np.ndarray, scale: float) -> np.ndarray:
    width, height = (max(1, round(side * scale)) for side in photo.shape[1::-1])
    if scale < 1 / 8:  # 16 samples a pixel are enough
        photo = cv2.resize(photo, (4 * width, 4 * height))
    return cv2.resize(photo, (width, height), interpolation=cv2.INTER_AREA)


def _strips(photo: np.ndarray, smallest: float) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
    """The pyramid in overlapping strips that fit the cache: the pixels, their first row, and a pixel's size."""
    level = _resized(photo, _CELL / smallest)
    while min(level.shape[:2]) >= _CELL:
        height, width = level.shape[:2]
        stretch = np.array([photo.shape[1] / width, photo.shape[0] / height] * 2)
        rows = 2 * max(32, _BATCH_PIXELS // (2 * width))
        for top in range(0, height - _CELL + 2, rows):
            yield level[top : top + rows + _CELL - 2], top, stretch
        level = _resized(level, _STEP)


class Mtcnn:
    def __init__(self) -> None:
        from insightface_cb.faces.mtcnn_nets import build  # loads onnxruntime

        self._nets = {stage: build(stage) for stage in "pro"}

    def search(self, photos: Sequence[np.ndarray], smallest: Sequence[float]) -> list[list[Face]]:
        """For each photo, its faces of at least about `smallest` pixels."""
        if not photos:
            return []
        candidates = []
        for boxes, chances, offsets in self._refine("r", photos, self._propose(photos, smallest)):
            moved = _moved(boxes, offsets)
            candidates.append(_squared(moved[_distinct(moved, chances, 0.7)]))
        found = []
        for photo, (boxes, chances, offsets, marks) in zip(photos, self._refine("o", photos, candidates), strict=True):
            moved = _moved(boxes, offsets)
            points = _landmarks(boxes, marks)
            kept = [at for at in _outermost(moved, chances) if can_warp(photo, points[at])]
            found.append([Face(tuple(moved[at].tolist()), points[at], float(chances[at])) for at in kept])
        return found

    def inspect(self, crops: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """O-Net's view of where an aligned crop has its face: the chance that there is one, and its landmarks."""
        patches = [_patch(crop, _FACE_OF_A_CROP, _SIDES["o"]) for crop in crops]
        _, marks, scores = self._run("o", patches)
        return _probability(scores), _landmarks(_FACE_OF_A_CROP[None], marks)

    def _propose(self, photos: Sequence[np.ndarray], smallest: Sequence[float]) -> list[np.ndarray]:
        """P-Net over each photo's pyramid. Strips of one size share a batch."""
        by_shape = defaultdict(list)
        for at, photo in enumerate(photos):
            for strip, top, stretch in _strips(photo, smallest[at]):
                by_shape[strip.shape].append((strip, at, top, stretch))
        found: list[list[np.ndarray]] = [[np.empty((0, 5))] for _ in photos]
        for (height, width, _), members in by_shape.items():
            per_batch = max(1, _BATCH_PIXELS // (height * width))
            for start in range(0, len(members), per_batch):
                batch = members[start : start + per_batch]
                offsets, scores = self._nets["p"].run(None, {"images": np.stack([strip for strip, *_ in batch])})
                for (_, at, top, stretch), offset, chance in zip(batch, offsets, _probability(scores), strict=True):
                    rows, columns = np.nonzero(chance > _THRESHOLDS["p"])
                    if len(rows):
                        cells = 2 * np.stack([columns, rows, columns, rows], axis=1) + [0, top, _CELL, top + _CELL]
                        boxes = _moved(cells, offset[:, rows, columns].T) * stretch
                        chances = chance[rows, columns]
                        found[at].append(np.column_stack([boxes, chances])[_distinct(boxes, chances, 0.5)])
        merged = [np.concatenate(parts) for parts in found]
        return [_squared(table[_distinct(table[:, :4], table[:, 4], 0.7), :4]) for table in merged]

    def _run(self, stage: str, patches: Iterable[np.ndarray]) -> list[np.ndarray]:
        parts = [[np.empty((0, width), np.float32) for width in _OUTPUT_WIDTHS[stage]]]
        remaining = iter(patches)
        while batch := list(islice(remaining, _BATCH)):
            parts.append(self._nets[stage].run(None, {"images": np.stack(batch)}))
        return [np.concatenate(output) for output in zip(*parts, strict=True)]

    def _refine(self, stage: str, photos: Sequence[np.ndarray], boxes: list[np.ndarray]) -> list[list[np.ndarray]]:
        """For each photo: the boxes that the stage accepts, their chances, and its other outputs for them."""
        patches = (_patch(photos[at], box, _SIDES[stage]) for at, each in enumerate(boxes) for box in each)
        edges = np.cumsum([len(each) for each in boxes])[:-1]
        outputs = [np.split(output, edges) for output in self._run(stage, patches)]
        results = []
        for each, *others, scores in zip(boxes, *outputs, strict=True):
            chances = _probability(scores)
            results.append([array[chances > _THRESHOLDS[stage]] for array in (each, chances, *others)])
        return results


_loading = threading.Lock()
_load = cache(Mtcnn)


def mtcnn() -> Mtcnn:
    """The process's one detector, loaded when the first image needs it."""
    with _loading:
        return _load()
