"""The files behind a MODEL, and the network in a checkpoint of MXNet, of arcface_torch or of a running training."""

import re
from pathlib import Path

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.formats.mxnet_checkpoint import Checkpoint, read_graph
from insightface_cb.formats.onnx_export import to_onnx
from insightface_cb.formats.torch_weights import read_state_dict
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note
from insightface_cb.training import folder as runs
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.layers import PIXEL_SCALE, Norm, leaves
from insightface_cb.training.saved_model import graph_of
from insightface_cb.training.state import Weights, weights_of

_USAGE = "Give a training folder, an InsightFace `prefix,epoch`, an arcface_torch model.pt, or an .onnx file."
_TORCH_SUFFIXES = (".pt", ".pth")
# What to look for in a folder. The first kind that it holds decides.
_KINDS = (["*-[0-9][0-9][0-9][0-9].params"], ["*.onnx"], ["model.pt", "backbone.pth"], ["checkpoint_gpu_0.pt"])
_NETWORKS = ("r18", "r34", "r50", "r100")
_THEIR_EPS = 1e-5
_THEIR_PIXEL_SCALE = 1 / 127.5
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # of DistributedDataParallel and torch.compile
_UNIT = re.compile(r"layer(?P<stage>\d)\.(?P<unit>\d+)\.(?P<layer>.+)")
_OUTER_LAYERS = {"conv1": "conv0", "bn1": "bn0", "prelu": "relu0", "bn2": "bn1", "fc": "pre_fc1", "features": "fc1"}
_UNIT_LAYERS = {"prelu": "relu1", "downsample.0": "conv1sc", "downsample.1": "sc"}


def _is_unfinished(folder: Path) -> bool:
    return bool(runs.record(folder)) and not runs.result(folder)


def is_our_training(file: Path) -> bool:
    """Whether the file is a model that `train` saved, in its training folder."""
    return file.name in (runs.PARAMS, runs.ONNX, runs.CHECKPOINT) and bool(runs.record(file.parent))


def _model_in(folder: Path) -> Path:
    if _is_unfinished(folder):
        raise UserError(f"The training in {folder} has not finished. Repeat its command to resume it.")
    found: list[Path] = []
    for patterns in _KINDS:
        found = found or [path for pattern in patterns for path in folder.glob(pattern)]
    if len(found) != 1:
        raise UserError(f"{folder} holds {len(found)} models. {_USAGE}")
    return found[0]


def model_files(model: AnyPath) -> list[Path]:
    """An `.onnx` file, or a checkpoint: MXNet's graph and weights, a PyTorch file, or that of a running training."""
    path = as_path(model)
    numbered = re.fullmatch(r"(.+),\s*(\d+)", str(path))
    if path.is_dir():
        path = _model_in(path)
    elif numbered and not path.exists():
        path = Path(f"{numbered[1]}-{int(numbered[2]):04d}.params")
    checkpoint = re.fullmatch(r"(.+)-\d+\.params", str(path))
    files = [Path(f"{checkpoint[1]}-symbol.json"), path] if checkpoint else [path]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} does not exist. {_USAGE}")
    if not (checkpoint or is_our_training(path) or path.suffix.lower() in (".onnx", *_TORCH_SUFFIXES)):
        raise UserError(f"{path} is not a model. {_USAGE}")
    return files


def or_its_checkpoint(model: AnyPath) -> AnyPath:
    """The MODEL or, for the folder of an unfinished training, its last checkpoint.

    That model is gone at the next save, so it is for a look at a run, and no model to build a gallery with.
    """
    path = as_path(model)
    if path.is_dir() and _is_unfinished(path) and (path / runs.CHECKPOINT).exists():
        note(f"The training in {path} has not finished: this is its checkpoint of step {runs.saved_step(path):,}.")
        return path / runs.CHECKPOINT
    return model


def checkpoint_graph(files: list[Path]) -> Checkpoint:
    """`files` are a MODEL's, and no `.onnx` file."""
    if len(files) == 2:
        return read_graph(*files)
    if files[0].suffix.lower() in _TORCH_SUFFIXES:
        return graph_of(*read_arcface_torch(files[0]))
    folder = files[0].parent
    network = runs.stored_network(folder)
    state, _losses = runs.load_checkpoint(folder)
    return graph_of(network, weights_of(network, state))


def checkpoint_as_onnx(files: list[Path]) -> bytes:
    """It takes RGB in 0…255."""
    return to_onnx(checkpoint_graph(files), files[0])


def _our_name(key: str, array: np.ndarray) -> str:
    layer, _, part = _WRAPPERS.sub("", key).rpartition(".")
    unit = _UNIT.fullmatch(layer)
    if unit:
        inner = _UNIT_LAYERS.get(unit["layer"], unit["layer"])
        layer = f"stage{unit['stage']}_unit{int(unit['unit']) + 1}_{inner}"
    else:
        layer = _OUTER_LAYERS.get(layer, layer)
    if part == "weight" and array.ndim == 1:
        part = "gamma"
    elif part == "bias" and layer != "pre_fc1":
        part = "beta"
    return f"{layer}_{part}"


def read_arcface_torch(path: Path) -> tuple[Architecture, Weights]:
    """The network, and the weights with which it gives the same embeddings."""
    arrays = {key: array for key, array in read_state_dict(path).items() if not key.endswith("num_batches_tracked")}
    weights = {_our_name(key, array): array.astype(np.float32) for key, array in arrays.items()}
    shapes = {name: array.shape for name, array in weights.items()}
    matching = [network for network in map(architecture, _NETWORKS) if network.shapes == shapes]
    if not matching or (weights["fc1_gamma"] != 1).any():
        raise UserError(
            f"{path} is none of arcface_torch's {', '.join(_NETWORKS)} with 512 dimensions. "
            "Export it with arcface_torch's torch2onnx.py, and give the .onnx file."
        )
    network = matching[0]
    weights["conv0_weight"] *= _THEIR_PIXEL_SCALE / PIXEL_SCALE
    for layer in leaves(network.layers):
        if isinstance(layer, Norm):
            weights[f"{layer.name}_running_var"] += _THEIR_EPS - layer.eps
    return network, {name: weights[name] for name in network.shapes}
