"""`audit`: what is wrong with a gallery or a training corpus."""

import shlex
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typing_extensions import Unpack

from insightface_cb.commands.arguments import SOURCE, OptionalModel
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError, option, some
from insightface_cb.options import INPUT, PATH, Option, checked
from insightface_cb.specs import Landmarks, ManifestOptions
from insightface_cb.system import outputs
from insightface_cb.system.files import AnyPath, as_path

if TYPE_CHECKING:
    import numpy as np

    from insightface_cb.gallery.audit.corrections import CheckedDecisions
    from insightface_cb.models.embeddings import Embeddings

KIND = "audit"


@dataclass(frozen=True)
class AuditResult:
    """The findings are those that the decisions left, worst first. findings.csv, in `folder`, names the photos."""

    folder: Path
    identities: int  # of the source, as are the images
    images: int
    kept: int
    failed: int  # photos that gave no face, and are not among `images`
    decisions: int
    same_person: list[tuple[str, str]]
    mixed_folders: list[str]
    contested: list[str]  # those of them in which nobody has the most photos
    wrong_photos: int
    unusable: int | None  # None if the vectors came without their model's check of faces
    near_duplicates: int
    photos_found: bool  # if not, the page has no faces, and kept.csv has the paths as the source lists them
    landmarks: Path | None  # the file that the photos were aligned by, which kept.csv does not carry


def _stored(source: Path, images: Path | None, reading: ManifestOptions) -> tuple["Embeddings", "np.ndarray | None"]:
    """Its vectors and, for a gallery, which of them the owner has confirmed."""
    from insightface_cb.data.paths import with_root
    from insightface_cb.gallery.enrolment import source_embeddings
    from insightface_cb.gallery.store.folder import is_gallery
    from insightface_cb.models.embeddings import read_embeddings

    confirmed = None
    if is_gallery(source):
        embeddings, confirmed = source_embeddings(source)
    else:
        embeddings = read_embeddings(source, **reading)
    return replace(embeddings, manifest=with_root(embeddings.manifest, images)), confirmed


def _write(
    embeddings: "Embeddings",
    decided: "CheckedDecisions | None",
    source: Path,
    stage: Path,
    out: Path,
    *,
    confirmed: "np.ndarray | None" = None,
    failed: int = 0,
) -> AuditResult:
    from insightface_cb.data.paths import anchored, at_hand
    from insightface_cb.formats.text import write_csv
    from insightface_cb.gallery.audit.findings import COLUMNS, find, table
    from insightface_cb.report.audit_page import audit_page

    manifest = anchored(embeddings.manifest)
    findings = find(replace(embeddings, manifest=manifest), decided, confirmed)
    corrected = findings.corrections.manifest
    write_csv(stage / "findings.csv", COLUMNS, table(findings))
    write_csv(stage / "kept.csv", ("identity", "path"), compress(corrected.rows(), findings.kept))
    page = audit_page(findings, manifest, source.absolute(), decided.decisions if decided else ())
    (stage / "audit.html").write_bytes(page)
    names = corrected.names
    return AuditResult(
        folder=out,
        identities=len(manifest.names),
        images=len(manifest),
        kept=int(findings.kept.sum()),
        failed=failed,
        decisions=len(decided.decisions) if decided else 0,
        same_person=[(names[pair.first], names[pair.second]) for pair in findings.examination.duplicates],
        mixed_folders=[names[mixed.label] for mixed in findings.mixed],
        contested=[names[mixed.label] for mixed in findings.mixed if mixed.contested],
        wrong_photos=len(findings.wrong),
        unusable=len(findings.unusable) if findings.checked_faces else None,
        near_duplicates=len(findings.copies),
        photos_found=at_hand(manifest),
        landmarks=manifest.landmark_file,
    )


