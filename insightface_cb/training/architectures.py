"""The backbones as data: InsightFace's IR ResNets, MobileNetV2, MobileFaceNet, and small networks for CPUs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

from insightface_cb.specs import CROP
from insightface_cb.training.layers import (
    Block,
    Bottleneck,
    Conv,
    Dense,
    Dimensions,
    Dropout,
    Flatten,
    InputScaling,
    Layer,
    Norm,
    PReLU,
    ReLU6,
    learned_by,
    leaves,
    shapes_of,
)


@dataclass(frozen=True)
class Architecture:
    """Crops in, embeddings out."""

    layers: tuple[Layer, ...]
    scaling: InputScaling = field(default_factory=InputScaling)

    @property
    def size(self) -> int:
        """The width of an embedding."""
        return [layer.width for layer in leaves(self.layers) if isinstance(layer, Conv | Dense)][-1]

    @property
    def folded(self) -> bool:
        """Whether it has a convolution with no BatchNorm after it, as after an export that merged the two."""
        pairs = pairwise(leaves(self.layers))
        return any(isinstance(layer, Conv) and not isinstance(after, Norm) for layer, after in pairs)

    @property
    def features(self) -> int:
        """The width of an image's dropout mask, or 0 if there is no dropout."""
        return sum(layer.width for layer in self.layers if isinstance(layer, Dropout))

    @property
    def shapes(self) -> dict[str, Dimensions]:
        """Every array's shape, by name."""
        return {name: shape for layer in leaves(self.layers) for name, shape in shapes_of(layer).items()}

    @property
    def learned(self) -> list[str]:
        return [name for layer in leaves(self.layers) for name in learned_by(layer)]


