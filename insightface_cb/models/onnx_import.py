"""An ONNX graph read into the layers that the engines train. Every kind of MODEL is such a graph first."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from insightface_cb.errors import UserError
from insightface_cb.formats.mxnet_checkpoint import EMBEDDING
from insightface_cb.models.graphs import OnnxGraph, cannot_run
from insightface_cb.models.preprocessing import Preprocessing
from insightface_cb.specs import CROP
from insightface_cb.system.runtime import session
from insightface_cb.training.architectures import Architecture
from insightface_cb.training.layers import (
    Block,
    Conv,
    Dense,
    Dropout,
    Flatten,
    InputScaling,
    Layer,
    Norm,
    PReLU,
    ReLU,
    ReLU6,
    leaves,
    shapes_of,
)
from insightface_cb.training.state import Weights, with_colours_reversed

_UNCHANGED = ("Identity", "Dropout", "Cast")
_RESHAPING = ("Flatten", "Reshape", "Squeeze")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_ARRAY_SUFFIX = re.compile(r"[._](weight|bias|gamma|beta)$")

Layers = tuple[Layer, ...]


class _Unsupported(Exception):
    """An operator that is none of our layers. If only this use of it is not, the message says how."""


def _refusal(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} cannot be fine-tuned: {reason}. Give a model made of convolutions, BatchNorm, PReLU, ReLU, ReLU6, "
        "sums and dense layers, such as InsightFace's ResNets and MobileFaceNets."
    )


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those that the first output depends on, in order."""
    needed = {graph.output[0].name}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    return nodes[::-1]


