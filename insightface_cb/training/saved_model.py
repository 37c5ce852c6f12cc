"""A network and its weights as a saved model: InsightFace's checkpoint, and ONNX. No engine is needed."""

from collections.abc import Iterable
from pathlib import Path

from insightface_cb.formats.mxnet_checkpoint import INPUT, VARIABLE, Checkpoint, Node, write_graph
from insightface_cb.formats.onnx_export import ExportMark, to_onnx, with_mark
from insightface_cb.specs import Training
from insightface_cb.system.files import atomic_file, digest_files
from insightface_cb.training import folder as runs
from insightface_cb.training import history
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.layers import (
    NORM_MOMENTUM,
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
    shapes_of,
)
from insightface_cb.training.state import Weights, initial_state, weights_of, with_colours_reversed


def saved_name(name: str) -> str:
    """InsightFace's checkpoints call the running statistics "moving"."""
    return name.replace("_running_", "_moving_")


def _operator(layer: Layer) -> tuple[str, dict[str, object]]:
    """MXNet's operator for a layer, and its options."""
    match layer:
        case Conv():
            sides = {"kernel": layer.kernel, "stride": layer.stride, "pad": layer.padding}
            squares = {name: (side, side) for name, side in sides.items()}
            sizes = {"num_filter": layer.width, "num_group": layer.groups}
            return "Convolution", {**squares, **sizes, "no_bias": not layer.bias}
        case Norm():
            return "BatchNorm", {"eps": layer.eps, "momentum": NORM_MOMENTUM, "fix_gamma": not layer.scale}
        case PReLU():
            return "LeakyReLU", {"act_type": "prelu"}
        case ReLU():
            return "Activation", {"act_type": "relu"}
        case ReLU6():
            return "clip", {"a_min": 0, "a_max": 6}
        case Flatten():
            return "Flatten", {}
        case Dense():
            return "FullyConnected", {"num_hidden": layer.width, "no_bias": not layer.bias}
    raise TypeError(layer)


def _append(nodes: list[Node], op: str, name: str, *inputs: int, **options: object) -> int:
    nodes.append(Node(op, name, inputs, {key: str(value) for key, value in options.items()}))
    return len(nodes) - 1


def _append_layers(nodes: list[Node], layers: Iterable[Layer], source: int) -> int:
    """Returns the position of the last layer's node."""
    for layer in layers:
        if isinstance(layer, Block):
            body = _append_layers(nodes, layer.body, source)
            if layer.shortcut is None:
                source = body
            else:
                shortcut = _append_layers(nodes, layer.shortcut, source)
                source = _append(nodes, "elemwise_add", f"{layer.name}_sum", body, shortcut)
        elif not isinstance(layer, Dropout):
            arrays = [_append(nodes, VARIABLE, saved_name(name)) for name in shapes_of(layer)]
            op, options = _operator(layer)
            source = _append(nodes, op, layer.name, source, *arrays, **options)
    return source


def _graph(network: Architecture, scaling: InputScaling, weights: Weights) -> Checkpoint:
    nodes = [Node(VARIABLE, INPUT)]
    if scaling.mean != 0:
        _append(nodes, "_minus_scalar", "_minusscalar0", len(nodes) - 1, scalar=scaling.mean)
    if scaling.scale != 1:
        _append(nodes, "_mul_scalar", "_mulscalar0", len(nodes) - 1, scalar=scaling.scale)
    _append_layers(nodes, network.layers, len(nodes) - 1)
    return Checkpoint(nodes, {saved_name(name): array for name, array in weights.items()})


def graph_of(network: Architecture, weights: Weights) -> Checkpoint:
    """The network for inference, on RGB in 0…255."""
    return _graph(network, network.scaling.for_pixels(), weights)


def save_model(network: Architecture, weights: Weights, folder: Path) -> None:
    """The ONNX file takes what the model that was fine-tuned took, so that it can replace that."""
    checkpoint = [folder / runs.SYMBOL, folder / runs.PARAMS]
    write_graph(graph_of(network, weights), *checkpoint)
    scaling = network.scaling
    if scaling.channels == "bgr":
        weights = with_colours_reversed(network, weights)
    mark = ExportMark(digest_files(checkpoint), scaling.input_range, scaling.channels)
    exported = with_mark(to_onnx(_graph(network, scaling, weights), folder), mark)
    with atomic_file(folder / runs.ONNX) as file:
        file.write(history.with_history(exported, history.of_folder(folder)))


def save_untrained(name: str, folder: Path) -> None:
    """The network as a training with seed 0 starts it."""
    history.UNTRAINED.save(folder)
    network = architecture(name)
    save_model(network, weights_of(network, initial_state(Training(name), classes=2)), folder)
