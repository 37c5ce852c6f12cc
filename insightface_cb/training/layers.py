"""The layers that networks are described with. Each engine, and the writer of saved models, interprets them.

A layer's arrays are named after it, as in InsightFace: `conv0_weight`, `bn0_gamma`, `bn0_running_mean`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Dimensions = tuple[int, ...]

# A network first maps a pixel x to (x − PIXEL_MEAN) · PIXEL_SCALE.
PIXEL_MEAN = 127.5
PIXEL_SCALE = 1 / 128
NORM_MOMENTUM = 0.9  # the weight of the old running statistic


@dataclass(frozen=True)
class Conv:
    """A square convolution with no bias."""

    name: str
    inputs: int
    width: int
    kernel: int
    stride: int = 1
    groups: int = 1
    padded: bool = True

    @property
    def padding(self) -> int:
        return self.kernel // 2 if self.padded else 0


@dataclass(frozen=True)
class Norm:
    """BatchNorm. Without `scale` its gamma stays 1, and without `shift` its beta stays 0."""

    name: str
    width: int
    eps: float = 2e-5
    scale: bool = True
    shift: bool = True


@dataclass(frozen=True)
class PReLU:
    name: str
    width: int


@dataclass(frozen=True)
class ReLU6:
    name: str


@dataclass(frozen=True)
class Flatten:
    """In the order of channels, rows and columns."""

    name: str


@dataclass(frozen=True)
class Dropout:
    """Its mask comes with the batch, so that every engine drops the same features."""

    name: str
    width: int


@dataclass(frozen=True)
class Dense:
    name: str
    inputs: int
    width: int


@dataclass(frozen=True)
class Block:
    """The output of `body`, plus that of `shortcut` if there is one. An empty shortcut passes its input on."""

    name: str
    body: tuple["Layer", ...]
    shortcut: tuple["Layer", ...] | None


@dataclass(frozen=True)
class Bottleneck(Block):
    """MobileNetV2's block, with the sizes that its body was made from."""

    inputs: int
    width: int
    expansion: int
    stride: int


Layer = Conv | Norm | PReLU | ReLU6 | Flatten | Dropout | Dense | Block


def leaves(layers: Iterable[Layer]) -> Iterator[Layer]:
    """The layers that are no blocks, with each body before its shortcut."""
    for layer in layers:
        if isinstance(layer, Block):
            yield from leaves(layer.body)
            yield from leaves(layer.shortcut or ())
        else:
            yield layer


def shapes_of(layer: Layer) -> dict[str, Dimensions]:
    """A layer's own arrays, by name."""
    match layer:
        case Conv():
            return {f"{layer.name}_weight": (layer.width, layer.inputs // layer.groups, layer.kernel, layer.kernel)}
        case Norm():
            return {f"{layer.name}_{part}": (layer.width,) for part in ("gamma", "beta", "running_mean", "running_var")}
        case PReLU():
            return {f"{layer.name}_gamma": (layer.width,)}
        case Dense():
            return {f"{layer.name}_weight": (layer.width, layer.inputs), f"{layer.name}_bias": (layer.width,)}
    return {}


def learned_by(layer: Layer) -> list[str]:
    """The names of a layer's arrays that gradient descent changes."""
    if isinstance(layer, Norm):
        wanted = {"gamma": layer.scale, "beta": layer.shift}
        return [f"{layer.name}_{part}" for part, learned in wanted.items() if learned]
    return list(shapes_of(layer))


def is_statistic(name: str) -> bool:
    """Whether an array is one of BatchNorm's running statistics."""
    return name.endswith(("_running_mean", "_running_var"))
