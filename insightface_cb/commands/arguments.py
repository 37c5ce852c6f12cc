"""The arguments that several commands share. Those that travel further than a command are in `specs`."""

from typing import TYPE_CHECKING, Annotated

from insightface_cb.options import INPUT, PATH, RATE, Option, Paths
from insightface_cb.specs import ModelSpec
from insightface_cb.system.files import AnyPath

if TYPE_CHECKING:
    from insightface_cb.models.embedder import ModelLike

SOURCE = "a folder of identity folders, a RecordIO pack, a .lst, a manifest or, for stats and pack, WebDataset shards"
_MODEL = Option(
    "a training folder, an InsightFace `prefix,epoch`, an arcface_torch model.pt, or an .onnx file",
    Paths(or_opened=True),
    flags=("--model",),
    bundle=ModelSpec,
)

Source = Annotated[AnyPath, Option(SOURCE, INPUT)]
Model = Annotated["ModelLike", _MODEL]
OptionalModel = Annotated["ModelLike | None", _MODEL]
StoreFolder = Annotated[AnyPath, Option("where finished work is kept", PATH, "DIR")]
Fpir = Annotated[float, Option("the target share of strangers who get a name", RATE)]
