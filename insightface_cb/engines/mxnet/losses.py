"""The losses: the paper's Eq. 1 and Eq. 2, CosFace and AdaFace."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from insightface_cb.engines.mxnet.framework import Tensor, mxnet
from insightface_cb.training.state import ADAFACE_H, NORMS_RATE


def _arcface(F: Any, cosines: Tensor, margins: Tensor) -> Tensor:
    """cos(θ + m)."""
    sines = F.sqrt(F.maximum(1 - F.square(cosines), 1e-6))  # the gradient is infinite at cos θ = ±1
    widened = cosines * F.cos(margins) - sines * F.sin(margins)
    # Past θ + m = π the cosine would rise again, and reward a worse angle.
    return F.where(cosines > F.cos(math.pi - margins), widened, cosines - margins * F.sin(margins))


def _cosface(F: Any, cosines: Tensor, margins: Tensor) -> Tensor:
    return cosines - margins


def _adaface(F: Any, cosines: Tensor, margins: Tensor, quality: Tensor) -> Tensor:
    """cos(θ − m·q) − m·(1 + q), from Kim, Jain and Liu (CVPR 2022)."""
    angles = F.arccos(F.clip(cosines, -0.999, 0.999)) - margins * quality
    return F.cos(F.clip(angles, 0, math.pi)) - margins * (1 + quality)


def image_quality(embeddings: Tensor, running: Tensor) -> Tensor:
    """AdaFace's q, in −1…1, from each embedding's norm. It first updates `running`, a row of the state's NORMS."""
    nd = mxnet.nd
    with mxnet.autograd.pause():
        norms = embeddings.square().sum(axis=1).sqrt()
        mean = norms.mean()
        deviation = ((norms - mean).square().sum() / (len(norms) - 1)).sqrt()
        running += NORMS_RATE * (nd.concat(nd.ones_like(mean), mean, deviation, dim=0) - running)
        weight, mean, deviation = running.split(3, axis=0)
        return (ADAFACE_H * (norms - mean / weight) / (deviation / weight + 1e-3)).clip(-1, 1)


# What each loss makes of the true class's cosine. None stands for plain products, with no normalisation.
MARGINS: dict[str, Callable[..., Tensor] | None] = {
    "softmax": None,
    "arcface": _arcface,
    "cosface": _cosface,
    "adaface": _adaface,
}


class CrossEntropy(mxnet.gluon.HybridBlock):
    """Cross-entropy for each image. The `classes` centres are an input, and so is the margin, so that it can grow."""

    def __init__(self, name: str, classes: int, scale: float, dtype: type = np.float32) -> None:
        super().__init__()
        self.with_margin = MARGINS[name]
        self.classes = classes
        self.scale = scale
        self.dtype = np.dtype(dtype).name

    def _products(self, F: Any, embeddings: Tensor, centres: Tensor) -> Tensor:
        return F.FullyConnected(embeddings, centres, no_bias=True, num_hidden=self.classes)

    def hybrid_forward(self, F: Any, embeddings: Tensor, centres: Tensor, labels: Tensor, *margin: Tensor) -> Tensor:
        """`margin` is what the loss's function takes after the cosines."""
        if self.with_margin is None:
            logits = self._products(F, embeddings, centres)
        else:
            cosines = self._products(F, F.L2Normalization(embeddings), F.L2Normalization(centres))
            true = F.pick(cosines, labels)
            change = self.with_margin(F, true, *margin) - true
            shift = F.broadcast_mul(F.one_hot(labels, self.classes, dtype=self.dtype), F.expand_dims(change, 1))
            logits = (cosines + shift) * self.scale
        return -F.pick(F.log_softmax(logits), labels)
