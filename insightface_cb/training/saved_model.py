"""A network and its weights as a saved model: InsightFace's checkpoint, and ONNX. No engine is needed."""

from collections.abc import Iterable
from pathlib import Path

from insightface_cb.formats.mxnet_checkpoint import INPUT, VARIABLE, Checkpoint, Node, write_graph
from insightface_cb.formats.onnx_export import to_onnx, with_origin
from insightface_cb.specs import Training
from insightface_cb.system.files import atomic_file, digest_files
from insightface_cb.training import folder as runs
from insightface_cb.training import history
from insightface_cb.training.architectures import architecture
from insightface_cb.training.layers import (
    NORM_MOMENTUM,
    PIXEL_MEAN,
    PIXEL_SCALE,
    Block,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Layer,
    Norm,
    PReLU,
    ReLU6,
    shapes_of,
)
from insightface_cb.training.state import Weights, initial_state, weights_of


def saved_name(name: str) -> str:
    """InsightFace's checkpoints call the running statistics "moving"."""
    return name.replace("_running_", "_moving_")


def _operator(layer: Layer) -> tuple[str, dict[str, object]]:
    """MXNet's operator for a layer, and its options."""
    match layer:
        case Conv():
            sides = {"kernel": layer.kernel, "stride": layer.stride, "pad": layer.padding}
            squares = {name: (side, side) for name, side in sides.items()}
            return "Convolution", {**squares, "num_filter": layer.width, "num_group": layer.groups, "no_bias": True}
        case Norm():
            return "BatchNorm", {"eps": layer.eps, "momentum": NORM_MOMENTUM, "fix_gamma": not layer.scale}
        case PReLU():
            return "LeakyReLU", {"act_type": "prelu"}
        case ReLU6():
            return "clip", {"a_min": 0, "a_max": 6}
        case Flatten():
            return "Flatten", {}
        case Dense():
            return "FullyConnected", {"num_hidden": layer.width}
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


def graph_of(network: str, weights: Weights) -> Checkpoint:
    """The network for inference, on RGB in 0…255."""
    nodes = [Node(VARIABLE, INPUT)]
    centred = _append(nodes, "_minus_scalar", "_minusscalar0", 0, scalar=PIXEL_MEAN)
    scaled = _append(nodes, "_mul_scalar", "_mulscalar0", centred, scalar=PIXEL_SCALE)
    _append_layers(nodes, architecture(network).layers, scaled)
    return Checkpoint(nodes, {saved_name(name): array for name, array in weights.items()})


def save_model(network: str, weights: Weights, folder: Path) -> None:
    graph = graph_of(network, weights)
    checkpoint = [folder / runs.SYMBOL, folder / runs.PARAMS]
    write_graph(graph, *checkpoint)
    exported = with_origin(to_onnx(graph, folder), digest_files(checkpoint))
    with atomic_file(folder / runs.ONNX) as file:
        file.write(history.with_history(exported, history.of_folder(folder)))


def save_untrained(network: str, folder: Path) -> None:
    """The network as a training with seed 0 starts it."""
    history.UNTRAINED.save(folder)
    save_model(network, weights_of(network, initial_state(Training(network), classes=2)), folder)
