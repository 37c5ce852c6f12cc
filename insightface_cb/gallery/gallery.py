"""A sampled gallery in memory: build it, change it, and ask it who someone is.

What reads files or photos is imported when it is first used, so that a gallery of arrays needs no OpenCV.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from insightface_cb.errors import UserError, option, some
from insightface_cb.gallery import thresholds as calibration
from insightface_cb.gallery.answers import Candidate, Identified
from insightface_cb.gallery.copies import ROUNDING, closest_arrivals
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.resampling import Earlier, Resampling, untouched_labels
from insightface_cb.gallery.scale import Scale
from insightface_cb.gallery.search import half_squares, nearest, nearest_people
from insightface_cb.gallery.thresholds import DEFAULT_FPIR
from insightface_cb.metrics.vectors import check_features, unit
from insightface_cb.system.files import AnyPath, as_path

if TYPE_CHECKING:
    from insightface_cb.gallery.storage.folder import Origin
    from insightface_cb.models.embedder import ModelLike

_AT_ONCE = 1 << 14


def labelled(features: np.ndarray, identities: Sequence[Any] | np.ndarray) -> tuple[np.ndarray, list[Any], np.ndarray]:
    """Checked features, the sorted distinct identities, and each row's position among them."""
    features = np.asanyarray(features)
    check_features(features, "features")
    if len(identities) != len(features):
        raise UserError(f"There are {len(features):,} vectors and {len(identities):,} identities. Give one for each.")
    names, labels = np.unique(np.asarray(identities), return_inverse=True)
    return features, names.tolist(), labels


