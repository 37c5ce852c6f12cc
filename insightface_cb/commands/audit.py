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
from insightface_cb.options import (
    PATH,
    Option,
    checked,
)
from insightface_cb.specs import Landmarks, ManifestOptions
from insightface_cb.system import outputs
from insightface_cb.system.files import AnyPath, as_path

if TYPE_CHECKING:
    from insightface_cb.data.manifest import Manifest
    from insightface_cb.models.embeddings import Embeddings

KIND = "audit"


@dataclass(frozen=True)
class AuditResult:
    """The lists are worst first. findings.csv, in `folder`, names the photos."""

    folder: Path
    identities: int
    images: int
    kept: int
    failed: int  # photos that gave no face, and are not among `images`
    same_person: list[tuple[str, str]]
    mixed_folders: list[str]
    wrong_photos: int
    near_duplicates: int
    photos_found: bool  # if not, the page has no faces, and kept.csv has the paths as the source lists them
    landmarks: Path | None  # the file that the photos were aligned by, which kept.csv does not carry


def _stored_embeddings(source: Path, images: Path | None, reading: ManifestOptions) -> "Embeddings":
    from insightface_cb.data.anchoring import at_hand
    from insightface_cb.models.embeddings import is_embeddings, read_embeddings

    if is_embeddings(source / "source") and (source / "source" / "state.npy").is_file():  # a gallery
        source = source / "source"
    embeddings = read_embeddings(source, **reading)
    if images is None:
        return embeddings
    manifest = replace(embeddings.manifest, root=images)
    if not at_hand(manifest):
        raise UserError(
            f"{images} does not hold the photos that {source / 'manifest.csv'} lists, such as "
            f"{manifest.paths[0].as_py()!r}. Give {option('images')} the folder where those paths start."
        )
    return replace(embeddings, manifest=manifest)


def _write(embeddings: "Embeddings", listed: "Manifest", source: Path, stage: Path, out: Path) -> AuditResult:
    """`listed` has also the photos that gave no vector."""
    from insightface_cb.data.anchoring import anchored, at_hand
    from insightface_cb.formats.text import write_csv
    from insightface_cb.gallery.audit.examining import examine
    from insightface_cb.gallery.audit.findings import COLUMNS, find, table
    from insightface_cb.report.audit_page import audit_page

    manifest = anchored(embeddings.manifest)
    examined = examine(embeddings.features, manifest.labels)
    findings = find(examined, embeddings.features)
    write_csv(stage / "findings.csv", COLUMNS, table(findings, manifest))
    write_csv(stage / "kept.csv", ("identity", "path"), compress(manifest.rows(), examined.kept))
    (stage / "audit.html").write_bytes(audit_page(findings, manifest, source.absolute()))
    names = manifest.names
    return AuditResult(
        folder=out,
        identities=len(names),
        images=len(manifest),
        kept=int(examined.kept.sum()),
        failed=len(listed) - len(manifest),
        same_person=[(names[double.first], names[double.second]) for double in examined.doubles],
        mixed_folders=[names[folder.label] for folder in findings.mixed],
        wrong_photos=len(findings.wrong),
        near_duplicates=len(findings.copies),
        photos_found=at_hand(manifest),
        landmarks=manifest.landmark_file,
    )


@checked
def audit(
    source: Annotated[AnyPath, Option(f"embeddings or a gallery; or, with `model`, {SOURCE}", PATH)],
    out: Annotated[AnyPath, Option("the folder for findings.csv, kept.csv and audit.html", PATH)],
    *,
    model: OptionalModel = None,
    images: Annotated[
        AnyPath | None,
        Option("where the paths of the embeddings or the list start", PATH, "DIR", flags=("--images", "--root")),
    ] = None,
    landmarks: Landmarks = None,
    **reading: Unpack[ManifestOptions],
) -> AuditResult:
    """Find wrong photos, people under two names, mixed folders and near-duplicates. The source stays as it is."""
    from insightface_cb.data.reader import sampled_files
    from insightface_cb.data.sources import open_source
    from insightface_cb.faces import detection
    from insightface_cb.models.embedder import as_embedder
    from insightface_cb.models.embeddings import embed_source, is_embeddings

    source, out = as_path(source), as_path(out)
    root = None if images is None else as_path(images)
    outputs.check_replaceable(out, KIND, [source, *filter(None, [root])])
    if is_embeddings(source):
        for name, value in {"model": model, "landmarks": landmarks}.items():
            if value is not None:
                raise UserError(f"{source} holds embeddings already. Leave out {option(name)}, or give the photos.")
        embeddings = _stored_embeddings(source, root, reading)
        with outputs.output_folder(out, KIND) as stage:
            return _write(embeddings, embeddings.manifest, source, stage, out)

    if model is None:
        problem = "has no features.npy" if source.exists() else "does not exist"
        raise UserError(f"{source} {problem}. Give an embeddings folder, or photos with {option('model')}.")
    listed = open_source(source, landmarks=landmarks, root=root, flat=True, **reading)
    embedder = as_embedder(model)
    with outputs.output_folder(out, KIND, sampled_files(listed)) as stage:
        (stage / "embeddings").mkdir()
        embeddings = embed_source(listed, embedder, detection.detect, stage / "embeddings", out / "embeddings")
        return _write(embeddings, listed, source, stage, out)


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
    "find wrong photos, people under two names, mixed folders and near-duplicates",
    "photos audit --model model",
)
def _audit(call: Call[AuditResult]) -> Answer:
    result = call()
    lines = [
        f"{result.images:,} photos of {result.identities:,} identities; {result.kept:,} kept",
        _counted("one person under two names", [" = ".join(pair) for pair in result.same_person]),
        _counted("mixed folders", result.mixed_folders),
        f"  photos that are probably someone else: {result.wrong_photos:,}",
        f"  near-duplicates: {result.near_duplicates:,}",
        f"{result.folder / 'audit.html'} shows the worst, and findings.csv beside it lists all.",
        _next_step(result),
    ]
    paths = {"folder": str(result.folder), "landmarks": result.landmarks and str(result.landmarks)}
    return asdict(result) | paths, "\n".join(lines)
