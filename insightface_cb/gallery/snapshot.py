"""A gallery's vectors at one moment, and what they answer. Nothing changes a snapshot, so threads may share one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.gallery.search import half_squares, nearest, nearest_people
from insightface_cb.metrics.usability import Usability, length_margins, lengths_of
from insightface_cb.metrics.vectors import check_features, unit

Box = tuple[float, float, float, float]  # left, top, right, bottom, in the photo's pixels
Status = Literal["known", "unknown", "unusable", "contested", "no face"]
FURTHEST = 2.0
_AT_ONCE = 1 << 14
_SAME_FAULT = "the model cannot tell it from an enrolled face, as both seem poor or distorted"


@dataclass(frozen=True)
class Candidate:
    identity: Any
    distance: float  # from 0 to 2


@dataclass(frozen=True)
class Identified:
    """One face. Only a `known` one has an `identity`, which is that of the first candidate."""

    identity: Any
    distance: float
    candidates: tuple[Candidate, ...]  # different people, nearest first; none for an unusable face
    box: Box | None = None
    status: Status = "unknown"
    reason: str | None = None  # why it is unusable


def check_width(width: int | None, features: np.ndarray, source: object) -> None:
    if width and features.shape[1] != width:
        raise UserError(
            f"The vectors of {source} have {features.shape[1]} dimensions and the gallery's {width}. "
            "Embed both with one model."
        )


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`vectors[i]` stands for `names[labels[i]]`, with ascending labels."""

    names: tuple[Any, ...]
    labels: np.ndarray
    vectors: np.ndarray
    contested: np.ndarray  # for each name
    lengths: np.ndarray | None = None  # for each name, the mean length of its photos' vectors; NaN if not known

    def __post_init__(self) -> None:
        for array in (self.labels, self.vectors, self.contested):
            array.flags.writeable = False

    @cached_property
    def _halves(self) -> np.ndarray:
        return half_squares(self.vectors)

    @cached_property
    def edges(self) -> np.ndarray:
        """Label p has the vectors from `edges[p]` to `edges[p + 1]`."""
        return np.searchsorted(self.labels, np.arange(len(self.names) + 1))

    def checked(self, probes: np.ndarray, source: object) -> np.ndarray:
        """The probes as a matrix. `source` names them in an error."""
        probes = np.atleast_2d(probes)
        check_features(probes, source)
        check_width(self.vectors.shape[1], probes, source)
        return probes

    def _nearest_of_blocks(self, probes: np.ndarray, top: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(probes), _AT_ONCE):
            block = unit(probes[start : start + _AT_ONCE])
            if top == 1:
                rows, distances = nearest(self.vectors, block, self._halves)
                yield rows[:, None], distances[:, None]
            else:
                yield nearest_people(self.vectors, self._halves, self.edges, block, top)

    def nearest(self, probes: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
        """For each probe, the nearest row of each of at most `top` people and the distance to it, nearest first."""
        if not self.names:
            return np.empty((len(probes), 0), int), np.empty((len(probes), 0), np.float32)
        rows, distances = zip(*self._nearest_of_blocks(probes, top), strict=True)
        return np.concatenate(rows), np.concatenate(distances)

    @cached_property
    def _usual_length(self) -> float | None:
        if self.lengths is None or np.isnan(self.lengths).all():
            return None
        return float(np.nanmedian(self.lengths))

    def _margins(self, probes: np.ndarray, rows: np.ndarray, usability: Usability) -> np.ndarray:
        """For each probe, how much higher its cosine with that row must be to count."""
        margins = np.zeros(len(probes))
        if self.lengths is not None and self._usual_length is not None:
            margins += length_margins(lengths_of(probes), self.lengths[self.labels[rows]], self._usual_length)
        if len(usability.directions):
            margins += usability.direction_margins(probes, self.vectors[rows], self.vectors)
        return margins

    def _unusable(
        self, probes: np.ndarray, rows: np.ndarray, distances: np.ndarray, threshold: float, usability: Usability
    ) -> dict[int, str]:
        """Why, by probe. `rows` and `distances` are as `nearest` gives them."""
        reasons = usability.reasons(probes)
        matched = np.flatnonzero((distances < threshold).any(axis=1))
        for start in range(0, len(matched), _AT_ONCE):
            some = matched[start : start + _AT_ONCE]
            margins = self._margins(probes[some], rows[some, 0], usability)
            doubtful = (margins > 0) & (distances[some, 0] ** 2 + 2 * margins >= threshold**2)
            for probe in some[doubtful].tolist():
                reasons.setdefault(probe, _SAME_FAULT)
        return reasons

    def identities(
        self, probes: np.ndarray, threshold: float, usability: Usability | None
    ) -> tuple[list[Any], np.ndarray]:
        """Of `answers`, only each identity and distance, which is quicker."""
        if not self.names:
            return [None] * len(probes), np.full(len(probes), FURTHEST, np.float32)
        found = self.nearest(probes, 1)
        rows, distances = (each[:, 0] for each in found)
        labels = self.labels[rows]
        known = (distances < threshold) & ~self.contested[labels]
        if usability:
            known[list(self._unusable(probes, *found, threshold, usability))] = False
        return [self.names[label] if sure else None for label, sure in zip(labels, known, strict=True)], distances

    def answers(self, probes: np.ndarray, top: int, threshold: float, usability: Usability | None) -> list[Identified]:
        """A probe gets a name if it is usable, strictly below the threshold, and its person is not contested."""
        rows, distances = self.nearest(probes, top)
        reasons = self._unusable(probes, rows, distances, threshold, usability) if usability else {}
        people = self.labels[rows]
        answers = []
        for row, (labels, lengths) in enumerate(zip(people.tolist(), distances.tolist(), strict=True)):
            distance = lengths[0] if labels else FURTHEST
            candidates = tuple(map(Candidate, (self.names[label] for label in labels), lengths))
            if row in reasons:
                answers.append(Identified(None, distance, (), status="unusable", reason=reasons[row]))
            elif not labels or distance >= threshold:
                answers.append(Identified(None, distance, candidates))
            elif self.contested[labels[0]]:
                answers.append(Identified(None, distance, candidates, status="contested"))
            else:
                answers.append(Identified(candidates[0].identity, distance, candidates, status="known"))
        return answers

    def to_faiss(self) -> Any:
        import faiss

        if not self.names:
            raise UserError("The gallery is empty, so it gives no index. Add somebody first.")
        index = faiss.IndexIDMap(faiss.IndexFlatL2(self.vectors.shape[1]))
        index.add_with_ids(np.ascontiguousarray(self.vectors), self.labels.astype(np.int64))
        return index
