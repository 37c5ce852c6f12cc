"""Any ONNX face model as an embedder."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.models.graphs import Graph, as_convolutions, cannot_run, read_graph
from insightface_cb.models.preprocessing import Feed, choose_feed, guessed_range
from insightface_cb.specs import CROP
from insightface_cb.system.files import digest_files
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import note
from insightface_cb.system.runtime import has_cuda, session

_CPU_BATCH = 4  # larger batches fall out of the cache
_GPU_BATCH = 64
_NARROW = (CROP, 96)  # SphereFace's crops: the middle of ours
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}


def _threads() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdigit() else cores()


def _content(graph: Graph, on_cpu: bool) -> bytes | str:
    if graph.weight_files:
        return str(graph.path)  # onnxruntime finds them beside it
    if on_cpu and graph.model.ir_version > 3:  # older ones must list their weights as inputs
        as_convolutions(graph.model.graph)
    return graph.model.SerializeToString()


class Network:
    """A graph in onnxruntime, which is given crops in the size, the layout and the batches that it takes."""

    def __init__(self, graph: Graph, gpu: int | None = None) -> None:
        self._path = graph.path
        if gpu is not None and not has_cuda(gpu):
            note(f"{graph.path} runs on the CPU, as onnxruntime cannot use GPU {gpu}. See docs/gpus-and-clusters.md.")
            gpu = None
        try:
            self._session = session(_content(graph, on_cpu=gpu is None), _threads(), gpu)
        except Exception as error:  # onnxruntime's errors share no narrower class
            raise cannot_run(graph.path, error) from None
        image, *others = self._session.get_inputs()
        shape = [size if isinstance(size, int) and size > 0 else 0 for size in image.shape]
        self._channels_last = shape[-1:] == [3]
        self._sides = tuple(side or CROP for side in (shape[1:3] if self._channels_last else shape[2:]))
        fits = len(shape) == 4 and 3 in shape[1:] and (self._sides[0] == self._sides[1] or self._sides == _NARROW)
        if others or not fits or image.type not in _TYPES or len(self._session.get_outputs()) > 2:
            raise UserError(
                f"{graph.path} takes {image.shape}. Give a recognition model: colour crops in, vectors out."
            )
        self._input = image.name
        self._type = _TYPES[image.type]
        self._fixed_batch = shape[0]
        self._batch = self._fixed_batch or (_CPU_BATCH if gpu is None else _GPU_BATCH)

    def _run(self, crops: np.ndarray, feed: Feed) -> np.ndarray:
        if self._sides == _NARROW:
            crops = crops[:, :, 8:-8]
        elif self._sides != (CROP, CROP):
            crops = np.stack([cv2.resize(crop, self._sides) for crop in crops])
        batch = feed(np.resize(crops, (self._fixed_batch, *crops.shape[1:])) if self._fixed_batch else crops)
        if not self._channels_last:
            batch = batch.transpose(0, 3, 1, 2)
        try:
            vectors = self._session.run(None, {self._input: np.ascontiguousarray(batch, self._type)})[0]
        except Exception as error:
            raise cannot_run(self._path, error) from None
        return vectors.reshape(len(batch), -1)[: len(crops)]

    def __call__(self, crops: np.ndarray, feed: Feed) -> np.ndarray:
        parts = [self._run(crops[start : start + self._batch], feed) for start in range(0, len(crops), self._batch)]
        return np.concatenate(parts).astype(np.float32, copy=False)


@dataclass(frozen=True)
class OnnxModel:
    network: Network
    feed: Feed
    fingerprint: str

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        return self.network(crops, self.feed)


def _fingerprint(graph: Graph, feed: Feed) -> str:
    """`files[~external weights][:range:channels]`.

    Release 0.1.0 fed the guess and stored the first part alone. Where that was right, its data keeps its model.
    """
    text = graph.digest
    if graph.weight_files:
        text += f"~{digest_files(graph.weight_files)}"
    if feed != Feed(guessed_range(graph)):
        text += f":{feed.input_range}:{feed.channels}"
    return text


def open_files(files: list[Path], gpu: int | None, input_range: str | None, channels: str | None) -> OnnxModel:
    graph = read_graph(files)
    network = Network(graph, gpu)
    feed = choose_feed(graph, network, input_range, channels)
    return OnnxModel(network, feed, _fingerprint(graph, feed))


def fingerprint_of(files: list[Path], input_range: str | None, channels: str | None) -> str:
    """Starts the network only if its range must be tried."""
    graph = read_graph(files)
    network = cache(lambda: Network(graph))
    feed = choose_feed(graph, lambda crops, tried: network()(crops, tried), input_range, channels)
    return _fingerprint(graph, feed)
