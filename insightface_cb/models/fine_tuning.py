"""The state that a fine-tuning starts from: a MODEL's layers and weights, and each identity's mean embedding."""

from dataclasses import dataclass, replace

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.packing import decode_crop
from insightface_cb.data.reader import ImageReader
from insightface_cb.errors import UserError
from insightface_cb.formats.onnx_export import to_onnx
from insightface_cb.metrics.labels import rank_in_sorted
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.checkpoints import model_files
from insightface_cb.models.embedder import as_embedder
from insightface_cb.models.embeddings import Embedder
from insightface_cb.models.graphs import read_onnx_graph
from insightface_cb.models.onnx_import import import_network
from insightface_cb.models.onnx_model import OnnxModel
from insightface_cb.models.trials import trial_faces
from insightface_cb.specs import IMPORTED, NETWORKS, ModelSpec
from insightface_cb.system.progress import Progress
from insightface_cb.system.runtime import session
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.saved_model import graph_of
from insightface_cb.training.state import Weights

MOST_IMAGES_FOR_A_CENTRE = 20
_BATCH = 64
_ROUNDING = 0.02  # of the distance between two faces: more than half precision makes, in the file or on a GPU


@dataclass(frozen=True)
class Pretrained:
    """A MODEL, as it is run and as it is trained."""

    model: OnnxModel
    network: Architecture
    weights: Weights

    @property
    def name(self) -> str:
        """That of our network of the same sizes, if there is one. A small network's name also sets the scale."""
        sizes = list(self.network.shapes.values())
        return next((name for name in NETWORKS if list(architecture(name).shapes.values()) == sizes), IMPORTED)

    @property
    def settings(self) -> dict[str, str]:
        """Those of `Training` that follow from the model.

        Folding a BatchNorm rescales a convolution's weights by any factor, and then no one rate of SGD suits them all.
        """
        optimiser = "lars" if self.network.folded else "sgd"
        return {"network": self.name, "init": self.model.fingerprint, "optimiser": optimiser}


def _check_import(pretrained: Pretrained) -> None:
    path = pretrained.model.files[-1]
    faces = trial_faces()[:2]
    theirs = pretrained.model(faces)
    imported = session(to_onnx(graph_of(pretrained.network, pretrained.weights), path), threads=1)
    (ours,) = imported.run(None, {"data": faces.transpose(0, 3, 1, 2).astype(np.float32)})
    alike = ours.shape == theirs.shape == (2, pretrained.network.size)
    if not (alike and np.linalg.norm(ours - theirs) <= _ROUNDING * np.linalg.norm(theirs[0] - theirs[1])):
        raise UserError(
            f"{path} cannot be fine-tuned: read into our layers, it gives other vectors than the file does. "
            "Give another export of it."
        )


def read_pretrained(spec: ModelSpec) -> Pretrained:
    """Read a MODEL's graph into our layers, and check that they give the MODEL's own vectors."""
    model = as_embedder(replace(spec, mirror=False))
    assert isinstance(model, OnnxModel)
    pretrained = Pretrained(model, *import_network(read_onnx_graph(model_files(spec.path)), model.preprocessing))
    _check_import(pretrained)
    return pretrained


def _some_of_each(labels: np.ndarray) -> np.ndarray:
    """At most MOST_IMAGES_FOR_A_CENTRE rows of each identity, spread over its images."""
    by_identity = np.argsort(labels, kind="stable")
    strides = -(-np.bincount(labels) // MOST_IMAGES_FOR_A_CENTRE)
    ascending = labels[by_identity]
    return by_identity[rank_in_sorted(ascending) % strides[ascending] == 0]


def mean_embeddings(manifest: Manifest, embedder: Embedder, size: int) -> np.ndarray:
    """For each identity of a pack of crops, the mean direction of its embeddings, at unit length."""
    reader = ImageReader(manifest)
    rows = _some_of_each(manifest.labels)
    sums = np.zeros((len(manifest.names), size), np.float32)
    progress = Progress("placing the class centres", len(rows))
    for start in range(0, len(rows), _BATCH):
        batch = rows[start : start + _BATCH]
        vectors = embedder(np.stack([decode_crop(reader, row, reader.read(row)) for row in batch.tolist()]))
        np.add.at(sums, manifest.labels[batch], unit(vectors))
        progress.advance(len(batch))
    return unit(sums)
