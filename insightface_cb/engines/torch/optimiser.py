"""SGD on the learned arrays, which lie end to end in one tensor, and the loss scaling that fp16 needs."""

import math

import numpy as np
import torch
from torch import Tensor

from insightface_cb.specs import Training
from insightface_cb.training.engine import LARS_EPS
from insightface_cb.training.layers import Dimensions

_ALIGNMENT = 64  # values; compiled kernels copy an input that starts elsewhere
LOSS_SCALE = "loss_scale"  # in a state
_FIRST_SCALE = 2.0**10
_LARGEST_SCALE = 2.0**24
_STEPS_TO_DOUBLE = 500


def _views(flat: Tensor, shapes: dict[str, Dimensions], starts: list[int]) -> dict[str, Tensor]:
    views = {}
    for (name, shape), start in zip(shapes.items(), starts, strict=True):
        values = flat[start : start + math.prod(shape)]
        if len(shape) == 4:  # channels last
            views[name] = values.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
        else:
            views[name] = values.view(shape)
    return views


class Parameters:
    """`weights` and `momentum` are views by name. `gradient` is flat, and holds a step's sum."""

    def __init__(self, shapes: dict[str, Dimensions], device: torch.device, dtype: torch.dtype) -> None:
        starts = [0]
        for shape in shapes.values():
            starts.append(starts[-1] + math.ceil(math.prod(shape) / _ALIGNMENT) * _ALIGNMENT)
        size = starts.pop()
        self._weights, self._momentum, self.gradient = (torch.zeros(size, device=device, dtype=dtype) for _ in range(3))
        self.weights = _views(self._weights, shapes, starts)
        self.momentum = _views(self._momentum, shapes, starts)
        self._gradients = list(_views(self.gradient, shapes, starts).values())
        self.leaves = {name: view.detach().requires_grad_() for name, view in self.weights.items()}

    def differentiate(self, objective: Tensor, *, add: bool) -> None:
        """Set `gradient` to that of a function of `leaves`, or `add` to it."""
        gradients = torch.autograd.grad(objective, list(self.leaves.values()))
        if add:
            torch._foreach_add_(self._gradients, gradients)
        else:
            torch._foreach_copy_(self._gradients, gradients)

    def _scale_to_weights(self) -> None:
        """Give each array's gradient the norm of the array."""
        wanted = torch.stack(torch._foreach_norm(list(self.weights.values())))
        found = torch.stack(torch._foreach_norm(self._gradients))
        torch._foreach_mul_(self._gradients, (wanted / (found + LARS_EPS)).unbind())

    def descend(self, training: Training, rate: float) -> None:
        """MXNet's SGD. Its momentum includes the rate, so `torch.optim.SGD` would differ after each drop."""
        if training.optimiser == "lars":
            self._scale_to_weights()
        self._momentum.mul_(training.momentum)
        self._momentum.add_(self.gradient, alpha=-rate)
        self._momentum.add_(self._weights, alpha=-rate * training.weight_decay)
        self._weights.add_(self._momentum)


class LossScale:
    """It keeps fp16's gradients from underflowing. GradScaler would wait for the device at each step.

    A step that overflows gets a gradient of zero, and halves the scale.
    """

    def __init__(self, stored: np.ndarray | None, device: torch.device) -> None:
        factor, clean_steps = (_FIRST_SCALE, 0) if stored is None else stored.tolist()
        self.factor = torch.tensor(float(factor), device=device)
        self._clean_steps = torch.tensor(float(clean_steps), device=device)

    def unscale(self, gradient: Tensor) -> None:
        finite = gradient.isfinite().all()
        gradient.nan_to_num_().mul_(finite / self.factor)
        clean_steps = (self._clean_steps + 1) * finite
        doubling = clean_steps >= _STEPS_TO_DOUBLE
        change = torch.where(finite, 1.0 + doubling, 0.5)
        self.factor = (self.factor * change).clamp(2.0**-10, _LARGEST_SCALE)
        self._clean_steps = clean_steps * ~doubling

    def state(self) -> np.ndarray:
        return torch.stack([self.factor, self._clean_steps]).cpu().numpy()
