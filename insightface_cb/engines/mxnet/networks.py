"""An architecture as Gluon blocks.

PReLU is ours, in two forms. MXNet's own is no option: in a hybridized block its slope's gradient is wrong.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from insightface_cb.engines.mxnet.framework import Tensor, linear_bottleneck, mxnet
from insightface_cb.system.devices import CPU
from insightface_cb.training import layers
from insightface_cb.training.architectures import Architecture
from insightface_cb.training.batches import DROPOUT

nn = mxnet.gluon.nn


class CpuPReLU(mxnet.gluon.HybridBlock):
    """a·x + (1 − a)·relu(x).

    Each product is a BatchNorm with frozen unit statistics. That is the one per-channel scale that stays in oneDNN's
    memory layout, and leaving that layout is what makes the other forms slow on a CPU.
    """

    _EPS = 2.0**-10  # so that variance + eps is exactly 1

    def __init__(self, channels: int, prefix: str) -> None:
        super().__init__(prefix=prefix)
        self.gamma = self.params.get("gamma", shape=(channels,))
        for name, value in (("shift", 0.0), ("mean", 0.0), ("variance", 1 - self._EPS)):
            constant = self.params.get(name, shape=(channels,), init=mxnet.init.Constant(value), differentiable=False)
            setattr(self, name, constant)

    def hybrid_forward(self, F: Any, x: Tensor, gamma: Tensor, shift: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        def scaled(values: Tensor, factors: Tensor) -> Tensor:
            options = {"eps": self._EPS, "fix_gamma": False, "use_global_stats": True}
            return F.BatchNorm(values, factors, shift, mean, variance, **options)

        return F.elemwise_add(scaled(x, gamma), scaled(F.Activation(x, act_type="relu"), 1 - gamma))


class GpuPReLU(mxnet.gluon.HybridBlock):
    """x + (1 − a)·relu(−x). The backward pass keeps only relu(−x), so it needs no more memory than the built-in."""

    def __init__(self, channels: int, prefix: str) -> None:
        super().__init__(prefix=prefix)
        self.gamma = self.params.get("gamma", shape=(channels,))

    def hybrid_forward(self, F: Any, x: Tensor, gamma: Tensor) -> Tensor:
        factors = F.reshape(1 - gamma, shape=(1, -1, 1, 1))
        return F.elemwise_add(x, F.broadcast_mul(F.relu(F.negative(x)), factors))


class CpuFrozenNorm(mxnet.gluon.nn.BatchNorm):
    """BatchNorm by its running statistics. Leaving training mode instead takes a very slow path with AVX-512."""

    def __init__(self, **options: Any) -> None:
        super().__init__(use_global_stats=True, **options)

    def _alias(self) -> str:
        return "batchnorm"  # gluoncv's blocks name their layers by it


class GpuFrozenNorm(CpuFrozenNorm):
    """The same as a scale and a shift, because `use_global_stats` bypasses cuDNN for a slow kernel."""

    def hybrid_forward(
        self, F: Any, x: Tensor, gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor
    ) -> Tensor:
        if self._kwargs["fix_gamma"]:
            gamma = F.ones_like(gamma)
        scale = gamma * F.rsqrt(running_var + self._kwargs["eps"])
        shift = beta - running_mean * scale
        by_channel = F.reshape(x, shape=(0, 0, -1))
        scaled = F.broadcast_mul(by_channel, F.reshape(scale, shape=(1, -1, 1)))
        return F.reshape_like(F.broadcast_add(scaled, F.reshape(shift, shape=(1, -1, 1))), x)


def _gpu_relu6(F: Any, x: Tensor) -> Tensor:
    return F.clip(x, 0, 6)


def _cpu_relu6(F: Any, x: Tensor) -> Tensor:
    """`clip` branches on each value. After a relu the processor predicts that, and a step is far faster."""
    return F.clip(F.Activation(x, act_type="relu"), 0, 6)


@dataclass(frozen=True)
class Forms:
    """The blocks for the layers whose best form depends on the device."""

    prelu: Callable[[int, str], Any]  # from the channels and a name prefix
    norm: Callable[..., Any] = nn.BatchNorm
    relu6: Callable[[Any, Tensor], Tensor] = _gpu_relu6

    @classmethod
    def on(cls, device: str, *, frozen_statistics: bool) -> "Forms":
        prelu, frozen_norm = (CpuPReLU, CpuFrozenNorm) if device == CPU else (GpuPReLU, GpuFrozenNorm)
        relu6 = _cpu_relu6 if device == CPU else _gpu_relu6
        return cls(prelu, frozen_norm if frozen_statistics else nn.BatchNorm, relu6)


class _Residual(mxnet.gluon.HybridBlock):
    def __init__(self, body: Any, shortcut: Any, prefix: str) -> None:
        super().__init__(prefix=prefix)
        self.body = body
        self.shortcut = shortcut

    def hybrid_forward(self, F: Any, x: Tensor) -> Tensor:
        return F.elemwise_add(self.body(x), self.shortcut(x))


def _block(layer: layers.Layer, forms: Forms) -> Any:
    prefix = f"{layer.name}_"
    match layer:
        case layers.Conv():
            options = {"groups": layer.groups, "use_bias": layer.bias, "prefix": prefix}
            return nn.Conv2D(layer.width, layer.kernel, layer.stride, layer.padding, **options)
        case layers.Norm():
            options = {"center": layer.shift, "scale": layer.scale, "prefix": prefix}
            return forms.norm(momentum=layers.NORM_MOMENTUM, epsilon=layer.eps, **options)
        case layers.PReLU():
            return forms.prelu(layer.width, prefix)
        case layers.ReLU():
            return nn.Activation("relu", prefix=prefix)
        case layers.ReLU6():
            return nn.HybridLambda(forms.relu6, prefix=prefix)
        case layers.Flatten():
            return nn.Flatten(prefix=prefix)
        case layers.Dense():
            return nn.Dense(layer.width, use_bias=layer.bias, prefix=prefix)
        case layers.Bottleneck():
            eps = next(inner.eps for inner in layer.body if isinstance(inner, layers.Norm))
            norm_options = {"epsilon": eps, "momentum": layers.NORM_MOMENTUM}
            options = {"norm_layer": forms.norm, "norm_kwargs": norm_options, "prefix": prefix}
            block = linear_bottleneck()(layer.inputs, layer.width, layer.expansion, layer.stride, **options)
            for at, inner in enumerate(layer.body):
                if isinstance(inner, layers.ReLU6):  # ours, in the place of gluoncv's
                    block.out.register_child(_block(inner, forms), str(at))
            return block
        case layers.Block():
            body = _chain(layer.body, forms)
            return body if layer.shortcut is None else _Residual(body, _chain(layer.shortcut, forms), prefix)
    raise TypeError(layer)


def _chain(described: Iterable[layers.Layer], forms: Forms) -> Any:
    chain = nn.HybridSequential(prefix="")
    chain.add(*[_block(layer, forms) for layer in described])
    return chain


class Backbone(mxnet.gluon.HybridBlock):
    """RGB crops in 0…255 -> embeddings. `keep` is the dropout mask, for an architecture that has dropout."""

    def __init__(self, architecture: Architecture, forms: Forms) -> None:
        super().__init__(prefix="")
        self.scaling = architecture.scaling.for_pixels()
        described = architecture.layers
        dropout = next((at for at, layer in enumerate(described) if isinstance(layer, layers.Dropout)), len(described))
        self.body = _chain(described[:dropout], forms)
        self.output = _chain(described[dropout + 1 :], forms)

    def hybrid_forward(self, F: Any, images: Tensor, keep: Tensor = None) -> Tensor:
        features = self.body((images - self.scaling.mean) * self.scaling.scale)
        if keep is not None:
            features = features * keep * (1 / (1 - DROPOUT))
        return self.output(features)
