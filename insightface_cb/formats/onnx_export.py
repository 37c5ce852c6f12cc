"""An MXNet checkpoint as an ONNX model, and the mark that makes the two count as one model.

The translation knows the operators that face networks are made of.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from insightface_cb.errors import UserError
from insightface_cb.formats.mxnet_checkpoint import INPUT, VARIABLE, Checkpoint, Node
from insightface_cb.specs import CROP

_OPSET = 13
_IR_VERSION = 7
_UNCHANGED = ("_copy", "identity", "Dropout", "BlockGrad", "Cast", "cast")
_ARITHMETIC = {
    **dict.fromkeys(("elemwise_add", "_plus", "_Plus", "_add", "broadcast_add", "_plus_scalar"), "Add"),
    **dict.fromkeys(("elemwise_sub", "_minus", "_Minus", "_sub", "broadcast_sub", "_minus_scalar"), "Sub"),
    **dict.fromkeys(("elemwise_mul", "_mul", "_Mul", "broadcast_mul", "_mul_scalar"), "Mul"),
    **dict.fromkeys(("elemwise_div", "_div", "_Div", "broadcast_div", "_div_scalar"), "Div"),
    **dict.fromkeys(("_maximum", "_Maximum", "broadcast_maximum", "_maximum_scalar"), "Max"),
    **dict.fromkeys(("_minimum", "_Minimum", "broadcast_minimum", "_minimum_scalar"), "Min"),
    **dict.fromkeys(("_power", "_Power", "broadcast_power", "_power_scalar"), "Pow"),
}
_REVERSED = {"_rminus_scalar": "Sub", "_rdiv_scalar": "Div"}  # the scalar comes first
_FUNCTIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "softrelu": "Softplus",
    "sqrt": "Sqrt",
    "abs": "Abs",
    "Flatten": "Flatten",
    "add_n": "Sum",
    "ElementWiseSum": "Sum",
}
ORIGIN = "insightface_cb.fingerprint"


class _Unsupported(Exception):
    """An operator, or a use of one, that has no translation here."""


def _flag(node: Node, name: str, default: bool) -> bool:
    return node.options.get(name, str(default)).lower() in ("true", "1")


def _integers(node: Node, name: str, default: Sequence[int] = ()) -> list[int]:
    return [int(number) for number in re.findall(r"-?\d+", node.options.get(name, ""))] or list(default)


def _window(node: Node) -> dict[str, Any]:
    return {
        "kernel_shape": _integers(node, "kernel"),
        "strides": _integers(node, "stride", (1, 1)),
        "pads": _integers(node, "pad", (0, 0)) * 2,
    }


class _Translation:
    """Takes a graph's nodes in order, and gathers ONNX nodes and constants."""

    def __init__(self, graph: Checkpoint) -> None:
        self.constants = dict(graph.weights)
        self.nodes: list[onnx.NodeProto] = []
        self.ranks = {INPUT: 4, **{name: array.ndim for name, array in graph.weights.items()}}
        self._outputs: list[str] = []

    def constant(self, values: Any, kind: type = np.float32) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(values, kind)
        return name

    def emit(self, op: str, inputs: Sequence[str], rank: int | None = None, **attributes: Any) -> str:
        # InsightFace's loader feeds 0…255 only if it finds nodes named Sub… and Mul… among the first eight.
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        self.ranks[name] = rank or max(self.ranks.get(source, 0) for source in inputs)
        return name

    def add(self, node: Node) -> None:
        inputs = [self._outputs[at] for at in node.inputs]
        self._outputs.append(node.name if node.op == VARIABLE else self._translate(node, inputs))

    def _translate(self, node: Node, inputs: list[str]) -> str:
        op = node.options["act_type"] if node.op == "Activation" else node.op
        if op in _UNCHANGED:
            return inputs[0]
        if op in _FUNCTIONS:
            return self.emit(_FUNCTIONS[op], inputs, rank=2 if op == "Flatten" else None)
        if op in _ARITHMETIC:
            if op.endswith("_scalar"):
                inputs.append(self.constant(float(node.options["scalar"])))
            return self.emit(_ARITHMETIC[op], inputs)
        if op in _REVERSED:
            return self.emit(_REVERSED[op], [self.constant(float(node.options["scalar"])), *inputs])
        match op:
            case "Convolution" if node.options.get("layout", "None") in ("None", "NCHW"):
                groups = int(node.options.get("num_group", 1))
                return self.emit(
                    "Conv", inputs, group=groups, dilations=_integers(node, "dilate", (1, 1)), **_window(node)
                )
            case "BatchNorm" | "_contrib_SyncBatchNorm" if node.options.get("axis", "1") == "1":
                return self._batch_norm(node, inputs)
            case "LeakyReLU":
                return self._leaky_relu(node, inputs)
            case "FullyConnected" if _flag(node, "flatten", True) or self.ranks[inputs[0]] == 2:
                if self.ranks[inputs[0]] > 2:
                    inputs[0] = self.emit("Flatten", inputs[:1], rank=2)
                return self.emit("Gemm", inputs, transB=1)
            case "Pooling":
                return self._pooling(node, inputs)
            case "Concat":
                return self.emit("Concat", inputs, axis=int(node.options.get("dim", 1)))
            case "clip":
                limits = [self.constant(float(node.options[name])) for name in ("a_min", "a_max")]
                return self.emit("Clip", [*inputs, *limits])
            case "Reshape" if min(_integers(node, "shape")) >= -1 and not _flag(node, "reverse", False):
                shape = _integers(node, "shape")
                return self.emit("Reshape", [*inputs, self.constant(shape, np.int64)], rank=len(shape))
            case "transpose" if _integers(node, "axes"):
                return self.emit("Transpose", inputs, perm=_integers(node, "axes"))
            case "L2Normalization" if self.ranks[inputs[0]] == 2:
                return self.emit("LpNormalization", inputs, axis=1)
        raise _Unsupported

    def _batch_norm(self, node: Node, inputs: list[str]) -> str:
        if _flag(node, "fix_gamma", True):  # MXNet then ignores the stored gamma, and ONNX would not
            inputs[1] = self.constant(np.ones_like(self.constants[inputs[1]]))
        return self.emit("BatchNormalization", inputs, epsilon=float(node.options.get("eps", 1e-3)))

    def _leaky_relu(self, node: Node, inputs: list[str]) -> str:
        kind = node.options.get("act_type", "leaky")
        if kind == "prelu":  # ONNX broadcasts from the right, so a plain list of slopes would run along the width
            self.constants[inputs[1]] = self.constants[inputs[1]].reshape(-1, *[1] * (self.ranks[inputs[0]] - 2))
            return self.emit("PRelu", inputs)
        if kind not in ("leaky", "elu"):
            raise _Unsupported
        op = "LeakyRelu" if kind == "leaky" else "Elu"
        return self.emit(op, inputs, alpha=float(node.options.get("slope", 0.25)))

    def _pooling(self, node: Node, inputs: list[str]) -> str:
        op = {"max": "MaxPool", "avg": "AveragePool"}.get(node.options.get("pool_type", "max"))
        convention = node.options.get("pooling_convention", "valid")
        if op is None or convention not in ("valid", "full"):
            raise _Unsupported
        if _flag(node, "global_pool", False):
            return self.emit(f"Global{op}", inputs)
        attributes: dict[str, Any] = {**_window(node), "ceil_mode": int(convention == "full")}
        if op == "AveragePool":
            attributes["count_include_pad"] = int(
                node.options.get("count_include_pad", "").lower() not in ("false", "0")
            )
        return self.emit(op, inputs, **attributes)


