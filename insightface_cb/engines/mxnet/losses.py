"""The losses: the paper's Eq. 1 and Eq. 2, and CosFace."""

import math
from typing import Any

import numpy as np

from insightface_cb.engines.mxnet.framework import Tensor, mxnet


def _arcface(F: Any, cosines: Tensor, margins: Tensor) -> Tensor:
    """cos(θ + m)."""
    sines = F.sqrt(F.maximum(1 - F.square(cosines), 1e-6))  # the gradient is infinite at cos θ = ±1
    widened = cosines * F.cos(margins) - sines * F.sin(margins)
    # Past θ + m = π the cosine would rise again, and reward a worse angle.
    return F.where(cosines > F.cos(math.pi - margins), widened, cosines - margins * F.sin(margins))


def _cosface(F: Any, cosines: Tensor, margins: Tensor) -> Tensor:
    return cosines - margins


# What each loss makes of the true class's cosine. None stands for plain products, with no normalisation.
MARGINS = {"softmax": None, "arcface": _arcface, "cosface": _cosface}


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

    def hybrid_forward(
        self, F: Any, embeddings: Tensor, centres: Tensor, labels: Tensor, margins: Tensor = None
    ) -> Tensor:
        if self.with_margin is None:
            logits = self._products(F, embeddings, centres)
        else:
            cosines = self._products(F, F.L2Normalization(embeddings), F.L2Normalization(centres))
            true = F.pick(cosines, labels)
            change = self.with_margin(F, true, margins) - true
            shift = F.broadcast_mul(F.one_hot(labels, self.classes, dtype=self.dtype), F.expand_dims(change, 1))
            logits = (cosines + shift) * self.scale
        return -F.pick(F.log_softmax(logits), labels)