def _output_e(width: int, reduction: int, size: int, small: bool) -> list[Layer]:
    """InsightFace's output "E", on maps that are `reduction` times narrower than a crop."""
    side = -(-CROP // reduction)
    features = width * side * side
    return [
        Norm("bn1", width),
        Flatten("flatten"),
        Dropout("dropout", features),
        Dense("pre_fc1", features, size),
        # In a short training ArcFace uses the last shift to push all embeddings one way, opposite all centres, where
        # the margin is cheapest, and then hardly learns. So the small networks do without it.
        Norm("fc1", size, scale=False, shift=not small),
    ]


def _residual_unit(name: str, inputs: int, width: int, stride: int) -> Block:
    """InsightFace's unit, version 3."""
    body = (
        Norm(f"{name}_bn1", inputs),
        Conv(f"{name}_conv1", inputs, width, 3),
        Norm(f"{name}_bn2", width),
        PReLU(f"{name}_relu1", width),
        Conv(f"{name}_conv2", width, width, 3, stride),
        Norm(f"{name}_bn3", width),
    )
    if stride == 1:
        return Block(name, body, ())
    return Block(name, body, (Conv(f"{name}_conv1sc", inputs, width, 1, stride), Norm(f"{name}_sc", width)))


def _resnet(units: Sequence[int], *, small: bool = False) -> list[Layer]:
    """`units` in each stage. A stage halves the maps, and the later ones double the width."""
    first, stem_stride, size = (16, 2, 128) if small else (64, 1, 512)
    layers: list[Layer] = [Conv("conv0", 3, first, 3, stem_stride), Norm("bn0", first), PReLU("relu0", first)]
    inputs = first
    for stage, count in enumerate(units):
        width = first * 2**stage
        for unit in range(count):
            stride = 2 if unit == 0 else 1
            layers.append(_residual_unit(f"stage{stage + 1}_unit{unit + 1}", inputs, width, stride))
            inputs = width
    return layers + _output_e(inputs, stem_stride * 2 ** len(units), size, small)


def _bottleneck(name: str, inputs: int, width: int, expansion: int, stride: int) -> Bottleneck:
    """Its layers have the names that gluoncv gives them."""
    inner = inputs * expansion
    # inputs, width, kernel, stride, groups
    convolutions = [(inputs, inner, 1, 1, 1), (inner, inner, 3, stride, inner), (inner, width, 1, 1, 1)]
    if expansion == 1:
        del convolutions[0]
    body: list[Layer] = []
    for at, sizes in enumerate(convolutions):
        conv = Conv(f"{name}_conv{at}", *sizes)
        body += [conv, Norm(f"{name}_batchnorm{at}", conv.width), ReLU6(f"{name}_relu6{at}")]
    del body[-1]  # the projection is linear
    shortcut = () if stride == 1 and inputs == width else None
    return Bottleneck(name, tuple(body), shortcut, inputs, width, expansion, stride)


def _mobilenet(stages: Sequence[tuple[int, int, int, int]], *, small: bool = False) -> list[Layer]:
    """`stages` holds each one's expansion, width, units and stride."""
    inputs, reduction, last, size = (16, 2, 128, 128) if small else (32, 1, 1280, 512)
    layers: list[Layer] = [Conv("conv0", 3, inputs, 3, reduction), Norm("bn0", inputs), ReLU6("relu0")]
    for stage, (expansion, width, count, stride) in enumerate(stages, 1):
        for unit in range(count):
            name = f"stage{stage}_unit{unit + 1}"
            layers.append(_bottleneck(name, inputs, width, expansion, stride if unit == 0 else 1))
            inputs = width
        reduction *= stride
    layers += [Conv("conv_last", inputs, last, 1), Norm("bn_last", last), ReLU6("relu_last")]
    return layers + _output_e(last, reduction, size, small)


def _mobilefacenet() -> list[Layer]:
    """InsightFace's y1, with its global depthwise convolution in place of output "E"."""

    def linear(name: str, inputs: int, width: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Layer]:
        conv = Conv(f"{name}_conv2d", inputs, width, kernel, stride, groups, padded=kernel == 3)
        return [conv, Norm(f"{name}_batchnorm", width, eps=1e-3)]

    def activated(name: str, inputs: int, width: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Layer]:
        return [*linear(name, inputs, width, kernel, stride, groups), PReLU(f"{name}_relu", width)]

    def unit(name: str, inputs: int, inner: int, width: int, stride: int) -> Block:
        body = (
            *activated(f"{name}_conv_sep", inputs, inner, 1),
            *activated(f"{name}_conv_dw", inner, inner, 3, stride, groups=inner),
            *linear(f"{name}_conv_proj", inner, width, 1),
        )
        return Block(name, body, () if stride == 1 else None)

    return [
        *activated("conv_1", 3, 64, 3, stride=2),
        *activated("conv_2_dw", 64, 64, 3, groups=64),
        unit("dconv_23", 64, 128, 64, stride=2),
        *(unit(f"res_3_block{at}", 64, 128, 64, stride=1) for at in range(4)),
        unit("dconv_34", 64, 256, 128, stride=2),
        *(unit(f"res_4_block{at}", 128, 256, 128, stride=1) for at in range(6)),
        unit("dconv_45", 128, 512, 128, stride=2),
        *(unit(f"res_5_block{at}", 128, 256, 128, stride=1) for at in range(2)),
        *activated("conv_6sep", 128, 512, 1),
        *linear("conv_6dw7_7", 512, 512, 7, groups=512),
        Flatten("flatten"),
        Dense("pre_fc1", 512, 128),
        Norm("fc1", 128, scale=False),
    ]


_V2_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
_TINY_STAGES = ((1, 16, 1, 2), (2, 32, 1, 2), (2, 64, 2, 2), (2, 64, 1, 2))
_LAYERS = {
    "r18": lambda: _resnet((2, 2, 2, 2)),
    "r34": lambda: _resnet((3, 4, 6, 3)),
    "r50": lambda: _resnet((3, 4, 14, 3)),
    "r100": lambda: _resnet((3, 13, 30, 3)),
    "mobilenetv2": lambda: _mobilenet(_V2_STAGES),
    "mobilefacenet": _mobilefacenet,
    "tiny": lambda: _resnet((1, 1, 1, 1), small=True),
    "tiny2": lambda: _resnet((1, 1, 2, 1), small=True),
    "tiny3": lambda: _resnet((1, 2, 3, 1), small=True),
    "tiny-mobile": lambda: _mobilenet(_TINY_STAGES, small=True),
}


@cache
def architecture(network: str) -> Architecture:
    return Architecture(tuple(_LAYERS[network]()))
