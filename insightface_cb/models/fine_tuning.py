"""The state that a fine-tuning starts from: a MODEL's weights, and each identity's mean embedding as its centre."""

from dataclasses import dataclass

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.packing import decode_crop
from insightface_cb.data.reader import ImageReader
from insightface_cb.errors import UserError
from insightface_cb.formats.mxnet_checkpoint import Checkpoint
from insightface_cb.formats.onnx_export import to_onnx
from insightface_cb.metrics.labels import rank_in_sorted
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.checkpoints import checkpoint_graph, model_files
from insightface_cb.models.embeddings import Embedder
from insightface_cb.specs import CROP, NETWORKS
from insightface_cb.system.files import AnyPath, digest_files
from insightface_cb.system.progress import Progress
from insightface_cb.system.runtime import session
from insightface_cb.training.architectures import architecture
from insightface_cb.training.saved_model import graph_of, saved_name
from insightface_cb.training.state import Weights

MOST_IMAGES_FOR_A_CENTRE = 20
_BATCH = 64
_OTHER_NAMES = {"fc1_weight": "pre_fc1_weight"}  # in InsightFace's MobileFaceNet y1


@dataclass(frozen=True)
class Pretrained:
    network: str
    weights: Weights
    fingerprint: str


def _output(graph: Checkpoint, model: AnyPath) -> np.ndarray:
    pixels = np.random.default_rng(0).uniform(0, 255, (1, 3, CROP, CROP)).astype(np.float32)
    return session(to_onnx(graph, model), threads=1).run(None, {"data": pixels})[0]


def _weights_for(network: str, graph: Checkpoint) -> Weights | None:
    """The graph's weights under the network's names, if they are all that it needs and no more."""
    stored = {_OTHER_NAMES.get(name, name): array for name, array in graph.weights.items()}
    shapes = architecture(network).shapes
    if {saved_name(name): shape for name, shape in shapes.items()} != {
        name: array.shape for name, array in stored.items()
    }:
        return None
    return {name: stored[saved_name(name)] for name in shapes}


def read_pretrained(model: AnyPath) -> Pretrained:
    """Find which of our networks a MODEL is. Equal shapes are not enough: it must give the same output too."""
    files = model_files(model)
    if files[0].suffix.lower() == ".onnx":
        raise UserError(
            f"{model} is ONNX, which cannot be fine-tuned. Give the training folder, the InsightFace checkpoint "
            "or the arcface_torch model.pt that it was exported from."
        )
    graph = checkpoint_graph(files)
    for network in NETWORKS:
        weights = _weights_for(network, graph)
        if weights is None:
            continue
        theirs = _output(graph, model)
        ours = _output(graph_of(network, weights), model)
        if np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs):
            return Pretrained(network, weights, digest_files(files))
        raise UserError(f"{model} has the weights of {network}, but other layers between them. We cannot train it.")
    raise UserError(f"{model} is none of the networks that we can train: {', '.join(NETWORKS)}.")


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