def _trace(graph: OnnxGraph) -> tuple[str, dict[str, np.ndarray]]:
    """The input's name, and the value of every tensor for one blank image.

    That gives each layer's sizes, and also the weights that the graph first reshapes or converts.
    """
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    onnx.load_external_data_for_model(model, str(graph.path.parent))
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    image = next(value for value in model.graph.input if value.name not in values)
    sizes = [size.dim_value for size in image.type.tensor_type.shape.dim]
    if sizes[1:] and any(size not in (0, ours) for size, ours in zip(sizes[1:], (3, CROP, CROP), strict=True)):
        raise UserError(
            f"{graph.path} cannot be fine-tuned: it takes images of {'×'.join(map(str, sizes[1:]))}. "
            f"Give a model that takes 3×{CROP}×{CROP}."
        )
    names = [node.output[0] for node in _needed_nodes(model.graph)]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    kind = helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type)
    values[image.name] = np.zeros((max([1, *sizes[:1]]), 3, CROP, CROP), kind)
    try:
        outputs = session(model.SerializeToString(), threads=1).run(names, {image.name: values[image.name]})
    except Exception as error:  # onnxruntime's errors share no narrower class
        raise cannot_run(graph.path, error) from None
    return image.name, values | dict(zip(names, outputs, strict=True))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class _Import:
    """Takes a graph's nodes in order. For each tensor that comes from the image, it notes the layers on the way."""

    def __init__(self, image: str, values: dict[str, np.ndarray]) -> None:
        self.values = values
        self.paths: dict[str, Layers] = {image: ()}
        self.arrays: dict[str, list[np.ndarray]] = {}  # by layer, in the order of `shapes_of`
        self.mean = 0.0
        self.scale = 1.0

    def add(self, node: onnx.NodeProto) -> None:
        sources = [name for name in node.input if name in self.paths]
        if sources and node.op_type != "Shape":
            self.paths[node.output[0]] = self._path_after(node, sources)

    def _path_after(self, node: onnx.NodeProto, sources: list[str]) -> Layers:
        op = node.op_type
        if op in ("Add", "Sum") and len(sources) == len(node.input) == 2:
            return self._sum(node)
        if len(sources) > 1 or (sources[0] != node.input[0] and op not in ("Add", "Mul")):
            raise _Unsupported
        path = self.paths[sources[0]]
        before = self.values[sources[0]].shape
        after = self.values[node.output[0]].shape
        operands = [self.values[name] for name in node.input if name and name not in sources]
        if op in _UNCHANGED or (op in _RESHAPING and after == before):
            return path
        if op in _RESHAPING and math.prod(before[1:]) == after[-1]:
            return (*path, Flatten(self._name("flatten")))
        if op in _ARITHMETIC and not self.arrays:
            self._scale_input(op, operands[0])
            return path
        if op == "Add" and path:
            return (*path[:-1], self._with_bias(path[-1], operands[0], len(before)))
        return (*path, self._layer(node, before, operands))

    def _name(self, wanted: str, *arrays: np.ndarray) -> str:
        """A new layer's name, from that of one of its arrays where it has any. The last layer will be EMBEDDING."""
        name = re.sub(r"\W+", "_", _ARRAY_SUFFIX.sub("", wanted), flags=re.ASCII).strip("_")
        if name == EMBEDDING:
            name = f"pre_{name}"
        while name in self.arrays:
            name += f"_{len(self.arrays)}"
        self.arrays[name] = list(arrays)
        return name

    def _scale_input(self, op: str, operand: np.ndarray) -> None:
        value = float(operand.flat[0])
        if (operand != value).any():
            raise _Unsupported("with another number for each colour")
        if op in ("Mul", "Div"):
            self.scale *= value if op == "Mul" else 1 / value
        else:
            self.mean += (value if op == "Sub" else -value) / self.scale

    def _with_bias(self, layer: Layer, bias: np.ndarray, rank: int) -> Layer:
        """Some exporters add a layer's bias in a node of its own."""
        if not isinstance(layer, Conv | Dense) or layer.bias:
            raise _Unsupported("with a constant that is no bias")
        self.arrays[layer.name].append(_by_channel(bias, layer.width, rank))
        return replace(layer, bias=True)

    def _sum(self, node: onnx.NodeProto) -> Layers:
        """The layers that the two terms share, and a block of the rest."""
        if len({self.values[name].shape for name in node.input}) > 1:
            raise _Unsupported("with maps of two sizes")
        body, shortcut = sorted((self.paths[name] for name in node.input), key=len, reverse=True)
        shared = 0
        while shared < len(shortcut) and body[shared] is shortcut[shared]:
            shared += 1
        block = Block(self._name("block"), body[shared:], shortcut[shared:])
        names = [layer.name for layer in leaves([block])]
        if len(set(names)) < len(names):
            raise _Unsupported("with a shortcut that crosses another")
        return (*body[:shared], block)

    def _layer(self, node: onnx.NodeProto, shape: tuple[int, ...], operands: list[np.ndarray]) -> Layer:
        """`shape` is that of its input."""
        options = _attributes(node)
        match node.op_type:
            case "Conv" if len(shape) == 4:
                return self._convolution(node, shape[1], operands)
            case "BatchNormalization":
                eps = float(f"{options.get('epsilon', 1e-5):.7g}")  # as it was before ONNX rounded it to float32
                return Norm(self._name(node.input[2], *operands), shape[1], eps)
            case "PRelu" if len(shape) == 4:
                return PReLU(self._name(node.input[1], _by_channel(operands[0], shape[1], 4)), shape[1])
            case "Relu":
                return ReLU(self._name("relu"))
            case "Clip":
                limits = [operand.item() for operand in operands] or [options.get("min"), options.get("max")]
                if limits != [0, 6]:
                    raise _Unsupported("with other limits than 0 and 6")
                return ReLU6(self._name("relu6"))
            case "Gemm" | "MatMul" if len(shape) == 2 and not options.get("transA"):
                weight = (operands[0] if options.get("transB") else operands[0].T) * options.get("alpha", 1)
                bias = [_by_channel(operand, len(weight), 2) * options.get("beta", 1) for operand in operands[1:]]
                return Dense(self._name(node.input[1], weight, *bias), shape[1], len(weight), bias=bool(bias))
        raise _Unsupported

    def _convolution(self, node: onnx.NodeProto, inputs: int, operands: list[np.ndarray]) -> Conv:
        options = _attributes(node)
        width, _, kernel, columns = operands[0].shape
        stride, sideways = options.get("strides", (1, 1))
        pads = set(options.get("pads", [0]))
        if kernel != columns or stride != sideways:
            raise _Unsupported("with a kernel or a stride that is not square")
        if set(options.get("dilations", [1])) != {1}:
            raise _Unsupported("with dilation")
        if pads not in ({0}, {kernel // 2}) or options.get("auto_pad", b"").startswith(b"SAME"):
            raise _Unsupported("with padding that is neither 0 nor half its kernel on every side")
        name = self._name(node.input[1], *operands)
        return Conv(name, inputs, width, kernel, stride, options.get("group", 1), pads != {0}, bias=len(operands) > 1)


def _by_channel(values: np.ndarray, width: int, rank: int) -> np.ndarray:
    """One value for each channel, from an operand that ONNX broadcasts over a tensor of that rank."""
    try:
        return np.broadcast_to(values, (1, width, 1, 1)[:rank]).reshape(width)
    except ValueError:
        raise _Unsupported("with values that are not one for each channel") from None


def _for_training(path: Layers, arrays: dict[str, list[np.ndarray]]) -> list[Layer]:
    """With what a graph for inference no longer says."""
    layers = list(path)
    for at in range(2, len(layers)):
        match layers[at - 2 : at + 1]:
            # InsightFace's output "E" has dropout.
            case [Norm(width=channels), Flatten(), Dense(inputs=features)] if features > channels:
                layers.insert(at, Dropout("dropout", features))
                break
    last = layers[-1]
    if isinstance(last, Norm):  # what is still at its initial value was not learned
        gamma, beta = arrays[last.name][:2]
        layers[-1] = replace(last, scale=bool((gamma != 1).any()), shift=bool(beta.any()))
    return layers


def import_network(graph: OnnxGraph, preprocessing: Preprocessing) -> tuple[Architecture, Weights]:
    """The graph's layers and weights. `preprocessing` is what the graph takes."""
    image, values = _trace(graph)
    reader = _Import(image, values)
    for node in _needed_nodes(graph.model.graph):
        try:
            reader.add(node)
        except _Unsupported as use:
            operator = f"{node.op_type} {use}".strip()
            raise _refusal(
                graph.path, f"its layer {node.name or node.output[0]} uses the operator {operator}"
            ) from None
    output = graph.model.graph.output[0].name
    path = reader.paths[output]
    if not any(isinstance(layer, Conv) for layer in leaves(path)):
        raise _refusal(graph.path, "it has no convolution")
    if values[output].ndim > 2:
        path = (*path, Flatten(EMBEDDING))
    layers = _for_training(path, reader.arrays)
    reader.arrays[EMBEDDING] = reader.arrays.get(layers[-1].name, [])
    layers[-1] = replace(layers[-1], name=EMBEDDING)
    weights = {
        name: np.array(array, np.float32)
        for layer in leaves(layers)
        for name, array in zip(shapes_of(layer), reader.arrays.get(layer.name, []), strict=True)
    }
    scaling = InputScaling(preprocessing.input_range, preprocessing.channels, reader.mean, reader.scale)
    network = Architecture(tuple(layers), scaling)
    return network, with_colours_reversed(network, weights) if scaling.channels == "bgr" else weights