@checked
def audit(
    source: Annotated[AnyPath, Option(f"embeddings or a gallery; or, with `model`, {SOURCE}", INPUT)],
    out: Annotated[AnyPath, Option("the folder for findings.csv, kept.csv and audit.html", PATH)],
    *,
    model: OptionalModel = None,
    images: Annotated[
        AnyPath | None,
        Option("where the paths of the embeddings or the list start", PATH, "DIR", flags=("--images", "--root")),
    ] = None,
    landmarks: Landmarks = None,
    decisions: Annotated[
        AnyPath | None, Option("a list of what to drop, keep, move and merge, as audit.html saves it", INPUT, "FILE")
    ] = None,
    **reading: Unpack[ManifestOptions],
) -> AuditResult:
    """Find wrong and unusable photos, duplicate and mixed identities, and near-duplicates. It changes no source."""
    from insightface_cb.data.reader import sampled_files
    from insightface_cb.data.sources import open_source
    from insightface_cb.faces import detection
    from insightface_cb.gallery.audit.corrections import check_decisions
    from insightface_cb.gallery.store.folder import is_gallery
    from insightface_cb.models.embedder import as_embedder
    from insightface_cb.models.embeddings import embed_source, is_embeddings

    source, out = as_path(source), as_path(out)
    root = None if images is None else as_path(images)
    file = None if decisions is None else as_path(decisions)
    outputs.check_replaceable(out, KIND, [source, *filter(None, [root, file])])
    if is_embeddings(source) or is_gallery(source):
        for name, value in {"model": model, "landmarks": landmarks}.items():
            if value is not None:
                raise UserError(f"{source} holds embeddings already. Leave out {option(name)}, or give the photos.")
        embeddings, confirmed = _stored(source, root, reading)
        decided = check_decisions(file, embeddings.manifest) if file else None
        with outputs.output_folder(out, KIND) as stage:
            return _write(embeddings, decided, source, stage, out, confirmed=confirmed)

    if model is None:
        raise UserError(f"{source} has no features.npy. Give an embeddings folder, or photos with {option('model')}.")
    listed = open_source(source, landmarks=landmarks, root=root, flat=True, **reading)
    decided = check_decisions(file, listed) if file else None
    embedder = as_embedder(model)
    with outputs.output_folder(out, KIND, sampled_files(listed)) as stage:
        (stage / "embeddings").mkdir()
        embeddings = embed_source(listed, embedder, detection.detect, stage / "embeddings", out / "embeddings")
        return _write(embeddings, decided, source, stage, out, failed=len(listed) - len(embeddings.manifest))


def _counted(what: str, items: list[str]) -> str:
    return f"  {what}: {len(items):,}" + (f" ({some(items)})" if items else "")


def _next_step(result: AuditResult) -> str:
    if not result.photos_found:
        return "The photos were not found. Give --images for faces on the page, and for a kept.csv that `pack` takes."
    words = ["insightface-cb", "pack", str(result.folder / "kept.csv"), "cleaned"]
    if result.landmarks:
        words += ["--landmarks", str(result.landmarks)]
    return f"To pack the kept photos: {shlex.join(words)}"


@command(
    audit,
    "audit",
    "find wrong and unusable photos, duplicate and mixed identities, and near-duplicates",
    "photos audit --model model",
)
def _audit(call: Call[AuditResult]) -> Answer:
    result = call()
    decided = f" after {result.decisions:,} decisions" if result.decisions else ""
    unusable = "not checked; that needs the photos and --model"
    if result.unusable is not None:
        unusable = f"{result.unusable:,}"
    lines = [
        f"{result.images:,} photos of {result.identities:,} identities; {result.kept:,} kept{decided}",
        _counted("one person under two names", [" = ".join(pair) for pair in result.same_person]),
        _counted("mixed identities", result.mixed_folders),
        _counted("of those, contested", result.contested),
        f"  photos that are probably someone else: {result.wrong_photos:,}",
        f"  photos that the model cannot read: {unusable}",
        f"  near-duplicates: {result.near_duplicates:,}",
        f"{result.folder / 'audit.html'} shows the worst, and findings.csv beside it lists all.",
        "Tick your decisions on that page, save them, and give the file to --decisions or to `gallery apply`.",
        _next_step(result),
    ]
    paths = {"folder": str(result.folder), "landmarks": result.landmarks and str(result.landmarks)}
    return asdict(result) | paths, "\n".join(lines)
