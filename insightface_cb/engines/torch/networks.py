"""An architecture as a function of tensors. It changes none of its inputs, which suits `torch.compile`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from insightface_cb.training import layers
from insightface_cb.training.architectures import Architecture
from insightface_cb.training.batches import DROPOUT


class _VectorisedPReLU(torch.autograd.Function):
    """On a CPU, PyTorch's own backward pass is not vectorised, and takes a third of a small network's step."""

    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return functional.prelu(x, slopes)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        x, slopes = context.saved_tensors
        where_positive = torch.ops.aten.threshold_backward(gradient, x, 0)
        where_negative = gradient - where_positive
        of_x = where_positive.addcmul_(where_negative, slopes.view(1, -1, 1, 1))
        return of_x, where_negative.mul_(x).sum((0, 2, 3))


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    if x.is_cpu and x.dtype == slopes.dtype and not torch.compiler.is_compiling():
        return _VectorisedPReLU.apply(x, slopes)
    return functional.prelu(x, slopes)


class _Pass:
    """One forward pass in training mode. It gathers each BatchNorm's mean and variance, in the order of the layers."""

    def __init__(self, weights: dict[str, Tensor], keep: Tensor) -> None:
        self.weights = weights
        self.keep = keep
        self.statistics: list[Tensor] = []

    def through(self, described: Iterable[layers.Layer], x: Tensor) -> Tensor:
        for layer in described:
            x = self._layer(layer, x)
        return x

    def _layer(self, layer: layers.Layer, x: Tensor) -> Tensor:
        if isinstance(layer, layers.Conv):
            weight = self.weights[f"{layer.name}_weight"]
            bias = self.weights.get(f"{layer.name}_bias")
            return functional.conv2d(x, weight, bias, layer.stride, layer.padding, groups=layer.groups)
        if isinstance(layer, layers.Norm):
            return self._norm(layer, x)
        if isinstance(layer, layers.PReLU):
            return prelu(x, self.weights[f"{layer.name}_gamma"])
        if isinstance(layer, layers.ReLU):
            return functional.relu(x)
        if isinstance(layer, layers.ReLU6):
            return functional.relu6(x)
        if isinstance(layer, layers.Flatten):
            return x.flatten(1)
        if isinstance(layer, layers.Dropout):
            return x * self.keep * (1 / (1 - DROPOUT))
        if isinstance(layer, layers.Dense):
            weight = self.weights[f"{layer.name}_weight"]
            with torch.autocast(x.device.type, enabled=False):  # its sums are too long for half precision
                return functional.linear(x.to(weight.dtype), weight, self.weights.get(f"{layer.name}_bias"))
        body = self.through(layer.body, x)
        return body if layer.shortcut is None else body + self.through(layer.shortcut, x)

    def _norm(self, layer: layers.Norm, x: Tensor) -> Tensor:
        gamma = self.weights[f"{layer.name}_gamma"]
        beta = self.weights[f"{layer.name}_beta"]
        scale = gamma if layer.scale else torch.ones_like(gamma)
        if f"{layer.name}_running_mean" in self.weights:
            mean = self.weights[f"{layer.name}_running_mean"]
            variance = self.weights[f"{layer.name}_running_var"]
            self.statistics += [mean, variance]
            return functional.batch_norm(x, mean, variance, scale, beta, training=False, eps=layer.eps)
        mean = gamma.new_zeros(layer.width)
        variance = gamma.new_zeros(layer.width)
        result = functional.batch_norm(x, mean, variance, scale, beta, training=True, momentum=1.0, eps=layer.eps)
        count = x.numel() // layer.width
        self.statistics += [mean, variance * ((count - 1) / count)]  # MXNet's variance has no Bessel correction
        return result


def embed(
    architecture: Architecture, weights: dict[str, Tensor], pixels: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor]:
    """The embeddings of RGB crops in 0…255, and the statistics that the BatchNorms used, end to end.

    Those are the batch's, unless `weights` holds running ones.
    """
    forward = _Pass(weights, keep)
    scaling = architecture.scaling.for_pixels()
    embeddings = forward.through(architecture.layers, (pixels - scaling.mean) * scaling.scale)
    return embeddings.to(pixels.dtype), torch.cat([pixels.new_zeros(0), *forward.statistics]).detach()