def to_onnx(graph: Checkpoint, source: object) -> bytes:
    """A model that takes a batch of any size, as float32 NCHW. `source` names the graph in messages."""
    translation = _Translation(graph)
    for node in graph.nodes:
        try:
            translation.add(node)
        except (_Unsupported, LookupError, ValueError):
            raise UserError(
                f"{source} cannot be turned into ONNX: its layer {node.name} ({node.op}) is of a kind that we do not "
                "translate. Give the model as an .onnx file."
            ) from None
    if not translation.nodes:
        raise UserError(f"{source} holds no layers. Give a face recognition model.")
    last = translation.nodes[-1]
    rank = translation.ranks[last.output[0]]
    last.output[0] = graph.nodes[-1].name
    used = {name for node in translation.nodes for name in node.input}
    body = helper.make_graph(
        translation.nodes,
        "insightface_cb",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", 3, CROP, CROP])],
        [helper.make_tensor_value_info(last.output[0], TensorProto.FLOAT, ["batch", *_widths(translation, rank)])],
        [numpy_helper.from_array(array, name) for name, array in translation.constants.items() if name in used],
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(body, producer_name="insightface_cb", opset_imports=opsets, ir_version=_IR_VERSION)
    return model.SerializeToString()


def _widths(translation: _Translation, rank: int) -> list[int | None]:
    """The output's sizes after the batch, where its last layer tells them."""
    last = translation.nodes[-1]
    if rank == 2 and last.op_type in ("BatchNormalization", "Gemm"):
        return [len(translation.constants[last.input[1]])]
    return [None] * (rank - 1)


def _seal(model: onnx.ModelProto) -> str:
    return hashlib.sha256(model.graph.SerializeToString(deterministic=True)).hexdigest()


@dataclass(frozen=True)
class ExportMark:
    """What an export of ours says of itself: its checkpoint's fingerprint, and the input that it takes."""

    fingerprint: str
    input_range: str = "0..255"
    channels: str = "rgb"

    @property
    def takes_pixels(self) -> bool:
        """RGB in 0…255, as a checkpoint does."""
        return self == ExportMark(self.fingerprint)


def with_mark(content: bytes, mark: ExportMark) -> bytes:
    """Mark an export as the same model as its source, for as long as nobody edits its graph or its weights."""
    model = onnx.load_model_from_string(content)
    words = [mark.fingerprint, _seal(model)]
    if not mark.takes_pixels:  # a release that does not know these words then sees no mark, and assumes no range
        words += [mark.input_range, mark.channels]
    onnx.helper.set_model_props(model, {ORIGIN: " ".join(words)})
    return model.SerializeToString()


def mark_of(model: onnx.ModelProto) -> ExportMark | None:
    """None, unless the model is an unchanged export of ours."""
    properties = {item.key: item.value for item in model.metadata_props}
    match properties.get(ORIGIN, "").split():
        case [fingerprint, seal, *takes] if len(takes) in (0, 2) and seal == _seal(model):
            return ExportMark(fingerprint, *takes)
    return None
