"""The layers that networks are described with. Each engine, and the writer of saved models, interprets them.

A layer's arrays are named after it, as in InsightFace: `conv0_weight`, `bn0_gamma`, `bn0_running_mean`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

Dimensions = tuple[int, ...]

PIXEL_MEAN = 127.5
PIXEL_SCALE = 1 / 128
NORM_MOMENTUM = 0.9  # the weight of the old running statistic
_FROM_PIXELS = {"0..255": (0, 1), "0..1": (0, 1 / 255), "-1..1": (127.5, 1 / 127.5)}  # by range, a mean and a scale


@dataclass(frozen=True)
class InputScaling:
    """What a network's ONNX file takes, and that it first maps a value x to (x − mean) · scale.

    The engines and the checkpoints always take RGB in 0…255, and their weights are for RGB.
    """

    input_range: str = "0..255"
    channels: str = "rgb"
    mean: float = PIXEL_MEAN
    scale: float = PIXEL_SCALE

    def for_pixels(self) -> "InputScaling":
        """The same mapping, from RGB in 0…255."""
        mean, scale = _FROM_PIXELS[self.input_range]
        return InputScaling(mean=mean + self.mean / scale, scale=scale * self.scale)


@dataclass(frozen=True)
class Conv:
    """A square convolution."""

    name: str
    inputs: int
    width: int
    kernel: int
    stride: int = 1
    groups: int = 1
    padded: bool = True
    bias: bool = False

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
class ReLU:
    name: str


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
    bias: bool = True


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


Layer = Conv | Norm | PReLU | ReLU | ReLU6 | Flatten | Dropout | Dense | Block


def leaves(layers: Iterable[Layer]) -> Iterator[Layer]:
    """The layers that are no blocks, with each body before its shortcut."""
    for layer in layers:
        if isinstance(layer, Block):
            yield from leaves(layer.body)
            yield from leaves(layer.shortcut or ())
        else:
            yield layer


def _weight_and_bias(layer: Conv | Dense, inputs: Dimensions) -> dict[str, Dimensions]:
    shapes = {f"{layer.name}_weight": (layer.width, *inputs)}
    if layer.bias:
        shapes[f"{layer.name}_bias"] = (layer.width,)
    return shapes


def shapes_of(layer: Layer) -> dict[str, Dimensions]:
    """A layer's own arrays, by name."""
    match layer:
        case Conv():
            return _weight_and_bias(layer, (layer.inputs // layer.groups, layer.kernel, layer.kernel))
        case Norm():
            return {f"{layer.name}_{part}": (layer.width,) for part in ("gamma", "beta", "running_mean", "running_var")}
        case PReLU():
            return {f"{layer.name}_gamma": (layer.width,)}
        case Dense():
            return _weight_and_bias(layer, (layer.inputs,))
    return {}


def learned_by(layer: Layer) -> list[str]:
    """The names of a layer's arrays that gradient descent changes."""
    if isinstance(layer, Norm):
        wanted = {"gamma": layer.scale, "beta": layer.shift}
        return [f"{layer.name}_{part}" for part, learned in wanted.items() if learned]
    return list(shapes_of(layer))


def to_record(layer: Layer) -> dict[str, Any]:
    """A layer as JSON holds it."""
    record = {"kind": type(layer).__name__, **vars(layer)}
    return {name: list(map(to_record, part)) if isinstance(part, tuple) else part for name, part in record.items()}


def from_record(record: dict[str, Any]) -> Layer:
    kinds = {kind.__name__: kind for kind in get_args(Layer)}
    parts = {name: tuple(map(from_record, part)) if isinstance(part, list) else part for name, part in record.items()}
    layer: Layer = kinds[parts.pop("kind")](**parts)
    return layer


def is_statistic(name: str) -> bool:
    """Whether an array is one of BatchNorm's running statistics."""
    return name.endswith(("_running_mean", "_running_var"))
