"""Ten-fold verification on a `.bin`, or on a pair list and its images."""

import os
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from insightface_cb.data.crops import Cropper
from insightface_cb.data.image_hashes import image_hash
from insightface_cb.data.reader import fingerprint
from insightface_cb.errors import UserError, option
from insightface_cb.evaluation import Scores, needs_alignment
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.evaluation.pair_images import PairImages, images_of_bin, images_of_list
from insightface_cb.evaluation.pair_lists import PairList, read_pairs
from insightface_cb.faces import detection
from insightface_cb.faces.alignment import ALIGNMENT_VERSION
from insightface_cb.faces.crop_check import SAMPLE, looks_aligned
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import images
from insightface_cb.formats.binfile import read_bin
from insightface_cb.metrics.intervals import clustered
from insightface_cb.metrics.vectors import unit
from insightface_cb.metrics.verification import TenFold, check_pairs, ten_fold
from insightface_cb.models.embeddings import Embedder, Embeddings, read_embeddings
from insightface_cb.models.row_records import history_of, read_trained_rows
from insightface_cb.system.files import atomic_file, digest, digest_files, locked
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import Progress
from insightface_cb.system.threads import in_threads

_BATCH = 32


def _distances(vectors: np.ndarray) -> np.ndarray:
    vectors = unit(vectors).astype(np.float64)
    return ((vectors[0::2] - vectors[1::2]) ** 2).sum(axis=1)


def linked_groups(people: list[str]) -> np.ndarray:
    """A number for each pair, such that pairs with different numbers share no one. `people` has two for each pair."""
    names, labels = np.unique(np.array(people, object), return_inverse=True)
    first, second = labels[0::2], labels[1::2]
    links = coo_matrix((np.ones(len(first)), (first, second)), (len(names), len(names)))
    return connected_components(links, directed=False)[1][first]


def _save_crops(path: Path, crops: list[bytes]) -> None:
    with atomic_file(path) as file:
        np.savez(file, data=np.frombuffer(b"".join(crops), np.uint8), sizes=[len(crop) for crop in crops])


def _load_crops(path: Path) -> list[bytes]:
    with np.load(path) as archive:
        return [part.tobytes() for part in np.split(archive["data"], archive["sizes"].cumsum()[:-1])]


