"""An MXNet checkpoint, `prefix-symbol.json` and `prefix-NNNN.params`, read and written without MXNet."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.formats.mxnet_params import read_params, write_params
from insightface_cb.system.files import atomic_file, read_json, write_text

INPUT = "data"
EMBEDDING = "fc1"  # InsightFace's name for the layer that gives it
VARIABLE = "null"
_STATISTICS = ("_moving_mean", "_moving_var")
_MXNET_VERSION = 10901


@dataclass(frozen=True)
class Node:
    """An operator or, where `op` is VARIABLE, the input or a weight. `inputs` are the positions of earlier nodes."""

    op: str
    name: str
    inputs: tuple[int, ...] = ()
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """A network whose last node is its output, with its weights by name."""

    nodes: list[Node]
    weights: dict[str, np.ndarray]


def _up_to(nodes: list[Node], last: int) -> list[Node]:
    """The nodes that the node at `last` needs, and that node."""
    needed = {last}
    for at in range(last, -1, -1):
        if at in needed:
            needed.update(nodes[at].inputs)
    places = {old: new for new, old in enumerate(sorted(needed))}
    kept = [nodes[old] for old in places]
    return [Node(node.op, node.name, tuple(places[at] for at in node.inputs), node.options) for node in kept]


def _read_nodes(path: Path) -> list[Node]:
    description = read_json(path)
    nodes: list[Node] = []
    for entry in description["nodes"]:
        options = {**entry.get("param", {}), **entry.get("attr", {}), **entry.get("attrs", {})}  # by MXNet's age
        inputs = tuple(source[0] for source in entry["inputs"])
        if not all(at in range(len(nodes)) for at in inputs):
            raise ValueError("a node comes before its input")
        nodes.append(Node(entry["op"], entry["name"], inputs, options))
    embeddings = [at for at, node in enumerate(nodes) if node.name == EMBEDDING and node.op != VARIABLE]
    return _up_to(nodes, embeddings[0] if embeddings else description["heads"][0][0])


def read_graph(symbol_file: Path, params_file: Path) -> Graph:
    """A checkpoint up to its embedding, without the classifier that may follow."""
    try:
        nodes = _read_nodes(symbol_file)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise UserError(f"{symbol_file} is damaged, or not MXNet's. Copy it again.") from None
    if "softmax" in nodes[-1].op.lower():
        raise UserError(
            f"{symbol_file} does not tell faces apart: it gives the probabilities of classes. "
            f"Give a face recognition model, whose embedding is its output or its layer {EMBEDDING}."
        )
    stored = {name.rpartition(":")[2]: array for name, array in read_params(params_file).items()}
    needed = [node.name for node in nodes if node.op == VARIABLE and node.name != INPUT]
    missing = [name for name in needed if name not in stored]
    if missing:
        raise UserError(f"{params_file} lacks {missing[0]}, which {symbol_file.name} needs. Give a matching pair.")
    return Graph(nodes, {name: stored[name].astype(np.float32, copy=False) for name in needed})


def write_graph(graph: Graph, symbol_file: Path, params_file: Path) -> None:
    """The caller holds the folder's lock."""
    arrays = {}
    for name, array in graph.weights.items():
        kind = "aux" if name.endswith(_STATISTICS) else "arg"
        arrays[f"{kind}:{name}"] = array
    with atomic_file(params_file) as file:
        write_params(file, arrays)
    entries = [
        {"op": node.op, "name": node.name, "attrs": node.options, "inputs": [[at, 0, 0] for at in node.inputs]}
        for node in graph.nodes
    ]
    description = {
        "nodes": entries,
        "arg_nodes": [at for at, node in enumerate(graph.nodes) if node.op == VARIABLE],
        "heads": [[len(graph.nodes) - 1, 0, 0]],
        "attrs": {"mxnet_version": ["int", _MXNET_VERSION]},
    }
    write_text(symbol_file, json.dumps(description, indent=1) + "\n")
