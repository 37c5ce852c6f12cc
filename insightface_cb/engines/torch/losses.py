"""The losses: the paper's Eq. 1 and Eq. 2, CosFace and AdaFace."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from insightface_cb.specs import Training
from insightface_cb.training.state import ADAFACE_H, NORMS_RATE

_EPS = 1e-10  # under the root, as in MXNet's L2Normalization


def _arcface(cosines: Tensor, margin: Tensor) -> Tensor:
    """cos(θ + m)."""
    sines = (1 - cosines.square()).clamp(min=1e-6).sqrt()  # the gradient is infinite at cos θ = ±1
    widened = cosines * margin.cos() - sines * margin.sin()
    # Past θ + m = π the cosine would rise again, and reward a worse angle.
    return torch.where(cosines > (math.pi - margin).cos(), widened, cosines - margin * margin.sin())


def _cosface(cosines: Tensor, margin: Tensor) -> Tensor:
    return cosines - margin


def _adaface(cosines: Tensor, margin: Tensor, quality: Tensor) -> Tensor:
    """cos(θ − m·q) − m·(1 + q), from Kim, Jain and Liu (CVPR 2022)."""
    angles = cosines.clamp(-0.999, 0.999).arccos() - margin * quality
    return angles.clamp(0, math.pi).cos() - margin * (1 + quality)


def image_quality(embeddings: Tensor, running: Tensor) -> Tensor:
    """AdaFace's q, a column in −1…1, from each embedding's norm. It first updates `running`, a row of NORMS."""
    norms = embeddings.detach().norm(dim=1, keepdim=True)
    latest = torch.stack([norms.new_ones(()), norms.mean(), norms.std()])
    running.lerp_(latest, NORMS_RATE)
    weight, mean, deviation = running
    return (ADAFACE_H * (norms - mean / weight) / (deviation / weight + 1e-3)).clamp(-1, 1)


# What each loss makes of the true class's cosine. None stands for plain products, with no normalisation.
MARGINS: dict[str, Callable[..., Tensor] | None] = {
    "softmax": None,
    "arcface": _arcface,
    "cosface": _cosface,
    "adaface": _adaface,
}


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(1, keepdim=True) + _EPS).rsqrt()


def summed_loss(training: Training, embeddings: Tensor, centres: Tensor, labels: Tensor, *margin: Tensor) -> Tensor:
    """Cross-entropy, summed over the images.

    `margin` is what the loss's function takes after the cosines: tensors, so that new values compile nothing.
    """
    with_margin = MARGINS[training.loss]
    if with_margin is None:
        logits = functional.linear(embeddings, centres)
    else:
        cosines = functional.linear(_unit(embeddings), _unit(centres))
        places = labels[:, None]
        logits = cosines.scatter(1, places, with_margin(cosines.gather(1, places), *margin)) * training.scale
    return functional.cross_entropy(logits, labels, reduction="sum")
