"""An MXNet checkpoint, `prefix-symbol.json` and `prefix-NNNN.params`, read and written without MXNet.

The first holds the graph. The second holds a header, the arrays, and their names, with little-endian numbers.
"""

import json
import math
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.system.files import atomic_file, read_json, write_text

INPUT = "data"
EMBEDDING = "fc1"  # InsightFace's name for the layer that gives it
VARIABLE = "null"
_STATISTICS = ("_moving_mean", "_moving_var")
_MXNET_VERSION = 10901
_FILE = 0x112
_WITHOUT_STORAGE_TYPE = 0xF993FAC8  # an array as MXNet 0.11 wrote it
_ARRAY = 0xF993FAC9
_NUMPY_ARRAY = 0xF993FACA
_DENSE = 0
_CPU = 1
_TYPES = ("<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8")


@dataclass(frozen=True)
class Node:
    """An operator or, where `op` is VARIABLE, the input or a weight. `inputs` are the positions of earlier nodes."""

    op: str
    name: str
    inputs: tuple[int, ...] = ()
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkpoint:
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


def read_graph(symbol_file: Path, params_file: Path) -> Checkpoint:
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
    return Checkpoint(nodes, {name: stored[name].astype(np.float32, copy=False) for name in needed})


def write_graph(graph: Checkpoint, symbol_file: Path, params_file: Path) -> None:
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


class _Fields:
    """Reads one field after another."""

    def __init__(self, content: bytes) -> None:
        self._rest = memoryview(content)

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self._rest):
            raise ValueError("it is cut off")
        field = self._rest[:size]
        self._rest = self._rest[size:]
        return field

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))


def _read_array(fields: _Fields) -> np.ndarray:
    (magic,) = fields.numbers("I")
    if magic in (_ARRAY, _NUMPY_ARRAY) and fields.numbers("i") != (_DENSE,):
        raise ValueError("it holds a sparse array")
    if magic in (_ARRAY, _NUMPY_ARRAY, _WITHOUT_STORAGE_TYPE):
        (rank,) = fields.numbers("I")
        shape = fields.numbers(f"{rank}q")
    else:  # the oldest files begin an array with its rank
        shape = fields.numbers(f"{magic}I")
    _device_type, _device, code = fields.numbers("3i")
    if code not in range(len(_TYPES)):
        raise ValueError("it holds an array of an unknown type")
    kind = np.dtype(_TYPES[code])
    return np.frombuffer(fields.take(math.prod(shape) * kind.itemsize), kind).reshape(shape)


def read_params(path: Path) -> dict[str, np.ndarray]:
    """The arrays by name, such as `arg:conv0_weight`."""
    fields = _Fields(path.read_bytes())
    try:
        magic, _reserved, count = fields.numbers("3Q")
        if magic != _FILE:
            raise ValueError("it has another header")
        arrays = [_read_array(fields) for _ in range(count)]
        if fields.numbers("Q") != (count,):
            raise ValueError("its arrays have no names")
        names = [str(fields.take(*fields.numbers("Q")), "utf-8") for _ in range(count)]
    except (ValueError, struct.error) as error:
        raise UserError(f"{path} is damaged, or not MXNet's ({error}). Copy it again.") from None
    return dict(zip(names, arrays, strict=True))


def write_params(file: IO[bytes], arrays: dict[str, np.ndarray]) -> None:
    """Write the arrays as float32."""
    file.write(struct.pack("<3Q", _FILE, 0, len(arrays)))
    for array in arrays.values():
        file.write(struct.pack(f"<IiI{array.ndim}q3i", _ARRAY, _DENSE, array.ndim, *array.shape, _CPU, 0, 0))
        file.write(np.ascontiguousarray(array, _TYPES[0]).data)
    file.write(struct.pack("<Q", len(arrays)))
    for name in map(str.encode, arrays):
        file.write(struct.pack("<Q", len(name)) + name)
