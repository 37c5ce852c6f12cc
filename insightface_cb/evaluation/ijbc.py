"""IJB-C in InsightFace's layout: `loose_crop/` and `meta/`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from insightface_cb.data.landmark_files import read_landmarks
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import fingerprint
from insightface_cb.errors import UserError
from insightface_cb.evaluation import Scores, nearby
from insightface_cb.evaluation.feature_cache import cached_features, check_images
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import text
from insightface_cb.metrics.identification import cmc, pair_scores, pool_templates, search_gallery
from insightface_cb.metrics.intervals import clustered
from insightface_cb.metrics.open_set import OpenSet
from insightface_cb.metrics.verification import Roc, check_pairs
from insightface_cb.models.embeddings import Embedder
from insightface_cb.system.files import digest, digest_files

FACES, MEDIA, PAIRS = "ijbc_name_5pts_score.txt", "ijbc_face_tid_mid.txt", "ijbc_template_pair_label.txt"
G1, G2, PROBES = "ijbc_1N_gallery_G1.csv", "ijbc_1N_gallery_G2.csv", "ijbc_1N_probe_mixed.csv"
FARS, FPIRS, RANKS, PAPER_FAR = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1), (0.01, 0.1), (1, 5, 10), 1e-4


def read_subjects(path: Path) -> np.ndarray:
    """Rows of (template, subject), one for each template."""

    def parse(fields: list[str]) -> tuple[int, int]:
        template, subject = text.exactly(fields[:2], 2)
        return text.integer(template), text.integer(subject)

    rows = text.read_rows(path, "a template id and a subject id", parse, [("templateid",), ("subjectid",)])
    table = np.array(sorted(set(rows)), np.int64).reshape(-1, 2)
    if not len(table) or (np.diff(table[:, 0]) == 0).any():
        raise UserError(f"{path} is empty, or gives a template two subjects. Download it again.")
    return table


@dataclass(frozen=True)
class IjbcScores:
    """In percent. None stands for a rate that the data cannot resolve. Ranks and TPIRs need the 1:N lists."""

    images: int
    images_left_out: int  # their landmarks are empty or lie outside them
    tar_at_far: dict[float, float | None]
    rank: dict[int, float]  # in G1 and G2 together
    tpir_at_fpir: dict[float, float | None]  # the mean of G1 and G2
    leakage: Leakage


@dataclass(frozen=True)
class IjbcResult:
    images: int
    images_left_out: int
    roc: Roc
    genuine_templates: np.ndarray  # the first template of each genuine pair
    ranks: np.ndarray  # of each probe's mate in the merged gallery; empty without the 1:N lists
    subjects: np.ndarray
    open_sets: list[OpenSet]

    def _tpir(self, fpir: float) -> float | None:
        misses = [gallery.fnir(fpir) for gallery in self.open_sets]
        return None if None in misses else float(100 * (1 - np.array(misses).mean()))

    def summary(self, leakage: Leakage) -> IjbcScores:
        tar_at_far = {far: self.roc.tar(far) for far in FARS}
        if not len(self.ranks):
            return IjbcScores(self.images, self.images_left_out, tar_at_far, {}, {}, leakage)
        rank = {k: float(100 * (self.ranks <= k).mean()) for k in RANKS}
        tpir_at_fpir = {fpir: self._tpir(fpir) for fpir in FPIRS}
        return IjbcScores(self.images, self.images_left_out, tar_at_far, rank, tpir_at_fpir, leakage)


class Ijbc:
    def __init__(self, folder: Path) -> None:
        faces = next((path for path in nearby(folder) if path.name == FACES), None)
        if faces is None:
            raise UserError(f"{folder} holds no {FACES}. Give InsightFace's IJBC folder, with loose_crop/ and meta/.")
        self.meta = faces.parent
        names, points, self.quality = read_landmarks(faces)
        listed = Manifest.from_rows((("", name) for name in names), self.meta.resolve().parent / "loose_crop")
        self.manifest = replace(listed, landmarks=points)

        def parse(fields: list[str]) -> list[int]:
            return [text.integer(field) for field in text.exactly(fields, 3)[1:]]

        rows = text.read_rows(self.meta / MEDIA, "a file, a template id and a media id", parse)
        table = np.fromiter(rows, np.dtype((np.int64, 2)))
        if len(table) != len(names):
            raise UserError(
                f"{self.meta / MEDIA} has {len(table):,} rows and {FACES} {len(names):,}. They go line by line."
            )
        self.template_ids, self.templates = np.unique(table[:, 0], return_inverse=True)
        self.media = np.unique(table[:, 1], return_inverse=True)[1]
        lists = [self.meta / name for name in (G1, G2, PROBES)]
        self.lists = lists if any(path.exists() for path in lists) else []
        for path in (self.meta / PAIRS, *self.lists):
            if not path.is_file():
                raise UserError(f"{path} is missing. Restore it from InsightFace's IJB-C download.")

    def fingerprint(self, cache: Path | None = None) -> str:
        return digest(
            [
                fingerprint(self.manifest, cache),
                digest_files([self.meta / n for n in (FACES, MEDIA, PAIRS)] + self.lists),
            ]
        )

    def needs_alignment(self) -> bool:
        return True

    def hashes(self, detector: Detector, cache: Path) -> np.ndarray:
        return check_images(self.manifest, detector, cache).hashes

    def counts(self) -> dict[str, int]:
        return {"images": len(self.manifest)}

    def people(self) -> list[str]:
        return []

    def _rows(self, templates: np.ndarray, source: Path) -> np.ndarray:
        highest = int(self.template_ids[-1])
        if highest < 1 << 24:  # a table is many times faster than searching, and real ids are this small
            table = np.zeros(highest + 1, np.int32)
            table[self.template_ids] = np.arange(len(self.template_ids))
            rows = table.take(templates, mode="clip")
        else:
            rows = np.searchsorted(self.template_ids, templates).clip(max=len(self.template_ids) - 1)
        unknown = templates[self.template_ids[rows] != templates]
        if len(unknown):
            raise UserError(
                f"{source} names template {unknown[0]}, which has no image in {MEDIA}. Download both again."
            )
        return rows

    def evaluate(self, features: np.ndarray, left_out: Sequence[int] = ()) -> IjbcResult:
        """`features` has a row for each line of the image list, not normalised, and zeros for the rows `left_out`."""
        media = self.media.copy()
        media[list(left_out)] = media.max() + 1  # or their zeros would lower the mean of their medium
        vectors = pool_templates(features, self.templates, media, self.quality)
        pairs = text.read_integers(self.meta / PAIRS, "two template ids, then 1 or 0", 3)
        same = pairs[:, 2] == 1
        check_pairs(same, self.meta / PAIRS)
        scores = pair_scores(vectors, *(self._rows(pairs[:, side], self.meta / PAIRS) for side in (0, 1)))
        roc = Roc.from_scores(scores[same], scores[~same])
        genuine = pairs[same, 0]
        if not self.lists:
            return IjbcResult(len(media), len(left_out), roc, genuine, np.empty(0), np.empty(0), [])
        tables = [read_subjects(path) for path in self.lists]
        *galleries, (probes, subjects) = [
            (vectors[self._rows(table[:, 0], path)], table[:, 1])
            for table, path in zip(tables, self.lists, strict=True)
        ]
        merged = search_gallery(probes, subjects, *map(np.concatenate, zip(*galleries, strict=True)))
        if not merged.rank.all():
            raise UserError(
                f"{self.lists[2]}: subject {subjects[merged.rank.argmin()]} is in neither gallery. Check the lists."
            )
        searches = [search_gallery(probes, subjects, *gallery) for gallery in galleries]
        open_sets = [OpenSet(-s.mate[s.rank > 0], s.rank[s.rank > 0] == 1, -s.best[s.rank == 0]) for s in searches]
        return IjbcResult(len(media), len(left_out), roc, genuine, merged.rank, subjects, open_sets)

    def check_lists(self) -> None:
        """Go through both protocols with made-up vectors, which takes seconds, where embedding takes hours."""
        self.evaluate(np.ones((len(self.manifest), 1), np.float32))

    def prepare(self, detector: Detector, cache: Path) -> list[str]:
        self.check_lists()
        left_out = check_images(self.manifest, detector, cache).faceless
        if not left_out:
            return []
        return [f"IJB-C: {left_out:,} of {len(self.manifest):,} images are left out for unusable landmarks."]

    def run(self, embedder: Embedder, detector: Detector, cache: Path) -> IjbcResult:
        return self.evaluate(*cached_features(self.manifest, embedder, detector, cache))

    def scores(self, embedder: Embedder, detector: Detector, cache: Path) -> Scores:
        result = self.run(embedder, detector, cache)
        accepted = result.roc.accepted(PAPER_FAR)
        scores = {
            "ijbc_ver": np.empty(0) if accepted is None else 100 * clustered(accepted, result.genuine_templates),
            "curve:ijbc_roc": result.roc.curve(),
        }
        if len(result.ranks):
            scores["ijbc_id"] = 100 * clustered(result.ranks == 1, result.subjects)
            scores["curve:ijbc_cmc"] = cmc(result.ranks, 100)
        return scores
