"""A MODEL as an ONNX graph: what the graph says of itself, and the changes with which it runs, or runs faster."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from insightface_cb.errors import UserError, is_out_of_memory
from insightface_cb.formats.onnx_export import ExportMark, mark_of
from insightface_cb.models.checkpoints import checkpoint_as_onnx
from insightface_cb.specs import CROP
from insightface_cb.system.files import digest_files


@dataclass(frozen=True)
class OnnxGraph:
    model: onnx.ModelProto
    path: Path
    only_pixels: bool  # can take nothing but 0…255: a checkpoint, or a graph with a uint8 input
    mark: ExportMark | None  # of an unchanged export of ours
    scales_input: bool  # seems to take 0…255
    digest: str
    weight_files: tuple[Path, ...]  # external ones

    @property
    def returns_norm(self) -> bool:
        """Whether a second output holds one number an image, as in AdaFace's exports."""
        shapes = [output.type.tensor_type.shape.dim for output in self.model.graph.output]
        return len(shapes) == 2 and len(shapes[1]) > 1 and shapes[1][-1].dim_value == 1


def is_onnx(files: list[Path]) -> bool:
    return files[0].suffix.lower() == ".onnx"


def cannot_run(path: Path, reason: Exception | str) -> UserError:
    if isinstance(reason, Exception) and is_out_of_memory(reason):
        return UserError(f"There is not enough memory to run {path}.")
    if not is_onnx([path]):
        return UserError(f"{path} does not run on {CROP}×{CROP} crops ({reason}). Give a face recognition model.")
    return UserError(f"{path} is not an ONNX model that can run here ({reason}). Export it again.")


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield attribute.t
            yield from _tensors(attribute.g)


def _weight_files(graph: onnx.GraphProto, path: Path) -> tuple[Path, ...]:
    names = {item.value for tensor in _tensors(graph) for item in tensor.external_data if item.key == "location"}
    for name in sorted(names):
        if not (path.parent / name).is_file():
            raise UserError(f"{path} keeps weights in {name}, which is not beside it. Copy that file too.")
    return tuple(path.parent / name for name in sorted(names))


def _scales_input(graph: onnx.GraphProto, name: str, folder: Path) -> bool:
    """Whether the first arithmetic on the input is meant for 0…255: it subtracts a mean, or shrinks the range.

    Fingerprints name a range only where it is not this guess, so a better guess would change stored ones.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if name not in node.input or node.op_type == "Shape":
            continue
        if node.op_type in ("Identity", "Cast", "Transpose", "Gather"):
            name = node.output[0]
            continue
        if node.op_type not in ("Sub", "Add", "Mul", "Div"):
            return False
        operand = next((constants[other] for other in node.input if other in constants), None)
        if operand is None or not operand.data_type:
            return True
        size = float(abs(onnx.numpy_helper.to_array(operand, str(folder))).max())
        return size < 0.1 if node.op_type == "Mul" else size > 10
    return False


def _fix_batch_norms(graph: onnx.GraphProto) -> None:
    """MXNet's first exporter wrote `spatial=0` beside one statistic a channel, which onnxruntime rejects."""
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "BatchNormalization" and ranks.get(node.input[1], 1) == 1:
            for attribute in node.attribute:
                if attribute.name == "spatial":
                    attribute.i = 1


def read_onnx_graph(files: list[Path]) -> OnnxGraph:
    """`files` are a MODEL's."""
    path = files[0] if is_onnx(files) else files[-1]
    try:
        model = onnx.load_model_from_string(path.read_bytes() if is_onnx(files) else checkpoint_as_onnx(files))
    except DecodeError:
        raise cannot_run(path, "it is cut off or another kind of file") from None
    weights = {tensor.name for tensor in model.graph.initializer}
    image = next((value for value in model.graph.input if value.name not in weights), None)
    if image is None:
        raise cannot_run(path, "it has no input")
    mark = mark_of(model)
    weight_files = _weight_files(model.graph, path)
    takes_bytes = image.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    try:
        scales_input = takes_bytes or _scales_input(model.graph, image.name, path.parent)
        _fix_batch_norms(model.graph)
    except (ValueError, IndexError, onnx.checker.ValidationError) as error:
        raise cannot_run(path, error) from None
    return OnnxGraph(
        model,
        path,
        only_pixels=takes_bytes or not is_onnx(files),
        mark=mark,
        scales_input=scales_input,
        digest=mark.fingerprint if mark else digest_files(files),
        weight_files=weight_files,
    )


def _is_per_channel(slope: onnx.TensorProto) -> bool:
    channels = math.prod(slope.dims)
    shapes = ([channels, 1, 1], [1, channels, 1, 1])
    return slope.data_type == onnx.TensorProto.FLOAT and channels > 1 and list(slope.dims) in shapes


def as_convolutions(graph: onnx.GraphProto) -> None:
    """Rewrite each per-channel PRelu as a·x + (1 − a)·relu(x), with depthwise 1×1 convolutions for the products.

    onnxruntime leaves its blocked memory layout for every PRelu, and stays in it for these.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        slope = constants.get(node.input[1]) if node.op_type == "PRelu" else None
        if slope is None or not _is_per_channel(slope):
            nodes.append(node)
            continue
        slopes = numpy_helper.to_array(slope).reshape(-1, 1, 1, 1)
        source = node.input[0]
        name = node.output[0]
        nodes.append(helper.make_node("Relu", [source], [f"{name}/relu"]))
        for part, values, factors in (("whole", source, slopes), ("positive", f"{name}/relu", 1 - slopes)):
            graph.initializer.append(numpy_helper.from_array(factors, f"{name}/{part}_factors"))
            nodes.append(
                helper.make_node("Conv", [values, f"{name}/{part}_factors"], [f"{name}/{part}"], group=len(slopes))
            )
        nodes.append(helper.make_node("Add", [f"{name}/whole", f"{name}/positive"], [name]))
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)
