"""MODEL -> an embedder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.models.checkpoints import model_files
from insightface_cb.models.embeddings import Embedder
from insightface_cb.models.onnx_model import OnnxModel, open_files
from insightface_cb.specs import ModelSpec
from insightface_cb.system.devices import CPU, inference_device
from insightface_cb.system.files import AnyPath, digest


@dataclass(frozen=True)
class Mirrored:
    """The sum of an image's embedding and its mirror's, as in InsightFace."""

    model: OnnxModel

    @property
    def files(self) -> tuple[Path, ...]:
        return self.model.files

    @property
    def precision(self) -> str:
        return self.model.precision

    @property
    def fingerprint(self) -> str:
        return f"{self.model.fingerprint}+mirror"

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        both = self.model(np.concatenate([crops, crops[:, :, ::-1]]))
        return both[: len(crops)] + both[len(crops) :]


@dataclass(frozen=True)
class Concatenated:
    """Several models' embeddings side by side, each of unit length."""

    models: Sequence[Embedder]

    @property
    def fingerprint(self) -> str:
        return digest([model.fingerprint for model in self.models])

    def __call__(self, crops: np.ndarray) -> np.ndarray:
        parts = [model(crops) for model in self.models]
        return np.hstack([part / np.linalg.norm(part, axis=1, keepdims=True).clip(min=1e-30) for part in parts])


ModelLike = AnyPath | ModelSpec | Embedder  # a MODEL, with or without options, or what `open_model` made of one


def as_embedder(model: ModelLike) -> Embedder:
    """Open a MODEL, by default on the best device."""
    if isinstance(model, str | os.PathLike):
        model = ModelSpec(model)
    if not isinstance(model, ModelSpec):
        return model
    device = inference_device(model.devices)
    return open_model(
        model.path,
        device,
        mirror=model.mirror,
        input_range=model.input_range,
        channels=model.channels,
        precision=model.precision,
    )


def open_model(
    model: AnyPath,
    device: str = CPU,
    *,
    mirror: bool = True,
    input_range: str | None = None,
    channels: str | None = None,
    precision: str = "fp32",
) -> Embedder:
    """Open a training folder, an InsightFace `prefix,epoch`, an arcface_torch `model.pt` or an `.onnx` file.

    Args:
        device: "cpu" or "gpu:N".
        mirror: add the embedding of each crop's mirror image.
        input_range: what an ONNX model takes: "0..255", "0..1" or "-1..1". By default it is tried on faces.
        channels: "rgb", the default, or "bgr".
        precision: "fp32", or "bf16", which needs OpenVINO and is faster on a CPU with such instructions.
    """
    number = re.fullmatch(r"gpu:(\d+)", device)
    if not number and device != CPU:
        raise UserError(f'There is no {option("device", device)}. Give "cpu", or a GPU such as "gpu:0".')
    precision = ModelSpec(model, precision=precision).precision  # checked as the command checks it
    opened = open_files(model_files(model), int(number[1]) if number else None, input_range, channels, precision)
    return Mirrored(opened) if mirror else opened
