"""Any ONNX face model as an embedder."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.errors import UserError, first_line, option
from insightface_cb.metrics.vectors import unit
from insightface_cb.models import bf16
from insightface_cb.models.checkpoints import is_our_training
from insightface_cb.models.graphs import OnnxGraph, as_convolutions, cannot_run, read_onnx_graph
from insightface_cb.models.preprocessing import Preprocessing, choose_preprocessing, guessed_range
from insightface_cb.models.trials import FEWEST_DIMENSIONS, find_defect, not_for_recognition, trial_faces
from insightface_cb.specs import CROP
from insightface_cb.system.devices import note_cpu_instead
from insightface_cb.system.files import digest_files
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import note
from insightface_cb.system.runtime import cuda_obstacle, session

_CPU_BATCH = 4  # larger batches fall out of the cache
_GPU_BATCH = 64
_ROUNDING = 0.02  # of the distance between two faces: more than a GPU's half precision makes
_BF16_ROUNDING = 0.1  # likewise. A cosine of 0.999 with the exact vector is about 0.03
_NARROW = (CROP, 96)  # SphereFace's crops: the middle of ours
_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}

Session = Callable[[np.ndarray], list[np.ndarray]]  # a batch -> the outputs


def _threads() -> int:
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdigit() else cores()


def _content(graph: OnnxGraph) -> bytes | str:
    return str(graph.path) if graph.weight_files else graph.model.SerializeToString()  # the weights lie beside it


def _check_outputs(path: Path, outputs: list[np.ndarray], crops: int) -> None:
    if len(outputs) > 2:
        raise not_for_recognition(path, f"it has {len(outputs)} outputs")
    if not isinstance(outputs[0], np.ndarray):
        raise not_for_recognition(path, "it gives no array of numbers")
    shape = outputs[0].shape
    if sum(size > 1 for size in shape) > (2 if crops > 1 else 1):
        raise not_for_recognition(path, f"it gives an array of shape {shape}, and no vector")
    width = outputs[0].size // crops
    if width < FEWEST_DIMENSIONS:
        raise not_for_recognition(path, f"its output for a face has a length of only {width}")


class Network:
    """A graph in onnxruntime, which is given crops in the size, the layout and the batches that it takes."""

    def __init__(self, graph: OnnxGraph, gpu: int | None = None) -> None:
        self._path = graph.path
        self._on_gpu = gpu is not None
        try:
            if not self._on_gpu and not graph.weight_files and graph.model.ir_version > 3:
                as_convolutions(graph.model.graph)  # older versions must list their weights as inputs
            opened = session(_content(graph), _threads(), gpu)
        except Exception as error:  # onnxruntime's errors share no narrower class
            raise cannot_run(graph.path, error) from None
        image, *others = opened.get_inputs()
        self._session: Session = lambda batch: opened.run(None, {image.name: batch})
        shape = [size if isinstance(size, int) and size > 0 else 0 for size in image.shape]
        self._channels_last = shape[-1:] == [3]
        self._sides = tuple(side or CROP for side in (shape[1:3] if self._channels_last else shape[2:]))
        fits = len(shape) == 4 and 3 in shape[1:] and (self._sides[0] == self._sides[1] or self._sides == _NARROW)
        if others or not fits or image.type not in _TYPES:
            raise UserError(
                f"{graph.path} takes {image.shape}. Give a recognition model: colour crops in, vectors out."
            )
        self._type = _TYPES[image.type]
        self._declared_batch = shape[0]
        self._fewest, outputs = self._first_run()
        self._most = self._fewest  # until `try_batches`
        _check_outputs(graph.path, outputs, self._fewest)

    def _outputs(self, batch: np.ndarray) -> list[np.ndarray]:
        if not self._channels_last:
            batch = batch.transpose(0, 3, 1, 2)
        try:
            return self._session(np.ascontiguousarray(batch, self._type))
        except Exception as error:
            raise cannot_run(self._path, error) from None

    def _first_run(self) -> tuple[int, list[np.ndarray]]:
        """The fewest crops that it runs on, and its outputs. An export may keep the size of its example: one or two."""
        size = self._declared_batch or 1
        try:
            return size, self._outputs(np.zeros((size, *self._sides, 3)))
        except UserError:
            if self._declared_batch:
                raise
        return 2, self._outputs(np.zeros((2, *self._sides, 3)))

    def _run(self, preprocessing: Preprocessing, crops: np.ndarray) -> np.ndarray:
        if self._sides == _NARROW:
            crops = crops[:, :, 8:-8]
        elif self._sides != (CROP, CROP):
            crops = np.stack([cv2.resize(crop, self._sides) for crop in crops])
        batch = np.resize(crops, (self._fewest, *crops.shape[1:])) if len(crops) < self._fewest else crops
        return self._outputs(preprocessing(batch))[0].reshape(len(batch), -1)[: len(crops)]

    def try_batches(self, preprocessing: Preprocessing) -> None:
        """Use larger batches from now on, if they give the same vectors.

        Many exports declare any batch, but reshape to that of their example. They fail, or mix the images' rows.
        """
        if self._declared_batch:
            return
        faces = trial_faces()[: self._fewest + 1]
        alone = self._run(preprocessing, faces[-1:])[0].astype(np.float64)
        try:
            together = self._run(preprocessing, faces).astype(np.float64)
        except ValueError:  # it fails, or its output has no row for each face
            return
        if together[-1].shape != alone.shape:
            return
        if not np.linalg.norm(together[-1] - alone) < _ROUNDING * np.linalg.norm(together[0] - alone):
            return
        self._most = _CPU_BATCH
        if self._on_gpu:  # there, each new shape has its convolutions planned again, so all are padded to one
            self._fewest = self._most = _GPU_BATCH

    def try_bf16(self, content: bytes | str, preprocessing: Preprocessing) -> str:
        """Run in bf16 from now on, if that gives nearly the same vectors. If not, returns why."""
        faces = trial_faces()[:_CPU_BATCH]
        exact = unit(self(preprocessing, faces))
        in_fp32 = self._session
        try:
            self._session = bf16.Bf16Session(content, _threads())
            error = np.linalg.norm(unit(self(preprocessing, faces)) - exact, axis=1).max()
            if error < _BF16_ROUNDING * np.linalg.norm(exact[1:] - exact[0], axis=1).mean():
                return ""
            obstacle = "bf16 changes its vectors too much"
        except (RuntimeError, UserError) as failure:
            obstacle = f"OpenVINO cannot run it ({first_line(failure.__context__ or failure)})"
        self._session = in_fp32
        return obstacle

    def __call__(self, preprocessing: Preprocessing, crops: np.ndarray) -> np.ndarray:
        starts = range(0, len(crops), self._most)
        parts = [self._run(preprocessing, crops[start : start + self._most]) for start in starts]
        return np.concatenate(parts).astype(np.float32, copy=False)


@dataclass(frozen=True)
class OnnxModel:
    network: Network
    preprocessing: Preprocessing
    fingerprint: str
    files: tuple[Path, ...]
    precision: str  # that it really runs in

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        return self.network(self.preprocessing, crops)


def _fingerprint(graph: OnnxGraph, preprocessing: Preprocessing) -> str:
    """`files[~external weights][:range:channels]`.

    Release 0.1.0 used the guess and stored the first part alone. Where that was right, its data keeps its model.
    """
    text = graph.digest
    if graph.weight_files:
        text += f"~{digest_files(graph.weight_files)}"
    usual = Preprocessing(guessed_range(graph))
    if graph.mark and not graph.mark.takes_pixels:
        usual = Preprocessing(graph.mark.input_range, graph.mark.channels)
    if preprocessing != usual:
        text += f":{preprocessing.input_range}:{preprocessing.channels}"
    return text


def _network(graph: OnnxGraph, gpu: int | None) -> Network:
    """On the GPU if this very model runs there, and else on the CPU, with a note."""
    if gpu is None:
        return Network(graph)
    obstacle = cuda_obstacle(gpu)
    if not obstacle:
        try:
            return Network(graph, gpu)
        except UserError as error:
            obstacle = f"{graph.path} fails there: {first_line(error.__context__ or error)}"
    network = Network(graph)  # first, as the model may run nowhere
    note_cpu_instead(gpu, obstacle)
    return network


def _bf16_obstacle(gpu: int | None) -> str:
    if gpu is not None:
        return f"{option('precision', 'bf16')} is for {option('devices', 'cpu')}"
    return "" if bf16.cpu_has_bf16() else "this CPU has no bf16 instructions"


def open_files(
    files: list[Path], gpu: int | None, input_range: str | None, channels: str | None, precision: str
) -> OnnxModel:
    """`files` are a MODEL's. It is judged in fp32, so that its fingerprint does not depend on the precision."""
    obstacle = _bf16_obstacle(gpu) if precision == "bf16" else ""
    graph = read_onnx_graph(files)
    for_bf16 = _content(graph) if precision == "bf16" and not obstacle else None  # before it is rewritten
    network = _network(graph, gpu)
    preprocessing = choose_preprocessing(graph, network, input_range, channels)
    defect = find_defect(partial(network, preprocessing))
    if defect and is_our_training(graph.path):  # a training that failed is a result too, and gets its score
        note(f"{graph.path} has not learned to tell faces apart: {defect}.")
    elif defect:
        remedy = f", or check {option('input_range', input_range)}" if input_range else ""
        raise not_for_recognition(graph.path, defect, remedy)
    network.try_batches(preprocessing)
    if for_bf16:
        obstacle = network.try_bf16(for_bf16, preprocessing)
    if obstacle:
        note(f"{graph.path} runs in fp32, as {obstacle}.")
        precision = "fp32"
    absolute = tuple(map(Path.absolute, files))
    return OnnxModel(network, preprocessing, _fingerprint(graph, preprocessing), absolute, precision)
