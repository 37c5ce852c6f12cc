"""`identify` for a SOURCE: an answer for each of its vectors, or for each photo."""

from dataclasses import dataclass
from typing import Any

from insightface_cb.data.crops import NO_FACE, Cropper
from insightface_cb.errors import UserError, option
from insightface_cb.faces import detection
from insightface_cb.gallery.admission import check_model
from insightface_cb.gallery.enrolment import FaceSource
from insightface_cb.gallery.faces import faces_in_files
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.snapshot import Box, Candidate, Identified, Status, check_width
from insightface_cb.models.embeddings import is_embeddings
from insightface_cb.models.usability import measure_usability
from insightface_cb.system.progress import note


@dataclass(frozen=True)
class ProbeAnswer:
    """One face of a probe, or why it gave none. Only a `known` one has an `identity`."""

    path: str
    status: Status
    identity: Any = None
    distance: float | None = None
    candidates: tuple[Candidate, ...] = ()
    box: Box | None = None  # None for embeddings and crops
    faces: int | None = None  # in the whole photo; None for embeddings
    error: str | None = None  # why it has no face, or an unusable one

    @classmethod
    def of(cls, path: str, face: Identified, box: Box | None = None, faces: int | None = None) -> "ProbeAnswer":
        return cls(path, face.status, face.identity, face.distance, face.candidates, box, faces, face.reason)


@dataclass(frozen=True)
class Identification:
    threshold: float
    answers: list[ProbeAnswer]  # in the probes' order, and a photo's subject before its other faces


def _calibrated(gallery: Gallery, fpir: float) -> float:
    header = gallery.header
    threshold = gallery.calibrate(fpir)
    if fpir not in header.thresholds:
        note(
            f"calibrated: a name needs a distance below {threshold:.4f}. The target is to name at most "
            f"{100 * fpir:g}% of strangers, in this gallery of {header.identities:,} people."
        )
    return threshold


def identify(
    gallery: Gallery, source: FaceSource, threshold: float | None, fpir: float, top: int, all_faces: bool
) -> Identification:
    header = gallery.header
    if is_embeddings(source.path):
        if all_faces:
            raise UserError(f"{source.path} holds one vector a photo. {option('all_faces', True)} needs the photos.")
        probes = source.embeddings(labelled=False)
        check_model(header.model, probes.model, source.path)
        check_width(header.width, probes.features, source.path)
        if threshold is None:
            _calibrated(gallery, fpir)
        limit, faces = gallery.answers(probes.features, top, threshold, fpir, source.path, usability=probes.usability)
        return Identification(limit, list(map(ProbeAnswer.of, probes.manifest.iter_paths(), faces)))

    embedder = source.embedder()
    check_model(header.model, embedder.fingerprint, source.path)
    manifest = source.listing(labelled=False)
    limit = _calibrated(gallery, fpir) if threshold is None else threshold  # or says why not, before the long work
    cropper = Cropper(manifest, detection.detect_all)
    found = faces_in_files(cropper, embedder, all_faces=all_faces)
    if not found.rows and NO_FACE not in cropper.failed.values():
        raise cropper.error("No image could be read")
    paths = list(manifest.iter_paths())
    answers = [(row, ProbeAnswer(paths[row], "no face", faces=0, error=why)) for row, why in cropper.failed.items()]
    if found.rows:
        usability = gallery.usability() or measure_usability(embedder)
        limit, faces = gallery.answers(found.features, top, threshold, fpir, source.path, usability=usability)
        for row, box, face in zip(found.rows, found.boxes, faces, strict=True):
            answers.append((row, ProbeAnswer.of(paths[row], face, box, int(found.counts[row]))))
    return Identification(limit, [answer for _, answer in sorted(answers, key=lambda pair: pair[0])])