class PairSet:
    """`path` is a `.bin`, a pair list, a folder of `split`, or CFP's `Split/FF` or `Split/FP`."""

    def __init__(self, name: str, path: Path, image_folder: Path | None = None, landmarks: Path | None = None) -> None:
        self.name, self.path, self._folder, self._landmarks = name, path, image_folder, landmarks
        self.listed: PairList | None = None
        self._crops: list[bytes] = []
        if path.suffix.lower() == ".bin" and not path.is_dir():
            self._encoded, self.same = read_bin(path)
        else:
            self.listed = read_pairs(path)
            self.same = self.listed.same
        check_pairs(self.same, path)

    @cached_property
    def _images(self) -> PairImages:
        if self.listed is None:
            return images_of_bin(self.path, self._encoded)
        return images_of_list(self.listed, self._folder, self._landmarks)

    @cached_property
    def _groups(self) -> np.ndarray | None:
        """The independent groups of pairs that `split` makes. In a published list, nearly everyone is linked."""
        return linked_groups(self.listed.people) if self.listed and self.listed.root else None

    def fingerprint(self, cache: Path | None = None) -> str:
        if self.listed is None:
            return digest_files([self.path])
        parts = [fingerprint(self._images.reader.manifest, cache), self._images.rows.tolist(), self.same.tolist()]
        if self._groups is not None:
            parts.append(self._groups.tolist())
        return digest(parts)

    def needs_alignment(self) -> bool:
        return needs_alignment(self._images.reader)

    def counts(self) -> dict[str, int]:
        return {"pairs": len(self.same)}

    def people(self) -> list[str]:
        return sorted(set(self.listed.people)) if self.listed else []

    def _align(self, detector: Detector) -> list[bytes]:
        """Each distinct image's crop, encoded without further loss."""
        reader = self._images.reader
        cropper = Cropper(reader.manifest, detector, reader)
        progress = Progress(f"preparing {self.name}", len(reader.manifest))
        encoded = []
        for crops in cropper.batches(np.arange(len(reader.manifest))):
            encoded += [crop.original or images.encode(crop.pixels, ".png") for crop in crops]
            progress.advance(len(crops))
        if cropper.failed:
            error = cropper.error(f"{len(cropper.failed):,} images of {self.path} give no aligned crop")
            raise UserError(
                f"{error} Every pair must be scored: give aligned crops, or give `verify` {option('landmarks')}."
            )
        landmarks = reader.manifest.landmark_file
        if landmarks and not looks_aligned(list(map(images.decode, encoded[:: len(encoded) // SAMPLE + 1]))):
            raise UserError(
                f"The landmarks in {landmarks} do not lie on the faces in {reader.manifest.root}. "
                f"Give `verify` the images that they belong to with {option('images')}, or other {option('landmarks')}."
            )
        return encoded

    def _align_once(self, detector: Detector, cache: Path) -> list[bytes]:
        path = cache / f"crops-{digest([ALIGNMENT_VERSION, self.fingerprint(cache)])}.npz"
        with locked(path):
            if not path.exists():
                _save_crops(path, self._align(detector))
        return _load_crops(path)

    def prepare(self, detector: Detector, cache: Path | None = None) -> list[str]:
        if not self._crops:
            self._crops = self._align_once(detector, cache) if cache else self._align(detector)
        return []

    def hashes(self, detector: Detector, cache: Path | None = None) -> np.ndarray:
        self.prepare(detector, cache)
        return np.stack([image_hash(images.decode(data)) for data in self._crops])

    def vectors(self, embedder: Embedder, detector: Detector) -> np.ndarray:
        """For each pair's first and second image in turn."""
        self.prepare(detector)

        def decode(start: int) -> np.ndarray:
            return np.stack([images.decode(data) for data in self._crops[start : start + _BATCH]])

        progress = Progress(f"embedding {self.name}", len(self._crops))
        parts = []
        for batch in in_threads(decode, range(0, len(self._crops), _BATCH), cores()):
            parts.append(embedder(batch))
            progress.advance(len(batch))
        vectors = np.concatenate(parts)
        finite = np.isfinite(vectors).all(axis=1)
        if not finite.all():
            where = self._images.reader.where(int(finite.argmin()))
            raise UserError(f"The model gives NaN for {where}. Check its weights.")
        return vectors[self._images.rows]

    def distances(self, embedder: Embedder, detector: Detector) -> np.ndarray:
        """Each pair's squared distance between unit vectors."""
        return _distances(self.vectors(embedder, detector))

    def rows_in(self, embeddings: Embeddings, folder: Path) -> np.ndarray:
        """For each pair's first and second image in turn, its row among the embeddings of `folder`."""
        if self.listed is None:
            raise UserError(
                f"{self.path} has no image names to look up in {folder}. Give {option('model')}, or a pair list."
            )
        paths = embeddings.manifest.iter_paths()
        if self.listed.leads_elsewhere:
            paths = (os.path.join(embeddings.manifest.root, path) for path in paths)
        return self.listed.locate(paths, folder)

    def verify(self, embedder: Embedder, detector: Detector) -> TenFold:
        return ten_fold(self.distances(embedder, detector), self.same)

    def scores(self, embedder: Embedder, detector: Detector, cache: Path) -> Scores:
        self.prepare(detector, cache)
        result = self.verify(embedder, detector)
        items = result.correct if self._groups is None else clustered(result.correct, self._groups)
        # Folds of unequal size put the mean of folds a hair off the mean of pairs.
        return {self.name: 100.0 * items + (result.accuracy - 100 * items.mean())}


def measure_with_model(
    sets: list[PairSet], embedder: Embedder, *, allow_overlap: bool
) -> list[tuple[np.ndarray, Leakage]]:
    """Each set's distances and leakage. A fault in the last set shows before the first is embedded."""
    history = history_of(embedder)
    leakages = []
    for pairs in sets:
        pairs.prepare(detection.detect)
        leakages.append(Leakage.of(history, partial(pairs.hashes, detection.detect)))
        leakages[-1].check(pairs.path, allow_overlap=allow_overlap)
    return [
        (pairs.distances(embedder, detection.detect), leakage) for pairs, leakage in zip(sets, leakages, strict=True)
    ]


def measure_with_embeddings(
    sets: list[PairSet], folder: Path, *, allow_overlap: bool
) -> list[tuple[np.ndarray, Leakage]]:
    """The same from stored embeddings, which know whether their model was trained on them."""
    embeddings = read_embeddings(folder, labelled=False)
    trained, gap = read_trained_rows(folder, len(embeddings.manifest))
    measured = []
    for pairs in sets:
        rows = pairs.rows_in(embeddings, folder)
        distinct = np.unique(rows)
        leakage = Leakage(None if trained is None else int(trained[distinct].sum()), gap, len(distinct))
        leakage.check(pairs.path, allow_overlap=allow_overlap)
        measured.append((_distances(embeddings.features[rows]), leakage))
    return measured