@dataclass(eq=False)
class Gallery:
    """`vectors[i]` stands for `names[labels[i]]`, with ascending labels. The sources are what it was built from."""

    names: list[Any] = field(repr=False)
    labels: np.ndarray = field(repr=False)
    vectors: np.ndarray = field(repr=False)
    sampling: Sampling
    sources: np.ndarray = field(repr=False)
    source_labels: np.ndarray = field(repr=False)
    kept: np.ndarray = field(repr=False)  # for each source vector, False if it was dropped
    clusters: np.ndarray = field(repr=False)  # for each source vector, what the method made of it
    scale: Scale | None = field(default=None, repr=False)
    thresholds: dict[float, float] = field(default_factory=dict)  # by FPIR, as far as calibrated
    model: str | None = None  # the fingerprint of the model that made the vectors, if known
    edited: bool | None = False  # by add or remove; None where release 0.1.0, which kept no record, may have
    origin: "Origin | None" = field(default=None, repr=False)  # the folder that it was loaded from or saved to

    @classmethod
    def build(
        cls, features: np.ndarray, identities: Sequence[Any] | np.ndarray, method: str | None = None, **options: Any
    ) -> "Gallery":
        """From N × d features of any length and their N identities.

        The options are `Sampling`'s. The method is "robust", or "prungen" if one of that one's parameters is given.
        """
        features, names, labels = labelled(features, identities)
        return cls._sampled(names, Resampling.plan(features, labels, Sampling.chosen(method, **options)))

    @classmethod
    def _sampled(cls, names: list[Any], work: Resampling) -> "Gallery":
        kept = np.ones(len(work.labels), bool)
        clusters = np.zeros(len(work.labels), np.int32)
        parts = []
        for one in work:
            kept[one.rows] = one.kept
            clusters[one.rows] = one.clusters
            parts.append(one.vectors)
        labels = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        vectors = np.concatenate(parts)
        return cls(names, labels, vectors, work.sampling, work.features, work.labels, kept, clusters, work.scale)

    @classmethod
    def load(cls, path: AnyPath) -> "Gallery":
        """Open a folder that `save` or the command wrote. Later changes to the folder do not reach this gallery."""
        from insightface_cb.gallery.storage.folder import open_gallery

        return open_gallery(as_path(path), photos=True)

    def save(self, path: AnyPath, *, discard_changes: bool = False) -> None:
        """Write the command's folder. Changes there that this gallery lacks are refused, unless `discard_changes`."""
        from insightface_cb.gallery.storage.saving import save_gallery

        self.origin = save_gallery(self, as_path(path), discard_changes)

    def add(self, features: np.ndarray, identities: Any) -> None:
        """Add N × d features, with N identities or one for all. A vector that its person has already counts once."""
        features = np.atleast_2d(features)
        if np.ndim(identities) == 0:
            identities = [identities] * len(features)
        features, names, labels = labelled(features, [self._as_enrolled(name) for name in identities])
        self.check_width(features, "features")
        if isinstance(names[0], str) != isinstance(self.names[0], str):
            raise UserError(f"The gallery's identities are like {self.names[0]!r}, and {names[0]!r} is another type.")
        known = np.array([self._label_of.get(name, -1) for name in names])
        gone = np.zeros(len(self.sources), bool)
        for rows, _, distances in closest_arrivals(self.sources, self.source_labels, features, known[labels]):
            gone[rows] = distances < ROUNDING
        self._change(np.flatnonzero(~gone), set(names), features, [names[label] for label in labels])

    def remove(self, identity: Any) -> None:
        """Remove one identity, or a list of them, with all their vectors."""
        wanted = [identity] if np.ndim(identity) == 0 and not isinstance(identity, set) else identity
        names = {self._as_enrolled(name) for name in wanted}
        unknown = [repr(name) for name in names if name not in self._label_of]
        if unknown:
            raise UserError(f"The gallery has no {some(sorted(unknown))}, so nothing was removed. `names` lists all.")
        if len(names) == len(self.names):
            raise UserError("That would leave the gallery empty. Build a new one instead.")
        gone = np.isin(self.source_labels, [self._label_of[name] for name in names])
        self._change(np.flatnonzero(~gone), names, self.sources[:0], [])

    def _as_enrolled(self, name: Any) -> Any:
        """A folder keeps names with their accents composed, and no space at the ends."""
        if name in self._label_of or not isinstance(name, str):
            return name
        return unicodedata.normalize("NFC", name).strip()

    def _change(self, rows: np.ndarray, touched: set[Any], features: np.ndarray, identities: list[Any]) -> None:
        """Keep these source rows, and append `features`. A failure leaves the gallery as it was."""
        staying = {self.names[label] for label in np.unique(self.source_labels[rows]).tolist()}
        names = sorted(staying.union(identities))
        label_of = {name: label for label, name in enumerate(names)}
        relabel = np.array([label_of.get(name, -1) for name in self.names])
        arriving = np.array([label_of[name] for name in identities], int)
        labels = np.concatenate([relabel[self.source_labels[rows]], arriving])
        sources = np.concatenate([self.sources[rows], features], dtype=np.float32)
        earlier = self.carried_over(rows, len(features), untouched_labels(names, self.names, touched))
        changed = self._sampled(names, Resampling.plan(sources, labels, self.sampling, earlier))
        origin = self.origin.changed(rows, len(features)) if self.origin else None
        self.__dict__ = vars(replace(changed, model=self.model, edited=True, origin=origin))  # and no cached property

    def carried_over(self, rows: np.ndarray, added: int, was: np.ndarray) -> Earlier:
        """What a gallery of these source rows, and `added` more, can take over from this one."""
        clusters = np.pad(self.clusters[rows], (0, added))
        return Earlier(self.vectors, self._edges, self.scale, was, clusters, np.pad(self.kept[rows], (0, added)))

    @cached_property
    def _label_of(self) -> dict[Any, int]:
        return {name: label for label, name in enumerate(self.names)}

    @cached_property
    def _halves(self) -> np.ndarray:
        return half_squares(self.vectors)

    @cached_property
    def _edges(self) -> np.ndarray:
        return np.searchsorted(self.labels, np.arange(len(self.names) + 1))

    def check_width(self, features: np.ndarray, source: object) -> None:
        if features.shape[1] != self.vectors.shape[1]:
            raise UserError(
                f"The vectors of {source} have {features.shape[1]} dimensions and the gallery's "
                f"{self.vectors.shape[1]}. Embed both with one model."
            )

    def _unit_blocks(self, probes: np.ndarray, source: object) -> Iterator[np.ndarray]:
        probes = np.atleast_2d(probes)
        check_features(probes, source)
        self.check_width(probes, source)
        return (unit(probes[start : start + _AT_ONCE]) for start in range(0, len(probes), _AT_ONCE))

    def search(self, probes: np.ndarray, source: object = "probes") -> tuple[np.ndarray, np.ndarray]:
        """Each probe's nearest label and its distance. `source` names the probes in an error."""
        found = [nearest(self.vectors, block, self._halves) for block in self._unit_blocks(probes, source)]
        rows = np.concatenate([rows for rows, _ in found])
        return self.labels[rows], np.concatenate([distances for _, distances in found])

    def calibrate(self, fpir: float = DEFAULT_FPIR) -> float:
        """A threshold that aims to name at most the share `fpir` of strangers, estimated from the gallery's people."""
        if fpir not in self.thresholds:
            kept = self.kept if self.sampling.prunes or self.sampling.robust else None
            rows = calibration.held_out(self.sources, self.source_labels, kept, calibration.photos_needed(fpir))
            photos = unit(self.sources[rows])
            owners = self.source_labels[rows]
            self.thresholds[fpir] = calibration.calibrate(self.vectors, self.labels, photos, owners, fpir)
        return self.thresholds[fpir]

    def _limit(self, threshold: float | None, fpir: float) -> float:
        if threshold is None:
            return self.calibrate(fpir)
        if not threshold >= 0:
            raise UserError(f"{option('threshold', threshold)} is not a distance. Give one from 0 to 2.")
        return threshold

    def identify(
        self, probes: np.ndarray, threshold: float | None = None, fpir: float = DEFAULT_FPIR, source: object = "probes"
    ) -> tuple[list[Any], np.ndarray]:
        """Each probe's identity, or None unless its distance is strictly below the threshold, and that distance."""
        labels, distances = self.search(probes, source)
        known = distances < self._limit(threshold, fpir)
        return [self.names[label] if sure else None for label, sure in zip(labels, known, strict=True)], distances

    def rank(
        self,
        probes: np.ndarray,
        top: int = 5,
        *,
        threshold: float | None = None,
        fpir: float = DEFAULT_FPIR,
        source: object = "probes",
    ) -> list[Identified]:
        """As `identify`, with each probe's `top` nearest people."""
        if top < 1:
            raise UserError(f"{option('top', top)} asks for no candidate. Give 1 or more.")
        if top == 1:
            labels, distances = self.search(probes, source)
            found = [(labels[:, None], distances[:, None])]
        else:
            blocks = self._unit_blocks(probes, source)
            found = [nearest_people(self.vectors, self._halves, self._edges, block, top) for block in blocks]
        limit = self._limit(threshold, fpir)
        answers = []
        for people, distances in found:
            for labels, lengths, known in zip(
                people.tolist(), distances.tolist(), distances[:, 0] < limit, strict=True
            ):
                candidates = tuple(map(Candidate, (self.names[label] for label in labels), lengths))
                answers.append(Identified(candidates[0].identity if known else None, lengths[0], candidates))
        return answers

    def identify_faces(
        self,
        photo: np.ndarray | bytes,
        model: "ModelLike",
        *,
        top: int = 5,
        threshold: float | None = None,
        fpir: float = DEFAULT_FPIR,
    ) -> list[Identified]:
        """Every face of a photo, the main subject first, with its box, its `top` candidates and its name or None.

        `photo` is (H, W, 3) uint8 RGB, or the bytes of an image file. Open the model once, with `open_model`.
        """
        from insightface_cb.gallery.faces import faces_in_photo

        features, boxes = faces_in_photo(photo, model, self.model)
        if not boxes:
            return []
        answers = self.rank(features, top, threshold=threshold, fpir=fpir, source="the model")
        return [replace(answer, box=box) for answer, box in zip(answers, boxes, strict=True)]

    def to_faiss(self) -> Any:
        """An exact faiss index whose ids are positions in `names`. It takes unit probes, and squares its distances."""
        import faiss

        index = faiss.IndexIDMap(faiss.IndexFlatL2(self.vectors.shape[1]))
        index.add_with_ids(np.ascontiguousarray(self.vectors), self.labels.astype(np.int64))
        return index
