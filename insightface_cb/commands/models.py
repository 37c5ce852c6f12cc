"""Models: `embed` and `export`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typing_extensions import Unpack

from insightface_cb.commands.arguments import Model, Source
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError
from insightface_cb.options import PATH, Option, checked
from insightface_cb.specs import SourceOptions
from insightface_cb.system import files, outputs
from insightface_cb.system.files import AnyPath, as_path

if TYPE_CHECKING:
    from insightface_cb.models.embeddings import Embeddings


@dataclass(frozen=True)
class Embedded:
    path: Path
    embeddings: "Embeddings" = field(repr=False)  # `.features`, memory-mapped, and their `.manifest`
    images: int
    dimensions: int
    failed: int
    model: str  # its fingerprint


@dataclass(frozen=True)
class Exported:
    path: Path


@checked
def embed(
    source: Source,
    out: Annotated[AnyPath, Option("for features.npy and manifest.csv", PATH)],
    model: Model,
    **reading: Unpack[SourceOptions],
) -> Embedded:
    """Write the embeddings folder `out`, aligning what is not aligned. `out/failed.csv` lists what gave no vector.

    To choose the model's device, precision or preprocessing, give a `ModelSpec`, or what `open_model` returns.
    """
    from insightface_cb.data.sources import open_source
    from insightface_cb.faces import detection
    from insightface_cb.models.embedder import as_embedder
    from insightface_cb.models.embeddings import embed_source

    source = as_path(source)
    out = as_path(out)
    outputs.check_replaceable(out, "embeddings", [source])
    manifest = open_source(source, unlabelled=True, **reading)
    embedder = as_embedder(model)
    with outputs.output_folder(out, "embeddings") as stage:
        embeddings = embed_source(manifest, embedder, detection.detect, stage, out)
    count, width = embeddings.features.shape
    return Embedded(out, embeddings, count, width, len(manifest) - count, embedder.fingerprint)


@command(embed, "embed", "write an embeddings folder", "photos vectors --model model")
def _embed(call: Call[Embedded]) -> Answer:
    done = call()
    value = {"images": done.images, "dimensions": done.dimensions, "failed": done.failed, "model": done.model}
    return value, f"{done.path}: {done.images:,} vectors of {done.dimensions} dimensions; {done.failed:,} images failed"


@checked
def export(
    model: Annotated[AnyPath, Option("a training folder, a `prefix,epoch`, or a model.pt", PATH)],
    out: Annotated[AnyPath, Option("the file to write", PATH, "OUT.onnx")],
) -> Exported:
    """Write a training folder or a checkpoint as an ONNX file that takes batches of 3×112×112 RGB in 0…255."""
    from insightface_cb.formats.onnx_export import ORIGIN, ExportMark, with_mark
    from insightface_cb.models.checkpoints import checkpoint_as_onnx, model_files, or_its_checkpoint
    from insightface_cb.models.embedder import open_model
    from insightface_cb.models.graphs import is_onnx
    from insightface_cb.training import history

    out = as_path(out)
    if out.suffix.lower() != ".onnx":
        raise UserError(f"{out} does not end in .onnx. Give a name that does.")
    model = or_its_checkpoint(model)
    found = model_files(model)
    if is_onnx(found):
        raise UserError(f"{found[0]} is ONNX already. Give a training folder or a checkpoint.")
    open_model(model)  # refuses what does not run, or is not for recognition
    content = with_mark(checkpoint_as_onnx(found), ExportMark(files.digest_files(found)))
    outputs.write_output(out, history.with_history(content, history.of_model(found)), ORIGIN.encode())
    return Exported(out)


@command(export, "export", "write a model as ONNX", "model model.onnx")
def _export(call: Call[Exported]) -> Answer:
    done = call()
    return {"path": str(done.path)}, f"{done.path} takes batches of 3×112×112 RGB in 0…255"
