"""MegaFace challenge 1 without the devkit: FaceScrub's probes among up to a million distractors."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader, fingerprint
from insightface_cb.errors import UserError
from insightface_cb.evaluation import Scores, nearby, needs_alignment
from insightface_cb.evaluation.feature_cache import cached_features, check_images
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import text
from insightface_cb.metrics.identification import Distracted, among_distractors, cmc
from insightface_cb.metrics.intervals import clustered
from insightface_cb.metrics.vectors import group_sums, unit
from insightface_cb.models.embeddings import Embedder
from insightface_cb.system.files import digest, read_json
from insightface_cb.system.progress import Progress

PROBE_LISTS = ("facescrub_features_list.json", "facescrub_lst")
DISTRACTOR_LISTS = ("megaface_features_list.json_1000000_1", "megaface_lst")
PROBE_NOISE, DISTRACTOR_NOISE = "facescrub_noises.txt", "megaface_noises.txt"
FARS, RANKS, PAPER_FAR = (1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3), (1, 10, 100, 1000), 1e-6
MAX_PROBES = 20_000  # the challenge has 3,530
DISTRACTORS = 1_000_000  # the protocol's; the data set has 1,027,060


def read_paths(path: Path) -> list[str]:
    """A list of images, one to a line, or the second of tab-separated fields. It may have comments, or be empty."""

    def parse(fields: list[str]) -> str:
        if not any(map(text.is_image, fields)):
            raise ValueError("it names no image")
        return text.canonical_path(fields[1] if len(fields) > 1 and text.is_image(fields[1]) else fields[0])

    return list(text.read_rows(path, "an image's path", parse, spaces=False))


def _read_list(path: Path, folders: list[Path]) -> Manifest:
    if ".json" in path.name:
        listed = read_json(path)
        paths, ids = listed.get("path", []), listed.get("id")
    else:
        paths, ids = read_paths(path), None
    if not paths or (ids and len(ids) != len(paths)):
        raise UserError(f"{path} lists no images, or not as many ids as paths. Download it again.")
    root = next((folder for folder in folders if (folder / paths[0]).is_file()), None)
    if root is None:
        raise UserError(f"{path} lists {paths[0]}, which is in no folder near it. Put the images beside the lists.")
    if path.name not in PROBE_LISTS:
        return Manifest.from_rows((("", name) for name in paths), root)
    people = map(str, ids) if ids else (name.rpartition("/")[0] for name in paths)
    return Manifest.from_rows(zip(people, paths, strict=True), root)


def _probe_key(path: str) -> str:
    """Noisy probes are listed by bare name, with underscores, and perhaps as another format."""
    return PurePosixPath(path).stem.replace(" ", "_")


def _among(manifest: Manifest, noise_list: Path, key: Callable[[str], str]) -> np.ndarray:
    listed = set(map(key, read_paths(noise_list)))
    return np.array([key(path) in listed for path in manifest.iter_paths()])


@dataclass(frozen=True)
class MegaFaceCounts:
    probes: int
    distractors: int  # those that were scored
    distractors_listed: int
    noisy_probes: int
    noisy_distractors: int
    probes_without_a_face: int
    distractors_without_a_face: int


@dataclass(frozen=True)
class MegaFaceScores:
    """In percent. None stands for a rate that the data cannot resolve."""

    cleaned: bool
    counts: MegaFaceCounts
    rank: dict[int, float]
    tar_at_far: dict[float, float | None]
    leakage: Leakage


@dataclass(frozen=True)
class MegaFaceResult:
    found: Distracted
    counts: MegaFaceCounts
    cleaned: bool

    def summary(self, leakage: Leakage) -> MegaFaceScores:
        rank = {k: float(100 * (self.found.rank <= k).mean()) for k in RANKS}
        tar_at_far = {far: self.found.roc.tar(far) for far in FARS}
        return MegaFaceScores(self.cleaned, self.counts, rank, tar_at_far, leakage)


class MegaFace:
    """`folder` holds the devkit's lists or InsightFace's, the images and, for `cleaned`, InsightFace's noise lists."""

    def __init__(self, folder: Path, *, cleaned: bool = False) -> None:
        near = list(nearby(folder))
        folders = [folder, *(path for path in near if path.is_dir())]

        def find(*names: str) -> Path:
            found = next((path for name in names for path in near if path.name == name), None)
            if found is None:
                raise UserError(f"{folder} holds no {' or '.join(names)}. Put it there.")
            return found

        self.probes = _read_list(find(*PROBE_LISTS), folders)
        self.distractors = _read_list(find(*DISTRACTOR_LISTS), folders)
        self._listed = len(self.distractors)
        if self._listed > DISTRACTORS:
            self.distractors = self.distractors.take(np.arange(DISTRACTORS))
        if len(self.probes) > MAX_PROBES or self.probes.counts().max() < 2:
            raise UserError(
                f"{find(*PROBE_LISTS)} must list at most {MAX_PROBES:,} probes, with several of a person. "
                f"Put the devkit's {PROBE_LISTS[0]} in {folder}."
            )
        self.cleaned = cleaned
        self._noisy_probes = np.zeros(len(self.probes), bool)
        self._noisy_distractors = np.zeros(len(self.distractors), bool)
        if cleaned:
            self._noisy_probes = _among(self.probes, find(PROBE_NOISE), _probe_key)
            self._noisy_distractors = _among(self.distractors, find(DISTRACTOR_NOISE), text.stem)

    def fingerprint(self, cache: Path | None = None) -> str:
        noisy = [np.flatnonzero(rows).tolist() for rows in (self._noisy_probes, self._noisy_distractors)]
        return digest([fingerprint(self.probes, cache), fingerprint(self.distractors, cache), noisy])

    def needs_alignment(self) -> bool:
        return any(needs_alignment(ImageReader(images)) for images in (self.probes, self.distractors))

    def hashes(self, detector: Detector, cache: Path) -> np.ndarray:
        probes = check_images(self.probes, detector, cache).hashes
        distractors = check_images(self.distractors, detector, cache).hashes
        return np.concatenate([probes[~self._noisy_probes], distractors[~self._noisy_distractors]])

    def counts(self) -> dict[str, int]:
        return {"probes": len(self.probes), "distractors": len(self.distractors)}

    def people(self) -> list[str]:
        return self.probes.names

    def evaluate(self, probes: np.ndarray, distractors: np.ndarray, faceless: list[int]) -> MegaFaceResult:
        """Cleaning is InsightFace's: a noisy distractor goes, and a noisy probe becomes its person's clean mean."""
        probes = unit(probes)
        people = self.probes.labels
        noisy = self._noisy_probes
        faceless_probes = int((~probes.any(axis=1)).sum())
        probes[noisy] = unit(group_sums(probes, people, len(self.probes.names), ~noisy))[people[noisy]]
        keep = ~self._noisy_distractors
        keep[faceless] = False
        if not keep.any():
            raise UserError(
                f"No distractor in {self.distractors.root} is left to score. Check the images and the lists."
            )
        progress = Progress("scoring", int(keep.sum()), unit="distractors")
        found = among_distractors(probes, people, distractors, keep, advance=progress.advance)
        counts = MegaFaceCounts(
            probes=len(probes),
            distractors=int(keep.sum()),
            distractors_listed=self._listed,
            noisy_probes=int(noisy.sum()),
            noisy_distractors=int(self._noisy_distractors.sum()),
            probes_without_a_face=faceless_probes,
            distractors_without_a_face=len(faceless),
        )
        return MegaFaceResult(found, counts, self.cleaned)

    def prepare(self, detector: Detector, cache: Path) -> list[str]:
        notes = []
        if self._listed > len(self.distractors):
            notes.append(
                f"MegaFace: the first {len(self.distractors):,} of {self._listed:,} distractors are scored. "
                f"The devkit's own choice is in its {DISTRACTOR_LISTS[0]}."
            )
        probes = check_images(self.probes, detector, cache).faceless
        distractors = check_images(self.distractors, detector, cache).faceless
        if probes or distractors:
            notes.append(
                f"MegaFace: no face was found in {probes:,} probes, which count as misses, "
                f"and in {distractors:,} distractors, which are left out."
            )
        return notes

    def features(self, embedder: Embedder, detector: Detector, cache: Path) -> tuple[np.ndarray, np.ndarray, list[int]]:
        probes, _ = cached_features(self.probes, embedder, detector, cache)
        return probes, *cached_features(self.distractors, embedder, detector, cache)

    def write_devkit_features(self, probes: np.ndarray, distractors: np.ndarray, folder: Path, ending: str) -> None:
        """`facescrub/<path><ending>` and `megaface/<path><ending>`: each a unit vector as an OpenCV matrix."""
        for name, manifest, features in (
            ("facescrub", self.probes, probes),
            ("megaface", self.distractors, distractors),
        ):
            header = struct.pack("<4i", features.shape[1], 1, 4, 5)
            for row, path in enumerate(manifest.iter_paths()):
                relative = PurePosixPath(path + ending)
                if relative.is_absolute() or ".." in relative.parts:
                    raise UserError(f"{relative} would be written outside the output folder. Fix the {name} list.")
                file = folder / name / relative
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(header + unit(features[row : row + 1]).astype("<f4").tobytes())

    def scores(self, embedder: Embedder, detector: Detector, cache: Path) -> Scores:
        found = self.evaluate(*self.features(embedder, detector, cache)).found
        people, accepted = self.probes.labels[found.probe], found.roc.accepted(PAPER_FAR)
        return {
            "megaface_id": 100 * clustered(found.rank == 1, people),
            "megaface_ver": np.empty(0) if accepted is None else 100 * clustered(accepted, people),
            "curve:megaface_cmc": cmc(found.rank, found.max_rank),
            "curve:megaface_roc": found.roc.curve(),
        }
